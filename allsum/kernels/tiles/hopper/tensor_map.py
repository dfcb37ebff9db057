"""The descriptions from which the copy engine loads tiles: `TensorMap` in primitives.cuh."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

from allsum.errors import AllsumError
from allsum.kernels.operands import VECTOR_BYTES
from allsum.kernels.tiles.program import Piece, Placed, Varying
from allsum.runtime.devices import driver_library, error_name, get_gpu

ARCH = "sm_90a"
GROUP_ROWS = 64  # that four warps multiply together
PANEL_BYTES = 128  # the width of the swizzle
NO_MAP = bytes(128)

_MAP_ALIGNMENT = 64
_DATA_TYPES = {1: 0, 2: 1}  # by size: uint8 and uint16
_NO_INTERLEAVE, _SWIZZLE_128_BYTES, _L2_PROMOTION_128_BYTES, _FILL_ZEROS = 0, 3, 2, 0
_REMEMBERED_POINTERS = 256  # allocators hand out the same few again and again


class Axis(NamedTuple):
    length: int = 1
    stride_bytes: int = 0


def tensor_map(placed: Placed, columns: int, axes: Sequence[Axis], box_rows: int) -> Piece:
    """Boxes of one panel by `box_rows`. `axes` are the rows, and up to three more."""
    itemsize, axes = placed.operand.dtype.itemsize, [*axes, Axis(), Axis(), Axis()][:4]
    geometry = (
        (ctypes.c_uint64 * 5)(columns, *(axis.length for axis in axes)),
        (ctypes.c_uint64 * 4)(*(axis.stride_bytes or VECTOR_BYTES for axis in axes)),
        (ctypes.c_uint32 * 5)(PANEL_BYTES // itemsize, box_rows, 1, 1, 1),
        (ctypes.c_uint32 * 5)(1, 1, 1, 1, 1),
    )
    slot, gpu = placed.slot, placed.operand.layout.gpu

    @functools.lru_cache(_REMEMBERED_POINTERS)
    def encode(pointer: int) -> tuple[bytes]:
        assert gpu is not None
        room = ctypes.create_string_buffer(len(NO_MAP) + _MAP_ALIGNMENT)
        start = -ctypes.addressof(room) % _MAP_ALIGNMENT
        modes = _NO_INTERLEAVE, _SWIZZLE_128_BYTES, _L2_PROMOTION_128_BYTES, _FILL_ZEROS
        array = _DATA_TYPES[itemsize], 5, ctypes.c_void_p(pointer), *geometry
        with get_gpu(gpu).current():
            if status := driver_library().cuTensorMapEncodeTiled(ctypes.byref(room, start), *array, *modes):
                raise AllsumError(f"describing {placed.operand.name} to the GPU failed with {error_name(status)}")
        return (room.raw[start : start + len(NO_MAP)],)

    return Varying(f"{len(NO_MAP)}s", lambda pointers, numbers: encode(pointers[slot]))
