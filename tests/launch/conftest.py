import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from allsum.launch.launchers import LAUNCHERS
from tests.launch.helpers import ALLSUM_RUN, DEADLINE_SECONDS, MPI_FLAVOURS, find_mpirun, write_shell_script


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


@pytest.fixture(params=MPI_FLAVOURS)
def mpi(request, tmp_path, monkeypatch):
    """Make `mpirun` and mpi4py's library those of one MPI, over shared memory, and return its name."""
    flavour = request.param
    write_shell_script(tmp_path / "bin" / "mpirun", f'exec {find_mpirun(flavour)} "$@"\n')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    if flavour == "openmpi":
        monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so.40")
        monkeypatch.setenv("OMPI_MCA_pml", "ob1")
        monkeypatch.setenv("OMPI_MCA_btl", "self,vader")
    else:
        monkeypatch.setenv("HYDRA_IFACE", "lo")
        monkeypatch.setenv("UCX_TLS", "self,sm")
        if library := ctypes.util.find_library("mpich"):
            # Debian renames the library that mpi4py's wheel links to.
            found = next(Path("/usr/lib").glob(f"*/{library}"))
            (tmp_path / "bin" / "libmpi.so.12").symlink_to(found)
            monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "bin"), prepend=os.pathsep)
        monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so.12")
    return flavour


@pytest.fixture
def mpirun(mpi, monkeypatch):
    """Like `mpi`, for calling mpirun directly whoever the user is and however few the cores are."""
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    return mpi
