"""The flight recorder of ranks that share only an engine. Nothing is sent while all goes well.

A rank that has waited a while asks those that it waits for, and their watchdogs answer.
"""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from allsum.collectives.control import plain_data
from allsum.collectives.health.recorder import Recorder, Report
from allsum.collectives.health.wording import damaged
from allsum.collectives.network.engines.base import EngineGroup
from allsum.collectives.network.ledger import Counts, Ledger
from allsum.errors import RankError

_ANSWER_SECONDS = 1.0  # a rank that takes longer is frozen, cut off, or holds the GIL
_ASK_AGAIN_SECONDS, _ASK_AGAIN_SECONDS_PER_RANK = 0.2, 0.01
_MOST_CONFIRMING = 16  # the others matter only if most ranks die


class _Notice(NamedTuple):
    """With neither a report nor an error, it asks for a report."""

    report: Report | None = None
    error: RankError | None = None
    dead: frozenset[int] = frozenset()  # ranks of the engine, known to the sender of the error
    silences: int = 0  # how many the asker has had. The answer repeats it
    messages: Mapping[int, Counts] = {}  # with a report


class EngineRecorder(Recorder):
    can_be_cut, lag_seconds, tick_seconds = True, 0.4, 0.05

    def __init__(self, group: EngineGroup, members: Sequence[int], ledger: Ledger) -> None:
        """`members` are the job's ranks, in the group's order."""
        self._group, self._engine, self._members, self._ledger = group, group.engine, members, ledger
        self._reports: dict[int, Report] = {}
        self._asked_at: dict[int, float] = {}  # of the ranks that have yet to answer
        self._gone: dict[int, bool] = {}
        self._error: RankError | None = None
        self._refreshed_at = time.monotonic()
        self._silences = 0
        self._unconfirmed: set[int] = set()  # the ranks that have not answered since the latest

    def refresh(self, own: Callable[[], Report]) -> None:
        group, engine, askers = self._group, self._engine, collections.defaultdict(set)
        self._notice_own_silence()
        dead = group.among(engine.dead)  # first, since the last notices of a rank precede its hanging up
        for peer, content in group.notices():
            try:
                report, error, others_dead, silences, messages = plain_data.decode(content, _Notice)
            except plain_data.DamagedMessage as fault:
                self.first_error(damaged(self._members[peer], self._members[group.rank], fault))
                continue
            if error:
                self._error = self._error or error
                engine.dead |= others_dead - {engine.rank}
            elif report:
                self._reports[peer] = dataclasses.replace(report, posted_at=time.monotonic())
                self._ledger.hear(peer, messages)
                self._asked_at.pop(peer, None)
                if silences == self._silences:
                    self._unconfirmed.discard(peer)
                if report.closed:
                    self._gone[peer] = False
            else:
                askers[silences].add(peer)
        self._gone = dict.fromkeys(dead, True) | self._gone
        engine.silent |= {group.ranks[rank] for rank in self._asked_at if self.is_silent(rank)}
        for silences, peers in askers.items():
            self._notify(peers, _Notice(own(), silences=silences, messages=self._ledger.own.copy()))

    def publish(self, report: Report) -> None:
        self._notify(self._group.peers - self._gone.keys(), _Notice(report, messages=self._ledger.own.copy()))

    def ask(self, ranks: Collection[int], at_once: bool = False) -> None:
        # Gloo may find that a rank has died only when it sends to it, so every rank also looks after the next.
        wanted = {*ranks, (self._group.rank + 1) % self._group.size} - {self._group.rank} - self._gone.keys()
        pause_seconds = -math.inf if at_once else max(_ASK_AGAIN_SECONDS, _ASK_AGAIN_SECONDS_PER_RANK * len(wanted))
        due = [rank for rank in wanted - self._asked_at.keys() if self.read(rank).age_seconds > pause_seconds]
        self._asked_at |= dict.fromkeys(due, time.monotonic())
        self._notify(due, _Notice(silences=self._silences))

    def read(self, rank: int) -> Report:
        return self._reports.get(rank) or Report()

    def is_silent(self, rank: int) -> bool:
        return rank not in self._gone and time.monotonic() - self._asked_at.get(rank, math.inf) > _ANSWER_SECONDS

    def is_answering(self) -> bool:
        return any(rank not in self._gone and not self.is_silent(rank) for rank in self._asked_at)

    def may_have_missed_news_of(self, rank: int) -> bool:
        return rank in self._unconfirmed and not self.read(rank).closed

    def gone(self) -> Mapping[int, bool]:
        return self._gone

    def first_error(self, own: RankError | None = None) -> RankError | None:
        if own and not self._error:
            self._notify(self._group.peers - self._gone.keys(), _Notice(error=own, dead=frozenset(self._engine.dead)))
            self._error = own
        return self._error

    def _notice_own_silence(self) -> None:
        """Notices keep their order, so a peer's answer shows that it has said no more in the meantime."""
        last, self._refreshed_at = self._refreshed_at, time.monotonic()
        if self._refreshed_at - last > _ANSWER_SECONDS:
            self._silences += 1
            self._unconfirmed |= (present := self._group.peers - self._gone.keys())
            following = sorted(present, key=lambda peer: (peer - self._group.rank) % self._group.size)
            self._notify(following[:_MOST_CONFIRMING], _Notice(silences=self._silences))

    def _notify(self, peers: Collection[int], notice: _Notice) -> None:
        self._group.notify(peers, plain_data.encode(notice))
