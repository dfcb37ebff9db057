"""Gloo as an engine, through PyTorch. It uses process groups of its own, and leaves `torch.distributed`'s alone.

A Gloo transfer cannot be polled, and a wait that times out closes every connection. So transfers are awaited on
other threads, with no deadline, and a timeout is provoked only to hang up.
"""

import collections
import contextlib
import datetime
import functools
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from allsum.collectives.health.state import State
from allsum.collectives.health.wording import claimed_twice
from allsum.collectives.network.engines.base import (
    ENGINE_TAG,
    NOTICE_TAG,
    BackgroundCall,
    Buffer,
    Engine,
    EngineTransfer,
    import_engine,
    keep_result,
)
from allsum.errors import AllsumError, RankError, RankLostError
from allsum.runtime.dtypes import DType

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX", "band": "BAND", "bor": "BOR", "bxor": "BXOR"}
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
_FOREVER = datetime.timedelta(days=3650)
_FAREWELL_SECONDS = 2.0
_STORE_POLL_SECONDS = 0.02

# A notice travels in frames. Gloo fills a buffer in order, so its last byte tells that a frame has come.
_FRAME_TEXT_BYTES = 1023
_MORE, _LAST, _FIRST, _NOTHING = 1, 2, 4, 8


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
                    state.fail(pickle.loads(store.get("error")))
                if not (missing := set(range(state.size)) - set(claims)):
                    return
                wait.poll(missing)
                time.sleep(_STORE_POLL_SECONDS)
    except RankError:
        with contextlib.suppress(RuntimeError):
            store.set("error", pickle.dumps(state.error))
        time.sleep(10 * _STORE_POLL_SECONDS)  # the others must see that before the store ends with this process
        raise


class _Works:
    """Transfers that Gloo has been given. Each is kept here until it ends, since dropping one breaks its connection."""

    def __init__(self, engine: "GlooEngine") -> None:
        self._engine = engine
        self._works: list[tuple[int | None, list[Any]]] = []  # by peer. The list is empty if it could not start
        self._awaited: set[int] = set()
        self._succeeded, self._unfinished = False, threading.Lock()
        self._unfinished.acquire()
        self.thread = threading.Thread(name="allsum-gloo", daemon=True)
        engine.unfinished.add(self)

    def add(self, peer: int | None, operation: Callable[..., Any], *arguments: Any) -> None:
        work: list[Any] = []
        self._works.append((peer, work))
        with contextlib.suppress(RuntimeError):
            keep_result(work, operation, *arguments)

    def start(self, deadline: float = math.inf) -> "_Works":
        """At `deadline`, Gloo hangs up."""
        self.thread = threading.Thread(target=self._await_all, args=[deadline], name="allsum-gloo", daemon=True)
        self.thread.start()
        return self

    def wait(self, seconds: float) -> bool:
        return self._succeeded or self._unfinished.acquire(timeout=seconds)

    def awaited(self) -> set[int]:
        return self._awaited

    def _await_all(self, deadline: float) -> None:
        failed: set[int | None] = set()
        for peer, work in self._works:
            self._awaited = {rank for rank in (*failed, peer) if rank is not None}
            with contextlib.suppress(RuntimeError):
                if work and work[0].wait(_duration(max(deadline - time.monotonic(), 0.001))):
                    continue
            failed.add(peer)
            if peer is not None:
                self._engine.dead.add(peer)
        self._awaited = {rank for rank in failed if rank is not None}
        self._works.clear()
        self._engine.unfinished.discard(self)
        if not failed:
            self._succeeded = True
            self._unfinished.release()


class _Reducer:
    def __init__(self, engine: "GlooEngine", group: Any) -> None:
        self._engine, self._group = engine, group
        self._last: _Works | None = None

    def start(self, buffer: Buffer, dtype: DType, op: str) -> _Works:
        torch = self._engine.torch
        options = torch.distributed.AllreduceOptions()
        options.reduceOp, options.timeout = getattr(torch.distributed.ReduceOp, _OPS[op]), _FOREVER
        self._last = _Works(self._engine)
        self._last.add(
            None, self._group.allreduce, [torch.from_numpy(buffer).view(getattr(torch, dtype.name))], options
        )
        return self._last.start()

    def close(self) -> None:
        if self._last and not self._last.wait(0):
            self._engine.hang_up(self._group)  # the group's destructor waits for the call
        del self._group


