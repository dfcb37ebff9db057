"""Host arrays over MPI or Gloo."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.memory.host import HostMemory, require_room
from allsum.collectives.memory.segments import Mapping
from allsum.collectives.network import signals, staging
from allsum.collectives.network.actions import Action, NativeSum, Piece, Signal, Vote
from allsum.collectives.network.claims import Claim
from allsum.collectives.network.control import NetworkControl, Step
from allsum.collectives.network.engines.base import BackgroundCall, Pending, Reducer, Tag
from allsum.collectives.network.schedule import Inside, Scheduler, Windows
from allsum.collectives.network.topology import Topology
from allsum.collectives.network.transport import EngineTransport, header_of
from allsum.collectives.plan import Plan
from allsum.collectives.requests import Request, Span, Transfer
from allsum.errors import AllsumError
from allsum.runtime.arrays import Array, View

# Larger windows pay less often for the latency of their hops. Smaller ones stay in the processor's cache.
WINDOW_BYTES, LEAST_PIECE_BYTES = 8 << 20, 16 << 10


def scheduler_for(topology: Topology, control: NetworkControl, inside: Inside) -> Scheduler:
    windows = Windows(control.group.engine.single_window_bytes, WINDOW_BYTES, LEAST_PIECE_BYTES)
    return Scheduler(topology, control.rank, control.opening, windows, inside)


class HostTransport(EngineTransport):
    gpu = None

    def __init__(self, control: NetworkControl, scheduler: Scheduler, scratches: Sequence[Mapping]) -> None:
        """`scratches` are those of this machine's ranks, if they share any."""
        super().__init__(control, scheduler, None)
        self._group, self._engine = control.group, control.group.engine
        self.name, self._scratches = self._engine.name, scratches
        if scratches:
            own = scratches[self._neighbours[control.rank]]
            self._memory = HostMemory().array(own.address, own.nbytes, own)
        else:
            self._memory = np.zeros(scheduler.scratch_bytes, np.uint8)
        self.bases = self._memory.ctypes.data, control.memory.ctypes.data
        self.shared_bases = [each.address for each in scratches] or self.bases[:1]
        ends = (each.address + each.nbytes - signals.room_for(len(scratches)) for each in scratches)
        rooms = dict(zip(self._in_engine(scheduler.neighbours), ends, strict=False))
        self._signals = signals.Signals(self._engine.rank, rooms) if scratches else None
        self._reducer: Reducer | None = None

    def collective(self, request: Request, x: View, out: View, shared: bool, indices: tuple[int, int]) -> Plan:
        op, claim = request.signature.op, self._claim(request)
        native = request.signature.algorithm == "native" and op is not None and self._engine.reduces(request.dtype, op)
        scheduled = self._scheduled(request, x, out, native)
        steps = list(filter(None, (each if callable(each) else self._bind(each, claim) for each in scheduled)))

        def carry_out() -> None:
            for step in steps:
                step(None)

        return Plan("native" if native else "staged", self.name, claim.call, run=self._guarded(carry_out))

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
        if self._reducer:
            self._reducer.close()

    def close(self) -> None:
        del self._memory, self._scratches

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
        nbytes, step = transfer.array[1].nbytes, WINDOW_BYTES
        buffer = np.empty(min(nbytes, step) + VECTOR_BYTES, np.uint8)
        return ((buffer, Span(start, min(step, nbytes - start))) for start in range(0, nbytes, step))

    def _copy(self, transfer: Transfer, span: Span, buffer: Array) -> None:
        for step in self._copies(transfer.array, [Piece(span, 0)], buffer.ctypes.data, not transfer.sending):
            step(None)

    def _allocate(self, nbytes: int) -> Array:
        require_room(nbytes)
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError as error:
            raise AllsumError(str(error)) from None

    def _kernel(self, task: staging.Task) -> Step:
        kernel = staging.on_host(task)
        return lambda _: kernel()

    def _bind(self, action: Action, claim: Claim) -> Step | None:
        if isinstance(action, Vote):
            return self.control.bind_vote(action, claim)
        if isinstance(action, Signal):
            assert self._signals
            return self.control.in_background(self._signals.give, self._in_engine(action.peers))
        if isinstance(action, NativeSum):
            return functools.partial(self._native_sum, action)
        return self.control.bind(action, self._memory)

    def _in_engine(self, ranks: Iterable[int]) -> list[int]:
        return [self._group.ranks[rank] for rank in ranks]

    def _native_sum(self, action: NativeSum, _: None) -> None:
        if self._reducer is None:
            connecting = BackgroundCall(lambda: self._engine.reducer(self._group.ranks))
            self.control.wait(connecting)
            self._reducer = connecting.result
        assert self._reducer
        offset, nbytes = action.region.offset, action.region.nbytes
        self.control.wait(self._reducer.start(self._memory[offset : offset + nbytes], *action.arithmetic))
