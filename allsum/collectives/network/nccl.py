"""GPU arrays over NCCL.

NCCL compares nothing, and has no deadline. So kernels compare each call in its opening, and each message in its
envelope. The watchdog aborts NCCL when they find a difference or when work stalls. No host waits for another.

Once a waiting kernel gives up, those behind it send garbage, with which a peer's call can finish. So none gives up by
itself: the error goes out first, and every rank looks for one before it vouches for its results.
"""

import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence

from allsum import settings
from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.algorithms.selection import LINE_BYTES, THREADS
from allsum.collectives.health import waits
from allsum.collectives.memory.gpu import GpuMemory
from allsum.collectives.network import messages, native, staging
from allsum.collectives.network.actions import Action, Copy, Hop, Tally, Vote, Wait
from allsum.collectives.network.claims import Claim
from allsum.collectives.network.control import NetworkControl, Step
from allsum.collectives.network.engines.nccl import NcclEngine, prepare_library
from allsum.collectives.network.gate import GATE_BYTES, Gate
from allsum.collectives.network.opening import Opening
from allsum.collectives.network.progress import Progress
from allsum.collectives.network.replays import Calls, Replays
from allsum.collectives.network.schedule import Inside, Scheduler, Windows
from allsum.collectives.network.streams import Streams
from allsum.collectives.network.topology import Topology
from allsum.collectives.network.transport import EngineTransport, header_of
from allsum.collectives.plan import Plan
from allsum.collectives.requests import Access, Request, Transfer
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.arrays import Array, View, new_array
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, call
from allsum.runtime.dtypes import UINT8
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.layout import Layout, overlaps
from allsum.runtime.libraries import CUPY
from allsum.runtime.ordering import capture_id
from allsum.runtime.streams import is_capturing

# Larger windows pay less often for their launches and hops, and take more of the GPU's memory.
WINDOWS = Windows(single_bytes=3 << 20, most_bytes=16 << 20, least_piece_bytes=8 << 10)

_MOST_SIGNATURES = 1 << 16
_POLL_SECONDS = 0.005

_NATIVE_CALL = "the call of NCCL's own collective"

Scheduled = Sequence[Step | Action | str]
Prepare = Callable[[int], Step]  # takes the stream, and returns what to enqueue there


@functools.lru_cache(maxsize=1024)
def _launcher(source: KernelSource, gpu: Gpu, blocks: int, parameter_bytes: int) -> Launch:
    return Launch(load_kernel(source, gpu), f"{parameter_bytes}s", blocks, THREADS)


def scheduler_for(topology: Topology, rank: int, inside: Inside) -> Scheduler:
    opening = Opening(topology.size, rank, topology.block_size, exact_lengths=True)
    return Scheduler(topology, rank, opening, WINDOWS, inside)


