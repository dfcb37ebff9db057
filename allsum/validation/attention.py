"""Attention by its plain formula, in float64."""

from typing import Any

import numpy as np

from allsum.runtime.arrays import Array, as_numpy, to_device, view


def _on_host(array: Array, name: str) -> np.ndarray[Any, Any]:
    view(array, name)
    return as_numpy(to_device(array, "cpu"), name)


def _float64(value: Any, name: str) -> np.ndarray[Any, Any]:
    return np.array(value if isinstance(value, int | float) else _on_host(value, name), np.float64)


def _scramble(words: Any, bits: int) -> Any:
    """The finaliser of MurmurHash3 for 32 bits and of SplitMix64 for 64, on Python integers or arrays of uint64."""
    rounds = {
        32: ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)),
        64: ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)),
    }
    all_ones = (1 << bits) - 1
    words = words & all_ones
    for shift, factor in rounds[bits]:
        words = (words ^ words >> shift) * factor & all_ones
    return words


def _kept(shape: tuple[int, ...], probability: float, seed: int) -> np.ndarray[Any, Any]:
    """The dropout mask that docs/attention.md defines."""
    kept = np.empty(shape, bool)
    queries, keys = (np.arange(length, dtype=np.uint64) for length in shape[2:])
    for count, head in enumerate(np.ndindex(shape[:2]), 1):
        high, low = divmod(_scramble(_scramble(seed, 64) + count * 0x9E3779B97F4A7C15, 64), 1 << 32)
        words = _scramble(queries + low, 32)[:, None] ^ _scramble(keys + high, 32)
        kept[head] = _scramble(words, 32) >= int(probability * 2**32)
    return kept


def reference_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool | str = False,
    softmax_scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout_p: float = 0.0,
    seed: int | Array | None = None,
    descale: tuple[Any, Any, Any] | None = None,
    return_lse: bool = False,
) -> Any:
    """What `flash_attention` computes with these options, as a NumPy array of float64. It stores every score."""
    q, k, v = _float64(q, "q"), _float64(k, "k"), _float64(v, "v")
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
        raise ValueError(f"{shapes}; expected [batch, heads, seq, dim], with a value for each key and q's dim in k")
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"{shapes}; expected heads of k that divide those of q")
    if causal not in (False, True, "top_left", "bottom_right"):
        raise ValueError(f"causal is {causal!r}; expected False, True, 'bottom_right' or 'top_left'")
    if dropout_p and seed is None:
        raise ValueError(f"dropout_p is {dropout_p} and seed is None; dropout needs a seed")

    group = q.shape[1] // k.shape[1]
    if descale is not None:
        q_scale, k_scale, v_scale = (_float64(scale, "descale")[..., None, None] for scale in descale)
        k, v = k * q_scale * k_scale, v * v_scale
    k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)

    queries, keys = scores.shape[2:]
    aligned_keys = np.arange(queries)[:, None] + (0 if causal == "top_left" else keys - queries)
    ahead = np.arange(keys) - aligned_keys
    left, right = (np.inf if side is None else side for side in window or (None, None))
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    if bias is not None and (bias := _on_host(bias, "bias")).dtype == bool:
        visible = visible & bias
    elif bias is not None:
        scores = scores + bias.astype(np.float64)
    if alibi_slopes is not None:
        scores = scores - _float64(alibi_slopes, "alibi_slopes")[..., None, None] * np.abs(ahead)
    scores = np.where(visible, scores, -np.inf)
    if sinks is not None:
        if (sinks := _float64(sinks, "sinks")).shape != q.shape[1:2]:
            raise ValueError(f"sinks has shape {sinks.shape}; expected {q.shape[1:2]}, since q has shape {q.shape}")
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], axis=-1)

    peaks = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    blind = peaks == -np.inf
    weights = np.exp(scores - np.where(blind, 0, peaks))
    totals = np.where(blind, 1, weights.sum(axis=-1, keepdims=True))
    weights = weights[..., :keys] / totals
    if dropout_p:
        weights *= _kept(weights.shape, dropout_p, int(seed)) / (1 - dropout_p)  # type: ignore[arg-type]
    output = weights @ v
    return (output, (peaks + np.log(totals))[..., 0]) if return_lse else output
