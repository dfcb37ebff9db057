"""When direct.cuh applies: a large all-reduce of arrays that peers can address."""

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.selection import Call, Shortcut
from allsum.collectives.requests import PATTERNS

_STEP_BYTES = 64 << 10  # one batch of a block's loads


def all_reduce(call: Call) -> Shortcut | None:
    request, target = call.request, call.target
    # Peers address an array from its first byte alone.
    addressable = all(layout.contiguous and pointer % VECTOR_BYTES == 0 for pointer, layout in (call.x, call.out))
    if request.pattern != PATTERNS["all_reduce"] or not (call.shared and addressable):
        return None
    if call.forced != "direct" if call.forced else call.at_most(request.message_bytes, target.tuning.direct_bytes):
        return None
    windows = target.windows(_STEP_BYTES // target.geometry.ranks)
    return Shortcut("direct", f"DirectAllReduce<{call.reduction}, {{fallback}}>", windows, peers_write_output=True)
