"""Tile sizes of the Hopper kernels, measured on an H100 and an H200, and the shared memory that they take."""

import dataclasses
import math
from dataclasses import dataclass

from allsum.kernels.attention import tiling as portable
from allsum.kernels.attention.problem import Problem
from allsum.kernels.attention.tiling import columns, has_float8
from allsum.kernels.operands import VECTOR_BYTES, divide_up
from allsum.kernels.tiles.architectures import shared_limit
from allsum.kernels.tiles.hopper.tensor_map import GROUP_ROWS, PANEL_BYTES

_CONTROL_BYTES = 1024  # barriers, and the board of work
_MOST_STAGES = 8
_FEWEST_BOX_KEYS = 8  # the rows of the swizzle. Smaller boxes would be too many

# Of keys and values, for each block of a decode. With twice as much in flight, memory is 3% slower.
_DECODE_BYTES_IN_FLIGHT, _DECODE_BYTES_PREFETCHED, _DECODE_BYTES_AHEAD = 96 << 10, 128 << 10, 256 << 10

# What a decode's time is made of, in the 16-bit keys that a block would read meanwhile if all read at once.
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
    stash_in_registers: int = 0  # vectors of each thread, of the sums of earlier runs
    stash_in_shared: int = 0  # the same in the outboxes, which grow to hold them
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
# A third group hides more of the exponentials, but makes fewer and larger works. Pages fit a tile of 64 better.
_THREE_GROUPS, _THREE_GROUPS_OF_64 = ForwardTiles(3, 80, 3, 32), ForwardTiles(3, 64, 4, 32)
_THIRD_GROUP_GAIN, _INVARIANT_THIRD_GROUP_GAIN = 1.08, 1.16
_FEWEST_THIRD_GROUP_KEYS, _FEWEST_THIRD_GROUP_ROUNDS = 512, 4
_INVARIANT = {
    64: ForwardTiles(3, 128, 2, 32, stash_in_shared=8),
    128: ForwardTiles(2, 64, 3, stash_in_registers=4, stash_in_shared=12),
    256: ForwardTiles(2, 64, stash_in_registers=4, stash_in_shared=8),
}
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


def _with_raw_stages(problem: Problem, tiles: ForwardTiles) -> ForwardTiles:
    """As many as fit."""
    choices = (dataclasses.replace(tiles, raw_stages=count) for count in range(_MOST_STAGES, 1, -1))
    return next(each for each in choices if forward_shared_bytes(problem, each) <= shared_limit(problem.arch))


def _usual(problem: Problem) -> ForwardTiles:
    """Every kernel of an invariant call has this tile of keys, as does `portable.invariant_tiles`."""
    return (_INVARIANT if problem.invariant else _FORWARD)[width(problem)]


def _repays_a_third_group(problem: Problem, multiprocessors: int) -> bool:
    def rounds(groups: int) -> int:
        works = problem.batch * problem.nhead_q * divide_up(problem.seqlen_q, groups * GROUP_ROWS)
        return divide_up(works, multiprocessors)

    seen_keys = problem.seqlen_k if problem.mask_type == "none" else problem.seqlen_k - problem.seqlen_q // 2
    if problem.window or seen_keys < _FEWEST_THIRD_GROUP_KEYS or rounds(3) < _FEWEST_THIRD_GROUP_ROUNDS:
        return False
    return 3 * rounds(3) < 2 * rounds(2) * (_INVARIANT_THIRD_GROUP_GAIN if problem.invariant else _THIRD_GROUP_GAIN)


def forward_tiles(problem: Problem, multiprocessors: int) -> ForwardTiles:
    if problem.float8_products:
        return _FLOAT8_PRODUCTS[width(problem)]
    tiles = _usual(problem)
    if widens(problem):
        return _with_raw_stages(problem, ForwardTiles(2, tiles.keys, load_registers=40, outboxes=False))
    if problem.num_splits > 1:
        return ForwardTiles(2, tiles.keys, load_registers=40, outboxes=False)
    if width(problem) == 128 and _repays_a_third_group(problem, multiprocessors):
        if problem.invariant:
            return dataclasses.replace(tiles, groups=3, load_registers=32)
        return _THREE_GROUPS_OF_64 if problem.use_paged_kv else _THREE_GROUPS
    is_cache = problem.family == "fwd_splitkv"
    return dataclasses.replace(tiles, load_registers=40) if is_cache and tiles.groups == 2 else tiles


def decode_tiles(problem: Problem) -> ForwardTiles:
    """Of 16 bits, it has an invariant call's tile of keys, whose small stages keep memory evenly busy."""
    keys = _usual(problem).keys if widens(problem) else _INVARIANT[width(problem)].keys
    stage_bytes = 2 * keys * _row_bytes(width(problem))
    may_guess = box_keys(problem, keys) and not problem.group_mode  # packed offsets may not have been checked yet
    tiles = ForwardTiles(
        groups=1,
        keys=keys,
        load_registers=128,
        outboxes=False,
        ahead=_DECODE_BYTES_AHEAD // stage_bytes,
        stash_in_registers=16 if problem.invariant and width(problem) <= 128 else 0,
        prefetched=_DECODE_BYTES_PREFETCHED // stage_bytes if may_guess else 0,
    )
    if widens(problem):
        return _with_raw_stages(problem, tiles)
    return dataclasses.replace(tiles, stages=max(2, _DECODE_BYTES_IN_FLIGHT // stage_bytes))


def decode_splits(problem: Problem, multiprocessors: int) -> int:
    works, keys, most = problem.batch * problem.nhead_k, portable.seen_keys(problem), portable.most_splits(problem)

    def time(splits: int) -> float:
        rounds, rest = divmod(works * splits, multiprocessors)
        last = _TIME_ALONE + (1 - _TIME_ALONE) * rest / multiprocessors if rest else 0
        reading = keys / splits / (2 if widens(problem) else 1)
        return (rounds + last) * (reading + _KEYS_PER_WORK) + _KEYS_PER_MERGE * (splits > 1)

    most = min(most, _MOST_DECODE_SPLITS)
    fewest = min(keys // portable.MOST_KEYS_PER_SPLIT, portable.MOST_WAVES * multiprocessors // works, most)
    return min(range(max(fewest, 1), most + 1), key=time)


def box_keys(problem: Problem, tile_keys: int) -> int:
    """That the copy engine loads at once, never across pages. It is 0 where warps gather the rows instead."""
    keys = math.gcd(problem.page_size, tile_keys)
    return 0 if keys < _FEWEST_BOX_KEYS or (problem.use_paged_kv and problem.has_cache_starts) else keys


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
    outbox = _row_bytes(min(value_columns, 128)) * tiles.outboxes
    outbox = max(outbox, 2 * VECTOR_BYTES * tiles.stash_in_shared)  # two lanes for each row
    values = value_columns * _row_bytes(tiles.keys, 1) if itemsize == 1 else tiles.keys * _row_bytes(value_columns)
    raw = tiles.keys * _row_bytes(max(value_columns, key_columns * widens(problem)), 1)
    streams = tiles.stages * (tiles.keys * key + values) + tiles.raw_stages * raw
    return tiles.queries * (key + outbox) + streams + _CONTROL_BYTES


def backward_shared_bytes(problem: Problem, tiles: BackwardTiles) -> int:
    pair = 2 * _row_bytes(width(problem))
    scores = (4 if tiles.keys == GROUP_ROWS else 2) * tiles.keys * _row_bytes(tiles.queries)
    return tiles.keys * pair + tiles.stages * tiles.queries * (pair + 8) + scores + _CONTROL_BYTES
