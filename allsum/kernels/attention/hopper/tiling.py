"""Tile sizes of the Hopper kernels, measured on an H200, and the shared memory that they take."""

import dataclasses
import math
from dataclasses import dataclass

from allsum.kernels.attention import tiling as portable
from allsum.kernels.attention.problem import Problem
from allsum.kernels.attention.tiling import columns, has_float8
from allsum.kernels.operands import divide_up
from allsum.kernels.tiles.architectures import shared_limit
from allsum.kernels.tiles.hopper.tensor_map import GROUP_ROWS, PANEL_BYTES

_CONTROL_BYTES = 1024  # barriers, and the board of work
_MOST_STAGES = 8
_PREFETCHED_TILES = 2

# What a decode's time is made of, in the keys that a block would read meanwhile if all read at once.
_KEYS_PER_WORK, _KEYS_PER_MERGE = 16, 128
_TIME_ALONE = 0.3  # of a work, when no other block competes for memory
_MOST_DECODE_SPLITS = 66  # a merge takes its parts in turn


@dataclass(frozen=True)
class ForwardTiles:
    groups: int
    keys: int
    stages: int = 2
    load_registers: int = 24  # of each loading thread; the computing ones share the rest
    raw_stages: int = 0  # of float8 that waits to be widened or transposed
    outboxes: bool = True  # without them, the output is stored from registers
    ahead: int = 4  # tiles that are left to load when a block takes its next work
    stashes_in_outbox: bool = False  # the sums of earlier runs, for which it doubles
    prefetched: int = 0  # tiles, while the kernel before still runs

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
_FLOAT8_PRODUCTS = {
    64: ForwardTiles(3, 128, 3, 32, 2),
    128: ForwardTiles(3, 96, 3, 32, 2),
    256: ForwardTiles(2, 96, 2, 40, 2),
}
_BACKWARD = {64: BackwardTiles(128, 128), 128: BackwardTiles(64, 128), 256: BackwardTiles(64, 64, 2)}


def width(problem: Problem) -> int:
    return next(most for most in (64, 128, 256) if max(problem.hdim_q, problem.hdim_v) <= most)


def widens(problem: Problem) -> bool:
    return has_float8(problem) and not problem.float8_products


def _filled(problem: Problem, tiles: ForwardTiles, kind: str) -> ForwardTiles:
    """With as many stages of that kind as fit."""
    choices = (dataclasses.replace(tiles, **{kind: count}) for count in range(_MOST_STAGES, 1, -1))  # type: ignore[arg-type]
    return next(each for each in choices if forward_shared_bytes(problem, each) <= shared_limit(problem.arch))


def forward_tiles(problem: Problem) -> ForwardTiles:
    """Unless a call is long or has float8 products, its tile of keys is `portable.invariant_tiles`'."""
    if problem.float8_products:
        return _FLOAT8_PRODUCTS[width(problem)]
    tiles = _FORWARD[width(problem)]
    if widens(problem):
        return _filled(problem, ForwardTiles(2, tiles.keys, load_registers=40, outboxes=False), "raw_stages")
    if problem.num_splits > 1:
        return ForwardTiles(2, tiles.keys, load_registers=40, outboxes=False)
    if problem.invariant and width(problem) <= 128:
        tiles = dataclasses.replace(tiles, stashes_in_outbox=True)
    if problem.family == "fwd_splitkv":
        return dataclasses.replace(tiles, load_registers=40) if tiles.groups == 2 else tiles
    seen_keys = problem.seqlen_k if problem.mask_type == "none" else problem.seqlen_k - problem.seqlen_q // 2
    is_long = min(problem.seqlen_q, seen_keys) >= _LONG and not problem.window and not problem.invariant
    return _LONG_128 if width(problem) == 128 and is_long else tiles


def decode_tiles(problem: Problem) -> ForwardTiles:
    prefetched = 0 if problem.group_mode else _PREFETCHED_TILES  # packed offsets may not have been checked yet
    tiles = ForwardTiles(1, _FORWARD[width(problem)].keys, load_registers=128, outboxes=False, prefetched=prefetched)
    return _filled(problem, tiles, "raw_stages" if widens(problem) else "stages")


def decode_splits(problem: Problem, multiprocessors: int) -> int:
    works, keys, most = problem.batch * problem.nhead_k, portable.seen_keys(problem), portable.most_splits(problem)

    def time(splits: int) -> float:
        rounds, rest = divmod(works * splits, multiprocessors)
        last = _TIME_ALONE + (1 - _TIME_ALONE) * rest / multiprocessors if rest else 0
        return (rounds + last) * (keys / splits + _KEYS_PER_WORK) + _KEYS_PER_MERGE * (splits > 1)

    most = min(most, _MOST_DECODE_SPLITS)
    fewest = min(keys // portable.MOST_KEYS_PER_SPLIT, portable.MOST_WAVES * multiprocessors // works, most)
    return min(range(max(fewest, 1), most + 1), key=time)


def box_keys(problem: Problem, tiles: ForwardTiles) -> int:
    """That the copy engine loads at once. They never cross a page."""
    return math.gcd(problem.page_size, tiles.keys)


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
    key = _row_bytes(key_columns, itemsize)
    outbox = _row_bytes(min(value_columns, 128)) * (tiles.outboxes + tiles.stashes_in_outbox)
    values = value_columns * _row_bytes(tiles.keys, 1) if itemsize == 1 else tiles.keys * _row_bytes(value_columns)
    raw = tiles.keys * _row_bytes(max(value_columns, key_columns * widens(problem)), 1)
    streams = tiles.stages * (tiles.keys * key + values) + tiles.raw_stages * raw
    return tiles.queries * (key + outbox) + streams + _CONTROL_BYTES


def backward_shared_bytes(problem: Problem, tiles: BackwardTiles) -> int:
    pair = 2 * _row_bytes(width(problem))
    scores = (4 if tiles.keys == GROUP_ROWS else 2) * tiles.keys * _row_bytes(tiles.queries)
    return tiles.keys * pair + tiles.stages * tiles.queries * (pair + 8) + scores + _CONTROL_BYTES
