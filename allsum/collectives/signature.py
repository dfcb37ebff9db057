"""What ranks must agree on in a call, as two words that a kernel can compare and as text for an error."""

import hashlib
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from allsum.runtime.call_path import AXES_BITS, LENGTH_BITS, encode_signature
from allsum.runtime.dtypes import NUMBERS, DType

# Each operation, and what its signature's details are. The last may take any number of them.
OPERATIONS = {
    "all_reduce": ("part", "checksum"),
    "all_gather": ("axis", "*counts"),
    "reduce_scatter": ("axis", "*counts"),
    "all_to_all": ("split_axis", "concat_axis"),
    "reduce": ("part", "checksum"),
    "broadcast": ("part", "checksum"),
    "gather": ("axis", "*counts"),
    "scatter": ("axis", "*counts"),
    "all_to_all with counts": ("split_axis", "concat_axis"),
    "message": (),
    "all_reduce_rms_norm": ("eps", "weight"),
    "check_same": (),
    "linear_all_reduce": ("bias", "run width", "*segments"),
    "linear_reduce_scatter": ("bias", "run width", "*segments"),
    "all_gather_linear": ("segments",),
    "dispatch": ("k", "num_experts", "max_tokens", "scales", "placement"),
    "combine": ("route",),
}
OPS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")
ALGORITHMS = ("packet", "one-shot", "two-shot", "staged", "direct", "native")
COMPRESSIONS = ("int8",)
MOST_RANKS = 16384
ROUTE_BITS = 24  # of the number of a route. The bit above them is set, so that a kernel can fill them in

_OPAQUE = "another dtype"
CONTAINER, PYTHON_INT = "arrays", "a Python int"  # these take the place of a dtype

# The values of a signature's first fields. Each takes as many bits as its values need. Its body, which follows, is
# written by csrc/parameters.hpp.
CHOICES: tuple[Sequence[Any], ...] = (
    tuple(OPERATIONS),
    (*NUMBERS, _OPAQUE, CONTAINER, PYTHON_INT),
    (None, *OPS),
    (None, *ALGORITHMS),
    range(-1, MOST_RANKS),
)
_WIDTHS = [(len(choices) - 1).bit_length() for choices in CHOICES]
# The call path sets the lowest bit for a call that a signal handler makes. The next is set for a compressed sum.
_HEAD_BITS = 2 + sum(_WIDTHS)
# This count of axes stands for a body that would not fit, and is followed by the number of elements and a checksum.
_ABRIDGED = (1 << AXES_BITS) - 1
_ELEMENTS_BITS = 44
_CHECKSUM_BITS = 128 - _HEAD_BITS - AXES_BITS - _ELEMENTS_BITS

# A part's signature has room for only a checksum of its key. An error shows the keys that this process has used.
_KEY_BITS, _MOST_KEYS = 28, 1 << 16
_keys: dict[int, str] = {}

NO_ROOT = -1
IN_HANDLER = ", in a signal handler"


