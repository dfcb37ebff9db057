"""The flight recorder of ranks that share only an engine. Nothing is sent while all goes well.

A rank that has waited a while asks those that it waits for, and their watchdogs answer.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Mapping

from allsum.collectives.health.recorder import Recorder, Report
from allsum.collectives.network.engines.base import EngineGroup
from allsum.errors import RankError

_ANSWER_SECONDS = 1.0  # a rank that takes longer is frozen, cut off, or holds the GIL
_ASK_AGAIN_SECONDS, _ASK_AGAIN_SECONDS_PER_RANK = 0.2, 0.01


class EngineRecorder(Recorder):
    can_be_cut, lag_seconds, tick_seconds = True, 0.4, 0.05

    def __init__(self, group: EngineGroup) -> None:
        self._group, self._engine = group, group.engine
        self._reports: dict[int, Report] = {}
        self._asked_at: dict[int, float] = {}  # of the ranks that have yet to answer
        self._gone: dict[int, bool] = {}
        self._error: RankError | None = None

    def refresh(self, own: Callable[[], Report]) -> None:
        group, engine, askers = self._group, self._engine, set()
        dead = group.among(engine.dead)  # first, since the last notices of a rank precede its hanging up
        for peer, (kind, content) in group.notices():
            if kind == "ask":
                askers.add(peer)
            elif kind == "error":
                self._error = self._error or content[0]
                engine.dead |= content[1] - {engine.rank}
            else:
                self._reports[peer] = dataclasses.replace(content, posted_at=time.monotonic())
                self._asked_at.pop(peer, None)
                if content.closed:
                    self._gone[peer] = False
        self._gone = dict.fromkeys(dead, True) | self._gone
        engine.silent |= {group.ranks[rank] for rank in self._asked_at if self.is_silent(rank)}
        if askers:
            group.notify(askers, ("report", own()))

    def publish(self, report: Report) -> None:
        self._group.notify(self._group.peers - self._gone.keys(), ("report", report))

    def ask(self, ranks: Collection[int], at_once: bool = False) -> None:
        # Gloo may find that a rank has died only when it sends to it, so every rank also looks after the next.
        wanted = {*ranks, (self._group.rank + 1) % self._group.size} - {self._group.rank} - self._gone.keys()
        pause_seconds = -math.inf if at_once else max(_ASK_AGAIN_SECONDS, _ASK_AGAIN_SECONDS_PER_RANK * len(wanted))
        due = [rank for rank in wanted - self._asked_at.keys() if self.read(rank).age_seconds > pause_seconds]
        self._asked_at |= dict.fromkeys(due, time.monotonic())
        self._group.notify(due, ("ask", None))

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
            self._group.notify(self._group.peers - self._gone.keys(), ("error", (own, set(self._engine.dead))))
            self._error = own
        return self._error
