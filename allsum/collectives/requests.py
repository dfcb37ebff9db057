"""A checked call: which bytes go where. Operations make requests, and transports carry them out."""

import enum
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from allsum.collectives.signature import CONTAINER, Signature, checksum_of
from allsum.runtime.arrays import View
from allsum.runtime.dtypes import DType
from allsum.runtime.libraries import Shape


class Span(NamedTuple):
    """A run of an array's bytes, in logical C order."""

    offset: int
    nbytes: int


NOTHING = Span(0, 0)
PART_ALIGNMENT_BYTES = 64  # the widest access of any kernel, so that none touches two parts
INT8_BLOCK_LENGTH = 64  # the elements that share a scale


class Columns(NamedTuple):
    """Of every `period` bytes of an array, the `nbytes` from `first` on."""

    period: int
    first: int
    nbytes: int


class Access(enum.IntEnum):
    """What peers may do with an array. Of a call: read its input, and also write its output."""

    PRIVATE = 0
    READABLE = 1
    WRITABLE = 2

    @classmethod
    def of_call(cls, x: int, out: int) -> "Access":
        return cls(min(x, max(out, cls.READABLE)))


class World(NamedTuple):
    rank: int
    size: int

    def peer(self, value: Any, name: str) -> int:
        rank = whole_number(value, name)
        if not 0 <= rank < self.size:
            raise ValueError(f"{name} is {rank}; expected a rank from 0 to {self.size - 1}")
        return rank


class Pattern(NamedTuple):
    """How a collective moves its bytes. Algorithms choose by these traits, and never by the name."""

    name: str  # in tuning tables
    reduces: bool = False  # a result combines what all senders gave
    splits: bool = False  # each receiver gets its own piece of an input
    joins: bool = False  # a result has a piece from each sender
    from_root: bool = False  # only the root sends
    to_root: bool = False  # only the root receives

    @property
    def is_whole(self) -> bool:
        """Whether a result is as large as an input, so that an algorithm may cut both as it likes."""
        return not (self.splits or self.joins)

    @property
    def spreads(self) -> bool:
        """Whether every rank gets the same bytes of a sender."""
        return not (self.reduces or self.splits or self.to_root)

    @property
    def is_rooted(self) -> bool:
        return self.from_root or self.to_root


PATTERNS = {
    pattern.name: pattern
    for pattern in (
        Pattern("all_reduce", reduces=True),
        Pattern("all_gather", joins=True),
        Pattern("reduce_scatter", reduces=True, splits=True),
        Pattern("all_to_all", splits=True, joins=True),
        Pattern("reduce", reduces=True, to_root=True),
        Pattern("broadcast", from_root=True),
        Pattern("gather", joins=True, to_root=True),
        Pattern("scatter", splits=True, from_root=True),
    )
}


@dataclass(frozen=True)
class Request:
    pattern: Pattern
    signature: Signature
    dtype: DType
    result_shape: Shape | None  # None on a rank that gets no result
    sends: tuple[Span, ...]  # the part of the input that each rank needs
    receives: tuple[Span, ...]  # the part of the output that depends on each rank
    message_bytes: int  # the larger of the root's input and output, which picks the algorithm
    longest_bytes: int  # of any span of any rank
    has_private_counts: bool = False  # no rank knows the others' spans, so the two above are only this rank's
    scales: bool = False  # with other rows in the input, all spans and the signature would follow its shape
    container: "Container | None" = None  # which then says what moves, in place of the spans
    kept: Columns | None = None  # the output holds only these of the result


class Part(NamedTuple):
    """One array of a container."""

    x: View
    out: View
    indices: tuple[int, int]  # of the two among the call's arrays
    label: int | str  # its index, or the `repr` of its key
    signature: Signature  # of a call on it alone


class Bundle(NamedTuple):
    """Parts with the same arithmetic, which travel as one flat array."""

    request: Request
    parts: tuple[Part, ...]
    starts: tuple[int, ...]  # of each part in that array, in bytes


@dataclass(frozen=True)
class Container:
    """A call on several arrays."""

    head: Signature  # the operation and its options
    parts: tuple[Part, ...]
    bundle: Callable[[Sequence[Part]], list[Bundle]]  # groups some of the parts

    def signature(self, parts: Sequence[Part]) -> Signature:
        """Ranks that agree on it agree on these parts, and on how many there are in all."""
        checksum = checksum_of([(part.label, part.signature) for part in parts])
        return self.head._replace(dtype=CONTAINER, shape=(len(self.parts),), checksum=checksum)


class Transfer(NamedTuple):
    array: View
    peer: int
    sending: bool

    @property
    def signature(self) -> Signature:
        return Signature.of("message", (self.array[1].size,), self.array[1].dtype)


def whole_number(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
