"""GPU arrays: over CUDA IPC and peer memory, which is "ipc", or through pinned host memory, which is "host"."""

import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence

from allsum.collectives.algorithms import exchange
from allsum.collectives.algorithms.device.workspace import Geometry, Path, Status
from allsum.collectives.algorithms.selection import KernelLaunch
from allsum.collectives.algorithms.tuning import Hardware
from allsum.collectives.control.local import LocalControl
from allsum.collectives.memory.gpu import GpuMemory, UnsharedGpuMemory, pinned_page, supports_descriptors
from allsum.collectives.memory.lending import Lender
from allsum.collectives.memory.pinned import PinnedMemory
from allsum.collectives.memory.segments import Mapping, share
from allsum.collectives.plan import Kernel, Plan
from allsum.collectives.requests import Transfer
from allsum.collectives.transports.group_launch import BoundKernel, GroupLaunch, Part
from allsum.collectives.transports.halt import Halt
from allsum.collectives.transports.link_test import check_links
from allsum.collectives.transports.peer import PeerMemoryTransport, Workspaces
from allsum.errors import AllsumError
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, call
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.ordering import StreamOrder
from allsum.runtime.streams import is_capturing

_UNMAP_SECONDS = 2.0  # how long closing waits for peers to unmap classic IPC memory


@functools.cache
def _launcher(source: KernelSource, threads: int, gpu: Gpu) -> Launch:
    kernel = load_kernel(source, gpu)
    return Launch(kernel, f"{kernel.parameter_bytes}s", 1, threads, overlap=True)


class GpuTransport(PeerMemoryTransport):
    memory: GpuMemory

    def __init__(
        self, control: LocalControl, gpu: Gpu, geometry: Geometry, hardware: Hardware, among_threads: bool
    ) -> None:
        """A `JointError` leaves nothing behind, and the ranks can go on to try another path."""
        self._gpu, state = gpu, control.state
        memory: GpuMemory
        self._own_states: list[Mapping] = []
        if geometry.path is Path.HOST:
            self.name, memory = "host", UnsharedGpuMemory(gpu)
        else:
            use_descriptors = all(control.all_gather("init", supports_descriptors(gpu)))
            self.name, memory = "ipc", GpuMemory(gpu, use_descriptors, among_threads)
        try:
            workspaces = self._open_workspaces(control, memory, geometry, among_threads)
        except BaseException:
            memory.close()
            raise
        self.lender = Lender(control, memory) if self.name == "ipc" else None
        self._order = StreamOrder(gpu)
        self._group = GroupLaunch(control, gpu) if among_threads else None
        self._halt = state.job.shared(gpu, lambda: Halt(gpu))
        self._status_page = pinned_page(gpu, ctypes.sizeof(Status))
        self._has_resumed = False
        self._is_exposed = False  # whether peers have been given arrays to write
        page = Status.from_address(self._status_page.address)
        page.owner = self._status_page  # the clock writes it until the state closes, even if start-up fails
        super().__init__(control, memory, workspaces, hardware, page, self._halt.address)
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
            parts.append(Part(pair, frozenset(pair), [self._bound(exchange.launch_for(self.target, batch))]))
        assert plan.kernel
        run = functools.partial(self._with_group, self._bound(plan.kernel.packed).run, parts, False)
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
                if self.lender:
                    self.lender.release_peers()

    def close(self) -> None:
        is_classic = self.name == "ipc" and not (self._group or self.memory.use_descriptors)
        if is_classic and not self.control.peers_hang_up(_UNMAP_SECONDS):
            for mapping in (*self.workspaces.values(), *self._arrays.take_own()):
                mapping.keep_until_exit()  # freeing classic IPC memory that a peer still maps is undefined
        super().close()
        del self._halt.orders[self._order], self._halt, self._status_page, self.status, self._own_states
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
        for segment in self.segments() if self._is_exposed else ():
            self._arrays.withdraw(segment.low, segment.high)
        self._is_exposed = False

    def _open_workspaces(
        self, control: LocalControl, memory: GpuMemory, geometry: Geometry, among_threads: bool
    ) -> Workspaces:
        if geometry.path is Path.HOST:
            mappings = share(
                control, PinnedMemory(self._gpu, control.size, among_threads), "init", geometry.nbytes
            ).mappings
            control.together("init", lambda: self._own_states.append(memory.private(geometry.all_state_bytes)))
            return Workspaces(geometry, mappings, self._own_states[0].address)
        workspaces = Workspaces.shared(control, memory, geometry)
        clear = functools.partial(memory.zero, workspaces.mappings[control.rank])
        control.together("init", clear)
        if geometry.path is Path.PEER:
            check_links(
                control, memory, geometry, tuple(workspaces.mappings[rank].address for rank in range(control.size))
            )
            control.together("init", clear)
        return workspaces

    def _load(self, launch: KernelLaunch) -> Kernel:
        launcher, everyone = _launcher(launch.source, launch.threads, self._gpu), frozenset(range(self.control.size))
        if not 0 <= launcher.kernel.parameter_bytes - len(launch.parameters) < 8:  # C++ pads the end
            raise AssertionError(f"{launch.source.expression} takes {launcher.kernel.parameter_bytes} bytes")
        self._is_exposed |= launch.peers_write_output

        def enqueue(blocks: int, parameters: bytes, stream: int) -> None:
            kernel = BoundKernel(launcher, blocks, parameters)
            if self._group:
                return self._with_group(kernel.run, [Part("all", everyone, [kernel])], True, stream)
            self._order.run(stream, kernel.run)

        return Kernel(launch, launch=None if self._group else launcher, order=self._order, enqueue=enqueue)

    def _bound(self, launch: KernelLaunch) -> BoundKernel:
        return BoundKernel(_launcher(launch.source, launch.threads, self._gpu), launch.blocks, launch.parameters)

    def _with_group(self, alone: Callable[[int], None], parts: list[Part], collective: bool, stream: int) -> None:
        assert self._group
        self.control.state.check()
        together = functools.partial(self._group.launch, parts, collective)
        self._order.run(stream, alone if is_capturing(stream) else together)
