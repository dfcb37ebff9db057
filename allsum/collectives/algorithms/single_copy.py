"""When single_copy.cuh applies: moving large host arrays between processes that may read each other's memory."""

from allsum.collectives.algorithms.selection import Call, Shortcut
from allsum.runtime.layout import overlaps

_LEAST_BYTES = 64 << 10  # of a span that repays a system call


def is_wanted(call: Call) -> bool:
    """The same on every rank, whatever its arrays."""
    if not call.target.reads_peers or call.request.pattern.reduces:
        return False
    return call.forced == "direct" if call.forced else not call.at_most(call.request.longest_bytes, _LEAST_BYTES - 1)


def move(call: Call) -> Shortcut | None:
    pattern = call.request.pattern
    overwrites = pattern.splits and pattern.joins and overlaps(*call.x, *call.out)  # pieces that peers have yet to read
    if is_wanted(call) and call.x[1].contiguous and call.out[1].contiguous and not overwrites:
        return Shortcut("direct", "SingleCopyMove<{fallback}>")
    return None
