"""When a wait must end, and with which error. The watchdog applies these rules to every communicator."""

import collections
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from allsum.collectives.algorithms.device.workspace import Failure
from allsum.collectives.health import diagnosis, history
from allsum.collectives.health.job import Job
from allsum.collectives.health.recorder import Activity, Proposal, Recorder, Report
from allsum.collectives.health.stragglers import Waiting
from allsum.collectives.health.waits import KernelStatus, Wait
from allsum.collectives.health.wording import name_ranks
from allsum.errors import AllsumError, RankError, RankLostError
from allsum.runtime import call_path

logger = logging.getLogger("allsum")

NOTICE_SECONDS = 60.0  # a wait this long is logged, once

_GRACE_SECONDS = 0.4  # a rank that is gone may have done its part just before, as in member.cuh
_DOUBT_SECONDS = 0.2  # a wait this long asks what the awaited ranks are doing
_CROSSED_CALL_SECONDS = 0.5
_STALE_SECONDS = 0.5  # a thread that has not shown its wait for this long has left it
_OLDEST_ANSWER_SECONDS = 3.0  # of a rank that was asked how long it has waited
_MARK_SECONDS = 0.04  # a waiting kernel renews its marks within this time
_SETTLE_SECONDS = 0.02  # for a failed kernel's other threads to record whom they were missing
_ALERT_SECONDS, _ALERT_TICK_SECONDS = 1.0, 0.01  # just after a peer has gone, errors are about to follow


