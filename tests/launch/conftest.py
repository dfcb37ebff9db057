import os
import subprocess
import sys
from pathlib import Path

import pytest

from allsum.launch.launchers import LAUNCHERS
from tests.launch.helpers import ALLSUM_RUN, DEADLINE_SECONDS, mpi_flavours, use_mpi


@pytest.fixture(autouse=True)
def plain_surroundings(tmp_path, monkeypatch):
    """An empty working directory, no GPU, and no trace of a launcher or of a setting that the launcher defers to."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = [name for launcher in LAUNCHERS for name in sum(launcher.apart, launcher.required + launcher.job)]
    for name in (*names, "OMP_NUM_THREADS", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def on_a_gpu(plain_surroundings, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "4")


@pytest.fixture
def start():
    """Start `allsum run` in the background, in a process group of its own as a shell would."""
    started = []

    def start(*arguments, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([*ALLSUM_RUN, *map(str, arguments)], process_group=0, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
            process.wait(DEADLINE_SECONDS)


@pytest.fixture(params=mpi_flavours())
def mpi(request, tmp_path, monkeypatch):
    return use_mpi(request.param, tmp_path / "bin", monkeypatch)


@pytest.fixture
def mpirun(mpi, monkeypatch):
    """Like `mpi`, for calling mpirun directly whoever the user is and however few the cores are."""
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    return mpi
