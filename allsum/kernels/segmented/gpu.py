"""Launches the GPU's products: hopper.cuh where it applies, and else portable.cuh."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from allsum.errors import AllsumError
from allsum.kernels.operands import VECTOR_BYTES, Operand, divide_up, has_aligned_rows
from allsum.kernels.segmented import tiling
from allsum.kernels.segmented.tiling import Shape
from allsum.kernels.tiles.architectures import capability
from allsum.kernels.tiles.hopper.tensor_map import ARCH, Axis, tensor_map
from allsum.kernels.tiles.program import Piece, Placed, Program, Step, options_of, source_with_options, tensor
from allsum.runtime.layout import Layout, merge_axes

MOST_LENGTH = 1 << 30  # the kernels' indices are 32 bits wide

_MOST_STRIDE_BYTES = 1 << 40  # of the copy engine
_JOIN_WARPS, _JOIN_COLUMNS = 8, 4

uses_hopper = True  # tests turn it off, to run the portable kernel there


def _as_rows(slot: int, operand: Operand, most_axes: int = 1) -> Placed:
    """With all leading axes as rows, or as batches of rows. An operand that needs more axes is staged."""
    layout = operand.layout
    axes = merge_axes(layout.shape[:-1], layout.byte_strides[:-1])
    if len(axes) > most_axes:
        operand.stage()
        return _as_rows(slot, operand)
    shape, strides = zip(
        *axes or [(math.prod(layout.shape[:-1]), 0)], (layout.shape[-1], layout.byte_strides[-1]), strict=True
    )
    rows = Layout(shape, strides, layout.dtype, layout.gpu, layout.library)
    return Placed(slot, Operand(operand.name, rows, operand.residue), "brc")


def _result(out: Placed, bias: Placed | None) -> list[Piece]:
    *rows, columns = out.operand.shape
    return [*tensor(out), *tensor(bias), struct.pack("3i4x", math.prod(rows), rows[-1], columns)]


def _can_be_mapped(operand: Operand) -> bool:
    axes = zip(operand.shape, operand.layout.byte_strides, strict=True)
    return has_aligned_rows(operand) and all(0 < stride < _MOST_STRIDE_BYTES for length, stride in axes if length > 1)


def plan_product(
    operands: Sequence[Any], segments: int, arch: str, multiprocessors: int, *, persistent: bool = True
) -> Program:
    """`operands` are x, the weight, the bias or the offsets of a stack of weights, and the output.

    Blocks that are not `persistent` take one tile each, and so soon make room for a collective beside them.
    """
    x, weight, third, out = operands
    if capability(arch) < 80:
        raise AllsumError(f"segments needs a GPU of sm_80 or later, and this one is {arch}")
    (columns, depth), rows, groups = weight.shape[-2:], math.prod(x.shape[:-1]), weight.shape[:-2]
    if max(rows, columns, depth, divide_up(rows, 16) * divide_up(columns, 16)) > MOST_LENGTH:
        raise ValueError(
            f"x has shape {x.shape} and {weight.name} {weight.shape}; a GPU takes lengths of {MOST_LENGTH}"
        )
    program, segments = Program(x.layout, len(operands)), segments if depth else 1
    if groups == (0,):
        return program
    shape = Shape(divide_up(rows, math.prod(groups)), columns, depth // segments, segments, sum(groups))
    aligned = depth > 0 and shape.run_depth * x.dtype.itemsize % VECTOR_BYTES == 0
    for operand in (x, weight):
        if aligned and not _can_be_mapped(operand):
            operand.stage()
    inputs, weights, results = _as_rows(0, x), Placed(1, weight, "brc"), _as_rows(3, out, 2)
    offsets, bias = (third and Placed(2, third, "r"), None) if groups else (None, third and Placed(2, third, "c"))
    pieces = [*tensor(inputs), *tensor(weights), *tensor(offsets), *_result(results, bias)]
    pieces.append(struct.pack("3i", shape.groups, segments, shape.run_depth))
    options = {"T": x.dtype, "Out": out.dtype, "kAlignedOut": has_aligned_rows(results.operand)}
    options |= {"kGrouped": bool(groups), "kLevels": shape.levels}

    if uses_hopper and capability(arch) == 90 and aligned and x.dtype.itemsize == 2:
        tiles = tiling.hopper_tiles(shape, arch, multiprocessors)
        runs = Axis(segments, shape.run_depth * x.dtype.itemsize)
        x_axes = Axis(rows, inputs.stride("r")), runs
        weight_axes = Axis(columns, weights.stride("r")), runs, Axis(max(shape.groups, 1), weights.stride("b"))
        maps = [
            tensor_map(inputs, shape.run_depth, x_axes, tiles.loaded_rows // tiles.cluster_columns),
            tensor_map(weights, shape.run_depth, weight_axes, tiles.columns // tiles.cluster_rows),
        ]
        options |= options_of(tiles) | {"kLastDepth": (shape.run_depth - 1) % tiles.depth // 16 * 16 + 16}
        source = source_with_options("segmented", "hopper.cuh", "multiply_mapped", options)
        most = multiprocessors // tiles.cluster * tiles.cluster if persistent else MOST_LENGTH
        blocks, warps = min(tiles.count(shape), most), 4 + tiles.rows // 16
        step = Step(source, maps + pieces, blocks, warps, tiles.shared_bytes, True, ARCH, tiles.cluster)
    else:
        others = tiling.portable_tiles(shape, x.dtype.itemsize, arch, multiprocessors)
        options |= options_of(others) | {"kAligned": aligned}
        source = source_with_options("segmented", "portable.cuh", "multiply", options)
        blocks = (divide_up(rows, others.rows) + shape.groups) * divide_up(columns, others.columns)
        step = Step(source, pieces, blocks, others.warps, others.shared_bytes(x.dtype.itemsize), overlap=True)
    program.steps.append(step)
    return program


def left_runs(runs: int) -> int:
    """Of a tree of several, those in its left subtree."""
    return 1 << (runs - 1).bit_length() - 1


def _tree(leaves: list[tuple[int, int]], runs: int) -> str:
    """The type that sums so many runs. It takes its `leaves`, each an index and a number of runs, off the list."""
    if leaves[0][1] == runs:
        return f"Leaf<{leaves.pop(0)[0]}>"
    return f"Branch<{_tree(leaves, left_runs(runs))}, {_tree(leaves, runs - left_runs(runs))}>"


def plan_join(sizes: Sequence[int], operands: Sequence[Any]) -> Program:
    """`operands` are the sums of subtrees that have so many runs, then the bias and the output."""
    *given, bias, out = operands
    sums = [Placed(slot, each, "rc") for slot, each in enumerate(given)]
    results, (rows, columns) = _as_rows(len(sums) + 1, out, 2), sums[0].operand.shape
    count = _JOIN_COLUMNS if all(has_aligned_rows(each.operand) for each in (*sums, results)) else 1
    options = {
        "T": out.dtype,
        "kCount": count,
        "kSubtrees": len(sums),
        "Root": _tree(list(enumerate(sizes)), sum(sizes)),
    }
    pieces = [
        *(piece for each in sums for piece in tensor(each)),
        *_result(results, bias and Placed(len(sums), bias, "c")),
    ]
    source = source_with_options("segmented", "gpu.cuh", "join_subtrees", options)
    blocks = rows * divide_up(columns, 32 * _JOIN_WARPS * count)
    return Program(out.layout, len(operands), [Step(source, pieces, blocks, _JOIN_WARPS, overlap=True)])
