"""One rank's part in a collective, as a list of actions. Nothing here touches an array or an engine.

A small call travels whole in the opening. A larger one starts beside it, in windows. A window is a row of pieces, one
for each rank, which moves through the teams of topology.py:

  reduce   each team shares out the row, and sums its smaller teams' partial results, from the blocks up to all ranks
  spread   each team hands the row to its smaller teams, from all ranks down to the machines, and then to each rank

An all-reduce is both. Reduce-scatter and all-gather are one each. A root takes the place of one half with its own path
through the tree, and the rest are direct sends.

A window takes turns, each of which ends with a hop of the engine. Successive windows are one turn apart, share that
hop, and each has a bank of the scratch. So while one crosses the network, the next is reduced inside the machine and
the last is spread.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.algorithms.selection import LINE_BYTES
from allsum.collectives.network.actions import (
    Action,
    Agree,
    Area,
    Arithmetic,
    Copy,
    Fold,
    Hop,
    Leg,
    NativeSum,
    Open,
    Piece,
    Region,
    Signal,
    Wait,
)
from allsum.collectives.network.opening import Opening
from allsum.collectives.network.topology import Team, Topology
from allsum.collectives.requests import NOTHING, Request, Span


class Windows(NamedTuple):
    """A message of `n` times `single_bytes` has about `√n` windows, which weighs their fixed cost against overlap."""

    single_bytes: int
    most_bytes: int
    least_piece_bytes: int  # for each rank, in the largest window


class Inside(enum.Enum):
    """How bytes travel between the ranks of a machine."""

    ENGINE = enum.auto()
    KERNELS = enum.auto()  # allsum's own, which can take them from a caller's array to a peer's
    SHARED = enum.auto()  # ranks read each other's rows


class Message(NamedTuple):
    request: Request
    flat_x: bool = False  # whether the array is contiguous and aligned, so that kernels can use it where it is
    flat_out: bool = False
    native: bool = False
    lends_x: bool = False  # whether the engine may use a flat array where it is, too
    lends_out: bool = False


class Scheduler:
    def __init__(
        self, topology: Topology, rank: int, opening: Opening, windows: Windows, inside: Inside, has_tags: bool = False
    ) -> None:
        """With `has_tags`, the engine can keep transfers apart that do not meet."""
        self._has_tags = has_tags
        self.topology, self.rank, self.opening, self._windows, self.inside = topology, rank, opening, windows, inside
        self.reducing, self.spreading = topology.reducing.levels(rank), topology.spreading.levels(rank)
        size, self.neighbours = topology.size, topology.neighbours[rank]
        self._slot_bytes = round_up(max(windows.most_bytes // size, windows.least_piece_bytes), 8 * LINE_BYTES)
        merging = [team for _, team in self.reducing if len(team.children) > 1 or team is topology.reducing]
        slots = sum((len(team.children) + 1) * len(team.run_of(rank, size)) for team in merging)
        turns = max(len(self.reducing), len(self.spreading)) + len(self.spreading) + 1
        # A neighbour has finished with a row once it has signalled in the second window after it.
        self.banks = max(turns + {Inside.ENGINE: 0, Inside.KERNELS: -2, Inside.SHARED: 2}[inside], 2)
        # The banks' rows come first, so that they lie alike on all ranks.
        self.row_bytes = size * self._slot_bytes
        self.rest_bytes = max(slots, size) * self._slot_bytes
        self.scratch_bytes = self.banks * (self.row_bytes + self.rest_bytes)

    def actions(self, messages: Sequence[Message]) -> Iterator[Action]:
        """A call has one message, or as a container one for each dtype."""
        if len(messages) == 1 and not messages[0].native and (cargo := self.opening.cargo_of(messages[0].request)):
            yield from self.opening.actions(cargo)
            return
        cuts = ((index, message, span) for index, message in enumerate(messages) for span in self._cut(message))
        windows = (
            _Window(self, count % self.banks, index, message).actions(span)
            for count, (index, message, span) in enumerate(cuts)
        )
        yield from (self._ahead_of_agreement if self._has_tags else self._beside_opening)(_in_turns(windows))

    def _ahead_of_agreement(self, actions: Iterator[Action]) -> Iterator[Action]:
        """All up to the first hop goes on beside the opening, unless it writes the output."""
        yield from (next(self.opening.actions()), Open())
        if self.inside is Inside.SHARED and len(self.neighbours) > 1:  # they may still read the last call's rows
            yield from (Signal(frozenset(self.neighbours) - {self.rank}), Wait())
        for action in actions:
            if isinstance(action, Hop):
                yield action._replace(is_early=True)
                break
            if isinstance(action, NativeSum) or (isinstance(action, Copy) and action.unpacks):
                yield Agree()
            yield action
        yield Agree()
        yield from actions

    def _beside_opening(self, actions: Iterator[Action]) -> Iterator[Action]:
        """Once a machine's ranks agree, their kernels can begin while the opening's last hop is under way."""
        opening = list(self.opening.actions())
        if self.inside is Inside.KERNELS and self.opening.first_width == self.topology.machine_size:
            split = max(index for index, action in enumerate(opening) if isinstance(action, Wait))
            yield from opening[:split]
            del opening[:split]
            for action in actions:
                if _ends_turn(action):
                    opening.append(action)
                    break
                yield action
        yield from opening
        yield from actions

    def _cut(self, message: Message) -> Iterator[Span]:
        """The part that each window takes, of a whole message or else of every rank's span."""
        request, size = message.request, self.topology.size
        most_bytes = self._slot_bytes // _arithmetic(request).widening if request.pattern.reduces else self._slot_bytes
        nbytes, pieces = request.longest_bytes, size if request.pattern.is_whole else 1
        if request.has_private_counts:
            nbytes, step = max(span.nbytes for span in (*request.sends, *request.receives)), most_bytes
        else:
            wanted = 1 if message.native else round(math.sqrt(nbytes * size / pieces / self._windows.single_bytes))
            count = max(wanted, -(-nbytes // (most_bytes * pieces)), 1)
            step = round_up(max(-(-nbytes // count), 1), LINE_BYTES * pieces)
        return (Span(start, min(step, nbytes - start)) for start in range(0, nbytes, step))


class _Row:
    """Pieces side by side, each padded to whole vectors."""

    def __init__(self, edge: Callable[[int], int], region: Region) -> None:
        self.edge, self._region = edge, region

    def __call__(self, run: range) -> Region:
        return self._region.part(self.edge(run.start), self.edge(run.stop) - self.edge(run.start))

    def moved(self, region: Region, start: int = 0, widening: int = 1) -> "_Row":
        """The same row, with the piece at `start` first in `region`."""
        return _Row(lambda position: (self.edge(position) - self.edge(start)) * widening, region)


class _Window:
    def __init__(self, scheduler: Scheduler, bank: int, index: int, message: Message) -> None:
        self._scheduler, self._index, self._message = scheduler, index, message
        self._rank, self._size, self._request = scheduler.rank, scheduler.topology.size, message.request
        self._top, self._row_at = scheduler.topology.spreading, bank * scheduler.row_bytes
        self._free = scheduler.banks * scheduler.row_bytes + bank * scheduler.rest_bytes
        self._shares = scheduler.inside is Inside.SHARED

    def actions(self, span: Span) -> Iterator[Action]:
        pattern = self._request.pattern
        if pattern.is_whole:
            return self._whole(span)
        sends, receives = _clip(self._request.sends, span), _clip(self._request.receives, span)
        if pattern.reduces:
            return self._reduce_scatter(sends, receives)
        return self._direct(sends, receives) if pattern.splits or pattern.to_root else self._all_gather(sends, receives)

    def _whole(self, span: Span) -> Iterator[Action]:
        scheduler, message = self._scheduler, self._message
        pattern, root = self._request.pattern, self._request.signature.root
        padded_bytes, step = round_up(span.nbytes, VECTOR_BYTES), round_up(-(-span.nbytes // self._size), VECTOR_BYTES)
        row = _Row(
            lambda position: min(position * step, padded_bytes), Region(Area.SCRATCH, self._row_at, padded_bytes)
        )
        everything, is_root = range(self._size), self._rank == root

        def copy(run: range, unpacks: bool, area: int = Area.SCRATCH) -> Copy:
            start, stop = (min(row.edge(position), span.nbytes) for position in (run.start, run.stop))
            return self._copy([Piece(Span(span.offset + start, stop - start), row(run).offset)], unpacks, area)

        def in_place(area: Area, is_flat: bool, is_lent: bool) -> _Row | None:
            """Kernels and transfers take whole vectors."""
            usable = (is_lent or (is_flat and scheduler.inside is not Inside.ENGINE)) and padded_bytes == span.nbytes
            return row.moved(Region(area, span.offset, span.nbytes)) if usable else None

        if message.native:
            yield from (copy(everything, unpacks=False), NativeSum(_arithmetic(self._request), row(everything)))
            yield copy(range(0) if self._request.result_shape is None else everything, unpacks=True)
            return
        block, machine = scheduler.reducing[0][1], scheduler.spreading[0][1]
        x = in_place(Area.X, message.flat_x and len(block.ranks) > 1, message.lends_x) if pattern.reduces else None
        has_readers, is_source = self._shares and len(machine.ranks) > 1, pattern.from_root and is_root
        out = in_place(Area.OUT, message.flat_out and not self._shares, False) if not is_source else None
        lent = in_place(Area.OUT, False, message.lends_out) if not (has_readers or is_source) else None
        if not x and (is_root or not pattern.from_root):
            yield copy(everything, unpacks=False)
        elif x and self._shares:
            kept = self._run(block)
            yield from (copy(run, unpacks=False) for run in (range(kept.start), range(kept.stop, self._size)))
        yield from self._from_root(root, lent or row) if pattern.from_root else self._reduce(x or row, row)
        if lent and not pattern.to_root:
            yield copy(self._run(self._top) if pattern.reduces else range(0), unpacks=True)
            yield from self._spread(lent, lent, root)
        elif not pattern.to_root:
            yield from self._spread(row, out or row, root)
            yield from (copy(run, True, area) for area, run in self._holders(self._run(machine) if out else everything))
        else:
            yield from self._to_root(root, row, out or row)
            yield copy(range(0) if not is_root else self._run(machine) if out else everything, unpacks=True)

    def _reduce_scatter(self, sends: Sequence[Span], receives: Sequence[Span]) -> Iterator[Action]:
        row = self._row_of(sends)
        yield self._copy_pieces(row, sends, range(self._size), unpacks=False)
        if self._message.native:
            yield NativeSum(_arithmetic(self._request), row(range(self._size)))
        else:
            yield from self._reduce(row, row)
        yield self._copy_pieces(row, receives, [self._rank], unpacks=True)

    def _all_gather(self, sends: Sequence[Span], receives: Sequence[Span]) -> Iterator[Action]:
        row = self._row_of(receives)
        yield self._copy_pieces(row, sends, [self._rank], unpacks=False)
        yield from self._spread(row, row)
        for area, run in self._holders(range(self._size)):
            yield self._copy_pieces(row, receives, self._top.ranks[run.start : run.stop], True, area)

    def _direct(self, sends: Sequence[Span], receives: Sequence[Span]) -> Iterator[Action]:
        outgoing, incoming = self._row_of(sends), self._row_of(receives, is_second=True)
        peers = [peer for peer in range(self._size) if peer != self._rank]

        def legs(row: _Row, spans: Sequence[Span], area: Area, is_lent: bool) -> tuple[list[Leg], list[int]]:
            """And the peers whose pieces go through `row`."""
            copied = [peer for peer in peers if not is_lent or spans[peer].nbytes % VECTOR_BYTES]
            regions = {peer: Region(area, *spans[peer]) for peer in peers}
            regions |= {peer: row(self._top.run_of(peer, self._size)) for peer in copied}
            return list(itertools.starmap(Leg, regions.items())), copied

        leaving, packed = legs(outgoing, sends, Area.X, self._message.lends_x)
        arriving, unpacked = legs(incoming, receives, Area.OUT, self._message.lends_out)
        yield self._copy_pieces(outgoing, sends, sorted([*packed, self._rank]), unpacks=False)
        yield from self._hop(leaving, arriving, on_machine=False)
        yield self._copy_pieces(incoming, receives, unpacked, unpacks=True)
        yield self._copy_pieces(outgoing, receives, [self._rank], unpacks=True)

    def _reduce(self, held: _Row, row: _Row) -> Iterator[Action]:
        """From this rank's input, which is `held`, to its own piece of the result in `row`."""
        arithmetic = _arithmetic(self._request)
        for level, (child, team) in enumerate(self._scheduler.reducing):
            run, final, widening = self._run(team), team is self._scheduler.topology.reducing, arithmetic.widening
            if len(team.children) == 1 and not final:
                is_signal = level == 0 and self._shares  # as on the other ranks
                yield from [Signal(frozenset())] if is_signal else self._hop((), (), on_machine=level == 0)
                continue
            wide = tuple(len(each.ranks) > 1 for each in team.children)
            kept, target = self._run(child), row if final else self._room_for(row, run, widening)
            if level == 0 and self._shares:
                arrivals = [row.moved(Region(self._area_of(rank), self._row_at, 0)) for rank in sorted(team.ranks)]
                yield Signal(frozenset(team.ranks) - {self._rank})
            else:
                arrivals = [self._room_for(row, run, widening if is_wide else 1) for is_wide in wide]
                recvs = (leg for pair in zip(team.children, arrivals, strict=True) for leg in self._legs(run, *pair))
                yield from self._hop(self._legs(kept, team, held), recvs, on_machine=level == 0)

            # The fold takes what this rank has kept of its own operand from where it is.
            edges = sorted({run.start, run.stop, *(edge for edge in (kept.start, kept.stop) if edge in run)})
            for part in itertools.starmap(range, itertools.pairwise(edges)):
                operands = [arrived(part) for arrived in arrivals]
                if part.start in kept:
                    operands[team.children.index(child)] = held(part)
                if nbytes := row(part).nbytes:
                    yield Fold(arithmetic, nbytes, tuple(operands), team.merges, wide, target(part), final)
            held = target

    def _spread(self, row: _Row, out: _Row, root: int = -1) -> Iterator[Action]:
        """The teams of a `root` have the row already. The last hop delivers to `out`, unless rows are shared."""
        for level, (child, team) in reversed(list(enumerate(self._scheduler.spreading))):
            if level == 0 and self._shares:
                yield Signal(frozenset(team.ranks) - {self._rank})
                return
            lacking = [each for each in team.children if root not in each.places]
            sends = (leg for each in lacking for leg in self._legs(self._run(team), each, row))
            recvs = self._legs(self._run(child), team, row if level else out) if child in lacking else ()
            yield from self._hop(sends, recvs, on_machine=level == 0)

    def _from_root(self, root: int, row: _Row) -> Iterator[Action]:
        for level, (child, team) in enumerate(self._top.levels(root)):
            yield from self._move(child, team, row, row, on_machine=level == 0)

    def _to_root(self, root: int, row: _Row, out: _Row) -> Iterator[Action]:
        for level, (child, team) in reversed(list(enumerate(self._top.levels(root)))):
            yield from self._move(team, child, row, row if level else out, on_machine=level == 0)

    def _move(self, source: Team, target: Team, old: _Row, new: _Row, on_machine: bool) -> Iterator[Action]:
        sends, recvs = self._legs(self._run(source), target, old), self._legs(self._run(target), source, new)
        return self._hop(sends, recvs, on_machine)

    def _hop(self, sends: Iterable[Leg], recvs: Iterable[Leg], on_machine: bool) -> Iterator[Action]:
        """`on_machine` says that no rank's legs leave its machine."""
        near = self._scheduler.neighbours if self._scheduler.inside is Inside.KERNELS else ()
        ends = [[leg for leg in legs if leg.region.nbytes] for legs in (sends, recvs)]

        def only(is_near: bool) -> Hop:
            sends, recvs = (tuple(leg for leg in legs if (leg.peer in near) == is_near) for legs in ends)
            return Hop(sends, recvs, by_engine=not is_near)

        if near:
            yield only(True)
        if not (on_machine and (near or self._scheduler.topology.machines == self._size)):
            yield only(False)

    def _holders(self, run: range) -> list[tuple[int, range]]:
        """The areas in which `_spread` has left this run of the row, each with its part."""
        if not self._shares:
            return [(Area.SCRATCH, run)]
        return [(self._area_of(rank), part) for rank, part in self._scheduler.spreading[0][1].holders(run, self._size)]

    def _area_of(self, neighbour: int) -> int:
        return Area.NEIGHBOURS + self._scheduler.neighbours.index(neighbour)

    def _legs(self, run: range, team: Team, row: _Row) -> list[Leg]:
        """With each other rank that holds some of `run` when `team` shares out the row."""
        return [Leg(peer, row(part)) for peer, part in team.holders(run, self._size) if peer != self._rank]

    def _run(self, team: Team) -> range:
        return team.run_of(self._rank, self._size)

    def _take(self, nbytes: int) -> Region:
        start, self._free = self._free, self._free + round_up(nbytes, LINE_BYTES)
        return Region(Area.SCRATCH, start, nbytes)

    def _room_for(self, row: _Row, run: range, widening: int) -> _Row:
        return row.moved(self._take(row(run).nbytes * widening), run.start, widening)

    def _row_of(self, spans: Sequence[Span], is_second: bool = False) -> _Row:
        padded = (round_up(spans[rank].nbytes, VECTOR_BYTES) for rank in self._top.ranks)
        *_, nbytes = edges = list(itertools.accumulate(padded, initial=0))
        return _Row(edges.__getitem__, self._take(nbytes) if is_second else Region(Area.SCRATCH, self._row_at, nbytes))

    def _copy_pieces(
        self, row: _Row, spans: Sequence[Span], ranks: Iterable[int], unpacks: bool, area: int = Area.SCRATCH
    ) -> Copy:
        pieces = (Piece(spans[rank], row(self._top.run_of(rank, self._size)).offset) for rank in ranks)
        return self._copy(pieces, unpacks, area)

    def _copy(self, pieces: Iterable[Piece], unpacks: bool, area: int) -> Copy:
        return Copy(tuple(piece for piece in pieces if piece.span.nbytes), area, unpacks, self._index)


def _in_turns(windows: Iterator[Iterator[Action]]) -> Iterator[Action]:
    """The first turn of one window and the last of another need no hop, so they fill the time that it takes."""
    active: list[Iterator[Action]] = []
    while (newest := list(itertools.islice(windows, 1))) or active:
        starts: list[Action] = []
        last_turns: list[Action] = []
        continuing = []
        for window in (*newest, *active):
            if active and window is active[0]:
                yield Wait()
            turn: list[Action] = []
            for action in window:
                if _ends_turn(action):
                    starts.append(action)
                    continuing.append(window)
                    yield from turn
                    break
                turn.append(action)
            else:
                last_turns += turn
        if peers := frozenset[int]().union(*(each.peers for each in starts if isinstance(each, Signal))):
            yield Signal(peers)
        if hops := [each for each in starts if isinstance(each, Hop)]:
            yield Hop(sum((hop.sends for hop in hops), ()), sum((hop.recvs for hop in hops), ()))
        yield from last_turns
        active = continuing


def _ends_turn(action: Action) -> bool:
    return isinstance(action, Signal) or (isinstance(action, Hop) and action.by_engine)


def _arithmetic(request: Request) -> Arithmetic:
    assert request.signature.op
    return Arithmetic(request.dtype, request.signature.op)


def _clip(spans: Sequence[Span], window: Span) -> list[Span]:
    start, most_bytes = window
    return [Span(at + start, min(nbytes - start, most_bytes)) if nbytes > start else NOTHING for at, nbytes in spans]
