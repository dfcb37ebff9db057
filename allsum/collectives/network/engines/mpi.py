"""MPI as an engine, through mpi4py."""

import atexit
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from allsum.collectives.health.state import State
from allsum.collectives.network.engines.base import (
    ENGINE_TAG,
    NOTICE_TAG,
    Buffer,
    Engine,
    EngineTransfer,
    import_engine,
    keep_result,
)
from allsum.errors import AllsumError
from allsum.runtime.dtypes import DType

_OPS = {"sum": "SUM", "prod": "PROD", "min": "MIN", "max": "MAX", "band": "BAND", "bor": "BOR", "bxor": "BXOR"}
# MPI moves bytes only while it is polled, so a wait naps only once it is longer than a window takes.
_SPIN_SECONDS, _NAP_SECONDS = 0.1, 0.0002

_unfinished_start_ups: list[tuple[Any, ...]] = []  # MPI cannot take a collective back, and may write these at any time


def import_mpi(purpose: str = "transport 'mpi'") -> Any:
    return import_engine("mpi4py.MPI", purpose, "mpi")


@functools.cache
def _engine_key() -> int:
    return import_mpi().Comm.Create_keyval()


def await_request(request: Any, state: State) -> None:
    """For a collective of MPI during start-up. It does not say whom it waits for, unless there is only one."""
    with state.waiting() as wait:
        while not request.Test():
            wait.poll(state.peers if state.size == 2 else ())
            time.sleep(_NAP_SECONDS)


def duplicate(mpi_comm: Any, state: State) -> Any:
    copy, request = mpi_comm.Idup()
    _unfinished_start_ups.append((copy, request))
    await_request(request, state)
    _unfinished_start_ups.remove((copy, request))
    return copy


def gather_bytes(mpi_comm: Any, own: bytes, state: State) -> list[bytes]:
    """Collective. `own` has the same length on every rank."""
    copy, gathered = duplicate(mpi_comm, state), bytearray(len(own) * mpi_comm.size)
    _unfinished_start_ups.append(entry := (copy, copy.Iallgather(own, gathered), own, gathered))
    await_request(entry[1], state)
    _unfinished_start_ups.remove(entry)
    copy.Free()
    return [bytes(gathered[start : start + len(own)]) for start in range(0, len(gathered), len(own))]


def engine_of(mpi_comm: Any, state: State) -> "MpiEngine":
    """Collective. It lasts as long as MPI does: a later communicator could inherit the notices of a freed one."""
    if import_mpi().Query_thread() != import_mpi().THREAD_MULTIPLE:
        raise AllsumError("MPI was started below MPI_THREAD_MULTIPLE, which allsum needs; that is mpi4py's default")
    if (engine := mpi_comm.Get_attr(_engine_key())) is None:
        mpi_comm.Set_attr(_engine_key(), engine := MpiEngine(duplicate(mpi_comm, state)))
    return engine


def _before_finalize(function: Callable[..., None]) -> None:
    """A script may finalize MPI with a communicator open, and no other thread may be inside MPI by then.

    MPI's own hook, an attribute of COMM_SELF, serves every caller, but MPICH has switched its locks off when it runs.
    """
    mpi = import_mpi()
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=function), None)

    @functools.wraps(inner := mpi.Finalize)
    def finalize() -> None:
        function()
        inner()

    mpi.Finalize = finalize


class _Requests:
    def __init__(self, engine: "MpiEngine", peers: list[int]) -> None:
        self._engine, self._peers = engine, peers
        self._requests: list[Any] = []
        self._started_at = time.monotonic()
        engine.unfinished.add(self)

    def add(self, function: Callable[..., Any], *arguments: Any) -> None:
        keep_result(self._requests, function, *arguments)

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._engine.mpi.Request.Testall(self._requests):
            if (now := time.monotonic()) > deadline:
                return False
            os.sched_yield() if now - self._started_at < _SPIN_SECONDS else time.sleep(_NAP_SECONDS)
        self._engine.unfinished.discard(self)
        return True

    def awaited(self) -> set[int]:
        return {peer for peer, request in zip(self._peers, self._requests, strict=False) if not request.Get_status()}


class _Reducer:
    def __init__(self, engine: "MpiEngine", comm: Any) -> None:
        self._engine, self._comm = engine, comm

    def start(self, buffer: Buffer, dtype: DType, op: str) -> _Requests:
        mpi = self._engine.mpi
        requests = _Requests(self._engine, [])
        requests.add(self._comm.Iallreduce, mpi.IN_PLACE, buffer.view(dtype.numpy), getattr(mpi, _OPS[op]))
        return requests

    def close(self) -> None:
        if not self._engine.mpi.Is_finalized():
            self._comm.Free()


class MpiEngine(Engine):
    name = "mpi"

    def __init__(self, comm: Any) -> None:
        super().__init__(comm.rank, comm.size)
        self.mpi, self._comm = import_mpi(), comm
        self.most_tag = self.mpi.COMM_WORLD.Get_attr(self.mpi.TAG_UB)
        self.unfinished: set[_Requests] = set()  # keeps the buffers of failed calls, which MPI may still use
        self._posted: list[Any] = []
        atexit.register(self._abort_if_stuck)
        self._usable = True
        _before_finalize(self._retire)

    def start(self, sends: Sequence[EngineTransfer], recvs: Sequence[EngineTransfer]) -> _Requests:
        if not self._usable:
            raise AllsumError("MPI has been finalized, and this communicator needs it")
        requests = _Requests(self, [transfer.peer for transfer in (*recvs, *sends)])
        for function, transfers in ((self._comm.Irecv, recvs), (self._comm.Isend, sends)):
            for peer, tag, buffer in transfers:
                requests.add(function, buffer, peer, tag)
        return requests

    def reduces(self, dtype: DType, op: str) -> bool:
        return op in _OPS and (dtype.kind in ("signed", "unsigned") or dtype.name in ("float32", "float64"))

    def reducer(self, ranks: Sequence[int]) -> _Reducer:
        everyone = self._comm.Get_group()
        group = everyone.Incl(list(ranks))
        try:
            return _Reducer(self, self._comm.Create_group(group, ENGINE_TAG))
        finally:
            group.Free()
            everyone.Free()

    def _post(self, notices: Sequence[tuple[int, bytes]]) -> None:
        for peer, notice in notices if self._usable else ():
            keep_result(self._posted, self._comm.Isend, notice, peer, NOTICE_TAG)

    def _collect(self) -> Iterator[tuple[int, bytes]]:
        if self._usable:
            self._posted = [request for request in self._posted if not request.Test()]
            status = self.mpi.Status()
            while message := self._comm.Improbe(tag=NOTICE_TAG, status=status):
                message.Recv(notice := bytearray(status.Get_count()))
                yield status.source, bytes(notice)

    def _retire(self, *_: Any) -> None:
        with self._lock:
            self._usable = False

    def _abort_if_stuck(self) -> None:
        """MPI_Finalize waits for every rank, so a job that has failed must end with MPI_Abort instead."""
        if self.silent or (hasattr(sys, "last_value") and not hasattr(sys, "ps1")):
            import_engine("mpi4py.run", "transport 'mpi'", "mpi").set_abort_status(1)
