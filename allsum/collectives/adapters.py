"""Turn containers, Python numbers and JAX arrays into a call on arrays, and its results back into their kind.

The call path comes here only for types that it does not know, so plain arrays pay nothing for it.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from allsum.collectives.ops import basic, containers, experts, integers
from allsum.collectives.plan import Call, PlanCache
from allsum.collectives.requests import PATTERNS
from allsum.collectives.work import Finish
from allsum.runtime import call_path, jax_arrays
from allsum.runtime.arrays import Array, view
from allsum.runtime.libraries import CUPY
from allsum.runtime.streams import Stream, stream_handle

Arrays = tuple[Array, ...]

_CONTAINERS, _NUMBERS = (list, tuple, dict), (int, float, complex)


class Adapted(NamedTuple):
    call: Call
    arrays: Arrays
    finish: Finish | None = None
    bind: Callable[[Arrays], Arrays] = tuple  # from these arrays, with outputs allocated, to the arguments of a plan


def run(cache: PlanCache, call: Call, stream: Stream, arrays: Arrays) -> Any:
    call, arrays, finish, _ = adapt(cache, call, arrays)
    results = call_path.PreparedCall(cache, call, stream, *arrays).run(stream)
    return finish(results, stream) if finish else results


def adapt(cache: PlanCache, call: Call, arrays: Arrays) -> Adapted:
    if call[0] is basic.plan and PATTERNS[call[1]].is_whole:
        if isinstance(arrays[0], _CONTAINERS):
            return _container(cache, call, *arrays)
        if _is_number(arrays[0]):
            return _number(call, *arrays)
    if not any(map(jax_arrays.is_jax, arrays)):
        return Adapted(call, arrays)

    def finish(results: Any, stream: Stream) -> Any:
        _await_gpu(cache, arrays[0], stream)
        given = {id(None), *map(id, arrays)}

        def convert(result: Any) -> Any:
            if isinstance(result, tuple):
                return tuple(map(convert, result))
            if isinstance(result, experts.Route):
                return dataclasses.replace(result, offsets=convert(result.offsets))
            return result if id(result) in given else _like(arrays[0], result)

        return convert(results)

    return Adapted(call, arrays, finish, lambda _: arrays)  # JAX's results never change, so a plan makes new ones


def _is_number(x: Any) -> bool:
    return isinstance(x, _NUMBERS) and not isinstance(x, np.generic)


def _number(call: Call, x: Any, out: Any) -> Adapted:
    if out is not None:
        raise TypeError(f"x is a Python {type(x).__name__}, and the result is returned as one; expected no out")
    read: Callable[[Array], Any]
    if isinstance(x, int) and not isinstance(x, bool):
        call, array, read = (integers.plan, *call[1:]), integers.encode(x), functools.partial(integers.combine, call[3])
    else:
        array, read = np.array(x), np.ndarray.item
    return Adapted(call, (array, None), lambda result, _: None if result is None else read(result), lambda _: (x, None))


def _container(cache: PlanCache, call: Call, x: Any, out: Any) -> Adapted:
    keys: Sequence[Any] = range(len(x))
    labels = keys
    if isinstance(x, dict):
        by_label = {repr(key): key for key in x}
        if len(by_label) < len(x):
            raise ValueError("two keys of x have the same repr, by which ranks pair their arrays")
        labels = tuple(sorted(by_label))
        keys = [by_label[label] for label in labels]
    inputs = _parts(x, keys, "x")
    if out is not None:
        _require_same_keys(x, out)
    outputs = (None,) * len(keys) if out is None else _parts(out, keys, "out")
    has_jax = not call_path.are_plain(*inputs) and any(map(jax_arrays.is_jax, inputs))
    template = copy.copy(x)  # the caller may change its own before an asynchronous call ends

    def receives() -> bool:
        return not PATTERNS[call[1]].to_root or call[4] == cache.world.rank

    def finish(results: Any, stream: Stream) -> Any:
        if has_jax:
            _await_gpu(cache, inputs[0], stream)
        if not receives():
            return None
        if out is not None:
            return out
        results = (results,) if len(keys) == 1 else results or ()
        return _refilled(template, keys, list(map(_like, inputs, results)) if has_jax else results)

    def bind(arrays: Arrays) -> Arrays:
        keeps_outputs = out is None and receives() and not has_jax
        return template, _refilled(template, keys, arrays[len(keys) :]) if keeps_outputs else out

    return Adapted((containers.plan, labels, *call[1:]), inputs + outputs, finish, bind)


def _parts(container: Any, keys: Sequence[Any], name: str) -> Arrays:
    parts = tuple(map(container.__getitem__, keys))
    if not call_path.are_plain(*parts) or any(part is None for part in parts):
        for key, part in zip(keys, parts, strict=True):
            if part is None or isinstance(part, _CONTAINERS) or _is_number(part):
                kinds = type(container).__name__, type(part).__name__
                raise TypeError(f"{name} is a {kinds[0]} whose part {key!r} is a {kinds[1]}; expected only arrays")
    return parts


def _require_same_keys(x: Any, out: Any) -> None:
    if not isinstance(out, dict if isinstance(x, dict) else (list, tuple)):
        raise TypeError(f"out is a {type(out).__name__}; expected a {type(x).__name__} of arrays, like x")
    if isinstance(x, dict) and (odd := set(x) ^ set(out)):
        raise ValueError(f"only one of x and out has the key {min(map(repr, odd))}; expected the same keys")
    if len(out) != len(x):
        raise ValueError(f"out holds {len(out)} arrays; expected {len(x)}, like x")


def _refilled(template: Any, keys: Sequence[Any], parts: Sequence[Array]) -> Any:
    if isinstance(template, tuple):
        return getattr(template, "_make", type(template))(parts)
    container = copy.copy(template)
    for key, part in zip(keys, parts, strict=True):
        container[key] = part
    return container


def _like(x: Array, result: Array) -> Array:
    return jax_arrays.wrap(result, x) if jax_arrays.is_jax(x) else result


def _await_gpu(cache: PlanCache, x: Array, stream: Stream) -> None:
    """JAX knows nothing of our streams. It would reuse the memory of an input, and read a result, at any time."""
    layout = view(x, "x")[1]
    if layout.gpu is not None and not cache.state.closed:
        with cache.state.turn():
            cache.transport_for(layout, "x").synchronize()
        with CUPY.on_stream(layout.gpu, stream_handle(stream, layout)):
            CUPY.current_stream(layout.gpu).synchronize()
        cache.state.check()
