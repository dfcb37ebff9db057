"""`all_reduce_rms_norm`: one kernel on a machine's GPUs, and otherwise the two calls whose bits it has."""

import dataclasses
import itertools
from typing import Any

from allsum.collectives.algorithms import rms_norm
from allsum.collectives.ops.basic import Collective
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import PATTERNS, Access, Request, World
from allsum.collectives.signature import Signature, dtype_detail, float_detail
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.runtime.arrays import Array, View, require_output, view
from allsum.runtime.dtypes import DType
from allsum.runtime.layout import Layout, overlaps, same_elements
from allsum.runtime.streams import Stream

_NAMES = ("x", "residual", "weight", "out[0]", "out[1]")
_X, _RESIDUAL, _WEIGHT, _NORMED, _TOTAL = range(5)


def outputs(out: Any) -> Any:
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"out is a {type(out).__name__}; expected a tuple of 2 arrays")
    return out or (None, None)


def plan(cache: PlanCache, arrays: tuple[Array, ...], access: tuple[int, ...], eps: Any) -> Plan:
    # Most jobs would load the kernels for nothing.
    from allsum.kernels.norm import add_rms_norm, check_rows_and_weight
    from allsum.kernels.operands import NOT_NEGATIVE, Operand, require_one_device

    eps, views = NOT_NEGATIVE.number(eps, "eps"), list(map(view, arrays[:_NORMED], _NAMES))
    inputs = [Operand(name, layout) for name, (_, layout) in zip(_NAMES, views, strict=False)]
    require_one_device(*inputs)
    results, x = check_rows_and_weight(*inputs), views[_X][1]
    given = {index: view(arrays[index], _NAMES[index]) for index in (_NORMED, _TOTAL) if arrays[index] is not None}
    for index, (_, layout) in given.items():
        require_output(layout, _NAMES[index], *results[index - _NORMED], x.gpu)
    if len(given) < 2:
        return Plan.allocating(x, {index: x.shape for index in (_NORMED, _TOTAL) if index not in given})
    _refuse_overlaps(views := [*views, *given.values()])

    request, transport = request_for(cache.world, x, eps, views[_WEIGHT][1].dtype), cache.transport_for(x, "x")
    if isinstance(transport, PeerMemoryTransport):
        call = transport.call(request, views[_X], views[_NORMED], Access.PRIVATE, (_X, _NORMED))
        if launch := rms_norm.launch_for(call, [(views[index], index) for index in (_RESIDUAL, _WEIGHT, _TOTAL)], eps):
            return dataclasses.replace(transport.plan(launch, call.request.signature, x), outputs=(_NORMED, _TOTAL))

    sums = _TOTAL if views[_NORMED][0] == views[_RESIDUAL][0] else _NORMED

    def normalize(stream: Stream, arrays: tuple[Array, ...]) -> None:
        add_rms_norm(arrays[sums], arrays[_RESIDUAL], arrays[_WEIGHT], eps, out=arrays[_NORMED:], stream=stream)

    all_reduce = transport.collective(
        request, views[_X], views[sums], Access.of_call(access[_X], access[sums]), (_X, sums)
    )
    return dataclasses.replace(all_reduce, then=normalize, outputs=(_NORMED, _TOTAL))


def request_for(world: World, x: Layout, eps: float, weight: DType) -> Request:
    """An all-reduce, whose signature is the same whether or not it runs fused."""
    request = Collective(world, PATTERNS["all_reduce"], op="sum").request(x)
    details, algorithm = (float_detail(eps), dtype_detail(weight)), request.signature.algorithm
    signature = Signature.of("all_reduce_rms_norm", x.shape, x.dtype, op="sum", algorithm=algorithm, details=details)
    return dataclasses.replace(request, signature=signature, scales=False)


def _refuse_overlaps(views: list[View]) -> None:
    for (name, array), (out_name, out) in itertools.combinations(zip(_NAMES, views, strict=True), 2):
        in_place = name in ("x", "residual") and same_elements(*array, *out)
        if out_name.startswith("out") and not in_place and overlaps(*array, *out):
            raise ValueError(f"{out_name} overlaps {name}; expected separate memory, x itself or residual itself")
