"""GPU arrays, over CUDA IPC and peer memory."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from allsum.collectives.algorithms import exchange
from allsum.collectives.algorithms.device.workspace import Geometry, Status
from allsum.collectives.algorithms.selection import THREADS, KernelLaunch
from allsum.collectives.algorithms.tuning import Hardware, block_budget
from allsum.collectives.control.local import LocalControl
from allsum.collectives.health.wording import name_ranks
from allsum.collectives.memory.gpu import GpuMemory, pinned_page
from allsum.collectives.plan import Kernel, Plan
from allsum.collectives.requests import Transfer
from allsum.collectives.transports.group_launch import GroupLaunch, Part
from allsum.collectives.transports.halt import Halt
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.errors import AllsumError
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, call
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.ordering import StreamOrder
from allsum.runtime.streams import is_capturing

_PATTERN_BYTES = 4096
_UNMAP_SECONDS = 2.0  # how long closing waits for peers to unmap classic IPC memory


class GpuSeat(NamedTuple):
    """What a rank tells the others about its GPU."""

    uuid: str
    name: str
    multiprocessors: int
    supports_descriptors: bool


def channels_for(seats: Sequence[GpuSeat]) -> int:
    sharing = collections.Counter(seat.uuid for seat in seats)
    return min(block_budget(sharing[seat.uuid], seat.multiprocessors) for seat in seats)


@functools.cache
def _launcher(source: KernelSource, gpu: Gpu) -> Launch:
    kernel = load_kernel(source, gpu)
    return Launch(kernel, f"{kernel.parameter_bytes}s", 1, THREADS, overlap=True)


class IpcTransport(PeerMemoryTransport):
    name = "ipc"
    memory: GpuMemory

    def __init__(
        self, control: LocalControl, gpu: Gpu, seats: Sequence[GpuSeat], channels: int, among_threads: bool
    ) -> None:
        self._gpu, state = gpu, control.state
        memory = GpuMemory(gpu, all(seat.supports_descriptors for seat in seats), among_threads)
        self._order = StreamOrder(gpu)
        self._group = GroupLaunch(control, gpu) if among_threads else None
        self._halt = state.job.shared(gpu, lambda: Halt(gpu))
        self._status_page = pinned_page(gpu, ctypes.sizeof(Status))
        self._has_resumed = False
        self._is_exposed = False  # whether peers have been given arrays to write
        hardware = Hardware.of([(seat.name, seat.uuid) for seat in seats])
        geometry, page = Geometry.for_gpu(control.size, channels), Status.from_address(self._status_page.address)
        page.owner = self._status_page  # the clock writes it until the state closes, even if start-up fails
        super().__init__(control, memory, geometry, hardware, page, self._halt.address)
        self._test_links()
        self._halt.orders[self._order] = page
        state.before_raising += self._withdraw, self._resume

    def exchange(self, transfers: Sequence[Transfer]) -> Plan:
        plan = super().exchange(transfers)
        if not self._group:
            return plan
        # A peer may answer one exchange with several calls, so each transfer meets its match by itself.
        rank = self.control.rank
        batches = [[transfer] for transfer in transfers if transfer.peer != rank]
        batches += filter(None, [[transfer for transfer in transfers if transfer.peer == rank]])
        parts = []
        for batch in batches:
            pair = (rank, batch[0].peer) if batch[0].sending else (batch[0].peer, rank)
            parts.append(Part(pair, frozenset(pair), self._bound(exchange.launch_for(self.target, batch))))
        assert plan.kernel
        run = functools.partial(self._with_group, self._bound(plan.kernel.packed), parts, False)
        return dataclasses.replace(plan, kernel=None, run=run)

    def synchronize(self) -> None:
        self._order.wait()

    def finish(self) -> None:
        with contextlib.suppress(AllsumError), self._gpu.current():
            if self.control.state.has_failed:
                self._resume()
                self._withdraw()
            # Among threads, the context also holds the kernels of peers that wait for us. Our hanging up ends those.
            if self._group is None:
                call("cuCtxSynchronize")
                super().finish()

    def close(self) -> None:
        if not (self._group or self.memory.use_descriptors or self.control.peers_hang_up(_UNMAP_SECONDS)):
            for mapping in (*self.workspaces.values(), *self._arrays.take_own()):
                mapping.keep_until_exit()  # freeing classic IPC memory that a peer still maps is undefined
        super().close()
        del self._halt.orders[self._order], self._halt, self._status_page, self.status
        with contextlib.suppress(AllsumError):
            for resource in (self._order, self._group, self.memory):
                if resource is not None:
                    resource.close()

    def _resume(self) -> None:
        self._order.wait()
        if self.status.page.failure and not self._has_resumed:
            self._has_resumed = True
            self._halt.clear(self.memory)

    def _withdraw(self) -> None:
        """Any call that is enqueued or in a graph may be the one that failed."""
        for bounds in self.segments() if self._is_exposed else ():
            self._arrays.withdraw(*bounds)
        self._is_exposed = False

    def _test_links(self) -> None:
        """Send a pattern over every link, and leave the workspace zeroed."""
        rank, own = self.control.rank, self.workspaces[self.control.rank]
        ranks = range(self.control.size)

        def send() -> None:
            self.memory.write(own.address + rank * _PATTERN_BYTES, _pattern(rank))
            for peer in set(ranks) - {rank}:
                offset = rank * _PATTERN_BYTES
                self.memory.copy(self.workspaces[peer].address + offset, own.address + offset, _PATTERN_BYTES)

        def verify() -> None:
            arrived = [self.memory.read(own.address + peer * _PATTERN_BYTES, _PATTERN_BYTES) for peer in ranks]
            if damaged := [peer for peer in ranks if arrived[peer] != _pattern(peer)]:
                raise AllsumError(
                    f"the pattern from {name_ranks(damaged)} arrived damaged, so peer access between these GPUs is "
                    "faulty. PCIe ACS and IOMMU settings are the usual causes"
                )
            self.memory.zero(own)

        self.control.together("the test of peer links", send)
        self.control.together("the test of peer links", verify)

    def _load(self, launch: KernelLaunch) -> Kernel:
        launcher, everyone = _launcher(launch.source, self._gpu), frozenset(range(self.control.size))
        if not 0 <= launcher.kernel.parameter_bytes - len(launch.parameters) < 8:  # C++ pads the end
            raise AssertionError(f"{launch.source.expression} takes {launcher.kernel.parameter_bytes} bytes")
        self._is_exposed |= launch.peers_write_output

        def enqueue(blocks: int, parameters: bytes, stream: int) -> None:
            start = functools.partial(launcher.packed, blocks, parameters)
            if self._group:
                return self._with_group(start, [Part("all", everyone, start)], True, stream)
            self._order.run(stream, start)

        return Kernel(launch, launch=None if self._group else launcher, order=self._order, enqueue=enqueue)

    def _bound(self, launch: KernelLaunch) -> Callable[[int], None]:
        return functools.partial(_launcher(launch.source, self._gpu).packed, launch.blocks, launch.parameters)

    def _with_group(self, alone: Callable[[int], None], parts: list[Part], collective: bool, stream: int) -> None:
        assert self._group
        self.control.state.check()
        together = functools.partial(self._group.launch, parts, collective)
        self._order.run(stream, alone if is_capturing(stream) else together)


def _pattern(sender: int) -> bytes:
    return hashlib.shake_128(bytes([sender])).digest(_PATTERN_BYTES)
