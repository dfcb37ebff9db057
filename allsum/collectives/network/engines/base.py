"""What allsum asks of an engine on the host: transfers that it can poll, and notices that arrive unasked.

An engine connects all ranks of a job once. Each communicator is a group of them, told apart by tags, so that `split`
and `shrink` need no help from ranks outside the new group.

An interrupt may come between any two steps of Python. It must not leave an engine unfit for the `shrink` that follows.
"""

import collections
import enum
import importlib
import itertools
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from allsum.errors import AllsumError
from allsum.runtime.dtypes import DType

Buffer: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

NOTICE_TAG, ENGINE_TAG, _FIRST_GROUP_TAG = range(3)

_MOST_EARLY_NOTICES = 4096
# An engine with 31 bits of tag gives the upper half to early transfers: a tag for each group and length.
_FIRST_SIZED_TAG, _SIZED_GROUPS, _SIZES, _SIZE_STEP_BYTES = 1 << 30, 1 << 10, 1 << 20, 16
_ENVELOPE = struct.Struct("<QI")  # a notice's group, and a checksum of that and its content


class Tag(enum.IntEnum):
    """Between two ranks, messages of one group keep their order within a tag."""

    COLLECTIVE = 0
    MESSAGE = 1
    EARLY = 2  # of a hop that starts before the ranks have agreed
    DISPUTE = 3


class EngineTransfer(NamedTuple):
    """A send or a receive, never empty. Its addresses are allsum's own, since no engine takes a transfer back."""

    peer: int
    tag: int
    buffer: Buffer


class Pending(Protocol):
    def wait(self, seconds: float) -> bool:
        """Whether all has succeeded. What needs a dead rank never does."""

    def awaited(self) -> set[int]:
        """Ranks of the engine that are known to hold it up."""


class Chain:
    """Hops that follow each other, as one `Pending`. It moves on only while it is awaited."""

    def __init__(self, hops: Iterator[Pending]) -> None:
        self._hops, self._current = hops, next(hops, None)

    def wait(self, seconds: float) -> bool:
        while self._current and self._current.wait(seconds):
            self._current = next(self._hops, None)
        return not self._current

    def awaited(self) -> set[int]:
        return self._current.awaited() if self._current else set()


class Reducer(Protocol):
    """The engine's own all-reduce over some ranks."""

    def start(self, buffer: Buffer, dtype: DType, op: str) -> Pending: ...

    def close(self) -> None: ...


def keep_result(results: list[Any], function: Callable[..., Any], *arguments: Any) -> None:
    """Append what a function of C returns. No Python runs between the two, so no interrupt can lose it."""
    results.extend(itertools.starmap(function, [arguments]))


