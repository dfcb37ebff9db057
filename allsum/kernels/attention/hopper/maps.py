"""Describes the arrays of attention to the copy engine, in the ways that corners.cuh addresses."""

import struct

from allsum.kernels.attention.invocation import cache_unit
from allsum.kernels.attention.problem import Problem
from allsum.kernels.operands import VECTOR_BYTES
from allsum.kernels.tiles.hopper.tensor_map import NO_MAP, Axis, tensor_map
from allsum.kernels.tiles.program import Piece, Placed

_NO_STRIDES = bytes(8)
_FAR = 1 << 30
_LAP_BYTES = 2**64 // _FAR


def _axis(placed: Placed, name: str) -> Axis:
    return Axis(placed.operand.shape[placed.axes.index(name)], placed.stride(name))


def _packed_map(placed: Placed, ends: Axis, box_rows: int) -> Piece:
    row_stride = placed.stride("r") or VECTOR_BYTES
    axes = Axis(_FAR, row_stride), _axis(placed, "h"), ends, Axis(_FAR + 1, _LAP_BYTES - row_stride % _LAP_BYTES)
    return tensor_map(placed, placed.operand.shape[-1], axes, box_rows)


def row_map(placed: Placed, box_rows: int) -> Piece:
    if placed.operand.dtype.itemsize > 2:  # float32 parts of a gradient are written from registers
        return NO_MAP
    if "b" in placed.axes:
        return tensor_map(placed, placed.operand.shape[-1], [_axis(placed, name) for name in "rhb"], box_rows)
    return _packed_map(placed, Axis(_axis(placed, "r").length + 1, placed.stride("r")), box_rows)


def key_map(placed: Placed, box_rows: int, problem: Problem) -> tuple[Piece, bytes]:
    """The map of keys or values, and its `CacheStrides`. Rows that are gathered need neither."""
    if not box_rows:
        return NO_MAP, _NO_STRIDES
    if problem.family != "fwd_splitkv":
        return row_map(placed, box_rows), _NO_STRIDES
    unit = cache_unit(placed.operand)
    strides = struct.pack("2i", unit.page_stride, unit.row_stride)
    return _packed_map(placed, Axis(unit.span, unit.nbytes), box_rows), strides
