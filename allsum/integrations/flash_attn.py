"""The functions of flash-attn 2, with its layouts, argument names and defaults, on allsum's kernels.

Tensors are `[batch, seq, heads, dim]`, and paged caches `[pages, page_size, heads, dim]`.
"""

from typing import Any

import torch
from torch import Tensor

from allsum.integrations.torch import flash_attention, flash_attention_decode, flash_attention_varlen

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "pad_input",
    "unpad_input",
]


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
    results = flash_attention(
        q, k, v, dropout_p=dropout_p, deterministic=deterministic, return_lse=True, seq_first=True, **options
    )
    return (*results, None) if return_attn_probs else results[0]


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
    """Attention over sequences packed into `[tokens, heads, dim]`. The kernels need no longest lengths.

    With `block_table`, `k` and `v` are paged caches, and `cu_seqlens_k` gives only each sequence's number of keys.
    """
    _refuse_dropout_mask(return_attn_probs, dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"dropout_p": dropout_p, "deterministic": deterministic}
    if block_table is not None:
        options |= {"block_table": block_table, "cache_lengths": cu_seqlens_k.diff(), "seq_first": True}
    offsets = cu_seqlens_q, cu_seqlens_k if block_table is None else None
    results = flash_attention_varlen(q, k, v, *offsets, return_lse=True, **options)
    return (*results, None) if return_attn_probs else results[0]


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_func` of `[batch, seq, 3, heads, dim]`."""
    return flash_attn_func(*_unstack(qkv, "qkv", "batch, seq"), *options, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_func` with keys and values as `[batch, seq, 2, heads, dim]`."""
    return flash_attn_func(q, *_unstack(kv, "kv", "batch, seq"), *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **keywords: Any
) -> Any:
    """`flash_attn_varlen_func` of `[tokens, 3, heads, dim]`."""
    q, k, v = _unstack(qkv, "qkv", "tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **keywords)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_varlen_func` with keys and values as `[tokens, 2, heads, dim]`."""
    return flash_attn_varlen_func(q, *_unstack(kv, "kv", "tokens"), *options, **keywords)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of `[batch, seq, ...]` that either mask keeps. This waits for the GPU.

    Returns them, their positions in the flattened batch, `cu_seqlens`, the longest length, and each sequence's number
    of tokens in `attention_mask`.
    """
    if attention_mask.shape != hidden_states.shape[:2]:
        shapes = f"{tuple(attention_mask.shape)}; expected {tuple(hidden_states.shape[:2])}"
        raise ValueError(f"attention_mask has shape {shapes}, the first two axes of hidden_states")
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    indices, lengths = kept.flatten().nonzero()[:, 0], kept.sum(1, dtype=torch.int32)
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    tokens = hidden_states.flatten(0, 1).index_select(0, indices)
    return tokens, indices, offsets, max(lengths.tolist(), default=0), used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `unpad_input`: `[batch, seqlen, ...]`, with zeros for the padding."""
    padded = hidden_states.new_zeros((batch * seqlen, *hidden_states.shape[1:]))
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))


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
    for name, x in (("q", q), ("k_cache", k_cache), ("k", k)):
        if x is not None and x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected [batch, seq, heads, dim]")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new keys need all of k, v and cache_seqlens")
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx and block_table were both given; expected at most one")
        block_table = cache_batch_idx[:, None]  # each sequence is one page
    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = q.new_full(q.shape[:1], room if cache_seqlens is None else cache_seqlens, dtype=torch.int32)
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("rotary embedding needs all of rotary_cos, rotary_sin, k and v")
        table = (rotary_cos, rotary_sin, rotary_interleaved)
        # flash-attn's positions count the left padding. Without a mask, all queries are at the first new one.
        q = _rotate(q, cache_seqlens, causal or options["window"] is not None, *table)
        k = _rotate(k, cache_seqlens, True, *table)
    options |= {"k_new": k, "v_new": v, "cache_starts": cache_leftpad, "block_table": block_table}
    options["num_splits"] = num_splits or None
    return flash_attention_decode(
        q, k_cache, v_cache, cache_seqlens, return_lse=return_softmax_lse, seq_first=True, **options
    )


def _options(
    softmax_scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    left, right = window_size
    return {
        "softmax_scale": softmax_scale,
        "causal": bool(causal),
        "window": None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def _refuse_dropout_mask(return_attn_probs: bool, dropout_p: float) -> None:
    if return_attn_probs and dropout_p:
        raise ValueError("return_attn_probs is not supported with dropout, since the weights are never stored")


def _unstack(x: Tensor, name: str, leading: str) -> tuple[Tensor, ...]:
    """`name` has a letter for each part."""
    if x.ndim != leading.count(",") + 4 or x.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected [{leading}, {len(name)}, heads, dim]")
    return x.unbind(-3)


def _rotate(x: Tensor, starts: Tensor, advancing: bool, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of the leading elements of each row by the angles of its position, or NaN if it has none."""
    pairs = cos.shape[-1]
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * pairs > x.shape[-1]:
        shapes = f"rotary_cos has shape {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}"
        raise ValueError(f"{shapes}; expected [positions, at most {x.shape[-1] // 2}] for both")
    positions = starts[:, None, None] + torch.arange(x.shape[1] if advancing else 1, device=x.device)[:, None]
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
