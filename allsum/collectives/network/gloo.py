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
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from allsum.collectives.network.engine import ENGINE_TAG, NOTICE_TAG, Buffer, Engine, Parcel, import_engine
from allsum.collectives.signature import claimed_twice, name_ranks
from allsum.errors import AllsumError, RankLostError, RankTimeoutError
from allsum.runtime.dtypes import DType

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX", "band": "BAND", "bor": "BOR", "bxor": "BXOR"}
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
_FOREVER = datetime.timedelta(days=3650)
_FAREWELL_SECONDS = 2.0
_STORE_POLL_SECONDS = 0.02

# A notice travels in frames. Gloo fills a buffer in order, so its last byte tells that a frame has come.
_FRAME_TEXT_BYTES = 1023
_MORE, _LAST, _NOTHING = 1, 2, 3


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


def meet_at_master(name: str, rank: int, size: int, timeout_seconds: float) -> "GlooEngine":
    """Meet in the store at MASTER_ADDR, where torchrun's agent serves it or else rank 0 does."""
    distributed = import_distributed()
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not host or not port.isdecimal():
        raise AllsumError(
            f"MASTER_ADDR is {host!r} and MASTER_PORT is {port!r}; machines that meet through Gloo need the address of "
            "rank 0's machine, and a free port there"
        )
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    prefix = f"allsum/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
    try:
        store = distributed.PrefixStore(prefix, _job_store(host, int(port), serves, timeout_seconds))
    except distributed.DistError as error:
        if serves:
            raise AllsumError(f"rank 0 cannot serve the store on port {port}: {_first_line(error)}") from None
        raise RankTimeoutError(f"rank 0 did not start within {timeout_seconds:g} s at {host}:{port}", [0]) from None
    try:
        _await_ranks(store, rank, size, timeout_seconds)
    except distributed.DistError as error:
        raise RankLostError(f"the store of rank 0 went away during start-up: {_first_line(error)}", [0]) from None
    return GlooEngine(store, rank, size, timeout_seconds, on_loopback=False)


def meet_in_file(descriptor: int, rank: int, size: int, timeout_seconds: float) -> "GlooEngine":
    """For ranks that are all on this machine, and hold descriptors of one memory file. The engine closes it."""
    from allsum.collectives.network.memory_store import MemoryStore

    with contextlib.ExitStack() as closing:
        store = closing.enter_context(contextlib.closing(MemoryStore(descriptor)))
        engine = GlooEngine(store, rank, size, timeout_seconds, on_loopback=True)
        engine.owned.push(closing.pop_all())
    return engine


def _await_ranks(store: Any, rank: int, size: int, timeout_seconds: float) -> None:
    """Gloo would wait for them too, but could not be interrupted and would not name them."""
    deadline = time.monotonic() + timeout_seconds
    store.append("present", f"{rank} ")
    while True:
        claims = collections.Counter(map(int, store.get("present").split()))
        if repeated := [claimed for claimed, count in claims.items() if count > 1]:
            time.sleep(10 * _STORE_POLL_SECONDS)
            raise claimed_twice(repeated)
        if not (missing := set(range(size)) - set(claims)):
            return
        if time.monotonic() > deadline or store.check(["expired"]):
            store.set("expired", "")
            time.sleep(10 * _STORE_POLL_SECONDS)  # the others must see that before the store ends with this process
            raise RankTimeoutError(f"{name_ranks(missing)} did not start within {timeout_seconds:g} s", missing)
        time.sleep(_STORE_POLL_SECONDS)


class _Works:
    def __init__(self, engine: "GlooEngine", works: list[tuple[int | None, Any]], deadline: float = math.inf) -> None:
        """`works` are paired with their peers. A work is None if it could not start. At `deadline`, Gloo hangs up."""
        self._engine, self._works, self._deadline = engine, works, deadline
        self._awaited: set[int] = set()
        self._succeeded = threading.Event()
        self.thread = threading.Thread(target=self._await_all, name="allsum-gloo", daemon=True)
        engine.unfinished.add(self)
        self.thread.start()

    def wait(self, seconds: float) -> bool:
        return self._succeeded.wait(seconds)

    def awaited(self) -> set[int]:
        return self._awaited

    def _await_all(self) -> None:
        failed: set[int | None] = set()
        for peer, work in self._works:
            self._awaited = {rank for rank in (*failed, peer) if rank is not None}
            with contextlib.suppress(RuntimeError):
                if work is not None and work.wait(_duration(max(self._deadline - time.monotonic(), 0.001))):
                    continue
            failed.add(peer)
            if peer is not None:
                self._engine.dead.add(peer)
        self._awaited = {rank for rank in failed if rank is not None}
        self._works.clear()
        self._engine.unfinished.discard(self)
        if not failed:
            self._succeeded.set()