class GlooEngine(Engine):
    name = "gloo"

    def __init__(self, store: Any, rank: int, size: int, timeout_seconds: float, on_loopback: bool) -> None:
        super().__init__(rank, size)
        self.torch = import_engine("torch", "transport 'gloo'", "torch")
        self.unfinished: set[_Works] = set()
        self.owned = contextlib.ExitStack()  # closes with the engine
        self._store, self._timeout, self._on_loopback = store, _duration(timeout_seconds), on_loopback
        self._group = self._connect("ranks", rank, size)
        self._peers = [peer for peer in range(size) if peer != rank]
        self._frames = np.zeros((size, _FRAME_TEXT_BYTES + 1), np.uint8)
        self._texts = dict.fromkeys(self._peers, b"")
        self._listening = {peer: self._listen(peer) for peer in self._peers}

    def start(self, sends: Sequence[EngineTransfer], recvs: Sequence[EngineTransfer]) -> _Works:
        works = _Works(self)
        for operation, transfers in ((self._group.recv, recvs), (self._group.send, sends)):
            for peer, tag, buffer in transfers:
                works.add(peer, operation, [self.torch.from_numpy(buffer)], peer, tag)
        return works.start()

    def reduces(self, dtype: DType, op: str) -> bool:
        return op in _OPS and dtype.name in _DTYPES

    def reducer(self, ranks: Sequence[int], name: str) -> _Reducer:
        return _Reducer(self, self._connect(name, ranks.index(self.rank), len(ranks)))

    def close(self) -> None:
        # A connection that closes can drop what it has not delivered. A peer asks for one more frame only after it
        # has read all that came before.
        deadline, farewell = time.monotonic() + _FAREWELL_SECONDS, _Works(self)
        for peer in set(self._peers) - self.dead - self.silent:
            self._send_frame(farewell, peer, b"", _NOTHING)
        farewell.start(deadline)  # Gloo never reports a send that it was writing as the peer hung up
        while farewell.thread.is_alive() and time.monotonic() < deadline:
            list(self._collect())
            farewell.thread.join(0.001)
        self.hang_up(self._group)
        for works in list(self.unfinished):
            if works.thread.is_alive():  # a thread that left C++ while Python exits would abort the process
                works.thread.join(_FAREWELL_SECONDS)
            else:  # an interrupt kept it from starting, and its transfers would keep the group's sockets open
                self.unfinished.discard(works)
        del self._listening, self._group, self._store
        self.owned.close()

    def hang_up(self, group: Any) -> None:
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([self.torch.empty(1)], peer, ENGINE_TAG).wait(datetime.timedelta(milliseconds=1))

    def _connect(self, name: str, rank: int, size: int) -> Any:
        distributed = import_distributed()
        gloo, options = distributed.ProcessGroupGloo, self._timeout
        if self._on_loopback:
            options = gloo._Options()
            options._timeout, options._devices = self._timeout, [gloo.create_device(hostname="127.0.0.1")]
        try:
            return gloo(distributed.PrefixStore(name, self._store), rank, size, options)
        except RuntimeError as error:
            raise AllsumError(
                f"Gloo could not connect the ranks: {_first_line(error)}. GLOO_SOCKET_IFNAME picks its interface"
            ) from None

    def _listen(self, peer: int) -> Any:
        self._frames[peer, -1] = 0
        try:
            return self._group.recv([self.torch.from_numpy(self._frames[peer])], peer, NOTICE_TAG)
        except RuntimeError:
            self.dead.add(peer)
            return None

    def _send_frame(self, works: _Works, peer: int, text: bytes, mark: int) -> None:
        frame = np.frombuffer(bytearray(text.ljust(_FRAME_TEXT_BYTES, b"\0") + bytes([mark])), np.uint8)
        works.add(peer, self._group.send, [self.torch.from_numpy(frame)], peer, NOTICE_TAG)

    def _post(self, notices: Sequence[tuple[int, bytes]]) -> None:
        works = _Works(self)
        for peer, notice in notices:
            for start in range(0, len(notice), _FRAME_TEXT_BYTES):  # unpickling ignores the padding
                stop = start + _FRAME_TEXT_BYTES
                mark = (_MORE if stop < len(notice) else _LAST) | _FIRST * (start == 0)
                self._send_frame(works, peer, notice[start:stop], mark)
        works.start()

    def _collect(self) -> Iterator[tuple[int, bytes]]:
        while peers := np.flatnonzero(self._frames[:, -1]).tolist():
            for peer in peers:
                with contextlib.suppress(RuntimeError):
                    self._listening[peer].wait(_FOREVER)
                mark = self._frames[peer, -1]
                before = b"" if mark & _FIRST else self._texts[peer]  # an interrupt may have cut a notice short
                self._texts[peer] = before + self._frames[peer, :-1].tobytes()
                self._listening[peer] = self._listen(peer)
                if mark & _LAST:
                    yield peer, self._texts[peer]
