"""Which form of staged.cuh applies. One always does."""

from allsum.collectives.algorithms import single_copy
from allsum.collectives.algorithms.device.workspace import Path
from allsum.collectives.algorithms.selection import Call, Route
from allsum.collectives.requests import NOTHING, PATTERNS

_LENDING_BYTES = 8 << 10  # above this, fewer cache misses repay a second barrier
_LEAST_HOST_BYTES = 8 << 10  # of a block's window. Through the host, its flags take room on the link


def with_private_counts(call: Call) -> Route | None:
    if not call.request.has_private_counts:
        return None
    geometry = call.target.geometry  # no rank knows the longest span yet, so all blocks take part
    return Route("staged", "StagedUnevenMove", call.target.windows(geometry.stage_bytes, geometry.channels))


def lending_all_reduce(call: Call) -> Route | None:
    request = call.request
    if not _is_pair(call) or _path(call) is not Path.MEMORY or request.pattern != PATTERNS["all_reduce"]:
        return None
    if call.at_most(request.message_bytes, _LENDING_BYTES):
        return None
    return in_pieces(call, f"LendingAllReduce<{call.reduction}>")


def reduce_and_share(call: Call) -> Route | None:
    request = call.request
    if not (request.pattern.reduces and request.pattern.is_whole) or _is_pair(call):
        return None
    only = f", {request.signature.root}" if request.pattern.to_root and _path(call) is Path.PEER else ""
    return in_pieces(call, f"StagedAllReduce<{call.reduction}{only}>", receives=request.result_shape is not None)


def spread(call: Call) -> Route | None:
    request, rank = call.request, call.target.rank
    if not request.pattern.spreads or _is_pair(call):
        return None
    if single_copy.is_wanted(call):  # which needs the spans as they were asked for
        return None
    if request.pattern.from_root:
        cpp = f"StagedRelay<{request.signature.root}>" if _path(call) is Path.PEER else "StagedSpread"
        return in_pieces(call, cpp, sends=rank == request.signature.root)
    if _path(call) is Path.PEER:  # where each rank writes to each
        return None
    sends = [span if peer == rank else NOTHING for peer, span in enumerate(request.sends)]
    return route(call, "StagedSpread")._replace(sends=sends)


def as_asked(call: Call) -> Route:
    return route(call, f"StagedReduceScatter<{call.reduction}>" if call.request.pattern.reduces else "StagedMove")


def route(call: Call, cpp: str) -> Route:
    windows = call.target.windows(call.target.geometry.stage_bytes)
    return Route(
        "staged", cpp, windows._replace(least_bytes=_LEAST_HOST_BYTES) if _path(call) is Path.HOST else windows
    )


def in_pieces(call: Call, cpp: str, sends: bool = True, receives: bool = True) -> Route:
    return route(call, cpp)._replace(sends=call.pieces(sends), receives=call.pieces(receives), in_pieces=True)


def _path(call: Call) -> Path:
    return call.target.geometry.path


def _is_pair(call: Call) -> bool:
    """Between two cores, or over one link, one phase moves no more than two would, and needs half the barriers."""
    return call.target.geometry.ranks == 2 and (not call.target.on_gpu or _path(call) is not Path.MEMORY)
