"""Test the links between GPUs at start-up, with link_test.cuh. Some PCIe set-ups lose or damage peer accesses."""

import ctypes
import hashlib
import time

from allsum.collectives.algorithms import staged
from allsum.collectives.algorithms.device.workspace import Geometry, Status
from allsum.collectives.algorithms.selection import THREADS, Call, Target, kernel_source, pack
from allsum.collectives.algorithms.tuning import Tuning
from allsum.collectives.control.local import LocalControl
from allsum.collectives.health.wording import name_ranks
from allsum.collectives.memory.gpu import GpuMemory, pinned_page
from allsum.collectives.memory.segments import PeerAccessError
from allsum.collectives.requests import PATTERNS, Request, Span
from allsum.collectives.signature import Signature
from allsum.collectives.transports.halt import HALT_BYTES
from allsum.runtime import call_path
from allsum.runtime.dtypes import UINT8
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import NUMPY
from allsum.runtime.ordering import StreamOrder

_DEADLINE_SECONDS = 10.0  # from a barrier, after which a rank only launches
_PATTERN_BYTES = 256 << 10


class DamagedLinkError(PeerAccessError):
    """Peer memory can be mapped, and does not work. Other libraries would use it too."""


def check_links(control: LocalControl, memory: GpuMemory, geometry: Geometry, workspaces: tuple[int, ...]) -> None:
    """Collective. The workspaces hold zeros before, and anything after."""
    trials: list[_Trial] = []
    control.together("init", lambda: trials.append(_Trial(control, memory, geometry, workspaces)))
    faults = zip(control.state.members, control.all_gather("init", trials[0].run()), strict=True)
    for rank, fault in faults:
        if fault:
            raise DamagedLinkError(
                f"the test of peer links failed on rank {rank}: {fault}. "
                "PCIe ACS and IOMMU settings are the usual causes"
            )


class _Trial:
    """It has a status and counters of its own, so that its failure is not the communicator's."""

    def __init__(
        self, control: LocalControl, memory: GpuMemory, geometry: Geometry, workspaces: tuple[int, ...]
    ) -> None:
        self._control, self._memory, self._nbytes = control, memory, control.size * _PATTERN_BYTES
        self._scratch = memory.private(3 * self._nbytes + HALT_BYTES + geometry.all_state_bytes)
        x, self._out, halted = (self._scratch.address + part * self._nbytes for part in (0, 1, 3))
        memory.write(x, b"".join(_pattern(control.rank, peer) for peer in range(control.size)))
        self._page = pinned_page(memory.gpu, ctypes.sizeof(Status))
        self._status = Status.from_address(self._page.address)
        self._status.timeout_ns = 2**63

        states = halted + HALT_BYTES
        place = call_path.pack_place(workspaces, control.rank, geometry.channels, states, self._page.address, halted)
        spans = tuple(Span(offset, _PATTERN_BYTES) for offset in range(0, self._nbytes, _PATTERN_BYTES))
        signature = Signature.of("all_to_all", (self._nbytes,), UINT8)
        request = Request(PATTERNS["all_to_all"], signature, UINT8, None, spans, spans, self._nbytes, _PATTERN_BYTES)
        layout = Layout((self._nbytes,), (1,), UINT8, memory.gpu.index, NUMPY)
        call = Call(
            Target(geometry, Tuning(0, 0, {}), True, control.rank, place), request, (x, layout), (self._out, layout)
        )
        call_type, self._packed = pack(call, staged.route(call, "LinkTest"))
        kernel = load_kernel(kernel_source(f"collective<LinkTest, {call_type}>", "link_test.cuh"), memory.gpu)
        self._launch = Launch(kernel, f"{kernel.parameter_bytes}s", self._packed.blocks, THREADS)

    def run(self) -> str:
        """What went wrong, if anything."""
        state, order = self._control.state, StreamOrder(self._memory.gpu)
        deadline = time.monotonic() + _DEADLINE_SECONDS
        try:
            order.run(self._memory.stream, lambda stream: self._launch(stream, self._packed.parameters))
            order.wait(unless=lambda: state.check() or time.monotonic() > deadline)  # type: ignore[func-returns-value]
        finally:
            self._status.abort = 1
            order.wait()
            order.close()
        peers = [peer for peer in range(state.size) if peer != state.rank]
        if self._status.failure:
            silent = [state.members[peer] for peer in peers if self._status.waited_ns[peer]]
            return f"no flag came from {name_ranks(silent)}" if silent else "a header arrived damaged"
        for half, verb in enumerate(("sent by", "read from")):
            for peer in peers:
                found = self._memory.read(self._out + half * self._nbytes + peer * _PATTERN_BYTES, _PATTERN_BYTES)
                if found != (_pattern(state.rank, peer) if half else _pattern(peer, state.rank)):
                    return f"the pattern {verb} rank {state.members[peer]} arrived damaged"
        return ""


def _pattern(sender: int, receiver: int) -> bytes:
    return hashlib.shake_128(bytes([sender, receiver])).digest(_PATTERN_BYTES)
