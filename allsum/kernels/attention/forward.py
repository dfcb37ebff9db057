"""The steps and workspaces around a forward kernel, whichever family's it is."""

import math

from allsum.kernels.attention import tiling
from allsum.kernels.attention.launches import Launches, Schedule, kernel_source
from allsum.kernels.operands import divide_up
from allsum.kernels.tiles.program import Piece, Placed, Step
from allsum.runtime.dtypes import FLOAT32

_APPEND_WARPS = 4
_WEIGHT_COLUMNS = 8  # after a part's values: two for its `RowWeight`, and the rest to fill a sector
_MOST_PART_BYTES = 256 << 20  # a call that would need more has fewer splits, unless it asks for them


def _part_shape(launches: Launches) -> tuple[int, ...]:
    return *launches.invocation.output_result[0][:-1], tiling.columns(launches.problem.hdim_v) + _WEIGHT_COLUMNS


def affordable_splits(launches: Launches) -> int:
    """An invariant call has a part for each run of keys, so it can afford all of its splits or none."""
    problem, room = launches.problem, _MOST_PART_BYTES // max(FLOAT32.itemsize * math.prod(_part_shape(launches)), 1)
    if problem.invariant:
        return problem.num_splits if 1 < tiling.most_runs(problem) <= room else 1
    return problem.num_splits if launches.invocation.request.num_splits else max(1, min(problem.num_splits, room))


class Forward:
    """Adds what comes before the kernel. A group's query heads may share its tiles, and so one read of their keys."""

    def __init__(self, launches: Launches, tile_queries: int, tile_keys: int, shares_tiles: bool) -> None:
        invocation, problem, arrays = launches.invocation, launches.problem, launches.arrays
        self._launches, self._tile_queries = launches, tile_queries
        self._heads_per_tile = problem.nhead_q // problem.nhead_k if shares_tiles else 1
        launches.add_offset_check(tile_queries)

        cache = launches.formats(K="k", V="v") | {"kCached": "cache_lengths" in arrays}
        cache |= {"kCacheStarts": problem.has_cache_starts, "kPageSize": problem.page_size}
        if table := arrays.get("block_table"):
            cache["Page"] = f"u{table.operand.dtype}"
        if rows := problem.batch * problem.nhead_k * invocation.new_keys:
            source = kernel_source("forward.cuh", "append", cache | {"kWarps": _APPEND_WARPS})
            pieces, blocks = launches.call(launches.schedule(0, 0)), divide_up(rows, _APPEND_WARPS)
            launches.program.steps.append(Step(source, pieces, blocks, _APPEND_WARPS, overlap=True))

        self._parts = {}
        if problem.num_splits > 1:
            shape = (tiling.most_runs(problem) if problem.invariant else problem.num_splits, *_part_shape(launches))
            self._parts["parts"] = launches.program.workspace(shape, FLOAT32, "p" + launches.row_axes)
        self.options = launches.shape_options() | launches.score_options() | cache
        self.options |= launches.formats(Q="q", Output="output") | {"kQueries": tile_queries, "kKeys": tile_keys}
        self.options |= {"kSinks": problem.has_sinks, "kInvariant": problem.invariant, "kSplit": bool(self._parts)}
        self.options |= {"kHeadsPerTile": self._heads_per_tile, "kTakes": f"Takes::{launches.takes}"}
        self.schedule = launches.schedule(
            launches.tile_count(invocation.queries * self._heads_per_tile, tile_queries),
            problem.nhead_q // self._heads_per_tile,
            problem.num_splits,
            launches.key_bytes_per_query_head(),
        )

    def call(self, schedule: Schedule, **more: Placed) -> list[Piece]:
        return self._launches.call(schedule, **self._parts, **more)

    def add(self, kernel: Step) -> None:
        self._launches.program.steps += [kernel, self._merge()] if self._parts else [kernel]

    def _merge(self) -> Step:
        problem, schedule = self._launches.problem, self.schedule._replace(section=1)
        queries = 1 if self._launches.takes == "short_sequences" else problem.seqlen_q  # as most such sequences have
        row_blocks = min(1 << (queries * self._heads_per_tile - 1).bit_length(), self._tile_queries)
        warps = divide_up(problem.hdim_v, 32)
        source = kernel_source("splits.cuh", "merge_splits", self.options | {"kWarps": warps, "kRowBlocks": row_blocks})
        return Step(source, self.call(schedule), schedule.blocks // schedule.splits * row_blocks, warps, overlap=True)
