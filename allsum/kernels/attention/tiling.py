"""Tile sizes and split counts for the portable kernels. The defaults were measured on an H100."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from allsum.kernels.attention.config import FlashAttentionConfig
from allsum.kernels.attention.problem import MOST_SPLITS, Problem
from allsum.kernels.operands import divide_up
from allsum.kernels.tiles.architectures import capability, shared_limit

DECODE_ROWS = 64  # up to this many queries for each head of keys, reading the keys is most of the time

_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
_SMALLEST, _LARGEST = 16, 128  # side of a tile: one tensor-core step, and the most that `Flags` covers

_FEWEST_KEYS_PER_SPLIT = 128  # below this, writing and merging a part costs more than the split saves
MOST_KEYS_PER_SPLIT = 4096  # so that one long sequence among short ones does not run alone
MOST_WAVES = 8  # bounds the memory for parts
_SHORT_RUN, _SHORT_RUNS, _LONG_RUN = 1024, 4, 2048  # as in runs.cuh


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int = 2
    resident: int = 1  # blocks on a multiprocessor that the compiler leaves registers for


# By the widest dimension that each entry serves. With 32 rows a warp, a forward pass reads half as much shared memory.
_FORWARD = {
    2: {64: Tiles(128, 64, 4, resident=2), 128: Tiles(128, 64, 4), 256: Tiles(128, 64, 8)},
    4: {64: Tiles(128, 16, 4), 128: Tiles(64, 32, 4), 256: Tiles(64, 16, 4)},
}
_BACKWARD = {
    2: {64: Tiles(32, 128, 4), 128: Tiles(64, 128, 8), 256: Tiles(64, 64, 8)},
    4: {64: Tiles(32, 64, 4), 128: Tiles(32, 64, 8), 256: Tiles(32, 32, 8)},
}
# One warp takes all the rows and many such blocks share a multiprocessor, each with loads in flight for two stages.
_DECODE_STAGE_BYTES, _DECODE_STAGES = 16 << 10, 3


def element_bytes(problem: Problem) -> int:
    """In shared memory, where float8 is widened."""
    return 4 if problem.data_type == "fp32" else 2


def has_float8(problem: Problem) -> bool:
    return problem.data_type == "fp8" or problem.float8_keys


def columns(dim: int) -> int:
    """The width of a tile. Wide ones are rounded further, so that warps can share them evenly."""
    step = 16 if dim <= 96 else 32
    return divide_up(dim, step) * step


def _row_bytes(problem: Problem, *widths: int) -> int:
    return sum(width * element_bytes(problem) + 16 for width in widths)


def _pair_bytes(problem: Problem) -> int:
    """A key with its value, or a query with its output's gradient."""
    return _row_bytes(problem, columns(problem.hdim_q), columns(problem.hdim_v))


def forward_shared_bytes(problem: Problem, tiles: Tiles) -> int:
    queries = tiles.queries * _row_bytes(problem, columns(problem.hdim_q))
    return queries + tiles.stages * tiles.keys * _pair_bytes(problem)


def key_gradient_shared_bytes(problem: Problem, tiles: Tiles) -> int:
    scores = tiles.queries * _row_bytes(problem, tiles.keys, tiles.keys)
    return (tiles.keys + tiles.stages * tiles.queries) * _pair_bytes(problem) + scores


def query_gradient_shared_bytes(problem: Problem, tiles: Tiles) -> int:
    return (tiles.queries + tiles.stages * tiles.keys) * _pair_bytes(problem)


def _side(wanted: int, most: int = _LARGEST) -> int:
    """The least side of a tile that holds `wanted`."""
    return max(_SMALLEST, min(1 << (wanted - 1).bit_length(), most))


def _default(table: dict[int, dict[int, Tiles]], problem: Problem) -> Tiles:
    widest = max(problem.hdim_q, problem.hdim_v)
    return next(tiles for width, tiles in table[element_bytes(problem)].items() if widest <= width)


