"""When islands.cuh applies: large messages among GPUs that form islands."""

from allsum.collectives.algorithms import staged
from allsum.collectives.algorithms.selection import Call, Route
from allsum.collectives.requests import PATTERNS


def inside_first(call: Call) -> Route | None:
    geometry, pattern = call.target.geometry, call.request.pattern
    if geometry.islands == 1:
        return None
    if pattern == PATTERNS["all_gather"]:
        return _named(staged.route(call, "IslandAllGather"))
    if not pattern.reduces or pattern.to_root or _widening(call) > geometry.ranks // geometry.islands:
        return None
    if pattern.splits:
        return _named(staged.route(call, f"IslandReduceScatter<{call.reduction}>"))
    return _named(staged.in_pieces(call, f"IslandAllReduce<{call.reduction}>"))


def _widening(call: Call) -> int:
    """An island's sum over an operand, in bytes. Fewer ranks than this send less as operands."""
    dtype = call.request.dtype
    if dtype.kind in ("signed", "unsigned") and call.request.signature.op == "avg":
        return 8 // dtype.itemsize
    return max(4 // dtype.itemsize, 1) if dtype.kind == "float" else 1


def _named(route: Route) -> Route:
    return route._replace(name="islands")
