"""Kernels that compute each element on its own."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from allsum.kernels.host import Block, into, map_elements
from allsum.kernels.operands import (
    NUMBER,
    NUMBER_CODES,
    REALS,
    VECTOR_BYTES,
    Operand,
    Result,
    Runner,
    require_alike,
    require_single,
)
from allsum.kernels.operation import Operation
from allsum.kernels.walk import Walk
from allsum.runtime.arrays import Array
from allsum.runtime.streams import Stream

SIGMOID_SATURATES = 128.0  # as in elementwise.cuh


def silu(x: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """`x * sigmoid(x)`."""
    return _SILU((x,), (), out, stream)


def add(a: Array, b: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """`a + b`, for arrays of one shape."""
    return _ADD((a, b), (), out, stream)


def mul(a: Array, b: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """`a * b`, for arrays of one shape."""
    return _MUL((a, b), (), out, stream)


def scale(x: Array, factor: float | Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """`x * factor`, where `factor` is a number or a 0-d array."""
    array, number = NUMBER.array_or_number(factor, "factor")
    return _SCALE((x, array), (number,), out, stream)


def swiglu(gate: Array, up: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """`silu(gate) * up`, rounded once."""
    return _SWIGLU((gate, up), (), out, stream)


def silu_backward(grad_out: Array, x: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """The gradient of `x`, given that of `silu(x)`."""
    return _SILU_BACKWARD((grad_out, x), (), out, stream)


def swiglu_backward(
    grad_out: Array, gate: Array, up: Array, *, out: Sequence[Array | None] | None = None, stream: Stream = None
) -> tuple[Array, Array]:
    """The gradients of `gate` and `up`, given that of `swiglu(gate, up)`."""
    return _SWIGLU_BACKWARD((grad_out, gate, up), (), out, stream)


def _plan(operation: str, inputs: int, *arrays: Operand, number_format: str = "") -> Runner:
    first = arrays[0]
    itemsize = first.dtype.itemsize
    walk = Walk.over(first.shape, [array.layout.byte_strides for array in arrays], itemsize)
    step_bytes = math.gcd(VECTOR_BYTES, 0 if walk.flat else walk.granule_bytes, *(array.residue for array in arrays))
    arguments = [f"allsum::{operation}", first.cpp_type, step_bytes // itemsize, inputs]
    return walk.runner("elementwise", arguments, first.layout.gpu, step_bytes, number_format)


def _elementwise(
    operation: str, inputs: Sequence[str], on_block: Callable[..., None], outputs: int = 1, one_pass: bool = False
) -> Operation:
    """`operation` is a struct in elementwise.cuh, and `on_block(*inputs, *outputs)` the same in NumPy."""

    def check(*operands: Operand) -> list[Result]:
        require_alike(*operands)
        return [operands[0].result] * outputs

    on_gpu = functools.partial(_plan, operation, len(inputs))
    on_host = functools.partial(map_elements, on_block, one_pass=one_pass)
    return Operation(inputs, check, on_gpu, on_host, outputs=outputs)


def _one_plus_exp_of_minus(x: Block) -> Block:
    result = np.negative(x)
    np.exp(result, out=result)
    result += 1
    return result


def _bounded(x: Block, high: float = math.inf) -> Block:
    """`x` in float32, clamped so that no infinity meets a zero. Looking costs less than clamping."""
    x = np.asarray(x, np.float32)
    inside = x.min() >= -SIGMOID_SATURATES and (high == math.inf or x.max() <= high)
    return x if inside else np.clip(x, -SIGMOID_SATURATES, high)


def _silu_block(x: Block, out: Block) -> None:
    x = _bounded(x)
    into(out, np.divide, x, _one_plus_exp_of_minus(x))


def _swiglu_block(gate: Block, up: Block, out: Block) -> None:
    gate = _bounded(gate)
    activation = _one_plus_exp_of_minus(gate)
    into(out, np.multiply, np.divide(gate, activation, out=activation), up)


def _sigmoid_and_slope(x: Block) -> tuple[Block, Block]:
    x = _bounded(x, SIGMOID_SATURATES)
    sigmoid = _one_plus_exp_of_minus(x)
    slope = 1 - np.divide(1, sigmoid, out=sigmoid)
    slope *= x
    slope += 1
    slope *= sigmoid
    return sigmoid, slope


def _silu_backward_block(grad_out: Block, x: Block, out: Block) -> None:
    into(out, np.multiply, grad_out, _sigmoid_and_slope(x)[1])


def _swiglu_backward_block(grad_out: Block, gate: Block, up: Block, dgate: Block, dup: Block) -> None:
    gate = _bounded(gate)
    activation, slope = _sigmoid_and_slope(gate)
    activation *= gate
    into(slope, np.multiply, slope, up)
    into(slope, np.multiply, slope, grad_out)
    into(dup, np.multiply, activation, grad_out)  # every input has been read, so any output may be one of them
    dgate[...] = slope


def _check_scale(x: Operand, factor: Operand | None) -> list[Result]:
    require_alike(x)
    require_single(factor, REALS)
    return [x.result]


def _plan_scale(x: Operand, factor: Operand | None, out: Operand) -> Runner:
    run, code = _plan("Mul", 1, x, out, number_format="qqd"), NUMBER_CODES[factor.dtype] if factor else 0
    return lambda stream, pointers, numbers: run(stream, pointers[::2], (pointers[1], code, *numbers))


def _scale_on_host(x: Block, array: Block | None, out: Block, number: float) -> None:
    factor = number if array is None else float(array)
    map_elements(lambda x, out: into(out, np.multiply, x, factor), x, out, one_pass=True)


_ADD = _elementwise("Add", ["a", "b"], lambda a, b, out: into(out, np.add, a, b), one_pass=True)
_MUL = _elementwise("Mul", ["a", "b"], lambda a, b, out: into(out, np.multiply, a, b), one_pass=True)
_SILU = _elementwise("Silu", ["x"], _silu_block)
_SWIGLU = _elementwise("Swiglu", ["gate", "up"], _swiglu_block)
_SILU_BACKWARD = _elementwise("SiluBackward", ["grad_out", "x"], _silu_backward_block)
_SWIGLU_BACKWARD = _elementwise("SwigluBackward", ["grad_out", "gate", "up"], _swiglu_backward_block, outputs=2)
_SCALE = Operation(["x"], _check_scale, _plan_scale, _scale_on_host, optional=["factor"])
