"""Tile sizes and split counts for the portable kernels. The defaults were measured on an H100."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass

from allsum.kernels.attention.config import MOST_TOKENS, FlashAttentionConfig
from allsum.kernels.attention.problem import MOST_SPLITS, Problem

DECODE_ROWS = 64  # up to this many queries for each head of keys, reading the keys is most of the time

_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # that one block may have
_LEAST_SHARED_KIB = 99
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
_SMALLEST, _LARGEST = 16, 128  # side of a tile: one tensor-core step, and the most that `Flags` covers

_FEWEST_KEYS_PER_SPLIT = 128  # below this, writing and merging a part costs more than the split saves
_MOST_KEYS_PER_SPLIT = 4096  # so that one long sequence among short ones does not run alone
_MOST_WAVES = 8  # bounds the memory for parts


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


def capability(arch: str) -> int:
    """90 for "sm_90" and "sm_90a", and 0 for what is not an NVIDIA GPU."""
    match = re.fullmatch(r"sm_([0-9]+)[af]?", arch)
    return int(match[1]) if match else 0


def shared_limit(problem: Problem) -> int:
    return _SHARED_KIB.get(capability(problem.arch), _LEAST_SHARED_KIB) << 10


def element_bytes(problem: Problem) -> int:
    """In shared memory, where float8 is widened."""
    return 4 if problem.data_type == "fp32" else 2


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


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
    while shared_bytes(problem, tiles) > shared_limit(problem):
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
    return problem.aligned and problem.data_type != "fp8" and not heavy


def rows_per_key_head(problem: Problem) -> int:
    return problem.seqlen_q * (problem.nhead_q // problem.nhead_k)


def decode_tiles(problem: Problem, config: FlashAttentionConfig | None = None) -> Tiles:
    rows = _side(rows_per_key_head(problem), DECODE_ROWS)
    stage_keys = _DECODE_STAGE_BYTES // ((problem.hdim_q + problem.hdim_v) * element_bytes(problem))
    keys = _side((config and config.block_size_kv) or stage_keys, 64)
    return _shrink(problem, Tiles(rows, keys, rows // 16, _DECODE_STAGES), forward_shared_bytes)


def forward_tiles(problem: Problem, config: FlashAttentionConfig, multiprocessors: int) -> Tiles:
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
    if key_gradient_shared_bytes(problem, tiles) > shared_limit(problem):  # fewer keys would mean more additions to dq
        tiles = dataclasses.replace(tiles, queries=min(queries, 32))
    # The warps stay as they are: they share the gradients of the keys, whatever the number of queries.
    return dataclasses.replace(_shrink(problem, tiles, key_gradient_shared_bytes), warps=warps)


def query_gradient_tiles(problem: Problem) -> Tiles:
    keys = 64 if max(problem.hdim_q, problem.hdim_v) * element_bytes(problem) <= 256 else 32
    return _shrink(problem, Tiles(64, keys, 4), query_gradient_shared_bytes)


def is_decode_shaped(problem: Problem) -> bool:
    if problem.group_mode and not (problem.use_paged_kv and problem.batch * DECODE_ROWS <= MOST_TOKENS):
        return False
    return problem.family != "bwd" and rows_per_key_head(problem) <= DECODE_ROWS


def automatic_splits(problem: Problem, multiprocessors: int) -> int:
    """How many blocks share the keys of each tile of queries: as many as fill whole waves of the GPU."""
    if not capability(problem.arch) or not problem.batch * problem.seqlen_q:
        return 1
    keys = problem.seqlen_k
    if problem.window and problem.window[0] is not None:
        keys = min(keys, problem.window[0] + problem.seqlen_q + (problem.window[1] or 0))
    if is_decode_shaped(problem):
        block_bytes = forward_shared_bytes(problem, decode_tiles(problem)) + _RESERVED_SHARED_BYTES
        slots = multiprocessors * ((shared_limit(problem) + _RESERVED_SHARED_BYTES) // block_bytes)
        blocks = problem.batch * problem.nhead_k
        waves = min(divide_up(blocks * divide_up(keys, _MOST_KEYS_PER_SPLIT), slots), _MOST_WAVES)
    elif problem.family == "fwd_splitkv":
        slots, blocks, waves = 2 * multiprocessors, problem.batch * problem.nhead_q * divide_up(problem.seqlen_q, 64), 1
    else:
        return 1
    return max(1, min(waves * slots // blocks, keys // _FEWEST_KEYS_PER_SPLIT, MOST_SPLITS))


def key_gradient_splits(problem: Problem, tile_queries: int, tile_keys: int, multiprocessors: int) -> int:
    """With few keys or few heads of them, several blocks share the queries that see each tile."""
    blocks = max(problem.batch * problem.nhead_k * divide_up(problem.seqlen_k, tile_keys), 1)
    fewest_steps = 8  # that pay for loading the keys again and for writing one more part
    steps = rows_per_key_head(problem) // tile_queries
    return 1 if blocks >= multiprocessors else max(1, min(2 * multiprocessors // blocks, steps // fewest_steps))
