"""Combining partial softmaxes: of attention over disjoint sets of keys, and of a row taken block by block."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from allsum.kernels.attention.config import BLOCK_SIZE
from allsum.kernels.attention.cpu import RunningSoftmax
from allsum.kernels.attention.problem import MOST_HEAD_DIM
from allsum.kernels.operands import (
    FLOATS,
    Operand,
    Result,
    Runner,
    divide_up,
    require_alike,
    require_dtype,
    require_shape,
)
from allsum.kernels.operation import Operation
from allsum.kernels.probabilities import softmax
from allsum.kernels.tiles.program import Placed, Program, Step, cpp_value, tensor
from allsum.runtime.arrays import Array, view
from allsum.runtime.compiler import KernelSource
from allsum.runtime.dtypes import FLOAT32
from allsum.runtime.streams import Stream

MOST_PARTS = 256  # their pointers and strides are arguments of one kernel
_WARPS = 4  # kMergeWarps
_MANY_PARTS = 12


def merge_step(outputs: Sequence[Placed], lses: Sequence[Placed], output: Placed, lse: Placed | None) -> Step:
    """Merge parts that are listed, or stacked along a "p" axis, or both. Without `lses`, add them."""
    first = outputs[0]
    sizes = dict(zip(first.axes, first.operand.shape, strict=True))
    batch, heads, rows, width, parts = (sizes.get(axis, 1) for axis in "bhrcp")
    part_lanes = 4 if parts > _MANY_PARTS else 1
    arguments = (first.operand.cpp_type, output.operand.cpp_type, width, len(outputs), part_lanes, bool(lses))
    expression = f"allsum::attention::merge<{', '.join(map(cpp_value, arguments))}>"
    tensors = (output, lse, *outputs, *lses, *[None] * (len(outputs) - len(lses)))
    pieces = [*(piece for placed in tensors for piece in tensor(placed)), struct.pack("4i", batch, heads, rows, parts)]
    warps_per_row = divide_up(width, 32 // part_lanes) if part_lanes > 1 else 1
    blocks = divide_up(batch * heads * rows * warps_per_row, _WARPS)
    return Step(KernelSource("kernels/attention/merge.cuh", expression), pieces, blocks, _WARPS, overlap=True)


def _halves(items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _check_parts(*operands: Operand) -> list[Result]:
    outputs, lses = _halves(operands)
    require_alike(*outputs)
    shape = outputs[0].shape
    if len(shape) not in (3, 4) or not 1 <= shape[-1] <= MOST_HEAD_DIM:
        raise ValueError(
            f"outputs[0] has shape {shape}; expected [batch, heads, seq, dim] or [tokens, heads, dim], "
            f"with dim from 1 to {MOST_HEAD_DIM}"
        )
    for lse in lses:
        require_dtype(lse, [FLOAT32])
        require_shape(lse, shape[:3] if len(shape) == 4 else shape[1::-1], outputs[0])
    return [outputs[0].result, lses[0].result]


def plan_merge(*operands: Operand) -> Program:
    row_axes, lse_axes = ("bhrc", "bhr") if len(operands[0].shape) == 4 else ("rhc", "hr")
    *parts, output, lse = (
        Placed(slot, operand, row_axes if len(operand.shape) == len(row_axes) else lse_axes)
        for slot, operand in enumerate(operands)
    )
    return Program(operands[0].layout, len(operands), [merge_step(*_halves(parts), output, lse)])


def _merge_on_gpu(*operands: Operand) -> Runner:
    return plan_merge(*operands).load()


@np.errstate(all="ignore")
def _merge_on_host(*arrays: Any) -> None:
    *parts, output, lse = arrays
    outputs, lses = _halves(parts)
    running = RunningSoftmax()
    weights = np.stack(lses, axis=-1)
    running.weigh(weights)
    weights *= running.normaliser()
    total = np.zeros(output.shape, np.float32)
    for part, weight in zip(outputs, np.moveaxis(weights, -1, 0), strict=True):
        weight = (weight if output.ndim == 4 else weight.T)[..., None]
        total += np.where(weight == 0, 0, weight * part.astype(np.float32))
    output[...], lse[...] = total, running.lse()


@functools.lru_cache(MOST_PARTS)
def _merge_operation(count: int) -> Operation:
    names = [f"{kind}[{index}]" for kind in ("outputs", "lses") for index in range(count)]
    return Operation(names, _check_parts, _merge_on_gpu, _merge_on_host, outputs=2)


def merge_attention(
    outputs: Sequence[Array], lses: Sequence[Array], *, out: tuple[Array, Array] | None = None, stream: Stream = None
) -> tuple[Array, Array]:
    """`(output, lse)` of attention over all keys, from those of the same queries over disjoint sets of the keys.

    The parts come in lists, or stacked along a new first axis. `out` may be one of the parts.
    """
    outputs, lses = tuple(outputs), tuple(lses)
    if not 1 <= len(outputs) == len(lses) <= MOST_PARTS:
        raise ValueError(f"there are {len(outputs)} outputs and {len(lses)} lses; expected 1 to {MOST_PARTS} of each")
    return _merge_operation(len(outputs))((*outputs, *lses), (), out, stream)


def _check_rows(x: Operand) -> list[Result]:
    require_dtype(x, FLOATS)
    return [x.result]


@np.errstate(all="ignore")
def _online_softmax_on_host(x: Any, out: Any, block_size: int) -> None:
    x, out = np.atleast_1d(x, out)
    blocks = [np.s_[..., start : start + block_size] for start in range(0, x.shape[-1], block_size)]
    running = RunningSoftmax()
    for block in blocks:
        running.weigh(x[block].astype(np.float32))
    for block in blocks:
        out[block] = np.exp(x[block].astype(np.float32) - running.base) * running.normaliser()


def _no_gpu_plan(*operands: Operand) -> Runner:
    raise AssertionError("GPU rows go to softmax")


_ONLINE_SOFTMAX = Operation(["x"], _check_rows, _no_gpu_plan, _online_softmax_on_host)


def online_softmax(x: Array, block_size: int = 128, *, out: Array | None = None, stream: Stream = None) -> Array:
    """Softmax along the last axis, from a running maximum and sum. `block_size` changes only rounding.

    A GPU runs the kernel of `softmax`, which picks its own blocks.
    """
    block_size = BLOCK_SIZE.number(block_size, "block_size")
    if view(x, "x")[1].gpu is not None:
        return softmax(x, out=out, stream=stream)
    return _ONLINE_SOFTMAX((x,), (block_size,), out, stream)
