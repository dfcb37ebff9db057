"""`all_reduce_rms_norm`: one kernel where latency matters, and otherwise the two calls whose bits it has."""

import dataclasses
import itertools
import struct
from typing import Any, NamedTuple

import numpy as np

from allsum.collectives import requests
from allsum.collectives.operands import VECTOR_BYTES, OperandType
from allsum.collectives.program import LINE_BYTES, PACKET_BATCH_BYTES, Program, Programmer, Route, kernel_source
from allsum.collectives.requests import Request, World
from allsum.collectives.signature import RMS_NORM, Signature
from allsum.collectives.steps import Steps
from allsum.collectives.transports import Step
from allsum.collectives.transports.ipc import IpcTransport
from allsum.collectives.workspace import round_up
from allsum.kernels import norm
from allsum.kernels.operands import NOT_NEGATIVE, Operand, require_one_device
from allsum.kernels.rows import power_of_two_at_least
from allsum.runtime.arrays import Array, View, new_array, require_output, view
from allsum.runtime.dtypes import NUMBERS, DType
from allsum.runtime.layout import Layout, overlaps, same_elements
from allsum.runtime.streams import Stream

_NAMES = ("x", "residual", "weight", "out[0]", "out[1]")

_RUN_BYTES = 32 * VECTOR_BYTES
_MOST_RUNS = 64  # in a window. Each warp keeps its share of them in registers
_ONE_HOP_BYTES = 32 << 10  # of all ranks' windows together. One block polls them all, so more is slower than two hops


class Views(NamedTuple):
    x: View
    residual: View
    weight: View
    normed: View
    total: View


def describe(world: World, x: Layout, eps: float, weight: DType) -> Request:
    """An all-reduce, whose signature is the same whether or not it runs fused."""
    request = requests.all_reduce(world, x, None, "sum")
    details = int(np.float32(eps).view(np.uint32)), list(NUMBERS).index(weight.name)
    signature = Signature.of(
        RMS_NORM, x.shape, x.dtype, op="sum", algorithm=request.signature.algorithm, details=details
    )
    return dataclasses.replace(request, signature=signature)


def step_for(
    steps: Steps, x: Array, residual: Array, weight: Array, eps: float, out: Any, stream: Stream
) -> tuple[Step, tuple[Array, Array]]:
    """The step, and the arrays that it fills."""
    eps, source = NOT_NEGATIVE.number(eps, "eps"), view(x, "x")
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"out is a {type(out).__name__}; expected a tuple of 2 arrays")
    like = source[1]
    normed, total = (new_array(like, like.shape, like.dtype, stream) if to is None else to for to in out or [None] * 2)
    views = Views(source, *map(view, (residual, weight, normed, total), _NAMES[1:]))
    if not (fused := steps.find(key := (views, eps))):
        _check(views)
        fused = steps.remember(key, _fused_step(steps, views, eps) or _NOT_FUSED, RMS_NORM)
    if fused.algorithm:
        return fused, (normed, total)

    sums = total if views.normed[0] == views.residual[0] else normed
    all_reduce, _ = steps.for_collective((describe, eps, views.weight[1].dtype), x, sums, stream)

    def run(stream: Stream) -> None:
        all_reduce.run(stream)
        norm.add_rms_norm(sums, residual, weight, eps, out=(normed, total), stream=stream)

    return all_reduce._replace(run=run), (normed, total)


_NOT_FUSED = Step(lambda stream: None, "", "")  # stands for arguments that have passed the checks


def _check(views: Views) -> None:
    inputs = [Operand(name, layout) for name, (_, layout) in zip(_NAMES, views[:3], strict=False)]
    require_one_device(*inputs)
    for name, (_, layout), result in zip(_NAMES[3:], views[3:], norm.check_rows_and_weight(*inputs), strict=True):
        require_output(layout, name, *result, views.x[1].gpu)
    for (name, array), (out_name, out) in itertools.combinations(zip(_NAMES, views, strict=True), 2):
        in_place = name in ("x", "residual") and same_elements(*array, *out)
        if out_name.startswith("out") and not in_place and overlaps(*array, *out):
            raise ValueError(f"{out_name} overlaps {name}; expected separate memory, x itself or residual itself")


def _fused_step(steps: Steps, views: Views, eps: float) -> Step | None:
    layout = views.x[1]
    transport = steps.transports.get(layout.gpu)
    if not isinstance(transport, IpcTransport):
        return None
    request = steps.request((describe, eps, views.weight[1].dtype), layout)
    program = transport.programmer.wants_packets(request) and fused_program(transport.programmer, request, views, eps)
    return transport.step(program, request.signature, layout.library) if program else None


def fused_program(programmer: Programmer, request: Request, views: Views, eps: float) -> Program | None:
    """The kernel of rms_norm.cuh, if the rows suit it. That depends on no rank's strides, so all choose alike."""
    geometry, layout = programmer.geometry, views.x[1]
    row_bytes = layout.shape[-1] * layout.dtype.itemsize
    if not layout.size or row_bytes % VECTOR_BYTES:
        return None
    rows, runs_in_row = layout.nbytes // row_bytes, -(-row_bytes // _RUN_BYTES)
    fitting_rows = min(_MOST_RUNS // runs_in_row, geometry.ranks * geometry.packet_bytes // row_bytes)
    if not fitting_rows:
        return None
    # A power of two, so that there are few kernels to compile.
    window_rows = min(power_of_two_at_least(-(-rows // geometry.lanes)), power_of_two_at_least(fitting_rows + 1) // 2)
    window_bytes = window_rows * row_bytes
    piece_bytes = round_up(-(-window_bytes // geometry.ranks), LINE_BYTES)
    one_hop = (
        request.message_bytes <= programmer.tuning.one_hop_bytes
        and window_bytes <= geometry.packet_bytes
        and window_bytes * geometry.ranks <= _ONE_HOP_BYTES
    )

    pushed_bytes = window_bytes if one_hop else piece_bytes
    depth = min(programmer.packet_depth(pushed_bytes), -(-pushed_bytes // PACKET_BATCH_BYTES))
    hops = (
        f"RowsInOneHop<{layout.dtype}, {depth}>"
        if one_hop
        else f"RowsInTwoHops<{layout.dtype}, {depth}, {piece_bytes}>"
    )
    algorithm = f"AllReduceRmsNorm<{layout.dtype}, {views.weight[1].dtype}, {row_bytes}, {window_rows}, {hops}>"
    route = Route(algorithm, request.sends, request.receives, request.longest_bytes)
    call, parameters = programmer.pack_call(request, route, views.x, views.normed, window_bytes)
    for array in (views.residual, views.weight, views.total):
        operand = OperandType.fitting([array], ())
        call, parameters = f"{call}, {operand.cpp}", parameters + operand.pack(*array)
    parameters += struct.pack("f", eps)
    source = kernel_source(f"collective<{algorithm}, NormCall<{call}>>", "rms_norm.cuh")
    return Program("packet", source, min(-(-rows // window_rows), geometry.lanes), parameters)
