"""Gloo as an engine, through PyTorch. It uses process groups of its own, and leaves `torch.distributed`'s alone.

A Gloo transfer cannot be polled, and a wait that times out closes every connection. So transfers are awaited on
other threads with no deadline, and so is the next notice from each peer. Closing aborts those waits.
"""

import collections
import contextlib
import datetime
import functools
import os
import queue
import struct
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from allsum.collectives.control import plain_data
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import claimed_twice
from allsum.collectives.network.engines import gloo_abort
from allsum.collectives.network.engines.base import (
    NOTICE_TAG,
    BackgroundCall,
    Buffer,
    Engine,
    EngineTransfer,
    import_engine,
    keep_result,
)
from allsum.errors import AllsumError, RankError, RankLostError

_FOREVER = datetime.timedelta(days=3650)
_FAREWELL_SECONDS = 2.0
_LAST_NOTICES_SECONDS = 0.5
_POLL_SECONDS = 0.002
_STORE_POLL_SECONDS = 0.02

# A notice travels in frames, since both ends of a transfer must know its length.
_FRAME_TEXT_BYTES = 1020
_FRAME = struct.Struct(f"<HH{_FRAME_TEXT_BYTES}s")  # marks, and the length of the text
_FIRST, _LAST = 1, 2

_loopback_lock, _connecting_on_loopback = threading.Lock(), list[None]()


def import_distributed(purpose: str = "transport 'gloo'") -> Any:
    return import_engine("torch.distributed", purpose, "torch")


def _duration(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(seconds, _FOREVER.total_seconds()))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


@functools.cache
def _job_store(host: str, port: int, serves: bool, timeout_seconds: float) -> Any:
    """Kept until exit, since peers may still need its server. `torch.distributed` can share that server."""
    options = {"is_master": serves, "wait_for_workers": False, "multi_tenant": True}
    return import_distributed().TCPStore(host, port, timeout=_duration(timeout_seconds), **options)


def _in_background(state: State, awaited: Collection[int], function: Callable[[], Any]) -> Any:
    """PyTorch's own waits cannot be interrupted, say nothing, and run on while the process is suspended."""
    call = BackgroundCall(function)
    with state.waiting() as wait:
        while not call.wait(_STORE_POLL_SECONDS):
            wait.poll(awaited)
    return call.result


def meet_at_master(name: str, state: State) -> "GlooEngine":
    """Meet in the store at MASTER_ADDR, where torchrun's agent serves it or else rank 0 does."""
    distributed = import_distributed()
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not host or not port.isdecimal():
        raise AllsumError(
            f"MASTER_ADDR is {host!r} and MASTER_PORT is {port!r}; machines that meet through Gloo need the address of "
            "rank 0's machine, and a free port there"
        )
    serves = state.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    prefix = f"allsum/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
    try:
        served = _in_background(state, {0}, lambda: _job_store(host, int(port), serves, 2 * state.timeout_seconds))
    except distributed.DistError as error:
        action = "serve" if serves else "reach"
        raise AllsumError(
            f"rank {state.rank} cannot {action} the store at {host}:{port}: {_first_line(error)}"
        ) from None
    store = distributed.PrefixStore(prefix, served)
    try:
        _await_ranks(store, state)
    except distributed.DistError as error:
        state.fail(RankLostError(f"the store of rank 0 went away during start-up: {_first_line(error)}", [0]))
    return meet_in_store(store, state)


def meet_in_store(store: Any, state: State, on_loopback: bool = False) -> "GlooEngine":
    """All ranks are known to have come. The store serves no other thread, since Gloo waits in it."""
    return _in_background(
        state, (), lambda: GlooEngine(store, state.rank, state.size, state.timeout_seconds, on_loopback)
    )


def meet_in_file(descriptor: int, state: State) -> "GlooEngine":
    """For ranks that are all on this machine, and hold descriptors of one memory file. The engine closes it."""
    from allsum.collectives.network.engines.memory_store import MemoryStore

    with contextlib.ExitStack() as closing:
        store = closing.enter_context(contextlib.closing(MemoryStore(descriptor)))
        engine = GlooEngine(store, state.rank, state.size, state.timeout_seconds, on_loopback=True)
        engine.owned.push(closing.pop_all())
    return engine


