"""RMS normalization and its gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from allsum.kernels.host import BLOCKS_PER_THREAD, MOST_THREADS, Block, in_parallel, into, map_rows, split, widen
from allsum.kernels.operands import (
    NOT_NEGATIVE,
    Operand,
    Result,
    Runner,
    contiguous_layout,
    require_dtype,
    require_shape,
)
from allsum.kernels.operation import Operation
from allsum.kernels.rows import RowKernel, RowLaunch, Tuning, power_of_two_at_least, require_rows
from allsum.runtime.arrays import Array
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import FLOAT32
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.streams import Stream
from allsum.runtime.temporaries import scratch

_HEADER = "kernels/norm.cuh"
RMS_NORM = RowKernel(_HEADER, "RmsNorm", Tuning(8, 64, 8, 8), numbers="d", shared=1, ragged_tuning=Tuning(8, 80, 8, 4))
ADD_RMS_NORM = RowKernel(_HEADER, "AddRmsNorm", Tuning(4, 64, 8, 8), numbers="d", shared=2)
RMS_NORM_BACKWARD = RowKernel(_HEADER, "RmsNormBackward", Tuning(4, 128, 16, 16), numbers="d", persistent=True)

_SUM_THREADS = 1024  # as in sum_shares
_SUM_BLOCKS = 256  # narrow weights get narrow blocks, to reach about this many


def rms_norm(x: Array, weight: Array, eps: float = 1e-6, *, out: Array | None = None, stream: Stream = None) -> Array:
    """Scale each row of `x` to a root mean square of 1, then multiply by `weight`."""
    return _RMS_NORM((x, weight), (NOT_NEGATIVE.number(eps, "eps"),), out, stream)


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array,
    eps: float = 1e-6,
    *,
    out: Sequence[Array | None] | None = None,
    stream: Stream = None,
) -> tuple[Array, Array]:
    """`(normed, total)` in one pass, with the bits of `total = add(x, residual)` and `rms_norm(total, weight, eps)`."""
    return _ADD_RMS_NORM((x, residual, weight), (NOT_NEGATIVE.number(eps, "eps"),), out, stream)


def rms_norm_backward(
    grad_out: Array,
    x: Array,
    weight: Array,
    eps: float = 1e-6,
    *,
    out: Sequence[Array | None] | None = None,
    stream: Stream = None,
) -> tuple[Array, Array]:
    """The gradients of `x` and `weight`, given that of `rms_norm(x, weight, eps)`."""
    return _RMS_NORM_BACKWARD((grad_out, x, weight), (NOT_NEGATIVE.number(eps, "eps"),), out, stream)


def check_rows_and_weight(*operands: Operand) -> list[Result]:
    """Arrays of rows, then their weight. There is a result for each of those arrays."""
    *arrays, weight = operands
    require_rows(*arrays)
    require_dtype(weight, [arrays[0].dtype, FLOAT32], f", since {arrays[-1].name} has dtype {arrays[0].dtype}")
    require_shape(weight, arrays[0].shape[-1:], arrays[0])
    return [array.result for array in arrays]


def _check_backward(grad_out: Operand, x: Operand, weight: Operand) -> list[Result]:
    return [check_rows_and_weight(grad_out, x, weight)[0], weight.result]


def sum_shares_source(weight_type: str) -> KernelSource:
    return KernelSource(_HEADER, f"allsum::sum_shares<{weight_type}>")


def _plan_backward(grad_out: Operand, x: Operand, weight: Operand, dx: Operand, dweight: Operand) -> Runner:
    like, (width,), (stride,) = x.layout, weight.shape, dweight.layout.strides
    shares = Operand("shares", contiguous_layout(like, (math.prod(x.shape[:-1]), width), FLOAT32))
    rows = RowLaunch(RMS_NORM_BACKWARD, x, [grad_out, x, weight, dx, shares], [weight.cpp_type]) if like.size else None
    teams = rows.teams if rows else 0
    slices = min(power_of_two_at_least(teams // 4), _SUM_THREADS // max(8, power_of_two_at_least(width // _SUM_BLOCKS)))
    columns = _SUM_THREADS // max(slices, 4)
    kernel = load_kernel(sum_shares_source(weight.cpp_type), get_gpu(like.gpu))
    sum_shares = Launch(kernel, "PP3q", grid=-(-width // columns), block=(columns, max(slices, 1)), overlap=True)

    def run(stream: int, pointers: list[int], numbers: Sequence[Any]) -> None:
        with scratch(like, teams * width * FLOAT32.itemsize, stream) as memory:
            if rows:
                rows.run(stream, [*pointers[:4], memory], numbers)
            sum_shares(stream, memory, pointers[4], teams, width, stride)

    return run


def _inverse_rms(squares: Block, eps: float) -> Block:
    return 1 / np.sqrt(squares.sum(axis=-1, keepdims=True) / squares.shape[-1] + eps)


def _norm_block(weight: Block, eps: float, x: Block, out: Block) -> None:
    x = widen(x)
    work = np.square(x)
    into(out, np.multiply, np.multiply(x, _inverse_rms(work, eps), out=work), weight)


def _norm_on_host(x: Block, weight: Block, out: Block, eps: float) -> None:
    map_rows(functools.partial(_norm_block, widen(weight), eps), x, out)


def _add_norm_on_host(x: Block, residual: Block, weight: Block, normed: Block, total: Block, eps: float) -> None:
    weight = widen(weight)

    def on_block(x: Block, residual: Block, normed: Block, total: Block) -> None:
        into(total, np.add, x, residual)
        _norm_block(weight, eps, total, normed)

    map_rows(on_block, x, residual, normed, total)


def _sum_rows(matrix: Block) -> Block:
    """By halves. NumPy would add the rows one by one, and lose more with each."""
    while len(matrix) > 1:
        half = len(matrix) // 2
        folded = matrix[:half] + matrix[half : 2 * half]
        if len(matrix) % 2:
            folded[0] += matrix[-1]
        matrix = folded
    return matrix[0]


def _backward_on_host(grad_out: Block, x: Block, weight: Block, dx: Block, dweight: Block, eps: float) -> None:
    weight, width = widen(weight), len(weight)
    blocks = split(x.shape[:-1], width)
    count = min(-(-len(blocks) // BLOCKS_PER_THREAD), MOST_THREADS)  # the same on every machine, and so are the bits
    shares = np.zeros((count, width), np.float32)

    def on_share(share: int) -> None:
        for index in blocks[share::count]:
            grads, values = widen(grad_out[index]), widen(x[index])
            unit = np.square(values)
            scale = _inverse_rms(unit, eps)
            work = grads * np.multiply(values, scale, out=unit)
            shares[share] += _sum_rows(work.reshape(-1, width))
            unit *= np.multiply(work, weight, out=work).sum(axis=-1, keepdims=True) / width
            np.multiply(grads, weight, out=work)
            into(dx[index], np.multiply, np.subtract(work, unit, out=work), scale)

    in_parallel(on_share, range(count), tasks_per_thread=1)
    with np.errstate(all="ignore"):
        dweight[...] = shares.sum(axis=0)


_RMS_NORM = Operation(
    ["x", "weight"],
    check_rows_and_weight,
    lambda x, weight, out: RowLaunch(RMS_NORM, x, [x, weight, out], [weight.cpp_type]).run,
    _norm_on_host,
    apart=["weight"],
)
_ADD_RMS_NORM = Operation(
    ["x", "residual", "weight"],
    check_rows_and_weight,
    lambda *operands: RowLaunch(ADD_RMS_NORM, operands[0], operands, [operands[2].cpp_type]).run,
    _add_norm_on_host,
    outputs=2,
    apart=["weight"],
)
_RMS_NORM_BACKWARD = Operation(
    ["grad_out", "x", "weight"], _check_backward, _plan_backward, _backward_on_host, outputs=2, apart=["weight"]
)
