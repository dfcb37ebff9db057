"""NCCL's communicator, in the non-blocking mode without which it cannot be aborted safely.

A call in that mode leaves its work to a thread of NCCL's, which may have to connect to peers before it launches a
kernel. So each call here waits, under the watchdog, until that kernel is on the stream.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from allsum.collectives.health.state import State
from allsum.collectives.network.engines.base import BackgroundCall
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.devices import Gpu, call
from allsum.runtime.ordering import join, new_event, new_stream

BYTES = nccl.DATA_TYPES["uint8"]

_SPIN_SECONDS, _NAP_SECONDS = 0.002, 0.0002  # a launch takes less than the spin, and connecting far more
_END_SECONDS = 2.0  # how long ending the communicator may hold up the caller
_HEAD_START_SECONDS = 0.4  # of an error, over the garbage that follows it
_PER_THREAD_STREAM = 2  # CU_STREAM_PER_THREAD, which on NCCL's thread would be another stream

Transfers = Sequence[tuple[int, int, int]]  # address, bytes, peer
Enqueue = Callable[[int], object]  # takes the stream's handle


class _Group(threading.local):
    calls: "list[tuple[NcclEngine, Enqueue, int]] | None" = None


_group = _Group()


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Lets one thread make a native collective for each of several ranks. NCCL gets them when the block ends."""
    calls = _group.calls = []
    try:
        yield
    finally:
        _group.calls = None
    if calls:
        with nccl.group():
            for engine, start, stream in calls:
                engine._start(start, stream)
        for engine, _, _ in calls:
            engine.settle()


def prepare_library(sharing: bool) -> None:
    """`sharing` says whether any two ranks have the same GPU."""
    if nccl.version() < nccl.SHARED_GPU_SINCE and sharing:
        found, needed = (".".join(map(str, version)) for version in (nccl.version(), nccl.SHARED_GPU_SINCE))
        raise AllsumError(f"ranks share a GPU, which takes NCCL {needed} or later, and this is {found}")
    if os.environ.get("NCCL_COMM_BLOCKING", "").strip() == "1":
        raise AllsumError("NCCL_COMM_BLOCKING is 1, with which a call to a lost rank could never be ended; unset it")
    if sharing:
        os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")


class NcclEngine:
    """One thread at a time makes calls. The watchdog may ask for `trouble`, or abort, at any moment."""

    def __init__(
        self,
        state: State,
        gpu: Gpu,
        identity: bytes,
        awaited: Callable[[], frozenset[int]],
        before_abort: Callable[[], None],
    ) -> None:
        """Collective. `awaited` says who may hold up a call. `before_abort` ends any other kernels that NCCL's may be
        queued behind."""
        self._state, self._gpu, self._awaited, self._before_abort = state, gpu, awaited, before_abort
        self._in_use = threading.Lock()  # NCCL allows one call at a time, and its abort frees the communicator
        self._ending: BackgroundCall | None = None
        self._detour: tuple[int, int] | None = None  # a stream and an event
        with gpu.current():
            self._handle = nccl.init_rank(identity, state.size, state.rank, blocking=False)
        try:
            state.aborts.append(self.abort)
            self.settle(needs_all=True)
        except BaseException:
            self.abort()
            raise

    def collective(self, name: str, *arguments: int) -> Enqueue:
        """`arguments` are those of nccl.h, up to the communicator."""
        start = nccl.bind(name, *arguments, self._handle)

        def enqueue(stream: int) -> None:
            self._enqueue(start, stream) if _group.calls is None else _group.calls.append((self, start, stream))

        return enqueue

    def transfers(self, sends: Transfers, recvs: Transfers) -> Enqueue:
        def in_one_group(stream: int) -> None:
            with nccl.group():
                for function, transfers in ((nccl.function("ncclSend"), sends), (nccl.function("ncclRecv"), recvs)):
                    for address, nbytes, peer in transfers:
                        if nbytes:
                            function(address, nbytes, BYTES, peer, self._handle, stream)

        return functools.partial(self._enqueue, in_one_group)

    def settle(self, needs_all: bool = False) -> None:
        """Wait until NCCL's thread has made the latest call. If it fails, the watchdog finds who is at fault."""
        spin_until = time.monotonic() + _SPIN_SECONDS
        with self._state.waiting() as wait:
            while status := self._status():
                if time.monotonic() < spin_until:
                    os.sched_yield()  # that thread may have no other core
                else:
                    wait.poll(self._awaited(), needs_all=needs_all, trouble=self._describe(status))
                    time.sleep(_NAP_SECONDS)

    def trouble(self) -> str:
        """What has gone wrong in NCCL's threads, if anything. The watchdog must not wait for the caller's lock."""
        if not self._in_use.acquire(blocking=False):
            return ""
        try:
            return self._describe(nccl.status_of(self._handle)) if self._handle else ""
        finally:
            self._in_use.release()

    def abort(self) -> None:
        with self._state.job.lock:
            self._ending = self._ending or BackgroundCall(self._abort)

    def close(self, has_graphs: bool) -> None:
        if not (self._ending or has_graphs):  # NCCL would wait until every graph that uses it has been destroyed
            self._ending = BackgroundCall(functools.partial(self._end, "ncclCommDestroy"))
        self._await_end()
        if self._detour:
            with contextlib.suppress(AllsumError):
                call("cuStreamDestroy", self._detour[0])
                call("cuEventDestroy", self._detour[1])

    def _enqueue(self, start: Enqueue, stream: int) -> None:
        if stream == _PER_THREAD_STREAM:
            return self._enqueue_by_detour(start, stream)
        try:
            self._start(start, stream)
            self.settle()
        except BaseException as error:
            try:
                self._state.interrupted(error)
            finally:
                if self._status() == nccl.IN_PROGRESS:  # it could yet launch a kernel on the caller's arrays
                    self._await_end()

    def _start(self, start: Enqueue, stream: int) -> None:
        try:
            with self._in_use:
                if handle := self._handle:
                    start(stream)
        except AllsumError:
            if self._describe(self._status()):  # a lost peer may be the cause, which `settle` will raise
                self.settle()
            raise
        if not handle:
            self._state.refuse()

    def _enqueue_by_detour(self, start: Enqueue, stream: int) -> None:
        with self._gpu.current():
            self._detour = detour, event = self._detour or (new_stream(), new_event())
        join(self._gpu, detour, stream, event)
        self._enqueue(start, detour)
        join(self._gpu, stream, detour, event)

    def _status(self) -> int:
        """A communicator that is being ended never finishes its call."""
        with self._in_use:
            return nccl.status_of(self._handle) if self._handle else nccl.IN_PROGRESS

    def _describe(self, status: int) -> str:
        if status in (0, nccl.IN_PROGRESS):
            return ""
        return f"NCCL failed on rank {self._state.job.rank}: {nccl.describe_status(status)}"

    def _abort(self) -> None:
        time.sleep(_HEAD_START_SECONDS)
        self._before_abort()
        self._end("ncclCommAbort")

    def _end(self, function: str) -> None:
        """On a thread of its own: these two block in every mode, for peers or until graphs are destroyed."""
        with self._in_use:
            handle, self._handle = self._handle, 0
        with self._gpu.current():
            nccl.function(function)(handle)

    def _await_end(self) -> None:
        if self._ending:
            with contextlib.suppress(AllsumError):
                self._ending.wait(_END_SECONDS)
