"""Kernel launches, as a communicator would pick them, without a communicator."""

import functools

from allsum.collectives.algorithms import container as containers
from allsum.collectives.algorithms import exchange as exchanges
from allsum.collectives.algorithms import experts
from allsum.collectives.algorithms import rms_norm as fused
from allsum.collectives.algorithms.selection import Call, Target
from allsum.collectives.algorithms.table import select
from allsum.collectives.algorithms.tuning import default_tuning
from allsum.collectives.ops.basic import Collective
from allsum.collectives.ops.containers import bundle
from allsum.collectives.ops.rms_norm import request_for
from allsum.collectives.requests import PATTERNS, Access, Container, Part, Transfer, World
from allsum.collectives.signature import ROUTE_BITS, Signature
from allsum.runtime import call_path
from allsum.runtime.dtypes import BFLOAT16, INT32, resolve_dtype
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import NUMPY
from tests.collectives.machines import one_gpu

ADDRESS = 1 << 20


def target_on(machine, rank=0):
    geometry = machine.geometry(machine.block_budget)
    place = call_path.pack_place((ADDRESS,) * geometry.ranks, rank, geometry.channels, ADDRESS, ADDRESS, ADDRESS)
    return Target(geometry, default_tuning(machine.hardware), True, rank, place)


def gpu_target(ranks):
    """For a machine of machines.py, or for that many ranks on one GPU."""
    return target_on(one_gpu(ranks) if isinstance(ranks, int) else ranks)


def vector(length, dtype="float32", step=1):
    dtype = resolve_dtype(dtype)
    return ADDRESS, Layout((length,), (step * dtype.itemsize,), dtype, 0, NUMPY)


def request(name, world, layout, op="sum", root=0, **options):
    return Collective(world, PATTERNS[name], op=op, root=root, **options).request(layout)


def collective(ranks, name, length, dtype="float32", step=1, access=Access.PRIVATE, in_place=False, **options):
    x, target = vector(length, dtype, step), gpu_target(ranks)
    made = request(name, World(0, target.geometry.ranks), x[1], **options)
    out = ADDRESS + (not in_place) * (1 << 40), vector(made.result_shape[0], dtype, step)[1]
    return select(Call(target, made, x, out, access))


def container_launches(target, name, pairs, algorithm=None):
    """`pairs` holds each part's input and output."""
    collective = Collective(World(target.rank, target.geometry.ranks), PATTERNS[name], algorithm, "sum", 1)
    parts = tuple(Part(x, out, (i, i), i, collective.request(x[1]).signature) for i, (x, out) in enumerate(pairs))
    return containers.launches_for(target, Container(parts[0].signature, parts, functools.partial(bundle, collective)))


def container(ranks, name, length, dtypes=("float32",), step=1, count=200):
    arrays = [vector(length, dtypes[index % len(dtypes)], step) for index in range(count)]
    return container_launches(gpu_target(ranks), name, zip(arrays, arrays, strict=True))[0]


def exchange(ranks, length):
    return exchanges.launch_for(gpu_target(ranks), [Transfer(vector(length), 1, sending) for sending in (True, False)])


def rms_norm(ranks, rows, width, weight_dtype="bfloat16"):
    x = ADDRESS, Layout((rows, width), (2 * width, 2), resolve_dtype("bfloat16"), 0, NUMPY)
    weight = vector(width, weight_dtype)
    target = gpu_target(ranks)
    call = Call(target, request_for(World(0, target.geometry.ranks), x[1], 1e-6, weight[1].dtype), x, x)
    return fused.launch_for(call, [(x, 1), (weight, 2), (x, 4)], 1e-6)


def experts_launches(target, addresses, tokens, most_tokens, hidden, k, owners):
    """A dispatch and its combine. `addresses` are of x, the ids, the rows, the offsets, the route and the result."""

    def matrix(address, rows, columns, dtype):
        return experts.Operand(
            0, address, Layout((rows, columns), (columns * dtype.itemsize, dtype.itemsize), dtype, 0, NUMPY)
        )

    x, ids, rows, offsets, table, out = addresses
    route, absent = experts.RouteTable(matrix(table, 1, 1, INT32), most_tokens, k), experts.Operand(0)
    room = matrix(rows, target.geometry.ranks * most_tokens * k, hidden, BFLOAT16)
    arrays = matrix(x, tokens, hidden, BFLOAT16), absent, room, absent, matrix(ids, tokens, k, INT32)
    there, back = (
        Signature.of(name, (hidden,), BFLOAT16, details=(1 << ROUTE_BITS,)) for name in ("dispatch", "combine")
    )
    return (
        experts.dispatch_launch(target, there, arrays, matrix(offsets, 1, 1, INT32), route, owners),
        experts.combine_launch(target, back, (room, absent, matrix(out, tokens, hidden, BFLOAT16)), route),
    )


def expert_calls(machine, owners=(0, 1) * 8):
    return experts_launches(gpu_target(machine), [ADDRESS] * 6, 128, 128, 7168, 8, owners)
