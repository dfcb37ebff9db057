"""One rank's memory and stream: inputs that differ by rank and position, and a count of wrong outputs.

Inputs repeat after a prime number of elements. So the reference of one period, from `allsum.validation`, checks an
array of any length where it lies, and data that lands a power of two from its place is still wrong.
"""

import functools
import time
from typing import Any

import numpy as np

from allsum.bench.collectives.cases import Case
from allsum.bench.timing import wait_for
from allsum.runtime.arrays import Array, view
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import NUMBERS
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.libraries import import_cupy
from allsum.runtime.streams import Stream
from allsum.validation import rank_input, reference_all_reduce

PERIOD = 65521
POISON = 0xA5
FILL = KernelSource("bench/collectives/patterns.cuh", "allsum::apply_pattern<allsum::Action::kFill>")
COMPARE = KernelSource("bench/collectives/patterns.cuh", "allsum::apply_pattern<allsum::Action::kCompare>")
DELAY = KernelSource("bench/collectives/patterns.cuh", "allsum::delay")

_LATE_MICROSECONDS = 1000  # longer than a small call, so that the other ranks have done all they can


@functools.lru_cache(maxsize=4)
def pattern_table(ranks: int, dtype: str, op: str | None) -> np.ndarray[Any, Any]:
    """One period of each rank's input and, last, of their reduction, as unsigned words."""
    element = NUMBERS[dtype]
    inputs = [rank_input(rank, PERIOD, dtype) for rank in range(ranks)]
    # Other libraries keep partial results in the dtype, so those must not overflow.
    if op == "prod" and element.kind == "float":
        wide = [values.astype(np.float64) for values in inputs]
        inputs = [np.copysign(np.abs(values) ** (1 / ranks), values).astype(element.numpy) for values in wide]
    elif op == "avg" and element.kind in ("signed", "unsigned"):
        inputs = [values >> (ranks - 1).bit_length() for values in inputs]
    if op:
        inputs.append(reference_all_reduce(inputs, op))
    return np.stack(inputs).view(f"u{min(element.itemsize, 8)}")


def _place(case: Case, start: int) -> tuple[np.ndarray[Any, Any], int]:
    """The table of a case, and the word of a row at which element `start` begins."""
    table = pattern_table(case.ranks, case.dtype, case.op)
    return table, start % PERIOD * (table.shape[1] // PERIOD)


class HostPatterns:
    """Arrays here are flat bytes. `source` is a rank or `REDUCED`, and `start` counts elements into its pattern."""

    stream: Stream = None

    def __init__(self) -> None:
        self._wrong = 0

    def allocate(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def poison(self, memory: Array) -> None:
        memory.fill(POISON)

    def fill(self, memory: Array, case: Case, source: int, start: int) -> None:
        for words, expected in self._periods(memory, case, source, start):
            words[:] = expected

    def compare(self, memory: Array, case: Case, source: int, start: int, slack: int) -> None:
        for words, expected in self._periods(memory, case, source, start):
            if not np.array_equal(words, expected):
                self._wrong += int(np.count_nonzero(np.maximum(words, expected) - np.minimum(words, expected) > slack))

    def take_wrong(self) -> int:
        """How many elements `compare` found wrong since the last call."""
        wrong, self._wrong = self._wrong, 0
        return wrong

    def be_late(self) -> None:
        time.sleep(_LATE_MICROSECONDS / 1e6)

    def wait(self) -> None:
        """Host work has finished when it returns."""

    def _periods(self, memory: Array, case: Case, source: int, start: int) -> list[tuple[Array, Array]]:
        table, phase = _place(case, start)
        period, words = np.roll(table[source], -phase), memory.view(table.dtype)
        pieces = [words[first : first + period.size] for first in range(0, words.size, period.size)]
        return [(piece, period[: piece.size]) for piece in pieces]


class GpuPatterns:
    """The same on the calling thread's GPU. All work goes to `stream`."""

    def __init__(self, gpu_index: int) -> None:
        self._cupy = import_cupy()
        gpu = get_gpu(gpu_index)
        self.stream: Stream = self._cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self._fill, self._compare = (
            Launch(load_kernel(source, gpu), "PqPqqqQP", grid=4 * gpu.multiprocessors, block=256)
            for source in (FILL, COMPARE)
        )
        self._delay = Launch(load_kernel(DELAY, gpu), "q", grid=1, block=1)
        self._wrong = self._cupy.zeros(1, np.uint64)
        self._host_table: object = None
        self._table: Array = None

    def allocate(self, nbytes: int) -> Array:
        return self._cupy.empty(nbytes, np.uint8)

    def poison(self, memory: Array) -> None:
        memory.data.memset_async(POISON, memory.nbytes, self.stream)

    def fill(self, memory: Array, case: Case, source: int, start: int) -> None:
        self._fill(self.stream.ptr, *self._fields(memory, case, source, start), 0, 0)

    def compare(self, memory: Array, case: Case, source: int, start: int, slack: int) -> None:
        self._compare(self.stream.ptr, *self._fields(memory, case, source, start), slack, self._wrong.data.ptr)

    def take_wrong(self) -> int:
        self.wait()
        wrong = int(self._wrong.get()[0])
        self._wrong.data.memset_async(0, self._wrong.nbytes, self.stream)
        return wrong

    def be_late(self) -> None:
        self._delay(self.stream.ptr, _LATE_MICROSECONDS)

    def wait(self) -> None:
        wait_for([self.stream.ptr])

    def _fields(self, memory: Array, case: Case, source: int, start: int) -> tuple[int, ...]:
        table, phase = _place(case, start)
        if table is not self._host_table:
            self._host_table, self._table = table, self.allocate(table.nbytes).view(table.dtype).reshape(table.shape)
            self._table.set(table, self.stream)
        row = self._table.data.ptr + source % len(table) * table.strides[0]
        return view(memory, "memory")[0], memory.nbytes // table.itemsize, row, table.shape[1], phase, table.itemsize
