"""The arrays and numbers of a kernel call, as a plan sees them, and the checks that kernels share."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from allsum.runtime.arrays import Array
from allsum.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import Shape

VECTOR_BYTES = 16  # the widest access of one GPU thread

FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
REALS = (*FLOATS, FLOAT64)
INTEGERS = (INT32, INT64)
NUMBER_CODES = {FLOAT16: 0, BFLOAT16: 1, FLOAT32: 2, FLOAT64: 3, INT32: 4, INT64: 5, UINT64: 5}  # as in numbers.cuh

Result: TypeAlias = tuple[Shape, DType]
Runner: TypeAlias = Callable[[int, list[int], Sequence[Any]], None]  # takes a stream, pointers and numbers


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


def contiguous_layout(like: Layout, shape: Shape, dtype: DType) -> Layout:
    strides = tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return Layout(shape, strides, dtype, like.gpu, like.library)


@dataclass(eq=False)
class Operand:
    """One array of a call. A plan that cannot address it where it lies calls `stage`, and gets a contiguous copy."""

    name: str
    layout: Layout
    residue: int = 0  # the pointer modulo VECTOR_BYTES
    original: Layout | None = field(default=None, init=False)  # the caller's layout, once staged

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def result(self) -> Result:
        """What describes a new array like this one."""
        return self.shape, self.dtype

    @property
    def cpp_type(self) -> str:
        return f"allsum::{self.dtype}"

    def stage(self) -> None:
        self.original = self.original or self.layout
        self.layout, self.residue = contiguous_layout(self.layout, self.shape, self.dtype), 0

    def align_elements(self) -> None:
        """A GPU faults on an element that is not aligned to its size, as in a packed record."""
        strides = (stride for length, stride in zip(self.shape, self.layout.byte_strides, strict=True) if length > 1)
        if math.gcd(self.residue, *strides) % self.dtype.itemsize:
            self.stage()


def has_aligned_rows(operand: Operand) -> bool:
    *outer, width = operand.shape
    *outer_strides, stride = operand.layout.byte_strides
    steps = (step for length, step in zip(outer, outer_strides, strict=True) if length > 1)
    return stride == operand.dtype.itemsize and math.gcd(operand.residue, width * stride, *steps) % VECTOR_BYTES == 0


def require_dtype(operand: Operand, allowed: Sequence[DType], reason: str = "") -> None:
    if operand.dtype not in allowed:
        expected = " or ".join(dict.fromkeys(map(str, allowed)))
        raise TypeError(f"{operand.name} has dtype {operand.dtype}; expected {expected}{reason}")


def require_shape(operand: Operand, shape: Shape, source: Operand) -> None:
    if operand.shape != shape:
        reason = f"since {source.name} has shape {source.shape}" if shape != source.shape else f"as {source.name} has"
        raise ValueError(f"{operand.name} has shape {operand.shape}; expected {shape}, {reason}")


def require_axes(operand: Operand, count: int, or_more: bool = False) -> None:
    if len(operand.shape) < count or (len(operand.shape) > count and not or_more):
        raise ValueError(f"{operand.name} has shape {operand.shape}; expected {count}{' or more' * or_more} axes")


def require_floats(first: Operand, *others: Operand) -> None:
    """One dtype that the kernels compute on."""
    require_dtype(first, FLOATS)
    for other in others:
        require_dtype(other, [first.dtype], f", as {first.name} has")


def require_alike(first: Operand, *others: Operand) -> None:
    """Floats of one dtype and one shape."""
    require_floats(first, *others)
    for other in others:
        require_shape(other, first.shape, first)


def require_one_device(first: Operand, *others: Operand) -> None:
    for other in others:
        if other.layout.gpu != first.layout.gpu:
            raise ValueError(
                f"{other.name} is on {other.layout.device}; expected {first.layout.device}, where {first.name} is. "
                "allsum.to_device moves an array"
            )


def require_single(operand: Operand | None, dtypes: Sequence[DType]) -> None:
    """A 0-d array that stands for a number, if one was given."""
    if operand:
        require_dtype(operand, dtypes)
        if operand.shape:
            raise ValueError(f"{operand.name} has shape {operand.shape}; expected a number or a 0-d array")


def check_linear(x: Operand, weight: Operand, bias: Operand | None) -> list[Result]:
    require_floats(x, weight, *filter(None, [bias]))
    require_axes(x, 1, or_more=True)
    require_axes(weight, 2)
    require_shape(weight, (weight.shape[0], x.shape[-1]), x)
    if bias:
        require_shape(bias, weight.shape[:1], weight)
    return [((*x.shape[:-1], weight.shape[0]), x.dtype)]


@dataclass(frozen=True)
class Range:
    """The values that a numeric option may take. `contains` also serves NumPy arrays, and is false for NaN."""

    description: str
    contains: Callable[[Any], Any]
    whole: bool = False

    def number(self, value: Any, name: str) -> Any:
        kind: Any = int if self.whole else float
        if type(value) is not kind:
            if not isinstance(value, numbers.Integral if self.whole else numbers.Real):
                raise TypeError(f"{name} is {value!r}; expected {self.description}")
            value = kind(value)
        if not self.contains(value):
            raise ValueError(f"{name} is {value!r}; expected {self.description}")
        return value

    def array_or_number(self, value: Any, name: str) -> tuple[Array | None, Any]:
        """`(array, 0)` or `(None, number)`."""
        if hasattr(value, "shape") and not isinstance(value, numbers.Number):
            return value, 0
        return None, self.number(value, name)

    def check_host_array(self, values: Any, name: str) -> None:
        wrong = values[~self.contains(values)]
        if wrong.size:
            raise ValueError(f"{name} holds {wrong[0]}; expected {self.description}")


NUMBER = Range("a number", lambda value: value == value)
NOT_NEGATIVE = Range("a finite number of at least 0", lambda value: (value >= 0) & (value < math.inf))
PROBABILITY = Range("a number in (0, 1]", lambda value: (value > 0) & (value <= 1))
WHOLE = Range("an integer of at least 0", lambda value: value >= 0, whole=True)
AT_LEAST_ONE = Range("an integer of at least 1", lambda value: value >= 1, whole=True)
