"""Which problems the Hopper kernels take, and their launches."""

import dataclasses

from allsum.kernels.attention.hopper import tiling
from allsum.kernels.attention.hopper.tensor_map import tensor_map
from allsum.kernels.attention.launches import Launches, Schedule
from allsum.kernels.attention.portable import Backward
from allsum.kernels.attention.problem import Problem
from allsum.kernels.attention.program import Piece, Placed, Step, kernel_source
from allsum.kernels.attention.tiling import capability, divide_up

_ARCH = "sm_90a"
_WARP_ROWS = 16
_PACKED_KEY_HEADS = 16  # that are worked on together: more spread the work better, and fewer share more reads
_NARROWEST = 33  # below this, most of each 64-column panel would be padding


def obstacle(problem: Problem) -> str | None:
    """Why neither pass can run `problem`."""
    needs = {
        f"it needs sm_90, and arch is {problem.arch}": capability(problem.arch) == 90,
        "it does not take fp32": problem.data_type != "fp32",
        f"it takes head dimensions from {_NARROWEST} up": min(problem.hdim_q, problem.hdim_v) >= _NARROWEST,
        "it takes no cache": problem.family != "fwd_splitkv",
        "it takes no int8 keys": problem.data_type == "fp8" or not problem.quant_scale,
        "it takes no bias, ALiBi or dropout": problem.bias_type == "none" and not problem.has_dropout,
        "it needs aligned rows and positive strides": problem.aligned and problem.positive_strides,
        "it needs at least one query and one key": problem.batch * problem.seqlen_q * problem.seqlen_k > 0,
    }
    return next((need for need, met in needs.items() if not met), None)


def _tile_options(tiles: tiling.ForwardTiles | tiling.BackwardTiles) -> dict[str, object]:
    fields = dataclasses.asdict(tiles) | {"queries": tiles.queries}
    return {f"k{name.title().replace('_', '')}": value for name, value in fields.items()}


def _maps(arrays: dict[str, Placed], **box_rows: int) -> list[Piece]:
    return [tensor_map(arrays[name], rows) for name, rows in box_rows.items()]


def _forward_schedule(launches: Launches, tile_queries: int) -> Schedule:
    """What `deal` in forward_loads.cuh goes by."""
    problem, invocation = launches.problem, launches.invocation
    schedule = launches.schedule(launches.tile_count(invocation.queries, tile_queries), problem.nhead_q)
    if invocation.packed:
        return schedule._replace(section=min(_PACKED_KEY_HEADS * problem.nhead_q // problem.nhead_k, problem.nhead_q))
    schedule = schedule._replace(section=1 + schedule.tiles % 2)  # whole pairs
    rounds, left_over = divmod(schedule.blocks, 2 * invocation.multiprocessors)
    is_triangle = problem.mask_type != "none" and not problem.window and problem.seqlen_k < 2 * problem.seqlen_q
    if not (is_triangle and rounds and 0 < left_over <= invocation.multiprocessors):
        return schedule
    spared = 2 * divide_up(left_over, 2 * divide_up(schedule.heads * schedule.sequences, schedule.section))
    if 2 * spared > schedule.tiles:
        return schedule
    return schedule._replace(spared=spared, sparing=divide_up(left_over, spared))


def add_forward(launches: Launches) -> None:
    problem, invocation = launches.problem, launches.invocation
    tiles = tiling.forward_tiles(problem)
    schedule = _forward_schedule(launches, tiles.queries)
    blocks = min(schedule.blocks, invocation.multiprocessors)
    options = launches.forward_options() | _tile_options(tiles)
    options |= launches.formats(Q="q", K="k", V="v", Output="output")
    if problem.float8_products:
        options |= {"T": invocation.operands["q"].dtype, "kKeyColumns": tiling.forward_columns(problem)[0]}
    source = kernel_source("hopper/forward.cuh", "hopper::forward", options)
    maps = _maps(launches.arrays, q=tiling.GROUP_ROWS, k=tiles.keys, v=tiles.keys, output=_WARP_ROWS)
    warps, shared_bytes = 4 * (tiles.groups + 1), tiling.forward_shared_bytes(problem, tiles)
    step = Step(source, maps + launches.call(schedule), blocks, warps, shared_bytes, overlap=True, arch=_ARCH)
    launches.program.steps.append(step)


def add_backward(launches: Launches) -> None:
    problem, tiles = launches.problem, tiling.backward_tiles(launches.problem)
    backward = Backward(launches, tiles.queries, tiles.keys, tiling.width(problem))
    source = kernel_source("hopper/backward.cuh", "hopper::key_gradients", backward.options | _tile_options(tiles))
    inputs = {"q": tiles.queries, "k": tiles.keys, "v": tiles.keys, "grad_out": tiles.queries}
    pieces = _maps(launches.arrays | backward.parts, **inputs, dk=_WARP_ROWS, dv=_WARP_ROWS) + backward.call()
    shared_bytes = tiling.backward_shared_bytes(problem, tiles)
    backward.add_around(Step(source, pieces, backward.schedule.blocks, 12, shared_bytes, overlap=True, arch=_ARCH))
