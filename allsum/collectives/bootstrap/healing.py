"""`init` and `heal` under `allsum run --replace`. Both come to a round of launch/roster.py, and join in it."""

import contextlib
import dataclasses
import datetime
import functools
import os
from collections.abc import Callable, Collection
from typing import Any

from allsum.collectives.bootstrap.joining import join
from allsum.collectives.bootstrap.launcher import job_name
from allsum.collectives.bootstrap.membership import Group, Membership
from allsum.collectives.bootstrap.shrink import MOST_ATTEMPTS, SUSPECT_SECONDS, timed_out
from allsum.collectives.health.job import Job
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import name_ranks
from allsum.errors import AllsumError, MismatchError, RankError, RankLostError
from allsum.launch.environment import Placement
from allsum.launch.launchers import ALLSUM, LIFE_VARIABLE, MPICH, OPEN_MPI
from allsum.launch.roster import Entry, Fate, RosterView

_POLL_SECONDS = 0.05
_NEWS_SECONDS = 1.0  # for the launcher to tell of a death that an engine has noticed first
# Timeouts that a replacement waits. The survivors notice a death only in their next call, however far off that is.
_PATIENCE_OF_A_REPLACEMENT = 10


def is_replaced(placement: Placement) -> bool:
    """Whether its launcher replaces ranks."""
    return placement.launcher == ALLSUM.name and LIFE_VARIABLE in os.environ


def no_launcher_replaces() -> AllsumError:
    if OPEN_MPI.size in os.environ or MPICH.size in os.environ:
        return AllsumError(
            "heal cannot work under MPI, whose launcher ends the job when a rank fails. Start it with "
            "`allsum run --replace N`, and on several machines with --nnodes"
        )
    return AllsumError(
        "heal needs a launcher that replaces ranks. Start the job with `allsum run --replace N`, and call it on the "
        "communicator of init()"
    )


class Healer:
    """It has what this process chose in `init`, and serves each `heal` after that."""

    def __init__(self, placement: Placement, group: Group) -> None:
        self._placement, self._group = placement, dataclasses.replace(group, heal=self.heal)

    def start(self) -> Membership:
        return self._join(self._group.timeout_seconds, set(), None)

    def heal(self, failed: State, close_failed: Callable[[], None]) -> Membership:
        """The failed communicators close only once all ranks have come. Until then, `shrink` remains possible."""
        return self._join(failed.timeout_seconds, timed_out(failed.error) | timed_out(failed.job.cause), close_failed)

    def _join(self, timeout_seconds: float, suspects: set[int], close_failed: Callable[[], None] | None) -> Membership:
        placement, attempts = self._placement, 0
        with contextlib.closing(RosterView(job_name(placement), placement.rank)) as roster:
            meeting = _Meeting(placement, roster, timeout_seconds, is_healing=bool(close_failed))
            while True:
                entries = meeting.attend(suspects)
                if close_failed:
                    close_failed()
                try:
                    membership = join(self._group_for(meeting, is_first=not (close_failed or attempts)))
                except AllsumError as error:
                    attempts, suspects = attempts + 1, timed_out(error)
                    if attempts > MOST_ATTEMPTS or not meeting.may_explain(error):
                        raise
                    continue
                roster.joined(meeting.round)
                membership.new_ranks = _new_ranks(entries)
                return membership

    def _group_for(self, meeting: "_Meeting", is_first: bool) -> Group:
        """What the old job knows of its dead must not count against their replacements."""
        group, name = self._group, f"{self._placement.job}/round {meeting.round}"
        if not is_first:
            group = dataclasses.replace(group, job=group.job.successor())
        if group.connect:
            from allsum.collectives.bootstrap import network

            group = dataclasses.replace(group, connect=network.through_store(self._store, f"allsum/{meeting.round}"))
        return dataclasses.replace(group, name=name, timeout_seconds=meeting.timeout_seconds, guard=meeting.guard)

    @functools.cached_property
    def _store(self) -> Any:
        """The launchers have met in it, so it is there."""
        from allsum.collectives.network.engines.gloo import import_distributed

        timeout = datetime.timedelta(seconds=min(self._group.timeout_seconds, 1e6))
        return import_distributed().TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)


