"""A machine's Unix sockets as an engine, so that NCCL on one machine needs neither MPI nor PyTorch."""

import collections
import contextlib
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from allsum.collectives.control.mesh import Mesh
from allsum.collectives.health.state import State
from allsum.collectives.network.engines.base import NOTICE_TAG, Buffer, Engine, EngineTransfer, keep_result

_HEADER = struct.Struct("QQ")  # tag, length
_READ_BYTES = 1 << 18
_NAP_MILLISECONDS = 1  # another thread may read what this one waits for


class _Deliveries:
    def __init__(self, engine: "SocketEngine", sent_up_to: dict[int, int], recvs: Sequence[EngineTransfer]) -> None:
        self._engine, self._sent_up_to, self._recvs = engine, sent_up_to, recvs

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            with self._engine._lock:
                events = self._engine.pump()
                self._recvs = [transfer for transfer in self._recvs if not self._engine.deliver(transfer)]
            if not self.awaited() or time.monotonic() > deadline:
                return not self.awaited()
            events.poll(_NAP_MILLISECONDS)

    def awaited(self) -> set[int]:
        unsent = {peer for peer, total in self._sent_up_to.items() if self._engine.sent_bytes[peer] < total}
        return unsent | {transfer.peer for transfer in self._recvs}


class SocketEngine(Engine):
    name = "shm"

    def __init__(self, name: str, state: State) -> None:
        super().__init__(state.rank, state.size)
        self._mesh = Mesh(name, state)
        try:
            self._mesh.connect()
        except BaseException:
            self._mesh.abandon()
            raise
        # What the sockets returned, until it has been accounted for.
        self._written: dict[int, list[int]] = {peer: [] for peer in self._mesh.sockets}
        self._chunks: dict[int, list[bytes]] = {peer: [] for peer in self._mesh.sockets}
        self.sent_bytes = dict.fromkeys(self._mesh.sockets, 0)
        self._unsent = {peer: bytearray() for peer in self._mesh.sockets}
        self._unparsed = {peer: bytearray() for peer in self._mesh.sockets}
        self._arrived: dict[tuple[int, int], collections.deque[bytearray]] = {}

    def start(self, sends: Sequence[EngineTransfer], recvs: Sequence[EngineTransfer]) -> _Deliveries:
        with self._lock:
            return _Deliveries(self, {peer: self._write(peer, tag, buffer) for peer, tag, buffer in sends}, recvs)

    def pump(self) -> "select.poll":
        """Move what can be moved now, and return what to wait on for more."""
        events = select.poll()
        for peer, connection in self._mesh.sockets.items():
            if peer not in self.dead:
                self._flush(peer)
                self._read(peer)
                events.register(connection, select.POLLIN | select.POLLOUT * bool(self._unsent[peer]))
        return events

    def deliver(self, transfer: EngineTransfer) -> bool:
        if (payload := self._take(transfer.peer, transfer.tag)) is not None:
            transfer.buffer.data[: len(payload)] = payload
        return payload is not None

    def close(self) -> None:
        self._mesh.close()

    def _post(self, notices: Sequence[tuple[int, bytes]]) -> None:
        for peer, notice in notices:
            self._write(peer, NOTICE_TAG, notice)

    def _collect(self) -> Iterator[tuple[int, bytes]]:
        self.pump()
        for peer in self._unparsed:
            while (payload := self._take(peer, NOTICE_TAG)) is not None:
                yield peer, bytes(payload)

    def _take(self, peer: int, tag: int) -> bytearray | None:
        if not (payloads := self._arrived.get((peer, tag))):
            return None
        if len(payloads) == 1:
            del self._arrived[peer, tag]
        return payloads.popleft()

    def _write(self, peer: int, tag: int, payload: Buffer | bytes) -> int:
        self._unsent[peer] += b"".join((_HEADER.pack(tag, len(payload)), payload))  # type: ignore[arg-type]
        self._flush(peer)
        return self.sent_bytes[peer] + len(self._unsent[peer])

    # Python runs a signal's handler only at a call or a loop's end. The lines that must go together have neither.

    def _flush(self, peer: int) -> None:
        unsent, written = self._unsent[peer], self._written[peer]
        with contextlib.suppress(BlockingIOError, ConnectionError):  # reading tells of a hang-up
            while written or unsent:
                if not written:
                    keep_result(written, self._mesh.sockets[peer].send, unsent, socket.MSG_NOSIGNAL)
                self.sent_bytes[peer] += written[0]
                del unsent[: written[0]], written[0]

    def _read(self, peer: int) -> None:
        unparsed, chunks = self._unparsed[peer], self._chunks[peer]
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                while not chunks or chunks[0]:
                    if chunks:
                        unparsed += chunks[0]
                        del chunks[0]
                    keep_result(chunks, self._mesh.sockets[peer].recv, _READ_BYTES)
            self.dead.add(peer)
        while len(unparsed) >= _HEADER.size:
            tag, length = _HEADER.unpack_from(unparsed)
            if len(unparsed) < (end := _HEADER.size + length):
                break
            arrived = self._arrived.setdefault((peer, tag), collections.deque())
            arrived += [unparsed[_HEADER.size : end]]
            del unparsed[:end]
