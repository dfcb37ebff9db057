"""GPU arrays over NCCL.

NCCL compares nothing, and has no deadline. So kernels compare each call in its opening, and the watchdog aborts NCCL
when they find a difference or when work stalls. NCCL writes the outputs of native calls and of messages itself, so the
hosts agree on those first: on a native call only the first time.

Once a waiting kernel gives up, those behind it send garbage, with which a peer's call can finish. So none gives up by
itself: the error goes out first, and every rank looks for one before it vouches for its results.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.algorithms.selection import LINE_BYTES, THREADS
from allsum.collectives.health import waits
from allsum.collectives.memory.gpu import GpuMemory
from allsum.collectives.network import staging
from allsum.collectives.network.actions import Action, Hop, Tally, Vote, Wait
from allsum.collectives.network.claims import Claim
from allsum.collectives.network.control import NetworkControl, Step
from allsum.collectives.network.engines.base import Buffer, Pending, Tag
from allsum.collectives.network.engines.nccl import BYTES, NcclEngine, Transfers, prepare_library
from allsum.collectives.network.gate import GATE_BYTES, Gate
from allsum.collectives.network.opening import Opening
from allsum.collectives.network.progress import Progress
from allsum.collectives.network.replays import Replays
from allsum.collectives.network.schedule import Inside, Scheduler, Windows
from allsum.collectives.network.streams import Streams
from allsum.collectives.network.topology import Topology
from allsum.collectives.network.transport import EngineTransport, header_of
from allsum.collectives.plan import Plan
from allsum.collectives.requests import Request, Span, Transfer
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.arrays import Array, View, new_array
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, call
from allsum.runtime.dtypes import UINT8
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.layout import Layout, overlaps
from allsum.runtime.streams import is_capturing

# Larger windows pay less often for their launches and hops, and take more of the GPU's memory.
WINDOWS = Windows(single_bytes=3 << 20, most_bytes=16 << 20, least_piece_bytes=8 << 10)

_MOST_SIGNATURES = 1 << 16

Binder = Callable[[int, int], Step]  # takes the addresses of the input and the output
Greeting = tuple[Pending | None, list[tuple[Transfer, Buffer]]]  # each transfer with the header of its other end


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
        self._agreed: set[str] = set()
        self._vouched_calls = 0
        self._local_status = local.status if local and self.gpu is not None else None
        if self._local_status:
            self._local_status.gives_up = False
        identity = control.together("starting NCCL", lambda: self._prepare(sharing))[0]
        self._engine = NcclEngine(self.state, gpu, bytes.fromhex(identity), self._release_kernels)
        self.state.find_stall, self.state.doubts_calls = self._find_stall, True

    def collective(self, request: Request, x: View, out: View, shared: bool, indices: tuple[int, int]) -> Plan:
        claim = self._claim(request)
        if request.signature.algorithm == "native" and (bind := self._library_collective(request)):
            return self._plan("native", claim.call, self._native(claim, request, x, out, bind), x[1])
        return self._plan("staged", claim.call, self._staged(claim, request, x, out), x[1])

    def exchange(self, transfers: Sequence[Transfer]) -> Plan:
        """A peer may answer with several calls, so only the first message of each queue can be compared beforehand.
        Later ones arrive beside their arrays, and move in once they have been compared."""
        pairs, queues = self._pairs_with_self(transfers), self._queues(transfers)
        later = [transfer for queue in queues for transfer in queue[1:]]
        copied = [not each.array[1].contiguous or (each in later and not each.sending) for each in transfers]
        for transfer in (transfer for transfer, is_copied in zip(transfers, copied, strict=True) if is_copied):
            self._copies(transfer.array, staging.whole_array(transfer.array), 0, False)  # loads the kernel
        greetings: list[Greeting] = []

        def agree(stream: int) -> Step:
            for sent, received in pairs:
                self._check_header(received, header_of(sent))
            greetings[:] = self._greet([queue[0] for queue in queues]), self._greet(later)
            self._compare(*greetings[0])
            return enqueue

        def enqueue(stream: int) -> None:
            with contextlib.ExitStack() as unpacks:
                ends: dict[bool, list[tuple[int, int, int]]] = {True: [], False: []}
                for (array, peer, sending), is_copied in zip(transfers, copied, strict=True):
                    address = unpacks.enter_context(self._stand_in(array, stream, sending)) if is_copied else array[0]
                    ends[sending].append((address, array[1].nbytes, peer))
                self._engine.transfers(ends[True], ends[False])(stream)
                self._compare(*greetings[1])

        peers = frozenset(queue[0].peer for queue in queues)
        return self._plan("staged", None, agree, transfers[0].array[1], peers)

    def synchronize(self) -> None:
        progress = self._progress
        has_results = progress.has_captured or progress.calls != self._vouched_calls
        self._vouched_calls = progress.calls
        progress.order.wait()
        if has_results:
            self.state.catch_up()

    def finish(self) -> None:
        with contextlib.suppress(AllsumError), self._gpu.current():
            call("cuCtxSynchronize")
        self._streams.close()  # NCCL ends only once the graphs that use it have gone

    def close(self) -> None:
        self._engine.close(self._progress.has_captured)
        self._local_status = None  # its page is about to be freed
        del self._mapping
        with contextlib.suppress(AllsumError):
            self._gate.close()
            self._memory.close()
            self._progress.close()

    def _prepare(self, sharing: bool) -> str:
        prepare_library(sharing)
        self._progress, self._streams = Progress(self.state, self._gpu), Streams(self._gpu)
        self._replays = Replays(self._streams)
        self._memory = GpuMemory(self._gpu, use_descriptors=False, among_threads=False)
        opening_bytes = round_up(self.scheduler.opening.nbytes, LINE_BYTES)
        self._mapping = self._memory.allocate(GATE_BYTES + opening_bytes + self.scheduler.scratch_bytes)[0]
        self._memory.zero(self._mapping)
        address = self.stopped = self._mapping.address
        self._gate = Gate(self.control, self._gpu, address, self._local)
        self.bases = address + GATE_BYTES + opening_bytes, address + GATE_BYTES
        return nccl.unique_id().hex() if self.control.rank == 0 else ""

    def _plan(
        self,
        algorithm: str,
        text: str | None,
        prepare: Callable[[int], Step],
        like: Layout,
        peers: frozenset[int] | None = None,
    ) -> Plan:
        """`prepare` takes the stream, and returns what to enqueue there. `peers` are those of a point-to-point call."""
        awaited, engine, in_order = peers or self.control.group.peers, self._engine, self._progress.run

        def run(stream: int) -> None:
            try:
                engine.awaited = awaited
                in_order(stream, prepare(stream), awaited)
            except BaseException as error:
                self.state.interrupted(error)

        current_stream = like.library.stream_reader(self._gpu.index)
        return Plan(algorithm, self.name, text, peers is None, current_stream=current_stream, run=run)

    def _staged(self, claim: Claim, request: Request, x: View, out: View) -> Callable[[int], Step]:
        vote, *rest = self._scheduled(request, x, out)
        assert isinstance(vote, Vote)
        state, gate = self.state, self._gate
        hops = {hop: self._transfers(hop) for hop in rest if isinstance(hop, Hop) and (hop.sends or hop.recvs)}

        def whole_call(claim: Claim, hops: Mapping[Hop, Step]) -> Step:
            steps = [self._kernel(gate.vote(vote, self.bases, claim)), *self._bind(rest, hops)]
            return functools.partial(_in_turn, steps)

        def prepare(stream: int) -> Step:
            is_captured = is_capturing(stream)
            gate.note(own := claim.in_handler() if state.in_handler() else claim, is_captured)
            if own is not claim:
                return whole_call(own, hops)
            return (may_repeat and not is_captured and replay()) or eager

        eager, may_repeat = whole_call(claim, hops), not request.has_private_counts
        replay = self._replays.of(claim.call, hops, functools.partial(whole_call, claim))
        return prepare

    def _transfers(self, hop: Hop) -> Step:
        ends = ([(self.bases[area] + at, nbytes, peer) for peer, (area, at, nbytes) in legs] for legs in hop[:2])
        return self._engine.transfers(*ends)

    def _bind(self, scheduled: Sequence[Step | Action], hops: Mapping[Hop, Step]) -> Iterator[Step]:
        """A hop goes on a stream of its own, unless the next thing is to wait for it."""
        is_forked = False
        for action, following in zip(scheduled, [*scheduled[1:], None], strict=True):
            if callable(action):
                yield action
            elif isinstance(action, Tally):
                yield self._kernel(self._gate.tally(action, self.bases))
            elif isinstance(action, Wait) and is_forked:
                is_forked = False
                yield self._streams.join
            elif isinstance(action, Hop) and action in hops:
                is_forked = not isinstance(following, Wait)
                yield functools.partial(self._streams.fork, hops[action]) if is_forked else hops[action]

    def _native(self, claim: Claim, request: Request, x: View, out: View, bind: Binder) -> Callable[[int], Step]:
        control, agreed, text, pattern = self.control, self._agreed, claim.call, request.pattern
        checksum, may_repeat = zlib.crc32(text.encode()).to_bytes(4), not request.has_private_counts
        reads, writes = any(span.nbytes for span in request.sends), request.result_shape is not None
        copies_x = reads and (not x[1].contiguous or (pattern.splits and pattern.joins and overlaps(*x, *out)))
        copies_out = writes and not out[1].contiguous

        def through_copies(stream: int) -> None:
            with contextlib.ExitStack() as unpacks:
                source = unpacks.enter_context(self._stand_in(x, stream, True)) if copies_x else x[0]
                target = unpacks.enter_context(self._stand_in(out, stream, False)) if copies_out else out[0]
                bind(source, target)(stream)

        def prepare(stream: int) -> Step:
            if text in agreed:
                control.unchecked_digest = zlib.crc32(checksum, control.unchecked_digest)
                return (replay and not is_capturing(stream) and replay()) or eager
            control.agree(claim)
            if may_repeat and len(agreed) < _MOST_SIGNATURES:
                agreed.add(text)
            return eager

        # A capture holds its addresses, so a call that fits goes through the scratch.
        room_bytes, replay = self.scheduler.row_bytes, None
        if 0 < request.longest_bytes * (1 if pattern.is_whole else control.size) <= room_bytes:
            source, target = self.bases[0], self.bases[0] + room_bytes
            packs = self._copies(x, staging.whole_array(x), source, unpacks=False) if reads else []
            unpacks = self._copies(out, staging.whole_array(out), target, unpacks=True) if writes else []
            calls = {text: bind(source, target)}
            replay = self._replays.of(
                text, calls, lambda calls: functools.partial(_in_turn, [*packs, calls[text], *unpacks])
            )
        eager = through_copies if copies_x or copies_out else bind(x[0], out[0])
        return prepare

    def _library_collective(self, request: Request) -> Binder | None:
        """NCCL's own, if it has one for this dtype and op."""
        signature, pattern, nbytes = request.signature, request.pattern, request.longest_bytes
        even = len({span.nbytes for span in (*request.sends, *request.receives)}) == 1
        if signature.op:
            if signature.op not in nccl.OPS or signature.dtype not in nccl.DATA_TYPES or "float8" in signature.dtype:
                return None
            if pattern.splits and not even:
                return None
            name = "nccl" + pattern.name.title().replace("_", "")
            options = nbytes // request.dtype.itemsize, nccl.DATA_TYPES[signature.dtype], nccl.OPS[signature.op]
            return self._library_call(name, *options, *([signature.root] if pattern.to_root else []))
        if pattern.is_whole:
            return self._library_call("ncclBroadcast", nbytes, BYTES, signature.root)
        if even and not (pattern.splits or pattern.to_root):
            return self._library_call("ncclAllGather", nbytes, BYTES)
        return lambda source, target: self._engine.transfers(_at(source, request.sends), _at(target, request.receives))

    def _library_call(self, name: str, *options: int) -> Binder:
        return lambda source, target: self._engine.collective(name, source, target, *options)

    @contextlib.contextmanager
    def _stand_in(self, array: View, stream: int, is_input: bool) -> Iterator[int]:
        """The address of a contiguous array, from its library's pool, that takes the place of `array` in the block."""
        layout, pieces = array[1], staging.whole_array(array)
        memory = new_array(layout, (layout.nbytes + VECTOR_BYTES,), UINT8, stream)
        address = layout.library.address(memory)
        if is_input:
            _in_turn(self._copies(array, pieces, address, unpacks=False), stream)
        yield address
        if not is_input:
            _in_turn(self._copies(array, pieces, address, unpacks=True), stream)

    def _greet(self, transfers: Sequence[Transfer]) -> Greeting:
        """Start to trade signatures with the other end of each transfer."""
        group, sends, recvs = self.control.group, [], []
        for transfer in transfers:
            ours, theirs = (Tag.MESSAGE, Tag.REPLY) if transfer.sending else (Tag.REPLY, Tag.MESSAGE)
            sends.append(group.send(transfer.peer, header := header_of(transfer), ours))
            recvs.append(group.receive(transfer.peer, np.empty_like(header), theirs))
        headers = [(transfer, received.buffer) for transfer, received in zip(transfers, recvs, strict=True)]
        return group.engine.start(sends, recvs) if transfers else None, headers

    def _compare(self, pending: Pending | None, headers: list[tuple[Transfer, Buffer]]) -> None:
        if pending:
            self.control.wait(pending, collective=False)
        for transfer, header in headers:
            self._check_header(transfer, header)

    def _find_stall(self) -> waits.Wait | None:
        """Runs on the watchdog's thread."""
        if dispute := self._gate.settle():
            return dispute
        if wait := self._progress.find_stall():
            wait.trouble = self._engine.trouble()
        return wait

    def _release_kernels(self) -> None:
        self._gate.release()
        if status := self._local_status:
            status.page.abort = 1

    def _allocate(self, nbytes: int) -> Array:
        mapping = self._memory.allocate(max(nbytes, 1))[0]
        return self._memory.array(mapping.address, nbytes, mapping)

    def _kernel(self, task: staging.Task) -> Step:
        blocks = min(-(-task.nbytes // (THREADS * VECTOR_BYTES)), 4 * self._gpu.multiprocessors)
        launch = _launcher(task.source, self._gpu, blocks, len(task.parameters))
        return lambda stream: launch(stream, task.parameters)


def _in_turn(steps: Sequence[Step], stream: int) -> None:
    for step in steps:
        step(stream)


def _at(address: int, spans: Sequence[Span]) -> Transfers:
    return [(address + offset, nbytes, peer) for peer, (offset, nbytes) in enumerate(spans)]
