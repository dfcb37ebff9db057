"""The process that runs one job of `jobs.py`, or one rank of it under mpirun."""

import fcntl
import pickle
import signal
import sys
import traceback
from pathlib import Path

from allsum.bench.ranks.bench_ranks import BenchRanks, ThreadExchange
from allsum.bench.ranks.jobs import JOB_FILE, READY, RESULTS_PIPE, TURN_LOCK, Job
from allsum.collectives.communicator import Communicator
from allsum.collectives.spawn import spawn
from allsum.collectives.startup import init
from allsum.launch.guardian import signal_on_parent_death


def _send(folder: Path, item: object) -> None:
    with (folder / RESULTS_PIPE).open("wb") as pipe:
        fcntl.flock(pipe, fcntl.LOCK_EX)  # several ranks may fail at once
        pipe.write(pickle.dumps(item))


def _send_failure(folder: Path, error: Exception) -> None:
    error.add_note("".join(traceback.format_exception(error)))
    _send(folder, error)


def _run_rank(comm: Communicator, job: Job, folder: Path, exchange: ThreadExchange | None) -> None:
    bench_ranks = BenchRanks(comm, exchange)
    try:
        for item in job.function(bench_ranks, *job.arguments):
            if item == READY:
                bench_ranks.barrier()
            if bench_ranks.rank == 0:
                _send(folder, item)
            if item == READY:
                with (folder / TURN_LOCK).open() as turn:
                    fcntl.flock(turn, fcntl.LOCK_SH)
    except Exception as error:
        # The command ends this process when it reads this. Unwinding instead could wait for a kernel that hangs, and
        # would make the other ranks fail with errors that hide the cause.
        _send_failure(folder, error)
        while True:
            signal.pause()


def main(folder: Path) -> int:
    signal_on_parent_death(signal.SIGTERM)
    job: Job = pickle.loads((folder / JOB_FILE).read_bytes())
    try:
        if job.mpi:
            with init(device=job.device) as comm:
                _run_rank(comm, job, folder, None)
        else:
            exchange = ThreadExchange(job.ranks) if job.threads else None
            spawn(_run_rank, job.ranks, args=(job, folder, exchange), threads=job.threads, device=job.device)
    except Exception as error:
        _send_failure(folder, error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
