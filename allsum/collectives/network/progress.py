"""Whether the work that an engine has on the GPU is getting on. Its kernels tell nothing, and keep no deadline.

One event is pending while any call or replay is. That is for ever in a busy program, so work has stalled only while
nothing new begins: the host counts its own calls, and each graph starts with a kernel that leaves a mark.
"""

import ctypes
from collections.abc import Callable

from allsum.collectives.health.state import State
from allsum.collectives.health.waits import Stopwatch, Wait
from allsum.collectives.memory.gpu import pinned_page
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.ordering import StreamOrder
from allsum.runtime.streams import is_capturing

MARK_REPLAY = KernelSource("collectives/network/progress.cuh", "allsum::mark_replay")


class Progress:
    def __init__(self, state: State, gpu: Gpu) -> None:
        self._state = state
        self.calls = self._calls_seen = 0
        self.awaited: frozenset[int] = frozenset()  # by the latest work
        self._awaited_by_graphs: frozenset[int] = frozenset()
        self.has_captured = False
        self._serial = 0  # of the first call in the latest replay, unless an eager call has followed it
        self._is_enqueuing = False  # a long call can fill the queue of launches before it records the event
        self._stalled = Stopwatch()
        self._page = pinned_page(gpu, ctypes.sizeof(ctypes.c_uint64))
        self._mark = ctypes.c_uint64.from_address(self._page.address)
        self._launch_mark = Launch(load_kernel(MARK_REPLAY, gpu), "PQ", 1, 1)
        self.order = StreamOrder(gpu, self._begin_graph)

    def run(self, stream: int, enqueue: Callable[[int], object], peers: frozenset[int]) -> None:
        """Enqueue a call that needs `peers`, behind all earlier ones."""
        self.awaited = peers
        self.calls += 1
        if is_capturing(stream):
            self._awaited_by_graphs |= peers
        else:
            self._mark.value = self._serial = 0
        try:
            self._is_enqueuing = True
            self.order.run(stream, enqueue)
        finally:
            self._is_enqueuing = False

    def find_stall(self) -> Wait | None:
        """Runs on the watchdog's thread."""
        if mark := self._mark.value:
            self._mark.value, self._serial = 0, mark
            self.awaited |= self._awaited_by_graphs
        if mark or self.calls != self._calls_seen or not (self._is_enqueuing or self.order.is_pending()):
            self._calls_seen, self._stalled = self.calls, Stopwatch()
            return None
        return Wait(self.awaited, self._stalled.read(), serial=self._serial)

    def close(self) -> None:
        del self._mark, self._page
        self.order.close()

    def _begin_graph(self, stream: int) -> None:
        self.has_captured = True
        self._page.keep_until_exit()  # a graph may outlive its communicator
        self._launch_mark(stream, self._page.address, self._state.serial())
