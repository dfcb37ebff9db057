"""`all_reduce`, `reduce` and `broadcast` of a Python int. The values travel and Python combines them, exactly."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from allsum.collectives.ops.basic import Collective
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import PATTERNS, Access
from allsum.collectives.signature import PYTHON_INT
from allsum.runtime.arrays import Array, view

_BYTES = 16
_MOVES = {"all_reduce": "all_gather", "reduce": "gather", "broadcast": "broadcast"}
_COMBINERS: dict[str | None, Callable[[list[int]], int | float]] = {
    None: operator.itemgetter(0),
    "sum": sum,
    "prod": math.prod,
    "min": min,
    "max": max,
    "avg": lambda values: sum(values) / len(values),
    "band": functools.partial(functools.reduce, operator.and_),
    "bor": functools.partial(functools.reduce, operator.or_),
    "bxor": functools.partial(functools.reduce, operator.xor),
}


def encode(value: int) -> Array:
    try:
        return np.frombuffer(value.to_bytes(_BYTES, signed=True), np.uint8)
    except OverflowError:
        raise ValueError(f"x is an int of {value.bit_length()} bits; the limit is {8 * _BYTES - 1}") from None


def combine(op: str | None, received: Array) -> int | float:
    return _COMBINERS[op]([int.from_bytes(row.tobytes(), signed=True) for row in received.reshape(-1, _BYTES)])


def plan(cache: PlanCache, arrays: tuple[Array, Array], access: tuple[int, int], name: str, *options: Any) -> Plan:
    """`options` are those of `Collective`."""
    x, collective = view(arrays[0], "x"), Collective(cache.world, PATTERNS[name], *options)
    if collective.compress is not None:
        raise TypeError(f"compress is {collective.compress!r} and x is a Python int; only floats can be compressed")
    asked, root = collective.request(x[1]).signature, collective.root
    request = Collective(cache.world, PATTERNS[_MOVES[name]], None, None, root).request(x[1])
    signature = asked._replace(dtype=PYTHON_INT, shape=(), algorithm=None)
    request, transport = dataclasses.replace(request, signature=signature, scales=False), cache.transport_for(x[1], "x")
    if request.result_shape is None:
        return transport.collective(request, x, x, Access.PRIVATE, (0, 0))
    if arrays[1] is None:
        return Plan.allocating(x[1], {1: request.result_shape})
    return dataclasses.replace(
        transport.collective(request, x, view(arrays[1], "out"), Access.PRIVATE, (0, 1)), outputs=(1,)
    )
