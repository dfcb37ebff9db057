"""Which problems the Hopper kernels take, and their launches."""

import dataclasses
import struct

from allsum.kernels.attention import tiling as portable
from allsum.kernels.attention.forward import Forward
from allsum.kernels.attention.hopper import maps, tiling
from allsum.kernels.attention.launches import Launches, Schedule, kernel_source
from allsum.kernels.attention.portable import Backward
from allsum.kernels.attention.problem import Problem
from allsum.kernels.operands import divide_up
from allsum.kernels.tiles.architectures import capability
from allsum.kernels.tiles.hopper.tensor_map import ARCH, GROUP_ROWS, NO_MAP
from allsum.kernels.tiles.program import Piece, Placed, Step, options_of, tensor
from allsum.runtime.dtypes import FLOAT16, INT32

_WARP_ROWS = 16
_PACKED_KEY_HEADS = 16  # that are worked on together: more spread the work better, and fewer share more reads
_NARROWEST = 33  # below this, most of each 64-column panel would be padding
_FEWEST_TICKET_KEYS = 512  # of a decode's works. Shorter ones are too alike to repay the kernel that clears tickets
_YIELDING_BLOCKS, _FEWEST_YIELDING_KEYS = 32, 2048  # a collective's blocks, and works that repay a new block's start
_WIDEN_FIRST_ROWS = 4096  # queries for each head of keys, from which widening float8 once repays its pass
_WIDEN_WARPS, _WIDEN_COLUMNS = 4, 8192  # of a block, over all of its rows


def obstacle(problem: Problem) -> str | None:
    """Why neither pass can run `problem`."""
    needs = {
        f"it needs sm_90, and arch is {problem.arch}": capability(problem.arch) == 90,
        "it does not take fp32": problem.data_type != "fp32",
        f"it takes head dimensions from {_NARROWEST} up": min(problem.hdim_q, problem.hdim_v) >= _NARROWEST,
        "it takes no int8 keys": portable.has_float8(problem) or not problem.quant_scale,
        "it takes no bias, ALiBi or dropout": problem.bias_type == "none" and not problem.has_dropout,
        "it needs aligned rows and positive strides": problem.aligned and problem.positive_strides,
        "it needs at least one query and one key": problem.batch * problem.seqlen_q * problem.seqlen_k > 0,
    }
    return next((need for need, met in needs.items() if not met), None)


def forward_splits(problem: Problem, multiprocessors: int) -> int:
    return portable.forward_splits(problem, multiprocessors, 2 * GROUP_ROWS)


def add_decode(launches: Launches) -> None:
    launches.problem = problem = dataclasses.replace(launches.problem, float8_products=False)
    tiles = tiling.decode_tiles(problem)
    forward = Forward(launches, tiles.queries, tiles.keys, shares_tiles=True)
    takes_tickets = portable.seen_keys(problem) > _FEWEST_TICKET_KEYS * problem.num_splits
    schedule = forward.schedule._replace(section=problem.nhead_k)  # so that a page's heads are read together
    _add_kernel(launches, forward, tiles, schedule, takes_tickets)


def add_forward(launches: Launches) -> None:
    problem, given = launches.problem, dict(launches.arrays)
    is_long = portable.rows_per_key_head(problem) >= _WIDEN_FIRST_ROWS
    if tiling.widens(problem) and problem.data_type == "fp8" and problem.family == "fwd" and is_long:
        launches.arrays |= {name: _widened(launches, given[name]) for name in "qkv"}
        launches.problem = dataclasses.replace(problem, data_type="fp16")
    tiles = tiling.forward_tiles(launches.problem, launches.invocation.multiprocessors)
    forward = Forward(launches, tiles.queries, tiles.keys, shares_tiles=False)
    if problem.float8_products:
        forward.options |= {"T": given["q"].operand.dtype, "kKeyColumns": tiling.forward_columns(problem)[0]}
    yielding = _YIELDING_BLOCKS * (portable.seen_keys(problem) >= _FEWEST_YIELDING_KEYS)
    schedule = _dealt(launches, forward.schedule)._replace(yielding=yielding)
    _add_kernel(launches, forward, tiles, schedule, takes_tickets=True)


