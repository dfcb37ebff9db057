"""When packet.cuh applies: small messages."""

from allsum.collectives.algorithms.selection import LEAST_WINDOW_BYTES, THREADS, Call, Route, Target
from allsum.collectives.requests import PATTERNS

BATCH_BYTES = THREADS * 8  # one packet for each thread of a block

_IN_FLIGHT = 8  # packets for each thread, over all peers
# Enough for the least window, and two warps that have no data. A smaller block starts sooner.
_NARROW_THREADS = LEAST_WINDOW_BYTES // 8 + 64
_NAMES = ("packet", "one-shot", "two-shot")


def is_wanted(call: Call) -> bool:
    limit_bytes = call.target.tuning.packet_bytes[call.request.pattern.name]
    return call.forced in _NAMES if call.forced else call.at_most(call.request.message_bytes, limit_bytes)


def takes_one_shot(call: Call) -> bool:
    if call.forced in _NAMES[1:]:
        return call.forced == "one-shot"
    return call.at_most(call.request.message_bytes, call.target.tuning.one_shot_bytes)


def all_reduce(call: Call) -> Route | None:
    if call.request.pattern != PATTERNS["all_reduce"] or not is_wanted(call):
        return None
    if takes_one_shot(call):
        return _route(call, f"OneShotAllReduce<{call.reduction}, {_depth(call)}>")
    ranks = call.target.geometry.ranks
    route = _route(call, f"TwoShotAllReduce<{call.reduction}, {_depth(call, ranks)}>", ranks)
    return route._replace(sends=call.pieces(), receives=call.pieces(), in_pieces=True)


def as_asked(call: Call) -> Route | None:
    if not is_wanted(call):
        return None
    if call.request.pattern.reduces:
        return _route(call, f"PacketReduceScatter<{call.reduction}, {_depth(call)}>")
    return _route(call, f"PacketMove<{_depth(call)}>")


def greatest_depth(target: Target) -> int:
    return max(_IN_FLIGHT // target.geometry.ranks, 1)


def _depth(call: Call, pieces: int = 1) -> int:
    """How many packets of each peer a thread polls at a time. More than one pays once a window has several batches."""
    geometry = call.target.geometry
    if not call.target.on_gpu or geometry.packet_bytes <= BATCH_BYTES or greatest_depth(call.target) == 1:
        return 1
    shallow = call.at_most(call.request.longest_bytes, pieces * geometry.channels * BATCH_BYTES)
    return 1 if shallow else greatest_depth(call.target)


def _route(call: Call, cpp: str, pieces: int = 1) -> Route:
    target = call.target
    route = Route("packet", cpp, target.windows(target.geometry.packet_bytes))
    least_bytes = pieces * target.geometry.channels * LEAST_WINDOW_BYTES
    is_narrow = target.on_gpu and call.at_most(call.request.longest_bytes, least_bytes)
    return route._replace(threads=_NARROW_THREADS) if is_narrow else route
