"""Products: on the GPU cuBLAS, or matvec.py for one row, and on the CPU NumPy's BLAS. Or else segmented/."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from allsum.kernels.cublas import Matrix, Product
from allsum.kernels.host import Block, as_matrices, map_rows, split, widen
from allsum.kernels.matvec import plan_matvec
from allsum.kernels.operands import (
    AT_LEAST_ONE,
    NUMBER,
    VECTOR_BYTES,
    Operand,
    Result,
    Runner,
    check_linear,
    require_axes,
    require_floats,
    require_shape,
)
from allsum.kernels.operation import Operation
from allsum.kernels.segmented.functions import linear_in
from allsum.runtime.arrays import Array
from allsum.runtime.devices import call, get_gpu
from allsum.runtime.layout import merge_axes
from allsum.runtime.streams import Stream
from allsum.runtime.temporaries import scratch

_PANEL_ELEMENTS = 1 << 21  # bounds the float32 copies on the CPU, yet leaves BLAS products that it runs at full speed
_FEW_ROWS = 4  # for so few, widening the weight takes longer than multiplying by it
_WEIGHT_FIRST_ROWS = 32  # for so few, BLAS is faster with the weight on the left, even after transposing the result


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    segments: int | None = None,
    out: Array | None = None,
    stream: Stream = None,
) -> Array:
    """`x @ weight.T + bias`, for `x` of `[..., in]`, `weight` of `[out, in]` and `bias` of `[out]`.

    With `segments`, an output's bits depend only on its own operands and that number. The width is cut into so many
    equal runs, whose float32 sums combine as the ranks of an all-reduce do.
    """
    if segments is None:
        return _LINEAR((x, weight, bias), (1.0, 0.0), out, stream)
    return linear_in(AT_LEAST_ONE.number(segments, "segments"))((x, weight, bias), (), out, stream)


def gemm(
    a: Array, b: Array, *, alpha: float = 1.0, beta: float = 0.0, out: Array | None = None, stream: Stream = None
) -> Array:
    """`alpha * a @ b + beta * out`, for two matrices. With `beta=0`, what `out` held is never read."""
    return _GEMM((a, b), _factors(alpha, beta, out), out, stream)


def gemm_batched(
    a: Array, b: Array, *, alpha: float = 1.0, beta: float = 0.0, out: Array | None = None, stream: Stream = None
) -> Array:
    """`gemm` for `a` of `[..., m, k]` and `b` of `[..., k, n]`, whose leading axes are equal."""
    return _GEMM_BATCHED((a, b), _factors(alpha, beta, out), out, stream)


def _factors(alpha: float, beta: float, out: Array | None) -> tuple[float, float]:
    alpha, beta = NUMBER.number(alpha, "alpha"), NUMBER.number(beta, "beta")
    if beta and out is None:
        raise ValueError(f"beta is {beta} and out is None; expected an out to scale, or a beta of 0")
    return alpha, beta


def _check_gemm(batched: bool, a: Operand, b: Operand) -> list[Result]:
    require_floats(a, b)
    for operand in (a, b):
        require_axes(operand, 2 + batched, or_more=batched)
    require_shape(b, (*a.shape[:-2], a.shape[-1], b.shape[-1]), a)
    return [((*a.shape[:-1], b.shape[-1]), a.dtype)]


def _matrix(operand: Operand, batch_axes: int, row_major_only: bool = False) -> Matrix:
    """The transpose of `operand`, as cuBLAS sees it. The axes between the batch and the last are its rows."""
    shape, strides = operand.shape, operand.layout.strides
    batches, row_axes = (merge_axes(shape[part], strides[part]) for part in (slice(batch_axes), slice(batch_axes, -1)))
    if len(batches) <= 1 and len(row_axes) <= 1 and (batch_stride := batches[0][1] if batches else 0) >= 0:
        columns, rows = (shape[-1], strides[-1]), row_axes[0] if row_axes else (1, 0)
        for transposed in (False, True)[: 2 - row_major_only]:
            (dense, step), (other, leading) = (rows, columns) if transposed else (columns, rows)
            leading = leading if other > 1 else dense
            if (step == 1 or dense == 1) and leading >= dense:
                itemsize = operand.dtype.itemsize
                alignment = math.gcd(VECTOR_BYTES, operand.residue, leading * itemsize, batch_stride * itemsize)
                return Matrix(dense, other, leading, batch_stride, transposed, alignment)
    operand.stage()
    return _matrix(operand, batch_axes)


def _flipped(matrix: Matrix) -> Matrix:
    return dataclasses.replace(matrix, transposed=not matrix.transposed)


def _plan(a: Operand, b: Operand, bias: Operand | None, out: Operand, *, is_linear: bool) -> Runner:
    """A row-major `a @ b` is the column-major `b.T @ a.T`, so cuBLAS takes `b` first unless `out` is column-major."""
    like, batch_axes = a.layout, 0 if is_linear else len(a.shape) - 2
    gpu = get_gpu(like.gpu)
    if bias and (bias.residue or not bias.layout.contiguous):
        bias.stage()
    target = _matrix(out, batch_axes, row_major_only=bias is not None)
    zero_bytes = 0
    if a.shape[-1]:
        first, second = _matrix(b, batch_axes), _matrix(a, batch_axes)
        first = _flipped(first) if is_linear else first
        if target.transposed:
            first, second = _flipped(second), _flipped(first)
    else:  # an empty sum, which cuBLAS refuses, is a column of zeros times a row of zeros
        zero_bytes = max(target.rows, target.columns) * a.dtype.itemsize
        first = Matrix(target.rows, 1, target.rows, 0, False, a.dtype.itemsize)
        second = Matrix(1, target.columns, 1, 0, False, a.dtype.itemsize)
    product = Product(gpu, a.dtype, math.prod(a.shape[:batch_axes]), first, second, target, bias is not None)
    scratch_bytes = product.workspace_bytes + zero_bytes

    def run(stream: int, pointers: list[int], factors: Sequence[Any]) -> None:
        left, right = pointers[:2] if target.transposed else pointers[1::-1]
        rest = pointers[2] if bias else 0, pointers[-1], factors[0], factors[1]
        if not scratch_bytes:
            return product(stream, left, right, *rest, 0)
        with scratch(like, scratch_bytes + VECTOR_BYTES, stream) as memory:
            if zero_bytes:
                left = right = memory + -(-product.workspace_bytes // VECTOR_BYTES) * VECTOR_BYTES
                with gpu.current():
                    call("cuMemsetD8Async", left, 0, zero_bytes, stream)
            product(stream, left, right, *rest, memory)

    return run


def _multiply_panel(a: Block, b: Block, bias: Block | None, out: Block, alpha: float, beta: float) -> None:
    direct = out.dtype == np.float32 and not beta
    result = np.matmul(np.asarray(a, np.float32), b, out=out if direct else None)
    if alpha != 1:
        result *= alpha
    if beta:
        result += np.multiply(out, beta, dtype=np.float32)
    if bias is not None:
        result += np.asarray(bias, np.float32)
    if not direct:
        out[...] = result


@np.errstate(all="ignore")
def _multiply_on_host(a: Block, b: Block, bias: Block | None, out: Block, alpha: float, beta: float) -> None:
    if out.dtype == np.float32 and not beta:
        return _multiply_panel(a, b, bias, out, alpha, beta)
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    column_step = max(1, _PANEL_ELEMENTS // max(depth, 1))
    row_step = max(1, _PANEL_ELEMENTS // max(depth, min(columns, column_step)))
    for batch in split(a.shape[:-2], rows * depth + depth * columns + rows * columns):
        for column in range(0, columns, column_step):
            span = slice(column, column + column_step)
            panel, offsets = np.asarray(b[batch][..., span], np.float32), None if bias is None else bias[span]
            for row in range(0, rows, row_step):
                part = slice(row, row + row_step)
                _multiply_panel(a[batch][..., part, :], panel, offsets, out[batch][..., part, span], alpha, beta)


def _multiply_few_rows(x: Block, weight: Block, bias: Block | None, out: Block) -> None:
    """One matrix-vector product for each row, on a widened block of the weight that stays in cache."""
    vectors = widen(x)

    def on_block(weight: Block, out: Block, *bias: Block) -> None:
        weight = widen(weight)
        products = np.array([weight.dot(vector) for vector in vectors])  # matmul would hold the GIL for so few results
        out.T[...] = sum(map(widen, bias), products)

    map_rows(on_block, weight, out.T, *([] if bias is None else [bias]))


@np.errstate(all="ignore")
def _multiply_weight_first(x: Block, weight: Block, bias: Block | None, out: Block) -> None:
    out[...] = (weight @ x.T).T
    if bias is not None:
        out += bias


def _linear_on_host(x: Block, weight: Block, bias: Block | None, out: Block, *factors: float) -> None:
    """All rows make one matrix, since BLAS would read the weight again for each of many."""
    with as_matrices(x, out) as (x, result):
        if len(x) <= _WEIGHT_FIRST_ROWS and x.dtype == np.float32:
            _multiply_weight_first(x, weight, bias, result)
        elif len(x) <= _FEW_ROWS and x.size and weight.flags.c_contiguous:
            _multiply_few_rows(x, weight, bias, result)
        else:
            _multiply_on_host(x, weight.T, bias, result, *factors)


_LINEAR = Operation(
    ["x", "weight"],
    check_linear,
    lambda *operands: plan_matvec(*operands) or _plan(*operands, is_linear=True),
    _linear_on_host,
    optional=["bias"],
    apart=["x", "weight"],
)
_GEMM, _GEMM_BATCHED = (
    Operation(
        ["a", "b"],
        functools.partial(_check_gemm, batched),
        lambda a, b, out: _plan(a, b, None, out, is_linear=False),
        lambda a, b, out, *factors: _multiply_on_host(a, b, None, out, *factors),
        apart=["a", "b"],
        reads_outputs=True,
    )
    for batched in (False, True)
)
