"""Attention as ops. Results lie in memory as `[batch, seq, heads, dim]`, which is how a model goes on to use them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from allsum import collectives, kernels
from allsum.collectives.communicator import Communicator
from allsum.integrations.torch.library import op
from allsum.kernels import FlashAttentionConfig

Window = tuple[int | None, int | None]

_FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
_ALIGNMENTS = {False: "", True: "bottom_right", "bottom_right": "bottom_right", "top_left": "top_left"}
_OPEN = -1  # a side of a window, since a schema has no list of optional integers
_TENSOR_ARGUMENTS = 9  # of `_attention`: from q to seed


# The arguments that every op here has: sinks, bias, alibi_slopes, seed, and then those of `_config`.
Options = tuple[
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    str,
    float | None,
    Sequence[int],
    float | None,
    float,
    bool,
]


@functools.lru_cache(1024)
def _config(
    causal: Any,
    softmax_scale: float | None,
    left: int,
    right: int,
    softcap: float | None,
    dropout_p: float,
    invariant: bool,
) -> FlashAttentionConfig:
    window = None if left == right == _OPEN else (None if left == _OPEN else left, None if right == _OPEN else right)
    return FlashAttentionConfig(
        causal=causal or False,
        softmax_scale=softmax_scale,
        window=window,
        softcap=softcap,
        dropout_p=dropout_p,
        invariant=invariant,
    )


def _options(
    q: Tensor,
    *,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    seed: Tensor | int | None = None,
    causal: bool | str = False,
    softmax_scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    invariant: bool = False,
) -> Options:
    if bias is not None or alibi_slopes is not None:
        for name, tensor in (("bias", bias), ("alibi_slopes", alibi_slopes)):
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires a gradient, which attention does not compute; pass {name}.detach()")
    if causal not in _ALIGNMENTS:
        raise ValueError(f"causal is {causal!r}; expected False, True, 'bottom_right' or 'top_left'")
    reach = [_OPEN, _OPEN]
    if window is not None:
        if len(window) != 2 or any(side is not None and side < 0 for side in window):
            raise ValueError(f"window is {window!r}; expected a pair (left, right), each at least 0 or None")
        reach = [_OPEN if side is None else side for side in window]
    if seed is None:
        if dropout_p:
            seed = torch.randint(
                2**63 - 1, (), device=q.device
            )  # so that it follows manual_seed, checkpoints and graphs
    elif isinstance(seed, int):
        seed = torch.full((), (seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=q.device)
    if sinks is not None and sinks.is_floating_point():
        sinks = sinks.float()  # a model keeps them in the dtype of its weights
    return (
        sinks,
        bias,
        alibi_slopes,
        seed,
        _ALIGNMENTS[causal],
        softmax_scale,
        reach,
        softcap,
        dropout_p,
        bool(invariant),
    )


def _results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """The last argument of every op here is `seq_first`."""
    dtype = torch.bfloat16 if q.dtype in _FLOAT8S else q.dtype
    if q.ndim == 3:
        tokens, heads, _ = q.shape
        return q.new_empty((tokens, heads, v.shape[-1]), dtype=dtype), q.new_empty((heads, tokens), dtype=torch.float32)
    if q.ndim != 4 or v.ndim != 4:
        axes = "seq, heads" if others[-1] else "heads, seq"
        raise ValueError(f"q has shape {tuple(q.shape)} and v {tuple(v.shape)}; expected [batch, {axes}, dim]")
    batch, heads, queries, _ = (q.shape[axis] for axis in (0, 2, 1, 3)) if others[-1] else q.shape
    order = (0, 1, 2, 3) if others[-1] else (0, 2, 1, 3)
    output = torch.empty_permuted((*q.shape[:3], v.shape[-1]), order, dtype=dtype, device=q.device)
    return output, q.new_empty((batch, heads, queries), dtype=torch.float32)


@op(_results, cast="narrow", operands=3)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    seed: Tensor | None,
    causal: str,
    softmax_scale: float | None,
    window: Sequence[int],
    softcap: float | None,
    dropout_p: float,
    invariant: bool,
    deterministic: bool,
    seq_first: bool,
) -> tuple[Tensor, Tensor]:
    config = _config(causal, softmax_scale, *window, softcap, dropout_p, invariant)
    attend: Any = kernels.flash_attention if cu_seqlens_q is None else kernels.flash_attention_varlen
    offsets = () if cu_seqlens_q is None else (cu_seqlens_q, cu_seqlens_k)
    return attend(
        q,
        k,
        v,
        *offsets,
        config,
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        seed=seed,
        return_lse=True,
        seq_first=seq_first,
        out=None if seq_first or offsets else _results(q, k, v, False),
    )


def _gradients(grad_out: Tensor, output: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    q, k, v, _, _, sinks = inputs[:6]
    return [torch.empty_like(x) for x in (q, k, v, sinks) if x is not None]


@op(_gradients)
def _attention_backward(
    grad_out: Tensor,
    output: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    seed: Tensor | None,
    causal: str,
    softmax_scale: float | None,
    window: Sequence[int],
    softcap: float | None,
    dropout_p: float,
    invariant: bool,
    deterministic: bool,
    seq_first: bool,
) -> list[Tensor]:
    gradients = kernels.flash_attention_backward(
        grad_out if grad_out.stride(-1) == 1 else grad_out.contiguous(),  # that of a sum is one repeated element
        *(q, k, v),
        output=output,
        lse=lse,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
        return_dsinks=sinks is not None,
        out=tuple(_gradients(grad_out, output, lse, q, k, v, cu_seqlens_q, cu_seqlens_k, sinks)),
        config=_config(causal, softmax_scale, *window, softcap, dropout_p, invariant),
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        seed=seed,
        seq_first=seq_first,
    )
    return list(gradients)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_ARGUMENTS])
    ctx.numbers = inputs[_TENSOR_ARGUMENTS:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    dq, dk, dv, *dsinks = _attention_backward(grad_out, *ctx.saved_tensors, *ctx.numbers)
    grads = (dq, dk, dv, None, None, *dsinks)
    return (*grads, *[None] * (len(ctx.needs_input_grad) - len(grads)))


_attention.register_autograd(_differentiate, setup_context=_save)


@op(_results, mutates=("k_cache", "v_cache"))
def _attention_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor,
    k_new: Tensor | None,
    v_new: Tensor | None,
    block_table: Tensor | None,
    num_splits: int | None,
    cache_starts: Tensor | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    seed: Tensor | None,
    causal: str,
    softmax_scale: float | None,
    window: Sequence[int],
    softcap: float | None,
    dropout_p: float,
    invariant: bool,
    seq_first: bool,
) -> tuple[Tensor, Tensor]:
    return kernels.flash_attention_decode(
        *(q, k_cache, v_cache, cache_lengths),
        k_new=k_new,
        v_new=v_new,
        cache_starts=cache_starts,
        block_table=block_table,
        num_splits=num_splits,
        return_lse=True,
        out=None if seq_first else _results(q, k_cache, v_cache, False),
        config=_config(causal, softmax_scale, *window, softcap, dropout_p, invariant),
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        seed=seed,
        seq_first=seq_first,
    )


@op(_results)
def _attention_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    block_table: Tensor | None,
    cache_lengths: Tensor | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    seed: Tensor | None,
    causal: str,
    softmax_scale: float | None,
    window: Sequence[int],
    softcap: float | None,
    dropout_p: float,
    invariant: bool,
    seq_first: bool,
) -> tuple[Tensor, Tensor]:
    return kernels.flash_attention_varlen(
        *(q, k_cache, v_cache, cu_seqlens_q, None),
        block_table=block_table,
        cache_lengths=cache_lengths,
        return_lse=True,
        config=_config(causal, softmax_scale, *window, softcap, dropout_p, invariant),
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        seed=seed,
        seq_first=seq_first,
    )


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    deterministic: bool = False,
    return_lse: bool = False,
    seq_first: bool = False,
    **options: Any,
) -> Any:
    """`allsum.kernels.flash_attention`, with gradients for `q`, `k`, `v` and `sinks`. Dropout draws a missing seed."""
    results = _attention(q, k, v, None, None, *_options(q, **options), deterministic, seq_first)
    return results if return_lse else results[0]


def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    *,
    block_table: Tensor | None = None,
    cache_lengths: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    seq_first: bool = False,
    **options: Any,
) -> Any:
    """`flash_attention` over sequences packed into `[tokens, heads, dim]`. Paged keys give no gradient."""
    if block_table is None and cache_lengths is None:
        results = _attention(q, k, v, cu_seqlens_q, cu_seqlens_k, *_options(q, **options), deterministic, seq_first)
    elif cu_seqlens_k is None:
        q = q.to(k.dtype) if torch.is_autocast_enabled(q.device.type) else q
        results = _attention_paged(
            q, k, v, cu_seqlens_q, block_table, cache_lengths, *_options(q, **options), seq_first
        )
    else:
        raise TypeError("cu_seqlens_k was given for paged keys; expected None, since cache_lengths has their lengths")
    return results if return_lse else results[0]


def flash_attention_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor,
    *,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    cache_starts: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    seq_first: bool = False,
    **options: Any,
) -> Any:
    """`allsum.kernels.flash_attention_decode`. It has no gradient. Under autocast, the cache's dtype is the one."""
    if torch.is_autocast_enabled(q.device.type):
        q, k_new, v_new = (x if x is None else x.to(k_cache.dtype) for x in (q, k_new, v_new))
    cache = (k_cache, v_cache, cache_lengths, k_new, v_new, block_table, num_splits, cache_starts)
    results = _attention_decode(q, *cache, *_options(q, **options), seq_first)
    return results if return_lse else results[0]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, comm: Communicator, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        ctx.deterministic = options.pop("deterministic", False)
        output, lse = collectives.ring_attention(comm, q, k, v, return_lse=True, **options)
        ctx.save_for_backward(q, k, v, output, lse)
        ctx.comm, ctx.options = comm, options
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, lse = ctx.saved_tensors
        saved = {"output": output, "lse": lse, "deterministic": ctx.deterministic}
        grads = collectives.ring_attention_backward(ctx.comm, grad_out.contiguous(), q, k, v, **saved, **ctx.options)
        return None, *grads, None


def ring_attention(comm: Communicator, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """`allsum.collectives.ring_attention`, with gradients. Every rank must run the backward pass too."""
    _options(q, bias=options.get("bias"))
    if options.get("dropout_p") and options.get("seed") is None:
        options["seed"] = int(torch.randint(2**63 - 1, ()))
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    return _RingAttention.apply(comm, q, k, v, options)
