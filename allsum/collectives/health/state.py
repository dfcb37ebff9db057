"""Whether a communicator may start another call. Its first error ends it, on every rank."""

import collections
import copy
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, Self

from allsum.collectives.health import diagnosis, history
from allsum.collectives.health.job import Job
from allsum.collectives.health.policy import Policy
from allsum.collectives.health.recorder import Proposal, Recorder
from allsum.collectives.health.waits import Stopwatch, Wait
from allsum.collectives.health.watchdog import watchdog
from allsum.collectives.health.wording import for_members
from allsum.errors import AllsumError, RankError, RankLostError
from allsum.runtime import call_path

# What a call takes its turn for. Calls with no resource in common may run side by side.
COLLECTIVES_TURN, WHOLE_TURN = (0,), ()


class State(Policy):
    """The caller's side. `Policy` has the watchdog's."""

    def __init__(self, job: Job, members: Sequence[int], timeout_seconds: float) -> None:
        """`members` are the job's ranks, in the communicator's order."""
        super().__init__(job, members, timeout_seconds)
        self.seen = False  # whether the caller knows of the error
        self.before_raising: list[Callable[[], None]] = []  # each runs once, when the caller first sees it
        # During start-up, takes the awaited ranks, and says if they will never come.
        self.guard: Callable[[frozenset[int]], RankError | None] | None = None
        self.count_replays: Callable[[str, int, int, bool], int] = lambda *_: 0
        # Under `--trace`, makes a plan's `run` stamp its start and end on the GPU, as a kernel of allsum's does.
        self.with_stamps: Callable[[Callable[[Any], object]], Callable[[Any], object]] | None = None
        self._outer: State | None = None
        self._site: history.Site | None = None
        self._raised = False
        job.add(self)

    def turn(self, resources: tuple[int, ...] = COLLECTIVES_TURN) -> call_path.Turn:
        return call_path.Turn(self, resources)

    def waiting(self, collective: bool = True) -> "HostWait":
        return HostWait(self, collective)

    def count_wait(self, last: Collection[int], seconds: float) -> None:
        """A call has waited on the host, and these ranks were the last to arrive."""
        if last and self.serial():
            for rank in last:
                self.waited_on_host[rank] += seconds / len(last)
            self.trace_wait(int(seconds * 1e9), min(last) if len(last) == 1 else -1)

    def connect(self, recorder: Recorder) -> None:
        with self.job.lock:
            self.recorder = recorder
            self.remind_peers()
        watchdog.wake()

    def nest_in(self, outer: "State", ranks: Sequence[int]) -> None:
        """These kernels serve only `ranks` of `outer` from now on, so their waits and failures are its own."""
        with self.job.lock:
            for status in self.statuses:
                status.ranks, status.has_deadline = ranks, False
            outer.statuses, self.statuses, self._outer = outer.statuses + self.statuses, [], outer
            outer.before_raising += self.before_raising
            outer.tell_kernels()

    def admit(self, collective: bool) -> None:
        """The call path asks this before each call, once there is an error anywhere."""
        if self.heard and collective:
            self.set_error(self.heard)
        if self.refusal:
            self.refuse()

    def check(self) -> None:
        """Raise what has been found so far."""
        if self._outer:
            return self._outer.check()
        if any(status.page.failure for status in self.statuses):
            self.diagnose_kernels()
        if self.refusal:
            self.refuse()

    @property
    def has_failed(self) -> bool:
        return bool((self._outer or self).error)

    def catch_up(self) -> None:
        """Take up a peer's error, even one that the watchdog has yet to see."""
        with self.job.lock:
            self.look()
            if self.heard:
                self.set_error(self.heard)

    def fail(self, error: RankError) -> NoReturn:
        self.set_error(error)
        self.refuse()

    def abandon(self, reason: str, exception: BaseException | None = None) -> None:
        """Give up on this rank's unfinished calls. The caller needs no error about that."""
        rank = self.job.rank
        cause = self.job.cause if isinstance(exception, RankError) else None
        self.set_error(cause or RankLostError(f"rank {rank} {reason}", [rank]))
        self.seen |= not call_path.is_background()

    def interrupted(self, exception: BaseException) -> NoReturn:
        """A call has stopped half-way, so no later one can succeed."""
        if isinstance(exception, AllsumError) and not self.seen:
            self.check()  # it may be only an effect of the error
        self.abandon(f"was interrupted in a call by {type(exception).__name__}")
        raise exception

    def leave_to(self, remedy: str) -> None:
        """The peers hear why this rank has come here, which may be the error of another communicator."""
        with self.job.lock:
            self.diagnose_kernels()
            dead = {rank: self.recorder.read(self.index[rank]) for rank in self.job.dead if rank in self.index}
            if cause := self.job.cause or (diagnosis.lost(dead, self.job.rank, self.entry_for(0)) if dead else None):
                self.set_error(cause)
            self.abandon(f"left to {remedy} the communicator")

    def propose(self, proposal: Proposal) -> None:
        with self.job.lock:
            self.proposal = proposal
            self.publish()

    def refuse(self) -> NoReturn:
        assert self.refusal
        if self.refusal is not self.error or self.error is None:
            raise copy.copy(self.refusal)
        first, reaches_user = not self._raised, not call_path.is_background()
        self._raised |= reaches_user
        if first and not self._site:
            noted = self.entry(self.failed_serial)
            self._site = noted[3] if noted else call_path.caller()
        error = for_members(self.error, self.members, history.place_of(self._site))
        if not first:
            error.add_note("This communicator failed earlier. It takes only shrink(), heal() and close().")
        self.seen |= reaches_user
        self.job.stop_at(self.error)
        while self.before_raising:
            try:
                self.before_raising.pop()()
            except AllsumError as trouble:
                error.add_note(f"A rank that is still in the call may yet write arrays from empty(): {trouble}")
        raise error from None

    def refuse_nested(self) -> NoReturn:
        raise AllsumError(
            f"rank {self.job.rank} made a call inside another call of the same communicator, as from a signal handler. "
            "Let the handler set a flag, and make the call afterwards"
        )

    def close(self) -> None:
        """The caller then hangs up, and only after that may free the kernels' pages."""
        with self.job.lock:
            if self.closed:
                return
            self.closed, self.refusal = True, AllsumError("this communicator is closed")
            self.alert()
            self.waited_on_host, self.wait_counters = collections.defaultdict(float, self.waited_seconds()), []
            for status in self.statuses:
                status.close()
            self.statuses, self.aborts, self.before_raising, self.find_stall, self.guard = [], [], [], None, None
            self.publish()
        self.job.remove(self)

    def disown(self) -> None:
        """In a forked child, whose calls would pass for its parent's."""
        self.refusal = AllsumError("this communicator belongs to the process that forked this one")
        self.job.lock, self.job.members = threading.RLock(), []
        self.job.hide()
        self.closed, self.statuses, self.wait_counters, self.heard = True, [], [], None
        self.set_tracer()
        self.alert()
        self.forget_turns()


