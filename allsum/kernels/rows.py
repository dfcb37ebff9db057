"""How a GPU's threads share the rows of an array, and the launch of a row kernel. The device side is rows.cuh."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from allsum.kernels.operands import NUMBER_CODES, VECTOR_BYTES, Operand, require_alike, require_dtype, require_shape
from allsum.kernels.staging import scratch
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, get_gpu
from allsum.runtime.dtypes import DType
from allsum.runtime.launch import Kernel, Launch, load_kernel
from allsum.runtime.layout import merge_axes

Scope = Literal["Lanes", "Block", "Cluster", "Summarize", "Finish"]

WARP = 32
REGISTERS_PER_BLOCK = 1 << 16
PORTABLE_CLUSTER_BLOCKS, MOST_CLUSTER_BLOCKS = 8, 16
SHARED_BLOCK_WARPS = 4  # of a block that holds several narrow rows
SPLIT_WARPS = 8  # few, so that one wide row makes enough blocks to fill the GPU
SUMMARY_BYTES = 8  # the largest reduction of a row that may be split
_INTERLEAVED_VECTORS, _INTERLEAVED_REGISTERS = 4, 128  # each element in flight takes a register of its own


@dataclass(frozen=True)
class Tuning:
    """What one kernel trades: more vectors in a thread keep more bytes in flight, until registers run out."""

    vectors: int  # of each operand, in each thread
    registers: int
    block_warps: int  # a wider row goes to a cluster, whose smaller blocks overlap their loads and stores better
    cluster_warps: int
    split_warps: float = math.inf  # a wider row is split, which costs little if there is no row to store


@dataclass(frozen=True)
class Tile:
    scope: Scope
    lanes: int
    vectors: int
    warps: int  # in each block
    parts: int  # blocks for each row
    ragged: bool
    registers: int

    @property
    def threads(self) -> int:
        return self.warps * WARP


def power_of_two_at_least(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def is_ragged(width: int, dtype: DType) -> bool:
    return width * dtype.itemsize % VECTOR_BYTES != 0


def choose_tile(width: int, dtype: DType, tuning: Tuning, clusters: bool) -> Tile:
    """It never depends on the number of rows, so neither do a row's bits."""
    count, ragged = -(-width * dtype.itemsize // VECTOR_BYTES), is_ragged(width, dtype)
    vectors, registers = tuning.vectors, tuning.registers
    if count <= WARP * (min(vectors, _INTERLEAVED_VECTORS) if ragged else vectors):
        slots = power_of_two_at_least(count)
        lanes = min(WARP, max(1, slots // 2))
        registers = _INTERLEAVED_REGISTERS if ragged else registers
        return Tile("Lanes", lanes, slots // lanes, SHARED_BLOCK_WARPS, 1, ragged, registers)

    runs = -(-count // (WARP * vectors))
    most_warps = min(WARP, power_of_two_at_least(REGISTERS_PER_BLOCK // (WARP * registers) + 1) // 2)
    if runs <= (min(tuning.block_warps, most_warps) if clusters else most_warps):
        return Tile("Block", WARP, vectors, runs, 1, ragged, registers)
    # Blocks of a power of two of warps keep the team's tree the same, wherever they divide the row.
    warps = min(most_warps, max(tuning.cluster_warps, power_of_two_at_least(-(-runs // PORTABLE_CLUSTER_BLOCKS))))
    if clusters and runs <= min(warps * MOST_CLUSTER_BLOCKS, tuning.split_warps):
        return Tile("Cluster", WARP, vectors, warps, -(-runs // warps), ragged, registers)
    return Tile("Summarize", WARP, vectors, SPLIT_WARPS, -(-runs // SPLIT_WARPS), ragged, registers)


@dataclass(frozen=True)
class RowKernel:
    """An operation of rows.cuh. Its struct holds the operands in order, then 8-byte numbers of format `numbers`."""

    header: str
    name: str
    tuning: Tuning
    numbers: str = ""
    per_row: Sequence[int] = ()  # which operands have one value for each row
    shared: int | None = None  # which operand is one row for all, and so must be aligned
    persistent: bool = False  # whether its teams loop over the rows

    def tile(self, width: int, dtype: DType, clusters: bool) -> Tile:
        return choose_tile(width, dtype, self.tuning, clusters)

    def operation(self, arguments: Sequence[str]) -> str:
        return f"allsum::{self.name}<{', '.join(arguments)}>"

    def source(self, arguments: Sequence[str], tile: Tile, scope: Scope | None = None) -> KernelSource:
        shape = f"{tile.lanes}, {tile.vectors}, {str(tile.ragged).lower()}, allsum::Scope::k{scope or tile.scope}"
        row = f"allsum::Row<{arguments[0]}, {shape}>"
        return KernelSource(self.header, f"allsum::row_kernel<{self.operation(arguments)}, {row}, {tile.registers}>")


def require_rows(first: Operand, *others: Operand, nonempty: bool = False) -> None:
    """Floats of one dtype and shape, with a last axis."""
    require_alike(first, *others)
    if not first.shape or (nonempty and not first.shape[-1]):
        raise ValueError(f"{first.name} has shape {first.shape}; expected a last axis{' of 1 or more' * nonempty}")


def require_per_row(
    operand: Operand | None, dtypes: Sequence[DType], rows: Operand, *, or_single: bool = False
) -> None:
    if operand:
        require_dtype(operand, dtypes)
        if operand.shape or not or_single:
            require_shape(operand, rows.shape[:-1], rows)


def _describe(operand: Operand | None, per_row: bool, any_alignment: bool) -> bytes:
    """The fields of `Rows` after its pointer. An operand that they cannot describe is staged."""
    if operand is None:
        return b""
    shape, strides, leading = operand.shape, operand.layout.byte_strides, len(operand.shape) - (not per_row)
    axes = merge_axes(shape[:leading], strides[:leading])
    usable = len(axes) < 2 or (len(axes) == 2 and axes[0][0] * axes[1][0] ** 2 < 1 << 64)
    if not per_row:
        usable &= shape[-1] == 1 or strides[-1] == operand.dtype.itemsize
        if not any_alignment:
            usable &= math.gcd(operand.residue, *(stride for _, stride in axes)) % VECTOR_BYTES == 0
    if not usable:
        operand.stage()
        return _describe(operand, per_row, any_alignment)
    inner_rows, row_bytes = axes[-1] if axes else (1, 0)
    jump = (axes[0][1] - inner_rows * row_bytes, -(-(1 << 64) // inner_rows)) if len(axes) == 2 else (0, 0)
    return struct.pack("qqQq", row_bytes, *jump, NUMBER_CODES[operand.dtype])


class RowLaunch:
    """The `Runner` of a row kernel. `arguments` are those of its template, and start with the type of `rows`."""

    def __init__(
        self, kernel: RowKernel, rows: Operand, operands: Sequence[Operand | None], arguments: Sequence[str] = ()
    ) -> None:
        self._like, arguments = rows.layout, [rows.cpp_type, *arguments]
        count, width = math.prod(rows.shape[:-1]), rows.shape[-1]
        gpu = get_gpu(rows.layout.gpu)
        tile, main = _load(kernel, arguments, width, rows.dtype, gpu)
        self._fields = [
            field
            for index, operand in enumerate(operands)
            for field in (0, _describe(operand, index in kernel.per_row, tile.ragged and index != kernel.shared))
        ]

        teams_in_block = tile.threads // tile.lanes if tile.scope == "Lanes" else 1
        groups = -(-count // teams_in_block)  # of `tile.parts` blocks each
        if kernel.persistent:
            groups = min(groups, _resident_groups(main, tile))
        self.teams = min(count, groups * teams_in_block)

        def prepare(loaded: Kernel, parts: int) -> tuple[Launch, bytes]:
            parameters = "P32s" * len(operands) + kernel.numbers + "P24s"
            cluster = parts if tile.scope == "Cluster" else 1
            launch = Launch(loaded, parameters, groups * parts, tile.threads, cluster=cluster, overlap=True)
            return launch, struct.pack("3q", count, width, parts)

        self._launch, self._grid = prepare(main, tile.parts)
        self._summary_bytes = count * tile.parts * SUMMARY_BYTES if tile.scope == "Summarize" else 0
        if self._summary_bytes:
            combine = KernelSource(kernel.header, f"allsum::combine_summaries<{kernel.operation(arguments)}>")
            threads = WARP * min(WARP, -(-tile.parts // WARP))
            self._combine = Launch(load_kernel(combine, gpu), "P24s", count, threads, overlap=True)
            last_output = max(index for index, operand in enumerate(operands) if operand)
            parts = 1 if last_output in kernel.per_row else tile.parts  # one number needs no second reading
            self._finish, self._finish_grid = prepare(load_kernel(kernel.source(arguments, tile, "Finish"), gpu), parts)

    def __call__(self, stream: int, pointers: list[int], numbers: Sequence[Any]) -> None:
        fields = self._fields.copy()
        fields[: 2 * len(pointers) : 2] = pointers
        if not self._summary_bytes:
            return self._launch(stream, *fields, *numbers, 0, self._grid)
        with scratch(self._like, self._summary_bytes, stream) as summaries:
            self._launch(stream, *fields, *numbers, summaries, self._grid)
            self._combine(stream, summaries, self._grid)
            self._finish(stream, *fields, *numbers, summaries, self._finish_grid)


def _load(kernel: RowKernel, arguments: Sequence[str], width: int, dtype: DType, gpu: Gpu) -> tuple[Tile, Kernel]:
    tile = kernel.tile(width, dtype, gpu.capability >= (9, 0))
    loaded = load_kernel(kernel.source(arguments, tile), gpu)
    if tile.scope == "Cluster" and not loaded.resident_clusters(tile.threads, tile.parts):  # as on a slice of a GPU
        tile = kernel.tile(width, dtype, False)
        loaded = load_kernel(kernel.source(arguments, tile), gpu)
    return tile, loaded


def _resident_groups(loaded: Kernel, tile: Tile) -> int:
    if tile.scope == "Cluster":
        return loaded.resident_clusters(tile.threads, tile.parts)
    return max(1, loaded.resident_blocks(tile.threads) // tile.parts)
