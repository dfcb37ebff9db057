"""GPU arrays over NCCL.

NCCL compares nothing, and has no deadline. So the ranks' hosts agree on a call before any enqueues it, and the watchdog
aborts NCCL when enqueued work stalls. Only a native call that the ranks have agreed on before goes out at once.

Once a waiting kernel gives up, those behind it send garbage, with which a peer's call can finish. So none gives up by
itself: the error goes out first, and every rank looks for one before it vouches for its results.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.selection import THREADS
from allsum.collectives.health.waits import Wait
from allsum.collectives.memory.gpu import GpuMemory
from allsum.collectives.network import staging
from allsum.collectives.network.control import NetworkControl
from allsum.collectives.network.engines.base import Buffer, Pending, Tag
from allsum.collectives.network.engines.nccl import BYTES, NcclEngine, Transfers, prepare_library
from allsum.collectives.network.progress import Progress
from allsum.collectives.network.schedule import PADDING_BYTES, Hop
from allsum.collectives.network.topology import Topology
from allsum.collectives.network.transport import Action, EngineTransport, header_of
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

# Larger windows pay less often for their launches and hops, and take more of the GPU's memory.
WINDOW_BYTES, LEAST_SLOT_BYTES = 32 << 20, 256 << 10

_MOST_AGREED = 1 << 16

Greeting = tuple[Pending | None, list[tuple[Transfer, Buffer]]]  # each transfer with the header of its other end


@functools.lru_cache(maxsize=1024)
def _launcher(source: KernelSource, gpu: Gpu, blocks: int, parameter_bytes: int) -> Launch:
    return Launch(load_kernel(source, gpu), f"{parameter_bytes}s", blocks, THREADS)


class NcclTransport(EngineTransport):
    name = "nccl"

    def __init__(
        self, control: NetworkControl, topology: Topology, local: PeerMemoryTransport | None, gpu: Gpu, sharing: bool
    ) -> None:
        """`sharing` says whether any two ranks have the same GPU."""
        super().__init__(control, topology, local, WINDOW_BYTES, LEAST_SLOT_BYTES)
        self._gpu, self.gpu = gpu, gpu.index
        self._agreed: set[str] = set()
        self._vouched_calls = 0
        self._local_status = local.status if local and self.gpu is not None else None
        if self._local_status:
            self._local_status.gives_up = False
        identity = control.together("starting NCCL", lambda: self._prepare(sharing))[0]
        assert identity
        self._engine = NcclEngine(self.state, gpu, identity, self._abort_local_kernels)
        self.state.find_stall = self._find_stall

    def collective(self, request: Request, x: View, out: View, shared: bool, indices: tuple[int, int]) -> Plan:
        text, agree = self._agreement(request)
        native = self._native(request, x, out) if request.signature.algorithm == "native" else None
        if native is None:
            return self._plan("staged", text, agree, functools.partial(_in_turn, self._staged(request, x, out)), x[1])
        control, agreed, checksum = self.control, self._agreed, zlib.crc32(text.encode()).to_bytes(4)

        def agree_once() -> None:
            if text in agreed:
                control.unchecked_digest = zlib.crc32(checksum, control.unchecked_digest)
                return
            agree()
            if not request.has_private_counts and len(agreed) < _MOST_AGREED:
                agreed.add(text)
                self.state.doubts_calls = True

        return self._plan("native", text, agree_once, native, x[1])

    def exchange(self, transfers: Sequence[Transfer]) -> Plan:
        """A peer may answer with several calls, so only the first message of each queue can be compared beforehand.
        Later ones arrive beside their arrays, and move in once they have been compared."""
        pairs, queues = self._pairs_with_self(transfers), self._queues(transfers)
        later = [transfer for queue in queues for transfer in queue[1:]]
        copied = [not each.array[1].contiguous or (each in later and not each.sending) for each in transfers]
        for transfer in (transfer for transfer, is_copied in zip(transfers, copied, strict=True) if is_copied):
            self._copies(transfer.array, staging.whole_array(transfer.array), 0, False)  # loads the kernel
        greetings: list[Greeting] = []

        def agree() -> None:
            for sent, received in pairs:
                self._check_header(received, header_of(sent))
            greetings[:] = self._greet([queue[0] for queue in queues]), self._greet(later)
            self._compare(*greetings[0])

        def enqueue(stream: int) -> None:
            with contextlib.ExitStack() as unpacks:
                ends: dict[bool, list[tuple[int, int, int]]] = {True: [], False: []}
                for (array, peer, sending), is_copied in zip(transfers, copied, strict=True):
                    address = unpacks.enter_context(self._stand_in(array, stream, sending)) if is_copied else array[0]
                    ends[sending].append((address, array[1].nbytes, peer))
                self._engine.transfers(ends[True], ends[False])(stream)
                self._compare(*greetings[1])

        peers = frozenset(queue[0].peer for queue in queues)
        return self._plan("staged", None, agree, enqueue, transfers[0].array[1], peers)

    def synchronize(self) -> None:
        progress = self._progress
        has_results = progress.has_captured or progress.calls != self._vouched_calls
        self._vouched_calls = progress.calls
        progress.order.wait()
        if has_results:
            self.state.catch_up()

    def finish(self) -> None:
        self._stages.clear()
        with contextlib.suppress(AllsumError), self._gpu.current():
            call("cuCtxSynchronize")

    def close(self) -> None:
        self._engine.close(self._progress.has_captured)
        self._local_status = None  # its page is about to be freed
        del self._mapping
        with contextlib.suppress(AllsumError):
            self._memory.close()
            self._progress.close()

    def _prepare(self, sharing: bool) -> bytes | None:
        prepare_library(sharing)
        self._progress = Progress(self.state, self._gpu)
        self._memory = GpuMemory(self._gpu, use_descriptors=False, among_threads=False)
        self._mapping = self._memory.allocate(self.scheduler.scratch_bytes)[0]
        self.scratch = self._mapping.address
        return nccl.unique_id() if self.control.rank == 0 else None

    def _plan(
        self,
        algorithm: str,
        text: str | None,
        agree: Callable[[], object],
        enqueue: Action,
        like: Layout,
        peers: frozenset[int] | None = None,
    ) -> Plan:
        """`peers` are those of a point-to-point call."""
        awaited, engine, in_order = peers or self.control.group.peers, self._engine, self._progress.run

        def run(stream: int) -> None:
            try:
                agree()
                engine.awaited = awaited
                in_order(stream, enqueue, awaited)
            except BaseException as error:
                self.state.interrupted(error)

        current_stream = like.library.stream_reader(self._gpu.index)
        return Plan(algorithm, self.name, text, peers is None, current_stream=current_stream, run=run)

    def _native(self, request: Request, x: View, out: View) -> Action | None:
        """NCCL's own collective, if it has one for this dtype and op."""
        signature = request.signature
        pattern, nbytes = request.pattern, request.longest_bytes
        even = len({span.nbytes for span in (*request.sends, *request.receives)}) == 1
        if signature.op:
            if signature.op not in nccl.OPS or signature.dtype not in nccl.DATA_TYPES or "float8" in signature.dtype:
                return None
            if pattern.splits and not even:
                return None
            name = "nccl" + pattern.name.title().replace("_", "")
            options = nbytes // request.dtype.itemsize, nccl.DATA_TYPES[signature.dtype], nccl.OPS[signature.op]
            prepare = self._library_call(name, *options, *([signature.root] if pattern.to_root else []))
        elif pattern.is_whole:
            prepare = self._library_call("ncclBroadcast", nbytes, BYTES, signature.root)
        elif even and not (pattern.splits or pattern.to_root):
            prepare = self._library_call("ncclAllGather", nbytes, BYTES)
        else:

            def prepare(source: int, target: int) -> Action:
                return self._engine.transfers(_at(source, request.sends), _at(target, request.receives))

        in_the_way = pattern.splits and pattern.joins and overlaps(*x, *out)
        copies_x = (not x[1].contiguous or in_the_way) and any(span.nbytes for span in request.sends)
        copies_out = not out[1].contiguous and request.result_shape is not None
        if not (copies_x or copies_out):
            return prepare(x[0], out[0])

        def through_copies(stream: int) -> None:
            with contextlib.ExitStack() as unpacks:
                source = unpacks.enter_context(self._stand_in(x, stream, True)) if copies_x else x[0]
                target = unpacks.enter_context(self._stand_in(out, stream, False)) if copies_out else out[0]
                prepare(source, target)(stream)

        return through_copies

    def _library_call(self, name: str, *options: int) -> Callable[[int, int], Action]:
        return lambda source, target: self._engine.collective(name, source, target, *options)

    @contextlib.contextmanager
    def _stand_in(self, array: View, stream: int, is_input: bool) -> Iterator[int]:
        """The address of a contiguous array, from its library's pool, that takes the place of `array` in the block."""
        layout, pieces = array[1], staging.whole_array(array)
        memory = new_array(layout, (layout.nbytes + PADDING_BYTES,), UINT8, stream)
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

    def _find_stall(self) -> Wait | None:
        """Runs on the watchdog's thread."""
        if wait := self._progress.find_stall():
            wait.trouble = self._engine.trouble()
        return wait

    def _abort_local_kernels(self) -> None:
        if status := self._local_status:
            status.page.abort = 1

    def _allocate(self, nbytes: int) -> Array:
        mapping = self._memory.allocate(max(nbytes, 1))[0]
        return self._memory.array(mapping.address, nbytes, mapping)

    def _kernel(self, task: staging.Task) -> Action:
        blocks = min(-(-task.nbytes // (THREADS * VECTOR_BYTES)), 4 * self._gpu.multiprocessors)
        launch = _launcher(task.source, self._gpu, blocks, len(task.parameters))
        return lambda stream: launch(stream, task.parameters)

    def _hop(self, hop: Hop) -> Action:
        sends, recvs = ([(self.scratch + at, nbytes, peer) for peer, (at, nbytes) in legs] for legs in hop)
        return self._engine.transfers(sends, recvs)


def _in_turn(actions: Sequence[Action], stream: Any) -> None:
    for action in actions:
        action(stream)


def _at(address: int, spans: Sequence[Span]) -> Transfers:
    return [(address + offset, nbytes, peer) for peer, (offset, nbytes) in enumerate(spans)]
