"""Watches over one rank's communicator, so that no wait is silent and all ranks give one verdict on a failure.

A thread wakes when a peer's socket closes, and on a short tick. It tells kernels who is gone, posts this rank's
report, and ends this rank's waits once any rank has posted a verdict.
"""

import logging
import os
import select
import threading
import time

from allsum.collectives import diagnosis
from allsum.collectives.board import Board, Report
from allsum.collectives.mesh import Mesh, Patience
from allsum.collectives.referee import Referee
from allsum.collectives.signature import Signature, counts_mismatch, mismatch, name_ranks, pair_mismatch
from allsum.collectives.workspace import Failure, Status
from allsum.errors import AllsumError, RankError, RankLostError

logger = logging.getLogger("allsum")

NOTICE_SECONDS = 60.0  # a wait this long is logged, once

_TICK_SECONDS = 0.1
_ALERT_TICK_SECONDS = 0.01  # just after a peer has gone, when verdicts are about to follow
_ALERT_SECONDS = 1.0
_GRACE_SECONDS = 0.4  # as in member.cuh
_SETTLE_SECONDS = 0.02  # for a failed kernel's other threads to record whom they were missing
_CROSSED_CALL_SECONDS = 0.5


class Monitor(Referee):
    def __init__(self, mesh: Mesh, board: Board, timeout_seconds: float) -> None:
        super().__init__(mesh.rank, timeout_seconds)
        self.mesh, self.board = mesh, board
        self.shrinking = False
        self._statuses: list[Status] = []
        self._gone_at = self._host_wait_at = -_ALERT_SECONDS
        self._host_wait: dict[int, float] = {}
        self._waits: dict[int, float] = {}  # for how many seconds each rank has been awaited
        self._noticed = False
        self._stop = os.eventfd(0)
        self._watcher = threading.Thread(target=self._watch, name="allsum-monitor", daemon=True)
        self._watcher.start()

    def adopt(self, status: Status) -> None:
        with self._lock:
            status.gone = _mask(self.gone)
            self._statuses.append(status)
        self.set_timeout(self.timeout_seconds)

    def release(self, status: Status) -> None:
        """From now on, only the caller's `status.abort` ends the waits of these kernels."""
        with self._lock:
            self._statuses = [each for each in self._statuses if each is not status]
            status.gone, status.timeout_ns = 0, 2**63

    def set_timeout(self, seconds: float) -> None:
        self.timeout_seconds = seconds
        for status in self._statuses:
            status.timeout_ns = int(min(seconds * 1e9, 2**63))

    def check(self) -> None:
        """Raise what any kernel or the watcher has found."""
        with self._lock:
            self._diagnose_kernels()
        if self.refusal is not None:
            self.refuse()

    def condemn(self, verdict: RankError) -> None:
        with self._lock:
            if self.refusal is None:
                self.refusal = self.verdict = verdict
                logger.debug("rank %d: %s", self.mesh.rank, verdict)
                self._abort_kernels()
                self.post()

    def patience(self, needs_all: bool = True) -> Patience:
        """The rules of a kernel's wait, for one wait on the host."""
        start = time.monotonic()

        def patience(silent: set[int], missing: set[int], lost: set[int]) -> None:
            now = self._host_wait_at = time.monotonic()
            self._host_wait = dict.fromkeys(missing, now - start)
            self.check()
            if not lost and needs_all and silent and now - max(self._gone_at, start) > _GRACE_SECONDS:
                lost = self.gone
            if verdict := self._posted_verdict():
                self.fail(verdict)
            if lost or now - start > self.timeout_seconds:
                with self._lock:
                    self.fail(self._blame(missing, lost))

        return patience

    def post(self) -> None:
        with self._lock:
            state = (frozenset(self._waits), self.verdict, self.shrinking, self._closed)
            self.board.post(Report(time.monotonic(), self.history(), self.history_is_exact, *state))

    def close(self) -> None:
        """Stop watching. The caller then hangs up, and only after that may free the status pages."""
        os.eventfd_write(self._stop, 1)
        self._watcher.join()
        os.close(self._stop)
        with self._lock:
            self._closed = True
            self.refusal = AllsumError("this communicator is closed")
            self._abort_kernels()
            self._statuses.clear()
            self.post()

    def disown(self) -> None:
        super().disown()
        self._statuses = []

    def _watch(self) -> None:
        while True:
            self._tick()
            events = self.mesh.poller(without=self.gone)
            events.register(self._stop, select.POLLIN)
            alert = time.monotonic() - self._gone_at < _ALERT_SECONDS
            ready = [
                descriptor for descriptor, _ in events.poll(1000 * (_ALERT_TICK_SECONDS if alert else _TICK_SECONDS))
            ]
            if self._stop in ready:
                return
            if ready:
                with self._lock:
                    self._gone_at = time.monotonic()
                    self.gone = self.gone | self.mesh.peers_of(ready)
                    for status in self._statuses:
                        status.gone = _mask(self.gone)

    def _tick(self) -> None:
        with self._lock:
            self._diagnose_kernels()
            if self.refusal is None:
                self._collect_waits()
            self.post()
            if self.refusal is not None or not (self._waits or self.gone):
                return
            if self._posted_verdict():
                self._abort_kernels()  # a rank that waits for nothing learns of it in its next call
            longest = max(self._waits.values(), default=0.0)
            if longest > _CROSSED_CALL_SECONDS and (verdict := diagnosis.crossed_calls(self.board.read_all())):
                self.condemn(verdict)
            if longest > NOTICE_SECONDS and not self._noticed:
                call = self.board.read(self.mesh.rank).history[-1]
                logger.warning(
                    "rank %d has waited %.0f s for %s in %s", self.mesh.rank, longest, name_ranks(self._waits), call
                )
            self._noticed = longest > NOTICE_SECONDS

    def _collect_waits(self) -> None:
        """A waiting kernel renews its marks every few milliseconds, so clearing them leaves only current waits."""
        waits = dict(self._host_wait) if time.monotonic() - self._host_wait_at < _TICK_SECONDS else {}
        for status in self._statuses:
            for rank, nanoseconds in enumerate(status.waited_ns[: self.mesh.size]):
                if nanoseconds:
                    waits[rank], status.waited_ns[rank] = nanoseconds / 1e9, 0
        self._waits = waits
        self._noticed &= bool(waits)

    def _diagnose_kernels(self) -> None:
        for status in self._statuses:
            if status.failure and self.refusal is None:
                self.condemn(self._diagnose(status))

    def _diagnose(self, status: Status) -> RankError:
        rank, size = self.mesh.rank, self.mesh.size
        if status.failure == Failure.MISMATCH:
            calls = {peer: str(Signature.decode(*status.signatures[peer])) for peer in range(size)}
            return mismatch(calls, f"array collective {status.call}")
        if status.failure == Failure.PAIR_MISMATCH:
            sent, expected = (Signature.decode(*words).data for words in status.signatures[:2])
            return pair_mismatch(status.sender, sent, rank, expected)
        if status.failure == Failure.COUNTS_MISMATCH:
            return counts_mismatch(status.sender, status.signatures[0][0], rank, status.signatures[1][0])
        if status.failure == Failure.INTERRUPTED:
            self.collected = True
            return RankLostError(f"rank {rank} was interrupted in a call", [rank])
        if status.failure == Failure.TIMEOUT:
            time.sleep(_SETTLE_SECONDS)
        missing = {peer for peer in range(size) if status.waited_ns[peer]} or set(self._waits)
        return self._blame(missing, set() if status.failure == Failure.TIMEOUT else self.gone & missing or self.gone)

    def _blame(self, missing: set[int], lost: set[int]) -> RankError:
        self._waits = dict.fromkeys(missing, 0.0)
        self.post()
        if verdict := self._posted_verdict():
            return verdict
        reports = self.board.read_all()
        if lost:
            return diagnosis.lost(lost, reports, self.mesh.rank)
        return diagnosis.crossed_calls(reports) or diagnosis.timed_out(
            missing, reports, self.gone, self.timeout_seconds
        )

    def _posted_verdict(self) -> RankError | None:
        return next((report.verdict for report in self.board.read_all() if report.verdict), None)

    def _abort_kernels(self) -> None:
        for status in self._statuses:
            status.abort = 1


def _mask(ranks: set[int]) -> int:
    return sum(1 << rank for rank in ranks)
