"""The engines as back ends of the collectives' suite."""

import dataclasses
import os
import subprocess
import sys
from unittest import mock

import pytest

import allsum
from allsum.collectives.bootstrap import network
from allsum.collectives.bootstrap.joining import join
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.libraries import import_cupy
from tests.collectives import worlds
from tests.collectives.network import mock_nccl
from tests.collectives.test_streams_and_graphs import capture
from tests.launch.helpers import find_mpirun

# A pair and a single rank make both kinds of block. Two ranks get a machine each.
MACHINES = {1: "a", 2: "ab", 3: "aab", 4: "aabb"}
# The back end that starts the ranks, the engine on the host, and the transport.
ENGINES = {
    "gloo-machines": ("cpu-processes", "gloo", "auto"),
    "mpi": ("cpu-processes", "mpi", "mpi"),
    "sockets-machines": ("cpu-processes", "sockets", "auto"),
    "mock-nccl": ("cpu-threads", "sockets", "auto"),
    "gpu-nccl-machines": ("gpu-processes", "sockets", "auto"),
    "gpu-nccl": ("gpu-processes", "sockets", "nccl"),
}
ON_THE_CPU = ("gloo-machines", "mpi", "mock-nccl")
NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0", "NCCL_MAX_CTAS": "1"}
OPEN_MPI = {
    "MPI4PY_LIBMPI": "libmpi.so.40",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",  # for version 4. Version 5 would refuse it as a flag
    "OMPI_MCA_pml": "ob1",
}

_kept = {}


def on_machines(parent, machines, engine="sockets", transport="auto", timeout=worlds.TIMEOUT_SECONDS):
    """A communicator of the ranks of `parent`, with rank `i` on the pretend machine `machines[i]`."""
    name = parent.broadcast_object(os.urandom(8).hex())
    place = {"connect": network.on_this_machine(name, engine), "machine": machines[parent.rank]}
    group = dataclasses.replace(
        parent._membership.group, name=name, timeout_seconds=timeout, transport=transport, **place
    )
    return allsum.Communicator(join(group))


def graph_of(comm, calls):
    """A graph of calls through NCCL or its mock, which are made once before."""
    if comm.device != "cpu":
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            import_cupy().cuda.Device().synchronize()  # the arrays were filled on another stream
            return capture(comm, stream, calls)
    calls()
    with mock_nccl.capturing() as graph:
        calls()
    comm.barrier()
    return graph


def require_nccl_for_a_shared_gpu():
    try:
        version = nccl.version()
    except AllsumError as error:
        pytest.skip(str(error))
    if version < nccl.SHARED_GPU_SINCE and not allsum.validation.has_n_gpus(4):
        pytest.skip(f"NCCL {version} cannot run ranks that share a GPU; set ALLSUM_NCCL_LIBRARY to a later one")


def _with_kept_communicator(parent, function, engine, transport):
    """NCCL is slow to start, so a communicator serves until a test breaks it."""
    comm = _kept.get(key := (engine, transport, parent.size))
    if not all(parent.all_gather_object(comm is not None and comm._state.refusal is None)):
        if comm is not None:
            comm.abort(AllsumError())
            comm.close()
        comm = _kept[key] = on_machines(parent, MACHINES[parent.size], engine, transport)
    try:
        result = function(comm)
        if comm._state.refusal is None:
            comm.synchronize()
    except BaseException as error:
        comm.abort(error)
        raise
    return result


def _spawn_under_mpirun(serve, size, args, **_):
    flags = ["--oversubscribe", "--bind-to", "none"]
    command = [find_mpirun("openmpi"), *flags, "-n", str(size), sys.executable, "-m", __name__, args[0][1:]]
    environment = os.environ | OPEN_MPI | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(["setpriv", "--pdeathsig", "TERM", *command], env=environment, stdin=subprocess.DEVNULL)


class EngineWorld:
    def __init__(self, backend, plain):
        """`plain` has the plain worlds, whose ranks this one borrows."""
        self.backend, self.on_gpu = backend, backend.startswith("gpu")
        host, self._engine, self._transport = ENGINES[backend]
        self.host = worlds.World(host) if backend == "mpi" else plain[host]

    def run(self, function, ranks=3):
        engine, transport = self._engine, self._transport
        if self.backend == "mpi":
            find_mpirun("openmpi")
            with mock.patch.object(allsum, "spawn", _spawn_under_mpirun):
                return self.host.run(function, ranks)
        if self.backend == "mock-nccl":
            return self._run_on_the_mock(function, ranks)
        return self.host.run(lambda parent: _with_kept_communicator(parent, function, engine, transport), ranks)

    def _run_on_the_mock(self, function, ranks):
        def rank_main(parent):
            with on_machines(parent, MACHINES[ranks]) as comm:
                use_nccl(comm)
                return function(comm)

        with pytest.MonkeyPatch.context() as patch:
            self.nccl, use_nccl = mock_nccl.install(patch)
            return self.host.spawn(rank_main, ranks)


def fixture_over(*backends):
    params = [pytest.param(name, marks=[pytest.mark.gpus(1)] if name.startswith("gpu") else []) for name in backends]

    @pytest.fixture(params=params)
    def chosen(request, engine_worlds):
        if request.param.startswith("gpu"):
            require_nccl_for_a_shared_gpu()
        return engine_worlds[request.param]

    return chosen


if __name__ == "__main__":
    with allsum.init(transport="mpi", timeout=worlds.TIMEOUT_SECONDS) as world:
        worlds._serve(world, f"\0{sys.argv[1]}")
