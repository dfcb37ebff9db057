"""Who is in a job under `--replace`, as its launchers know and tell the ranks.

Ranks meet in numbered rounds. Each says which round it has come to, and they join once all have come to the same. A
rank whose join fails, or that replaces another, starts a later round, and the others follow. They send datagrams as in
mailbox.py, and get the whole roster at once and at every change:

    ask RANK
    meet RANK LIFE ROUND
    joined RANK LIFE ROUND
    stop RANK LIFE ROUND      that process is holding up the round after, and is to be replaced
"""

import contextlib
import enum
import itertools
import os
import select
from typing import NamedTuple

from allsum.errors import AllsumError
from allsum.launch import mailbox
from allsum.launch.launchers import LIFE_VARIABLE

MOST_RANKS = 4096  # so that the roster fits in a datagram
MOST_BYTES = 48 * MOST_RANKS


class Fate(enum.IntEnum):
    STARTING = 0
    RUNNING = 1
    EXITED = 2  # by its own choice, or after another rank had
    NONE_LEFT = 3  # it failed when the replacements were used up


class Entry(NamedTuple):
    fate: int = Fate.STARTING
    life: int = 0
    round: int = 0  # the latest that this rank has come to, in any life
    joined: int = 0  # the round of its process's latest communicator
    born: int = 0  # and that of the first


def address_of(job: str) -> str:
    return mailbox.address_of(f"{job}/roster")


class RosterView:
    """A rank's end. `entries` is empty until the launcher has answered."""

    def __init__(self, job: str, rank: int) -> None:
        self._socket, self._address, self._rank = mailbox.open_socket(""), address_of(job), rank
        self.close = self._socket.close
        self.life = int(os.environ[LIFE_VARIABLE])
        self.entries: list[Entry] = []

    def renew(self, seconds: float) -> bool:
        """Wait this long for news, and say whether anything has changed."""
        before, events = self.entries, select.poll()
        if not before:
            self.ask()
        events.register(self._socket, select.POLLIN)
        if not events.poll(1000 * seconds) and seconds:
            self.ask()  # the launcher drops what it cannot send at once
        for _, numbers, _ in mailbox.receive(self._socket, MOST_BYTES):
            self.entries = list(itertools.starmap(Entry, zip(*[iter(numbers)] * len(Entry._fields), strict=True)))
        return self.entries != before

    def ask(self) -> None:
        self._send("ask", self._rank)

    def meet(self, round: int) -> None:
        self._send("meet", self._rank, self.life, round)

    def joined(self, round: int) -> None:
        mailbox.deliver(self._address, "joined", self._rank, self.life, round)

    def stop(self, rank: int) -> None:
        self._send("stop", rank, self.entries[rank].life, self.entries[rank].round)

    def _send(self, kind: str, *numbers: int) -> None:
        """The caller repeats what has had no effect."""
        try:
            with contextlib.suppress(BlockingIOError):
                self._socket.sendto(mailbox.encode(kind, *numbers), self._address)
        except ConnectionRefusedError:
            raise AllsumError(
                f"{LIFE_VARIABLE} is set, but rank {self._rank} cannot reach its launcher. It has ended, or the rank "
                "is in another network namespace"
            ) from None
