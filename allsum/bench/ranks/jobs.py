"""Run a generator on every rank, and hand what rank 0 yields to the command that asked.

A job gets a fresh process, `python -m allsum.bench.ranks.worker`: CUDA and NCCL read their settings once, and a process
can be ended when a kernel hangs. Under a launcher, the command's own processes are the ranks.
"""

import contextlib
import fcntl
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.collectives.startup import init
from allsum.errors import AllsumError
from allsum.launch.environment import find_placement

READY = "ready"  # a job that yields this has started up, and sleeps until the jobs before it have ended
JOB_FILE, RESULTS_PIPE, TURN_LOCK = "job", "results", "turn"
ALLSUM_RUN = (sys.executable, "-P", "-m", "allsum", "run")

_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Job:
    """`function(bench_ranks, *arguments)` yields `READY` once, before any result or timing."""

    function: Callable[..., Iterator[Any]]
    arguments: tuple[Any, ...]
    ranks: int
    device: str
    threads: bool = False
    mpi: bool = False  # start the ranks with mpirun
    environment: Mapping[str, str] = field(default_factory=dict)


def launcher_ranks() -> int | None:
    """How many ranks the launcher of this process started, if it has one."""
    place = find_placement()
    return None if place.launcher == "none" else place.size


def require_no_launcher() -> None:
    if launcher_ranks():
        raise ValueError("it starts fresh ranks of its own; run it without a launcher")


def job_environment() -> dict[str, str]:
    """For a job that a benchmark starts. torchrun's PET_* variables describe the cluster's job, not that one."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PET_")}


def is_reporter() -> bool:
    """Whether this process prints and saves the results."""
    return find_placement().rank == 0


def run_jobs(jobs: Sequence[Job]) -> Generator[Any, None, None]:
    """The results of each job in turn. Jobs start up and compile side by side, and measure alone."""
    if all(job.ranks == launcher_ranks() for job in jobs):
        for job in jobs:
            os.environ.update(job.environment)
            with init(device=job.device) as comm:
                yield from (item for item in job.function(BenchRanks(comm), *job.arguments) if item != READY)
        return
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(_start(job)) for job in jobs]
        for results, _ in workers:
            next(results)
        for results, give_turn in workers:
            give_turn()
            yield from results


@contextlib.contextmanager
def _start(job: Job) -> Iterator[tuple[Iterator[Any], Callable[[], None]]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="allsum-")))
        (folder / JOB_FILE).write_bytes(pickle.dumps(job))
        turn = stack.enter_context((folder / TURN_LOCK).open("w"))
        fcntl.flock(turn, fcntl.LOCK_EX)
        os.mkfifo(folder / RESULTS_PIPE)
        keeper = stack.enter_context((folder / RESULTS_PIPE).open("r+b", buffering=0))  # no end of file while open
        pipe = stack.enter_context((folder / RESULTS_PIPE).open("rb"))

        command = [sys.executable, "-P", "-m", "allsum.bench.ranks.worker", str(folder)]
        if job.mpi:
            command = [*ALLSUM_RUN, "--mpi", "-n", str(job.ranks), *command]
        # In a session of its own, so that Ctrl-C reaches only this process, which then ends it.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env={**job_environment(), **job.environment}, start_new_session=True
        )
        stack.callback(_end, process)

        def close_after_exit() -> None:
            process.wait()
            keeper.close()

        threading.Thread(target=close_after_exit, daemon=True).start()
        yield _results(pipe, process), turn.close


def _results(pipe: Any, process: subprocess.Popen[bytes]) -> Iterator[Any]:
    while pipe.peek(1):
        item = pickle.load(pipe)
        if isinstance(item, Exception):
            raise item
        yield item
    if status := process.wait():
        raise AllsumError("the ranks ended with " + (f"status {status}" if status > 0 else f"signal {-status}"))


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
