"""`dispatch` and `combine`: their checks, signatures and plans.

On one machine each is a kernel of algorithms/experts.py. Between machines, routing.py moves the rows through an engine,
or padded_routing.py in a graph.
"""

import collections
import dataclasses
import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from allsum.collectives.algorithms import experts as kernels
from allsum.collectives.algorithms.experts import HEAD_WORDS, MOST_EXPERTS, MOST_GPU_PLACES, MOST_K, Operand, RouteTable
from allsum.collectives.ops import padded_routing, routing, steps
from allsum.collectives.ops.basic import as_counts
from allsum.collectives.ops.routing import Router, WayBack
from allsum.collectives.ops.steps import Steps
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import World
from allsum.collectives.signature import ROUTE_BITS, Signature
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.runtime.arrays import Array, as_numpy, new_array, require_output, view
from allsum.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, NUMBERS, DType
from allsum.runtime.layout import Layout, overlaps
from allsum.runtime.streams import is_capturing

MOST_ROWS = (1 << 31) - 1  # offsets are int32
MOST_ROW_BYTES = 1 << 28

_PADDED = "staged"  # the algorithm in the signature of a captured call through NCCL, whose steps are others


@dataclass(frozen=True, eq=False)
class Route:
    """Where a `dispatch` sent the tokens. The rows from `offsets[e]` up to `offsets[e + 1]` are for `experts[e]`."""

    offsets: Array
    experts: tuple[int, ...]  # this rank's
    # The rest are the options and the last arrays of `plan_combine`.
    options: tuple[Any, ...] = field(repr=False)
    arrays: tuple[Array, ...] = field(repr=False)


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
    parts = [x := _checked(arrays[0], name, list(NUMBERS.values()), None, "tokens", "hidden")]
    if arrays[1] is not None:
        has_columns = view(arrays[1], "x[1]")[1].ndim != 1
        parts.append(_checked(arrays[1], "x[1]", [FLOAT32], x, x.shape[0], *["scales"] * has_columns))
    tokens, k = _checked(arrays[2], "expert_ids", [INT32, INT64], x, x.shape[0], "k").shape
    if k > MOST_K:
        raise ValueError(f"expert_ids has {k} ids for each token; the limit is {MOST_K}")
    has_kernels = isinstance(cache.transport_for(x, name), PeerMemoryTransport)
    owners, checksum = _checked_placement(placement, num_experts, world.size, has_kernels and x.gpu is not None)
    room = _room_for(tokens, max_tokens, world.size * k)
    _check_outputs(arrays, parts, room)

    scales = sum(part.ndim + sum(part.shape[1:]) for part in parts[1:])
    optional = np.trim_zeros([0 if max_tokens is None else max_tokens + 1, scales, checksum], "b")
    signature = Signature.of("dispatch", x.shape[1:], x.dtype, details=(k, num_experts, *optional))
    own = tuple(expert for expert, rank in enumerate(owners) if rank == world.rank)
    router, launch = None if has_kernels else Router(world, owners), (_plan_dispatch_kernel, signature, _Owners(owners))

    def run(stream: int | None, arrays: tuple[Array, ...]) -> tuple[Any, Route]:
        def new(like: Layout, count: int) -> Array:
            return new_array(like, (count, *like.shape[1:]), like.dtype, stream)

        def rows_for(count: int) -> list[Array]:
            return [new(like, count) if out is None else out for like, out in zip(parts, arrays[3:], strict=False)]

        is_captured = stream is not None and is_capturing(stream)
        if stream is None:
            _require_experts(as_numpy(arrays[2]), num_experts)
        elif room is None and is_captured:
            raise ValueError(
                "this dispatch cannot be captured in a CUDA graph: without max_tokens it waits for the counts"
            )
        tables: tuple[Array, ...]
        offsets, is_padded = new_array(x, (len(own) + 1,), INT32, stream), bool(router and is_captured)
        with Steps(cache, signature._replace(algorithm=_PADDED) if is_padded else signature, x, stream) as call:
            if is_padded and room is not None:
                most, rows, table = max_tokens or 0, rows_for(room), new_array(x, (room,), INT32, stream)
                inputs, tables = (*arrays[: len(parts)], arrays[2]), (np.array(cache.state.count()), table)
                padded_routing.dispatch(call, world, owners, most, inputs, (*rows, offsets, table))
            elif router:
                rows, way_back = router.dispatch(call, arrays[: len(parts)], arrays[2], offsets, room, rows_for)
                most, tables = 0, (np.array(cache.state.count()), *way_back)
            else:
                most, count = (
                    (max_tokens or 0, room) if room is not None else _count(call, launch, arrays, offsets, world)
                )
                rows, table = rows_for(count), new_array(x, (HEAD_WORDS + world.size * (1 + most * k),), INT32, stream)
                call.launch((*launch, most), *arrays[:3], *(*rows, None)[:2], offsets, table)
                tables = (table,)
        route = Route(offsets, own, (world, rows[0].shape[0], tokens, k, most), tables)
        return tuple(rows) if len(rows) > 1 else rows[0], route

    return steps.plan(cache, x, run)