class HostWait:
    """A wait of the calling thread, which shows it to the watchdog at each poll."""

    def __init__(self, state: State, collective: bool) -> None:
        self._state, self._collective, self._stopwatch = state, collective, Stopwatch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._state.host_waits.pop(threading.get_ident(), None)

    def restart(self) -> None:
        """There has been progress."""
        self._stopwatch = Stopwatch()

    def arrived(self, last: Collection[int]) -> None:
        """The wait has ended well, and these ranks were the last. It counts for `stats`."""
        self._state.count_wait(last, self._stopwatch.read())

    def show(self, awaited: Collection[int], needs_all: bool = False, trouble: str = "") -> Wait:
        wait = Wait(frozenset(awaited), self._stopwatch.read(), self._collective, needs_all=needs_all, trouble=trouble)
        self._state.host_waits[threading.get_ident()] = wait, time.monotonic()
        return wait

    def poll(
        self, awaited: Collection[int], lost: Collection[int] = (), needs_all: bool = False, trouble: str = ""
    ) -> None:
        """Raise if the wait must end, as it must when ranks are `lost`: they have hung up without their part."""
        state, wait = self._state, self.show(awaited, needs_all, trouble)
        if lost:
            state.set_error(state.lost(lost, wait))
        elif state.heard and wait.seconds >= state.recorder.lag_seconds:
            state.set_error(state.heard)
        elif state.guard and (error := state.guard(wait.awaited)):
            state.set_error(error)
        state.check()
