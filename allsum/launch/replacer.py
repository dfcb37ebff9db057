"""The launcher's side of `--replace`: it keeps the roster, and decides which ranks start again."""

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

from allsum.launch import mailbox, roster
from allsum.launch.failure import Failure
from allsum.launch.helper import Helper
from allsum.launch.job import Job
from allsum.launch.roster import Entry, Fate

_FAREWELL_SECONDS = 2.0  # for the other launchers to hear how this one's ranks have ended


class Replacer:
    """Each launcher has the say on its own ranks. On several machines, relay.py carries its words to the others."""

    def __init__(self, job: Job, kill: Callable[[int], None], say: Callable[[str], None]) -> None:
        self._job, self._kill, self._say = job, kill, say
        self._most = job.replacements or 0
        self._own = set(map(job.rank_of, range(job.local_size)))
        self.entries = [Entry()] * job.size
        self.stopped: set[int] = set()  # killed at the others' request, and not yet reaped
        self._socket = mailbox.open_socket(roster.address_of(job.name_of(0)))
        self._listeners: dict[int, Any] = {}
        self._has_changed = False
        self._relay, self._unread = None, b""
        if job.size > job.local_size:
            self._relay = Helper("relay", job.master_address, job.master_port, int(job.node_rank == 0))

    @property
    def count(self) -> int:
        return sum(entry.life for entry in self.entries)

    def descriptors(self) -> list[int]:
        return [self._socket.fileno(), *([self._relay.output] if self._relay else [])]

    def serve(self) -> None:
        askers = []
        for kind, (rank, *numbers), sender in mailbox.receive(self._socket):
            if kind == b"ask" and rank in self._own:
                askers.append(rank)
                self._listeners[rank] = sender
            elif rank < self._job.size and len(numbers) == 2:
                self._on_request(kind, rank, *numbers)
        self._hear_other_launchers()
        self._tell(askers)

    def replaces(self, rank: int, failure: Failure | None) -> bool:
        """A rank has ended. One that died of another's failure does not heal, so a new process would do no better."""
        entry = self.entries[rank]
        self.stopped.discard(rank)
        if failure is None or failure.is_consequence or self._is_incomplete():
            self._set(rank, entry._replace(fate=max(entry.fate, Fate.EXITED)))
        elif self.count >= self._most:
            self._set(rank, entry._replace(fate=Fate.NONE_LEFT))
        else:
            self._set(rank, Entry(life=entry.life + 1, round=entry.round))
        self._tell([])
        return self.entries[rank].fate == Fate.STARTING

    def close(self) -> None:
        self._socket.close()
        self._listeners.clear()
        if relay := self._relay:
            self._relay = None
            relay.finish(_FAREWELL_SECONDS)

    def _is_incomplete(self) -> bool:
        return any(entry.fate >= Fate.EXITED for entry in self.entries)

    def _on_request(self, kind: bytes, rank: int, life: int, round: int) -> None:
        entry = self.entries[rank]
        if entry.life != life or entry.fate >= Fate.EXITED or rank in self.stopped:
            return
        if rank not in self._own:
            self._pass_on(kind.decode(errors="replace"), rank, life, round)
        elif kind == b"meet" and round > entry.round:
            self._set(rank, entry._replace(fate=Fate.RUNNING, round=round))
        elif kind == b"joined":
            self._set(rank, entry._replace(joined=round, born=entry.born or round))
        elif kind == b"stop" and round == entry.round and not self._is_incomplete():
            if self.count + len(self.stopped) >= self._most:
                self._set(rank, entry._replace(fate=Fate.NONE_LEFT))
            else:
                self.stopped.add(rank)
                self._kill(rank)

    def _set(self, rank: int, entry: Entry) -> None:
        self.entries[rank], self._has_changed = entry, True
        self._pass_on("entry", rank, *entry)

    def _tell(self, askers: list[int]) -> None:
        ranks, self._has_changed = list(self._listeners) if self._has_changed else askers, False
        message = mailbox.encode("roster", *map(int, itertools.chain(*self.entries))) if ranks else b""
        for rank in ranks:
            try:
                self._socket.sendto(message, self._listeners[rank])
            except BlockingIOError:
                pass
            except (OSError, KeyError):
                self._listeners.pop(rank, None)

    def _pass_on(self, kind: str, *numbers: int) -> None:
        if self._relay and kind in ("entry", "stop"):
            self._relay.write(mailbox.encode(kind, *map(int, numbers)) + b"\n")

    def _hear_other_launchers(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._relay:
                if not (data := os.read(self._relay.output, 1 << 16)):
                    return self._lose_other_launchers()
                *lines, self._unread = (self._unread + data).split(b"\n")
                for kind, _, rest in (line.partition(b" ") for line in lines):
                    self._on_line(kind, rest)

    def _on_line(self, kind: bytes, rest: bytes) -> None:
        if kind == b"error":
            return self._say(rest.decode(errors="replace"))
        with contextlib.suppress(ValueError, TypeError, IndexError):  # any process can write to the store
            rank, *numbers = map(int, rest.split())
            if kind == b"stop" and rank in self._own:
                self._on_request(kind, rank, *numbers)
            elif kind == b"entry" and rank >= 0 and rank not in self._own:
                self.entries[rank], self._has_changed = Entry(*numbers), True

    def _lose_other_launchers(self) -> None:
        """The first machine's has ended, and the store with it."""
        assert self._relay
        self._relay.finish(0)
        self._relay, self._has_changed = None, True
        lost = range(self._job.ranks_by_node[0]) if self._job.node_rank else range(self._job.local_size, self._job.size)
        for rank in lost:
            self.entries[rank] = self.entries[rank]._replace(fate=max(self.entries[rank].fate, Fate.EXITED))
