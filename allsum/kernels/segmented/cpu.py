"""Launches cpu.cuh on NumPy arrays of any strides."""

import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from allsum import settings
from allsum.kernels.host import Block
from allsum.kernels.operands import Operand, Runner
from allsum.launch.binding import this_machine
from allsum.runtime.arrays import view
from allsum.runtime.compiler import compile_for_host
from allsum.runtime.layout import merge_axes

CHUNK = 64  # zeros that follow a run's last product change no bit, and nor do whole chunks of them before its first

SOURCE = """
#include "kernels/segmented/cpu.cuh"
using namespace allsum; using namespace allsum::segmented;
extern "C" void run_multiply(const Product* product) {{ multiply<{dtype}>(*product); }}
extern "C" void run_combine(const Output* output, const Subtree* subtrees, int count, int64 segments) {{
  combine<{dtype}>(*output, subtrees, count, segments);
}}
"""
FLAGS = "-march=native", "-shared", "-fPIC", "-pthread"
_OUTPUT, _PRODUCT = struct.Struct("11q"), struct.Struct("24q")
_NULL = (0, 0, 0, 0)


@functools.cache
def load(dtype: np.dtype[Any]) -> ctypes.CDLL:
    return ctypes.CDLL(str(compile_for_host(SOURCE.format(dtype=dtype.name), FLAGS)))


@functools.cache
def _quota() -> int:
    return this_machine().quota()


def threads() -> int:
    return min(settings.most_host_threads() or _quota(), len(os.sched_getaffinity(0)))


def _matrix(array: Block | None) -> tuple[int, ...]:
    """Axes that are missing have a stride of 0."""
    return _NULL if array is None else (view(array, "array")[0], *(0, 0, *array.strides)[-3:])


def _output(bias: Block | None, out: Block) -> tuple[int, ...]:
    return *_matrix(bias), *_matrix(out), *out.shape[-2:], out.itemsize == 4


def multiply(
    x: Block, weight: Block, bias: Block | None, out: Block, segments: int, offsets: Block | None = None
) -> None:
    """For matrices, or stacks of them. With `offsets`, only `weight` is a stack. A float32 `out` is not rounded."""
    groups = len(weight) if weight.ndim == 3 else 1
    sizes = _matrix(offsets)[0], groups, x.shape[-1], segments if x.size else 1, threads()
    load(x.dtype).run_multiply(_PRODUCT.pack(*_output(bias, out), *_matrix(x), *_matrix(weight), *sizes))


def plan_linear(segments: int, x: Operand, weight: Operand, bias: Operand | None, out: Operand) -> Runner | None:
    """`multiply` with all but the addresses prepared. None if the leading axes need more than one stride."""
    x_rows, out_rows = (merge_axes(each.shape[:-1], each.layout.byte_strides[:-1]) or [(1, 0)] for each in (x, out))
    if len(x_rows) > 1 or len(out_rows) > 1 or not x.layout.size:
        return None
    (rows, x_step), (_, out_step), (columns, depth) = *x_rows, *out_rows, weight.shape
    after_bias = 0, 0, bias.layout.byte_strides[0] if bias else 0
    after_out = 0, out_step, out.layout.byte_strides[-1], rows, columns, out.dtype.itemsize == 4
    after_x = 0, x_step, x.layout.byte_strides[-1]
    after_weight = 0, *weight.layout.byte_strides, 0, 1, depth, segments, threads()
    kernel = load(x.dtype.numpy).run_multiply
    return lambda _, at, __: kernel(
        _PRODUCT.pack(at[2], *after_bias, at[3], *after_out, at[0], *after_x, at[1], *after_weight)
    )


def combine(subtrees: Sequence[tuple[Block, int]], bias: Block | None, out: Block) -> None:
    """Finish a product from the float32 sums of its subtrees, each with its number of runs, from left to right."""
    table = b"".join(struct.pack("5q", *_matrix(sums), runs) for sums, runs in subtrees)
    segments = ctypes.c_int64(sum(runs for _, runs in subtrees))
    load(out.dtype).run_combine(_OUTPUT.pack(*_output(bias, out)), table, len(subtrees), segments)
