"""`dispatch` and `combine`: their checks, signatures and plans. routing.py moves the rows."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from allsum.collectives.ops import routing, steps
from allsum.collectives.ops.basic import as_counts
from allsum.collectives.ops.routing import Host, Router, WayBack
from allsum.collectives.ops.steps import Steps
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import World
from allsum.collectives.signature import Signature
from allsum.runtime.arrays import Array, as_numpy, new_array, require_output, view
from allsum.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, NUMBERS, DType
from allsum.runtime.layout import Layout, overlaps

MOST_EXPERTS = 1 << 20
MOST_ROWS = (1 << 31) - 1  # offsets are int32


@dataclass(frozen=True, eq=False)
class Route:
    """Where a `dispatch` sent the tokens. The rows from `offsets[e]` up to `offsets[e + 1]` are for `experts[e]`."""

    offsets: Array
    experts: tuple[int, ...]  # this rank's
    # The rest are the options and the last arrays of `plan_combine`.
    options: tuple[Any, ...] = field(repr=False)
    arrays: tuple[Host, ...] = field(repr=False)


def default_placement(num_experts: int, ranks: int) -> list[int]:
    """Consecutive experts. Where they do not divide, the first ranks have one more."""
    each, rest = divmod(num_experts, ranks)
    return [rank for rank in range(ranks) for _ in range(each + (rank < rest))]


def as_placement(placement: Any) -> tuple[int, ...] | None:
    return as_counts(placement, "placement", "a rank for each expert")


def parts_of(x: Any, name: str) -> tuple[Array, Array]:
    """The values, and their scales or None."""
    if not isinstance(x, tuple | list):
        return x, None
    if len(x) != 2 or x[0] is None or x[1] is None:
        raise TypeError(f"{name} is a {type(x).__name__}; expected an array, or a pair of values and scales")
    return x[0], x[1]


def plan_dispatch(
    cache: PlanCache,
    arrays: tuple[Array, ...],
    access: object,
    num_experts: int,
    max_tokens: int | None,
    placement: tuple[int, ...] | None,
) -> Plan:
    """`arrays` are the values, their scales, the ids, and an output for each of the first two."""
    world, name = cache.world, "x" if arrays[1] is None else "x[0]"
    steps.require_host(view(arrays[0], name)[1], "dispatch")
    parts = [x := _checked(arrays[0], name, list(NUMBERS.values()), "tokens", "hidden")]
    if arrays[1] is not None:
        has_columns = view(arrays[1], "x[1]")[1].ndim != 1
        parts.append(_checked(arrays[1], "x[1]", [FLOAT32], x.shape[0], *["scales"] * has_columns))
    tokens, k = _checked(arrays[2], "expert_ids", [INT32, INT64], x.shape[0], "k").shape
    owners, checksum = _checked_placement(placement, num_experts, world.size)
    room = _room_for(tokens, max_tokens, world.size * k)
    _check_outputs(arrays[3:], parts, room)

    scales = sum(part.ndim + sum(part.shape[1:]) for part in parts[1:])
    optional = np.trim_zeros([0 if max_tokens is None else max_tokens + 1, scales, checksum], "b")
    signature = Signature.of("dispatch", x.shape[1:], x.dtype, details=(k, num_experts, *optional))
    router = Router(world, owners)

    def run(*arrays: Array) -> tuple[Any, Route]:
        ids = np.array(as_numpy(arrays[2]))
        if (wrong := ids[(ids < -1) | (ids >= num_experts)]).size:
            raise ValueError(f"expert_ids holds {wrong[0]}; expected 0 to {num_experts - 1}, or -1 for no expert")
        with Steps(cache, signature, x) as call:
            arrival = router.dispatch(call, [as_numpy(array) for array in arrays[: len(parts)]], ids)
            count = int(arrival.offsets[-1]) if room is None else room
            rows = tuple(
                new_array(like, (count, *like.shape[1:]), like.dtype) if out is None else out
                for like, out in zip(parts, arrays[3:], strict=False)
            )
            arrival.unpack([as_numpy(out) for out in rows])
            as_numpy(offsets := new_array(x, arrival.offsets.shape, INT32))[:] = arrival.offsets
        route = Route(offsets, router.experts, (world, count), (np.array(cache.state.count()), *arrival.way_back))
        return rows if len(rows) > 1 else rows[0], route

    return steps.plan(cache, x, run)


def plan_combine(cache: PlanCache, arrays: tuple[Array, ...], access: object, world: World, rows: int) -> Plan:
    """`arrays` are the experts' outputs, the weights, the output, the number of the dispatch, and its `WayBack`."""
    if world != cache.world:
        raise ValueError(f"route is that of rank {world.rank} of {world.size}; expected one from this communicator")
    steps.require_host(view(arrays[0], "expert_outputs")[1], "combine")
    x = _checked(arrays[0], "expert_outputs", [FLOAT16, BFLOAT16, FLOAT32], rows, "hidden")
    tokens, k = WayBack(*arrays[4:]).places.shape
    if arrays[1] is not None:
        _checked(arrays[1], "weights", [FLOAT32], tokens, k)
    if arrays[2] is None:
        return Plan.allocating(x, {2: (tokens, x.shape[1])})
    require_output(view(arrays[2], "out")[1], "out", (tokens, x.shape[1]), x.dtype, None)

    def run(expert_outputs: Array, weights: Array, out: Array, number: Host, *way_back: Host) -> Array:
        factors = None if weights is None else np.array(as_numpy(weights))  # `out` may overlap them
        with Steps(cache, Signature.of("combine", x.shape[1:], x.dtype, details=(int(number),)), x) as call:
            routing.combine(call, as_numpy(expert_outputs), WayBack(*way_back), factors, as_numpy(out))
        return out

    return steps.plan(cache, x, run)


