"""How ranks talk to `allsum run`: datagrams of words, to a Unix socket that is named after one attempt of the job.

    waiting RANK              in start-up. If any ranks have exited, the answer lists them
    evicted RANK OTHER ...    RANK has gone on without the others

The name is abstract, so a killed launcher leaves no file. Anyone may write to it, so both ends check the user.
"""

import _socket  # as in job.py
import contextlib
import os
import struct
from collections.abc import Collection, Iterator
from typing import Any

from allsum.launch.launchers import MOST_RANKS, MOST_RANKS_ON_A_MACHINE

_CREDENTIALS = struct.Struct("iII")  # process, user, group
_MOST_BYTES = (MOST_RANKS_ON_A_MACHINE + 2) * len(f"{MOST_RANKS} ")
_MOST_AT_ONCE = 256  # messages, so that a flood cannot keep the reader from its other work
_PATIENCE_SECONDS = 5.0  # for room in the launcher's queue


class Mailbox:
    """The launcher's end."""

    def __init__(self, job: str) -> None:
        self._socket = open_socket(address_of(job))
        self.fileno, self.close = self._socket.fileno, self._socket.close
        self.exited: list[int] = []  # in order
        self.evicted: set[int] = set()
        self._arrived: set[int] = set()

    def serve(self) -> None:
        for kind, (rank, *others), sender in receive(self._socket):
            if kind == b"evicted":
                self.evicted = self.evicted.union(others) - {rank}
            elif kind == b"waiting":
                self._arrived.add(rank)
                # A rank that waited too has probably left for the sake of one that never came.
                if at_fault := [each for each in self.exited if each not in self._arrived] or self.exited[:1]:
                    followers = set(self.exited) - set(at_fault)
                    with contextlib.suppress(OSError):  # it asks again if it still waits
                        self._socket.sendto(encode("exited", len(at_fault), *at_fault, *followers), sender)


class Inquiry:
    """A rank's end during start-up. It never waits for the launcher, and hears nothing if there is none."""

    def __init__(self, job: str, rank: int) -> None:
        self._socket, self._job, self._rank = open_socket(""), job, rank
        self.close = self._socket.close
        self.at_fault: set[int] = set()
        self.exited: set[int] = set()

    def renew(self) -> None:
        """Take in the last answer, and ask again."""
        for _, (count, *ranks), _ in receive(self._socket):
            self.at_fault, self.exited = set(ranks[:count]), set(ranks)
        with contextlib.suppress(OSError):
            self._socket.sendto(encode("waiting", self._rank), address_of(self._job))


def report_evicted(job: str, rank: int, evicted: Collection[int]) -> None:
    deliver(address_of(job), "evicted", rank, *evicted)


def deliver(address: str, kind: str, *numbers: int) -> None:
    """For a message that is sent only once."""
    with contextlib.closing(open_socket("")) as sender, contextlib.suppress(OSError):
        sender.settimeout(_PATIENCE_SECONDS)
        sender.connect(address)
        sender.send(encode(kind, *numbers))


def address_of(job: str) -> str:
    return f"\0allsum-run-{os.geteuid()}-{job}"


def open_socket(address: str) -> _socket.socket:
    """For an empty address, the kernel picks one."""
    end = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    end.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    end.setblocking(False)
    end.bind(address)
    return end


def encode(kind: str, *numbers: int) -> bytes:
    return " ".join([kind, *map(str, numbers)]).encode()


def receive(end: _socket.socket, most_bytes: int = _MOST_BYTES) -> Iterator[tuple[bytes, list[int], Any]]:
    """The kind, the numbers and the sender of each sound message from this user."""
    for _ in range(_MOST_AT_ONCE):
        try:
            data, extras, _, sender = end.recvmsg(most_bytes, _socket.CMSG_SPACE(_CREDENTIALS.size))
        except BlockingIOError:
            return
        users = [_CREDENTIALS.unpack(extra)[1] for _, kind, extra in extras if kind == _socket.SCM_CREDENTIALS]
        kind, *words = data.split(b" ")
        if users == [os.getuid()] and sender and words and all(word.isdigit() and len(word) < 10 for word in words):
            yield kind, list(map(int, words)), sender
