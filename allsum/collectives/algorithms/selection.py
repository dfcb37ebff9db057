"""What an algorithm sees of a call, what it answers, and how that becomes a kernel's parameters.

Every rank must cut a message into the same windows, so a choice may depend only on the signature and the tuning table.
"""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES, OperandType, for_output
from allsum.collectives.algorithms.device.workspace import Geometry
from allsum.collectives.algorithms.tuning import Tuning
from allsum.collectives.requests import NOTHING, Access, Request, Span
from allsum.runtime import call_path
from allsum.runtime.arrays import View
from allsum.runtime.compiler import KernelSource, compile_for_host
from allsum.runtime.dtypes import DType

THREADS = 512
LINE_BYTES = 128  # on a GPU, windows start on cache lines
# The least that is worth a block of its own. Smaller windows spread the accesses, and add headers to exchange.
LEAST_WINDOW_BYTES = 2048

_PRELUDE = "using namespace allsum; using namespace allsum::collectives;"


class Windows(NamedTuple):
    """How blocks share a span. Each takes at least `least_bytes`, in equal windows of at most `most_bytes`."""

    least_bytes: int
    most_bytes: int
    step_bytes: int  # a window is a multiple of this
    least_blocks: int
    most_blocks: int


class Sizing(NamedTuple):
    """Spans that follow the size of the input, since they count units."""

    sends: tuple[Span, ...]
    receives: tuple[Span, ...]
    longest: int
    units: int  # in the input, or 0 where a unit is a byte
    in_pieces: bool  # a unit is one rank's piece of the input, in whole cache lines
    windows: Windows
    direct_windows: Windows | None


class KernelLaunch(NamedTuple):
    algorithm: str
    source: KernelSource
    blocks: int
    parameters: bytes
    addresses: tuple[tuple[int, int], ...]  # an offset in the parameters, and which of the call's arrays it points to
    place_at: int  # the offsets of the structs of parameters.cuh
    extent_at: int = 0
    spans_at: int = 0
    sizing: Sizing | None = None
    peers_write_output: bool = False
    threads: int = THREADS


@dataclass
class Target:
    """Where a rank's kernels run."""

    geometry: Geometry
    tuning: Tuning
    on_gpu: bool
    rank: int
    place: bytes  # the `Membership` of workspace.cuh
    reads_peers: bool = False  # whether the system lets these processes read each other's memory

    def windows(self, most_bytes: int, least_blocks: int = 1) -> Windows:
        step_bytes = LINE_BYTES if self.on_gpu else VECTOR_BYTES
        return Windows(LEAST_WINDOW_BYTES, most_bytes, step_bytes, least_blocks, self.geometry.channels)


@dataclass
class Call:
    """A request on two arrays. It keeps the range of input sizes for which every choice so far would be the same."""

    target: Target
    request: Request
    x: View
    out: View
    access: Access = Access.PRIVATE
    indices: tuple[int, int] = (0, 1)
    least_bytes: int = field(init=False, default=1)
    most_bytes: int = field(init=False, default=1 << 62)

    @property
    def forced(self) -> str | None:
        return self.request.signature.algorithm

    @property
    def scales(self) -> bool:
        return self.request.scales and self.x[1].contiguous and self.out[1].contiguous

    @property
    def reduction(self) -> str:
        assert self.request.signature.op
        return reduction_type(self.request.dtype, self.request.signature.op)

    def at_most(self, nbytes: int, limit_bytes: int) -> bool:
        """The only way to choose by size. `nbytes` must be proportional to the size of the input."""
        if self.scales:
            bound = limit_bytes * self.x[1].nbytes // nbytes
            if nbytes <= limit_bytes:
                self.most_bytes = min(self.most_bytes, bound)
            else:
                self.least_bytes = max(self.least_bytes, bound + 1)
        return nbytes <= limit_bytes

    def pieces(self, wanted: bool = True) -> tuple[Span, ...]:
        """The message as one piece for each rank, for a route that is `in_pieces`."""
        return tuple(Span(rank, 1) if wanted else NOTHING for rank in range(self.target.geometry.ranks))


class Route(NamedTuple):
    """An algorithm that moves every byte through the workspace."""

    name: str
    cpp: str
    windows: Windows
    sends: Sequence[Span] | None = None  # the request's, unless given
    receives: Sequence[Span] | None = None
    in_pieces: bool = False
    threads: int = THREADS  # that are enough for a block, where it runs alone


class Shortcut(NamedTuple):
    """An algorithm that needs something of every rank's arrays. The next route that applies is its fallback."""

    name: str
    cpp: str  # with {fallback} still to fill in
    windows: Windows | None = None  # of a rank's piece
    peers_write_output: bool = False


def pack(call: Call, route: Route, shortcut: Shortcut | None = None) -> tuple[str, KernelLaunch]:
    """The type of the `Call` of call.cuh, and the launch."""
    target, request, input_bytes = call.target, call.request, call.x[1].nbytes
    unit = request.longest_bytes if call.scales and not route.in_pieces else 1
    sends, receives = (
        tuple(Span(offset // unit, nbytes // unit) for offset, nbytes in spans)
        for spans in (route.sends or request.sends, route.receives or request.receives)
    )
    units, direct_windows = input_bytes // unit if call.scales else 0, shortcut.windows if shortcut else None
    longest = request.longest_bytes // unit
    sizing = Sizing(sends, receives, longest, units, route.in_pieces, route.windows, direct_windows)
    blocks, extent, spans = call_path.pack_extent(sizing, input_bytes, request.signature.encode())

    numbers = memoryview(spans).cast("Q")
    in_bytes = list(map(Span, numbers[::2], numbers[1::2]))
    x_type = OperandType.fitting([call.x], in_bytes[: len(sends)])
    x, (out_type, out) = x_type.pack(*call.x), for_output(call.out, in_bytes[len(sends) :], request.kept)
    extent_at = len(x + out)
    place_at = extent_at + len(extent)

    cpp = shortcut.cpp.format(fallback=route.cpp) if shortcut else route.cpp
    call_type = f"Call<{target.geometry.cpp}, {x_type.cpp}, {out_type}>"
    threads = THREADS if shortcut else route.threads
    return call_type, KernelLaunch(
        (shortcut or route).name,
        kernel_source(f"collective<{cpp}, {call_type}>", threads=threads),
        blocks,
        x + out + extent + target.place + spans,
        ((0, call.indices[0]), (len(x), call.indices[1])),
        place_at,
        extent_at,
        place_at + len(target.place),
        sizing,
        bool(shortcut and shortcut.peers_write_output),
        threads,
    )


def kernel_source(instance: str, header: str = "kernels.cuh", threads: int = THREADS) -> KernelSource:
    return KernelSource(f"collectives/algorithms/{header}", instance, _PRELUDE, (f"ALLSUM_THREADS {threads}",))


@functools.cache
def host_function(source: KernelSource) -> int:
    """The address of a function that runs this kernel on the CPU, given the address of its parameters."""
    entry = f'extern "C" void run(const void* parameters) {{ run_on_host({source.expression}, parameters); }}'
    return ctypes.cast(ctypes.CDLL(str(compile_for_host(f"{source.text}{entry}\n"))).run, ctypes.c_void_p).value or 0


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