@dataclass(frozen=True, eq=False)
class _Owners:
    """Each expert's rank, as a part of a plan's key that is quick to hash."""

    ranks: tuple[int, ...]


def _operands(arrays: Sequence[Array]) -> list[Operand]:
    return [Operand(index, *(() if each is None else view(each, "an array"))) for index, each in enumerate(arrays)]


def _plan_dispatch_kernel(
    cache: PlanCache, arrays: tuple[Array, ...], access: object, signature: Signature, owners: _Owners, most_tokens: int
) -> Plan:
    """`arrays` are those of `plan_dispatch`, then the offsets and the table of the route."""
    values, scales, ids, *outputs, offsets, table = _operands(arrays)
    x, k = view(arrays[0], "x")[1], view(arrays[2], "expert_ids")[1].shape[1]
    transport, route = cache.transport_for(x, "x"), RouteTable(table, most_tokens, k)
    assert isinstance(transport, PeerMemoryTransport)
    matrices = values, scales, *outputs, ids
    launch = kernels.dispatch_launch(transport.target, signature, matrices, offsets, route, owners.ranks)
    return transport.plan(launch, signature, x)


def _count(call: Steps, launch: tuple[Any, ...], arrays: tuple[Array, ...], offsets: Array, world: World) -> Any:
    """The most tokens of any rank, and this rank's rows."""
    head = call.temporary((HEAD_WORDS + world.size,), INT32)
    call.launch((*launch, 0), *arrays[:3], None, None, offsets, head)
    _, rows, *tokens = call.read(head).tolist()
    _room_for(max(tokens), None, world.size * arrays[2].shape[1])
    return max(tokens), rows


def _require_experts(ids: Array, num_experts: int) -> None:
    if ids.size and (ids.min() < -1 or ids.max() >= num_experts):
        wrong = ids[(ids < -1) | (ids >= num_experts)][0]
        raise ValueError(f"expert_ids holds {wrong}; expected 0 to {num_experts - 1}, or -1 for no expert")


def plan_combine(
    cache: PlanCache,
    arrays: tuple[Array, ...],
    access: object,
    world: World,
    rows: int,
    tokens: int,
    k: int,
    most_tokens: int,
) -> Plan:
    """`arrays` are the experts' outputs, the weights and the output, and then the route.

    That is a kernel's table, or else the number of the dispatch and its padded table or its `WayBack`.
    """
    x = _checked(arrays[0], "expert_outputs", [FLOAT16, BFLOAT16, FLOAT32], None, rows, "hidden")
    transport = cache.transport_for(x, "expert_outputs")
    has_kernels = isinstance(transport, PeerMemoryTransport)
    if world != cache.world or has_kernels != (len(arrays) == 4):
        raise ValueError(f"route is that of rank {world.rank} of {world.size}; expected one from this communicator")
    if has_kernels:
        _checked(arrays[3], "route", [INT32], x, "words")
    if arrays[1] is not None:
        _checked(arrays[1], "weights", [FLOAT32], x, tokens, k)
    if arrays[2] is None:
        return Plan.allocating(x, {2: (tokens, x.shape[1])})
    require_output(view(arrays[2], "out")[1], "out", (tokens, x.shape[1]), x.dtype, x.gpu)
    _refuse_overlaps({"out": arrays[2]}, {"expert_outputs": arrays[0], "weights": arrays[1]})

    def signature(number: int) -> Signature:
        return Signature.of("combine", x.shape[1:], x.dtype, details=(1 << ROUTE_BITS | number % (1 << ROUTE_BITS),))

    if isinstance(transport, PeerMemoryTransport):
        *matrices, table = _operands(arrays)
        launch = kernels.combine_launch(transport.target, signature(0), matrices, RouteTable(table, most_tokens, k))
        return dataclasses.replace(transport.plan(launch, signature(0)._replace(details=()), x), outputs=(2,))

    def run(stream: int | None, arrays: tuple[Array, ...]) -> Array:
        is_padded, own = len(arrays) == 5, signature(int(arrays[3]))
        if not is_padded and stream is not None and is_capturing(stream):
            raise ValueError("through NCCL, a combine can be captured in a CUDA graph only if its dispatch was")
        with Steps(cache, own._replace(algorithm=_PADDED) if is_padded else own, x, stream) as call:
            if is_padded:
                padded_routing.combine(call, world, k, (*arrays[:3], arrays[4]))
            else:
                routing.combine(call, arrays[0], WayBack(*arrays[4:]), arrays[1], arrays[2])
        return arrays[2]

    return steps.plan(cache, x, run)


