"""Argmax and sampling. sampling.cuh explains the race that both the GPU and the CPU run."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from allsum.kernels.host import Block, map_rows, widen
from allsum.kernels.operands import AT_LEAST_ONE, INTEGERS, NOT_NEGATIVE, PROBABILITY, REALS, Operand, Result
from allsum.kernels.operation import Operation
from allsum.kernels.rows import (
    MOST_CLUSTER_BLOCKS,
    SHARED_BLOCK_WARPS,
    WARP,
    RowKernel,
    RowLaunch,
    Tile,
    Tuning,
    require_per_row,
    require_rows,
)
from allsum.runtime.arrays import Array
from allsum.runtime.dtypes import INT32, INT64, UINT64, DType
from allsum.runtime.streams import Stream

MOST_TOKENS = (1 << 31) - 1  # a token is an int32

_TOKENS_PER_WARP = 1024
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIXED_WORDS = 1 << 14  # at a time, so that all the passes over them stay in cache
_SHORT_WAIT = 1 / 128
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class _Sampler(RowKernel):
    def tile(self, width: int, dtype: DType, clusters: bool) -> Tile:
        """Its threads loop over a row of any alignment, so it needs no split. A team is never less than a warp."""
        warps, tuning = -(-width // _TOKENS_PER_WARP), self.tuning
        if warps == 1:
            return Tile("Lanes", WARP, 1, SHARED_BLOCK_WARPS, 1, True, tuning.registers)
        if warps <= tuning.block_warps or not clusters:
            return Tile("Block", WARP, 1, min(warps, WARP), 1, True, tuning.registers)
        parts = min(-(-warps // tuning.cluster_warps), MOST_CLUSTER_BLOCKS)
        return Tile("Cluster", WARP, 1, min(-(-warps // parts), WARP), parts, True, tuning.registers)


_HEADER = "kernels/sampling.cuh"
ARGMAX = RowKernel(
    _HEADER,
    "Argmax",
    Tuning(8, 64, 16, 8, split_warps=128),
    per_row=[1],
    ragged_tuning=Tuning(8, 56, 16, 4, split_warps=128),
)
SAMPLE = _Sampler(_HEADER, "Sample", Tuning(1, 64, 16, 8), numbers="dqd", per_row=range(1, 6))


def argmax(logits: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """The int32 index of each row's largest element. Ties go to the lowest index, and NaN counts as the largest."""
    return _ARGMAX((logits,), (), out, stream)


def sample(
    logits: Array, seeds: Array, temperature: float | Array = 1.0, *, out: Array | None = None, stream: Stream = None
) -> Array:
    """Draw an int32 token for each row from `softmax(logits / temperature)`. Temperature 0 is `argmax`.

    `seeds` holds one uint64 or int64 for each row. A token depends only on its own row, seed and options.
    """
    return _draw(logits, seeds, temperature, MOST_TOKENS, 1.0, out, stream)


def top_k_sample(
    logits: Array,
    seeds: Array,
    k: int | Array,
    temperature: float | Array = 1.0,
    *,
    out: Array | None = None,
    stream: Stream = None,
) -> Array:
    """`sample` from exactly the `k` likeliest tokens of each row. Of equal logits, the lowest indices are kept."""
    return _draw(logits, seeds, temperature, k, 1.0, out, stream)


def top_p_sample(
    logits: Array,
    seeds: Array,
    p: float | Array,
    temperature: float | Array = 1.0,
    *,
    k: int | Array | None = None,
    out: Array | None = None,
    stream: Stream = None,
) -> Array:
    """`sample` from the fewest likeliest tokens whose probability, at this temperature, reaches `p`; at most `k`."""
    return _draw(logits, seeds, temperature, MOST_TOKENS if k is None else k, p, out, stream)


def _draw(logits: Array, seeds: Array, temperature: Any, k: Any, p: Any, out: Array | None, stream: Stream) -> Array:
    temperatures, temperature = NOT_NEGATIVE.array_or_number(temperature, "temperature")
    ks, k = AT_LEAST_ONE.array_or_number(k, "k")
    ps, p = PROBABILITY.array_or_number(p, "p")
    return _SAMPLE((logits, seeds, temperatures, ks, ps), (temperature, min(k, MOST_TOKENS), p), out, stream)


def _check_logits(logits: Operand) -> list[Result]:
    require_rows(logits, nonempty=True)
    if logits.shape[-1] > MOST_TOKENS:
        raise ValueError(f"logits has rows of {logits.shape[-1]}; expected at most {MOST_TOKENS}, the limit of int32")
    return [(logits.shape[:-1], INT32)]


def _check_sample(logits: Operand, seeds: Operand, *options: Operand | None) -> list[Result]:
    results = _check_logits(logits)
    require_per_row(seeds, [UINT64, INT64], logits)
    for option, dtypes in zip(options, [REALS, INTEGERS, REALS], strict=True):
        require_per_row(option, dtypes, logits, or_single=True)
    return results


def _argmax_block(logits: Block, out: Block) -> None:
    out[...] = widen(logits).argmax(axis=-1)


def _mix(words: Block) -> Block:
    """SplitMix64's output function, in place."""
    for start in range(0, words.size, _MIXED_WORDS):
        part = words.reshape(-1)[start : start + _MIXED_WORDS]
        part ^= part >> 30
        part *= 0xBF58476D1CE4E5B9
        part ^= part >> 27
        part *= 0x94D049BB133111EB
        part ^= part >> 31
    return words


