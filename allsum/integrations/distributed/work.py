"""The handles that asynchronous calls return."""

import concurrent.futures
import time
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allsum.errors import AllsumError, RankError
from allsum.integrations.distributed.failures import Failures, in_background
from allsum.integrations.distributed.waits import Waits, placed
from allsum.runtime import call_path

_POLL_SECONDS = 0.0002
_NO_BACKWARD_PASS = -1


class Work(dist.Work):
    """Finished as soon as it is made. PyTorch passes a `timeout` of zero for none."""

    def __init__(self, tensors: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self.tensors = list(tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        if error := self.exception():
            raise error
        return self.tensors

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> Any:
        self.wait()
        future = torch.futures.Future()
        future.set_result(self.tensors)
        return future


class HostWork(Work):
    """A thread settles `outcome`. An error stays with the group's `failures` until a caller has seen it."""

    def __init__(self, tensors: Sequence[torch.Tensor], failures: Failures, waits: Waits, source: Hashable) -> None:
        super().__init__(tensors)
        self.outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._failures, self._waits, self.source, self.site = failures, waits, source, call_path.caller()

    def fail(self, error: BaseException) -> None:
        self._failures.record(self.source, error := placed(error, self.site))
        self.outcome.set_exception(error)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._waits.limit(self.ends_within, timeout.total_seconds())
        else:
            self.ends_within(None)
        self.result()
        return True

    def ends_within(self, seconds: float | None) -> bool:
        try:
            self.outcome.exception(seconds)
        except TimeoutError:
            return False
        return True

    def is_completed(self) -> bool:
        return self.outcome.done()

    def exception(self) -> BaseException | None:
        error = self.outcome.exception() if self.outcome.done() else None
        if error is not None and not in_background():
            self._failures.mark_seen(self.source)
            self._waits.stop_at(error)
        return error

    def get_future(self) -> Any:
        # PyTorch does not tell whether a future was awaited. DDP awaits those that it takes during a backward pass.
        awaited = torch._C._current_graph_task_id() != _NO_BACKWARD_PASS

        # C++ callers, such as DDP's reducer, would take the argument of `set_exception` for a result. They do see an
        # exception that a callback raises.
        def tensors(_: Any) -> list[torch.Tensor]:
            if awaited and self.outcome.exception():
                self._failures.mark_seen(self.source)
            self.outcome.result()
            return self.tensors

        settled = torch.futures.Future()
        future = settled.then(tensors)
        self.outcome.add_done_callback(lambda _: settled.set_result(None))
        return future


class GpuWork(Work):
    """Work on a side stream. As with NCCL, `wait` holds up the current stream, and the host only with a `timeout`.

    `launch` is for work that is not enqueued yet, and must call `mark`.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], waits: Waits, launch: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(tensors)
        self._waits, self._launch, self._event, self._stream = waits, launch, torch.cuda.Event(), None

    def mark(self, stream: Any, check: Callable[[], None]) -> None:
        """All of the work is now on `stream`. `check` raises what its communicator has found."""
        self._event.record(stream)
        self._stream, self._check = stream, check

    def wait(self, timeout: timedelta | None = None) -> bool:
        current = torch.cuda.current_stream(self._enqueued().device_index)
        self._event.wait(current)
        if timeout:
            self._waits.limit(self._ends_soon, timeout.total_seconds())
            self.result()
        return True

    def exception(self) -> BaseException | None:
        """What is known so far. A kernel that fails also ends, so `is_completed` does not tell."""
        try:
            if self._stream is not None:
                self._check()
        except AllsumError as error:
            return error if isinstance(error, RankError) else None  # or else the group has been destroyed since
        return None

    def is_completed(self) -> bool:
        self._enqueued()
        return self._event.query()

    def get_future(self) -> Any:
        stream = self._enqueued()
        future = torch.futures.Future(devices=[stream.device])
        with torch.cuda.stream(stream):  # whoever waits for the future then waits for this stream
            future.set_result(self.tensors)
        return future

    def _ends_soon(self, seconds: float) -> bool:
        if not self._event.query():
            time.sleep(min(seconds, _POLL_SECONDS))
        return self._event.query()

    def _enqueued(self) -> Any:
        if self._stream is None:
            self._launch()
        if self._stream is None:
            raise RuntimeError("this transfer was never started, because of an earlier error")
        return self._stream


class JointWork(Work):
    def __init__(self, parts: Sequence[Work]) -> None:
        super().__init__([tensor for part in parts for tensor in part.tensors])
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> BaseException | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)
