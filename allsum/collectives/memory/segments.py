"""Memory that every rank maps: the workspaces, and the arrays of `Communicator.empty`."""

import os
import struct
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from allsum.collectives.control.base import JointError
from allsum.collectives.control.local import LocalControl
from allsum.collectives.requests import Access
from allsum.runtime.arrays import Array

_HEADER_BYTES = 1024  # an array's segment opens with its address in every rank's process, for parameters.cuh


class PeerAccessError(JointError):
    """A rank cannot reach another's GPU memory."""


class Segment(NamedTuple):
    """Addresses of this rank that its peers have mapped, for csrc/segments.hpp."""

    low: int
    high: int
    table: int  # which holds the address of `low` in each rank's process
    access: Access
    allocations: tuple[tuple[int, int, int], ...] = ()  # the bounds and ids of those that a framework might free


class Mapping:
    """A range of this process's addresses, which lasts as long as this object."""

    def __init__(self, address: int, nbytes: int, unmap: Callable[[], None]) -> None:
        self.address, self.nbytes = address, nbytes
        self._unmap = weakref.finalize(self, _unless_forked, os.getpid(), unmap)
        self._unmap.atexit = False

    def keep_until_exit(self) -> None:
        self._unmap.detach()


def _unless_forked(pid: int, unmap: Callable[[], None]) -> None:
    if os.getpid() == pid:
        unmap()


class Mappable(Protocol):
    def allocate(self, nbytes: int) -> tuple[Mapping, Any, int | None]:
        """New memory, with the ticket and the descriptor that let a peer attach to it."""

    def attach(self, ticket: Any, descriptor: int | None) -> Mapping: ...


class Memory(Mappable, Protocol):
    can_withdraw: bool

    def write(self, address: int, data: bytes) -> None: ...

    def withdraw(self, mapping: Mapping, start: int, stop: int) -> None:
        """Move at least these addresses of an allocation to pages that no peer maps. They keep their contents."""

    def array(self, address: int, nbytes: int, owner: object) -> Array:
        """A flat array of uint8 that keeps `owner` alive."""


@dataclass
class Shared:
    mappings: dict[int, Mapping]  # of each rank's allocation, ours included
    addresses_of_ours: list[int]  # in each rank's process


def share(control: LocalControl, memory: Mappable, call: str, nbytes: int) -> Shared:
    """Collective: each rank allocates `nbytes` and maps every other rank's allocation."""
    mappings: dict[int, Mapping] = {}
    descriptors: dict[int, int | None] = {}

    def allocate() -> Any:
        mappings[control.rank], ticket, descriptors[control.rank] = memory.allocate(nbytes)
        return ticket

    def attach() -> list[int] | str:
        try:
            for peer in set(range(control.size)) - {control.rank}:
                mappings[peer] = memory.attach(tickets[peer], descriptors[peer])
        except PeerAccessError as error:
            return f"rank {control.state.job.rank} cannot map the memory of rank {control.state.members[peer]}: {error}"
        return [mappings[rank].address for rank in range(control.size)]

    try:
        tickets = control.together(call, allocate)
        for rank, message in enumerate(control.exchange(call, descriptor=descriptors[control.rank])):
            descriptors.setdefault(rank, message.descriptor)
        addresses_of_ours = []
        for outcome in control.together(call, attach):
            if isinstance(outcome, str):
                raise PeerAccessError(outcome)
            addresses_of_ours.append(outcome[control.rank])
        return Shared(mappings, addresses_of_ours)
    finally:
        for descriptor in descriptors.values():
            if descriptor is not None:
                os.close(descriptor)


class _Lease:
    """What a caller's array holds. Its death tells that the array is no longer in use."""

    def __init__(self, mapping: Mapping) -> None:
        self.mapping = mapping


class SharedArrays:
    """A peer may pass its array long after we dropped ours, so an allocation stays mapped everywhere until its
    owner says that it is free. Owners say so in the next `allocate`, which is collective."""

    def __init__(self, control: LocalControl, memory: Memory) -> None:
        self._control, self._memory = control, memory
        self._allocations = 0
        self._mappings: dict[tuple[int, int], Mapping] = {}  # by owner and allocation
        self._leases: dict[int, weakref.ref[_Lease]] = {}

    def allocate(self, call: str, nbytes: int) -> Array:
        self._reclaim(call)
        shared = share(self._control, self._memory, call, _HEADER_BYTES + nbytes)
        own = shared.mappings[self._control.rank]
        self._memory.write(own.address, struct.pack(f"{self._control.size}P", *shared.addresses_of_ours))
        self._allocations += 1
        self._mappings |= {(owner, self._allocations): mapping for owner, mapping in shared.mappings.items()}
        lease = _Lease(own)
        self._leases[self._allocations] = weakref.ref(lease)
        return self._memory.array(own.address + _HEADER_BYTES, nbytes, lease)

    def segments(self) -> tuple[Segment, ...]:
        """This rank's. Peers get no array that cannot be taken back."""
        own = self._own() if self._memory.can_withdraw else []
        return tuple(Segment(each.address, each.address + each.nbytes, each.address, Access.WRITABLE) for each in own)

    def withdraw(self, start: int, stop: int) -> None:
        """Put these addresses out of the reach of a peer that may still be in a failed call."""
        for own in self._own():
            if 0 <= start - own.address < own.nbytes:
                self._memory.withdraw(own, start, stop)

    def release_peers(self) -> None:
        self._mappings = {key: mapping for key, mapping in self._mappings.items() if key[0] == self._control.rank}

    def take_own(self) -> list[Mapping]:
        own, self._mappings = self._own(), {}
        return own

    def _own(self) -> list[Mapping]:
        return [mapping for (owner, _), mapping in self._mappings.items() if owner == self._control.rank]

    def _reclaim(self, call: str) -> None:
        rank = self._control.rank
        dropped = [number for number, lease in self._leases.items() if lease() is None]
        everyones = self._control.all_gather(call, dropped)
        if not any(everyones):
            return
        for owner, numbers in enumerate(everyones):
            for number in numbers if owner != rank else ():
                del self._mappings[owner, number]
        self._control.exchange(call)  # peers unmap before the owner frees
        for number in dropped:
            del self._mappings[rank, number], self._leases[number]
