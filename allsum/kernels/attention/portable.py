"""Launches of the kernels in forward.cuh and backward.cuh, which run on sm_80 and later."""

from allsum.kernels.attention import tiling
from allsum.kernels.attention.forward import Forward
from allsum.kernels.attention.launches import Launches, kernel_source
from allsum.kernels.attention.merge import merge_step
from allsum.kernels.attention.problem import Problem
from allsum.kernels.attention.tiling import Tiles
from allsum.kernels.tiles.program import Piece, Step, options_of
from allsum.runtime.dtypes import FLOAT32

_HELPER_WARPS = 4


def add_decode(launches: Launches) -> None:
    _add_forward(launches, tiling.decode_tiles(launches.problem, launches.invocation.config), shares_tiles=True)


def forward_splits(problem: Problem, multiprocessors: int) -> int:
    return tiling.forward_splits(problem, 2 * multiprocessors, 64)


def add_forward(launches: Launches) -> None:
    tiles = tiling.forward_tiles(launches.problem, launches.invocation.config, launches.invocation.multiprocessors)
    _add_forward(launches, tiles, shares_tiles=False)


def _add_forward(launches: Launches, tiles: Tiles, shares_tiles: bool) -> None:
    forward = Forward(launches, tiles.queries, tiles.keys, shares_tiles)
    source = kernel_source("forward.cuh", "forward", forward.options | options_of(tiles))
    pieces, shared_bytes = forward.call(forward.schedule), tiling.forward_shared_bytes(launches.problem, tiles)
    forward.add(Step(source, pieces, forward.schedule.blocks, tiles.warps, shared_bytes, overlap=True))


class Backward:
    """The steps and workspaces around the gradients of the keys, whichever family's kernel computes those."""

    def __init__(self, launches: Launches, tile_queries: int, tile_keys: int, dq_columns: int) -> None:
        invocation, problem, program, arrays = launches.invocation, launches.problem, launches.program, launches.arrays
        self._launches, self._tile_queries = launches, tile_queries
        launches.add_offset_check()
        self._deterministic = invocation.request.deterministic
        self._by_queries = launches.schedule(launches.tile_count(invocation.queries, tile_queries), problem.nhead_q)
        rows = (self._by_queries.sequences, problem.nhead_q, self._by_queries.tiles * tile_queries)
        arrays["statistics"] = program.workspace((2, *rows), FLOAT32, "pbhr")
        if not self._deterministic:
            arrays["dq_sum"] = program.workspace((*rows, dq_columns), FLOAT32, "bhrc")
        if "dsinks" in arrays:
            count = self._by_queries.sequences * self._by_queries.tiles
            arrays["dsinks_parts"] = program.workspace((count, problem.nhead_q), FLOAT32, "ph")

        splits = tiling.key_gradient_splits(problem, tile_queries, tile_keys, invocation.multiprocessors)
        row_bytes = (problem.hdim_q + problem.hdim_v) * tiling.element_bytes(problem) + 4 * problem.hdim_q
        tiles = launches.tile_count(invocation.keys, tile_keys)
        self.schedule = launches.schedule(tiles, problem.nhead_k, splits, tiling.rows_per_key_head(problem) * row_bytes)
        self.parts = {  # stand in for dk and dv, if blocks share keys
            name: program.workspace((splits, *arrays[name].operand.shape), FLOAT32, "p" + launches.row_axes)
            for name in (("dk", "dv") if splits > 1 else ())
        }
        self._shape = launches.shape_options() | {"kPaddedQueries": tile_queries, "kKeyColumns": dq_columns}
        self.options = self._shape | launches.score_options() | {"kAddsQueryGradients": not self._deterministic}
        self.options |= {"GradK": (arrays | self.parts)["dk"].cpp_format}
        self.options |= {"GradV": (arrays | self.parts)["dv"].cpp_format}

    def call(self) -> list[Piece]:
        return self._launches.call(self.schedule, **self.parts)

    def add_around(self, key_gradients: Step) -> None:
        launches = self._launches
        options = launches.formats(Output="output", GradOut="grad_out")
        options |= {"kWarps": _HELPER_WARPS, "kPlainScores": self.options["kPlainScores"]}
        options["kSinks"] = "dsinks" in launches.arrays
        launches.program.steps += [
            self._over_queries("prepare", options, _HELPER_WARPS),
            key_gradients,
            *(merge_step([part], [], launches.arrays[name], None) for name, part in self.parts.items()),
            self._query_gradients()
            if self._deterministic
            else self._over_queries("finish", launches.formats(GradQ="dq"), self._tile_queries // 16),
        ]
        if dsinks := launches.arrays.get("dsinks"):
            launches.program.steps.append(merge_step([launches.arrays["dsinks_parts"]], [], dsinks, None))

    def _over_queries(self, kernel: str, options: dict[str, object], warps: int) -> Step:
        source = kernel_source("backward.cuh", kernel, self._shape | options)
        return Step(source, self._launches.call(self._by_queries), self._by_queries.blocks, warps, overlap=True)

    def _query_gradients(self) -> Step:
        launches, problem = self._launches, self._launches.problem
        tiles = tiling.query_gradient_tiles(problem)
        count = launches.tile_count(launches.invocation.queries, tiles.queries)
        schedule = launches.schedule(count, problem.nhead_q, 1, launches.key_bytes_per_query_head())
        options = launches.shape_options() | launches.score_options() | options_of(tiles)
        options |= launches.formats(Q="q", K="k", V="v", GradOut="grad_out", GradQ="dq")
        source = kernel_source("backward.cuh", "query_gradients", options | {"kPaddedQueries": self._tile_queries})
        shared_bytes = tiling.query_gradient_shared_bytes(problem, tiles)
        return Step(source, launches.call(schedule), schedule.blocks, tiles.warps, shared_bytes)


def add_backward(launches: Launches) -> None:
    problem = launches.problem
    tiles = tiling.key_gradient_tiles(problem, launches.invocation.config)
    backward = Backward(launches, tiles.queries, tiles.keys, tiling.columns(problem.hdim_q))
    options = backward.options | options_of(tiles) | launches.formats(Q="q", K="k", V="v", GradOut="grad_out")
    source = kernel_source("backward.cuh", "key_gradients", options)
    shared_bytes = tiling.key_gradient_shared_bytes(problem, tiles)
    backward.add_around(Step(source, backward.call(), backward.schedule.blocks, tiles.warps, shared_bytes))
