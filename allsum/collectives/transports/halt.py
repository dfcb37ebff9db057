"""Keep the undefined output of a failed GPU call from reaching other ranks.

The host learns of a failure late, and may by then have enqueued calls of other communicators that read that output. So
a kernel that fails sets a word, which fails every later kernel of this rank until the error has been raised.
"""

from allsum.collectives.algorithms.device.workspace import Status
from allsum.collectives.memory.gpu import GpuMemory
from allsum.collectives.memory.gpu_mapping import GpuMapping
from allsum.runtime.devices import Gpu, call
from allsum.runtime.ordering import StreamOrder, new_stream

HALT_BYTES = 32 * 32 * 8  # with its copies, as in parameters.cuh


class Halt:
    def __init__(self, gpu: Gpu) -> None:
        self.orders: dict[StreamOrder, Status] = {}  # of each communicator
        with gpu.current():
            self.address, stream = int(call("cuMemAlloc", HALT_BYTES)), new_stream()
            call("cuMemsetD8Async", self.address, 0, HALT_BYTES, stream)
            call("cuStreamSynchronize", stream)
            call("cuStreamDestroy", stream)
        self._mapping = GpuMapping(gpu, self.address, HALT_BYTES, ("cuMemFree", self.address))

    def clear(self, memory: GpuMemory) -> None:
        """Once the calls so far have met the word. One that waits for a peer began before it was set."""
        for order, page in list(self.orders.items()):
            order.wait(unless=lambda page=page: any(page.waited_ns) and not page.failure)  # type: ignore[misc]
        memory.write(self.address, bytes(HALT_BYTES))
