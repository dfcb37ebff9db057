"""Where a group's collectives run, in the order of the calls.

A call runs in the caller's own thread and on the current stream, so only `async_op` pays for a detour: through a thread
for host tensors, and through the side stream of csrc/work.hpp for a GPU's.

A call that fails in the background, or after a part of it was made, ends its queue on every rank. Otherwise this
rank's next call would pair with the one that its peers are still in.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import torch

from allsum.collectives.communicator import Communicator
from allsum.errors import AllsumError, RankError
from allsum.integrations.distributed.bootstrap import Bootstrap
from allsum.integrations.distributed.calls import Call
from allsum.integrations.distributed.failures import BackgroundThread, Failures, in_background, refusal_after
from allsum.integrations.distributed.waits import Waits
from allsum.integrations.distributed.work import HostWork

_POLL_SECONDS = 0.0002


class Worker:
    """A thread that does jobs in order. It starts with the first one."""

    def __init__(self, name: str) -> None:
        self.jobs: queue.Queue[tuple[Callable[[], object], HostWork] | None] = queue.Queue()
        self._thread = BackgroundThread(target=self._serve, name=name, daemon=True)

    def submit(self, job: Callable[[], object], work: HostWork) -> None:
        self.jobs.put((job, work))
        if self._thread.ident is None:
            self._thread.start()

    def stop(self, seconds: float | None = None) -> None:
        """Return once the jobs so far have ended, or after `seconds`."""
        if self._thread.is_alive():
            self.jobs.put(None)
            self._thread.join(seconds)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _serve(self) -> None:
        while item := self.jobs.get():
            _settle(*item)
            del item  # and with it the tensors
            self.jobs.task_done()
        self.jobs.task_done()


def _settle(job: Callable[[], object], work: HostWork) -> None:
    try:
        with torch.inference_mode():  # which may write any tensor, as on the caller's thread
            job()
    except Exception as error:
        work.fail(error)
    else:
        work.outcome.set_result(None)


def found_by(check: Callable[[], object]) -> BaseException | None:
    """What is known so far of work on a GPU. A kernel that fails also ends, so its event does not tell."""
    try:
        check()
    except AllsumError as error:
        return error if isinstance(error, RankError) else None  # or else the group has been destroyed since
    return None


def wait_for_gpu(
    waits: Waits, has_ended: Callable[[], bool], seconds: float, exception: Callable[[], BaseException | None]
) -> None:
    def ends_soon(most_seconds: float) -> bool:
        if not has_ended():
            time.sleep(min(most_seconds, _POLL_SECONDS))
        return has_ended()

    waits.limit(ends_soon, seconds)
    if error := exception():
        raise error


class Queue:
    def __init__(self, comm: Communicator, failures: Failures, bootstrap: Bootstrap) -> None:
        self._comm, self._failures, self._bootstrap = comm, failures, bootstrap
        self._worker = Worker(f"allsum-collectives-{comm.device}")
        self._error: BaseException | None = None  # what ended it
        self.check, self.stats = comm.check, comm.stats

    def finish(self) -> None:
        """Wait for the calls so far."""
        self._worker.stop()

    def ready(self) -> Communicator:
        """The communicator, for a call that must follow all earlier ones. It orders those on a GPU by itself."""
        if self._error is not None:
            self._refuse(self._error)
        return self._comm

    def run(self, calls: Sequence[Call], seconds: float | None) -> None:
        """Make the calls that one of PyTorch's stands for. `seconds` is its own timeout."""
        comm, begun = self.ready(), False
        try:
            with self._within(seconds) if seconds else contextlib.nullcontext():
                for call in calls:
                    call(comm)
                    begun = True
        except BaseException as error:
            if begun or in_background():
                self._end(error)
            raise

    def all_reduce(self, x: torch.Tensor, op: str) -> None:
        """`run`, for the call whose host time shows."""
        comm = self.ready()
        try:
            comm.all_reduce(x, op, out=x)
        except BaseException as error:
            if in_background():
                self._end(error)
            raise

    @contextlib.contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        self._comm.set_timeout(seconds)
        try:
            yield
        finally:
            self._comm.set_timeout(self._bootstrap.timeout_seconds)

    def _end(self, error: BaseException) -> None:
        self._error = error
        self._comm.abort(error)
        self._failures.record(self, error)
        if not in_background():
            self._failures.mark_seen(self)

    def _refuse(self, cause: BaseException) -> NoReturn:
        if not in_background():
            self._failures.mark_seen(self)
        raise refusal_after(cause, "this group's collectives") from cause


class HostQueue(Queue):
    """A future's callbacks run on the thread, and may make calls and wait for them, as DDP's PowerSGD hook does.

    Those calls run at once. So on every rank they directly follow the call that led to them, whatever else is queued.
    """

    def ready(self) -> Communicator:
        if self._worker.jobs.unfinished_tasks and not self._worker.is_current():
            self._worker.jobs.join()
        if self._error is not None:
            self._refuse(self._error)
        return self._comm

    def submit(self, calls: Sequence[Call], seconds: float | None) -> HostWork:
        work = HostWork(self._failures, self._bootstrap.waits, self)
        (_settle if self._worker.is_current() else self._worker.submit)(lambda: self.run(calls, seconds), work)
        return work


class GpuQueue(Queue):
    """The `Work` of a call on the side stream asks `wait` and `exception`."""

    def finish(self) -> None:
        super().finish()
        if not self._bootstrap.communicators[self._comm].seen:
            self._comm.synchronize()

    def wait(self, has_ended: Callable[[], bool], seconds: float) -> None:
        wait_for_gpu(self._bootstrap.waits, has_ended, seconds, self.exception)

    def exception(self) -> BaseException | None:
        return found_by(self.check)

    @contextlib.contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        """Kernels read the deadline as they run. So a thread changes it when the stream comes to these, and back."""
        stream = torch.cuda.current_stream(self._comm.device)
        if torch.cuda.is_current_stream_capturing():
            raise ValueError("a call in a CUDA graph has a timeout of its own; set the group's instead")
        started, ended, within = torch.cuda.Event(blocking=True), torch.cuda.Event(blocking=True), super()._within

        def follow() -> None:
            started.synchronize()
            with within(seconds):
                ended.synchronize()
                self._bootstrap.communicators[self._comm].diagnose_kernels()  # while the error would name this limit

        started.record(stream)
        yield
        ended.record(stream)
        self._worker.submit(follow, HostWork(self._failures, self._bootstrap.waits, self))
