"""`init` and `spawn`."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import allsum
from allsum.collectives import startup
from allsum.collectives.control.mesh import Mesh
from allsum.collectives.health.job import Job
from allsum.collectives.health.state import State

BOTH = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])
NOBODY = 65534


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def test_with_no_launcher_the_world_has_one_rank():
    with allsum.init(device="cpu") as comm:
        assert (comm.rank, comm.size, comm.local_rank, comm.local_size, comm.device) == (0, 1, 0, 1, "cpu")
        assert comm.all_reduce(np.arange(4, dtype="float32")).tolist() == [0, 1, 2, 3]
    comm.close()
    with pytest.raises(allsum.AllsumError, match="closed"):
        comm.barrier()


def test_importing_loads_nothing_heavy():
    heavy = "{'numpy', 'cuda', 'cupy', 'torch', 'mpi4py', 'ml_dtypes'} & set(sys.modules)"
    code = f"import sys, allsum; print({heavy}); allsum.init(device='cpu').barrier(); print({heavy})"
    assert run_python(code).stdout == "set()\n{'numpy'}\n"


def test_only_host_arrays_need_a_compiler(tmp_path):
    code = "import allsum, numpy; c = allsum.init(device='cpu'); print(c.all_gather_object(1))"
    code += "; c.all_reduce(numpy.ones(1))"
    result = run_python(code, CXX="no-such-compiler", ALLSUM_CACHE_DIR=str(tmp_path))
    assert result.stdout == "[1]\n"
    assert "Install the package g++" in result.stderr


@pytest.mark.parametrize("options", ["device='cuda'", "transport='ipc'"])
def test_asking_for_a_gpu_where_there_is_none(options):
    result = run_python(f"import allsum; allsum.init({options})", CUDA_VISIBLE_DEVICES="")
    assert "CudaNotAvailableError: CUDA not available: " in result.stderr


def test_auto_warns_when_there_is_a_gpu_and_no_cuda_package(monkeypatch):
    from allsum.runtime.devices import missing_package

    def get_gpu(index):
        raise missing_package("cuda-bindings")

    monkeypatch.setattr(startup, "gpu_count", lambda: 1)
    monkeypatch.setattr(startup, "get_gpu", get_gpu)
    with pytest.warns(UserWarning, match=r"allsum\[cu1[23]\]"), allsum.init() as comm:
        assert comm.device == "cpu"


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        ({"device": "gpu"}, {}, "device is 'gpu'"),
        ({"timeout": 0}, {}, "timeout is 0"),
        ({"timeout": float("nan")}, {}, "timeout is nan"),
        ({"transport": "tcp"}, {}, "transport is 'tcp'"),
        ({"transport": "ipc", "device": "cpu"}, {}, "cannot serve device 'cpu'"),
        ({}, {"ALLSUM_TIMEOUT": "soon"}, "ALLSUM_TIMEOUT is 'soon'"),
        ({}, {"ALLSUM_TRANSPORT": "tcp"}, "ALLSUM_TRANSPORT is 'tcp'"),
    ],
)
def test_bad_options(monkeypatch, options, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        allsum.init(**options)


def test_the_environment_replaces_the_automatic_choices(monkeypatch):
    monkeypatch.setenv("ALLSUM_TRANSPORT", " SHM ")
    monkeypatch.setenv("ALLSUM_ALGORITHM", "Staged")
    with allsum.init() as comm:
        assert (comm.device, comm.plan("all_reduce", np.ones(4, "float32")).algorithm) == ("cpu", "staged")


@pytest.mark.parametrize(("ranks", "message"), [(0, "ranks is 0"), (65, "65 ranks .* the limit is 64")])
def test_spawn_refuses_a_number_of_ranks_at_once(ranks, message):
    with pytest.raises(ValueError, match=message):
        allsum.spawn(print, ranks, device="cpu")


@BOTH
def test_spawn_returns_results_in_rank_order(threads):
    results = allsum.spawn(
        lambda comm, step: (comm.rank * step, os.getpid()), 3, args=[10], threads=threads, device="cpu"
    )
    assert [value for value, _ in results] == [0, 10, 20]
    assert len({pid for _, pid in results}) == (1 if threads else 3)


@BOTH
def test_spawn_raises_the_first_failure_and_not_its_effects(threads):
    def fail_on_rank_1(comm):
        if comm.rank == 1:
            raise KeyError("no such layer")
        comm.barrier()

    with pytest.raises(KeyError, match="no such layer") as caught:
        allsum.spawn(fail_on_rank_1, 3, threads=threads, device="cpu")
    assert caught.value.rank == 1
    assert "in fail_on_rank_1" in caught.value.__notes__[0]


def test_spawn_names_a_killed_rank_and_stops_a_busy_one(tmp_path):
    def rank_main(comm):
        (tmp_path / str(comm.rank)).write_text(str(os.getpid()))
        comm.barrier()
        os.kill(os.getpid(), signal.SIGKILL) if comm.rank == 1 else time.sleep(600)

    with pytest.raises(allsum.RankLostError, match="rank 1 was killed") as caught:
        allsum.spawn(rank_main, 2, device="cpu")
    assert caught.value.ranks == [1]
    assert not Path("/proc", (tmp_path / "0").read_text()).exists()


def test_spawn_reports_what_cannot_be_pickled():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def raise_awkward(comm):
        raise Awkward(1, 2)

    with pytest.raises(allsum.AllsumError, match="Awkward: 1 and 2"):
        allsum.spawn(raise_awkward, 1, device="cpu")
    with pytest.raises(TypeError, match="the result of rank 0 cannot be pickled"):
        allsum.spawn(lambda comm: comm, 1, device="cpu")


def test_spawned_ranks_end_with_their_parent():
    rank = "lambda comm: (print(flush=True), os.kill(os.getppid(), 9), time.sleep(600))"
    result = run_python(f"import allsum, os, time; allsum.spawn({rank}, 1, device='cpu')")
    assert (result.returncode, result.stdout) == (-9, "\n")  # the rank held this pipe, so it has ended too


def start_by_hand(rank, size, job, **environment):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "TORCHELASTIC_RUN_ID": job}
    code = "import allsum, sys; comm = allsum.init(device='cpu', timeout=60); print(flush=True); sys.stdin.read()"
    environment = os.environ | {name: str(value) for name, value in (place | environment).items()}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-P", "-c", code], env=environment, text=True, **pipes)


def test_ranks_on_different_builds_are_named(tmp_path):
    shutil.copytree(Path(allsum.__file__).parent, tmp_path / "allsum")
    with (tmp_path / "allsum/runtime/numeric.cuh").open("a") as header:
        header.write("// another build\n")
    ranks = [start_by_hand(rank, 3, tmp_path, **({"PYTHONPATH": tmp_path} if rank == 1 else {})) for rank in range(3)]
    for rank in ranks:
        errors = rank.communicate(timeout=120)[1]
        assert re.search("MismatchError: .* builds of allsum\n  ranks 0, 2: build .*\n  rank 1: +build", errors)


def test_a_rank_that_is_claimed_twice_during_start_up_stops_both(tmp_path):
    for rank in [start_by_hand(1, 2, tmp_path) for _ in range(2)]:
        assert "two processes claim to be rank 1" in rank.communicate(timeout=120)[1]


def test_a_running_job_keeps_its_ranks(tmp_path):
    ranks = [start_by_hand(rank, 2, tmp_path) for rank in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["\n"] * 2
    assert "two processes claim to be rank 0" in start_by_hand(0, 2, tmp_path).communicate(timeout=120)[1]
    assert [rank.communicate(timeout=120) for rank in ranks] == [("", "")] * 2


def as_nobody(action):
    """Run `action` in a forked child of another user, and return the child's id."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    if (pid := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            os.setuid(NOBODY)
            status = action()
        finally:
            os._exit(status)
    return pid


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_another_user_cannot_join_a_job():
    mesh = Mesh(os.urandom(8).hex(), state := State(Job(0), range(2), timeout_seconds=3))
    address = mesh._address(0)

    def pose_as_rank_1():
        with socket.socket(socket.AF_UNIX) as connection:
            while connection.connect_ex(address):
                time.sleep(0.01)
            try:
                connection.send(np.array([1, 2], "uint32").tobytes())
                return len(connection.recv(1))
            except ConnectionError:
                return 0

    pid = as_nobody(pose_as_rank_1)
    with pytest.raises(allsum.RankTimeoutError, match="rank 1 did not start"):
        mesh.connect()
    mesh.close(), state.close()
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_rank_does_not_talk_to_another_users_socket():
    mesh = Mesh(os.urandom(8).hex(), state := State(Job(1), range(2), timeout_seconds=60))
    address = mesh._address(0)

    def pose_as_rank_0():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            return len(listener.accept()[0].recv(1))

    pid = as_nobody(pose_as_rank_0)
    with pytest.raises(allsum.AllsumError, match=f"belongs to user {NOBODY}"):
        mesh.connect()
    mesh.close(), state.close()
    assert os.waitpid(pid, 0)[1] == 0
