import pytest

from allsum.integrations.distributed.extension import load_extension
from tests.integrations.helpers import Ranks

ON_EACH_DEVICE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))]


@pytest.fixture(params=ON_EACH_DEVICE)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def all_ranks():
    load_extension()  # so that no rank's deadline includes its build
    ranks = {"cpu": Ranks("cpu", 3), "cuda": Ranks("cuda", 2)}
    yield ranks
    for each in ranks.values():
        each.close()


@pytest.fixture
def ranks(all_ranks, device):
    return all_ranks[device]


@pytest.fixture
def cpu_ranks(all_ranks):
    return all_ranks["cpu"]


@pytest.fixture(params=ON_EACH_DEVICE[1:])
def gpu_ranks(all_ranks):
    return all_ranks["cuda"]
