"""Collectives on Python objects, over the mesh. They need no compiler and no GPU."""

import hashlib
import os
import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

from allsum.collectives.board import Board
from allsum.collectives.build import build_mismatch, build_name
from allsum.collectives.mesh import LABEL_BYTES, Mesh, Message
from allsum.collectives.monitor import Monitor
from allsum.collectives.referee import Referee
from allsum.collectives.signature import mismatch, name_ranks
from allsum.errors import AllsumError, RankTimeoutError

T = TypeVar("T")

MOST_OBJECT_BYTES = 1 << 30
BLAMED_GRACE_SECONDS = 1.0  # for a rank that caused a timeout to show up for the shrink


class JointError(AllsumError):
    """Every rank raises it at the same point, so all can turn to something else."""


class BaseControl:
    """What a communicator needs on the host, however its ranks are connected."""

    name: str
    rank: int
    size: int
    monitor: Referee

    def exchange(self, call: str, payload: bytes = b"") -> list[Message]:
        """Give every peer `payload`, and return every rank's. `call` describes what all ranks must be doing."""
        raise NotImplementedError

    def all_gather(self, call: str, value: T) -> list[T]:
        return [pickle.loads(message.payload) for message in self.exchange(call, _pickled(value))]

    def broadcast(self, call: str, value: T, root: int) -> T:
        messages = self.exchange(f"{call}, root {root}", _pickled(value) if self.rank == root else b"")
        return value if self.rank == root else pickle.loads(messages[root].payload)

    def together(self, call: str, attempt: Callable[[], T]) -> list[T]:
        """Gather what `attempt` returns on each rank. If it fails on any, all raise, and the communicator lives on."""
        outcome: Any
        try:
            outcome = attempt(), None
        except (AllsumError, OSError) as error:
            outcome = None, str(error)
        outcomes = self.all_gather(call, outcome)
        if failures := {rank: reason for rank, (_, reason) in enumerate(outcomes) if reason is not None}:
            raise JointError(f"{call} failed on {name_ranks(failures)}: {next(iter(failures.values()))}")
        return [value for value, _ in outcomes]

    def survivors(self) -> list[int]:
        """Agree on the ranks that are shrinking too."""
        raise NotImplementedError

    def hang_up(self) -> None:
        """Tell the peers that this rank makes no more calls."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class Control(BaseControl):
    """One rank's sockets and their monitor."""

    monitor: Monitor

    def __init__(self, name: str, rank: int, size: int, timeout_seconds: float) -> None:
        self.name, self.rank, self.size = name, rank, size
        self.mesh = Mesh(name, rank, size)
        board = Board.create(size) if rank == 0 else None
        try:
            self.mesh.connect(timeout_seconds)
            messages = dict.fromkeys(self.mesh.sockets, Message("init", build_name().encode(), board))
            received = self.mesh.exchange(messages, self.mesh.startup_patience(timeout_seconds))
            board = received[0].descriptor if rank else board
            builds = [received[peer].payload.decode() if peer != rank else build_name() for peer in range(size)]
            if different := build_mismatch(builds):
                raise different
        except BaseException as error:
            if board is not None:
                os.close(board)
            self.mesh.abandon(error)
        assert board is not None
        self.monitor = Monitor(self.mesh, Board(board, rank, size), timeout_seconds)

    def exchange(self, call: str, payload: bytes = b"", descriptor: int | None = None) -> list[Message]:
        call = _label(call)
        with self.monitor.turn:
            self.monitor.check()
            self.monitor.enter("socket", call)
            messages = dict.fromkeys(self.mesh.sockets, Message(call, payload, descriptor))
            try:
                received = self.mesh.exchange(messages, self.monitor.patience())
            except BaseException:
                self.monitor.abandon("was interrupted in a call")  # half a message may be left in a socket
                raise
        calls = {self.rank: call} | {peer: message.label for peer, message in received.items()}
        if len(set(calls.values())) > 1:
            for message in received.values():
                if message.descriptor is not None:
                    os.close(message.descriptor)
            self.monitor.fail(mismatch(calls, "a call on the host"))
        return [received.get(rank, Message(call, payload)) for rank in range(self.size)]

    def survivors(self) -> list[int]:
        """Every rank that gets an answer gets the same one."""
        monitor, start = self.monitor, time.monotonic()
        monitor.shrinking = True
        monitor.post()
        blamed = monitor.verdict.ranks if isinstance(monitor.verdict, RankTimeoutError) else []
        while True:
            answered = {rank for rank, report in enumerate(monitor.board.read_all()) if report.shrinking}
            waited = time.monotonic() - start
            excused = monitor.gone.union(blamed if waited > BLAMED_GRACE_SECONDS else ())
            if len(answered | excused) == self.size or waited > monitor.timeout_seconds:
                break
            time.sleep(0.002)
        ranks = monitor.board.decide(answered - monitor.gone)
        if self.rank not in ranks:
            raise RankTimeoutError(
                f"rank {self.rank} came too late: {name_ranks(ranks)} went on without it", [self.rank]
            )
        return ranks

    def hang_up(self) -> None:
        self.monitor.close()
        self.mesh.hang_up()

    def peers_hang_up(self, within_seconds: float) -> bool:
        deadline, done = time.monotonic() + within_seconds, set[int]()
        while len(done) < self.size - 1 and time.monotonic() < deadline:
            done |= self.mesh.peers_of(descriptor for descriptor, _ in self.mesh.poller(without=done).poll(10))
        return len(done) == self.size - 1

    def close(self) -> None:
        self.mesh.close()
        self.monitor.board.close()


def _label(call: str) -> str:
    """Short enough for a frame, and still different for different calls."""
    if len(text := call.encode()) <= LABEL_BYTES:
        return call
    ending = f"... with checksum {hashlib.blake2b(text, digest_size=8).hexdigest()}"
    return text[: LABEL_BYTES - len(ending)].decode(errors="ignore") + ending


def _pickled(value: object) -> bytes:
    try:
        payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"obj is a {type(value).__name__} that cannot be pickled: {error}") from error
    if len(payload) > MOST_OBJECT_BYTES:
        raise ValueError(f"obj takes {len(payload)} bytes when pickled; the limit is 1 GiB")
    return payload
