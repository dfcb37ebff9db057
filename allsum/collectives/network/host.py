"""Host arrays over MPI or Gloo."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from allsum.collectives.algorithms.selection import host_function
from allsum.collectives.memory.host import require_room
from allsum.collectives.network import staging
from allsum.collectives.network.control import NetworkControl
from allsum.collectives.network.engines.base import BackgroundCall, Pending, Reducer, Tag
from allsum.collectives.network.schedule import PADDING_BYTES, Hop, NativeSum, Piece
from allsum.collectives.network.topology import Topology
from allsum.collectives.network.transport import Action, EngineTransport, header_of
from allsum.collectives.plan import Plan
from allsum.collectives.requests import Request, Span, Transfer
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.errors import AllsumError
from allsum.runtime.arrays import Array, View

# Larger windows pay less often for the latency of their hops. Smaller ones stay in the processor's cache.
WINDOW_BYTES, LEAST_SLOT_BYTES = 4 << 20, 64 << 10

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class HostTransport(EngineTransport):
    gpu = None

    def __init__(
        self, control: NetworkControl, topology: Topology, local: PeerMemoryTransport | None, token: str
    ) -> None:
        """`token` is equal on all ranks, and names this communicator to the engine."""
        super().__init__(control, topology, local, WINDOW_BYTES, LEAST_SLOT_BYTES)
        self._group, self._engine, self._token = control.group, control.group.engine, token
        self.name = self._engine.name
        self._memory = np.zeros(self.scheduler.scratch_bytes, np.uint8)
        self.scratch = self._memory.ctypes.data
        self._reducer: Reducer | None = None

    def collective(self, request: Request, x: View, out: View, shared: bool, indices: tuple[int, int]) -> Plan:
        op = request.signature.op
        native = request.signature.algorithm == "native" and op is not None and self._engine.reduces(request.dtype, op)
        call, agree = self._agreement(request)
        actions = self._staged(request, x, out, native)

        def carry_out() -> None:
            agree()
            for action in actions:
                action(None)

        return Plan("native" if native else "staged", self.name, call, run=self._guarded(carry_out))

    def exchange(self, transfers: Sequence[Transfer]) -> Plan:
        pairs, queues = self._pairs_with_self(transfers), self._queues(transfers)

        def carry_out() -> None:
            for sent, received in pairs:
                self._check_header(received, header_of(sent))
                for buffer, span in self._chunks(sent):
                    self._copy(sent, span, buffer)
                    self._copy(received, span, buffer)
            self.control.drive(map(self._carry, queues), collective=False)

        return Plan("staged", self.name, collective=False, run=self._guarded(carry_out))

    def synchronize(self) -> None:
        pass

    def finish(self) -> None:
        self._stages.clear()
        if self._reducer:
            self._reducer.close()

    def close(self) -> None:
        del self._memory

    def _guarded(self, carry_out: Callable[[], None]) -> Callable[[None], None]:
        def run(_: None) -> None:
            try:
                carry_out()
            except BaseException as error:
                self.state.interrupted(error)

        return run

    def _carry(self, queue: list[Transfer]) -> Iterator[Pending]:
        """The messages to or from one peer. Each opens with its signature, which the receiver checks first."""
        start, end = self._engine.start, self._group.send if queue[0].sending else self._group.receive
        part = functools.partial(end, queue[0].peer, tag=Tag.MESSAGE)
        for transfer in queue:
            opening = [part(header := header_of(transfer))]
            if not transfer.sending:
                yield start([], opening)
                self._check_header(transfer, header)
            for buffer, span in self._chunks(transfer):
                if transfer.sending:
                    self._copy(transfer, span, buffer)
                    yield start([*opening, part(buffer[: span.nbytes])], [])
                    opening = []
                else:
                    yield start([], [part(buffer[: span.nbytes])])
                    self._copy(transfer, span, buffer)
            if transfer.sending and opening:
                yield start(opening, [])

    def _chunks(self, transfer: Transfer) -> Iterator[tuple[Array, Span]]:
        nbytes = transfer.array[1].nbytes
        buffer = np.empty(min(nbytes, WINDOW_BYTES) + PADDING_BYTES, np.uint8)
        return ((buffer, Span(start, min(WINDOW_BYTES, nbytes - start))) for start in range(0, nbytes, WINDOW_BYTES))

    def _copy(self, transfer: Transfer, span: Span, buffer: Array) -> None:
        for action in self._copies(transfer.array, [Piece(span, 0)], buffer.ctypes.data, not transfer.sending):
            action(None)

    def _allocate(self, nbytes: int) -> Array:
        require_room(nbytes)
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError as error:
            raise AllsumError(str(error)) from None

    def _kernel(self, task: staging.Task) -> Action:
        kernel = _HostFunction(host_function(task.source))
        return lambda _: kernel(task.parameters)

    def _hop(self, hop: Hop) -> Action:
        sends = [self._group.send(peer, self._bytes(span)) for peer, span in hop.sends]
        recvs = [self._group.receive(peer, self._bytes(span)) for peer, span in hop.recvs]
        return lambda _: self.control.wait(self._engine.start(sends, recvs))

    def _native_sum(self, stage: NativeSum, request: Request) -> Action:
        def action(_: None) -> None:
            if self._reducer is None:
                self.control.wait(
                    connecting := BackgroundCall(lambda: self._engine.reducer(self._group.ranks, self._token))
                )
                self._reducer = connecting.result
            assert self._reducer
            assert request.signature.op
            self.control.wait(self._reducer.start(self._bytes(stage.span), request.dtype, request.signature.op))

        return action

    def _bytes(self, span: Span) -> Array:
        return self._memory[span.offset : span.offset + span.nbytes]
