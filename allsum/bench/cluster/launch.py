"""`allsum bench launch`: time `allsum run` beside the launchers that it replaces."""

import importlib.util
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, NamedTuple

from typer import Option

from allsum import settings
from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.jobs import ALLSUM_RUN, job_environment, require_no_launcher
from allsum.bench.report import Column, Report, describe_machine, progress, table_header, table_row
from allsum.errors import AllsumError
from allsum.launch.mpirun import find_mpirun

LAUNCHERS = ("allsum", "openmpi", "mpich", "torchrun")

# One job, with allsum and with the library that each launcher's users would call. The argument is the number of ranks.
_WITH_ALLSUM = """
import sys, allsum, numpy
with allsum.init(device="cpu") as comm:
    x = numpy.ones(1 << 20, "float32")
    comm.all_reduce(x, out=x)
if (x != int(sys.argv[1])).any():
    sys.exit("the sum is wrong")
"""
_WITH_MPI = """
import sys, numpy
from mpi4py import MPI
x = numpy.ones(1 << 20, "float32")
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)
if (x != int(sys.argv[1])).any():
    sys.exit("the sum is wrong")
"""
_WITH_GLOO = """
import sys, torch
torch.distributed.init_process_group("gloo")
torch.distributed.all_reduce(x := torch.ones(1 << 20))
if (x != int(sys.argv[1])).any():
    sys.exit("the sum is wrong")
torch.distributed.destroy_process_group()
"""
# The first rank notes the time and crashes, once the others have had time to start.
_CRASH = """
import os, time
if os.environ["RANK"] == "0":
    time.sleep(0.5)
    print(time.monotonic(), flush=True)
    raise RuntimeError("crash")
time.sleep(60)
"""
_COLUMNS = {
    "job": Column("job", 26),
    "launcher": Column("launcher", 9),
    "median_seconds": Column("median", 7, ".3f"),
    "least_seconds": Column("least", 7, ".3f"),
    "most_seconds": Column("most", 7, ".3f"),
}


class _Launcher(NamedTuple):
    command: list[str]
    own_library: list[str] | None = None  # the program of the job without allsum


def command(
    ranks: Annotated[int, Option(min=1, help="Ranks in each job.")] = 4,
    launchers: Annotated[str | None, Option(help=f"Any of {','.join(LAUNCHERS)}. Default: all installed.")] = None,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each job.")] = 9,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time whole jobs on the CPU under `allsum run`, Open MPI, MPICH and torchrun."""
    require_no_launcher()
    report = Report("launch", json_path, csv_path, machine=describe_machine(None))
    installed = _installed_launchers(str(options.resolve_ranks(ranks, "cpu")))
    names = (
        [options.choose(name, installed, "--launchers") for name in launchers.split(",")] if launchers else installed
    )

    with tempfile.TemporaryDirectory(prefix="allsum-") as bytecode:
        # Two of the launchers would set OMP_NUM_THREADS, and NumPy starts slower without it. An installed package has
        # its bytecode, whatever this shell says about writing it.
        fixed = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        measures = _measures({name: installed[name] for name in names}, ranks, job_environment() | fixed)
        samples = _take_turns(measures, repeats)

    print(f"{ranks} ranks on {report.machine['cores']} cores of {report.machine['cpu']}; seconds over {repeats} runs")
    print(table_header(list(_COLUMNS.values())))
    for (job, launcher), seconds in samples.items():
        values = job, launcher, statistics.median(seconds), min(seconds), max(seconds)
        report.rows.append({"ranks": ranks, **dict(zip(_COLUMNS, values, strict=True))})
        print(table_row(list(_COLUMNS.values()), values))
    report.save()
    return 0


def _installed_launchers(ranks: str) -> dict[str, _Launcher]:
    found = {"allsum": _Launcher([*ALLSUM_RUN, "-n", ranks])}
    # Debian names its two MPIs apart, and mpi4py must then be told which library to load.
    for mpirun in (shutil.which("mpirun.openmpi"), shutil.which("mpirun.mpich"), find_mpirun()):
        version = _run([mpirun, "--version"], os.environ).stdout if mpirun else ""
        if mpirun and "HYDRA" in version:
            found.setdefault("mpich", _Launcher([mpirun, "-n", ranks]))
        elif mpirun and ("Open MPI" in version or "OpenRTE" in version):
            library = ["env", "MPI4PY_LIBMPI=libmpi.so.40"] if mpirun.endswith(".openmpi") else []
            own = [*library, *_python(_WITH_MPI, ranks)] if importlib.util.find_spec("mpi4py") else None
            found.setdefault("openmpi", _Launcher([mpirun, "--allow-run-as-root", "--oversubscribe", "-n", ranks], own))
    if importlib.util.find_spec("torch"):
        flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--no-python"]
        own = ["env", "GLOO_SOCKET_IFNAME=lo", *_python(_WITH_GLOO, ranks)]
        found["torchrun"] = _Launcher([sys.executable, "-m", "torch.distributed.run", *flags], own)
    return found


def _python(code: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", code, *arguments]


def _measures(
    launchers: Mapping[str, _Launcher], ranks: int, environment: Mapping[str, str]
) -> dict[tuple[str, str], Callable[[], float]]:
    """For each job and launcher, a function that runs it and gives its seconds."""
    measures: dict[tuple[str, str], Callable[[], float]] = {}
    for name, (start, own_library) in launchers.items():
        programs = {
            "init, all-reduce, exit": _python(_WITH_ALLSUM, str(ranks)),
            "the same with MPI or Gloo": own_library,
            "true": ["true"],
        }
        for job, program in programs.items():
            if program:
                measures[job, name] = partial(_whole_job_seconds, name, [*start, *program], environment)
        if name == "allsum":
            measures["from a crash to the exit", name] = partial(_crash_to_exit_seconds, start, environment)
    return measures


def _take_turns(
    measures: Mapping[tuple[str, str], Callable[[], float]], repeats: int
) -> dict[tuple[str, str], list[float]]:
    """The order is shuffled, because a job runs slower after a pause. The first round only warms caches."""
    samples: dict[tuple[str, str], list[float]] = {key: [] for key in sorted(measures)}
    with progress((repeats + 1) * len(measures), "launch") as advance:
        for seed in range(repeats + 1):
            for key in random.Random(seed).sample(list(measures), len(measures)):
                samples[key].append(measures[key]())
                advance()
    return {key: seconds[1:] for key, seconds in samples.items()}


def _run(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    seconds = settings.timeout_seconds()
    try:
        return subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=min(seconds, 1e6),
        )
    except subprocess.TimeoutExpired:
        raise AllsumError(f"{command[0]} did not end within ALLSUM_TIMEOUT, {seconds:g} s") from None


def _whole_job_seconds(launcher: str, command: Sequence[str], environment: Mapping[str, str]) -> float:
    start = time.monotonic()
    if (result := _run(command, environment)).returncode:
        raise AllsumError(f"the job failed under {launcher}:\n{result.stderr}")
    return time.monotonic() - start


def _crash_to_exit_seconds(launcher: Sequence[str], environment: Mapping[str, str]) -> float:
    crashed_at = float(_run([*launcher, *_python(_CRASH)], environment).stdout)
    return time.monotonic() - crashed_at
