"""`all_reduce`, `reduce` and `broadcast` of a list, tuple or dict of arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.ops import int8_between_machines
from allsum.collectives.ops.basic import Collective
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import INT8_BLOCK_LENGTH, PART_ALIGNMENT_BYTES, PATTERNS, Bundle, Container, Part
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.runtime.arrays import Array, View, require_output, view
from allsum.runtime.dtypes import FLOAT32, UINT8, DType
from allsum.runtime.layout import Layout, overlaps, same_elements
from allsum.runtime.libraries import NUMPY


def plan(
    cache: PlanCache,
    arrays: tuple[Array, ...],
    access: tuple[int, ...],
    labels: Sequence[int | str],
    name: str,
    *options: Any,
) -> Plan:
    """The arrays are the inputs and then the outputs, both in the order of `labels`. `options` are `Collective`'s."""
    count, collective = len(labels), Collective(cache.world, PATTERNS[name], *options)
    bare = collective.request(_flat(0, FLOAT32 if collective.compress else UINT8))
    if bare.signature.algorithm == "native":  # an engine's own collectives take one array
        bare = dataclasses.replace(bare, signature=bare.signature._replace(algorithm=None))
    names = [f"{side}[{label}]" for side in ("x", "out") for label in labels]
    views = {index: view(array, names[index]) for index, array in enumerate(arrays) if array is not None}
    like, receives = views.get(0, (0, _flat(0, UINT8))), bare.result_shape is not None
    transport = cache.transport_for(like[1], names[0] if count else "x")

    parts = []
    for index, label in enumerate(labels):
        x, out_index = views[index], index + count * receives  # with no result, the output is never written
        if x[1].gpu != like[1].gpu:
            raise ValueError(
                f"{names[index]} is on {x[1].device} and {names[0]} on {like[1].device}; expected one device"
            )
        try:
            signature = collective.request(x[1]).signature._replace(algorithm=bare.signature.algorithm)
        except TypeError as error:
            raise TypeError(f"in {names[index]}: {error}") from None
        if receives and out_index in views:
            require_output(views[out_index][1], names[out_index], x[1].shape, x[1].dtype, x[1].gpu)
        parts.append(Part(x, views.get(out_index, x), (index, out_index), label, signature))
    _refuse_overlaps(views, names)

    if missing := [part for part in parts if part.indices[1] not in views]:
        first = missing[0].x[1]  # a plan allocates arrays of one kind, and the next plan those of the next
        alike = (part for part in missing if (part.x[1].library, part.x[1].dtype) == (first.library, first.dtype))
        return Plan.allocating(first, {part.indices[1]: part.x[1].shape for part in alike})
    container = Container(bare.signature, tuple(parts), functools.partial(bundle, collective))
    outputs = tuple(range(count, 2 * count)) * receives
    if collective.compress and not isinstance(transport, PeerMemoryTransport):
        comparison = transport.container(dataclasses.replace(container, bundle=lambda parts: []), like)
        operands = [int8_between_machines.Operands(part.x, part.out) for part in parts]
        prepared = int8_between_machines.plan(cache, collective.op, comparison, operands)
    else:
        prepared = transport.container(container, like)
    return dataclasses.replace(prepared, outputs=outputs, inputs=count)


def bundle(collective: Collective, parts: Sequence[Part]) -> list[Bundle]:
    def dtype_of(part: Part) -> DType:
        return part.x[1].dtype if collective.pattern.reduces else UINT8

    bundles = []
    by_dtype = sorted((part for part in parts if part.x[1].size), key=lambda part: dtype_of(part).name)
    for dtype, group in itertools.groupby(by_dtype, dtype_of):
        members = tuple(group)
        step_bytes = INT8_BLOCK_LENGTH * dtype.itemsize if collective.compress else PART_ALIGNMENT_BYTES
        padded = (round_up(part.x[1].nbytes, step_bytes) for part in members)
        *starts, nbytes = itertools.accumulate(padded, initial=0)
        request = collective.request(_flat(nbytes, dtype))
        signature = request.signature._replace(algorithm=members[0].signature.algorithm)
        bundles.append(Bundle(dataclasses.replace(request, signature=signature, scales=False), members, tuple(starts)))
    return bundles


def _flat(nbytes: int, dtype: DType) -> Layout:
    return Layout((nbytes // dtype.itemsize,), (dtype.itemsize,), dtype, None, NUMPY)


def _refuse_overlaps(views: dict[int, View], names: list[str]) -> None:
    """Only an input and its own output may share memory."""
    reaching: list[int] = []
    for index in sorted(views, key=lambda index: views[index][0] + views[index][1].low):
        pointer, layout = views[index]
        reaching = [other for other in reaching if views[other][0] + views[other][1].high > pointer + layout.low]
        for other in reaching:
            in_place = abs(index - other) == len(names) // 2 and same_elements(*views[index], *views[other])
            if not in_place and overlaps(*views[index], *views[other]):
                raise ValueError(
                    f"{names[max(index, other)]} overlaps {names[min(index, other)]}; expected separate memory for "
                    "each array, except that an output may be its own input"
                )
        reaching.append(index)
