"""Pick the cheapest operand type of operands.cuh that can address some arrays, and pack each array as that type."""

import dataclasses
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from allsum.collectives.requests import Columns, Span
from allsum.runtime.arrays import View
from allsum.runtime.layout import Layout, merge_axes

VECTOR_BYTES = 16
_LARGEST_GRAIN_BYTES = 8  # a packet's payload


@dataclass(frozen=True)
class OperandType:
    grain_bytes: int  # every address, stride and span is a multiple of this
    axes: int  # 0 for contiguous arrays

    @classmethod
    def fitting(cls, arrays: Iterable[View], spans: Iterable[Span]) -> "OperandType":
        multiples = [VECTOR_BYTES, *(number for span in spans if span.nbytes for number in span)]
        axes = 0
        for pointer, layout in arrays:
            if layout.size:
                *outer, (run_bytes, _) = _byte_axes(layout)
                multiples += [pointer, run_bytes, *(stride for _, stride in outer)]
                axes = max(axes, len(outer) + 1 if outer else 0)
        grain_bytes = math.gcd(*multiples)
        return cls(min(grain_bytes, _LARGEST_GRAIN_BYTES) if axes else grain_bytes, axes)

    @property
    def cpp(self) -> str:
        grain = f"uint{8 * self.grain_bytes}"
        if self.axes:
            return f"Strided<{grain}, {self.axes}>"
        return "Aligned" if self.grain_bytes == VECTOR_BYTES else f"Ragged<{grain}>"

    def pack(self, pointer: int, layout: Layout) -> bytes:
        if not self.axes:
            return struct.pack("P", pointer)
        *outer, (run_bytes, _) = _byte_axes(layout)
        axes = [(1, 0)] * self.axes + outer + [(run_bytes // self.grain_bytes, self.grain_bytes)]
        return struct.pack("P" + "Qq" * self.axes, pointer, *(value for axis in axes[-self.axes :] for value in axis))


def for_output(array: View, spans: Iterable[Span], columns: Columns | None) -> tuple[str, bytes]:
    """The type and the bytes of an output that may keep only some `columns` of what is stored in it."""
    if columns is None:
        operand = OperandType.fitting([array], spans)
        return operand.cpp, operand.pack(*array)
    grain_bytes, axes = dataclasses.astuple(OperandType.fitting([array], ()))
    operand = OperandType(math.gcd(grain_bytes, _LARGEST_GRAIN_BYTES, *columns), max(axes, 1))
    in_grains = struct.pack("QQQ", *(nbytes // operand.grain_bytes for nbytes in columns))
    return operand.cpp.replace("Strided", "Columns"), operand.pack(*array) + in_grains


def _byte_axes(layout: Layout) -> list[tuple[int, int]]:
    """The array's axes, of which the last is a contiguous run of bytes."""
    axes = merge_axes((*layout.shape, layout.dtype.itemsize), (*layout.byte_strides, 1))
    return axes if axes and axes[-1][1] == 1 else [*axes, (1, 1)]
