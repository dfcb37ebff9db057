"""The one table that chooses a collective's algorithm."""

from collections.abc import Callable

from allsum.collectives.algorithms import compressed, direct, islands, packet, single_copy, staged
from allsum.collectives.algorithms.selection import Call, KernelLaunch, Route, Shortcut, pack

# The first route that applies runs, inside the shortcut that applied before it, if any.
ALGORITHMS: tuple[Callable[[Call], Route | Shortcut | None], ...] = (
    staged.with_private_counts,
    compressed.in_int8,
    direct.all_reduce,
    direct.in_pieces,
    single_copy.move,
    packet.all_reduce,
    packet.as_asked,
    islands.inside_first,
    staged.lending_all_reduce,
    staged.reduce_and_share,
    staged.spread,
    staged.as_asked,
)


def route_for(call: Call) -> Route:
    """For arrays that no shortcut could use."""
    return next(choice for algorithm in ALGORITHMS if isinstance(choice := algorithm(call), Route))


def select(call: Call) -> KernelLaunch:
    shortcut = None
    for algorithm in ALGORITHMS:
        if isinstance(choice := algorithm(call), Route):
            return pack(call, choice, shortcut)[1]
        shortcut = shortcut or choice
    raise AssertionError("the last algorithm serves every call")