class NcclTransport(EngineTransport):
    name = "nccl"

    def __init__(
        self,
        control: NetworkControl,
        topology: Topology,
        local: PeerMemoryTransport | None,
        inside: Inside,
        gpu: Gpu,
        sharing: bool,
    ) -> None:
        """`sharing` says whether any two ranks have the same GPU."""
        super().__init__(control, scheduler_for(topology, control.rank, inside), local)
        self._gpu, self.gpu = gpu, gpu.index
        self._native_calls: set[str] = set()  # the large ones that have been made before
        self._captured_memory: list[Array] = []
        self._vouched_calls = 0
        self._local_status = local.status if local and self.gpu is not None else None
        if self._local_status:
            self._local_status.gives_up = False
        identity = control.together("starting NCCL", lambda: self._prepare(sharing))[0]
        self._engine = NcclEngine(self.state, gpu, bytes.fromhex(identity), self._awaited, self._release_kernels)
        self._opening = [action for action in self.scheduler.opening.actions() if not isinstance(action, Copy)]
        # Without that support, NCCL's threads for the network may take a call before a graph that precedes it.
        may_mix = os.environ.get("NCCL_GRAPH_MIXING_SUPPORT") != "0" or topology.machines == 1
        self._replays = Replays(self._streams, self._hops_in(self._opening, {}), may_mix)
        self.state.find_stall, self.state.doubts_calls = self._find_stall, True

    def collective(self, request: Request, x: View, out: View, access: Access, indices: tuple[int, int]) -> Plan:
        claim = self._claim(request)
        if request.signature.algorithm == "native" and (bind := native.call_for(request, self._engine)):
            return self._plan("native", claim.call, self._native(claim, request, x, out, bind), x[1])
        return self._plan("staged", claim.call, self._staged(claim, request, x, out), x[1])

    def exchange(self, transfers: Sequence[Transfer]) -> Plan:
        pairs, ledger = self._pairs_with_self(transfers), self.control.ledger

        @functools.cache
        def whole_call(in_graph: bool) -> Step:
            parcels = list(messages.place(transfers, self.bases[0], self.scheduler.scratch_bytes, in_graph))
            if all(parcel.contents for parcel in parcels):
                return functools.partial(_in_turn, list(self._carry(parcels)))
            return functools.partial(self._carry_in_stand_ins, parcels)

        def prepare(stream: int) -> Step:
            for sent, received in pairs:
                self._check_header(received, header_of(sent))
            ledger.note(transfers)
            return whole_call(is_capturing(stream))

        for transfer in transfers:
            self._load_copy(transfer.array)
        whole_call(False)
        peers = frozenset(transfer.peer for transfer in transfers) - {self.control.rank}
        return self._plan("staged", None, prepare, transfers[0].array[1], peers)

    def synchronize(self) -> None:
        progress = self._progress
        has_results = progress.has_captured or progress.calls != self._vouched_calls
        self._vouched_calls = progress.calls
        progress.wait()
        if has_results:
            self.state.catch_up()
            self._gate.report_stray_id()

    @property
    def stray_id_address(self) -> int:
        return ctypes.addressof(self._gate.stray_id)

    def finish(self) -> None:
        try:
            if not self.state.refusal:
                self._await_receivers()
        finally:
            with contextlib.suppress(AllsumError), self._gpu.current():
                call("cuCtxSynchronize")
            self._streams.close()  # NCCL ends only once the graphs that use it have gone

    def close(self) -> None:
        self._engine.close(self._progress.has_captured)
        self._local_status = None  # its page is about to be freed
        del self._mapping, self._captured_memory
        with contextlib.suppress(AllsumError):
            self._gate.close(self._progress.has_captured)
            self._memory.close()
            self._progress.close()

    def _prepare(self, sharing: bool) -> str:
        prepare_library(sharing)
        self._progress, self._streams = Progress(self.state, self._gpu), Streams(self._gpu)
        self._memory = GpuMemory(self._gpu, use_descriptors=False, among_threads=False)
        opening_bytes = round_up(self.scheduler.opening.nbytes, LINE_BYTES)
        self._mapping = self._memory.allocate(GATE_BYTES + opening_bytes + self.scheduler.scratch_bytes)[0]
        self._memory.zero(self._mapping)
        address = self.stopped = self._mapping.address
        self._gate = Gate(self.control, self._gpu, address, self._local)
        self.bases = address + GATE_BYTES + opening_bytes, address + GATE_BYTES
        return nccl.unique_id().hex() if self.control.rank == 0 else ""

    def _plan(
        self, algorithm: str, text: str | None, prepare: Prepare, like: Layout, peers: frozenset[int] | None = None
    ) -> Plan:
        """`peers` are those of a point-to-point call."""
        in_order = self._progress.run

        def run(stream: int) -> None:
            try:
                in_order(stream, prepare(stream), peers)
            except BaseException as error:
                self.state.interrupted(error)

        current_stream = like.library.stream_reader(self._gpu.index)
        return Plan(algorithm, self.name, text, peers is None, current_stream=current_stream, run=run)

    def _staged(self, claim: Claim, request: Request, x: View, out: View) -> Prepare:
        """NCCL sends from `x` only outside graphs: ours serve any address, and see `messages.place`."""

        @functools.cache
        def prepared(lends_x: bool) -> Prepare:
            scheduled = list(self._scheduled(request, x, out, lent=(lends_x, False)))
            return self._opened(claim, scheduled, not request.has_private_counts, x_address=x[0])

        if not request.has_private_counts:
            return prepared(False)
        prepared(True)
        return lambda stream: prepared(not is_capturing(stream))(stream)

    def _opened(
        self, claim: Claim, scheduled: Scheduled, may_replay: bool, own_calls: Calls | None = None, x_address: int = 0
    ) -> Prepare:
        """A collective, from its vote on. `own_calls` has the calls of NCCL's that stand in it by name."""
        vote, *rest = scheduled
        assert isinstance(vote, Vote)
        state, gate, opening = self.state, self._gate, self._replays.opening
        later_calls = {**self._hops_in(rest, opening, x_address), **(own_calls or {})}

        def whole_call(claim: Claim, calls: Calls) -> Step:
            steps = [self._kernel(gate.vote(vote, self.bases, claim)), *self._bind(rest, calls)]
            return functools.partial(_in_turn, steps)

        def prepare(stream: int) -> Step:
            is_captured = is_capturing(stream)
            gate.note(own := claim.in_handler() if state.in_handler() else claim, is_captured)
            if own is not claim:
                return whole_call(own, calls)
            return (not is_captured and replay()) or eager

        eager = whole_call(claim, calls := {**opening, **later_calls})
        replay = self._replays.of(claim.call if may_replay else None, later_calls, functools.partial(whole_call, claim))
        return prepare

    def _hops_in(self, scheduled: Scheduled, known: Calls, x_address: int = 0) -> Calls:
        bases = *self.bases, x_address

        def transfers(hop: Hop) -> Step:
            ends = ([(bases[area] + at, nbytes, peer) for peer, (area, at, nbytes) in legs] for legs in hop[:2])
            return self._engine.transfers(*ends)

        hops = (hop for hop in scheduled if isinstance(hop, Hop) and (hop.sends or hop.recvs))
        return {hop: transfers(hop) for hop in hops if hop not in known}

    def _bind(self, scheduled: Scheduled, calls: Calls) -> Iterator[Step]:
        """A hop goes on a stream of its own, unless the next thing is to wait for it."""
        is_forked = False
        for action, following in zip(scheduled, [*scheduled[1:], None], strict=True):
            if callable(action):
                yield action
            elif isinstance(action, str):
                yield calls[action]
            elif isinstance(action, Tally):
                yield self._kernel(self._gate.tally(action, self.bases))
            elif isinstance(action, Wait) and is_forked:
                is_forked = False
                yield self._streams.join
            elif isinstance(action, Hop) and action in calls:
                is_forked = not isinstance(following, Wait)
                yield functools.partial(self._streams.fork, calls[action]) if is_forked else calls[action]

    def _native(self, claim: Claim, request: Request, x: View, out: View, bind: native.Binder) -> Prepare:
        """NCCL's kernels run on after a mismatch. So they get the caller's output only where a copy would cost too
        much: in the caller's graphs, and in a large call that has been made before."""
        pattern, may_repeat = request.pattern, not request.has_private_counts
        reads, writes = any(span.nbytes for span in request.sends), request.result_shape is not None
        copies_x = reads and (not x[1].contiguous or (pattern.splits and pattern.joins and overlaps(*x, *out)))
        copies_out = writes and not out[1].contiguous

        def through_copies(copies_out: bool, stream: int) -> None:
            with contextlib.ExitStack() as unpacks:
                source = unpacks.enter_context(self._stand_in(x, stream, True)) if copies_x else x[0]
                target = unpacks.enter_context(self._stand_in(out, stream, False)) if copies_out else out[0]
                bind(source, target)(stream)

        def large_call(stream: int) -> None:
            (direct if claim.call in self._native_calls else functools.partial(through_copies, writes))(stream)
            if may_repeat and len(self._native_calls) < _MOST_SIGNATURES:
                self._native_calls.add(claim.call)

        def prepare(stream: int) -> Step:
            return functools.partial(self._in_graph, claim, direct) if is_capturing(stream) else eager(stream)

        direct = functools.partial(through_copies, copies_out) if copies_x or copies_out else bind(x[0], out[0])
        room_bytes = self.scheduler.row_bytes
        if request.longest_bytes * (1 if pattern.is_whole else self.control.size) <= room_bytes:
            source, target = self.bases[0], self.bases[0] + room_bytes  # a capture holds its addresses
            packs = self._copies(x, staging.whole_array(x), source, unpacks=False) if reads else []
            unpacks = self._copies(out, staging.whole_array(out), target, unpacks=True) if writes else []
            steps = [*self._opening, *packs, _NATIVE_CALL, *unpacks]
            eager = self._opened(claim, steps, may_repeat, {_NATIVE_CALL: bind(source, target)})
        else:
            for array in (x,) * copies_x + (out,) * writes:
                self._load_copy(array)
            eager = self._opened(claim, [*self._opening, large_call], may_replay=False)
        return prepare

    def _in_graph(self, claim: Claim, native_call: Step, stream: int) -> None:
        vote, *rest = self._opening
        assert isinstance(vote, Vote)
        if task := self._gate.vote_in_graph(vote, self.bases, claim, capture_id(stream)):
            _in_turn([self._kernel(task), *self._bind(rest, self._replays.opening)], stream)
        native_call(stream)

    def _carry(self, parcels: Sequence[messages.Parcel]) -> Iterator[Step]:
        def copies(parcel: messages.Parcel) -> list[Step]:
            array, _, sending = parcel.transfer
            assert parcel.contents
            return self._copies(array, staging.whole_array(array), parcel.contents, not sending)

        def check(announced: Sequence[messages.Parcel], stream: int) -> None:
            for task in self._gate.envelopes(announced):  # each names the current call
                self._kernel(task)(stream)

        sends = [parcel for parcel in parcels if parcel.transfer.sending]
        yield from map(self._kernel, self._gate.envelopes(sends))
        yield from (step for parcel in sends if parcel.is_copied for step in copies(parcel))
        for group in messages.groups(parcels):
            yield self._engine.transfers(group.sends, group.recvs)
            for task in self._gate.envelopes(group.announced[:1]):
                self._kernel(task)  # a load would wait for the kernels before it
                yield functools.partial(check, group.announced)
            yield from (step for parcel in group.delivered for step in copies(parcel))

    def _carry_in_stand_ins(self, parcels: Sequence[messages.Parcel], stream: int) -> None:
        loans = [None if each.contents else self._borrow(each.transfer.array[1], stream) for each in parcels]
        placed = [each._replace(contents=loan[0]) if loan else each for each, loan in zip(parcels, loans, strict=True)]
        _in_turn(list(self._carry(placed)), stream)

    @contextlib.contextmanager
    def _stand_in(self, array: View, stream: int, is_input: bool) -> Iterator[int]:
        """The address of a contiguous array that takes the place of `array` in the block."""
        (address, _memory), pieces = self._borrow(array[1], stream), staging.whole_array(array)
        if is_input:
            _in_turn(self._copies(array, pieces, address, unpacks=False), stream)
        yield address
        if not is_input:
            _in_turn(self._copies(array, pieces, address, unpacks=True), stream)

    def _borrow(self, layout: Layout, stream: int) -> tuple[int, Array]:
        """Room for an array, from its library's pool: the address, and what holds it."""
        memory = new_array(layout, (layout.nbytes + VECTOR_BYTES,), UINT8, stream)
        if layout.library is CUPY and is_capturing(stream):  # its pool keeps nothing for a graph
            self._captured_memory.append(memory)
        return layout.library.address(memory), memory

    def _load_copy(self, array: View) -> None:
        """Beforehand, since a load waits for the kernels that wait for peers."""
        self._copies(array, staging.whole_array(array), 0, False)

    def _await_receivers(self) -> None:
        """A send can finish before its recv has been called, and its bytes would be lost with this rank."""
        state, ledger = self.state, self.control.ledger
        if ledger.late_receivers():
            with state.job.lock:
                state.recorder.ask(ledger.late_receivers(), at_once=True)
        with state.waiting(collective=False) as wait:
            while late := {rank for rank in ledger.late_receivers() if not state.recorder.gone().get(rank)}:
                wait.poll(late)
                time.sleep(_POLL_SECONDS)

    def _find_stall(self) -> waits.Wait | None:
        """Runs on the watchdog's thread."""
        if dispute := self._gate.settle():
            return dispute
        if wait := self._progress.find_stall():
            wait.trouble = self._engine.trouble()
            if late := self._late_ranks():
                wait.awaited, wait.collective = late, False
        return wait

    def _awaited(self) -> frozenset[int]:
        return self._late_ranks() or self._progress.awaited

    def _late_ranks(self) -> frozenset[int]:
        """While any end of a message is missing: all ranks that are not known to have made the unfinished calls."""
        state, ledger, (partners, has_collective) = self.state, self.control.ledger, self._progress.unfinished()
        if (late := partners & (ledger.late_senders() | ledger.late_receivers())) and has_collective:
            late |= {peer for peer in state.peers if state.recorder.read(peer).calls < state.count()}
        return frozenset(late)

    def _release_kernels(self) -> None:
        self._gate.release()
        if status := self._local_status:
            status.page.abort = 1

    def _allocate(self, nbytes: int) -> Array:
        mapping = self._memory.allocate(max(nbytes, 1))[0]
        return self._memory.array(mapping.address, nbytes, mapping)

    def _kernel(self, task: staging.Task) -> Step:
        blocks = min(
            -(-task.nbytes // (THREADS * VECTOR_BYTES)), settings.most_blocks() or 4 * self._gpu.multiprocessors
        )
        launch = _launcher(task.source, self._gpu, blocks, len(task.parameters))
        return lambda stream: launch(stream, task.parameters)


def _in_turn(steps: Sequence[Step], stream: int) -> None:
    for step in steps:
        step(stream)
