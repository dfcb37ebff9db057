"""GPU arrays, over CUDA IPC and peer memory."""

import collections
import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from allsum.collectives.control import Control
from allsum.collectives.program import THREADS, Program
from allsum.collectives.requests import Transfer
from allsum.collectives.signature import name_ranks
from allsum.collectives.transports.gang import Gang, Part
from allsum.collectives.transports.gpu_memory import GpuMemory
from allsum.collectives.transports.ordering import StreamOrder
from allsum.collectives.transports.peer import PeerMemoryTransport, Run, describe
from allsum.collectives.transports.segments import Mapping
from allsum.collectives.tuning import Hardware, block_budget
from allsum.collectives.workspace import Geometry, Status
from allsum.errors import AllsumError
from allsum.runtime.arrays import View
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, call, driver
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.libraries import Library
from allsum.runtime.streams import Stream, handle_of, is_capturing

_PATTERN_BYTES = 4096
_UNMAP_SECONDS = 2.0  # how long closing waits for peers to unmap classic IPC memory


class GpuSeat(NamedTuple):
    """What a rank tells the others about its GPU."""

    uuid: str
    name: str
    multiprocessors: int
    supports_descriptors: bool


def lanes_for(seats: Sequence[GpuSeat]) -> int:
    sharing = collections.Counter(seat.uuid for seat in seats)
    return min(block_budget(sharing[seat.uuid], seat.multiprocessors) for seat in seats)


@functools.lru_cache(maxsize=1024)
def _launcher(source: KernelSource, gpu: Gpu, blocks: int, parameter_bytes: int) -> Launch:
    return Launch(load_kernel(source, gpu), f"{parameter_bytes}s", blocks, THREADS, overlap=True)


class IpcTransport(PeerMemoryTransport):
    name = "ipc"
    memory: GpuMemory

    def __init__(self, control: Control, gpu: Gpu, seats: Sequence[GpuSeat], lanes: int, among_threads: bool) -> None:
        self._gpu = gpu
        memory = GpuMemory(gpu, all(seat.supports_descriptors for seat in seats), among_threads)
        self._order = StreamOrder(gpu)
        self._gang = Gang(control, gpu) if among_threads else None
        self._status_page = _pinned_page(gpu, ctypes.sizeof(Status))
        hardware = Hardware(seats[0].name, control.size, len({seat.uuid for seat in seats}))
        status = Status.from_address(self._status_page.address)
        super().__init__(control, memory, Geometry.for_gpu(control.size, lanes), hardware, status)
        self._exposed: dict[int, View] = {}  # by segment: an array of it that peers have been given to write
        control.monitor.before_raising.append(self._withdraw)
        self._test_links()

    def synchronize(self) -> None:
        self._order.wait()

    def finish(self) -> None:
        if self.control.monitor.verdict:
            with contextlib.suppress(AllsumError):
                self._withdraw()
        # Graphs may be replaying on streams that we never saw. Among threads, the context also holds the kernels of
        # peers that wait for us, and only our hanging up ends those.
        with contextlib.suppress(AllsumError), self._gpu.current():
            if self._gang is None:
                call("cuCtxSynchronize")
                super().finish()

    def close(self) -> None:
        if not (self._gang or self.memory.use_descriptors or self.control.peers_hang_up(_UNMAP_SECONDS)):
            for mapping in (*self.workspaces.values(), *self._arrays.take_own()):
                mapping.keep_until_exit()  # freeing classic IPC memory that a peer still maps is undefined
        super().close()
        del self._status_page
        with contextlib.suppress(AllsumError):
            for resource in (self._order, self._gang, self.memory):
                if resource is not None:
                    resource.close()

    def _withdraw(self) -> None:
        """Any call that is enqueued or in a graph may be the one that failed."""
        self._arrays.withdraw(*self._exposed.values())
        self._exposed.clear()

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

    def _launch_of(self, program: Program) -> Callable[[int], None]:
        return _launcher(program.source, self._gpu, program.blocks, len(program.parameters)).bind(program.parameters)

    def _bind(self, program: Program, call: object, library: Library, collective: bool = True) -> Run:
        launch = self._launch_of(program)
        if program.exposed:
            self._exposed[self._arrays.segment_of(program.exposed)] = program.exposed
        if self._gang:
            launch = self._together(launch, [Part("all", frozenset(range(self.control.size)), launch)], collective)
        return self._in_order(launch, call, library, collective)

    def _bind_exchange(self, program: Program, transfers: Sequence[Transfer]) -> Run:
        launch = self._launch_of(program)
        if self._gang:
            # A peer may answer one exchange with several calls, so each transfer meets its match by itself.
            rank = self.control.rank
            batches = [[transfer] for transfer in transfers if transfer.peer != rank]
            batches += filter(None, [[transfer for transfer in transfers if transfer.peer == rank]])
            parts = []
            for batch in batches:
                pair = (rank, batch[0].peer) if batch[0].sending else (batch[0].peer, rank)
                parts.append(Part(pair, frozenset(pair), self._launch_of(self.programmer.exchange(batch))))
            launch = self._together(launch, parts, collective=False)
        return self._in_order(launch, describe(transfers), transfers[0].array[1].library, collective=False)

    def _together(self, alone: Callable[[int], None], parts: list[Part], collective: bool) -> Callable[[int], None]:
        gang = self._gang
        assert gang is not None
        return lambda stream: alone(stream) if is_capturing(stream) else gang.launch(stream, parts, collective)

    def _in_order(self, launch: Callable[[int], None], call: object, library: Library, collective: bool) -> Run:
        monitor, status, order, index = self.control.monitor, self.status, self._order, self._gpu.index
        take_turn, enter, current_handle = monitor.take_turn, monitor.enter, library.current_handle

        def run(stream: Stream) -> None:
            handle = current_handle(index) if stream is None else handle_of(stream)
            with take_turn():
                enter("ipc", call, collective)
                if status.failure:
                    monitor.check()
                if monitor.history_is_exact and is_capturing(handle):
                    monitor.history_is_exact = False
                order.run(handle, launch)

        return run


def _pattern(sender: int) -> bytes:
    return hashlib.shake_128(bytes([sender])).digest(_PATTERN_BYTES)


def _pinned_page(gpu: Gpu, nbytes: int) -> Mapping:
    """Zeroed host memory that kernels can address."""
    with gpu.current():
        address = int(call("cuMemHostAlloc", nbytes, driver().CU_MEMHOSTALLOC_DEVICEMAP))
    ctypes.memset(address, 0, nbytes)

    def free() -> None:
        with contextlib.suppress(AllsumError), gpu.current():
            call("cuCtxSynchronize")
            call("cuMemFreeHost", address)

    return Mapping(address, nbytes, free)
