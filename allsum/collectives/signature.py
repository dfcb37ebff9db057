"""What ranks must agree on in a call, as two words that a kernel can compare and as text for an error."""

import hashlib
import math
import struct
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from allsum.errors import MismatchError
from allsum.runtime.dtypes import NUMBERS, DType

ROOTED = ("reduce", "broadcast", "gather", "scatter")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", *ROOTED)
UNEVEN_ALL_TO_ALL, MESSAGE, RMS_NORM = "all_to_all with counts", "message", "all_reduce_rms_norm"
OPS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")
ALGORITHMS = ("packet", "staged", "direct", "native")
MOST_RANKS = 16384

_OPAQUE = "another dtype"

# The values of a signature's first fields. Each takes as many bits as its values need.
CHOICES = (
    (*COLLECTIVES, UNEVEN_ALL_TO_ALL, MESSAGE, RMS_NORM),
    (*NUMBERS, _OPAQUE),
    (None, *OPS),
    (None, *ALGORITHMS),
    range(MOST_RANKS),
)
_WIDTHS = [(len(choices) - 1).bit_length() for choices in CHOICES]
_BODY_BITS = 128 - sum(_WIDTHS)
# The body is a count of axes, then the shape and the details, each number after its length. The largest count stands
# for a body that would not fit, and is followed by the number of elements and a checksum.
_AXES_BITS, _LENGTH_BITS, _ELEMENTS_BITS = 4, 6, 46
_ABRIDGED = (1 << _AXES_BITS) - 1
_CHECKSUM_BITS = _BODY_BITS - _AXES_BITS - _ELEMENTS_BITS


class Signature(NamedTuple):
    collective: str
    dtype: str
    op: str | None
    algorithm: str | None  # only one that the caller forced
    root: int
    shape: tuple[int, ...]
    details: tuple[int, ...] = ()  # each rank's rows, or the options of a fused operation
    checksum: int | None = None  # of all that did not fit. The shape is then flat

    @classmethod
    def of(
        cls,
        collective: str,
        shape: tuple[int, ...],
        dtype: DType,
        *,
        op: str | None = None,
        algorithm: str | None = None,
        root: int = 0,
        details: tuple[int, ...] = (),
    ) -> "Signature":
        numbers, name = (*shape, *details), _OPAQUE if dtype.kind == "opaque" else dtype.name
        short = len(shape) < _ABRIDGED and max(numbers, default=0) >> _ELEMENTS_BITS == 0
        if short and name != _OPAQUE and not _pack_numbers(numbers) >> _BODY_BITS - _AXES_BITS:
            return cls(collective, name, op, algorithm, root, shape, details)
        digest = hashlib.blake2b(repr((dtype.name, shape, details)).encode(), digest_size=8).digest()
        elements, checksum = _low(math.prod(shape), _ELEMENTS_BITS), _low(int.from_bytes(digest), _CHECKSUM_BITS)
        return cls(collective, name, op, algorithm, root, (elements,), (), checksum)

    def encode(self) -> tuple[int, int]:
        """The high word, then the low one, which holds all the fields of `CHOICES`."""
        if self.checksum is None:
            bits = _pack_numbers((*self.shape, *self.details)) << _AXES_BITS | len(self.shape)
        else:
            bits = (self.checksum << _ELEMENTS_BITS | self.shape[0]) << _AXES_BITS | _ABRIDGED
        for choices, width, value in reversed(list(zip(CHOICES, _WIDTHS, self, strict=False))):
            bits = bits << width | choices.index(value)
        return divmod(bits, 1 << 64)

    @classmethod
    def decode(cls, high: int, low: int) -> "Signature":
        bits, fields = high << 64 | low, []
        for choices, width in zip(CHOICES, _WIDTHS, strict=True):
            bits, index = divmod(bits, 1 << width)
            fields.append(choices[index])
        bits, axes = divmod(bits, 1 << _AXES_BITS)
        if axes == _ABRIDGED:
            return cls._make([*fields, (_low(bits, _ELEMENTS_BITS),), (), bits >> _ELEMENTS_BITS])
        numbers = _unpack_numbers(bits)
        return cls._make([*fields, numbers[:axes], numbers[axes:], None])

    @property
    def data(self) -> str:
        text = f"{self.shape[0] if len(self.shape) == 1 else self.shape} × {self.dtype}"
        if self.collective == UNEVEN_ALL_TO_ALL:
            text = f"rows of {text}" if self.shape else self.dtype
        return text if self.checksum is None else f"{text} with checksum {self.checksum:x}"

    def __str__(self) -> str:
        parts = [f"{self.collective} {self.op}" if self.op else self.collective, self.data]
        if self.collective in ROOTED:
            parts.append(f"root {self.root}")
        if self.algorithm:
            parts.append(f"algorithm {self.algorithm}")
        if self.details and self.collective == RMS_NORM:
            (eps,) = struct.unpack("f", struct.pack("I", self.details[0]))
            parts.append(f"eps {np.float32(eps)!s}, weight of {list(NUMBERS)[self.details[1]]}")
        elif self.details:
            parts.append(f"counts {list(self.details)}")
        return ", ".join(parts)


def _low(bits: int, count: int) -> int:
    return bits % (1 << count)


def _pack_numbers(numbers: tuple[int, ...]) -> int:
    """Each number is its length plus one, then its bits. So no number is all zeros, and zeros end the list."""
    bits = 0
    for number in reversed(numbers):
        bits = (bits << number.bit_length() | number) << _LENGTH_BITS | number.bit_length() + 1
    return bits


def _unpack_numbers(bits: int) -> tuple[int, ...]:
    numbers = []
    while bits:
        bits, length = divmod(bits, 1 << _LENGTH_BITS)
        bits, number = divmod(bits, 1 << length - 1)
        numbers.append(number)
    return tuple(numbers)


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(map(str, ordered))}"


def _group(texts: Mapping[int, str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for rank in sorted(texts):
        groups.setdefault(texts[rank], []).append(rank)
    return groups


def tabulate(texts: Mapping[int, str]) -> str:
    """One indented line for each distinct text, with the ranks that it belongs to."""
    labelled = {text: name_ranks(ranks) + ":" for text, ranks in _group(texts).items()}
    width = max(map(len, labelled.values()))
    return "\n".join(f"  {label:<{width}} {text}" for text, label in labelled.items())


def mismatch(
    calls: Mapping[int, str], where: str, remedy: str = "Every rank must make the same calls in the same order."
) -> MismatchError:
    """Blame all but the largest group of ranks that agree. In a tie, the group with the lowest rank is right."""
    majority = max(_group(calls).values(), key=len)
    return MismatchError(f"ranks disagree in {where}\n{tabulate(calls)}\n{remedy}", set(calls) - set(majority))


def claimed_twice(ranks: Collection[int]) -> MismatchError:
    return MismatchError(
        f"two processes claim to be {name_ranks(ranks)} of one job. Give each process a rank of its own, and each job "
        "a MASTER_PORT of its own",
        ranks,
    )


def pair_mismatch(sender: int, sent: str, receiver: int, expected: str) -> MismatchError:
    return MismatchError(f"rank {sender} sends {sent} to rank {receiver}, which expects {expected}", {sender, receiver})


def counts_mismatch(sender: int, sent_bytes: int, receiver: int, expected_bytes: int) -> MismatchError:
    return pair_mismatch(sender, f"{sent_bytes} bytes in all_to_all", receiver, f"{expected_bytes} bytes")