def _checked(array: Array, name: str, dtypes: Sequence[DType], *axes: int | str) -> Layout:
    """A number among `axes` is the length expected, and a word names any length."""
    layout = view(array, name)[1]
    if layout.gpu is not None:
        raise ValueError(f"{name} is on {layout.device}; expected cpu, where the other arrays are")
    if layout.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {layout.dtype}; expected {' or '.join(map(str, dtypes))}")
    pairs = zip(axes, layout.shape, strict=False)
    if layout.ndim != len(axes) or any(isinstance(axis, int) and axis != length for axis, length in pairs):
        raise ValueError(f"{name} has shape {layout.shape}; expected [{', '.join(map(str, axes))}]")
    return layout


def _checked_placement(placement: tuple[int, ...] | None, num_experts: int, ranks: int) -> tuple[Host, int]:
    """Each expert's rank, and a checksum, which is 0 for the default."""
    if not 1 <= num_experts <= MOST_EXPERTS:
        raise ValueError(f"num_experts is {num_experts}; expected 1 to {MOST_EXPERTS}")
    default = default_placement(num_experts, ranks)
    if placement is None or list(placement) == default:
        return np.array(default), 0
    if len(placement) != num_experts:
        raise ValueError(f"placement has {len(placement)} ranks; expected one for each of the {num_experts} experts")
    for expert, rank in enumerate(placement):
        if not 0 <= rank < ranks:
            raise ValueError(f"placement[{expert}] is {rank}; expected a rank from 0 to {ranks - 1}")
    return np.array(placement), zlib.crc32(repr(placement).encode()) or 1


def _room_for(tokens: int, max_tokens: int | None, rows_for_each: int) -> int | None:
    """In the worst case every entry of every rank names an expert of this one."""
    most_tokens = tokens if max_tokens is None else max_tokens
    if tokens > most_tokens:
        raise ValueError(f"x has {tokens} tokens, and max_tokens is {max_tokens}")
    if (rows := most_tokens * rows_for_each) > MOST_ROWS:
        raise ValueError(f"{most_tokens} tokens on each rank could give one rank {rows} rows; the limit is {MOST_ROWS}")
    return None if max_tokens is None else rows


def _check_outputs(outs: tuple[Array, ...], parts: Sequence[Layout], room: int | None) -> None:
    if not (given := [out for out in outs if out is not None]):
        return
    if room is None:
        raise ValueError("out needs max_tokens, without which only the call finds the number of rows")
    if len(given) != len(parts):
        raise TypeError(f"x has {len(parts)} arrays and out has {len(given)}; expected as many")
    names = ["out"] if len(parts) == 1 else ["out[0]", "out[1]"]
    views = list(map(view, given, names))
    for (_, out), like, name in zip(views, parts, names, strict=True):
        require_output(out, name, (room, *like.shape[1:]), like.dtype, None)
    if len(views) == 2 and overlaps(*views[0], *views[1]):
        raise ValueError("out[0] overlaps out[1]; expected separate memory")
