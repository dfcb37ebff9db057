"""The flight recorder of ranks that share only an engine. Nothing is sent while all goes well.

A rank that has waited a while asks those that it waits for, and their watchdogs answer.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from allsum.collectives.control import plain_data
from allsum.collectives.health.recorder import Recorder, Report
from allsum.collectives.health.wording import damaged
from allsum.collectives.network.engines.base import EngineGroup
from allsum.errors import RankError

_ANSWER_SECONDS = 1.0  # a rank that takes longer is frozen, cut off, or holds the GIL
_ASK_AGAIN_SECONDS, _ASK_AGAIN_SECONDS_PER_RANK = 0.2, 0.01


class _Notice(NamedTuple):
    """With neither a report nor an error, it asks for a report."""

    report: Report | None = None
    error: RankError | None = None
    dead: frozenset[int] = frozenset()  # ranks of the engine, known to the sender of the error


class EngineRecorder(Recorder):
    can_be_cut, lag_seconds, tick_seconds = True, 0.4, 0.05

    def __init__(self, group: EngineGroup, members: Sequence[int]) -> None:
        """`members` are the job's ranks, in the group's order."""
        self._group, self._engine, self._members = group, group.engine, members
        self._reports: dict[int, Report] = {}
        self._asked_at: dict[int, float] = {}  # of the ranks that have yet to answer
        self._gone: dict[int, bool] = {}
        self._error: RankError | None = None

    def refresh(self, own: Callable[[], Report]) -> None:
        group, engine, askers = self._group, self._engine, set()
        dead = group.among(engine.dead)  # first, since the last notices of a rank precede its hanging up
        for peer, content in group.notices():
            try:
                report, error, others_dead = plain_data.decode(content, _Notice)
            except plain_data.DamagedMessage as fault:
                self.first_error(damaged(self._members[peer], self._members[group.rank], fault))
                continue
            if error:
                self._error = self._error or error
                engine.dead |= others_dead - {engine.rank}
            elif report:
                self._reports[peer] = dataclasses.replace(report, posted_at=time.monotonic())
                self._asked_at.pop(peer, None)
                if report.closed:
                    self._gone[peer] = False
            else:
                askers.add(peer)
        self._gone = dict.fromkeys(dead, True) | self._gone
        engine.silent |= {group.ranks[rank] for rank in self._asked_at if self.is_silent(rank)}
        if askers:
            self._notify(askers, _Notice(own()))

    def publish(self, report: Report) -> None:
        self._notify(self._group.peers - self._gone.keys(), _Notice(report))

    def ask(self, ranks: Collection[int], at_once: bool = False) -> None:
        # Gloo may find that a rank has died only when it sends to it, so every rank also looks after the next.
        wanted = {*ranks, (self._group.rank + 1) % self._group.size} - {self._group.rank} - self._gone.keys()
        pause_seconds = -math.inf if at_once else max(_ASK_AGAIN_SECONDS, _ASK_AGAIN_SECONDS_PER_RANK * len(wanted))
        due = [rank for rank in wanted - self._asked_at.keys() if self.read(rank).age_seconds > pause_seconds]
        self._asked_at |= dict.fromkeys(due, time.monotonic())
        self._notify(due, _Notice())

    def read(self, rank: int) -> Report:
        return self._reports.get(rank) or Report()

    def is_silent(self, rank: int) -> bool:
        return rank not in self._gone and time.monotonic() - self._asked_at.get(rank, math.inf) > _ANSWER_SECONDS

    def is_answering(self) -> bool:
        return any(rank not in self._gone and not self.is_silent(rank) for rank in self._asked_at)

    def gone(self) -> Mapping[int, bool]:
        return self._gone

    def first_error(self, own: RankError | None = None) -> RankError | None:
        if own and not self._error:
            self._notify(self._group.peers - self._gone.keys(), _Notice(error=own, dead=frozenset(self._engine.dead)))
            self._error = own
        return self._error

    def _notify(self, peers: Collection[int], notice: _Notice) -> None:
        self._group.notify(peers, plain_data.encode(notice))