def _shrink(problem: Problem, tiles: Tiles, shared_bytes: Callable[[Problem, Tiles], int]) -> Tiles:
    """Halve the longer side until the tiles fit in shared memory, and only then give up stages."""
    while shared_bytes(problem, tiles) > shared_limit(problem.arch):
        if tiles.keys > _SMALLEST and 2 * tiles.keys >= tiles.queries:
            tiles = dataclasses.replace(tiles, keys=tiles.keys // 2)
        elif tiles.queries > _SMALLEST:
            tiles = dataclasses.replace(tiles, queries=tiles.queries // 2, warps=max(tiles.warps // 2, 1))
        else:
            tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
    return tiles


def _is_light(problem: Problem) -> bool:
    """Whether no option needs registers beside those of the plain kernel."""
    heavy = problem.bias_type == "elementwise" or problem.has_dropout or problem.quant_scale or problem.use_paged_kv
    return problem.aligned and not has_float8(problem) and not heavy


def rows_per_key_head(problem: Problem) -> int:
    return problem.seqlen_q * (problem.nhead_q // problem.nhead_k)


def invariant_tiles(problem: Problem) -> Tiles:
    """A row's bits follow the tile of keys. So it depends on no length, and on sm_90 it is the Hopper kernels'."""
    keys = _default(_FORWARD, problem).keys
    if capability(problem.arch) == 90 and element_bytes(problem) == 2 and max(problem.hdim_q, problem.hdim_v) <= 64:
        keys = 128
    return _shrink(problem, Tiles(64, keys, 4), forward_shared_bytes)


def decode_tiles(problem: Problem, config: FlashAttentionConfig | None = None) -> Tiles:
    rows = _side(rows_per_key_head(problem), DECODE_ROWS)
    if problem.invariant:  # warps without rows still share the loads
        return invariant_tiles(problem)
    stage_keys = _DECODE_STAGE_BYTES // ((problem.hdim_q + problem.hdim_v) * element_bytes(problem))
    keys = _side((config and config.block_size_kv) or stage_keys, 64)
    return _shrink(problem, Tiles(rows, keys, rows // 16, _DECODE_STAGES), forward_shared_bytes)


def forward_tiles(problem: Problem, config: FlashAttentionConfig, multiprocessors: int) -> Tiles:
    if problem.invariant:
        return invariant_tiles(problem)
    tiles = _default(_FORWARD, problem)
    rows_per_warp = tiles.queries // tiles.warps
    blocks = problem.batch * problem.nhead_q * divide_up(problem.seqlen_q, tiles.queries) * problem.num_splits
    if not _is_light(problem):
        rows_per_warp = 16
    elif blocks < multiprocessors and not config.block_size_q:
        tiles = dataclasses.replace(tiles, queries=64)
    queries = _side(config.block_size_q or min(tiles.warps * rows_per_warp, tiles.queries))
    warps = max(queries // rows_per_warp, min(queries // 16, 4))
    # The tiles of scores and of output both live in registers.
    most_keys = _LARGEST if queries // warps * columns(problem.hdim_v) * element_bytes(problem) <= 4096 else tiles.keys
    tiles = dataclasses.replace(tiles, queries=queries, keys=_side(config.block_size_kv or tiles.keys, most_keys))
    return _shrink(problem, dataclasses.replace(tiles, warps=warps), forward_shared_bytes)


def key_gradient_tiles(problem: Problem, config: FlashAttentionConfig) -> Tiles:
    tiles = _default(_BACKWARD, problem)
    queries = _side(config.block_size_q or tiles.queries, tiles.queries)
    keys = _side(config.block_size_kv or tiles.keys, tiles.keys)
    warps = max(tiles.warps * keys // tiles.keys, min(queries // 16, tiles.warps))
    tiles = dataclasses.replace(tiles, queries=queries, keys=keys, warps=warps)
    if key_gradient_shared_bytes(problem, tiles) > shared_limit(
        problem.arch
    ):  # fewer keys would mean more additions to dq
        tiles = dataclasses.replace(tiles, queries=min(queries, 32))
    # The warps stay as they are: they share the gradients of the keys, whatever the number of queries.
    return dataclasses.replace(_shrink(problem, tiles, key_gradient_shared_bytes), warps=warps)


def query_gradient_tiles(problem: Problem) -> Tiles:
    keys = 64 if max(problem.hdim_q, problem.hdim_v) * element_bytes(problem) <= 256 else 32
    return _shrink(problem, Tiles(64, keys, 4), query_gradient_shared_bytes)


def is_decode_shaped(problem: Problem) -> bool:
    if problem.group_mode and not problem.use_paged_kv:
        return False
    return problem.family != "bwd" and rows_per_key_head(problem) <= DECODE_ROWS


def short_queries(problem: Problem) -> int:
    """The most that a packed sequence may have, for a decode kernel to take it."""
    return DECODE_ROWS // (problem.nhead_q // problem.nhead_k)


def seen_keys(problem: Problem) -> int:
    """The most that the queries of a sequence see."""
    if problem.window and problem.window[0] is not None:
        return min(problem.seqlen_k, problem.window[0] + problem.seqlen_q + (problem.window[1] or 0))
    return problem.seqlen_k


def most_runs(problem: Problem) -> int:
    """That the keys of a sequence of an invariant call lie in."""
    short_keys = min(problem.seqlen_k, _SHORT_RUNS * _SHORT_RUN)
    return divide_up(short_keys, _SHORT_RUN) + divide_up(problem.seqlen_k - short_keys, _LONG_RUN)


def most_splits(problem: Problem) -> int:
    """That repay their parts."""
    if problem.invariant:
        return max(1, min(most_runs(problem), divide_up(seen_keys(problem), _SHORT_RUN), MOST_SPLITS))
    return max(1, min(seen_keys(problem) // _FEWEST_KEYS_PER_SPLIT, MOST_SPLITS))


def decode_splits(problem: Problem, multiprocessors: int) -> int:
    """As many as fill whole waves of the GPU."""
    block_bytes = forward_shared_bytes(problem, decode_tiles(problem)) + _RESERVED_SHARED_BYTES
    slots = multiprocessors * ((shared_limit(problem.arch) + _RESERVED_SHARED_BYTES) // block_bytes)
    blocks = problem.batch * problem.nhead_k
    waves = min(divide_up(blocks * divide_up(seen_keys(problem), MOST_KEYS_PER_SPLIT), slots), MOST_WAVES)
    return max(1, min(waves * slots // blocks, most_splits(problem)))


def forward_splits(problem: Problem, slots: int, tile_queries: int) -> int:
    """A few new queries may have a long cache, and too few tiles for the `slots` that the GPU has."""
    blocks = problem.batch * problem.nhead_q * divide_up(problem.seqlen_q, tile_queries)
    return max(1, min(slots // blocks, most_splits(problem))) if problem.family == "fwd_splitkv" else 1


def key_gradient_splits(problem: Problem, tile_queries: int, tile_keys: int, multiprocessors: int) -> int:
    """With few keys or few heads of them, several blocks share the queries that see each tile."""
    blocks = max(problem.batch * problem.nhead_k * divide_up(problem.seqlen_k, tile_keys), 1)
    fewest_steps = 8  # that pay for loading the keys again and for writing one more part
    steps = rows_per_key_head(problem) // tile_queries
    return 1 if blocks >= multiprocessors else max(1, min(2 * multiprocessors // blocks, steps // fewest_steps))
