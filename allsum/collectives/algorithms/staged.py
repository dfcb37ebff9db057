"""Which form of staged.cuh applies. One always does."""

from allsum.collectives.algorithms import single_copy
from allsum.collectives.algorithms.selection import Call, Route
from allsum.collectives.requests import NOTHING, PATTERNS

_LENDING_BYTES = 8 << 10  # above this, fewer cache misses repay a second barrier


def with_private_counts(call: Call) -> Route | None:
    if not call.request.has_private_counts:
        return None
    geometry = call.target.geometry  # no rank knows the longest span yet, so all blocks take part
    return Route("staged", "StagedUnevenMove", call.target.windows(geometry.stage_bytes, geometry.channels))


def lending_all_reduce(call: Call) -> Route | None:
    request = call.request
    if not _is_pair_of_cores(call) or request.pattern != PATTERNS["all_reduce"]:
        return None
    if call.at_most(request.message_bytes, _LENDING_BYTES):
        return None
    return _in_pieces(call, f"LendingAllReduce<{call.reduction}>")


def reduce_and_share(call: Call) -> Route | None:
    pattern = call.request.pattern
    if not (pattern.reduces and pattern.is_whole) or _is_pair_of_cores(call):
        return None
    return _in_pieces(call, f"StagedAllReduce<{call.reduction}>", receives=call.request.result_shape is not None)


def spread(call: Call) -> Route | None:
    """For collectives that give every rank the same bytes."""
    request, rank = call.request, call.target.rank
    if request.pattern.reduces or request.pattern.splits or request.pattern.to_root or _is_pair_of_cores(call):
        return None
    if single_copy.is_wanted(call):  # which needs the spans as they were asked for
        return None
    if request.pattern.from_root:
        return _in_pieces(call, "StagedSpread", sends=rank == request.signature.root)
    sends = [span if peer == rank else NOTHING for peer, span in enumerate(request.sends)]
    return _route(call, "StagedSpread")._replace(sends=sends)


def as_asked(call: Call) -> Route:
    return _route(call, f"StagedReduceScatter<{call.reduction}>" if call.request.pattern.reduces else "StagedMove")


def _is_pair_of_cores(call: Call) -> bool:
    """One phase moves no more between them than two would, and needs half the barriers."""
    return call.target.geometry.ranks == 2 and not call.target.on_gpu


def _route(call: Call, cpp: str) -> Route:
    return Route("staged", cpp, call.target.windows(call.target.geometry.stage_bytes))


def _in_pieces(call: Call, cpp: str, sends: bool = True, receives: bool = True) -> Route:
    return _route(call, cpp)._replace(sends=call.pieces(sends), receives=call.pieces(receives), in_pieces=True)