def _await_ranks(store: Any, state: State) -> None:
    """Gloo would wait for them too, but would not name them."""
    store.append("present", f"{state.rank} ")
    try:
        with state.waiting() as wait:
            while True:
                claims = collections.Counter(map(int, store.get("present").split()))
                if repeated := [claimed for claimed, count in claims.items() if count > 1]:
                    state.fail(claimed_twice(repeated))
                if store.check(["error"]):
                    state.fail(plain_data.decode(store.get("error"), RankError))
                if not (missing := set(range(state.size)) - set(claims)):
                    return
                wait.poll(missing)
                time.sleep(_STORE_POLL_SECONDS)
    except RankError:
        with contextlib.suppress(RuntimeError):
            store.set("error", plain_data.encode(state.error))
        time.sleep(10 * _STORE_POLL_SECONDS)  # the others must see that before the store ends with this process
        raise


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Unless the user has named an interface. Thread ranks are in this block together, and the last one restores."""
    with _loopback_lock:
        if is_ours := bool(_connecting_on_loopback) or "GLOO_SOCKET_IFNAME" not in os.environ:
            _connecting_on_loopback.append(None)
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        yield
    finally:
        with _loopback_lock:
            if is_ours:
                _connecting_on_loopback.pop()
                if not _connecting_on_loopback:
                    del os.environ["GLOO_SOCKET_IFNAME"]


class _Waiters:
    """Threads that await transfers. One stays when idle, since starting it costs more than a small hop."""

    def __init__(self) -> None:
        self.threads = weakref.WeakSet[threading.Thread]()
        self._tasks = queue.SimpleQueue[Callable[[], object] | None]()
        self._idle = collections.deque[None]()

    def submit(self, task: Callable[[], object]) -> None:
        try:
            self._idle.pop()
        except IndexError:
            self.threads.add(thread := threading.Thread(target=self._serve, name="allsum-gloo", daemon=True))
            thread.start()
        self._tasks.put(task)

    def close(self) -> None:
        """Each thread ends once no task is left for it."""
        self._tasks.put(None)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task
            if self._idle:
                return
            self._idle.append(None)
        self._tasks.put(None)


class _Works:
    """Transfers that Gloo has been given. Each is kept here until it ends, since dropping one breaks its connection."""

    def __init__(self, engine: "GlooEngine") -> None:
        self._engine = engine
        self._works: list[tuple[int, bool, list[Any]]] = []  # the last is empty if the transfer could not start
        self._awaited: set[int] = set()
        self._succeeded, self._unfinished = False, threading.Lock()
        self._unfinished.acquire()
        engine.unfinished.add(self)

    def add(self, is_send: bool, peer: int, tag: int, buffer: Buffer) -> None:
        work: list[Any] = []
        self._works.append((peer, is_send, work))
        with contextlib.suppress(RuntimeError):
            operation = self._engine.group.send if is_send else self._engine.group.recv
            keep_result(work, operation, [self._engine.torch.from_numpy(buffer)], peer, tag)

    def start(self) -> "_Works":
        self._engine.waiters.submit(self.await_all)
        return self

    def wait(self, seconds: float) -> bool:
        return self._succeeded or self._unfinished.acquire(timeout=seconds)

    def awaited(self) -> set[int]:
        return self._awaited

    def abort(self) -> None:
        for _, is_send, work in list(self._works):
            if work:
                gloo_abort.abort(work[0], is_send)

    def await_all(self) -> bool:
        failed: set[int] = set()
        for peer, _, work in self._works:
            self._awaited = {*failed, peer}
            with contextlib.suppress(RuntimeError):
                if work and work[0].wait(_FOREVER):
                    continue
            failed.add(peer)
            self._engine.note_hang_up(peer)
        self._awaited = failed
        self._works.clear()
        self._engine.unfinished.discard(self)
        if not failed:
            self._succeeded = True
            self._unfinished.release()
        return self._succeeded


class GlooEngine(Engine):
    name, needs_exact_lengths, single_window_bytes = "gloo", True, 4 << 20

    def __init__(self, store: Any, rank: int, size: int, timeout_seconds: float, on_loopback: bool) -> None:
        super().__init__(rank, size)
        self.torch = import_engine("torch", "transport 'gloo'", "torch")
        self.unfinished: set[_Works] = set()
        self.waiters = _Waiters()
        self.owned = contextlib.ExitStack()  # closes with the engine
        self._store = store  # one that is written in Python must outlive the group
        distributed, timeout = import_distributed(), _duration(timeout_seconds)
        try:
            with _on_loopback() if on_loopback else contextlib.nullcontext():
                self.group = distributed.ProcessGroupGloo(distributed.PrefixStore("ranks", store), rank, size, timeout)
        except RuntimeError as error:
            raise AllsumError(
                f"Gloo could not connect the ranks: {_first_line(error)}. GLOO_SOCKET_IFNAME picks its interface"
            ) from None
        self._notices, self._is_closing = collections.deque[tuple[int, bytes]](), False
        self._listeners = {
            peer: threading.Thread(target=self._listen, args=[peer], name="allsum-gloo", daemon=True)
            for peer in range(size)
            if peer != rank
        }
        for listener in self._listeners.values():
            listener.start()

    def start(self, sends: Sequence[EngineTransfer], recvs: Sequence[EngineTransfer]) -> _Works:
        works = _Works(self)
        for is_send, transfers in ((False, recvs), (True, sends)):
            for transfer in transfers:
                works.add(is_send, *transfer)
        return works.start()

    def close(self) -> None:
        # A connection that closes can drop what it has not delivered. A peer asks for one more frame only after it
        # has read all that came before.
        deadline, farewell = time.monotonic() + _FAREWELL_SECONDS, _Works(self)
        for peer in self._listeners.keys() - self.dead - self.silent:
            _send_frame(farewell, peer, b"", 0)
        farewell.start()
        while farewell in self.unfinished and time.monotonic() < deadline:
            farewell.wait(_POLL_SECONDS)
        self._is_closing = True
        for works in list(self.unfinished):
            works.abort()
        self.waiters.close()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for thread in (*self._listeners.values(), *self.waiters.threads):
            if thread.is_alive():  # a thread that left C++ while Python exits would abort the process
                thread.join(max(deadline - time.monotonic(), 0))
        self.unfinished.clear()  # an interrupt may have kept some from any thread, and they would keep the sockets open
        del self.group, self._store
        self.owned.close()

    def note_hang_up(self, peer: int) -> None:
        """Its last notices come first, since they may say why. A listener cannot tell whether its data has come."""
        if (listener := self._listeners[peer]) is not threading.current_thread():
            listener.join(_LAST_NOTICES_SECONDS)
            self.dead.add(peer)

    def _listen(self, peer: int) -> None:
        frame, notice = np.empty(_FRAME.size, np.uint8), b""
        while True:
            (works := _Works(self)).add(False, peer, NOTICE_TAG, frame)
            if self._is_closing:
                works.abort()
            if not works.await_all():
                return
            marks, length, text = _FRAME.unpack(frame.data)
            notice = (b"" if marks & _FIRST else notice) + text[:length]  # an interrupt may have cut one short
            if marks & _LAST:
                self._notices.append((peer, notice))

    def _post(self, notices: Sequence[tuple[int, bytes]]) -> None:
        works = _Works(self)
        for peer, notice in notices:
            for start in range(0, len(notice), _FRAME_TEXT_BYTES):
                stop = start + _FRAME_TEXT_BYTES
                _send_frame(works, peer, notice[start:stop], _FIRST * (start == 0) | _LAST * (stop >= len(notice)))
        works.start()

    def _collect(self) -> Iterator[tuple[int, bytes]]:
        while self._notices:
            yield self._notices.popleft()


def _send_frame(works: _Works, peer: int, text: bytes, marks: int) -> None:
    works.add(True, peer, NOTICE_TAG, np.frombuffer(bytearray(_FRAME.pack(marks, len(text), text)), np.uint8))
