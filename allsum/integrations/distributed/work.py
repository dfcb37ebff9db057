"""Asynchronous calls that Python carries out. PyTorch's `Work`, in csrc/work.hpp, passes its methods on to these."""

import concurrent.futures
import copy
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch

from allsum.errors import RankError
from allsum.integrations.distributed.failures import Failures, describe, in_background
from allsum.integrations.distributed.waits import Waits, placed
from allsum.runtime import call_path

Callback = Callable[[str | None], None]  # takes the text of an error

_NO_BACKWARD_PASS = -1


class Pending(Protocol):
    def wait(self, seconds: float | None) -> None: ...

    def is_completed(self) -> bool: ...

    def exception(self) -> BaseException | None: ...

    def when_done(self, callback: Callback, for_future: bool) -> None:
        """For GPU tensors, "done" is in the order of the stream that is current in `callback`."""


class HostWork:
    """A thread settles `outcome`. An error stays with the group's `failures` until a caller has seen it."""

    def __init__(self, failures: Failures, waits: Waits, source: Hashable) -> None:
        self.outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._failures, self._waits, self.source, self.site = failures, waits, source, call_path.caller()

    def fail(self, error: BaseException) -> None:
        self._failures.record(self.source, error := placed(error, self.site))
        self.outcome.set_exception(error)

    def give_up(self, error: BaseException) -> None:
        """End with an error that only a caller who awaits this call hears of."""
        own = copy.copy(error) if isinstance(error, RankError) else error  # other calls may end with it too
        self.outcome.set_exception(placed(own, self.site))

    def wait(self, seconds: float | None) -> None:
        if seconds:
            self._waits.limit(self.ends_within, seconds)
        else:
            self.ends_within(None)
        if error := self.exception():
            raise error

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

    def when_done(self, callback: Callback, for_future: bool) -> None:
        # PyTorch does not tell whether a future was awaited. DDP awaits those that it takes during a backward pass.
        awaited = for_future and torch._C._current_graph_task_id() != _NO_BACKWARD_PASS

        def tell(outcome: concurrent.futures.Future[None]) -> None:
            if (error := outcome.exception()) and awaited:
                self._failures.mark_seen(self.source)
            callback(None if error is None else describe(error))

        self.outcome.add_done_callback(tell)


class Batch:
    """The calls that PyTorch has coalesced. `parts` are their `Work`s."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts

    def wait(self, seconds: float | None) -> None:
        for part in self._parts:
            part.wait(timedelta(seconds=seconds or 0))

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> BaseException | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def when_done(self, callback: Callback, for_future: bool) -> None:
        self.wait(None)
        callback(None)
