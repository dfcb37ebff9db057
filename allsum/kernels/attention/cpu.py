"""Attention on host arrays, in float32, one tile of scores at a time."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from allsum.kernels.attention.config import FlashAttentionConfig, band, drop_threshold
from allsum.kernels.segmented import cpu as segmented

Host: TypeAlias = np.ndarray[Any, Any]

# A tile of scores takes 1 MiB, so that it stays in cache through its five passes and BLAS still gets large products.
_TILE_ROWS, _TILE_KEYS = 256, 1024


def _slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def _positions(span: slice, dtype: Any = np.int32) -> Host:
    return np.arange(span.start, span.stop, dtype=dtype)


def _mix(x: Host, shifts: tuple[int, int, int], factors: tuple[int, int]) -> Host:
    x = (x ^ (x >> shifts[0])) * x.dtype.type(factors[0])
    x = (x ^ (x >> shifts[1])) * x.dtype.type(factors[1])
    return x ^ (x >> shifts[2])


def _mix32(x: Host) -> Host:
    return _mix(x, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))


def _mix64(x: Host) -> Host:
    return _mix(x, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def dropout_streams(seed: int, batch: int, heads: int) -> Host:
    """The 64-bit word that each head's mask is drawn from, as in scores.cuh."""
    counters = np.arange(1, batch * heads + 1, dtype=np.uint64).reshape(batch, heads)
    return _mix64(_mix64(np.array([seed], np.uint64)) + counters * np.uint64(0x9E3779B97F4A7C15))


def _ordered_product(left: Host, right: Host) -> Host:
    """`left @ right` for equal leading axes, where BLAS would choose its order of summation by the shapes."""
    out = np.empty((*left.shape[:-1], right.shape[-1]), np.float32)
    x, weight, result = (each.reshape(-1, *each.shape[-2:]) for each in (left, right.mT, out))
    segmented.multiply(x, weight, None, result, segments=1)
    return out


def _row_sums(weights: Host) -> Host:
    return weights @ np.ones((weights.shape[-1], 1), np.float32)  # faster than sum


def _ordered_row_sums(weights: Host) -> Host:
    rows = weights.reshape(-1, weights.shape[-1])
    return _ordered_product(np.ones((1, rows.shape[1]), np.float32), rows.T).reshape(*weights.shape[:-1], 1)


class RunningSoftmax:
    """A softmax along the last axis, over one block after another."""

    def __init__(self, row_sums: Callable[[Host], Host] = _row_sums) -> None:
        self._row_sums = row_sums
        self.peak: Any = np.float32(-np.inf)
        self.base: Any = np.float32(0)  # the peak, where there is one
        self.total: Any = np.float32(0)

    def weigh(self, scores: Host) -> Host:
        """Turn scores into weights, in place. Sums over earlier weights must be multiplied by the result."""
        before, self.peak = self.peak, np.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        self.base = np.where(self.peak == -np.inf, 0, self.peak)
        correction = np.exp(before - self.base)
        scores -= self.base
        np.exp(scores, out=scores)
        self.total = self.total * correction + self._row_sums(scores)
        return correction

    def normaliser(self) -> Host:
        return np.where(self.total == 0, 0, 1 / self.total)

    def lse(self) -> Host:
        return (self.base + np.log(self.total))[..., 0]


