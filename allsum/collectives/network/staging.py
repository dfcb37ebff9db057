"""Instances and parameters for the kernels of staging.cuh."""

import dataclasses
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from allsum.collectives.algorithms.device.operands import OperandType
from allsum.collectives.algorithms.selection import kernel_source, reduction_type
from allsum.collectives.network.schedule import Fold, Piece
from allsum.collectives.requests import Span
from allsum.runtime.arrays import View
from allsum.runtime.compiler import KernelSource
from allsum.runtime.dtypes import DType

_PIECES_IN_A_COPY = 32
_LONGEST_PIECE_BYTES = 1 << 30  # kernels count in 32 bits
_WIDE = 0x80


class Task(NamedTuple):
    source: KernelSource
    parameters: bytes
    nbytes: int  # the longest run that its threads share out


def copies(array: View, pieces: Sequence[Piece], scratch: int, unpacks: bool) -> Iterator[Task]:
    operand = OperandType.fitting([array], [piece.span for piece in pieces])
    if array[1].gpu is None and not operand.axes:
        operand = OperandType(1, 0)  # a CPU needs no alignment, so one instance serves
    call = f"CopyCall<{operand.cpp}, {_PIECES_IN_A_COPY}>"
    for start in range(0, len(pieces), _PIECES_IN_A_COPY):
        some = pieces[start : start + _PIECES_IN_A_COPY]
        table = b"".join(struct.pack("QQP", *span, scratch + offset) for span, offset in some)
        parameters = operand.pack(*array) + struct.pack(f"II{24 * _PIECES_IN_A_COPY}s", len(some), unpacks, table)
        yield Task(_source(f"copy<{call}>"), parameters, max(span.nbytes for span, _ in some))


def whole_array(array: View) -> list[Piece]:
    nbytes, step = array[1].nbytes, _LONGEST_PIECE_BYTES
    return [Piece(Span(start, min(step, nbytes - start)), start) for start in range(0, nbytes, step)]


def fold(stage: Fold, scratch: int, dtype: DType, op: str, ranks: int) -> Task:
    capacity = max(64, 1 << (ranks - 1).bit_length())
    codes = bytes(merges | _WIDE * wide for merges, wide in zip(stage.merges, stage.wide, strict=True))
    places = scratch + stage.first, stage.stride, scratch + stage.own, scratch + stage.target
    parameters = struct.pack(
        f"PQPPIIiI{capacity}s", *places, stage.nbytes, len(codes), stage.own_index, stage.final, codes
    )
    call = f"FoldCall<{capacity}>"
    folding = f"Folding<{reduction_type(dtype, op)}, {ranks if op == 'avg' else 1}>"
    return Task(_source(f"fold<{folding}, {call}>"), parameters, stage.nbytes)


def _source(instance: str) -> KernelSource:
    return dataclasses.replace(kernel_source(instance), header="collectives/network/staging.cuh")
