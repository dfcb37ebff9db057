"""Turn a checked request into a kernel instance, a number of blocks and packed parameters, for a GPU or a CPU.

Every rank must cut a message into the same windows, so the choices here depend only on the signature and the table.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allsum.collectives.operands import VECTOR_BYTES, OperandType
from allsum.collectives.requests import NOTHING, Request, Span, Transfer
from allsum.collectives.signature import UNEVEN_ALL_TO_ALL
from allsum.collectives.tuning import Tuning
from allsum.collectives.workspace import Geometry, round_up
from allsum.runtime.arrays import View
from allsum.runtime.compiler import KernelSource
from allsum.runtime.dtypes import DType
from allsum.runtime.layout import overlaps

THREADS = 512
PACKET_BATCH_BYTES = THREADS * 8
LINE_BYTES = 128  # pieces and windows start on cache lines
MOST_TRANSFERS = 256  # so that they fit in a kernel's parameters

_PRELUDE = "using namespace allsum; using namespace allsum::collectives;"
_PACKETS_IN_FLIGHT = 8  # for each thread, over all peers
# The least that is worth a block of its own. Smaller windows spread the accesses, and add headers to exchange.
_LEAST_PACKET_WINDOW_BYTES = 2048
_LEAST_WINDOW_BYTES = 2048
_DIRECT_STEP_BYTES = 64 << 10  # one batch of a block's loads
_LENDING_BYTES = 8 << 10  # above this, fewer cache misses repay a second barrier
_SINGLE_COPY_BYTES = 64 << 10  # the least span that repays a system call


class Program(NamedTuple):
    algorithm: str
    source: KernelSource
    blocks: int
    parameters: bytes
    exposed: View | None = None  # the array that peers write


class Route(NamedTuple):
    """An algorithm of packet.cuh or staged.cuh, and the spans that it works on."""

    cpp: str  # with {reduction} and {depth} still to fill in
    sends: Sequence[Span]
    receives: Sequence[Span]
    longest_bytes: int


@dataclass
class Programmer:
    geometry: Geometry
    tuning: Tuning
    on_gpu: bool
    rank: int
    workspaces: Sequence[int]  # every rank's, as addresses in this process
    status_address: int
    reads_peers: bool = False  # whether the system lets these processes read each other's memory

    def collective(self, request: Request, x: View, out: View, segments: tuple[int, int]) -> Program:
        """`segments` are the addresses of the shared segments that hold `x` and `out`, or 0."""
        signature, geometry = request.signature, self.geometry
        packets = self.wants_packets(request)
        route = self._packet_route(request) if packets else self._staged_route(request)
        if packets:
            blocks, window_bytes = self._cut(route.longest_bytes, _LEAST_PACKET_WINDOW_BYTES, geometry.packet_bytes)
        else:
            blocks, window_bytes = self._cut(route.longest_bytes, _LEAST_WINDOW_BYTES, geometry.stage_bytes)
        if signature.collective == UNEVEN_ALL_TO_ALL:
            blocks = geometry.lanes  # no rank knows the longest span yet

        reduction = reduction_type(request.dtype, signature.op) if signature.op else ""
        cpp = route.cpp.format(reduction=reduction, depth=self.packet_depth(window_bytes))
        algorithm, direct_window_bytes, exposed = "packet" if packets else "staged", 0, None
        if self._wants_direct(request) and all(segments) and _addressable(x) and _addressable(out):
            algorithm, cpp, exposed = "direct", f"DirectAllReduce<{reduction}, {cpp}>", out
            _, direct_window_bytes = self._cut(
                self._piece_bytes(request), 1, _DIRECT_STEP_BYTES // geometry.ranks, blocks
            )
        elif self._wants_single_copy(request) and _readable_by_peers(request, x, out):
            algorithm, cpp = "direct", f"SingleCopyMove<{cpp}>"
        call, parameters = self.pack_call(request, route, x, out, window_bytes, direct_window_bytes, segments)
        return Program(algorithm, kernel_source(f"collective<{cpp}, {call}>"), blocks, parameters, exposed)

    def pack_call(
        self,
        request: Request,
        route: Route,
        x: View,
        out: View,
        window_bytes: int,
        direct_window_bytes: int = 0,
        segments: tuple[int, int] = (0, 0),
    ) -> tuple[str, bytes]:
        """The `Call` of call.cuh: its type and its bytes."""
        x_type, out_type = OperandType.fitting([x], route.sends), OperandType.fitting([out], route.receives)
        spans = [number for span in (*route.sends, *route.receives) for number in span]
        parameters = (
            x_type.pack(*x)
            + out_type.pack(*out)
            + struct.pack("PPQQ", *segments, *self._pieces(request)[self.rank])
            + self._membership()
            + struct.pack("QQQII", *request.signature.encode(), route.longest_bytes, window_bytes, direct_window_bytes)
            + struct.pack(f"{len(spans)}Q", *spans)
        )
        return f"Call<{self.geometry.cpp}, {x_type.cpp}, {out_type.cpp}>", parameters

    def packet_depth(self, window_bytes: int) -> int:
        """How many packets of each peer a thread polls at a time."""
        deep = self.on_gpu and window_bytes > PACKET_BATCH_BYTES
        return max(_PACKETS_IN_FLIGHT // self.geometry.ranks, 1) if deep else 1

    def exchange(self, transfers: Sequence[Transfer]) -> Program:
        geometry = self.geometry
        operand = OperandType.fitting([transfer.array for transfer in transfers], ())
        packed: list[bytes] = []
        latest: dict[tuple[int, bool], int] = {}
        for transfer in transfers:
            nbytes, channel = transfer.array[1].nbytes, (transfer.peer, transfer.sending)
            _, window_bytes = self._cut(nbytes, _LEAST_WINDOW_BYTES, geometry.chunk_bytes)
            fields = (*transfer.signature.encode(), nbytes, window_bytes, *channel, latest.get(channel, -1))
            latest[channel] = len(packed)
            packed.append(operand.pack(*transfer.array) + struct.pack("QQQIIIi", *fields))
        capacity = max(2, 1 << (len(packed) - 1).bit_length())  # few capacities, so few kernels to compile
        parameters = self._membership() + struct.pack("Q", len(packed))
        parameters += b"".join(packed).ljust(capacity * len(packed[0]), b"\0")
        call = f"Exchange<{geometry.cpp}, {operand.cpp}, {capacity}>"
        return Program("staged", kernel_source(f"exchange<{call}>"), geometry.lanes, parameters)

    def wants_packets(self, request: Request) -> bool:
        collective, forced = request.collective, request.signature.algorithm
        if collective == UNEVEN_ALL_TO_ALL:
            return False
        return forced == "packet" if forced else request.message_bytes <= self.tuning.packet_bytes[collective]

    def _wants_direct(self, request: Request) -> bool:
        if request.collective != "all_reduce":
            return False
        forced = request.signature.algorithm
        return forced == "direct" if forced else request.message_bytes > self.tuning.direct_bytes

    def _wants_single_copy(self, request: Request) -> bool:
        signature = request.signature
        if not self.reads_peers or signature.op or signature.collective == UNEVEN_ALL_TO_ALL:
            return False
        return signature.algorithm == "direct" if signature.algorithm else request.longest_bytes >= _SINGLE_COPY_BYTES

    def _packet_route(self, request: Request) -> Route:
        as_asked = (request.sends, request.receives, request.longest_bytes)
        if request.collective != "all_reduce":
            reduces = request.signature.op is not None
            return Route("PacketReduceScatter<{reduction}, {depth}>" if reduces else "PacketMove<{depth}>", *as_asked)
        if request.message_bytes <= self.tuning.one_hop_bytes:
            return Route("OneHopAllReduce<{reduction}, {depth}>", *as_asked)
        pieces = self._pieces(request)
        return Route("TwoHopAllReduce<{reduction}, {depth}>", pieces, pieces, pieces[0].nbytes)

    def _staged_route(self, request: Request) -> Route:
        collective, pieces = request.collective, self._pieces(request)
        none = [NOTHING] * self.geometry.ranks
        pair = self.geometry.ranks == 2 and not self.on_gpu and collective != UNEVEN_ALL_TO_ALL
        if pair and collective == "all_reduce" and request.message_bytes > _LENDING_BYTES:
            return Route("LendingAllReduce<{reduction}>", pieces, pieces, pieces[0].nbytes)
        # One hop moves no more between two cores than two hops would, and needs half the barriers.
        if pair or self._wants_single_copy(request):  # which needs the spans as they were asked for
            cpp = "StagedReduceScatter<{reduction}>" if request.signature.op else "StagedMove"
            return Route(cpp, request.sends, request.receives, request.longest_bytes)
        if collective in ("all_reduce", "reduce"):
            receives = none if request.result_shape is None else pieces
            return Route("StagedAllReduce<{reduction}>", pieces, receives, pieces[0].nbytes)
        if collective == "broadcast":
            return Route(
                "StagedSpread", pieces if self.rank == request.signature.root else none, pieces, pieces[0].nbytes
            )
        if collective == "all_gather":
            sends = [span if rank == self.rank else NOTHING for rank, span in enumerate(request.sends)]
            return Route("StagedSpread", sends, request.receives, request.longest_bytes)
        special = {"reduce_scatter": "StagedReduceScatter<{reduction}>", UNEVEN_ALL_TO_ALL: "StagedUnevenMove"}
        return Route(special.get(collective, "StagedMove"), request.sends, request.receives, request.longest_bytes)

    def _piece_bytes(self, request: Request) -> int:
        return round_up(-(-request.message_bytes // self.geometry.ranks), LINE_BYTES)

    def _pieces(self, request: Request) -> list[Span]:
        """The message cut into one piece for each rank. The last ones may be short or empty."""
        step, total = self._piece_bytes(request), request.message_bytes
        return [Span(rank * step, max(0, min(step, total - rank * step))) for rank in range(self.geometry.ranks)]

    def _cut(self, nbytes: int, least_bytes: int, most_bytes: int, blocks: int = 0) -> tuple[int, int]:
        """How many blocks share `nbytes`, and a window that gives each the same number of steps."""
        blocks = blocks or min(max(-(-nbytes // least_bytes), 1), self.geometry.lanes)
        steps = max(-(-nbytes // (blocks * most_bytes)), 1)
        window_bytes = max(-(-nbytes // (blocks * steps)), 1)
        return blocks, round_up(window_bytes, LINE_BYTES if self.on_gpu else VECTOR_BYTES)

    def _membership(self) -> bytes:
        own, lanes = self.workspaces[self.rank], self.geometry.lanes
        return struct.pack(f"PPII{len(self.workspaces)}P", own, self.status_address, self.rank, lanes, *self.workspaces)


def kernel_source(instance: str, header: str = "kernels.cuh") -> KernelSource:
    return KernelSource(f"collectives/algorithms/{header}", instance, _PRELUDE)


def _addressable(array: View) -> bool:
    """Whether peers can address the array from its first byte alone."""
    return array[1].contiguous and array[0] % VECTOR_BYTES == 0


def _readable_by_peers(request: Request, x: View, out: View) -> bool:
    """In place, an all_to_all would overwrite pieces that peers have yet to read."""
    overwrites = request.collective == "all_to_all" and overlaps(*x, *out)
    return x[1].contiguous and out[1].contiguous and not overwrites


def reduction_type(dtype: DType, op: str) -> str:
    """The `Reduction` of reduction.cuh. Dtypes with the same arithmetic share one."""
    if dtype.kind == "bool":
        logic = {"sum": "Bor", "max": "Bor", "prod": "Band", "min": "Band"}.get(op, op.capitalize())
        return f"Reduction<uint8, Logical<{logic}>>"
    name = dtype.name
    if dtype.kind == "complex":
        name = f"float{4 * dtype.itemsize}"
    elif dtype.kind == "signed" and op not in ("min", "max", "avg"):
        name = f"u{name}"
    return f"Reduction<{name}, {op.capitalize()}>"
