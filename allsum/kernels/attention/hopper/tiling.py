"""Tile sizes of the Hopper kernels, measured on an H200, and the shared memory that they take."""

from dataclasses import dataclass

from allsum.kernels.attention.hopper.tensor_map import PANEL_BYTES
from allsum.kernels.attention.problem import Problem
from allsum.kernels.attention.tiling import columns, divide_up

GROUP_ROWS = 64
_CONTROL_BYTES = 512  # barriers, and the board of work


@dataclass(frozen=True)
class ForwardTiles:
    groups: int
    keys: int
    stages: int = 2
    load_registers: int = 24  # of each loading thread; the computing ones share the rest
    raw_stages: int = 0  # of values that wait to be transposed

    @property
    def queries(self) -> int:
        return self.groups * GROUP_ROWS


@dataclass(frozen=True)
class BackwardTiles:
    queries: int
    keys: int
    stages: int = 3


_FORWARD = {64: ForwardTiles(3, 128, 2, 32), 128: ForwardTiles(2, 128), 256: ForwardTiles(2, 64)}
# A third group hides more of the exponentials, but wastes more at the edges of short sequences.
_LONG_128, _LONG = ForwardTiles(3, 80, 3, 32), 4096
# A tile of keys and one of values pass through the loading warps' registers.
_WIDENING = {
    64: ForwardTiles(2, 128, load_registers=88),
    128: ForwardTiles(2, 128, load_registers=104),
    256: ForwardTiles(2, 32, 4, 88),
}
_FLOAT8_PRODUCTS = {
    64: ForwardTiles(3, 128, 3, 32, 2),
    128: ForwardTiles(3, 96, 3, 32, 2),
    256: ForwardTiles(2, 96, 2, 40, 2),
}
_BACKWARD = {64: BackwardTiles(128, 128), 128: BackwardTiles(64, 128), 256: BackwardTiles(64, 64, 2)}


def width(problem: Problem) -> int:
    return next(most for most in (64, 128, 256) if max(problem.hdim_q, problem.hdim_v) <= most)


def forward_tiles(problem: Problem) -> ForwardTiles:
    if problem.data_type == "fp8":
        return (_FLOAT8_PRODUCTS if problem.float8_products else _WIDENING)[width(problem)]
    seen_keys = problem.seqlen_k if problem.mask_type == "none" else problem.seqlen_k - problem.seqlen_q // 2
    is_long = min(problem.seqlen_q, seen_keys) >= _LONG and not problem.window
    return _LONG_128 if width(problem) == 128 and is_long else _FORWARD[width(problem)]


def backward_tiles(problem: Problem) -> BackwardTiles:
    return _BACKWARD[width(problem)]


def forward_columns(problem: Problem) -> tuple[int, int]:
    """Of keys and of values. A product is 32 bytes deep."""
    step = 32 if problem.float8_products else 16
    return divide_up(columns(problem.hdim_q), step) * step, columns(problem.hdim_v)


def _row_bytes(count: int, itemsize: int = 2) -> int:
    return PANEL_BYTES * divide_up(count * itemsize, PANEL_BYTES)


def forward_shared_bytes(problem: Problem, tiles: ForwardTiles) -> int:
    (key_columns, value_columns), itemsize = forward_columns(problem), 1 if problem.float8_products else 2
    key, outbox = _row_bytes(key_columns, itemsize), _row_bytes(min(value_columns, 128))
    raw = tiles.keys * _row_bytes(value_columns, itemsize)
    values = value_columns * _row_bytes(tiles.keys, itemsize) if problem.float8_products else raw
    streams = tiles.stages * (tiles.keys * key + values) + tiles.raw_stages * raw
    return tiles.queries * (key + outbox) + streams + _CONTROL_BYTES


def backward_shared_bytes(problem: Problem, tiles: BackwardTiles) -> int:
    pair = 2 * _row_bytes(width(problem))
    scores = (4 if tiles.keys == GROUP_ROWS else 2) * tiles.keys * _row_bytes(tiles.queries)
    return tiles.keys * pair + tiles.stages * tiles.queries * (pair + 8) + scores + _CONTROL_BYTES
