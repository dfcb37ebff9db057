"""The errors of background calls. One that reaches no caller is raised when its group ends."""

import threading
from collections.abc import Hashable

from allsum.errors import AllsumError, RankError


class BackgroundThread(threading.Thread):
    """It runs background calls and the callbacks of their futures. What is raised in it reaches no caller by itself."""


def in_background() -> bool:
    return isinstance(threading.current_thread(), BackgroundThread)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Failures:
    """One group's. A `source` is a queue, a peer or a message: all of its errors stem from the first."""

    def __init__(self) -> None:
        self._first: dict[Hashable, BaseException] = {}
        self._seen: set[Hashable] = set()
        self._ignored = False

    def record(self, source: Hashable, error: BaseException) -> None:
        self._first.setdefault(source, error)

    def mark_seen(self, source: Hashable) -> None:
        self._seen.add(source)

    def ignore_all(self) -> None:
        self._ignored = True

    def raise_unseen(self, handled: BaseException | None) -> None:
        """`handled` is what the caller is dealing with. A future raises an error anew, with only its text."""
        unseen = [error for source, error in self._first.copy().items() if source not in self._seen]
        unseen = [error for error in unseen if describe(error) not in str(handled)]
        self._first.clear()
        if unseen and not self._ignored:
            first, *others = unseen
            first.add_note("This is the error of a background call on whose work nobody called wait() or exception().")
            for other in others:
                first.add_note(f"Another failed with {describe(other)}")
            raise first


def refusal_after(error: BaseException, ended: str) -> AllsumError:
    """The error for calls that follow a failed one, and that peers would otherwise take for it."""
    text = f"an earlier call ended {ended} with {describe(error)}"
    return type(error)(text, error.ranks, error.world_ranks) if isinstance(error, RankError) else AllsumError(text)
