"""How the ranks of a machine tell each other that their rows may be read: a POSIX semaphore for each ordered pair.

A waiter sleeps, which leaves its core to the engine's threads.
"""

import ctypes
import time
from collections.abc import Mapping, Sequence

from allsum.collectives.algorithms.selection import LINE_BYTES

_libc = ctypes.CDLL(None)


def room_for(ranks: int) -> int:
    """The bytes that each rank needs for its semaphores."""
    return ranks * LINE_BYTES


class Signals:
    def __init__(self, rank: int, addresses: Mapping[int, int]) -> None:
        """`addresses` has each rank's room. No rank may `give` before all have been here."""
        places = {peer: index * LINE_BYTES for index, peer in enumerate(addresses)}
        self._to = {peer: ctypes.c_void_p(address + places[rank]) for peer, address in addresses.items()}
        self._from = {peer: ctypes.c_void_p(addresses[rank] + place) for peer, place in places.items()}
        for semaphore in self._from.values():
            _libc.sem_init(semaphore, True, 0)

    def give(self, peers: Sequence[int]) -> "_Answers":
        for peer in peers:
            _libc.sem_post(self._to[peer])
        return _Answers({peer: self._from[peer] for peer in peers})


class _Answers:
    def __init__(self, semaphores: dict[int, ctypes.c_void_p]) -> None:
        self._semaphores = semaphores

    def wait(self, seconds: float) -> bool:
        deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        for peer, semaphore in list(self._semaphores.items()):
            if not _libc.sem_timedwait(semaphore, deadline):
                del self._semaphores[peer]
        return not self._semaphores

    def awaited(self) -> set[int]:
        return set(self._semaphores)
