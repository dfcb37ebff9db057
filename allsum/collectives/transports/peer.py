"""What the transports over mapped memory share: a workspace, shared arrays, and allsum's own kernels."""

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from allsum.collectives.algorithms import container as containers
from allsum.collectives.algorithms import exchange, table
from allsum.collectives.algorithms.device.workspace import Geometry, Status
from allsum.collectives.algorithms.selection import Call, KernelLaunch, Target
from allsum.collectives.algorithms.tuning import Hardware, load_tuning
from allsum.collectives.control.local import LocalControl
from allsum.collectives.health.waits import KernelStatus
from allsum.collectives.memory.segments import Mappable, Mapping, Memory, Segment, SharedArrays, share
from allsum.collectives.plan import AnyLength, Kernel, Plan
from allsum.collectives.requests import Access, Container, Request, Transfer
from allsum.runtime import call_path
from allsum.runtime.arrays import Array, View
from allsum.runtime.layout import Layout


class Workspaces(NamedTuple):
    geometry: Geometry
    mappings: dict[int, Mapping]  # of each rank's
    channel_states: int  # the address of this rank's

    @classmethod
    def shared(cls, control: LocalControl, memory: Mappable, geometry: Geometry) -> "Workspaces":
        """Collective. A rank's states follow its workspace."""
        mappings = share(control, memory, "init", geometry.nbytes + geometry.all_state_bytes).mappings
        return cls(geometry, mappings, mappings[control.rank].address + geometry.nbytes)


class PeerMemoryTransport:
    name: str
    stopped = 0

    def __init__(
        self,
        control: LocalControl,
        memory: Memory,
        workspaces: Workspaces,
        hardware: Hardware,
        page: Status,
        halted: int = 0,
    ) -> None:
        """`memory` is for the arrays of `Communicator.empty`."""
        self.control, self.memory = control, memory
        geometry, self.workspaces, self.channel_states = workspaces
        self._arrays = SharedArrays(control, memory)
        tuning = control.all_gather("init", load_tuning(hardware) if control.rank == 0 else None)[0]
        assert tuning is not None
        addresses = tuple(self.workspaces[rank].address for rank in range(control.size))
        words = self.channel_states, ctypes.addressof(page), halted
        place = call_path.pack_place(addresses, control.rank, geometry.channels, *words)
        self.target = Target(geometry, tuning, hardware.gpus > 0, control.rank, place)
        self.status = KernelStatus(page, range(control.size))
        control.state.adopt(self.status)

    def collective(self, request: Request, x: View, out: View, access: Access, indices: tuple[int, int]) -> Plan:
        call = self.call(request, x, out, access, indices)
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

    def call(self, request: Request, x: View, out: View, access: Access, indices: tuple[int, int]) -> Call:
        if request.signature.algorithm == "native":  # with no engine to hand the arithmetic to, any algorithm will do
            request = dataclasses.replace(request, signature=request.signature._replace(algorithm=None))
        return Call(self.target, request, x, out, access, indices)

    def plan(self, launch: KernelLaunch, description: object, like: Layout) -> Plan:
        stream = None if like.gpu is None else like.library.stream_reader(like.gpu)
        return Plan(launch.algorithm, self.name, description, current_stream=stream, kernel=self._load(launch))

    def shared_bytes(self, call: str, nbytes: int) -> Array:
        return self._arrays.allocate(call, nbytes)

    def segments(self) -> tuple[Segment, ...]:
        return self._arrays.segments()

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
