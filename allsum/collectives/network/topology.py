"""Which ranks share a machine, and the trees of teams through which a message is reduced and spread."""

import bisect
import collections
from collections.abc import Callable, Hashable, Iterator, Sequence

# The most teams that merge in one hop. More means fewer hops, each with more and smaller transfers.
RADIX = 16


class Team:
    """Ranks that share out a row of pieces, an equal run each.

    They stand in the order of their places in their own smaller teams. So on machines of equal size a rank's run only
    narrows from level to level, and it talks only to the ranks in its place elsewhere, as network cards are wired.
    """

    def __init__(self, ranks: Sequence[int], children: Sequence["Team"] = (), merges: Sequence[int] = ()) -> None:
        self.ranks, self.children, self.merges = ranks, children, tuple(merges)
        self.places = {rank: place for place, rank in enumerate(ranks)}

    @classmethod
    def of(cls, children: Sequence["Team"], merges: Sequence[int]) -> "Team":
        shares = {rank: place / len(child.ranks) for child in children for rank, place in child.places.items()}
        return cls(sorted(shares, key=shares.__getitem__), children, merges)

    def run_of(self, rank: int, pieces: int) -> range:
        if (place := self.places.get(rank)) is None:
            return range(0)
        return range(pieces * place // len(self.ranks), pieces * (place + 1) // len(self.ranks))

    def holders(self, run: range, pieces: int) -> Iterator[tuple[int, range]]:
        """The ranks that hold some of `run`, each with its part."""
        start = run.start
        while start < run.stop:
            rank = self.ranks[((start + 1) * len(self.ranks) - 1) // pieces]
            yield rank, range(start, start := min(self.run_of(rank, pieces).stop, run.stop))

    def levels(self, rank: int) -> list[tuple["Team", "Team"]]:
        """Each team of `rank` with the next larger one, from the rank alone up to this team."""
        child = next((child for child in self.children if rank in child.places), None)
        return [*child.levels(rank), (child, self)] if child else []


class Topology:
    """A block is a largest subtree of the reduction whose ranks are on one machine.

    The teams of `reducing` are subtrees too, and its smallest are the blocks. The smallest of `spreading` are the
    machines. In each tree, all ranks have as many levels.
    """

    def __init__(self, machines: Sequence[Hashable]) -> None:
        """`machines` has a value for each rank, which is equal for the ranks of one machine."""
        self.size, everyone = len(machines), range(len(machines))
        members = collections.defaultdict(list)
        for rank, machine in enumerate(machines):
            members[machine].append(rank)
        self.machines = len(members)
        self.neighbours = [members[machine] for machine in machines]  # for each rank, those on its machine
        blocks = cut_tree(everyone, lambda ranks: len({machines[rank] for rank in ranks}) == 1)[0]
        self.block_size = min(map(len, blocks[:-1]), default=1)  # all subtrees of this size lie on one machine
        # If every machine is one block of that size. Otherwise 0.
        self.machine_size = self.block_size * (len(members) == len(blocks) == self.size / self.block_size)
        starts, by_machine = [block.start for block in blocks], list(members.values())

        def blocks_in(ranks: range) -> int:
            return bisect.bisect_left(starts, ranks.stop) - bisect.bisect_left(starts, ranks.start)

        self.spreading = _tree(range(len(members)), widths(len(members)), len, lambda one: by_machine[one.start])
        top = _tree(everyone, widths(len(blocks)), blocks_in, list)
        self.reducing = Team(self.spreading.ranks, top.children, top.merges)


def widths(count: int) -> list[int]:
    """How many of `count` units a team has before each hop: powers of two, as evenly spaced as `RADIX` allows."""
    bits = (count - 1).bit_length()
    hops = -(-bits // (RADIX - 1).bit_length())
    return [1 << bits * hop // hops for hop in range(hops)]


def cut_tree(ranks: range, is_leaf: Callable[[range], bool]) -> tuple[list[range], list[int]]:
    """The largest subtrees that pass for leaves, and how many pairs are combined after each, in postfix order."""
    if is_leaf(ranks):
        return [ranks], [0]
    half = 1 << (len(ranks) - 1).bit_length() - 1
    (left, left_merges), (right, right_merges) = cut_tree(ranks[:half], is_leaf), cut_tree(ranks[half:], is_leaf)
    return left + right, [*left_merges, *right_merges[:-1], right_merges[-1] + 1]


def _tree(
    span: range, levels: Sequence[int], units_in: Callable[[range], int], ranks_of: Callable[[range], list[int]]
) -> Team:
    if not levels:
        ranks = ranks_of(span)
        return Team(ranks, [Team([rank]) for rank in ranks], cut_tree(range(len(ranks)), lambda run: len(run) == 1)[1])
    parts, merges = cut_tree(span, lambda part: units_in(part) <= levels[-1])
    return Team.of([_tree(part, levels[:-1], units_in, ranks_of) for part in parts], merges)
