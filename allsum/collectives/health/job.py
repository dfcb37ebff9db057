"""One rank's view of its whole job. Failure belongs here, so that a chain of waits can be followed across groups."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any, Protocol, TypeVar

from allsum.collectives.health.recorder import Activity
from allsum.collectives.health.status_file import Doing, Snapshot, StatusFile
from allsum.collectives.health.stragglers import Notice, WaitHistory, Waiting
from allsum.collectives.health.watchdog import watchdog
from allsum.errors import RankError, RankLostError

T = TypeVar("T")

_OLDEST_NEWS_SECONDS = 3.0  # of a rank that this one hears of only through others


class Member(Protocol):
    """This rank in one communicator."""

    size: int

    def serial(self) -> int: ...

    def look(self) -> None:
        """Take in the peers' reports, and find this rank's waits."""

    def activity(self) -> Activity | None:
        """Its waits that have a deadline, if there are any."""

    def shown_activity(self) -> Activity | None:
        """For `allsum status`: its waits, or else its last call."""

    def take_waited_seconds(self) -> dict[int, float]:
        """Since this was last called, by the rank that was the last to arrive."""

    def ask_about_waiting(self, ranks: Collection[int]) -> None: ...

    def read_waiting(self, ranks: Collection[int]) -> dict[int, Waiting]:
        """Of those ranks that are members, and have answered."""

    def news(self) -> list[tuple[int, Activity]]:
        """What it knows of the ranks that it waits for, and of those that they wait for."""

    def judge(self) -> tuple[float, list[int]]:
        """End the waits that cannot succeed. Returns what `Watched.tick` does."""

    def set_error(self, error: RankError) -> None: ...

    def diagnose_kernels(self, halted: bool = True) -> None: ...

    def remind_peers(self) -> None:
        """Renew its report where that costs no message."""


class Job:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.lock = threading.RLock()  # between the watchdog and the callers of all its communicators
        self.members: list[Member] = []
        self.dead: dict[int, float] = {}  # and when that became known
        self.chain: dict[int, Activity] = {}
        self.gpu_error: RankError | None = None  # the latest that has halted this rank's kernels
        self.tell_launcher: Callable[[Collection[int]], None] | None = None  # of the ranks that `shrink` has left out
        self.name, self.size = "", 0  # those of its first communicator, for `allsum status`
        self.wait_history, self.notice = WaitHistory(), Notice()
        self._status_file: StatusFile | None = None
        self._cause: RankError | None = None
        self._serials: dict[Member, int] = {}  # when the cause was raised
        self._shared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    @staticmethod
    def named(name: str, rank: int) -> "Job":
        """The same object for as long as any of its communicators is open."""
        if not ((job := _jobs.get((name, rank))) and job.members):
            job = _jobs[name, rank] = Job(rank)
        return job

    def successor(self) -> "Job":
        """Takes the place of a job from `named`, once ranks have been replaced."""
        job = _jobs[self.name, self.rank] = Job(self.rank)
        job.introduce(self.name, self.size)
        job.tell_launcher = self.tell_launcher
        return job

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """An object that all of this rank's communicators use."""
        found = self._shared.get(key)
        return self._shared.setdefault(key, make()) if found is None else found

    def introduce(self, name: str, size: int) -> None:
        """`name` is equal on the job's ranks on this machine. The first one stands."""
        self.name, self.size = self.name or name, max(self.size, size)

    def add(self, member: Member) -> None:
        with self.lock:
            self.members = [*self.members, member]
        watchdog.watch(self)

    def remove(self, member: Member) -> None:
        with self.lock:
            self._cause = self.cause
            self.members = [each for each in self.members if each is not member]
            self._serials.pop(member, None)
            self.wait_history.add(member.take_waited_seconds())
            if not self.members:
                self.hide()
        if not self.members:
            watchdog.forget(self)
            if self.members:  # another thread has added one meanwhile
                watchdog.watch(self)

    def hide(self) -> None:
        if file := self._status_file:
            self._status_file = None
            file.close()

    @property
    def cause(self) -> RankError | None:
        """The error that this rank has stopped at. Any later call shows that it has gone on."""
        if any(member.serial() != self._serials.get(member, 0) for member in self.members):
            return None
        return self._cause

    @cause.setter
    def cause(self, error: RankError | None) -> None:
        self._cause, self._serials = error, {member: member.serial() for member in self.members}

    def stop_at(self, error: RankError) -> None:
        """The peers learn of this cause, even if the process ends at once."""
        with self.lock:
            is_news, self.cause = self.cause is not error, error
            for member in self.members if is_news else ():
                member.remind_peers()

    def tick(self) -> tuple[float, list[int]]:
        with self.lock:
            for member in self.members:
                self._safely(member, member.look)
            self.update_chain()
            pauses = list(filter(None, (self._safely(member, member.judge) for member in self.members)))
            if self.members and self.name:
                self._safely(self.members[0], self._watch_for_stragglers)
                self._safely(self.members[0], self._show)
        return min((seconds for seconds, _ in pauses), default=0.1), [each for _, some in pauses for each in some]

    def _watch_for_stragglers(self) -> None:
        if not self.wait_history.is_due():
            return
        for member in self.members:
            self.wait_history.add(member.take_waited_seconds())
        self.wait_history.end_sample()
        if self.rank == 0 and (own := self.wait_history.waiting):
            widest = max(self.members, key=lambda member: member.size)
            self.notice.step(own, self.size, widest.ask_about_waiting, widest.read_waiting)

    def _show(self) -> None:
        shown = filter(None, (member.shown_activity() for member in self.members))
        own = min(shown, key=lambda each: (not each.waiting_for, each.seconds), default=Activity("has made no call"))
        chain = {rank: Doing.of(activity) for rank, activity in ({self.rank: own} | self.chain).items()}
        with contextlib.suppress(OSError):  # a process that has run out of descriptors is not shown
            self._status_file = self._status_file or StatusFile()
            self._status_file.write(
                Snapshot(self.name, self.size, self.rank, time.monotonic(), chain, self.wait_history.waiting)
            )

    def _safely(self, member: Member, step: Callable[[], T]) -> T | None:
        """A communicator that cannot be watched must fail, and must not take the watchdog from the others."""
        try:
            return step()
        except Exception as error:
            with contextlib.suppress(Exception):
                member.set_error(RankLostError(f"the watchdog of rank {self.rank} failed with {error!r}", [self.rank]))
            return None

    def update_chain(self) -> None:
        news = [entry for member in self.members for entry in member.news()]
        news.sort(key=lambda entry: -entry[1].age_seconds)  # so that the latest of each rank stands
        self.chain = {rank: activity for rank, activity in news if activity.age_seconds < _OLDEST_NEWS_SECONDS}
        self.chain.pop(self.rank, None)
        if waits := [activity for member in self.members if (activity := member.activity())]:
            first = max(waits, key=lambda activity: activity.shrinking)
            others = () if first.shrinking else (activity.waiting_for for activity in waits)
            self.chain[self.rank] = first._replace(waiting_for=first.waiting_for.union(*others))


_jobs: "weakref.WeakValueDictionary[tuple[str, int], Job]" = weakref.WeakValueDictionary()
