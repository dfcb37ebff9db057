"""Agree on the ranks that go on after a failure, and make them a group, though more may die meanwhile.

Each rank proposes a set of survivors, which only ever gets smaller: it drops a rank that has gone, that is overdue, or
that a peer has dropped. Once all in its set propose the same, it builds their group and says that it is ready. Once all
are ready, or any has returned, it returns too. It keeps the group until it agrees on another, since a peer may have
heard the last word of a rank that then died.
"""

import time

from allsum.collectives.bootstrap.joining import join_subgroup
from allsum.collectives.bootstrap.membership import Membership
from allsum.collectives.health.recorder import Proposal
from allsum.collectives.health.waits import Stopwatch
from allsum.collectives.health.wording import for_members, name_ranks
from allsum.errors import RankError, RankLostError, RankTimeoutError

SUSPECT_SECONDS = 1.0  # for a rank that caused a timeout to show up

_POLL_SECONDS = 0.002
MOST_ATTEMPTS = 16


def shrink(parent: Membership) -> Membership:
    """Ranks here are the job's."""
    return _Shrink(parent).run()


def timed_out(error: Exception | None) -> set[int]:
    return set(error.world_ranks if isinstance(error, RankTimeoutError) else ())


class _Shrink:
    _own: Proposal
    _stopwatch: Stopwatch  # since that last changed

    def __init__(self, parent: Membership) -> None:
        self._parent, self._state, self._rank = parent, parent.state, parent.state.job.rank
        self._built: tuple[Proposal, Membership] | None = None
        self._suspects = timed_out(self._state.error) | timed_out(self._state.job.cause)
        self._propose(frozenset(self._state.members) - self._gone(), attempt=0)

    def run(self) -> Membership:
        try:
            with self._state.waiting() as wait:
                while not (membership := self._step()):
                    wait.show([self._state.index[rank] for rank in self._behind(self._proposals())])
                    time.sleep(_POLL_SECONDS)
                return membership
        except BaseException:
            self._discard()
            raise

    def _step(self) -> Membership | None:
        gone, proposals, own = self._gone(), self._proposals(), self._own  # in this order: last words come first
        if self._built and any(each.final and each[:2] == self._built[0][:2] for each in proposals.values()):
            return self._finish()
        for rank, theirs in proposals.items():
            if self._rank not in theirs.survivors and (theirs.final or rank in own.survivors or rank in gone):
                text = f"rank {self._rank} came too late: {name_ranks(theirs.survivors)} went on without it"
                raise for_members(RankTimeoutError(text, [self._rank]), self._state.members)

        survivors, attempt = own.survivors - gone - self._overdue(proposals), own.attempt
        for theirs in (proposals[rank] for rank in survivors if rank in proposals):
            survivors, attempt = survivors & theirs.survivors, max(attempt, theirs.attempt)
        if (survivors, attempt) != own[:2]:
            self._propose(survivors, attempt)
        elif not self._behind(proposals):
            if own.ready:
                return self._finish()
            self._build(proposals)
        return None

    def _build(self, proposals: dict[int, Proposal]) -> None:
        state, own = self._state, self._own
        self._discard()
        self._require_majority()
        ranks = [rank for rank, member in enumerate(state.members) if member in own.survivors]
        tags = [proposals.get(state.members[rank], own).tag for rank in ranks]
        name = f"shrink {own.attempt} to {len(ranks)} from {ranks[0]}"
        try:
            self._built = own, join_subgroup(self._parent, name, ranks, tags, lambda _: self._has_changed())
        except RankError as error:
            # Its blame may be wrong, since peers leave it for their own reasons. Those at fault will not try again.
            if own.attempt >= MOST_ATTEMPTS:
                raise
            self._suspects |= timed_out(error)
            self._propose(own.survivors, own.attempt + 1)
        else:
            self._own, self._stopwatch = own._replace(ready=True), Stopwatch()
            state.propose(self._own)

    def _finish(self) -> Membership:
        assert self._built
        (proposal, membership), self._built, job = self._built, None, self._state.job
        self._state.propose(proposal._replace(ready=True, final=True))
        with job.lock:
            job.cause = None
        if job.tell_launcher and (evicted := set(self._state.members) - proposal.survivors - self._gone()):
            job.tell_launcher(evicted)
        return membership

    def _propose(self, survivors: frozenset[int], attempt: int) -> None:
        self._own, self._stopwatch = Proposal(survivors, attempt, self._parent.control.reserve_tag()), Stopwatch()
        self._state.propose(self._own)

    def _discard(self) -> None:
        if self._built:
            (_, membership), self._built = self._built, None
            membership.state.abandon("gave up this attempt to shrink")
            membership.state.propose(self._own._replace(final=True))  # for a rank that returned it, and was dropped
            membership.leave()

    def _gone(self) -> set[int]:
        with self._state.job.lock:
            return {self._state.members[rank] for rank in self._state.gone}

    def _proposals(self) -> dict[int, Proposal]:
        reports = ((self._state.members[rank], self._state.recorder.read(rank)) for rank in self._state.peers)
        return {rank: report.proposal for rank, report in reports if report.proposal}

    def _behind(self, proposals: dict[int, Proposal]) -> set[int]:
        """The survivors that have yet to come as far as this rank."""
        own = self._own
        level = {rank for rank, each in proposals.items() if each[:2] == own[:2] and each.ready >= own.ready}
        return set(own.survivors - level - {self._rank})

    def _overdue(self, proposals: dict[int, Proposal]) -> set[int]:
        waited_seconds, behind = self._stopwatch.read(), self._behind(proposals)
        if waited_seconds > self._state.timeout_seconds:
            return behind
        absent = {rank for rank in behind if rank not in proposals or proposals[rank].attempt < self._own.attempt}
        return absent & self._suspects if waited_seconds > SUSPECT_SECONDS else set()

    def _has_changed(self) -> RankError | None:
        others = self._own.survivors - {self._rank}
        left = others & self._gone() | others & self._behind(self._proposals())
        return RankLostError(f"{name_ranks(left)} left during the shrink", left) if left else None

    def _require_majority(self) -> None:
        """Where ranks can be cut off from each other and live on, at most one side may go on."""
        survivors, members, recorder = self._own.survivors, self._state.members, self._state.recorder
        if not recorder.can_be_cut:
            return

        def is_majority_of(ranks: frozenset[int]) -> bool:
            return (2 * len(survivors), min(ranks) in survivors) > (len(ranks), False)

        if not is_majority_of(alive := frozenset(members) - self._gone() | survivors):
            text = (
                f"{name_ranks(survivors)} cannot reach {name_ranks(alive - survivors)}, which may be going on as the "
                "majority. Only one side of a cut network may"
            )
            raise for_members(RankTimeoutError(text, alive - survivors), members)
        vanished = {rank for rank in set(members) - alive if recorder.may_have_missed_news_of(members.index(rank))}
        if not is_majority_of(alive | vanished):
            text = f"rank {self._rank} was not answering when {name_ranks(vanished)} left, and may have been left out"
            raise for_members(RankTimeoutError(text, [self._rank]), members)
