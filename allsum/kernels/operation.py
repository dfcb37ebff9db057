"""The plan of a kernel call, made once for each set of layouts. csrc/operation.hpp finds and runs it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from allsum.kernels.operands import VECTOR_BYTES, Operand, Result, Runner, contiguous_layout, require_one_device
from allsum.kernels.staging import with_staging
from allsum.runtime import call_path
from allsum.runtime.arrays import Array, as_numpy, new_array, require_output, view
from allsum.runtime.layout import Layout, overlaps, same_elements
from allsum.runtime.streams import Stream

MOST_PLANS = 1024  # for each operation; bounds the memory of programs whose shapes never repeat

Arrays = tuple[Array, ...]


class _Hazard(NamedTuple):
    """An output and another operand may meet if the second's address minus the first's lies between two bounds."""

    output: int
    other: int
    low: int
    high: int
    may_coincide: bool  # at one address, the output takes the other's place element by element


class _Allocation(NamedTuple):
    """An output that the caller did not give."""

    output: int
    allocate: Callable[[], Array]
    allocate_for_stream: Callable[[Stream], Array]


@dataclass(frozen=True)
class _Plan:
    allocations: tuple[_Allocation, ...]
    address_of: Callable[[Array], int]
    hazards: tuple[_Hazard, ...]
    run: Runner | None  # None where `on_host` computes, and when there is nothing to compute
    current_stream: Callable[[], Any] | None
    is_empty: bool


class Operation(call_path.Operation):
    """One public function, from three parts. Each takes the inputs in order, with None for an absent one.

    `check(*inputs)` refuses bad operands and returns the shape and dtype of each result. `on_gpu(*inputs, *outputs)`
    returns a `Runner`. Both see `Operand`s, once for each set of layouts. `on_host(*inputs, *outputs, *numbers)`
    computes on NumPy arrays. `plan_on_host` is like `on_gpu`, for a compiled kernel on the CPU. It returns None for
    layouts that it leaves to `on_host`.

    An output may be the very elements of an input, unless `apart` names that input. Any other overlap goes through
    a temporary, which starts as a copy of the output with `reads_outputs`.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        check: Callable[..., Sequence[Result]],
        on_gpu: Callable[..., Runner],
        on_host: Callable[..., None],
        *,
        optional: Sequence[str] = (),
        outputs: int = 1,
        apart: Sequence[str] = (),
        reads_outputs: bool = False,
        plan_on_host: Callable[..., Runner | None] = lambda *_: None,
    ) -> None:
        output_names = ["out"] if outputs == 1 else [f"out[{index}]" for index in range(outputs)]
        self._names = (*inputs, *optional, *output_names)
        self._required, self._inputs, self._outputs = len(inputs), len(inputs) + len(optional), outputs
        self._check, self._on_gpu, self._on_host = check, on_gpu, on_host
        self._replaceable = {index for index, name in enumerate(inputs) if name not in apart}
        self._reads_outputs, self._plan_on_host = reads_outputs, plan_on_host
        super().__init__(self._names, outputs, MOST_PLANS)

    def split_outputs(self, out: Any) -> Arrays:
        if not isinstance(out, tuple | list):
            raise TypeError(f"out is a {type(out).__name__}; expected a tuple of {self._outputs} arrays")
        if len(out) != self._outputs:
            raise ValueError(f"out holds {len(out)} arrays; expected {self._outputs}")
        return tuple(out)

    def find_detours(self, arrays: Arrays) -> tuple[int, ...]:
        """The outputs that go through a temporary, since writing them could change an input before it is read."""
        views = {index: view(array, self._names[index]) for index, array in enumerate(arrays) if array is not None}
        detours = set()
        for output, other in ((i, j) for i in views for j in views if i >= self._inputs and j < i):
            pair = *views[output], *views[other]
            if (other in self._replaceable and same_elements(*pair)) or not overlaps(*pair):
                continue
            if other >= self._inputs:
                names = f"{self._names[other]} and {self._names[output]}"
                raise ValueError(f"{names} share memory; expected separate arrays")
            detours.add(output)
        return tuple(sorted(detours))

    def make_plan(self, arrays: Arrays, detours: tuple[int, ...]) -> _Plan:
        operands: list[Any] = list(map(_operand, self._names, arrays))
        if None in operands[: self._required]:
            raise TypeError(f"{self._names[operands.index(None)]} is None; expected an array")
        layouts, first = [operand and operand.layout for operand in operands], operands[0].layout
        require_one_device(*filter(None, operands[: self._inputs]))
        results = self._check(*operands[: self._inputs])

        library, allocations, hazards = first.library, [], []
        for index, result in enumerate(results, self._inputs):
            if layouts[index]:
                require_output(layouts[index], self._names[index], *result, first.gpu)
                hazards += self._hazards(index, layouts)
            else:
                for_stream = functools.partial(new_array, first, *result)
                allocations.append(_Allocation(index, library.allocator(*result, first.gpu), for_stream))
                operands[index] = Operand(self._names[index], contiguous_layout(first, *result))
        is_empty = not any(math.prod(shape) for shape, _ in results)
        run = current_stream = None
        if first.gpu is not None and not is_empty:
            run, current_stream = self._plan_on_gpu(operands, detours), library.stream_reader(first.gpu)
        elif not (is_empty or detours):
            run = self._plan_on_host(*operands)
        return _Plan(tuple(allocations), library.address, tuple(hazards), run, current_stream, is_empty)

    def _hazards(self, output: int, layouts: Sequence[Layout]) -> list[_Hazard]:
        out, hazards = layouts[output], []
        for other, layout in enumerate(layouts[:output]):
            if layout and layout.size and out.size:
                may_coincide = other in self._replaceable and same_elements(0, out, 0, layout)
                hazards.append(_Hazard(output, other, out.low - layout.high, out.high - layout.low, may_coincide))
        return hazards

    def _plan_on_gpu(self, operands: list[Any], detours: tuple[int, ...]) -> Runner:
        for operand in filter(None, operands):
            operand.align_elements()
        for index in detours:
            operands[index].stage()
        run = self._on_gpu(*operands)
        read = range(len(operands) if self._reads_outputs else self._inputs)
        return with_staging(run, operands, read=read, written=range(self._inputs, len(operands)))

    def compute_on_host(self, arrays: Arrays, numbers: tuple[Any, ...], detours: tuple[int, ...]) -> None:
        given = [None if array is None else as_numpy(array) for array in arrays]
        if not detours:
            return self._on_host(*given, *numbers)
        used: list[Any] = [array.copy() if index in detours else array for index, array in enumerate(given)]  # type: ignore[union-attr]
        self._on_host(*used, *numbers)
        for index in detours:
            given[index][...] = used[index]  # type: ignore[index]


def _operand(name: str, array: Array) -> Operand | None:
    if array is None:
        return None
    pointer, layout = view(array, name)
    return Operand(name, layout, pointer % VECTOR_BYTES)
