"""The three main functions of flash-attn 2, with its layouts, argument names and defaults, on allsum's kernels.

Tensors are `[batch, seq, heads, dim]`, and paged caches `[pages, page_size, heads, dim]`.
"""

from typing import Any

import torch
from torch import Tensor

from allsum.integrations.torch import flash_attention, flash_attention_decode, flash_attention_varlen

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over sequences of one length. With `return_attn_probs`, the result is `(output, lse, None)`."""
    _refuse_dropout_mask(return_attn_probs, dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    heads_first = _heads_first(q, "q"), _heads_first(k, "k"), _heads_first(v, "v")
    output, lse = flash_attention(
        *heads_first, dropout_p=dropout_p, deterministic=deterministic, return_lse=True, **options
    )
    return (output.transpose(1, 2), lse, None) if return_attn_probs else output.transpose(1, 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over sequences packed into `[tokens, heads, dim]`. The kernels need no longest lengths."""
    _refuse_dropout_mask(return_attn_probs, dropout_p)
    if block_table is not None:
        raise ValueError("block_table is not supported for packed queries; flash_attn_with_kvcache takes paged caches")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    output, lse = flash_attention_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        dropout_p=dropout_p,
        deterministic=deterministic,
        return_lse=True,
        **options,
    )
    return (output, lse, None) if return_attn_probs else output


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over caches, into which `k` and `v` are first written after each sequence's `cache_seqlens` keys."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k_cache, v_cache = _heads_first(q, "q"), _heads_first(k_cache, "k_cache"), _heads_first(v_cache, "v_cache")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new keys need all of k, v and cache_seqlens")
    if k is not None:
        k, v = _heads_first(k, "k"), _heads_first(v, "v")
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx and block_table were both given; expected at most one")
        block_table = cache_batch_idx[:, None]  # each sequence is one page
    room = k_cache.shape[2] * (1 if block_table is None else block_table.shape[-1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = q.new_full(q.shape[:1], room if cache_seqlens is None else cache_seqlens, dtype=torch.int32)
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("rotary embedding needs all of rotary_cos, rotary_sin, k and v")
        table = (rotary_cos, rotary_sin, rotary_interleaved)
        # flash-attn's positions count the left padding. Without a mask, all queries are at the first new one.
        q = _rotate(q, cache_seqlens, causal or options["window"] != (None, None), *table)
        k = _rotate(k, cache_seqlens, True, *table)
    options |= {"k_new": k, "v_new": v, "cache_starts": cache_leftpad, "block_table": block_table}
    options["num_splits"] = num_splits or None
    output, lse = flash_attention_decode(q, k_cache, v_cache, cache_seqlens, return_lse=True, **options)
    return (output.transpose(1, 2), lse) if return_softmax_lse else output.transpose(1, 2)


def _options(
    softmax_scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    return {
        "softmax_scale": softmax_scale,
        "causal": bool(causal),
        "window": tuple(None if side < 0 else side for side in window_size),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def _refuse_dropout_mask(return_attn_probs: bool, dropout_p: float) -> None:
    if return_attn_probs and dropout_p:
        raise ValueError("return_attn_probs is not supported with dropout, since the weights are never stored")


def _heads_first(x: Tensor, name: str) -> Tensor:
    if x.ndim != 4:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected [batch, seq, heads, dim]")
    return x.transpose(1, 2)


def _rotate(x: Tensor, starts: Tensor, advancing: bool, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of the leading elements of each row by the angles of its position, or NaN if it has none."""
    pairs = cos.shape[-1]
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * pairs > x.shape[-1]:
        shapes = f"rotary_cos has shape {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}"
        raise ValueError(f"{shapes}; expected [positions, at most {x.shape[-1] // 2}] for both")
    positions = starts[:, None, None] + torch.arange(x.shape[2] if advancing else 1, device=x.device)
    rows = positions.clamp(0, len(cos) - 1)
    if x.is_cpu and not torch.compiler.is_compiling() and not torch.equal(rows, positions):
        wrong = int(positions[rows != positions][0])
        raise ValueError(f"cache_seqlens gives position {wrong}; expected 0 to {len(cos) - 1}, the rows of rotary_cos")
    cos, sin = cos[rows].float().where((rows == positions)[..., None], torch.nan), sin[rows].float()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated
