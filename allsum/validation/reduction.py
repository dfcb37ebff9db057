"""The bits that a reduction must return, in plain NumPy."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from allsum.runtime.arrays import Array, to_device, wrap_bytes
from allsum.runtime.dtypes import DType, resolve_dtype
from allsum.runtime.libraries import PYTORCH
from allsum.validation.chunks import host_chunks, readable
from allsum.validation.compression import in_whole_blocks, through_int8
from allsum.validation.inputs import MANTISSA_BITS, real_part, whole_number

Values = np.ndarray[Any, Any]
Combine = Callable[[Values, Values], Values]


def _extreme(pick: Combine, merge_bits: Combine, left: Values, right: Values) -> Values:
    """NumPy may return either of two zeros. Equal floats differ at most in sign, so merging their bits decides."""
    words = f"u{left.itemsize}"
    return np.where(left == right, merge_bits(left.view(words), right.view(words)).view(left.dtype), pick(left, right))


_SUMS: dict[str, Combine] = {"sum": np.add, "avg": np.add}
_BITWISE: dict[str, Combine] = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
_INTEGER_OPS: dict[str, Combine] = {**_SUMS, "prod": np.multiply, "min": np.minimum, "max": np.maximum, **_BITWISE}
_OPS: dict[str, dict[str, Combine]] = {
    "float": {
        **_SUMS,
        "prod": np.multiply,
        "min": functools.partial(_extreme, np.minimum, np.bitwise_or),
        "max": functools.partial(_extreme, np.maximum, np.bitwise_and),
    },
    "complex": _SUMS,
    "signed": _INTEGER_OPS,
    "unsigned": _INTEGER_OPS,
    "bool": {op: combine for op, combine in _INTEGER_OPS.items() if op != "avg"},
}


def defined_ops(dtype: DType) -> list[str]:
    return list(_OPS.get(dtype.kind, ()))


def reference_all_reduce(inputs: Iterable[Array], op: str = "sum", *, compress: str | None = None) -> Array:
    """The exact result of an all-reduce of `inputs`, which holds each rank's array in rank order.

    It is computed on the host, and returned in the library and on the device of the first input.
    """
    arrays = [readable(array, f"inputs[{rank}]") for rank, array in enumerate(inputs)]
    if not arrays:
        raise ValueError("inputs is empty; expected one array for each rank")
    _, first = arrays[0]
    for rank, (_, layout) in enumerate(arrays):
        if layout.dtype is not first.dtype:
            raise TypeError(f"inputs[{rank}] has dtype {layout.dtype}; expected {first.dtype}, as inputs[0] has")
        if layout.shape != first.shape:
            raise ValueError(f"inputs[{rank}] has shape {layout.shape}; expected {first.shape}, as inputs[0] has")
    if not (ops := defined_ops(first.dtype)):
        raise TypeError(f"inputs have dtype {first.dtype}; expected numbers")
    if op not in ops:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(ops)} for {first.dtype}")

    if compress not in (None, "int8"):
        raise ValueError(f"compress is {compress!r}; expected None or 'int8'")
    if compress and (op not in _SUMS or first.dtype.kind != "float"):
        raise ValueError(f"compress is {compress!r} with {op} of {first.dtype}; expected sum or avg of floats")

    result, done = np.empty(first.size, first.dtype.numpy), 0
    readers = (in_whole_blocks(host_chunks(*array)) if compress else host_chunks(*array) for array in arrays)
    with np.errstate(all="ignore"):
        for chunks in zip(*readers, strict=True):
            result[done : done + chunks[0].size] = _reduce(
                chunks, op, first.dtype, through_int8 if compress else np.asarray
            )
            done += chunks[0].size
    if first.library is PYTORCH:
        return to_device(wrap_bytes(result.view(np.uint8), PYTORCH, first.shape, first.dtype), first.device)
    return to_device(result.reshape(first.shape), first.device)


def _reduce(chunks: tuple[Values, ...], op: str, dtype: DType, as_sent: Callable[[Values], Values]) -> Values:
    combine, ranks = _OPS[dtype.kind][op], len(chunks)
    level = [as_sent(_widen(chunk, op, dtype)) for chunk in chunks]
    while len(level) > 1:
        pairs = len(level) // 2
        level = [combine(level[2 * pair], level[2 * pair + 1]) for pair in range(pairs)] + level[2 * pairs :]
    total = level[0]
    if op == "avg":
        total = total / ranks if total.dtype.kind == "f" else (total - np.fmod(total, ranks)) // ranks
    return as_sent(total).astype(real_part(dtype).numpy, copy=False).view(dtype.numpy)


def _widen(chunk: Values, op: str, dtype: DType) -> Values:
    if dtype.kind == "complex":
        return chunk.view(real_part(dtype).numpy)  # complex division would round twice
    if dtype.kind == "float" and dtype.itemsize < 4:
        return chunk.astype(np.float32)
    if dtype.kind == "bool":
        return chunk.view(np.uint8) != 0
    if dtype.kind != "float" and op == "avg":
        return chunk.astype(np.int64 if dtype.kind == "signed" else np.uint64)
    return chunk


def tolerance_for(dtype: Any, ranks: int) -> float:
    """An `rtol` for another library's sum, which may add in any order and round to `dtype` after every addition.

    It holds for terms of one sign, such as those of `rank_input`. Where terms cancel, no relative bound exists:
    multiply it by the sum of their magnitudes and pass that as the absolute tolerance.
    """
    element, additions = real_part(resolve_dtype(dtype)), whole_number(ranks, "ranks", least=1) - 1
    if element.kind == "opaque":
        raise TypeError(f"dtype is {element}; expected a number type")
    if element.kind != "float":
        return 0.0
    # Each addition errs by at most half a unit in the last place: in the other library's sum, and in the reference.
    return (1 + 2.0 ** -MANTISSA_BITS[element.name]) ** additions - 1
