"""GPU arrays over NCCL.

NCCL compares nothing, and has no deadline. So the ranks' hosts agree on a call before any enqueues it, and the watchdog
aborts NCCL when enqueued work stalls. Only a native call that the ranks have agreed on before goes out at once.

Once a waiting kernel gives up, those behind it send garbage, with which a peer's call can finish. So none gives up by
itself: the error goes out first, and every rank looks for one before it vouches for its results.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.selection import THREADS
from allsum.collectives.health.waits import Stopwatch, Wait
from allsum.collectives.memory.gpu import GpuMemory
from allsum.collectives.network import staging
from allsum.collectives.network.control import NetworkControl
from allsum.collectives.network.engines.base import BackgroundCall, Buffer, Pending, Tag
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
from allsum.runtime.ordering import ProgressEvent, StreamOrder

# Larger windows pay less often for their launches and hops, and take more of the GPU's memory.
WINDOW_BYTES, LEAST_SLOT_BYTES = 32 << 20, 256 << 10

_BYTES = nccl.DATA_TYPES["uint8"]
_IN_PROGRESS = 7  # ncclInProgress
_END_SECONDS = 2.0  # how long ending NCCL's communicator may hold up the caller
_HEAD_START_SECONDS = 0.4  # of an error, over the garbage that follows it
_MOST_AGREED = 1 << 16

Transfers = Sequence[tuple[int, int, int]]  # address, bytes, peer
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
        self._communicator = 0
        self._in_use = threading.RLock()  # keeps an abort from freeing the communicator under a call
        self._ending: BackgroundCall | None = None
        self._agreed: set[str] = set()
        self._vouched_launches = 0
        self._local_status = local.status if local and self.gpu is not None else None
        if self._local_status:
            self._local_status.gives_up = False
        self._launches = self._launches_seen = 0
        self._stalled, self._busy, self._captured = Stopwatch(), False, False
        self._awaited = control.group.peers
        identity = control.together("starting NCCL", lambda: self._prepare(sharing))[0]
        self._order, self._progress = StreamOrder(gpu), ProgressEvent(gpu)
        self._communicator = self._connect(identity)
        self.state.aborts.append(functools.partial(self._end, abort=True))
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
                self._send_and_receive(ends[True], ends[False], stream)
                self._compare(*greetings[1])

        peers = frozenset(queue[0].peer for queue in queues)
        return self._plan("staged", None, agree, enqueue, transfers[0].array[1], peers)

    def synchronize(self) -> None:
        has_results = self._captured or self._launches != self._vouched_launches
        self._launches = self._vouched_launches = self._launches + 1
        self._busy = True
        try:
            self._order.wait()
        finally:
            self._busy = False
        if has_results:
            self.state.catch_up()

    def finish(self) -> None:
        self._stages.clear()
        # Graphs may be replaying on streams that we never saw.
        self._busy = True
        with contextlib.suppress(AllsumError), self._gpu.current():
            call("cuCtxSynchronize")
        self._busy = False

    def close(self) -> None:
        if not self._captured:  # NCCL would wait until every graph that uses it has been destroyed
            self._end(abort=False)
        with contextlib.suppress(AllsumError):
            if self._ending:
                self._ending.wait(_END_SECONDS)
        self._local_status = None  # its page is about to be freed
        del self._mapping
        with contextlib.suppress(AllsumError):
            self._memory.close()
            self._order.close()
            self._progress.close()

    def _prepare(self, sharing: bool) -> bytes | None:
        if nccl.version() < nccl.SHARED_GPU_SINCE and sharing:
            found, needed = (".".join(map(str, version)) for version in (nccl.version(), nccl.SHARED_GPU_SINCE))
            raise AllsumError(f"ranks share a GPU, which takes NCCL {needed} or later, and this is {found}")
        if sharing:
            os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        self._memory = GpuMemory(self._gpu, use_descriptors=False, among_threads=False)
        self._mapping = self._memory.allocate(self.scheduler.scratch_bytes)[0]
        self.scratch = self._mapping.address
        return nccl.unique_id() if self.control.rank == 0 else None

    def _connect(self, identity: bytes | None) -> int:
        def connect() -> int:
            assert identity
            with self._gpu.current():
                return nccl.init_rank(identity, self.control.size, self.control.rank)

        self.control.wait(connecting := BackgroundCall(connect))
        return connecting.result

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
        awaited, in_order, mark_progress = peers or self.control.group.peers, self._order.run, self._progress.place

        def run(stream: int) -> None:
            try:
                agree()
                self._launches += 1
                self._busy, self._awaited = True, awaited
                in_order(stream, enqueue)
                if not mark_progress(stream):
                    self._captured = True
            except BaseException as error:
                self.state.interrupted(error)
            finally:
                self._busy = False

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
            prepare = self._library_call("ncclBroadcast", nbytes, _BYTES, signature.root)
        elif even and not (pattern.splits or pattern.to_root):
            prepare = self._library_call("ncclAllGather", nbytes, _BYTES)
        else:

            def prepare(source: int, target: int) -> Action:
                sends, recvs = _at(source, request.sends), _at(target, request.receives)
                return functools.partial(self._send_and_receive, sends, recvs)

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
        def prepare(source: int, target: int) -> Action:
            function, in_use = nccl.bind(name, source, target, *options, self._communicator), self._in_use

            def enqueue(stream: int) -> None:
                with in_use:
                    if not self._communicator:
                        self.state.refuse()
                    function(stream)

            return enqueue

        return prepare

    def _send_and_receive(self, sends: Transfers, recvs: Transfers, stream: int) -> None:
        with self._in_use:
            communicator = self._communicator or self.state.refuse()
            with nccl.group():
                for function, transfers in ((nccl.function("ncclSend"), sends), (nccl.function("ncclRecv"), recvs)):
                    for address, nbytes, peer in transfers:
                        if nbytes:
                            function(address, nbytes, _BYTES, peer, communicator, stream)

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
        unfinished = self._busy or self._progress.is_ahead()
        if self._launches != self._launches_seen or not unfinished:
            self._launches_seen, self._stalled = self._launches, Stopwatch()
            return None
        status = ctypes.c_int()
        if self._in_use.acquire(blocking=False):
            with contextlib.suppress(AllsumError):
                nccl.function("ncclCommGetAsyncError")(self._communicator, ctypes.byref(status))
            self._in_use.release()
        failed = status.value not in (0, _IN_PROGRESS)
        trouble = (
            failed and f"the connection of rank {self.state.job.rank} failed: {nccl.describe_status(status.value)}"
        )
        return Wait(self._awaited, self._stalled.read(), trouble=trouble or "")

    def _end(self, abort: bool) -> None:
        """On a thread of its own, since NCCL may wait there for its peers, or for graphs to be destroyed."""

        def end() -> None:
            time.sleep(_HEAD_START_SECONDS * abort)
            if abort and (status := self._local_status):
                status.page.abort = 1
            # A call that is stuck inside NCCL returns only because of the abort.
            idle = self._in_use.acquire(timeout=_END_SECONDS / 2)
            communicator, self._communicator = self._communicator, 0
            if idle:
                self._in_use.release()
            with self._gpu.current():
                nccl.function("ncclCommAbort" if abort else "ncclCommDestroy")(communicator)

        self._ending = self._ending or BackgroundCall(end)

    def _allocate(self, nbytes: int) -> Array:
        mapping = self._memory.allocate(max(nbytes, 1))[0]
        return self._memory.array(mapping.address, nbytes, mapping)

    def _kernel(self, task: staging.Task) -> Action:
        blocks = min(-(-task.nbytes // (THREADS * VECTOR_BYTES)), 4 * self._gpu.multiprocessors)
        launch = _launcher(task.source, self._gpu, blocks, len(task.parameters))
        return lambda stream: launch(stream, task.parameters)

    def _hop(self, hop: Hop) -> Action:
        sends, recvs = ([(self.scratch + at, nbytes, peer) for peer, (at, nbytes) in legs] for legs in hop)
        return functools.partial(self._send_and_receive, sends, recvs)


def _in_turn(actions: Sequence[Action], stream: Any) -> None:
    for action in actions:
        action(stream)


def _at(address: int, spans: Sequence[Span]) -> Transfers:
    return [(address + offset, nbytes, peer) for peer, (offset, nbytes) in enumerate(spans)]