def _widened(launches: Launches, narrow: Placed) -> Placed:
    wide = launches.program.workspace(narrow.operand.shape, FLOAT16, narrow.axes)
    lengths = {"b": 1} | dict(zip(narrow.axes, narrow.operand.shape, strict=True))
    rows = _WIDEN_COLUMNS // lengths["c"]
    options = {"From": narrow.cpp_format, "kWarps": _WIDEN_WARPS, "kRows": rows}
    source = kernel_source("hopper/float8_loads.cuh", "hopper::widen_rows", options)
    pieces = [*tensor(narrow), *tensor(wide), struct.pack("2i", lengths["h"], lengths["r"])]
    blocks = lengths["b"] * lengths["h"] * divide_up(lengths["r"], rows)
    launches.program.steps.append(Step(source, pieces, blocks, _WIDEN_WARPS, overlap=True, arch=ARCH))
    return wide


def _dealt(launches: Launches, schedule: Schedule) -> Schedule:
    """The order of work that dealing.cuh describes."""
    problem, blocks = launches.problem, launches.invocation.multiprocessors
    if problem.group_mode:
        return schedule._replace(section=min(_PACKED_KEY_HEADS * problem.nhead_q // problem.nhead_k, problem.nhead_q))
    keys = problem.seqlen_k if problem.family == "fwd" else 0  # a cache's length is unknown, and a prompt may fill it
    if problem.mask_type == "none" or problem.window or keys >= 2 * problem.seqlen_q or schedule.splits > 1:
        return schedule._replace(section=1)
    rounds, left_over = divmod(schedule.blocks, 2 * blocks)
    pairs = rounds * blocks + (divide_up(left_over, 2) if left_over > blocks else 0)
    schedule = schedule._replace(section=1 + schedule.tiles % 2, pairs=pairs)  # a section is whole pairs
    if not (rounds and 0 < left_over <= blocks):
        return schedule
    spared = 2 * divide_up(left_over, 2 * divide_up(schedule.heads * schedule.sequences, schedule.section))
    if 2 * spared > schedule.tiles:
        return schedule
    return schedule._replace(spared=spared, sparing=divide_up(left_over, spared))


def _add_kernel(
    launches: Launches, forward: Forward, tiles: tiling.ForwardTiles, schedule: Schedule, takes_tickets: bool
) -> None:
    problem, arrays, program = launches.problem, launches.arrays, launches.program
    blocks, tickets = min(schedule.blocks, launches.invocation.multiprocessors), {}
    if takes_tickets and schedule.blocks > 2 * blocks:
        tickets["tickets"] = program.workspace((1,), INT32, "c")
        source = kernel_source("hopper/dealing.cuh", "hopper::clear_tickets", {})
        program.steps.append(Step(source, [tickets["tickets"].slot], 1, 1, overlap=True, arch=ARCH))
        blocks += schedule.yielding
    else:
        schedule = schedule._replace(yielding=0)

    box_keys = tiling.box_keys(problem, tiles.keys)
    (k, k_strides), (v, v_strides) = (maps.key_map(arrays[name], box_keys, problem) for name in "kv")
    q = maps.row_map(arrays["q"], GROUP_ROWS) if tiles.groups > 1 else NO_MAP
    output = maps.row_map(arrays["output"], _WARP_ROWS) if tiles.outboxes else NO_MAP
    pieces = [q, k, v, output, k_strides, v_strides, *forward.call(schedule, **tickets)]
    options = forward.options | options_of(tiles) | {"kBoxKeys": box_keys}
    warps, shared_bytes = 4 * (tiles.groups + 1 + tiling.widens(problem)), tiling.forward_shared_bytes(problem, tiles)
    source = kernel_source("hopper/forward.cuh", "hopper::forward", options)
    forward.add(Step(source, pieces, blocks, warps, shared_bytes, overlap=True, arch=ARCH))


def add_backward(launches: Launches) -> None:
    problem, tiles = launches.problem, tiling.backward_tiles(launches.problem)
    backward = Backward(launches, tiles.queries, tiles.keys, tiling.width(problem))
    source = kernel_source("hopper/backward.cuh", "hopper::key_gradients", backward.options | options_of(tiles))
    box_rows = {"q": tiles.queries, "k": tiles.keys, "v": tiles.keys, "grad_out": tiles.queries}
    arrays = launches.arrays | backward.parts
    box_rows |= {"dk": _WARP_ROWS, "dv": _WARP_ROWS}
    pieces: list[Piece] = [*(maps.row_map(arrays[name], rows) for name, rows in box_rows.items()), *backward.call()]
    shared_bytes = tiling.backward_shared_bytes(problem, tiles)
    backward.add_around(Step(source, pieces, backward.schedule.blocks, 12, shared_bytes, overlap=True, arch=ARCH))
