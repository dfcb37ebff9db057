"""When direct.cuh applies: a large call whose input peers can address."""

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.selection import Call, Shortcut
from allsum.collectives.requests import PATTERNS, Access
from allsum.runtime.arrays import View
from allsum.runtime.layout import overlaps

_STEP_BYTES = 64 << 10  # one batch of a block's loads
_ONE_SHOT_RANGE = 4  # up to this many times the least direct size, a barrier costs more than reading everything


def all_reduce(call: Call) -> Shortcut | None:
    request, target = call.request, call.target
    if request.pattern != PATTERNS["all_reduce"] or not _is_wanted(call):
        return None
    if call.access == Access.WRITABLE and _is_addressable(call.out):
        return _shortcut(call, f"WritingAllReduce<{call.reduction}>")._replace(peers_write_output=True)
    if not overlaps(*call.x, *call.out) and (
        target.geometry.ranks == 2 or call.at_most(request.message_bytes, _ONE_SHOT_RANGE * target.tuning.direct_bytes)
    ):
        return _shortcut(call, f"ReadingOneShot<{call.reduction}>")
    windows = target.windows(target.geometry.stage_bytes)
    return _shortcut(call, f"ReadingTwoShot<{call.reduction}>")._replace(windows=windows)


def in_pieces(call: Call) -> Shortcut | None:
    if call.request.pattern == PATTERNS["reduce_scatter"] and _is_wanted(call):
        return _shortcut(call, f"ReadingReduceScatter<{call.reduction}>")
    if call.request.pattern == PATTERNS["all_gather"] and _is_wanted(call):
        return _shortcut(call, "ReadingAllGather")
    return None


def _is_wanted(call: Call) -> bool:
    if call.access == Access.PRIVATE or not _is_addressable(call.x):
        return False
    if call.forced:
        return call.forced == "direct"
    return not call.at_most(call.request.message_bytes, call.target.tuning.direct_bytes)


def _is_addressable(array: View) -> bool:
    """Peers address an array from its first byte alone."""
    return array[1].contiguous and array[0] % VECTOR_BYTES == 0


def _shortcut(call: Call, form: str) -> Shortcut:
    windows = call.target.windows(_STEP_BYTES // call.target.geometry.ranks)
    return Shortcut("direct", f"Direct<{form}, {{fallback}}>", windows)