def _new_ranks(entries: list[Entry]) -> list[int]:
    """A survivor may have missed a round in which a replacement joined. To that survivor it is still new."""
    oldest = min((entry.joined for entry in entries if entry.born), default=0)
    return [rank for rank, entry in enumerate(entries) if entry.life and not 0 < entry.born <= oldest]


class _Meeting:
    def __init__(self, placement: Placement, roster: RosterView, timeout_seconds: float, is_healing: bool) -> None:
        self._placement, self._roster, self._is_healing = placement, roster, is_healing
        self.timeout_seconds, self.round = timeout_seconds, 0

    def attend(self, suspects: Collection[int]) -> list[Entry]:
        """Start a round, or follow the others to theirs. Returns the roster once all have come."""
        roster, rank, size = self._roster, self._placement.rank, self._placement.size
        (job := Job(rank)).introduce(self._placement.job, size)
        patience = 2 if self._is_healing else _PATIENCE_OF_A_REPLACEMENT if roster.life else 1
        with (
            contextlib.closing(State(job, range(size), patience * self.timeout_seconds)) as state,
            state.waiting() as wait,
        ):
            state.stage = "heal" if self._is_healing else state.stage
            while not roster.entries:
                roster.renew(_POLL_SECONDS)
                wait.poll(state.peers)
            self.round = max(self.round, roster.entries[rank].round) + 1
            lives = {suspect: roster.entries[suspect].life for suspect in suspects}
            while True:
                entries = roster.entries
                self._require_all(entries)
                self.round = max(self.round, *(entry.round for entry in entries))
                behind = {peer for peer, entry in enumerate(entries) if not self._has_come(entry)}
                if not behind:
                    return entries
                if rank in behind:
                    roster.meet(self.round)
                wait.poll(behind - {rank})
                seconds = wait.show(behind - {rank}).seconds
                for peer in behind - {rank} if self._is_healing else ():
                    limit = SUSPECT_SECONDS if lives.get(peer) == entries[peer].life else self.timeout_seconds
                    if seconds > limit and entries[peer].fate == Fate.RUNNING:
                        roster.stop(peer)
                if roster.renew(_POLL_SECONDS):
                    wait.restart()

    def guard(self, awaited: frozenset[int]) -> RankError | None:
        self._roster.renew(0)
        entries = enumerate(self._roster.entries)
        left = [rank for rank, entry in entries if entry.joined < self.round and not self._has_come(entry)]
        return RankLostError(f"{name_ranks(left)} left during start-up", left) if left else None

    def may_explain(self, error: AllsumError) -> bool:
        """Whether another round could do better."""
        if isinstance(error, RankError):
            return not isinstance(error, MismatchError)
        if not self.guard(frozenset()):
            self._roster.renew(_NEWS_SECONDS)
        return bool(self.guard(frozenset()))

    def _has_come(self, entry: Entry) -> bool:
        return (entry.fate, entry.round) == (Fate.RUNNING, self.round)

    def _require_all(self, entries: list[Entry]) -> None:
        if (fate := max(entry.fate for entry in entries)) < Fate.EXITED:
            return
        lost = [rank for rank, entry in enumerate(entries) if entry.fate == fate]
        used = sum(entry.life for entry in entries)
        reason = f"{name_ranks(lost)} exited, and will not be replaced"
        if fate == Fate.NONE_LEFT:
            reason = f"no replacement is left for {name_ranks(lost)}; --replace allowed {used}"
        if self._is_healing:  # not a `RankError`, which the caller would answer with another `heal`
            raise AllsumError(f"cannot heal: {reason}")
        raise RankLostError(f"cannot start: {reason}", lost)
