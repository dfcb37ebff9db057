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
        self.calls = self._calls_seen = self._finished = 0
        self._needed_at: dict[int, int] = {}  # the latest call with a message to or from each peer
        self._latest_collective = 0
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

    def run(self, stream: int, enqueue: Callable[[int], object], peers: frozenset[int] | None) -> None:
        """Enqueue a call behind all earlier ones. `peers` are those of a point-to-point call."""
        try:
            self._is_enqueuing = True
            self.calls += 1
            if peers is None:
                self.awaited, self._latest_collective = self._state.peers, self.calls
            else:
                self.awaited = peers
                self._needed_at |= dict.fromkeys(peers, self.calls)
            if is_capturing(stream):
                self._awaited_by_graphs |= self.awaited
            else:
                self._mark.value = self._serial = 0
            self.order.run(stream, enqueue)
        finally:
            self._is_enqueuing = False

    def wait(self) -> None:
        enqueued = self.calls - self._is_enqueuing
        self.order.wait()
        self._finished = enqueued

    def unfinished(self) -> tuple[set[int], bool]:
        """Of the calls that may yet be under way: the peers of their messages, and whether any is a collective."""
        partners = {peer for peer, call in self._needed_at.copy().items() if call > self._finished}
        return partners, self._latest_collective > self._finished

    def find_stall(self) -> Wait | None:
        """Runs on the watchdog's thread."""
        if mark := self._mark.value:
            self._mark.value, self._serial = 0, mark
            self.awaited |= self._awaited_by_graphs
        calls = self.calls
        if is_idle := not (self._is_enqueuing or self.order.is_pending()):
            self._finished = calls
        if mark or is_idle or calls != self._calls_seen:
            self._calls_seen, self._stalled = calls, Stopwatch()
            return None
        return Wait(self.awaited, self._stalled.read(), serial=self._serial)

    def close(self) -> None:
        del self._mark, self._page
        self.order.close()

    def _begin_graph(self, stream: int) -> None:
        self.has_captured = True
        self._page.keep_until_exit()  # a graph may outlive its communicator
        self._launch_mark(stream, self._page.address, self._state.serial())
