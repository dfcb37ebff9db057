"""Host arrays over MPI or Gloo."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.memory.host import HostMemory, require_room
from allsum.collectives.memory.segments import Mapping
from allsum.collectives.network import loans, signals, staging
from allsum.collectives.network.actions import Action, Area, NativeSum, Piece, Signal, Vote
from allsum.collectives.network.claims import Claim
from allsum.collectives.network.control import NetworkControl, Step
from allsum.collectives.network.engines.base import BackgroundCall, Buffer, Pending, Reducer, Tag
from allsum.collectives.network.schedule import Inside, Scheduler, Windows
from allsum.collectives.network.topology import Topology
from allsum.collectives.network.transport import EngineTransport, header_of
from allsum.collectives.plan import Plan
from allsum.collectives.requests import Access, Request, Span, Transfer
from allsum.errors import AllsumError
from allsum.runtime.arrays import Array, View

# Larger windows pay less often for the latency of their hops. Smaller ones stay in the processor's cache.
WINDOW_BYTES, LEAST_PIECE_BYTES = 8 << 20, 16 << 10

_LENT = Area.X, Area.OUT


def scheduler_for(topology: Topology, control: NetworkControl, inside: Inside) -> Scheduler:
    windows = Windows(control.group.engine.single_window_bytes, WINDOW_BYTES, LEAST_PIECE_BYTES)
    return Scheduler(topology, control.rank, control.opening, windows, inside, has_tags=True)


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
        self._loans = loans.Loans()
        self._areas = {Area.SCRATCH: self._memory, Area.OPENING: control.memory}  # and during a call, those lent to it

    def collective(self, request: Request, x: View, out: View, access: Access, indices: tuple[int, int]) -> Plan:
        op, claim = request.signature.op, self._claim(request)
        native = request.signature.algorithm == "native" and op is not None and self._engine.reduces(request.dtype, op)

        @functools.cache
        def steps(lends_x: bool, lends_out: bool) -> list[Step]:
            scheduled = self._scheduled(request, x, out, native, (lends_x, lends_out))
            return list(filter(None, (each if callable(each) else self._bind(each, claim) for each in scheduled)))

        def carry_out(lent: Sequence[Buffer | None]) -> None:
            try:
                self._areas.update((area, each) for area, each in zip(_LENT, lent, strict=True) if each is not None)
                for step in steps(lent[0] is not None, lent[1] is not None):
                    step(None)
            finally:
                for area in _LENT:
                    self._areas.pop(area, None)

        def in_the_scratch(_: object) -> None:
            for step in steps(False, False):
                step(None)

        arrays = [] if request.container or max(x[1].nbytes, out[1].nbytes) < loans.LEAST_BYTES else [x, out]
        steps(*([self._loans.lend(array) is not None for array in arrays] or [False, False]))
        run = self._guarded(carry_out if arrays else in_the_scratch, arrays)
        return Plan("native" if native else "staged", self.name, claim.call, run=run)

    def exchange(self, transfers: Sequence[Transfer]) -> Plan:
        pairs, queues = self._pairs_with_self(transfers), self._queues(transfers)

        def carry_out(_: object) -> None:
            for sent, received in pairs:
                self._check_header(received, header_of(sent))
                for buffer, span in self._chunks(sent):
                    self._copy(sent, span, buffer)
                    self._copy(received, span, buffer)
            self.control.drive(map(self._carry, queues), collective=False)

        run = self._guarded(carry_out, [transfer.array for queue in queues for transfer in queue])
        return Plan("staged", self.name, collective=False, run=run)

    def synchronize(self) -> None:
        pass

    def finish(self) -> None:
        if self._reducer:
            self._reducer.close()

    def close(self) -> None:
        del self._memory, self._scratches, self._loans
        self._areas.clear()

    def _guarded(self, carry_out: Callable[[list[Buffer | None]], None], arrays: Sequence[View]) -> Step:
        """`carry_out` takes each of `arrays` as the engine may use it, if it may."""

        def run(_: None) -> None:
            lent = [self._loans.lend(array) for array in arrays]
            try:
                carry_out(lent)
                if any(each is not None for each in lent):
                    self.state.check()  # another thread's failed call may have recalled a page of these
            except BaseException as error:
                try:
                    self.state.interrupted(error)
                finally:
                    for array in arrays:
                        self._loans.recall(array)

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
            lent = self._loans.lend(transfer.array)
            for buffer, span in self._chunks(transfer, lent):
                if transfer.sending:
                    if lent is None:
                        self._copy(transfer, span, buffer)
                    yield start([*opening, part(buffer[: span.nbytes])], [])
                    opening = []
                else:
                    yield start([], [part(buffer[: span.nbytes])])
                    if lent is None:
                        self._copy(transfer, span, buffer)
            if transfer.sending and opening:
                yield start(opening, [])

    def _chunks(self, transfer: Transfer, lent: Buffer | None = None) -> Iterator[tuple[Array, Span]]:
        nbytes, step = transfer.array[1].nbytes, WINDOW_BYTES
        buffer = np.empty(min(nbytes, step) + VECTOR_BYTES, np.uint8) if lent is None else lent
        for start in range(0, nbytes, step):
            yield buffer if lent is None else lent[start:], Span(start, min(step, nbytes - start))

    def _copy(self, transfer: Transfer, span: Span, buffer: Array) -> None:
        for step in self._copies(transfer.array, [Piece(span, 0)], buffer.ctypes.data, not transfer.sending):
            step(None)

    def _allocate(self, nbytes: int) -> Array:
        require_room(nbytes)
        try:
            return np.empty(nbytes, np.uint8) if nbytes < loans.LEAST_BYTES else self._loans.allocate(nbytes)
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
        return self.control.bind(action, self._areas)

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
