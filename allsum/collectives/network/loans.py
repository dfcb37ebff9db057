"""Host arrays that an engine may send from and receive into where they are: those of `Communicator.empty`.

An engine cannot take a transfer back, so it must never be given a caller's address. It gets a second mapping of the
same pages. If a call fails, the caller's array moves to new pages, and the engine goes on with the old ones alone.
"""

import bisect
import os
import weakref

from allsum.collectives.memory.host import HostMemory
from allsum.collectives.memory.segments import Mapping
from allsum.collectives.network.engines.base import Buffer
from allsum.runtime.arrays import Array, View

LEAST_BYTES = 64 << 10  # below this, a copy costs too little to spend two mappings on

_memory = HostMemory()


class Loans:
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._mappings = weakref.WeakValueDictionary[int, Mapping]()  # the caller's, by address
        self._aliases = weakref.WeakKeyDictionary[Mapping, Buffer]()

    def allocate(self, nbytes: int) -> Array:
        own, ticket, descriptor = _memory.allocate(nbytes)
        assert descriptor is not None
        try:
            alias = _memory.attach(ticket, descriptor)
        finally:
            os.close(descriptor)
        self._mappings[own.address], self._aliases[own] = own, _memory.array(alias.address, nbytes, alias)
        self._starts = sorted(self._mappings)
        return _memory.array(own.address, nbytes, own)

    def lend(self, array: View) -> Buffer | None:
        """The bytes of `array` at the engine's addresses. None, if it is strided, short or from elsewhere."""
        if not (own := self._mapping_of(array)):
            return None
        return self._aliases[own][array[0] - own.address :][: array[1].nbytes]

    def recall(self, array: View) -> None:
        if own := self._mapping_of(array):
            _memory.withdraw(own, array[0], array[0] + array[1].nbytes)

    def _mapping_of(self, array: View) -> Mapping | None:
        (address, layout), starts = array, self._starts
        if not (starts and layout.nbytes >= LEAST_BYTES and layout.contiguous):
            return None
        own = self._mappings.get(starts[bisect.bisect_right(starts, address) - 1])
        return own if own and 0 <= address - own.address <= own.nbytes - layout.nbytes else None