class Policy(call_path.Calls):
    """Ranks are the communicator's, except in errors and activities."""

    def __init__(self, job: Job, members: Sequence[int], timeout_seconds: float) -> None:
        super().__init__()
        self.job, self.members, self.timeout_seconds = job, tuple(members), timeout_seconds
        self.index = {member: rank for rank, member in enumerate(members)}
        self.rank, self.size = self.index[job.rank], len(members)
        self.peers = frozenset(range(self.size)) - {self.rank}
        self.recorder = Recorder()
        self.refusal: AllsumError | None = None  # why no further call may start
        self.error: RankError | None = None
        self.heard: RankError | None = None  # a peer's error, which this rank takes up once it needs that peer
        self.failed_serial = 0  # of the call that met the error
        self.closed = False
        self.stage = "start-up"  # what it waits in, before it has made a call
        self.gone: dict[int, float] = {}  # the ranks that have died or closed, and when that became known
        self.proposal: Proposal | None = None
        self.statuses: list[KernelStatus] = []
        self.host_waits: dict[int, tuple[Wait, float]] = {}  # by thread, with when it was shown
        self.find_stall: Callable[[], Wait | None] | None = None  # of work that an engine has on the GPU
        self.aborts: list[Callable[[], None]] = []  # each ends the waits of an engine
        self.doubts_calls = False  # whether ranks can be in different calls, and none of them notice
        # Each returns totals of seconds, by the rank that was the last to arrive.
        self.wait_counters: list[Callable[[], Mapping[int, float]]] = []
        self.waited_on_host: dict[int, float] = collections.defaultdict(float)
        self._waited_before: collections.Counter[int] = collections.Counter()
        self._seen_serial, self._busy_at = 0, time.monotonic()  # when it was last seen to make a call or wait
        self._waits: list[Wait] = []
        self._kernel_waits: list[Wait] = []
        self._marks_taken_at = 0.0
        self._history: tuple[int, tuple[history.Entry, ...]] = 0, ()
        self._has_asked_all = self._noticed = False

    def set_timeout(self, seconds: float) -> None:
        with self.job.lock:
            self.timeout_seconds = seconds
            self.tell_kernels()

    def adopt(self, status: KernelStatus) -> None:
        with self.job.lock:
            self.statuses = [*self.statuses, status]
            self.tell_kernels()

    def tell_kernels(self) -> None:
        for status in self.statuses:
            status.tell(self.timeout_seconds, self.gone)

    def set_error(self, error: RankError, serial: int = 0) -> None:
        """End the communicator on every rank. The first error stands."""
        with self.job.lock:
            if self.refusal:
                return
            self.alert()
            self.failed_serial, self.refusal, self.error = serial, error, error  # even if the peers cannot be told
            first = self.recorder.first_error(error) or error
            self.refusal = self.error = first
            logger.debug("rank %d: %s", self.job.rank, first)
            self._end_waits()

    def lost(self, ranks: Collection[int], wait: Wait) -> RankError:
        with self.job.lock:
            reports = {self.members[rank]: self.recorder.read(rank) for rank in ranks}
            return diagnosis.lost(reports, self.job.rank, self.entry_for(wait.serial))

    def entry_for(self, serial: int) -> history.Entry | None:
        return history.entry_of(self, serial) or history.entry_of(self, self.serial())

    def publish(self) -> None:
        self.recorder.publish(self.report())

    def remind_peers(self) -> None:
        if not self.recorder.can_be_cut:
            self.publish()

    def report(self) -> Report:
        if self._history[0] != (serial := self.serial()):
            self._history = serial, history.recent(self)
        entries, chain = self._history[1], dict(self.job.chain)
        if self.closed or self.job.rank not in chain or (self.job.cause and not chain[self.job.rank].shrinking):
            chain[self.job.rank] = self._idle(entries[-1] if entries else None)
        is_exact = self.recorder.can_be_cut or not self.has_captured()  # through an engine, all ranks capture together
        waiting = self.job.wait_history.waiting
        return Report(time.monotonic(), entries, is_exact, self.count(), chain, self.proposal, self.closed, waiting)

    def waited_seconds(self) -> collections.Counter[int]:
        with self.job.lock:
            totals = collections.Counter(self.waited_on_host.copy())
            for count in (*(status.waited_seconds for status in self.statuses), *self.wait_counters):
                totals.update(count())
            return totals

    def take_waited_seconds(self) -> dict[int, float]:
        totals = self.waited_seconds()
        added, self._waited_before = totals - self._waited_before, totals
        return {self.members[rank]: seconds for rank, seconds in added.items() if self.timeout_seconds < math.inf}

    def ask_about_waiting(self, ranks: Collection[int]) -> None:
        if not self.refusal:
            self.recorder.ask([self.index[rank] for rank in ranks if rank in self.index])

    def read_waiting(self, ranks: Collection[int]) -> dict[int, Waiting]:
        reports = ((rank, self.recorder.read(self.index[rank])) for rank in ranks if rank in self.index)
        return {
            rank: each.waiting for rank, each in reports if each.waiting and each.age_seconds < _OLDEST_ANSWER_SECONDS
        }

    def look(self) -> None:
        self.recorder.refresh(self.report)
        now = time.monotonic()
        for rank, has_died in self.recorder.gone().items():
            self.gone.setdefault(rank, now)
            if has_died:
                self.job.dead.setdefault(self.members[rank], now)
        self.gone = {self.index[rank]: at for rank, at in self.job.dead.items() if rank in self.index} | self.gone
        self.tell_kernels()
        if not (self.heard or self.refusal) and (heard := self.recorder.first_error()):
            self.heard = heard
            self.alert()
        if now - self._marks_taken_at > _MARK_SECONDS:
            marked = (status.take_wait() for status in self.statuses if not status.page.failure)
            self._kernel_waits, self._marks_taken_at = [wait for wait in marked if wait], now
        self._waits = [wait for wait, at in list(self.host_waits.values()) if now - at < _STALE_SECONDS]
        if not self.refusal:
            self._waits += filter(None, [*self._kernel_waits, self.find_stall and self.find_stall()])
        if self._waits or self._seen_serial != self.serial():
            self._seen_serial, self._busy_at = self.serial(), now

    def activity(self) -> Activity | None:
        # A wait with no deadline listens for what may never come, and holds nothing up.
        if not self._waits or self.timeout_seconds == math.inf or (self.refusal and not self.proposal):
            return None
        return self._waiting()

    def shown_activity(self) -> Activity | None:
        last = self.entry_for(0)
        if self._waits and not self.refusal and (self.timeout_seconds < math.inf or (last and last.number)):
            return self._waiting()
        return self.activity() or (self._idle(last) if last and not self._waits else None)

    def _waiting(self) -> Activity:
        awaited = frozenset(self.members[rank] for wait in self._waits for rank in wait.awaited)
        serial, seconds = self._waits[0].serial, max(wait.seconds for wait in self._waits)
        call = "shrink" if self.proposal else self.entry_for(serial) or self.stage
        text = f"waits for {name_ranks(awaited) if awaited else 'its peers'} in {call}"
        site = "" if self.proposal else history.site_of(self, serial)
        return Activity(text, awaited, self.error, bool(self.proposal), site=site, seconds=seconds)

    def _idle(self, last: history.Entry | None) -> Activity:
        verb = "enqueued" if last and last.is_on_gpu else "finished"
        text, seconds = f"last {verb} {last}" if last else "has made no call", time.monotonic() - self._busy_at
        return Activity(text, cause=self.job.cause, site=history.site_of(self, 0), seconds=seconds)

    def news(self, ranks: Collection[int] | None = None) -> list[tuple[int, Activity]]:
        if ranks is None:
            ranks = {rank for wait in self._waits if self.timeout_seconds < math.inf for rank in wait.awaited}
        news = []
        for rank in ranks:
            report = self.recorder.read(rank)
            if rank in self.gone or self.recorder.is_silent(rank):
                news.append((self.members[rank], diagnosis.absent(report, rank in self.gone)))
            else:
                age = report.age_seconds
                news += (
                    (peer, each._replace(age_seconds=each.age_seconds + age)) for peer, each in report.chain.items()
                )
        return news

    def judge(self) -> tuple[float, list[int]]:
        self.diagnose_kernels()
        longest = max(self._waits, key=lambda wait: wait.seconds, default=None)
        for wait in self._waits:
            if wait.seconds > _DOUBT_SECONDS:
                self.recorder.ask(wait.awaited)
            if not self.refusal and (error := self._error_for(wait, wait is longest)):
                self.set_error(error, wait.serial)
        if self.refusal:
            self._end_waits()  # again, since an interrupt may have cut `set_error` short
        elif self.heard and (self._waits or self.gone):
            for status in self.statuses:
                status.abort()
        self._notice(longest)
        is_alert = time.monotonic() - max(self.gone.values(), default=-math.inf) < _ALERT_SECONDS
        return (
            _ALERT_TICK_SECONDS if is_alert or self.proposal else self.recorder.tick_seconds,
            self.recorder.descriptors(),
        )

    def diagnose_kernels(self, halted: bool = True) -> None:
        """With `halted`, also a kernel that only followed a failed one."""
        with self.job.lock:
            for status in self.statuses:
                if status.page.failure and (halted or status.page.failure != Failure.HALTED):
                    if not self.refusal:
                        self.set_error(self._diagnose(status), status.serial)
                    if status.page.failure != Failure.HALTED:
                        self.job.gpu_error = self.error

    def _diagnose(self, status: KernelStatus) -> RankError:
        failure, rank, call = status.page.failure, self.job.rank, self.entry_for(status.serial)
        if error := status.mismatch(self.members, rank, f"call {call.number}" if call else "a call"):
            return error
        if failure == Failure.HALTED:
            for member in self.job.members:
                member.diagnose_kernels(halted=False)
            cause = self.job.gpu_error or RankLostError(f"a GPU call of rank {rank} failed", [rank])
            return type(cause)(f"{cause}\nOn the GPU of rank {rank}, {call} followed that call.", cause.world_ranks)
        if failure == Failure.INTERRUPTED:
            return RankLostError(f"rank {rank} was interrupted in a call", [rank])
        if failure == Failure.TIMEOUT:
            time.sleep(_SETTLE_SECONDS)
        wait = status.take_wait() or Wait(self.peers, 0.0, serial=status.serial)
        if failure == Failure.TIMEOUT:
            return self._timed_out(wait)
        return self.heard or self.lost(wait.awaited & self.gone.keys() or self.gone or wait.awaited, wait)

    def _error_for(self, wait: Wait, is_longest: bool) -> RankError | None:
        """allsum's kernels find lost ranks by themselves, and most keep their own deadline."""
        if not wait.by_kernel:
            if self.heard and wait.seconds >= self.recorder.lag_seconds:
                return self.heard
            if lost := self._lost_ranks(wait):
                return self.lost(lost, wait)
        if wait.seconds > _DOUBT_SECONDS and self.timeout_seconds < math.inf:
            awaited, call = [self.members[rank] for rank in wait.awaited], self.entry_for(wait.serial)
            if call and (error := diagnosis.deadlock_with_shrink(awaited, self.job.chain, self.job.rank, call)):
                return error
        if not is_longest:
            return None
        if wait.seconds > _CROSSED_CALL_SECONDS and self.doubts_calls:
            self.recorder.ask(self.peers)
            if error := diagnosis.disagreement(self._reports(), quorum=self.size, leave_to_gpus=True):
                return error
        if not (wait.trouble or wait.seconds > self.timeout_seconds):
            self._has_asked_all = False
            return None
        if not self._has_asked_all:
            self._has_asked_all = True
            self.recorder.ask(self.peers, at_once=True)
        if self.recorder.is_answering():
            return None
        if not wait.trouble:
            return self._timed_out(wait)
        absent = [rank for rank in self.peers if rank in self.gone or self.recorder.is_silent(rank)]
        return self.lost(absent, wait) if absent else RankLostError(wait.trouble)

    def _lost_ranks(self, wait: Wait) -> set[int]:
        now = time.monotonic()
        overdue = {rank for rank, at in self.gone.items() if now - at > _GRACE_SECONDS}
        if wait.needs_all and wait.seconds > _GRACE_SECONDS and overdue:
            return overdue
        closed = {rank: report.calls for rank in self.gone if (report := self.recorder.read(rank)).closed}
        if wait.collective and self.count():  # a rank that has been through this call may leave
            return {rank for rank, calls in closed.items() if calls < self.count()} | overdue - set(
                closed
            ) & wait.awaited
        return overdue & wait.awaited

    def _timed_out(self, wait: Wait) -> RankError:
        reports, awaited = self._reports(), set(wait.awaited)
        if error := diagnosis.disagreement(reports, quorum=2):
            return error
        if wait.collective and self.recorder.can_be_cut:  # there, a rank waits directly for only a few of the others
            behind = {rank for rank in self.peers if reports[self.members[rank]].calls < self.count()}
            awaited |= behind | set(filter(self.recorder.is_silent, self.peers))
        self._waits, rank = [wait], self.job.rank
        self.job.update_chain()
        news = sorted(self.news(self.peers), key=lambda entry: -entry[1].age_seconds)
        chain = self.job.chain | dict(news) | {rank: self.job.chain.get(rank, Activity("waits"))}
        blamed = [self.members[rank] for rank in awaited or (self.peers if self.serial() else ())]
        return diagnosis.timed_out(blamed, chain, self.timeout_seconds, rank, self.entry_for(wait.serial))

    def _reports(self) -> dict[int, Report]:
        read = self.recorder.read
        return {member: self.report() if rank == self.rank else read(rank) for rank, member in enumerate(self.members)}

    def _end_waits(self) -> None:
        for status in self.statuses:
            status.abort()
        while self.aborts:
            self.aborts.pop()()

    def _notice(self, wait: Wait | None) -> None:
        noticed, self._noticed = self._noticed, wait is not None and wait.seconds > NOTICE_SECONDS
        if wait and self._noticed and not noticed and self.timeout_seconds < math.inf:
            whom = name_ranks(self.members[rank] for rank in wait.awaited) if wait.awaited else "its peers"
            call = "shrink" if self.proposal else self.entry_for(wait.serial) or self.stage
            logger.warning("rank %d has waited %.0f s for %s in %s", self.job.rank, wait.seconds, whom, call)
