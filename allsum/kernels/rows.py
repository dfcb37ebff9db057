"""How a GPU's threads share the rows of an array, and the launch of a row kernel. The device side is rows.cuh."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from allsum.kernels.operands import (
    NUMBER_CODES,
    VECTOR_BYTES,
    Operand,
    Runner,
    require_alike,
    require_dtype,
    require_shape,
)
from allsum.kernels.runner import KernelRunner
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, get_gpu
from allsum.runtime.dtypes import DType
from allsum.runtime.launch import Kernel, load_kernel
from allsum.runtime.layout import merge_axes
from allsum.runtime.temporaries import scratch

Scope = Literal["Lanes", "Block", "Cluster", "Summarize", "Finish"]

WARP = 32
REGISTERS_PER_BLOCK = 1 << 16
PORTABLE_CLUSTER_BLOCKS, MOST_CLUSTER_BLOCKS = 8, 16
SHARED_BLOCK_WARPS = 4  # of a block that holds several narrow rows
SPLIT_WARPS = 8  # few, so that one wide row makes enough blocks to fill the GPU
SUMMARY_BYTES = 8  # the largest reduction of a row that may be split
_DESCRIPTION = struct.Struct("qqQq")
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
    ragged_tuning: Tuning | None = None  # where shifting the vectors of a ragged row needs other figures
    persistent: bool = False  # whether its teams loop over the rows

    def tile(self, width: int, dtype: DType, clusters: bool) -> Tile:
        return choose_tile(width, dtype, (is_ragged(width, dtype) and self.ragged_tuning) or self.tuning, clusters)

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
        return bytes(_DESCRIPTION.size)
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
    return _DESCRIPTION.pack(row_bytes, *jump, NUMBER_CODES[operand.dtype])


class RowLaunch:
    """`run` is a row kernel's `Runner`. `arguments` are those of its template, after the type of `rows`."""

    def __init__(
        self, kernel: RowKernel, rows: Operand, operands: Sequence[Operand | None], arguments: Sequence[str] = ()
    ) -> None:
        like, arguments = rows.layout, [rows.cpp_type, *arguments]
        count, width = math.prod(rows.shape[:-1]), rows.shape[-1]
        gpu = get_gpu(rows.layout.gpu)
        tile, main = _load(kernel, arguments, width, rows.dtype, gpu)
        fields: list[bytes | str] = []
        for index, operand in enumerate(operands):
            fields += "P", _describe(operand, index in kernel.per_row, tile.ragged and index != kernel.shared)

        teams_in_block = tile.threads // tile.lanes if tile.scope == "Lanes" else 1
        groups = -(-count // teams_in_block)  # of `tile.parts` blocks each
        if kernel.persistent:
            groups = min(groups, _resident_groups(main, tile))
        self.teams = min(count, groups * teams_in_block)

        def runner(loaded: Kernel, parts: int, summaries: bytes | str) -> Runner:
            every = [*fields, kernel.numbers, summaries, struct.pack("3q", count, width, parts)]
            cluster = parts if tile.scope == "Cluster" else 1
            return KernelRunner(loaded, every, groups * parts, tile.threads, cluster=cluster, overlap=True)

        if tile.scope != "Summarize":
            self.run = runner(main, tile.parts, struct.pack("P", 0))
            return

        summarize = runner(main, tile.parts, "q")
        source = KernelSource(kernel.header, f"allsum::combine_summaries<{kernel.operation(arguments)}>")
        threads, grid = WARP * min(WARP, -(-tile.parts // WARP)), struct.pack("3q", count, width, tile.parts)
        combine = KernelRunner(load_kernel(source, gpu), ["P", grid], count, threads, overlap=True)
        last_output = max(index for index, operand in enumerate(operands) if operand)
        parts = 1 if last_output in kernel.per_row else tile.parts  # one number needs no second reading
        finish = runner(load_kernel(kernel.source(arguments, tile, "Finish"), gpu), parts, "q")

        def run_split(stream: int, pointers: list[int], numbers: Sequence[Any]) -> None:
            with scratch(like, count * tile.parts * SUMMARY_BYTES, stream) as summaries:
                summarize(stream, pointers, (*numbers, summaries))
                combine(stream, [summaries], ())
                finish(stream, pointers, (*numbers, summaries))

        self.run = run_split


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
