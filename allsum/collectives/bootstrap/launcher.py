"""What a rank learns from `allsum run`, and what it tells it."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from allsum.collectives.health.wording import name_ranks
from allsum.errors import AllsumError, RankError, RankLostError
from allsum.launch.environment import Placement, find_placement
from allsum.launch.launchers import ALLSUM
from allsum.launch.mailbox import Inquiry, report_evicted

Guard = Callable[[frozenset[int]], RankError | None]

_ASK_SECONDS = 0.05
_GRACE_SECONDS = 0.3  # a rank that has exited may have done its part just before


def placement_as(rank: int, size: int) -> Placement | None:
    """For ranks that another library has numbered: their placement, if `allsum run` numbers them alike."""
    with contextlib.suppress(AllsumError):  # the variables need not describe this job at all
        if ALLSUM.rank in os.environ and ((placement := find_placement()).rank, placement.size) == (rank, size):
            return placement
    return None


@contextlib.contextmanager
def watching_exits(placement: Placement | None, members: Sequence[int]) -> Iterator[Guard | None]:
    """A guard for the start-up of a group of these ranks of the job."""
    if placement is None or placement.launcher != ALLSUM.name:
        yield None
        return
    asked_at, known_since = 0.0, dict[int, float]()

    def guard(awaited: frozenset[int]) -> RankError | None:
        nonlocal asked_at
        now = time.monotonic()
        overdue = {rank for rank, at in known_since.items() if now - at > _GRACE_SECONDS}
        if lost := overdue and overdue & {members[rank] for rank in awaited}:
            lost = inquiry.at_fault & set(members) or lost
            return RankLostError(f"{name_ranks(lost)} exited before start-up was over", lost)
        if now - asked_at > _ASK_SECONDS:
            asked_at = now
            inquiry.renew()
            known_since.update(dict.fromkeys(inquiry.exited - known_since.keys(), now))
        return None

    with contextlib.closing(Inquiry(job_name(placement), placement.rank)) as inquiry:
        yield guard


def tell_of_evictions(placement: Placement, evicted: Collection[int]) -> None:
    """Every survivor tells its own launcher, which can end only the ranks that it started."""
    first = placement.rank - placement.local_rank
    if placement.launcher == ALLSUM.name:
        here = [rank for rank in evicted if first <= rank < first + placement.local_size]
        report_evicted(job_name(placement), placement.rank, here)


def job_name(placement: Placement) -> str:
    return placement.job.removeprefix(f"{ALLSUM.name}/")
