"""Instances and parameters for the kernels of staging.cuh."""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from allsum.collectives.algorithms.device.operands import OperandType
from allsum.collectives.algorithms.selection import host_function, kernel_source, reduction_type
from allsum.collectives.network.actions import Fold, Piece
from allsum.collectives.requests import Span
from allsum.runtime.arrays import View
from allsum.runtime.compiler import KernelSource

_PIECES_IN_A_COPY = 32
_LONGEST_PIECE_BYTES = 1 << 30  # kernels count in 32 bits
_WIDE = 0x80

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class Task(NamedTuple):
    source: KernelSource
    parameters: bytes
    nbytes: int  # the longest run that its threads share out


def copies(array: View, pieces: Sequence[Piece], scratch: int, unpacks: bool, stopped: int = 0) -> Iterator[Task]:
    operand = OperandType.fitting([array], [piece.span for piece in pieces])
    if array[1].gpu is None and not operand.axes:
        operand = OperandType(1, 0)  # a CPU needs no alignment, so one instance serves
    call = f"CopyCall<{operand.cpp}, {_PIECES_IN_A_COPY}>"
    for start in range(0, len(pieces), _PIECES_IN_A_COPY):
        some = pieces[start : start + _PIECES_IN_A_COPY]
        table = b"".join(struct.pack("QQP", *span, scratch + offset) for span, offset in some)
        parameters = operand.pack(*array) + struct.pack(
            f"PII{24 * _PIECES_IN_A_COPY}s", stopped, len(some), unpacks, table
        )
        yield Task(source(f"copy<{call}>"), parameters, max(span.nbytes for span, _ in some))


def whole_array(array: View) -> list[Piece]:
    nbytes, step = array[1].nbytes, _LONGEST_PIECE_BYTES
    return [Piece(Span(start, min(step, nbytes - start)), start) for start in range(0, nbytes, step)]


def fold(action: Fold, bases: Sequence[int], ranks: int) -> Task:
    """`bases` has the address of each area."""
    (dtype, op), count = action.arithmetic, len(action.operands)
    capacity = max(32, 1 << (count - 1).bit_length())
    target, *operands = (bases[area] + offset for area, offset, _ in (action.target, *action.operands))
    codes = bytes(merges | _WIDE * wide for merges, wide in zip(action.merges, action.wide, strict=True))
    padding = [0] * (capacity - count)
    parameters = struct.pack(
        f"PIII{capacity}P{capacity}s", target, action.nbytes, count, action.final, *operands, *padding, codes
    )
    folding = f"Folding<{reduction_type(dtype, op)}, {ranks if op == 'avg' else 1}>"
    return Task(source(f"fold<{folding}, FoldCall<{capacity}>>"), parameters, action.nbytes)


def on_host(task: Task) -> Callable[[], object]:
    return functools.partial(_HostFunction(host_function(task.source)), task.parameters)


@functools.cache
def source(instance: str, header: str = "staging.cuh") -> KernelSource:
    return dataclasses.replace(kernel_source(instance), header=f"collectives/network/{header}")