@dataclass(frozen=True)
class Heads:
    """Sequences of one length. `arrays` has q, k, v and what else the call has, each with axes of batch and heads.

    Beside the call's own, they may be "streams" for dropout, and the factors "qk_descale" and "v_descale".
    """

    arrays: dict[str, Host]
    config: FlashAttentionConfig
    scale: float
    fidelity: bool = False

    def forward(self) -> None:
        for slab in self._slabs():
            slab.forward()

    def backward(self) -> None:
        for slab in self._slabs():
            slab.backward()

    def _slabs(self) -> Iterator["_Slab"]:
        """Short sequences go many at a time, so that a tile is always worth a call into NumPy."""
        (batch, heads, queries, _), (_, key_heads, keys, _) = self.arrays["q"].shape, self.arrays["k"].shape
        group = heads // key_heads
        tile_queries = self.config.block_size_q or max(_TILE_ROWS // group, 16)
        tile_keys = _TILE_KEYS if self.config.invariant else self.config.block_size_kv or _TILE_KEYS
        # Rows count as at least a head dimension, since the slab holds its keys in float32.
        area = max(group * min(tile_queries, queries), self.arrays["k"].shape[-1]) * max(keys, 1)
        count = max(_TILE_ROWS * _TILE_KEYS // area, 1)
        for items, own in itertools.product(
            _slices(0, batch, max(count // key_heads, 1)), _slices(0, key_heads, count)
        ):
            arrays = {
                name: array[items, own if array.shape[1] == key_heads else slice(own.start * group, own.stop * group)]
                for name, array in self.arrays.items()
            }
            yield _Slab(self, arrays, tile_queries, tile_keys)


class _Slab:
    """A few heads. Tiles are [batch, heads, queries, ...], and fold to [batch, key heads, rows, ...] for products."""

    def __init__(self, heads: Heads, arrays: dict[str, Host], tile_queries: int, tile_keys: int) -> None:
        self.arrays, self.config, self.scale, self.fidelity = arrays, heads.config, heads.scale, heads.fidelity
        self.tile_queries, self.tile_keys = tile_queries, tile_keys
        self.k, self.v = (np.ascontiguousarray(arrays[name], np.float32) for name in "kv")
        if "k_scale" in arrays:  # the rows are int8
            self.k, self.v = self.k * arrays["k_scale"][..., None], self.v * arrays["v_scale"][..., None]
        self.queries, self.keys = arrays["q"].shape[2], self.k.shape[2]
        self.diagonal = 0 if self.config.causal == "top_left" else self.keys - self.queries
        left, right = band(self.config)
        self.lower, self.upper = self.diagonal - left, self.diagonal + right
        self.keep_scale = np.float32(1 / (1 - self.config.dropout_p))

    def _fold(self, tile: Host) -> Host:
        return tile.reshape(*self.k.shape[:2], -1, tile.shape[-1])

    def _product(self, tile: Host, right: Host) -> Host:
        multiply: Any = _ordered_product if self.config.invariant else np.matmul
        return multiply(self._fold(tile), right).reshape(*tile.shape[:-1], -1)

    def _weighted_values(self, weights: Host, keys: slice) -> Host:
        values = self.v[:, :, keys]
        sums = self._product(weights, values)
        if self.config.invariant and np.isnan(sums).any():  # perhaps a hidden value, times its weight of 0
            sums = self._product(weights, np.where(np.isfinite(values), values, 0))
            for found, value in ((values == np.inf, np.inf), (values == -np.inf, -np.inf), (np.isnan(values), np.nan)):
                sums[self._product(weights, found.astype(np.float32)) > 0] += value
        return sums

    def _key_tiles(self, first: int, stop: int) -> Iterator[slice]:
        """An invariant call cuts them at fixed positions. Hidden keys and tiles then change no bit of a row."""
        if not self.config.invariant:
            return _slices(first, stop, self.tile_keys)
        tiles = _slices(first - first % self.tile_keys, stop, self.tile_keys) if first < stop else ()
        return (slice(max(tile.start, first - first % segmented.CHUNK), tile.stop) for tile in tiles)

    def _seen_keys(self, rows: slice) -> Iterator[slice]:
        for keys in self._key_tiles(max(rows.start + self.lower, 0), min(rows.stop + self.upper, self.keys)):
            bias = self.arrays.get("bias")
            if bias is None or bias.dtype != bool or bias[:, :, rows, keys].any():
                yield keys

    def _scaled_queries(self, rows: slice) -> Host:
        factor = self.scale * self.arrays["qk_descale"][..., None, None] if "qk_descale" in self.arrays else self.scale
        return np.ascontiguousarray(self.arrays["q"][:, :, rows], np.float32) * np.float32(factor)

    def _scores(self, q: Host, rows: slice, keys: slice, slopes_into: Host | None = None) -> Host:
        """With -inf for the hidden ones. `slopes_into` is multiplied by the derivative of the soft cap."""
        scores = self._product(q, self.k[:, :, keys].mT)
        if self.fidelity:
            scores = 2 * np.log(np.abs(scores))
        if cap := self.config.softcap:
            np.tanh(scores / cap, out=scores)
            if slopes_into is not None:
                slopes_into *= 1 - scores * scores
            scores *= cap
        if (slopes := self.arrays.get("alibi_slopes")) is not None:
            distances = np.abs(_positions(rows)[:, None] + self.diagonal - _positions(keys))
            scores -= slopes[..., None, None] * distances.astype(np.float32)
        if (bias := self.arrays.get("bias")) is not None:
            bias = bias[:, :, rows, keys]
            if bias.dtype != bool:
                bias = bias.astype(np.float32, copy=False)
                scores += bias
            np.copyto(scores, -np.inf, where=~bias if bias.dtype == bool else bias == -np.inf)
        # Only keys before the last row's first, and after the first row's last, can be outside the band.
        for first, stop in ((keys.start, rows.stop - 1 + self.lower), (rows.start + self.upper + 1, keys.stop)):
            edge = slice(max(first, keys.start), min(stop, keys.stop))
            if edge.start < edge.stop:
                offsets = _positions(edge) - _positions(rows)[:, None]
                outside = (offsets < self.lower) | (offsets > self.upper)
                np.copyto(scores[..., edge.start - keys.start : edge.stop - keys.start], -np.inf, where=outside)
        return scores

    def _dropped(self, rows: slice, keys: slice) -> Host:
        streams = self.arrays["streams"][..., None, None]
        row_words = _mix32(streams.astype(np.uint32) + _positions(rows, np.uint32)[:, None])
        key_words = _mix32((streams >> 32).astype(np.uint32) + _positions(keys, np.uint32))
        return _mix32(row_words ^ key_words) < drop_threshold(self.config)

    def _attend(self, q: Host, rows: slice) -> tuple[Host, Host]:
        softmax = RunningSoftmax(_ordered_row_sums if self.config.invariant else _row_sums)
        softmax.total = np.zeros((*q.shape[:-1], 1), np.float32)
        output = np.zeros((*q.shape[:-1], self.v.shape[-1]), np.float32)
        for keys in self._seen_keys(rows):
            weights = self._scores(q, rows, keys)
            output *= softmax.weigh(weights)
            if self.config.dropout_p:
                np.copyto(weights, 0, where=self._dropped(rows, keys))
            output += self._weighted_values(weights, keys)
        if "sinks" in self.arrays:
            output *= softmax.weigh(self.arrays["sinks"][..., None, None].repeat(q.shape[2], axis=2))
        output *= softmax.normaliser() * self.keep_scale
        if "v_descale" in self.arrays:
            output *= self.arrays["v_descale"][..., None, None]
        return output, softmax.lse()

    def forward(self) -> None:
        for rows in _slices(0, self.queries, self.tile_queries):
            self.arrays["output"][:, :, rows], lse = self._attend(self._scaled_queries(rows), rows)
            if "lse" in self.arrays:
                self.arrays["lse"][:, :, rows] = lse

    def backward(self) -> None:
        arrays = self.arrays
        dk, dv = np.zeros_like(self.k), np.zeros_like(self.v)
        for rows in _slices(0, self.queries, self.tile_queries):
            q, grad = self._scaled_queries(rows), np.ascontiguousarray(arrays["grad_out"][:, :, rows], np.float32)
            if "output" in arrays and "lse" in arrays:
                output, lse = arrays["output"][:, :, rows].astype(np.float32), arrays["lse"][:, :, rows]
            else:
                output, lse = self._attend(q, rows)
            lse = np.where(lse == -np.inf, np.inf, lse)[..., None]
            delta = np.vecdot(grad, output)[..., None]
            if "dsinks" in arrays:
                arrays["dsinks"] -= (np.exp(arrays["sinks"][..., None, None] - lse) * delta).sum(axis=(2, 3))
            grad = grad * self.keep_scale
            dq = np.zeros_like(q)
            for keys in self._seen_keys(rows):
                gradients = self._product(grad, self.v[:, :, keys].mT)
                dropped = self._dropped(rows, keys) if self.config.dropout_p else False
                np.copyto(gradients, 0, where=dropped)
                gradients -= delta
                weights = self._scores(q, rows, keys, gradients)
                np.exp(np.subtract(weights, lse, out=weights), out=weights)
                gradients *= weights
                np.copyto(gradients, 0, where=weights == 0)  # a hidden value may have overflowed
                np.copyto(weights, 0, where=dropped)
                dq += self._product(gradients, self.k[:, :, keys])
                dk[:, :, keys] += self._fold(gradients).mT @ self._fold(q)
                dv[:, :, keys] += self._fold(weights).mT @ self._fold(grad)
            arrays["dq"][:, :, rows] = dq * np.float32(self.scale)
        arrays["dk"][...], arrays["dv"][...] = dk, dv