class BackgroundCall:
    """A call that blocks, on a thread of its own, so that the caller can keep its deadline."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.result: Any = None
        self._error: Exception | None = None
        self._done = threading.Event()
        threading.Thread(target=self._run, args=(function,), name="allsum-background", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        if self._done.wait(seconds) and self._error:
            raise self._error
        return self._done.is_set() and not self._error

    def awaited(self) -> set[int]:
        return set()

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            self.result = function()
        except Exception as error:
            self._error = error
        self._done.set()


class Engine:
    name: str
    most_tag = 2**31 - 1
    needs_exact_lengths = False  # or else a message may be shorter than its receive
    single_window_bytes = 1 << 20  # the more that a hop costs, the fewer windows pay

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.dead: set[int] = set()  # their connections have closed
        self.silent: set[int] = set()  # they have not answered in time, nor been heard from since
        self._lock = threading.RLock()
        self._inboxes: dict[int, collections.deque[tuple[int, bytes]]] = {}  # by this rank's tag for each open group
        self._early: collections.deque[tuple[int, int, bytes]] = collections.deque(maxlen=_MOST_EARLY_NOTICES)
        self._job_tags, self._own_tags = itertools.count(0, 2), itertools.count(1, 2)

    def everyone(self) -> "EngineGroup":
        """Collective. All ranks have made as many of these, so they need no message to agree on its tag."""
        return EngineGroup(self, range(self.size), [next(self._job_tags)] * self.size)

    def reserve_tag(self) -> int:
        return next(self._own_tags)

    def start(self, sends: Sequence[EngineTransfer], recvs: Sequence[EngineTransfer]) -> Pending:
        raise NotImplementedError

    def reduces(self, dtype: DType, op: str) -> bool:
        return False

    def reducer(self, ranks: Sequence[int]) -> Reducer:
        """Collective among `ranks`, and blocking."""
        raise NotImplementedError

    def close(self) -> None:
        """Called when the last group has closed."""

    def _post(self, notices: Sequence[tuple[int, bytes]]) -> None:
        """Send each to its rank, without waiting."""
        raise NotImplementedError

    def _collect(self) -> Iterable[tuple[int, bytes]]:
        raise NotImplementedError


class EngineGroup:
    """Some ranks of an engine, numbered from 0. Each has chosen the tag with which the others address it."""

    def __init__(self, engine: Engine, ranks: Sequence[int], tags: Sequence[int]) -> None:
        self.engine, self.ranks, self._tags = engine, tuple(ranks), tags
        self._index = {rank: index for index, rank in enumerate(ranks)}
        self.rank, self.size = self._index[engine.rank], len(ranks)
        self.peers = frozenset(range(self.size)) - {self.rank}
        with engine._lock:
            early = [(rank, notice) for rank, tag, notice in engine._early if tag == tags[self.rank]]
            self._inbox = engine._inboxes[tags[self.rank]] = collections.deque(early)

    def send(self, peer: int, buffer: Buffer, tag: Tag = Tag.COLLECTIVE) -> EngineTransfer:
        return EngineTransfer(self.ranks[peer], self._tag_for(peer, tag, buffer.size), buffer)

    def receive(self, peer: int, buffer: Buffer, tag: Tag = Tag.COLLECTIVE) -> EngineTransfer:
        return EngineTransfer(self.ranks[peer], self._tag_for(self.rank, tag, buffer.size), buffer)

    def can_receive_early(self, nbytes: int) -> bool:
        """Whether an early send of another length would leave such a receive alone. It would be fatal to the engine."""
        return self._tag_for(self.rank, Tag.EARLY, nbytes) >= _FIRST_SIZED_TAG

    def among(self, engine_ranks: Iterable[int]) -> set[int]:
        return {self._index[rank] for rank in list(engine_ranks) if rank in self._index}

    def notify(self, peers: Iterable[int], content: bytes) -> None:
        if notices := [(self.ranks[peer], _sealed(self._tags[peer], content)) for peer in peers]:
            with self.engine._lock:
                self.engine._post(notices)

    def notices(self) -> list[tuple[int, bytes]]:
        """Those that have come since the last call, each with its sender. A damaged one is empty, in every group."""
        engine = self.engine
        with engine._lock:
            for rank, payload in engine._collect():
                engine.silent.discard(rank)
                tag, content = int.from_bytes(payload[:8], "little"), payload[_ENVELOPE.size :]
                if payload != _sealed(tag, content):
                    for inbox in engine._inboxes.values():
                        inbox.append((rank, b""))
                elif tag in engine._inboxes:
                    engine._inboxes[tag].append((rank, content))
                else:  # for a group that the sender opened first, or that this rank has closed
                    engine._early.append((rank, tag, content))
            notices = [(self._index[rank], content) for rank, content in self._inbox if rank in self._index]
            self._inbox.clear()
        return notices

    def close(self) -> None:
        with self.engine._lock:
            del self.engine._inboxes[self._tags[self.rank]]
            if not self.engine._inboxes:
                self.engine.close()

    def _tag_for(self, receiver: int, tag: Tag, nbytes: int) -> int:
        group, most_tag = self._tags[receiver], self.engine.most_tag
        if tag == Tag.EARLY and group < _SIZED_GROUPS and most_tag >= 2 * _FIRST_SIZED_TAG - 1:
            steps, rest = divmod(nbytes, _SIZE_STEP_BYTES)
            if steps < _SIZES and not rest:
                return _FIRST_SIZED_TAG + group * _SIZES + steps
        groups = (min(most_tag, _FIRST_SIZED_TAG) - _FIRST_GROUP_TAG) // len(Tag)
        return _FIRST_GROUP_TAG + group % groups * len(Tag) + tag


def _sealed(tag: int, content: bytes) -> bytes:
    return _ENVELOPE.pack(tag, zlib.crc32(content, tag % 2**32)) + content


def import_engine(module: str, purpose: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second when it finds no MPI library
        reason = str(error).partition("\n")[0]
        raise AllsumError(f"{purpose} needs {module} ({reason}). Install the extra: allsum[{extra}]") from None
