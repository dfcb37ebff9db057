"""One rank's part in a collective, as moves and folds of its scratch memory. Nothing here touches an array.

A message goes through a window at a time. A window is packed into a row of pieces, one for each rank, and then:

  reduce   1. each block sums its ranks' rows, unrounded, a run on each rank        on the machine
           2. each piece's owner gets it from every block, and finishes the tree     between machines
  spread   3. the owner sends its piece to one rank of every machine                 between machines
           4. those ranks hand their runs to their neighbours                        on the machine

An all-reduce is both. Reduce-scatter and all-gather are one each. The rest add or consist of direct sends.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.network.topology import Topology, cut_tree
from allsum.collectives.requests import NOTHING, Request, Span
from allsum.runtime.dtypes import DType

PADDING_BYTES = 64  # pieces start on multiples of this in the scratch, so kernels there have no ragged ends
_LEAST_PIECE_BYTES = 16 << 10  # a smaller message has fewer owners, and so takes fewer transfers


class Leg(NamedTuple):
    peer: int
    span: Span  # of the scratch


class Hop(NamedTuple):
    sends: tuple[Leg, ...]
    recvs: tuple[Leg, ...]


class Fold(NamedTuple):
    """Combine operands that lie `stride` apart from `first`, but for this rank's own. All are scratch offsets."""

    first: int
    stride: int
    own_index: int  # or -1
    own: int
    target: int
    nbytes: int  # of an operand that is not wide
    merges: tuple[int, ...]  # as in `cut_tree`
    wide: tuple[bool, ...]  # whether each operand is a partial result
    final: bool  # whether the result is rounded


class NativeSum(NamedTuple):
    """The engine's own all-reduce, in place."""

    span: Span


Stage = Hop | Fold | NativeSum


class Piece(NamedTuple):
    span: Span  # of a caller's array
    offset: int  # in the scratch


class Window(NamedTuple):
    packs: tuple[Piece, ...]
    stages: tuple[Stage, ...]
    unpacks: tuple[Piece, ...]


