"""The copies that let every kernel take any layout."""

import contextlib
import math
from collections.abc import Container, Sequence
from typing import Any

from allsum.kernels.operands import VECTOR_BYTES, Operand, Runner
from allsum.kernels.walk import Walk
from allsum.runtime.layout import Layout
from allsum.runtime.temporaries import scratch


def _plan_copy(source: Layout, target: Layout) -> Runner:
    """Copy in the widest words that the strides and the pointers of each call allow."""
    shape = (*source.shape, source.dtype.itemsize)
    walk = Walk.over(shape, [(*source.byte_strides, 1), (*target.byte_strides, 1)], 1)
    runners: dict[int, Runner] = {}

    def run(stream: int, pointers: list[int], numbers: Sequence[Any]) -> None:
        word_bytes = math.gcd(VECTOR_BYTES, walk.granule_bytes, *pointers)
        if word_bytes not in runners:
            runners[word_bytes] = walk.runner("copy", [word_bytes], source.gpu, word_bytes)
        runners[word_bytes](stream, pointers, numbers)

    return run


def with_staging(
    run: Runner, operands: Sequence[Operand | None], *, read: Container[int], written: Container[int]
) -> Runner:
    """Surround `run` with copies to and from a temporary for each staged operand."""
    staged = [
        (
            index,
            operand.layout,
            index in read and _plan_copy(operand.original, operand.layout),
            index in written and _plan_copy(operand.layout, operand.original),
        )
        for index, operand in enumerate(operands)
        if operand and operand.original and operand.layout.size
    ]

    def run_staged(stream: int, pointers: list[int], numbers: Sequence[Any]) -> None:
        with contextlib.ExitStack() as temporaries:
            used = list(pointers)
            for index, layout, copy_in, _ in staged:
                used[index] = temporaries.enter_context(scratch(layout, layout.nbytes, stream))
                if copy_in:
                    copy_in(stream, [pointers[index], used[index]], ())
            run(stream, used, numbers)
            for index, _, _, copy_out in staged:
                if copy_out:
                    copy_out(stream, [used[index], pointers[index]], ())

    return run_staged if staged else run
