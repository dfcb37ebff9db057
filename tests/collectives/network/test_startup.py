"""Choosing an engine, and saying what is missing."""

import contextlib
import sys

import numpy as np
import pytest

import allsum
from tests.collectives.expected import check_collective
from tests.collectives.network.worlds import on_machines
from tests.collectives.test_startup import run_python
from tests.collectives.worlds import TIMEOUT_SECONDS

ON_TWO_MACHINES = {
    "torchrun": {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"},
    "mpich": {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"},
}


def pretend(monkeypatch, launcher):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in ON_TWO_MACHINES.get(launcher, {}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("launcher", "transport", "module", "extra"),
    [
        (None, "mpi", "mpi4py.MPI", "mpi"),
        (None, "gloo", "torch.distributed", "torch"),
        ("mpich", "auto", "mpi4py.MPI", "mpi"),
        ("torchrun", "auto", "torch.distributed", "torch"),
    ],
)
def test_a_missing_engine_names_its_extra(monkeypatch, launcher, transport, module, extra):
    pretend(monkeypatch, launcher)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(allsum.AllsumError, match=rf"Install the extra: allsum\[{extra}\]"):
        allsum.init(device="cpu", transport=transport)


@pytest.mark.parametrize(
    ("launcher", "options", "kind", "message"),
    [
        ("torchrun", {"transport": "shm"}, ValueError, "transport is 'shm', which cannot leave a machine"),
        ("torchrun", {"device": "cpu"}, allsum.AllsumError, "MASTER_ADDR is ''"),
        (None, {"transport": "nccl", "device": "cpu"}, ValueError, "cannot serve device 'cpu'"),
        (None, {"transport": "gloo", "device": "cuda"}, ValueError, "cannot serve device 'cuda'"),
    ],
)
def test_what_cannot_work_is_refused(monkeypatch, launcher, options, kind, message):
    pretend(monkeypatch, launcher)
    with pytest.raises(kind, match=message):
        allsum.init(**options)


def test_an_mpi_that_sees_another_world_is_refused():
    settings = {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_pml": "ob1", "OMPI_MCA_ess_singleton_isolated": "1"}
    code = "import allsum; allsum.init(transport='mpi')"
    result = run_python(code, OMPI_MCA_btl="self", **settings, **ON_TWO_MACHINES["torchrun"])
    assert "this is rank 0 of 2, but mpi4py sees rank 0 of 1" in result.stderr


@pytest.mark.parametrize(("transport", "message"), [("mpi", "no MPI world"), ("nccl", "use processes")])
def test_spawn_refuses_engines_that_cannot_serve_it(monkeypatch, transport, message):
    monkeypatch.setenv("ALLSUM_TRANSPORT", transport)
    with pytest.raises(ValueError, match=message):
        allsum.spawn(print, 2, threads=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_environment_picks_an_engine_on_one_machine(monkeypatch, ranks):
    def check(comm):
        check_collective(comm, "all_reduce", 5, "int32")
        with pytest.raises(ValueError, match="both ends must be in one exchange"):
            comm.send(np.ones(1), comm.rank)
        plan = comm.plan("all_reduce", comm.empty(4, "int32"))
        return comm.local_size, plan.transport, plan.algorithm

    monkeypatch.setenv("ALLSUM_TRANSPORT", "gloo")
    monkeypatch.setenv("ALLSUM_ALGORITHM", "native")
    assert allsum.spawn(check, ranks, threads=True) == [(ranks, "gloo", "staged")] * ranks


def test_a_gloo_group_that_outlives_its_communicator_writes_to_no_other_file(tmp_path):
    def body(parent):
        with on_machines(parent, "ab", "gloo") as comm:
            group = (
                comm._control.group.engine.connections.group
            )  # as a transfer does that waits for the garbage collector
        with contextlib.ExitStack() as stack:
            for _ in range(64):  # these take the numbers of all the descriptors that were closed
                stack.enter_context(open(tmp_path / "notes", "ab"))
            del group

    allsum.spawn(body, 2, device="cpu", timeout=TIMEOUT_SECONDS)
    assert (tmp_path / "notes").read_bytes() == b""
