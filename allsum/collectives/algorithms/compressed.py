"""When compressed.cuh applies: whenever the caller asks for it."""

from allsum.collectives.algorithms import staged
from allsum.collectives.algorithms.selection import LINE_BYTES, Call, Route
from allsum.collectives.requests import INT8_BLOCK_LENGTH

GPU_TILE_BLOCKS = 32  # one for each thread of a warp


def in_int8(call: Call) -> Route | None:
    request, itemsize = call.request, call.request.dtype.itemsize
    if not request.signature.compress:
        return None
    assert request.signature.op
    arithmetic = f"{request.dtype}, {request.signature.op.capitalize()}"
    if request.pattern.splits:
        route = staged.route(call, f"CompressedReduceScatter<{arithmetic}>")
    else:
        route = staged.in_pieces(call, f"CompressedAllReduce<{arithmetic}>")
    # A slot holds a window's codes, in whole cache lines, and then a scale for each block of each tile.
    tile_blocks = GPU_TILE_BLOCKS if call.target.on_gpu else LINE_BYTES // INT8_BLOCK_LENGTH
    tiles = call.target.geometry.stage_bytes // (tile_blocks * (INT8_BLOCK_LENGTH + max(itemsize, 4)))
    most_codes = tiles * tile_blocks * INT8_BLOCK_LENGTH
    windows = route.windows._replace(most_bytes=most_codes * itemsize, step_bytes=LINE_BYTES * itemsize)
    return route._replace(windows=windows)
