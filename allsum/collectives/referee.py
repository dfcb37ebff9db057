"""Whether a communicator may start another call. The first failure ends it."""

import collections
import copy
import threading
from collections.abc import Callable
from typing import NoReturn

from allsum.collectives.board import Entry
from allsum.errors import AllsumError, RankError, RankLostError

HISTORY_LENGTH = 16


class Referee:
    """Subclasses find failures, and bring the verdict to the other ranks."""

    def __init__(self, rank: int, timeout_seconds: float) -> None:
        self.rank, self.timeout_seconds = rank, timeout_seconds
        self.turn = threading.RLock()  # held during a call
        self.is_nested: Callable[[], bool] = self.turn._is_owned  # type: ignore[attr-defined]
        self.before_raising: list[Callable[[], None]] = []  # each runs once, when the caller first sees a failure
        self.refusal: AllsumError | None = None  # why no further call may start
        self.verdict: RankError | None = None
        self.collected = False  # whether the verdict has been raised to the caller
        self.history_is_exact = True
        self.gone: set[int] = set()  # ranks that have died or closed the communicator
        self._history: collections.deque[tuple[int | None, str, object]] = collections.deque(maxlen=HISTORY_LENGTH)
        self._calls = 0
        self._closed = False
        self._lock = threading.RLock()  # between a watcher thread and the caller

    def take_turn(self) -> "threading.RLock":
        """The lock to hold for a call, unless this thread is in the middle of one."""
        if self.is_nested():
            self.refuse_nested()
        return self.turn

    def refuse_nested(self) -> NoReturn:
        raise AllsumError(
            f"rank {self.rank} made a call inside another call of the same communicator, as from a signal handler. "
            "Let the handler set a flag, and make the call afterwards"
        )

    def enter(self, channel: str, call: object, collective: bool = True) -> None:
        """Start a call, or refuse to. `str(call)` describes it."""
        if self.refusal is not None:
            self.refuse()
        self._calls += collective
        self._history.append((self._calls if collective else None, channel, call))

    def set_timeout(self, seconds: float) -> None:
        self.timeout_seconds = seconds

    def history(self) -> tuple[Entry, ...]:
        return tuple(Entry(number, channel, str(call)) for number, channel, call in self._history.copy())

    def check(self) -> None:
        """Raise what has been found so far."""
        if self.refusal is not None:
            self.refuse()

    def refuse(self) -> NoReturn:
        assert self.refusal is not None
        error = copy.copy(self.refusal)
        while self.before_raising and not self._closed:
            self.before_raising.pop()()
        if self.collected and not self._closed:
            error.add_note("This communicator failed earlier. It takes only shrink() and close().")
        self.collected = True
        raise error

    def fail(self, verdict: RankError) -> NoReturn:
        self.condemn(verdict)
        self.refuse()

    def condemn(self, verdict: RankError) -> None:
        """End the communicator on every rank. The first verdict stands."""
        raise NotImplementedError

    def abandon(self, reason: str) -> None:
        """Give up on this rank's unfinished calls. The caller has an exception of its own to raise."""
        self.condemn(RankLostError(f"rank {self.rank} {reason}", [self.rank]))
        self.collected = True

    def disown(self) -> None:
        """In a forked child, whose calls would pass for its parent's."""
        self.refusal = AllsumError("this communicator belongs to the process that forked this one")
        self._lock, self._closed = threading.RLock(), True
