"""Let the other ranks of a machine read GPU memory that a framework has allocated."""

import contextlib
import os
from collections.abc import Collection
from typing import NamedTuple

from allsum.collectives.control.base import Message
from allsum.collectives.control.local import LocalControl
from allsum.collectives.memory.gpu import GpuMemory
from allsum.collectives.memory.gpu_mapping import GpuMapping
from allsum.collectives.memory.segments import Mapping
from allsum.errors import AllsumError
from allsum.runtime import call_path
from allsum.runtime.devices import call


class Allocation(NamedTuple):
    low: int
    high: int
    id: int


# The allocations under an array. An expandable segment of PyTorch has many.
Region = tuple[Allocation, ...]


def is_intact(region: Region) -> bool:
    return all(call_path.allocation_id(each.low) == each.id for each in region)


class Lender:
    def __init__(self, control: LocalControl, memory: GpuMemory) -> None:
        self._control, self.memory = control, memory
        self.lent: dict[Region, list[int]] = {}  # its address in each rank's process
        self._borrowed: dict[tuple[int, Region], Mapping] = {}  # by owner

    def region_of(self, low: int, high: int) -> Region:
        """Empty if the driver knows of none, as for memory that a graph allocates when it runs."""
        allocations = []
        with contextlib.suppress(AllsumError), self.memory.gpu.current():
            while low < high:
                base, nbytes = map(int, call("cuMemGetAddressRange", low))
                allocations.append(Allocation(base, low := base + nbytes, call_path.allocation_id(base)))
            return tuple(allocations)
        return ()

    def lend(self, call: str, regions: Collection[Region]) -> None:
        """Collective: peers map these regions where they can, and let go of all others. No call may be under way."""
        if self.memory.among_threads:
            self._control.exchange(call)
            self.lent = {region: [region[0].low] * self._control.size for region in regions}
            return
        self.lent = {region: addresses for region, addresses in self.lent.items() if region in regions}
        new = [region for region in regions if region not in self.lent]
        kept, offered = zip(*self._control.all_gather(call, (set(self.lent), new)), strict=True)
        self._borrowed = {(owner, each): at for (owner, each), at in self._borrowed.items() if each in kept[owner]}
        self._map(call, offered)
        everyones = self._control.all_gather(call, {key: mapping.address for key, mapping in self._borrowed.items()})
        rank = self._control.rank
        for region in new:
            addresses = [theirs.get((rank, region), 0) for theirs in everyones]
            addresses[rank] = region[0].low
            if all(addresses):
                self.lent[region] = addresses

    def release_peers(self) -> None:
        self._borrowed = {}

    def _map(self, call: str, offered: tuple[list[Region], ...]) -> None:
        """One allocation of each rank at a time, which keeps few descriptors open."""
        queues = [[(region, allocation) for region in regions for allocation in region] for regions in offered]
        failed: set[tuple[int, Region]] = set()
        for turn in range(max(map(len, queues))):
            due = {owner: queue[turn] for owner, queue in enumerate(queues) if turn < len(queue)}
            own = due.pop(self._control.rank, None)
            handle, descriptor = self._export(own[1]) if own else (b"", None)
            with contextlib.ExitStack() as closing:
                if descriptor is not None:
                    closing.callback(os.close, descriptor)
                messages = self._control.exchange(call, handle, descriptor)
                for owner, (region, allocation) in due.items():
                    if (theirs := messages[owner].descriptor) is not None:
                        closing.callback(os.close, theirs)
                    if not self._import(owner, region, allocation, messages[owner]):
                        failed.add((owner, region))
        for key in failed:
            self._borrowed.pop(key, None)

    def _export(self, allocation: Allocation) -> tuple[bytes, int | None]:
        with contextlib.suppress(AllsumError):
            return self.memory.classic_handle(allocation.low), None
        with contextlib.suppress(AllsumError):
            return b"", self.memory.descriptor_at(allocation.low)
        return b"", None

    def _import(self, owner: int, region: Region, allocation: Allocation, message: Message) -> bool:
        key, nbytes = (owner, region), region[-1].high - region[0].low
        try:
            if message.payload and len(region) == 1:
                self._borrowed[key] = self.memory.open_classic(bytes(message.payload), nbytes)
            elif message.descriptor is not None:
                mapping = self._borrowed[key] = self._borrowed.get(key) or self.memory.reserve(nbytes)
                assert isinstance(mapping, GpuMapping)
                offset = allocation.low - region[0].low
                self.memory.map_for_reading(mapping, offset, allocation.high - allocation.low, message.descriptor)
            else:
                return False
        except AllsumError:
            return False
        return True
