"""The hops that open every call. They compare the ranks' calls, and carry the whole of a small one.

This is recursive doubling between neighbours, with several doublings to a hop, so it combines in the defined order.
Each message is a ballot and then data. Its peers and its room are the same in every call, so ranks that disagree still
meet. A short last subtree cannot serve all other ranks at once, so those that it has served pass the result on.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.network.actions import (
    Action,
    Area,
    Arithmetic,
    Copy,
    Fold,
    Hop,
    Leg,
    Piece,
    Region,
    Tally,
    Vote,
    Wait,
)
from allsum.collectives.network.topology import RADIX, cut_tree, widths
from allsum.collectives.requests import Request
from allsum.runtime.dtypes import UINT8

BALLOT_BYTES = 64

# More room spares more calls the hops of a large one. An engine that needs exact lengths sends all of it every time.
_ROOM_BYTES, EXACT_ROOM_BYTES = 32 << 10, 4 << 10
_MOST_RANKS_IN_ONE_HOP = 8  # beyond this, a machine's ranks meet first
_OVERLAY = Arithmetic(UINT8, "bor")  # merges pieces, where all other ranks have zeros


class _Level(NamedTuple):
    """The hops in which some subtrees become one, as one rank sees them."""

    subtrees: list[range]
    merges: tuple[int, ...]
    own: int  # its subtree
    sources: list[int]  # a rank of each subtree, unless it gets the result second-hand
    targets: list[int]
    relays: list[tuple[list[int], list[int]]]  # for each later hop, whom it gives the result and who gives it


class Cargo(NamedTuple):
    """A whole collective as an all-reduce of `nbytes`."""

    nbytes: int = 0
    arithmetic: Arithmetic = _OVERLAY
    packs: tuple[Piece, ...] = ()
    unpacks: tuple[Piece, ...] = ()


class Opening:
    def __init__(self, size: int, rank: int, block_size: int, exact_lengths: bool) -> None:
        """With `exact_lengths`, a message is as long as its receive."""
        self._size, self._rank, self._exact_lengths = size, rank, exact_lengths
        self._room_bytes = EXACT_ROOM_BYTES if exact_lengths else _ROOM_BYTES
        self._stride = BALLOT_BYTES + self._room_bytes
        first = self.first_width = min(block_size, RADIX) if size > _MOST_RANKS_IN_ONE_HOP else 1
        edges = sorted({1, *(first * width for width in widths(-(-size // first)))})
        self._levels = [self._level(*pair) for pair in itertools.pairwise([*edges, size])]
        self._most_subtrees = max(len(level.subtrees) for level in self._levels)
        self.nbytes = len(self._levels) * self._most_subtrees * self._stride + self._stride

    def cargo_of(self, request: Request) -> Cargo | None:
        """None if the call is too large to travel here."""
        pattern, op, size = request.pattern, request.signature.op, self._size
        arithmetic = Arithmetic(request.dtype, op) if op and pattern.reduces else _OVERLAY
        step = round_up(request.longest_bytes, VECTOR_BYTES)
        nbytes = step * size ** (pattern.splits + pattern.joins)
        if request.has_private_counts or nbytes * arithmetic.widening > self._room_bytes:
            return None

        def place(sender: int, receiver: int) -> int:
            return step * (sender * pattern.joins * size**pattern.splits + receiver * pattern.splits)

        packs = {Piece(span, place(self._rank, peer)) for peer, span in enumerate(request.sends) if span.nbytes}
        unpacks = {Piece(span, place(peer, self._rank)) for peer, span in enumerate(request.receives) if span.nbytes}
        return Cargo(nbytes, arithmetic, tuple(sorted(packs)), tuple(sorted(unpacks)))

    def actions(self, cargo: Cargo = Cargo()) -> Iterator[Action]:  # noqa: B008
        # Each level's messages lie side by side, and a rank's own is the result of the level before.
        last = len(self._levels) - 1
        homes = [self._slot(last + 1, 0)]
        for index, level in reversed(list(enumerate(self._levels))):
            homes.insert(0, self._slot(index, level.own) if len(level.subtrees) > 1 or index == last else homes[0])
        yield Vote(homes[0].part(0, BALLOT_BYTES + cargo.nbytes))
        yield _copy(cargo.packs, homes[0], unpacks=False)
        for index, level in enumerate(self._levels):
            yield from self._merge(index, level, cargo, homes[index], homes[index + 1])
        yield _copy(cargo.unpacks, homes[-1], unpacks=True)

    def _merge(self, index: int, level: _Level, cargo: Cargo, home: Region, result: Region) -> Iterator[Action]:
        final, wide = index == len(self._levels) - 1, tuple(len(ranks) > 1 for ranks in level.subtrees)
        wide_bytes = cargo.nbytes * cargo.arithmetic.widening
        lengths = [wide_bytes if is_wide else cargo.nbytes for is_wide in wide]
        slots = tuple(self._slot(index, place) for place in range(len(wide)))
        yield from self._hop(level.targets, home, lengths[level.own], map(Leg, level.sources, slots))
        if level.sources and home != result:
            yield Tally(slots, result, final and not level.relays)
            if cargo.nbytes:
                operands = tuple(slot.part(BALLOT_BYTES, nbytes) for slot, nbytes in zip(slots, lengths, strict=True))
                target = result.part(BALLOT_BYTES, cargo.nbytes if final else wide_bytes)
                yield Fold(cargo.arithmetic, cargo.nbytes, operands, level.merges, wide, target, final)
        for targets, sources in level.relays:
            yield from self._hop(
                targets, result, cargo.nbytes if final else wide_bytes, (Leg(p, result) for p in sources)
            )
        if final and level.relays:
            yield Tally((result,), result, final)

    def _hop(self, targets: list[int], message: Region, data_bytes: int, recvs: Iterable[Leg]) -> tuple[Hop, Wait]:
        sent = message if self._exact_lengths else message.part(0, BALLOT_BYTES + data_bytes)
        sends = (Leg(peer, sent) for peer in targets)
        return Hop(tuple(sends), tuple(leg for leg in recvs if leg.peer != self._rank)), Wait()

    def _slot(self, level: int, place: int) -> Region:
        return Region(Area.OPENING, (level * self._most_subtrees + place) * self._stride, self._stride)

    def _level(self, width: int, merged_width: int) -> _Level:
        """A rank's column is its place in its subtree."""
        rank, (*_, tail) = self._rank, self._subtrees(self._size - 1, width, merged_width)[0]
        subtrees, merges = self._subtrees(rank, width, merged_width)
        own, column = divmod(rank - subtrees[0].start, width)
        served = _columns_served(subtrees, width)
        sources = [ranks[column % len(ranks)] for ranks in subtrees] if column < served else []
        askers = (ranks[column : min(served, len(ranks)) : len(subtrees[own])] for ranks in subtrees)
        targets = [peer for peer in itertools.chain(*askers) if peer != rank]

        relays, ranks = [], subtrees[own]
        reach = _columns_served(self._subtrees(tail.start, width, merged_width)[0], width)
        while reach < width:
            is_needed = served < width
            given = list(ranks[column + reach : reach * RADIX : reach]) if is_needed and column < reach else []
            relays.append((given, [ranks[column % reach]] if is_needed and reach <= column < reach * RADIX else []))
            reach *= RADIX
        return _Level(subtrees, tuple(merges), own, sources, targets, relays)

    def _subtrees(self, rank: int, width: int, merged_width: int) -> tuple[list[range], list[int]]:
        start = rank - rank % merged_width
        return cut_tree(range(start, min(start + merged_width, self._size)), lambda ranks: len(ranks) <= width)


def _columns_served(subtrees: list[range], width: int) -> int:
    """As many as the last subtree can send to, with at most twice `RADIX` messages from each of its ranks."""
    return width if len(subtrees) == 1 else min(len(subtrees[-1]) * max(2 * RADIX // (len(subtrees) - 1), 1), width)


def _copy(pieces: tuple[Piece, ...], message: Region, unpacks: bool) -> Copy:
    placed = tuple(Piece(span, message.offset + BALLOT_BYTES + offset) for span, offset in pieces)
    return Copy(placed, Area.OPENING, unpacks, message=0)