@functools.lru_cache(4)
def _counters(width: int) -> Block:
    return np.arange(1, (width + 1) // 2 + 1, dtype=np.uint64) * _GOLDEN  # each output serves two tokens


def _waits(bits: Block) -> Block:
    minus_uniform = np.multiply(bits, -(2.0**-32), dtype=np.float32, casting="unsafe")
    minus_uniform -= 2.0**-33
    return -np.log1p(np.maximum(minus_uniform, 2.0**-24 - 1, out=minus_uniform), out=minus_uniform)


def _scores(logits: Block, peaks: Block, sharpness: Block, bits: Block) -> Block:
    """Each token's weight per wait, or 0 for most of those that cannot win.

    A logarithm for every token would cost more than all else. The short waits and the top token set a score to beat,
    and a longer wait can beat it only with a large weight.
    """
    scores = np.zeros(logits.shape, np.float32)

    def score(wanted: Block) -> None:
        flat = np.flatnonzero(wanted)
        rows = flat // logits.shape[1]
        weights = np.exp((logits.take(flat) - peaks.take(rows)) * sharpness.take(rows))
        scores.put(flat, weights / _waits(bits.take(flat)))

    score((bits < int(_SHORT_WAIT * 2**32)) | (logits == peaks))
    score(logits >= peaks + np.log(scores.max(axis=-1, keepdims=True) * (0.99 * _SHORT_WAIT)) / sharpness)
    return scores


def _race(logits: Block, peaks: Block, seeds: Block, temperatures: Block, ks: Block, ps: Block) -> Block:
    """A token for each row of a matrix whose peaks are finite. The other operands are columns."""
    width, most = logits.shape[-1], int(ks.max())
    sharpness = np.clip(1 / temperatures, _FLOAT32.tiny, _FLOAT32.max)
    bits = np.ascontiguousarray(_mix(_mix(seeds + _GOLDEN) + _counters(width)).view(np.uint32)[:, :width])
    if ks.min() >= width and ps.min() == 1:
        return _scores(logits, peaks, sharpness, bits).argmax(axis=-1)
    columns = np.arange(width, dtype=np.int32)
    if most < width and ps.min() == 1:  # only the columns where some row reaches its k-th logit need to race
        floor = np.partition(logits, width - most, axis=-1)[:, width - most, np.newaxis]
        columns = columns[(logits >= floor).any(axis=0)]
        logits, bits = logits[:, columns], bits[:, columns]
    weights = np.exp((logits - peaks) * sharpness)
    most_mass = np.where(ps < 1, ps * weights.sum(axis=-1, keepdims=True), math.inf)
    scores = weights / _waits(bits)

    winners = scores.argmax(axis=-1, keepdims=True)
    racing = (ks < len(columns)) | (ps < 1)
    while racing.any():
        bar = np.take_along_axis(logits, winners, -1)
        ahead = (logits > bar) | ((logits == bar) & (columns < columns[winners]))
        count, mass = ahead.sum(axis=-1, keepdims=True, dtype=np.int32), (weights * ahead).sum(axis=-1, keepdims=True)
        racing &= (count > 0) & ((count >= ks) | (mass >= most_mass))
        if racing.any():
            scores *= ahead
            winners = np.where(racing, scores.argmax(axis=-1, keepdims=True), winners)
    return columns[winners[:, 0]]


def _sample_on_host(logits: Block, seeds: Block, *rest: Any) -> None:
    arrays, out, numbers = rest[:3], rest[3], rest[4:]
    options = []
    for array, number, name, allowed in zip(
        arrays, numbers, ["temperature", "k", "p"], [NOT_NEGATIVE, AT_LEAST_ONE, PROBABILITY], strict=True
    ):
        if array is not None:
            allowed.check_host_array(array, name)
        options.append(np.broadcast_to(number if array is None else array, out.shape))
    width = logits.shape[-1]

    def on_block(logits: Block, out: Block, *per_row: Block) -> None:
        logits = widen(logits).reshape(-1, width)
        dtypes = np.uint64, np.float32, np.int64, np.float32
        seeds, temperatures, ks, ps = (
            part.astype(dtype).reshape(-1, 1) for part, dtype in zip(per_row, dtypes, strict=True)
        )
        tokens = logits.argmax(axis=-1)
        peaks = logits[np.arange(len(logits)), tokens, np.newaxis]
        drawn = ((temperatures > 0) & np.isfinite(peaks))[:, 0]
        if drawn.any():
            rows = slice(None) if drawn.all() else drawn
            tokens[rows] = _race(*(operand[rows] for operand in (logits, peaks, seeds, temperatures, ks, ps)))
        out[...] = tokens.reshape(out.shape)

    map_rows(on_block, logits, out, seeds, *options)


_ARGMAX = Operation(
    ["logits"],
    _check_logits,
    lambda logits, out: RowLaunch(ARGMAX, logits, [logits, out]).run,
    lambda logits, out: map_rows(
        _argmax_block, logits, out, one_pass=logits.dtype == np.float32 and logits.flags.c_contiguous
    ),
    apart=["logits"],
)
_SAMPLE = Operation(
    ["logits", "seeds"],
    _check_sample,
    lambda *operands: RowLaunch(SAMPLE, operands[0], operands).run,
    _sample_on_host,
    optional=["temperature", "k", "p"],
    apart=["logits", "seeds"],
)
