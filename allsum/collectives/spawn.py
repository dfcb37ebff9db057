"""`spawn`: run a function on several ranks, as processes or as threads, and collect the results."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import cloudpickle

from allsum.collectives.bootstrap.machine import require_rank_count
from allsum.collectives.bootstrap.membership import Group
from allsum.collectives.communicator import Communicator, resolve_timeout
from allsum.collectives.health.job import Job
from allsum.collectives.requests import whole_number
from allsum.collectives.startup import choose_gpu, resolve_transport, start
from allsum.errors import AllsumError, RankLostError

_CAUSE_SECONDS = 1.0  # how long a rank that others call lost may take to report its own failure
_STOP_SECONDS = 5.0  # how long a failure waits for thread ranks, which nothing can stop but their next call

# The child must find allsum, and the caller's modules, wherever the caller did.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from allsum.collectives.spawn import _serve; _serve(int(sys.argv[1]))"


class _Outcome(NamedTuple):
    rank: int
    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class _Task:
    name: str
    gpus: list[int | None]
    timeout_seconds: float
    transport: str
    work: tuple[Callable[..., Any], tuple[Any, ...]]

    def run(self, rank: int, report: Callable[[_Outcome], None], started: Callable[[Communicator], None]) -> None:
        function, args = self.work
        members, gpu = tuple(range(len(self.gpus))), self.gpus[rank]
        try:
            with start(Group(self.name, Job(rank), members, gpu, self.timeout_seconds, self.transport)) as comm:
                started(comm)
                value = function(comm, *args)
        except BaseException as error:
            report(_failure(rank, error))
        else:
            report(_Outcome(rank, value))


def spawn(
    fn: Callable[..., Any],
    ranks: int,
    *,
    args: Iterable[Any] = (),
    threads: bool = False,
    device: str = "auto",
    timeout: float | None = None,
) -> list[Any]:
    """Call `fn(comm, *args)` on each of `ranks` processes, or threads, and return the results in rank order.

    The first failure stops the other ranks and is raised here, with its rank as `.rank` and its traceback as a note.
    Threads share one GPU.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function that takes a communicator")
    if whole_number(ranks, "ranks") < 1:
        raise ValueError(f"ranks is {ranks}; expected at least 1")
    timeout_seconds = resolve_timeout(timeout)
    source, transport = resolve_transport()
    if transport == "mpi":
        raise ValueError(f"{source} is 'mpi', and spawned ranks are no MPI world; use `allsum run --mpi`")
    if transport == "nccl" and threads:
        raise ValueError(f"{source} is 'nccl', which can deadlock thread ranks that share a GPU; use processes")
    if threads:
        # Read when CUDA starts. With the default of 8, streams share hardware queues, and kernels that must run side
        # by side can end up behind each other.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    first_gpu = choose_gpu(device, 0)
    require_rank_count(ranks, first_gpu is not None)
    gpus = [first_gpu if threads or first_gpu is None else choose_gpu(device, rank) for rank in range(ranks)]
    task = _Task(os.urandom(16).hex(), gpus, timeout_seconds, transport, (fn, tuple(args)))
    return _in_threads(task) if threads else _in_processes(task)


def _failure(rank: int, error: BaseException) -> _Outcome:
    error.add_note(f"Raised on rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}")
    with contextlib.suppress(AttributeError):
        error.rank = rank  # type: ignore[attr-defined]
    return _Outcome(rank, error=error)


def _collect(outcomes: "queue.SimpleQueue[_Outcome]", size: int) -> list[Any]:
    """Every rank's value. Of several failures, raise the one that caused the others."""
    received: dict[int, _Outcome] = {}
    error = None
    while len(received) < size and error is None:
        outcome = outcomes.get()
        received[outcome.rank], error = outcome, outcome.error
    if error is None:
        return [received[rank].value for rank in range(size)]
    if isinstance(error, RankLostError):
        with contextlib.suppress(queue.Empty):
            while not received.keys() >= set(error.world_ranks):
                outcome = outcomes.get(timeout=_CAUSE_SECONDS)
                received[outcome.rank] = outcome
        causes = (received[rank].error for rank in error.world_ranks if rank in received)
        error = next((cause for cause in causes if cause is not None), error)
    raise error


def _in_threads(task: _Task) -> list[Any]:
    outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
    communicators: list[Communicator] = []
    workers = [
        threading.Thread(
            target=task.run, args=(rank, outcomes.put, communicators.append), name=f"rank-{rank}", daemon=True
        )
        for rank in range(len(task.gpus))
    ]
    try:
        for worker in workers:
            worker.start()
        return _collect(outcomes, len(workers))
    except BaseException as error:
        for comm in communicators:
            comm.abort(error)
        raise
    finally:
        deadline = time.monotonic() + _STOP_SECONDS
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))


def _in_processes(task: _Task) -> list[Any]:
    try:
        payload = cloudpickle.dumps(task)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"fn and args must be picklable for process ranks: {error}") from error
    outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
    children: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
    try:
        for rank in range(len(task.gpus)):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-c", _CHILD, str(theirs.fileno()), *map(str, sys.path)]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            attendant = threading.Thread(target=_attend, args=(rank, process, ours, payload, outcomes.put), daemon=True)
            children.append((process, attendant))
            attendant.start()
        return _collect(outcomes, len(children))
    except BaseException:
        for process, _ in children:
            process.kill()
        raise
    finally:
        for process, attendant in children:
            process.wait()
            attendant.join(_STOP_SECONDS)


def _attend(
    rank: int, process: "subprocess.Popen[bytes]", pipe: Connection, payload: bytes, report: Callable[[_Outcome], None]
) -> None:
    """Hand one child its task, and report how it ends."""
    with pipe:
        try:
            pipe.send(rank)
            pipe.send_bytes(payload)
            reply = pipe.recv_bytes()
        except (EOFError, OSError):
            status = process.wait()
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
            report(_failure(rank, RankLostError(f"rank {rank} {how}", [rank])))
            return
        try:
            report(pickle.loads(reply))
        except Exception as error:
            report(_failure(rank, error))
        process.wait()  # closing the pipe would tell the child that we died


def _serve(descriptor: int) -> None:
    """The main function of a child."""
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    os.register_at_fork(after_in_child=pipe.close)
    rank, payload = pipe.recv(), pipe.recv_bytes()
    threading.Thread(target=_exit_with_parent, args=(pipe,), daemon=True).start()

    def report(outcome: _Outcome) -> None:
        sys.stdout.flush()  # a failure is followed by a kill
        pipe.send_bytes(_portable(outcome))

    try:
        task = pickle.loads(payload)
    except Exception as error:
        report(_failure(rank, error))
    else:
        task.run(rank, report, lambda comm: None)


def _exit_with_parent(pipe: Connection) -> None:
    with contextlib.suppress(OSError):
        pipe.poll(None)
        os._exit(1)


def _portable(outcome: _Outcome) -> bytes:
    rank, error = outcome.rank, outcome.error
    try:
        data = cloudpickle.dumps(outcome)
        if error is not None:
            pickle.loads(data)  # an exception with a constructor of its own can pickle, and yet not load
        return data
    except Exception as problem:
        if error is None:
            return pickle.dumps(_failure(rank, TypeError(f"the result of rank {rank} cannot be pickled: {problem}")))
    substitute = AllsumError(f"{type(error).__name__}: {error}")
    substitute.__dict__.update(rank=rank, __notes__=error.__notes__)
    return pickle.dumps(_Outcome(rank, error=substitute))
