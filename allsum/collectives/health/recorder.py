"""The flight recorder: what each member of a communicator tells the others about itself.

Reports number ranks as the job does. A recorder's own methods number them as the communicator does.
"""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from allsum.collectives.health.history import Entry
from allsum.collectives.health.stragglers import Waiting
from allsum.errors import RankError


class Activity(NamedTuple):
    """What a rank is doing, in whichever of its communicators."""

    text: str
    waiting_for: frozenset[int] = frozenset()
    cause: RankError | None = None  # the error that it has stopped at, if it has made no call since
    shrinking: bool = False
    age_seconds: float = 0.0  # when the report that holds it was made
    site: str = ""  # the file and line of its call
    seconds: float = 0.0  # for how long it has been doing this
    is_absent: bool = False  # it has gone or does not answer, so this is another rank's word


class Proposal(NamedTuple):
    """A rank's state in `shrink`."""

    survivors: frozenset[int]
    attempt: int
    tag: int  # with which peers are to address it in the new communicator
    ready: bool = False  # it has built that communicator
    final: bool = False  # and returned it


@dataclass(frozen=True)
class Report:
    posted_at: float = 0.0  # on the reader's monotonic clock
    history: tuple[Entry, ...] = ()
    history_is_exact: bool = True  # false once a CUDA graph may replay calls that the host does not see
    calls: int = 0
    chain: Mapping[int, Activity] = field(default_factory=dict)  # itself, those that it waits for, and so on
    proposal: Proposal | None = None
    closed: bool = False
    waiting: Waiting | None = None

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self.posted_at


class Recorder:
    """This base class has no peers yet, as during start-up."""

    can_be_cut = False  # whether ranks can lose sight of each other and all live on
    lag_seconds = 0.0  # by how much news of a rank can overtake the data that it sent before
    tick_seconds = 0.1

    def refresh(self, own: Callable[[], Report]) -> None:
        """Take in what has come, and keep the peers up to date. Only the watchdog calls this."""

    def descriptors(self) -> list[int]:
        """Sockets whose hanging up calls for a `refresh` at once."""
        return []

    def publish(self, report: Report) -> None:
        """Tell every peer, asked or not."""

    def ask(self, ranks: Collection[int], at_once: bool = False) -> None:
        """Have these ranks report afresh."""

    def read(self, rank: int) -> Report:
        return Report()

    def is_silent(self, rank: int) -> bool:
        """Whether it should have reported by now: it is frozen, cut off, or holds the GIL."""
        return False

    def is_answering(self) -> bool:
        """Whether answers to `ask` may yet come."""
        return False

    def may_have_missed_news_of(self, rank: int) -> bool:
        """Whether it has not answered since this rank was itself silent. What it sent then is lost if it has left."""
        return False

    def gone(self) -> Mapping[int, bool]:
        """The ranks that have left, and whether each is known to have died."""
        return {}

    def first_error(self, own: RankError | None = None) -> RankError | None:
        """The first that any member recorded, as far as this rank knows. If there is none, record `own`."""
        return own