class _Reducer:
    def __init__(self, engine: "GlooEngine", group: Any) -> None:
        self._engine, self._group = engine, group
        self._last: _Works | None = None

    def start(self, buffer: Buffer, dtype: DType, op: str) -> _Works:
        torch = self._engine.torch
        options = torch.distributed.AllreduceOptions()
        options.reduceOp, options.timeout = getattr(torch.distributed.ReduceOp, _OPS[op]), _FOREVER
        work = self._group.allreduce([torch.from_numpy(buffer).view(getattr(torch, dtype.name))], options)
        self._last = _Works(self._engine, [(None, work)])
        return self._last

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
        self._listening = dict(self._listen(peer) for peer in self._peers)
        self._outgoing: list[tuple[int | None, Any]] = []

    def start(self, sends: Sequence[Parcel], recvs: Sequence[Parcel]) -> _Works:
        works = [self._begin(self._group.recv, parcel) for parcel in recvs]
        return _Works(self, works + [self._begin(self._group.send, parcel) for parcel in sends])

    def reduces(self, dtype: DType, op: str) -> bool:
        return op in _OPS and dtype.name in _DTYPES

    def reducer(self, ranks: Sequence[int], name: str) -> _Reducer:
        return _Reducer(self, self._connect(name, ranks.index(self.rank), len(ranks)))

    def close(self) -> None:
        # A connection that closes can drop what it has not delivered. A peer asks for one more frame only after it
        # has read all that came before.
        deadline, farewells = time.monotonic() + _FAREWELL_SECONDS, []
        for peer in set(self._peers) - self.dead - self.silent:
            farewells.append(self._send_frame(peer, b"", _NOTHING))
        # Gloo never reports a send that it was writing as the peer hung up, and the peer may be closing too.
        farewell = _Works(self, farewells, deadline)
        while farewell.thread.is_alive() and time.monotonic() < deadline:
            list(self._collect())
            farewell.thread.join(0.001)
        self.hang_up(self._group)
        for works in list(self.unfinished):
            works.thread.join(_FAREWELL_SECONDS)  # a thread that left C++ while Python exits would abort the process
        self._outgoing.clear()  # any transfer would keep the group's sockets open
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

    def _begin(self, operation: Any, parcel: Parcel) -> tuple[int | None, Any]:
        try:
            return parcel.peer, operation([self.torch.from_numpy(parcel.buffer)], parcel.peer, parcel.tag)
        except RuntimeError:
            self.dead.add(parcel.peer)
            return parcel.peer, None

    def _listen(self, peer: int) -> tuple[int | None, Any]:
        self._frames[peer, -1] = 0
        return self._begin(self._group.recv, Parcel(peer, NOTICE_TAG, self._frames[peer]))

    def _send_frame(self, peer: int, text: bytes, mark: int) -> tuple[int | None, Any]:
        frame = np.frombuffer(bytearray(text.ljust(_FRAME_TEXT_BYTES, b"\0") + bytes([mark])), np.uint8)
        return self._begin(self._group.send, Parcel(peer, NOTICE_TAG, frame))

    def _post(self, peer: int, notice: bytes) -> None:
        for start in range(0, len(notice), _FRAME_TEXT_BYTES):  # unpickling ignores the padding
            stop = start + _FRAME_TEXT_BYTES
            self._outgoing.append(self._send_frame(peer, notice[start:stop], _MORE if stop < len(notice) else _LAST))

    def _collect(self) -> Iterator[tuple[int, bytes]]:
        if self._outgoing:
            _Works(self, self._outgoing)
            self._outgoing = []
        while peers := np.flatnonzero(self._frames[:, -1]).tolist():
            for peer in peers:
                with contextlib.suppress(RuntimeError):
                    self._listening[peer].wait(_FOREVER)
                text, mark = self._texts[peer] + self._frames[peer, :-1].tobytes(), self._frames[peer, -1]
                self._texts[peer] = text if mark == _MORE else b""
                self._listening[peer] = self._listen(peer)[1]
                if mark == _LAST:
                    yield peer, text
