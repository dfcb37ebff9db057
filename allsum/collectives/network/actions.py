"""The words in which a schedule is written. Transports bind them to an engine, and the simulator times them.

A rank runs its actions in order, and only the engine's hops go on in the background. All ranks have as many hops, some
of them empty, and the nth hop of one rank meets the nth of the others.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from allsum.collectives.requests import Span
from allsum.runtime.dtypes import DType


class Area(enum.IntEnum):
    """An engine sees the caller's arrays only where they are lent to it, since it could outlast a failed call."""

    SCRATCH = 0
    OPENING = 1
    X = 2
    OUT = 3
    NEIGHBOURS = 4  # this and the following numbers are the scratches of a machine's ranks, where they share them


class Region(NamedTuple):
    area: int
    offset: int
    nbytes: int

    def part(self, offset: int, nbytes: int) -> "Region":
        return Region(self.area, self.offset + offset, nbytes)


class Leg(NamedTuple):
    peer: int
    region: Region


class Hop(NamedTuple):
    """Transfers that start together. The engine's go on until the next `Wait`."""

    sends: tuple[Leg, ...]
    recvs: tuple[Leg, ...]
    by_engine: bool = True  # or allsum's own kernel moves them, inside the machine
    is_early: bool = False  # the ranks may not have agreed yet, so that its transfers need not meet


class Signal(NamedTuple):
    """Tell these neighbours that this rank's rows are ready. The next `Wait` ends once they have said the same."""

    peers: frozenset[int]


@dataclass(frozen=True)
class Wait:
    pass


@dataclass(frozen=True)
class Open:
    """Start the opening of a large call, which goes on in the background until `Agree`."""


@dataclass(frozen=True)
class Agree:
    pass


class Piece(NamedTuple):
    span: Span  # of a caller's array
    offset: int


class Copy(NamedTuple):
    """From a caller's input into an area, or from there to its output."""

    pieces: tuple[Piece, ...]
    area: int
    unpacks: bool
    message: int  # which of the call's


class Arithmetic(NamedTuple):
    dtype: DType
    op: str

    @property
    def widening(self) -> int:
        """How many times larger a partial result is than an element. See `Wide` in reduction.cuh."""
        if self.dtype.kind == "float":
            return max(4 // self.dtype.itemsize, 1)
        return 8 // self.dtype.itemsize if self.op == "avg" and self.dtype.kind != "complex" else 1


class Fold(NamedTuple):
    """One level of a reduction."""

    arithmetic: Arithmetic
    nbytes: int  # of an operand that is not wide
    operands: tuple[Region, ...]
    merges: tuple[int, ...]  # as in `cut_tree`
    wide: tuple[bool, ...]  # whether each operand is a partial result
    target: Region
    final: bool  # whether the result is rounded


class NativeSum(NamedTuple):
    """The engine's own all-reduce, in place."""

    arithmetic: Arithmetic
    region: Region


class Vote(NamedTuple):
    """Write this rank's ballot, and zeros in the rest of the region."""

    target: Region


class Tally(NamedTuple):
    """Merge ballots. If the final tally finds that ranks differ, no output is written."""

    ballots: tuple[Region, ...]
    target: Region
    final: bool


Action = Hop | Signal | Wait | Open | Agree | Copy | Fold | NativeSum | Vote | Tally
