"""What `compress="int8"` does to values, in plain NumPy."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

Values = np.ndarray[Any, Any]

BLOCK_LENGTH = 64
_STEPS = 126


def in_whole_blocks(chunks: Iterable[Values]) -> Iterator[Values]:
    """The same elements, in chunks that start on blocks."""
    rest: list[Values] = []
    for chunk in chunks:
        joined = np.concatenate([*rest, chunk])
        whole, *rest = np.split(joined, [joined.size - joined.size % BLOCK_LENGTH])
        yield whole
    yield from rest


def through_int8(values: Values) -> Values:
    """What a flat float32 or float64 array stands for once it is encoded. It starts on a block."""
    wide = values.dtype.type
    blocks = np.pad(values, (0, -values.size % BLOCK_LENGTH)).reshape(-1, BLOCK_LENGTH)
    is_finite = np.isfinite(blocks)
    scales = np.where(is_finite, np.abs(blocks), 0).max(axis=1, keepdims=True)
    boosts = np.where(scales < 2.0**-64, wide(2.0**64), wide(1))
    factors = np.where(scales > 0, wide(_STEPS) / (scales * boosts), 0)
    codes = np.rint(np.where(is_finite, blocks, 0) * boosts * factors).astype(np.int8)
    decoded = codes.astype(wide) * (wide(1) / wide(_STEPS)) * scales
    return np.where(is_finite, decoded, blocks).ravel()[: values.size]
