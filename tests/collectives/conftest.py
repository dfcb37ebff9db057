import pytest

from tests.collectives.worlds import BACKENDS, THROUGH_HOST, HostWorld, World


@pytest.fixture(scope="session")
def worlds():
    worlds = {backend: World(backend) for backend in BACKENDS}
    worlds |= {name: HostWorld(worlds[lender]) for name, lender in THROUGH_HOST.items()}
    yield worlds
    for world in worlds.values():
        world.close()


def fixture_over(*backends):
    params = [pytest.param(name, marks=[pytest.mark.gpus(1)] if name.startswith("gpu") else []) for name in backends]

    @pytest.fixture(params=params)
    def chosen(request, worlds):
        return worlds[request.param]

    return chosen


world = fixture_over(*BACKENDS, *THROUGH_HOST)
# For sweeps over kernels, which are the same for threads and processes.
threads = fixture_over("cpu-threads", "gpu-threads", "gpu-host-threads")
processes = fixture_over("cpu-processes", "gpu-processes", "gpu-host-processes")
gpu_world = fixture_over("gpu-threads", "gpu-processes", *THROUGH_HOST)
cpu_world = fixture_over("cpu-processes")
gpu_processes = fixture_over("gpu-processes")
# Where peers can address each other's arrays.
mapping_world = fixture_over(*BACKENDS)
mapping_threads = fixture_over("cpu-threads", "gpu-threads")
mapping_gpus = fixture_over("gpu-threads", "gpu-processes")
