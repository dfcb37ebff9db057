"""`linear` with `segments`, its two halves for products across ranks, and `grouped_linear`: their checks and plans."""

import functools
import math
from typing import Any

import numpy as np

from allsum.kernels.host import Block, as_matrices
from allsum.kernels.operands import (
    AT_LEAST_ONE,
    Operand,
    Result,
    Runner,
    check_linear,
    require_axes,
    require_dtype,
    require_floats,
    require_shape,
)
from allsum.kernels.operation import MOST_PLANS, Operation
from allsum.kernels.segmented import cpu, gpu
from allsum.runtime.arrays import Array
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import FLOAT32, INT32, DType
from allsum.runtime.libraries import Shape
from allsum.runtime.streams import Stream

_MOST_SUGGESTIONS = 8


def grouped_linear(
    x: Array, weights: Array, offsets: Array, *, segments: int = 1, out: Array | None = None, stream: Stream = None
) -> Array:
    """`linear` of the rows of `x` from `offsets[g]` up to `offsets[g + 1]` and `weights[g]`, for each `g`.

    `weights` is `[groups, out, in]`, and `offsets` is int32 and starts at 0. Rows past the last are not touched.
    """
    return _grouped_linear(AT_LEAST_ONE.number(segments, "segments"))((x, weights, offsets), (), out, stream)


def divisors(width: int) -> list[int]:
    small = [count for count in range(1, math.isqrt(width) + 1) if width % count == 0]
    return sorted({*small, *(width // count for count in small)})


def suggested_segments(width: int, segments: int) -> list[int]:
    """The divisors of `width` that are nearest to `segments`."""
    nearest = sorted(divisors(width) or [1], key=lambda count: abs(math.log(count) - math.log(segments)))
    return sorted(nearest[:_MOST_SUGGESTIONS])


def require_runs(x: Operand, segments: int) -> None:
    if (width := x.shape[-1]) % segments:
        raise ValueError(
            f"segments is {segments}, which does not divide the width {width} of {x.name}; "
            f"these would: {', '.join(map(str, suggested_segments(width, segments)))}"
        )


def _on_gpu(segments: int, persistent: bool, *operands: Any) -> Runner:
    device = get_gpu(operands[0].layout.gpu)
    return gpu.plan_product(operands, segments, device.arch, device.multiprocessors, persistent=persistent).load()


@functools.lru_cache(MOST_PLANS)
def linear_in(segments: int, *, rounds: bool = True, persistent: bool = True, shape: Shape | None = None) -> Operation:
    """Unless it `rounds`, the result is float32. With `shape`, it has other leading axes than `x`."""

    def check(x: Operand, weight: Operand, bias: Operand | None) -> list[Result]:
        [(usual, dtype)] = check_linear(x, weight, bias)
        require_runs(x, segments)
        return [(shape or usual, dtype if rounds else FLOAT32)]

    def on_host(x: Block, weight: Block, bias: Block | None, out: Block) -> None:
        with as_matrices(x, out) as (rows, result):
            cpu.multiply(rows, weight, bias, result, segments)

    names, plan = ["x", "weight"], functools.partial(cpu.plan_linear, segments)
    on_gpu = functools.partial(_on_gpu, segments, persistent)
    return Operation(names, check, on_gpu, on_host, optional=["bias"], apart=names, plan_on_host=plan)


@functools.lru_cache(MOST_PLANS)
def join_subtrees(sizes: tuple[int, ...], shape: Shape, dtype: DType) -> Operation:
    """Finishes a product. It takes the float32 matrices of subtrees that have so many runs, from left to right."""

    def on_host(*arrays: Any) -> None:
        *sums, bias, out = arrays
        with as_matrices(out, out) as (_, result):
            cpu.combine(list(zip(sums, sizes, strict=True)), bias, result)

    def on_gpu(*operands: Operand | None) -> Runner:
        return gpu.plan_join(sizes, operands).load()

    names = [f"sums[{index}]" for index in range(len(sizes))]
    return Operation(names, lambda *_: [(shape, dtype)], on_gpu, on_host, optional=["bias"])


@functools.lru_cache(MOST_PLANS)
def _grouped_linear(segments: int) -> Operation:
    def check(x: Operand, weights: Operand, offsets: Operand) -> list[Result]:
        require_floats(x, weights)
        require_axes(x, 2)
        require_axes(weights, 3)
        require_shape(weights, (*weights.shape[:2], x.shape[1]), x)
        require_dtype(offsets, [INT32])
        require_shape(offsets, (weights.shape[0] + 1,), weights)
        require_runs(x, segments)
        return [((x.shape[0], weights.shape[1]), x.dtype)]

    def on_host(x: Block, weights: Block, offsets: Block, out: Block) -> None:
        offsets = np.array(offsets)  # the kernel must see what was checked
        if offsets[0] != 0 or offsets[-1] > len(x) or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"offsets is {offsets}; expected them to start at 0 and rise to at most {len(x)} rows")
        cpu.multiply(x, weights, None, out, segments, offsets)

    names = ["x", "weights", "offsets"]
    return Operation(names, check, functools.partial(_on_gpu, segments, True), on_host, apart=names, reads_outputs=True)