def widening(dtype: DType, op: str | None) -> int:
    """How many times larger a partial result is than an element. See `Wide` in reduction.cuh."""
    if op is None or dtype.kind == "complex":
        return 1
    return max(4 // dtype.itemsize, 1) if dtype.kind == "float" else 8 // dtype.itemsize if op == "avg" else 1


class _Row:
    """Pieces side by side in the scratch, from `start`."""

    def __init__(self, topology: Topology, by_rank: Sequence[Span], start: int = 0) -> None:
        self._topology, self._by_rank = topology, by_rank
        padded = (round_up(by_rank[owner].nbytes, PADDING_BYTES) for owner in topology.owners)
        self._edges = list(itertools.accumulate(padded, initial=start))

    def span(self, run: range) -> Span:
        return Span(self._edges[run.start], self._edges[run.stop] - self._edges[run.start])

    def of(self, rank: int) -> Span:
        position = self._topology.positions[rank]
        return self.span(range(position, position + 1))

    def pieces(self, ranks: Iterable[int], spans: Sequence[Span] | None = None) -> tuple[Piece, ...]:
        spans = spans or self._by_rank
        return tuple(Piece(spans[rank], self.of(rank).offset) for rank in ranks if spans[rank].nbytes)


class Scheduler:
    def __init__(self, topology: Topology, rank: int, slot_bytes: int) -> None:
        """The scratch holds a row, then what arrives, then a block's partial result. No piece exceeds a slot."""
        self.topology, self.rank, self._slot_bytes = topology, rank, slot_bytes
        self._everyone = range(topology.size)
        self._arrivals = topology.size * slot_bytes
        self._partial = self._arrivals + (topology.size + len(topology.block_of(rank))) * slot_bytes
        self.scratch_bytes = self._partial + -(-topology.size // 2) * slot_bytes

    def windows(self, request: Request, native: bool = False) -> Iterator[Window]:
        pattern, root, everyone = request.pattern, request.signature.root, self._everyone
        factor = widening(request.dtype, None if native else request.signature.op)
        step = self._slot_bytes // factor
        if pattern.is_whole:
            for spans in self._cut_evenly(request.message_bytes, step):
                row = _Row(self.topology, spans)
                pieces = row.pieces(everyone)
                if pattern.from_root:
                    stages = (self._between(root, row, outward=True), *self._spread(row, skipped=root))
                    yield Window(pieces if self.rank == root else (), stages, pieces)
                    continue
                onward = (self._between(root, row, outward=False),) if pattern.to_root else self._spread(row)
                stages = self._native(row) if native else (*self._reduce(row, factor), *onward)
                yield Window(pieces, stages, () if request.result_shape is None else pieces)
            return
        for start in range(0, max(span.nbytes for span in (*request.sends, *request.receives)), step):
            sends, receives = _clip(request.sends, start, step), _clip(request.receives, start, step)
            if pattern.reduces:
                row = _Row(self.topology, sends)
                stages = self._native(row) if native else self._reduce(row, factor)
                yield Window(row.pieces(everyone), stages, row.pieces([self.rank], receives))
            elif not (pattern.splits or pattern.to_root):
                row = _Row(self.topology, receives)
                yield Window(row.pieces([self.rank], sends), self._spread(row), row.pieces(everyone))
            else:
                yield self._direct(sends, receives)

    def _cut_evenly(self, nbytes: int, most_bytes: int) -> Iterator[list[Span]]:
        size = self.topology.size
        for start in range(0, nbytes, most_bytes * size):
            length = min(nbytes - start, most_bytes * size)
            step = min(max(round_up(-(-length // size), PADDING_BYTES), _LEAST_PIECE_BYTES), most_bytes)
            offsets = (position * step for position in self.topology.positions)
            yield [Span(start + at, min(step, length - at)) if at < length else NOTHING for at in offsets]

    def _reduce(self, row: _Row, factor: int) -> tuple[Stage, ...]:
        topology, rank = self.topology, self.rank
        block = topology.block_of(rank)
        run = topology.run_of(rank, block)
        mine, own = row.span(run), row.of(rank)
        stages: list[Stage] = []
        if len(block) > 1:
            sends = (Leg(peer, row.span(topology.run_of(peer, block))) for peer in block)
            recvs = (Leg(peer, Span(self._arrivals + i * mine.nbytes, mine.nbytes)) for i, peer in enumerate(block))
            merges = tuple(cut_tree(block, lambda ranks: len(ranks) == 1)[1])
            places = self._arrivals, mine.nbytes, block.index(rank), mine.offset, self._partial
            stages += self._hop(sends, recvs), Fold(*places, mine.nbytes, merges, (False,) * len(block), final=False)

        def partial_for(owner: int) -> Span:
            piece = row.of(owner)
            if len(block) == 1:
                return piece
            return Span(self._partial + (piece.offset - mine.offset) * factor, piece.nbytes * factor)

        wide, stride = tuple(len(each) > 1 for each in topology.blocks), own.nbytes * factor
        keepers = [topology.keeper(topology.positions[rank], each) for each in topology.blocks]
        sends = (Leg(owner, partial_for(owner)) for owner in topology.owners[run.start : run.stop])
        recvs = (
            Leg(keeper, Span(self._arrivals + index * stride, stride if wide[index] else own.nbytes))
            for index, keeper in enumerate(keepers)
        )
        kept = (keepers.index(rank), partial_for(rank).offset) if rank in keepers else (-1, 0)
        fold = Fold(self._arrivals, stride, *kept, own.offset, own.nbytes, tuple(topology.merges), wide, final=True)
        return *stages, self._hop(sends, recvs), fold

    def _spread(self, row: _Row, skipped: int | None = None) -> tuple[Stage, ...]:
        """Give every rank the whole row. The rank `skipped` has it already, but passes its run on like any other."""
        topology, rank = self.topology, self.rank
        neighbours = topology.neighbours[rank]
        run = topology.run_of(rank, neighbours)
        keepers = (topology.keeper(topology.positions[rank], machine) for machine in topology.machines)
        across = self._hop(
            (Leg(keeper, row.of(rank)) for keeper in keepers if keeper != skipped),
            (Leg(owner, row.of(owner)) for owner in topology.owners[run.start : run.stop] if rank != skipped),
        )
        within = self._hop(
            (Leg(peer, row.span(run)) for peer in neighbours if peer != skipped),
            (Leg(peer, row.span(topology.run_of(peer, neighbours))) for peer in neighbours if rank != skipped),
        )
        return across, within

    def _between(self, root: int, row: _Row, outward: bool) -> Hop:
        """Each piece goes from the root to its owner, or the other way."""
        legs = [Leg(rank, row.of(rank)) for rank in self._everyone] if self.rank == root else []
        legs = legs or [Leg(root, row.of(self.rank))]
        return self._hop(legs, ()) if outward == (self.rank == root) else self._hop((), legs)

    def _native(self, row: _Row) -> tuple[Stage, ...]:
        return (NativeSum(row.span(self._everyone)),)

    def _direct(self, sends: Sequence[Span], receives: Sequence[Span]) -> Window:
        outgoing, incoming = _Row(self.topology, sends), _Row(self.topology, receives, self._arrivals)
        peers = [peer for peer in self._everyone if peer != self.rank]
        hop = self._hop((Leg(p, outgoing.of(p)) for p in peers), (Leg(p, incoming.of(p)) for p in peers))
        unpacks = incoming.pieces(peers) + outgoing.pieces([self.rank], receives)
        return Window(outgoing.pieces(self._everyone), (hop,), unpacks)

    def _hop(self, sends: Iterable[Leg], recvs: Iterable[Leg]) -> Hop:
        return Hop(
            *(tuple(leg for leg in legs if leg.span.nbytes and leg.peer != self.rank) for legs in (sends, recvs))
        )


def _clip(spans: Sequence[Span], start: int, most_bytes: int) -> list[Span]:
    return [Span(at + start, min(nbytes - start, most_bytes)) if nbytes > start else NOTHING for at, nbytes in spans]
