"""Which rank keeps the others waiting. All ranks are the job's.

A late rank waits less than the others, by as much as it is late. That holds whatever noise there is in the order of
arrival, and for a rank that the others wait for only through other ranks.
"""

import collections
import logging
import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from allsum.collectives.health.wording import name_ranks

logger = logging.getLogger("allsum")

WINDOW_SECONDS = 60.0
LEAST_SHARE = 0.03  # of the window, that makes a straggler

_SAMPLES = 60  # in a window
_SAMPLES_BETWEEN_LOOKS = 10
_WINDOWS_BETWEEN_NOTICES = 10
_MOST_BLAMED = 8  # in a rank's report
_MOST_ASKED = 16  # beside those that are blamed


class Waiting(NamedTuple):
    """The shares of the last window that a rank spent waiting."""

    share: float
    by_rank: Mapping[int, float]  # for those that it waited for longest


class Straggling(NamedTuple):
    ranks: list[int]
    share: float

    def __str__(self) -> str:
        window = "minute" if WINDOW_SECONDS == 60 else f"{WINDOW_SECONDS:g} s"
        return f"{name_ranks(self.ranks)} kept the others waiting for {self.share:.0%} of the last {window}"


def find_straggling(waiting: Mapping[int, Waiting]) -> Straggling | None:
    """Some ranks may be missing, and the straggler among them."""
    lateness = {}
    for rank, own in waiting.items():
        others = [each for peer, each in waiting.items() if peer != rank]
        share = statistics.median(each.share for each in others) - own.share if others else 0.0
        # A rank that makes no calls does not wait either, but nobody waits for it.
        is_awaited = any(each.by_rank.get(rank, 0.0) > share / 4 for each in others)
        may_follow_another = any(peer not in waiting and waited > share for peer, waited in own.by_rank.items())
        if share >= LEAST_SHARE and is_awaited and not may_follow_another:
            lateness[rank] = share
    if not lateness:
        return None
    most = max(lateness.values())
    return Straggling(sorted(rank for rank, share in lateness.items() if share > 0.75 * most), min(most, 1.0))


class WaitHistory:
    """One rank's waits in all of its communicators, over the last window."""

    def __init__(self) -> None:
        self.waiting: Waiting | None = None  # once a whole window has passed
        self._samples: collections.deque[tuple[float, collections.Counter[int]]] = collections.deque()
        self._window: collections.Counter[int] = collections.Counter()
        self._newest: collections.Counter[int] = collections.Counter()

    def is_due(self) -> bool:
        return not self._samples or time.monotonic() - self._samples[-1][0] >= WINDOW_SECONDS / _SAMPLES

    def add(self, seconds: Mapping[int, float]) -> None:
        self._newest.update(seconds)

    def end_sample(self) -> None:
        now, samples = time.monotonic(), self._samples
        if samples:  # the first only says when the window starts
            self._window += self._newest
        samples.append((now, self._newest))
        self._newest = collections.Counter()
        while len(samples) > 2 and now - samples[1][0] >= WINDOW_SECONDS:
            samples.popleft()
            self._window -= samples[0][1]
        if (seconds := now - samples[0][0]) >= WINDOW_SECONDS:
            blamed = {rank: waited / seconds for rank, waited in self._window.most_common(_MOST_BLAMED)}
            self.waiting = Waiting(self._window.total() / seconds, blamed)


class Notice:
    """Rank 0's. Between machines it must ask, so in a large job it asks a few ranks, and those that they blame."""

    def __init__(self) -> None:
        self._samples, self._said_at = 0, -math.inf
        self._asked: set[int] = set()
        self._blamed: set[int] = set()

    def step(
        self,
        own: Waiting,
        size: int,
        ask: Callable[[Collection[int]], None],
        read: Callable[[Collection[int]], dict[int, Waiting]],
    ) -> None:
        """After each sample. The answers to one's questions are read at the next."""
        if time.monotonic() - self._said_at < _WINDOWS_BETWEEN_NOTICES * WINDOW_SECONDS:
            return
        turn, self._samples = self._samples % _SAMPLES_BETWEEN_LOOKS, self._samples + 1
        if turn == 0:
            self._asked = {*range(0, size, -(-size // _MOST_ASKED)), *own.by_rank, *self._blamed} - {0}
            ask(self._asked)
        elif turn == 1:
            waiting = read(self._asked) | {0: own}
            self._blamed = {max(by_rank, key=by_rank.__getitem__) for _, by_rank in waiting.values() if by_rank}
            if straggling := find_straggling(waiting):
                self._said_at, self._samples = time.monotonic(), 0
                logger.warning("%s", straggling)
