"""What the two transports over mapped memory share: a workspace, shared arrays, and allsum's own kernels."""

import ctypes
import dataclasses
from collections.abc import Sequence

from allsum.collectives.algorithms import container as containers
from allsum.collectives.algorithms import exchange, table
from allsum.collectives.algorithms.device.workspace import Geometry, Status
from allsum.collectives.algorithms.selection import Call, KernelLaunch, Target
from allsum.collectives.algorithms.tuning import Hardware, load_tuning
from allsum.collectives.control.local import LocalControl
from allsum.collectives.health.waits import KernelStatus
from allsum.collectives.memory.segments import Memory, SharedArrays, share
from allsum.collectives.plan import AnyLength, Kernel, Plan
from allsum.collectives.requests import Container, Request, Transfer
from allsum.runtime import call_path
from allsum.runtime.arrays import Array, View
from allsum.runtime.layout import Layout


class PeerMemoryTransport:
    name: str

    def __init__(
        self,
        control: LocalControl,
        memory: Memory,
        geometry: Geometry,
        hardware: Hardware,
        page: Status,
        halted: int = 0,
    ) -> None:
        self.control, self.memory = control, memory
        self.workspaces = share(control, memory, "init", geometry.nbytes).mappings
        self._arrays = SharedArrays(control, memory)
        tuning = control.all_gather("init", load_tuning(hardware) if control.rank == 0 else None)[0]
        assert tuning is not None
        addresses = tuple(self.workspaces[rank].address for rank in range(control.size))
        place = call_path.pack_place(addresses, control.rank, geometry.channels, ctypes.addressof(page), halted)
        self.target = Target(geometry, tuning, hardware.gpus > 0, control.rank, place)
        self.status = KernelStatus(page, range(control.size))
        control.state.adopt(self.status)

    def collective(self, request: Request, x: View, out: View, shared: bool, indices: tuple[int, int]) -> Plan:
        call = self.call(request, x, out, shared, indices)
        plan = self.plan(table.select(call), call.request.signature, x[1])
        any_length = AnyLength(call.least_bytes, call.most_bytes, signature_head=call.request.signature.head)
        return dataclasses.replace(plan, any_length=any_length if call.scales else None)

    def container(self, container: Container, like: View) -> Plan:
        *earlier, last = containers.launches_for(self.target, container)
        plan = self.plan(last, container.signature(container.parts), like[1])
        return dataclasses.replace(plan, earlier_kernels=tuple(map(self._load, earlier)))

    def exchange(self, transfers: Sequence[Transfer]) -> Plan:
        plan = self.plan(exchange.launch_for(self.target, transfers), None, transfers[0].array[1])
        return dataclasses.replace(plan, collective=False)

    def call(self, request: Request, x: View, out: View, shared: bool, indices: tuple[int, int]) -> Call:
        if request.signature.algorithm == "native":  # with no engine to hand the arithmetic to, any algorithm will do
            request = dataclasses.replace(request, signature=request.signature._replace(algorithm=None))
        return Call(self.target, request, x, out, shared, indices)

    def plan(self, launch: KernelLaunch, description: object, like: Layout) -> Plan:
        stream = None if like.gpu is None else like.library.stream_reader(like.gpu)
        return Plan(launch.algorithm, self.name, description, current_stream=stream, kernel=self._load(launch))

    def shared_bytes(self, call: str, nbytes: int) -> Array:
        return self._arrays.allocate(call, nbytes)

    def segments(self) -> tuple[tuple[int, int], ...]:
        return self._arrays.bounds()

    def synchronize(self) -> None:
        pass

    def finish(self) -> None:
        self._arrays.release_peers()
        self.workspaces = {self.control.rank: self.workspaces[self.control.rank]}

    def close(self) -> None:
        self._arrays.take_own()
        self.workspaces = {}

    def _load(self, launch: KernelLaunch) -> Kernel:
        raise NotImplementedError