def _checked(array: Array, name: str, dtypes: Sequence[DType], first: Layout | None, *axes: int | str) -> Layout:
    """A number among `axes` is the length expected, and a word is any length. It must be on the device of `first`."""
    layout = view(array, name)[1]
    if first and layout.gpu != first.gpu:
        raise ValueError(f"{name} is on {layout.device}; expected {first.device}, where the other arrays are")
    if layout.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {layout.dtype}; expected {' or '.join(map(str, dtypes))}")
    pairs = zip(axes, layout.shape, strict=False)
    if layout.ndim != len(axes) or any(isinstance(axis, int) and axis != length for axis, length in pairs):
        raise ValueError(f"{name} has shape {layout.shape}; expected [{', '.join(map(str, axes))}]")
    if (row_bytes := math.prod(layout.shape[1:]) * layout.dtype.itemsize) > MOST_ROW_BYTES:
        raise ValueError(f"{name} has rows of {row_bytes} bytes; the limit is {MOST_ROW_BYTES}")
    return layout


def _checked_placement(
    placement: tuple[int, ...] | None, num_experts: int, ranks: int, in_gpu_kernel: bool
) -> tuple[tuple[int, ...], int]:
    """Each expert's rank, and a checksum, which is 0 for the default."""
    if not 1 <= num_experts <= MOST_EXPERTS:
        raise ValueError(f"num_experts is {num_experts}; expected 1 to {MOST_EXPERTS}")
    default = tuple(default_placement(num_experts, ranks))
    if placement is None or placement == default:
        return default, 0
    if len(placement) != num_experts:
        raise ValueError(f"placement has {len(placement)} ranks; expected one for each of the {num_experts} experts")
    for expert, rank in enumerate(placement):
        if not 0 <= rank < ranks:
            raise ValueError(f"placement[{expert}] is {rank}; expected a rank from 0 to {ranks - 1}")
    [(rank, count)] = collections.Counter(placement).most_common(1)
    if in_gpu_kernel and count > (most := MOST_GPU_PLACES // ranks):
        raise ValueError(f"placement gives rank {rank} {count} experts; on {ranks} GPU ranks the limit is {most}")
    return placement, zlib.crc32(repr(placement).encode()) or 1


def _room_for(tokens: int, max_tokens: int | None, rows_for_each: int) -> int | None:
    """In the worst case every entry of every rank names an expert of this one."""
    most_tokens = tokens if max_tokens is None else max_tokens
    if tokens > most_tokens:
        raise ValueError(f"x has {tokens} tokens, and max_tokens is {max_tokens}")
    if (rows := most_tokens * rows_for_each) > MOST_ROWS:
        raise ValueError(f"{most_tokens} tokens on each rank could give one rank {rows} rows; the limit is {MOST_ROWS}")
    return None if max_tokens is None else rows


def _check_outputs(arrays: tuple[Array, ...], parts: Sequence[Layout], room: int | None) -> None:
    if not (given := [out for out in arrays[3:] if out is not None]):
        return
    if room is None:
        raise ValueError("out needs max_tokens, without which only the call finds the number of rows")
    if len(given) != len(parts):
        raise TypeError(f"x has {len(parts)} arrays and out has {len(given)}; expected as many")
    outputs = dict(zip(["out"] if len(parts) == 1 else ["out[0]", "out[1]"], given, strict=True))
    for (name, out), like in zip(outputs.items(), parts, strict=True):
        require_output(view(out, name)[1], name, (room, *like.shape[1:]), like.dtype, like.gpu)
    _refuse_overlaps(outputs, outputs | dict(zip(("x", "the scales of x", "expert_ids"), arrays, strict=False)))


def _refuse_overlaps(outputs: dict[str, Array], others: dict[str, Array]) -> None:
    for (name, out), (other, array) in itertools.product(outputs.items(), others.items()):
        if array is not None and name != other and overlaps(*view(out, name), *view(array, other)):
            raise ValueError(f"{name} overlaps {other}; expected separate memory")
