"""Gloo as an engine, through PyTorch. It uses process groups of its own, and leaves `torch.distributed`'s alone."""

import collections
import contextlib
import datetime
import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from allsum.collectives.control import plain_data
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import claimed_twice
from allsum.collectives.network.engines.base import (
    BackgroundCall,
    Engine,
    EngineTransfer,
    import_engine,
)
from allsum.collectives.network.engines.gloo_notices import Notices
from allsum.collectives.network.engines.gloo_works import FOREVER, Connections, Works
from allsum.errors import AllsumError, RankError, RankLostError

_FAREWELL_SECONDS = 2.0
_STORE_POLL_SECONDS = 0.02

_loopback_lock, _connecting_on_loopback = threading.Lock(), list[None]()


def import_distributed(purpose: str = "transport 'gloo'") -> Any:
    return import_engine("torch.distributed", purpose, "torch")


def _duration(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(seconds, FOREVER.total_seconds()))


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


class GlooEngine(Engine):
    name, needs_exact_lengths, single_window_bytes = "gloo", True, 4 << 20

    def __init__(self, store: Any, rank: int, size: int, timeout_seconds: float, on_loopback: bool) -> None:
        super().__init__(rank, size)
        self.owned = contextlib.ExitStack()  # closes with the engine
        self._store = store  # one that is written in Python must outlive the group
        distributed, timeout = import_distributed(), _duration(timeout_seconds)
        try:
            with _on_loopback() if on_loopback else contextlib.nullcontext():
                group = distributed.ProcessGroupGloo(distributed.PrefixStore("ranks", store), rank, size, timeout)
        except RuntimeError as error:
            raise AllsumError(
                f"Gloo could not connect the ranks: {_first_line(error)}. GLOO_SOCKET_IFNAME picks its interface"
            ) from None
        torch = import_engine("torch", "transport 'gloo'", "torch")
        self.connections = Connections(torch, group, lambda peer: self.notices.note_hang_up(peer))
        self.notices: Notices = Notices(self, self.connections)
        self.notices.open()

    def start(self, sends: Sequence[EngineTransfer], recvs: Sequence[EngineTransfer]) -> Works:
        works = Works(self.connections)
        for is_send, transfers in ((False, recvs), (True, sends)):
            for transfer in transfers:
                works.add(is_send, *transfer)
        return works.start()

    def close(self) -> None:
        self.notices.close(_FAREWELL_SECONDS)
        self.connections.close(_FAREWELL_SECONDS)
        del self._store
        self.owned.close()

    def _post(self, notices: Sequence[tuple[int, bytes]]) -> None:
        self.notices.post(notices)

    def _collect(self) -> Iterator[tuple[int, bytes]]:
        return self.notices.collect()