class Signature(NamedTuple):
    operation: str
    dtype: str
    op: str | None
    algorithm: str | None  # only one that the caller forced
    root: int
    shape: tuple[int, ...]
    details: tuple[int, ...] = ()
    checksum: int | None = None  # of all that did not fit. The shape is then flat
    in_handler: bool = False
    compress: str | None = None

    @classmethod
    def of(
        cls,
        operation: str,
        shape: tuple[int, ...],
        dtype: DType,
        *,
        op: str | None = None,
        algorithm: str | None = None,
        root: int = NO_ROOT,
        details: tuple[int, ...] = (),
        compress: str | None = None,
    ) -> "Signature":
        name, numbers = _OPAQUE if dtype.kind == "opaque" else dtype.name, (*shape, *details)
        if (
            name != _OPAQUE
            and max(numbers, default=0) < 1 << 63
            and encode_signature(0, _HEAD_BITS, len(shape), numbers)
        ):
            return cls(operation, name, op, algorithm, root, shape, details, compress=compress)
        elements, checksum = _low(math.prod(shape), _ELEMENTS_BITS), checksum_of((dtype.name, shape, details))
        return cls(operation, name, op, algorithm, root, (elements,), (), checksum, compress=compress)

    def as_part(self, label: int | str) -> "Signature":
        """For one array of a container, with its index or the `repr` of its key. It may not tell all shapes apart."""
        if isinstance(label, int):
            detail = 2 * label
        else:
            if len(_keys) >= _MOST_KEYS:
                _keys.clear()
            detail = _low(zlib.crc32(label.encode()), _KEY_BITS) | 1
            _keys[detail] = label
        if self.checksum is None and encode_signature(0, _HEAD_BITS, len(self.shape), (*self.shape, detail)):
            return self._replace(details=(detail,))
        elements, checksum = _low(math.prod(self.shape), 32), _low(checksum_of(self), 12)
        return self._replace(shape=(elements,), details=(detail, checksum), checksum=None)

    @property
    def head(self) -> tuple[int, int]:
        """The fields of `CHOICES` as bits, and how many those are."""
        bits = 0
        for choices, width, value in reversed(list(zip(CHOICES, _WIDTHS, self, strict=False))):
            bits = bits << width | choices.index(value)
        return bits << 2 | bool(self.compress) << 1 | self.in_handler, _HEAD_BITS

    def encode(self) -> tuple[int, int]:
        """The high word, then the low one."""
        if self.checksum is None:
            words = encode_signature(*self.head, len(self.shape), (*self.shape, *self.details))
            assert words
            return words
        body = (self.checksum << _ELEMENTS_BITS | self.shape[0]) << AXES_BITS | _ABRIDGED
        return divmod(body << _HEAD_BITS | self.head[0], 1 << 64)

    @classmethod
    def decode(cls, high: int, low: int) -> "Signature":
        bits, flags, fields = (high << 64 | low) >> 2, (bool(low & 1), COMPRESSIONS[0] if low & 2 else None), []
        for choices, width in zip(CHOICES, _WIDTHS, strict=True):
            bits, index = divmod(bits, 1 << width)
            fields.append(choices[index])
        bits, axes = divmod(bits, 1 << AXES_BITS)
        if axes == _ABRIDGED:
            return cls._make([*fields, (_low(bits, _ELEMENTS_BITS),), (), bits >> _ELEMENTS_BITS, *flags])
        numbers = _unpack_numbers(bits)
        return cls._make([*fields, numbers[:axes], numbers[axes:], None, *flags])

    @property
    def data(self) -> str:
        if self.dtype == PYTHON_INT:
            return PYTHON_INT
        text = f"{self.shape[0] if len(self.shape) == 1 else self.shape} × {self.dtype}"
        return text if self.checksum is None else f"{text} with checksum {self.checksum:x}"

    def __str__(self) -> str:
        if self.operation == "check_same":  # its arrays are not the user's
            return self.operation + IN_HANDLER * self.in_handler
        parts = [f"{self.operation} {self.op}" if self.op else self.operation, self.data]
        if self.root != NO_ROOT:
            parts.append(f"root {self.root}")
        if self.algorithm:
            parts.append(f"algorithm {self.algorithm}")
        if self.compress:
            parts.append(f"compress {self.compress}")
        for place, name in enumerate(OPERATIONS[self.operation][: len(self.details)]):
            value = list(self.details[place:]) if name.startswith("*") else self.details[place]
            parts.append(f"{name.lstrip('*')} {_SHOWN.get(name, str)(value)}")
        return ", ".join(parts) + IN_HANDLER * self.in_handler


def checksum_of(value: object) -> int:
    return _low(int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest()), _CHECKSUM_BITS)


def float_detail(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def dtype_detail(dtype: DType) -> int:
    return list(NUMBERS).index(dtype.name)


_SHOWN: dict[str, Callable[[Any], str]] = {
    "part": lambda detail: _keys.get(detail, f"with another key, {detail:x}") if detail % 2 else str(detail // 2),
    "eps": lambda bits: str(np.uint32(bits).view(np.float32)),
    "weight": lambda index: f"of {list(NUMBERS)[index]}",
    "bias": lambda is_given: "given" if is_given else "None",
    "max_tokens": lambda detail: str(detail - 1 if detail else None),
    "scales": lambda detail: ("None", "of one axis", f"{detail - 2} a token")[min(detail, 2)],
    "route": lambda detail: f"number {detail % (1 << ROUTE_BITS)}",
    "placement": lambda checksum: f"with checksum {checksum:x}",
}


def _low(bits: int, count: int) -> int:
    return bits % (1 << count)


def _unpack_numbers(bits: int) -> tuple[int, ...]:
    numbers = []
    while bits:
        bits, length = divmod(bits, 1 << LENGTH_BITS)
        bits, number = divmod(bits, 1 << length - 1)
        numbers.append(number)
    return tuple(numbers)
