"""The public attention functions. Each gathers its arrays by name and hands them to one cached `Operation`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from allsum.kernels.attention import dispatch
from allsum.kernels.attention.config import FlashAttentionConfig, resolve_config
from allsum.kernels.attention.host import compute_on_host
from allsum.kernels.attention.invocation import SCALES, Invocation, Numbers, Request, check_splits, split_numbers
from allsum.kernels.operands import Operand, Result, Runner
from allsum.kernels.operation import MOST_PLANS, Operation
from allsum.runtime.arrays import Array, view
from allsum.runtime.layout import Layout
from allsum.runtime.streams import Stream

_REQUIRED = frozenset(("q", "k", "v", "grad_out", "cache_lengths"))
_HOST_LAYOUTS = 8  # a step of decoding repeats the last
_UNSCALED = FlashAttentionConfig(softmax_scale=1.0)


def _argument_name(request: Request, field: str) -> str:
    """What the caller calls the array in a field of the kernels."""
    if field in SCALES:
        return f"the scales of {field[0]}" if request.variant else f"descale[{SCALES.index(field)}]"
    return f"{field}_cache" if request.family == "fwd_splitkv" and field in ("k", "v") else field


@functools.lru_cache(MOST_PLANS)
def _operation(inputs: tuple[str, ...], *asked: Any) -> Operation:
    request = Request(*asked)
    fields, names = inputs + request.outputs, [_argument_name(request, field) for field in inputs]

    def describe(*operands: Operand) -> Invocation:
        return Invocation(request, dict(zip(fields, operands, strict=False)))

    def check(*operands: Operand) -> list[Result]:
        return describe(*operands).results

    def on_gpu(*operands: Operand) -> Runner:
        return dispatch.plan_on_gpu(describe(*operands)).load()

    @functools.lru_cache(_HOST_LAYOUTS)
    def describe_on_host(*layouts: Layout) -> Invocation:
        return describe(*map(Operand, fields, layouts))

    def on_host(*arguments: Any) -> None:
        arrays = dict(zip(fields, arguments, strict=False))
        invocation = describe_on_host(*(view(array, name)[1] for name, array in arrays.items()))
        compute_on_host(invocation, arrays, Numbers(*arguments[len(fields) :]))

    return Operation(names, check, on_gpu, on_host, outputs=len(request.outputs), apart=names)


@contextlib.contextmanager
def portable_only() -> Iterator[None]:
    """Keep every thread's calls off the Hopper kernels, so that the portable ones can be tested and timed there."""
    everything = dispatch.FAMILIES
    dispatch.FAMILIES = tuple(family for family in everything if not family.name.startswith("hopper"))
    _operation.cache_clear()
    try:
        yield
    finally:
        dispatch.FAMILIES = everything
        _operation.cache_clear()


def _run(
    family: str,
    arrays: dict[str, Array],
    config: FlashAttentionConfig | None,
    options: dict[str, Any],
    out: Any,
    stream: Stream,
    *,
    seed: Any = None,
    descale: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    num_splits: int | None = None,
    variant: str = "",
    return_dsinks: bool = False,
    seq_first: bool = False,
) -> Any:
    numbers = split_numbers(seed, descale, arrays)
    config = resolve_config(config, options)
    given = {name: array for name, array in arrays.items() if array is not None or name in _REQUIRED}
    flags = bool(return_lse), seed is not None, descale is not None, bool(deterministic or config.invariant)
    operation = _operation(
        tuple(given), family, config, *flags, num_splits, variant, bool(return_dsinks), bool(seq_first)
    )
    return operation(tuple(given.values()), numbers, out, stream)


def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    config: FlashAttentionConfig | None = None,
    *,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    seed: int | Array | None = None,
    descale: tuple[Any, Any, Any] | None = None,
    return_lse: bool = False,
    seq_first: bool = False,
    out: Any = None,
    stream: Stream = None,
    **options: Any,
) -> Any:
    """Softmax attention over `[batch, heads, seq, dim]` arrays of any strides, without storing the scores.

    `k` and `v` may have fewer heads than `q`, and `v` another `dim`. `options` override the fields of `config`.
    `bias` broadcasts to `[batch, heads, seq_q, seq_k]`; a bool array keeps where it is true. `descale` scales float8
    inputs. `sinks` has a logit for each head, which joins each row's softmax with a value of zero. With `return_lse`,
    the result is `(output, lse)`. A query that sees no key gives zeros, and an `lse` of `-inf` or of its sink.
    With `seq_first`, `q`, `k`, `v` and the output are `[batch, seq, heads, dim]`.
    """
    arrays = {"q": q, "k": k, "v": v, "bias": bias, "alibi_slopes": alibi_slopes, "sinks": sinks}
    return _run(
        "fwd",
        arrays,
        config,
        options,
        out,
        stream,
        seed=seed,
        descale=descale,
        return_lse=return_lse,
        seq_first=seq_first,
    )


flash_attention_forward = flash_attention


def flash_attention_backward(
    grad_out: Array,
    q: Array,
    k: Array,
    v: Array,
    config: FlashAttentionConfig | None = None,
    *,
    output: Array | None = None,
    lse: Array | None = None,
    deterministic: bool = False,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    seed: int | Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    return_dsinks: bool = False,
    seq_first: bool = False,
    out: tuple[Array, ...] | None = None,
    stream: Stream = None,
    **options: Any,
) -> tuple[Array, ...]:
    """`(dq, dk, dv)` for the forward call with the same options, packed if it has `cu_seqlens_q` and `cu_seqlens_k`.

    That call is repeated unless its `output` and `lse` are given. `deterministic` gives the same bits on every run.
    With `return_dsinks`, the gradient of `sinks` is a fourth result.
    """
    arrays = {"q": q, "k": k, "v": v, "grad_out": grad_out, "output": output, "lse": lse, "bias": bias}
    arrays |= {"alibi_slopes": alibi_slopes, "sinks": sinks}
    arrays |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    flags: dict[str, Any] = {"deterministic": deterministic, "return_dsinks": return_dsinks, "seq_first": seq_first}
    return _run("bwd", arrays, config, options, out, stream, seed=seed, **flags)


def flash_attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None,
    config: FlashAttentionConfig | None = None,
    *,
    block_table: Array | None = None,
    cache_lengths: Array | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    seed: int | Array | None = None,
    descale: tuple[Any, Any, Any] | None = None,
    return_lse: bool = False,
    seq_first: bool = False,
    out: Any = None,
    stream: Stream = None,
    **options: Any,
) -> Any:
    """`flash_attention` over sequences packed into `[tokens, heads, dim]`.

    Sequence `i` is the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. `lse` is `[heads, tokens]`.
    With `block_table` and `cache_lengths` in place of `cu_seqlens_k`, `k` and `v` are paged caches, as in decode.
    """
    paged = block_table is not None or cache_lengths is not None
    if paged and (block_table is None or cache_lengths is None or cu_seqlens_k is not None):
        given = {"block_table": block_table, "cache_lengths": cache_lengths, "cu_seqlens_k": cu_seqlens_k}
        shapes = (
            f"{name} {'is None' if x is None else f'has shape {view(x, name)[1].shape}'}" for name, x in given.items()
        )
        raise TypeError(
            f"paged keys need both block_table and cache_lengths, and None for cu_seqlens_k: {', '.join(shapes)}"
        )
    if cu_seqlens_q is None or (cu_seqlens_k is None and not paged):
        raise TypeError("cu_seqlens_q or cu_seqlens_k is None; expected two arrays of offsets")
    arrays = {"q": q, "k": k, "v": v, "bias": bias, "alibi_slopes": alibi_slopes, "sinks": sinks}
    arrays |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    if paged:
        arrays |= {"block_table": block_table, "cache_lengths": cache_lengths}
    extras: dict[str, Any] = {"seed": seed, "descale": descale, "return_lse": return_lse, "seq_first": seq_first}
    return _run("fwd_splitkv" if paged else "fwd", arrays, config, options, out, stream, **extras)


def flash_attention_decode(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_lengths: Array,
    config: FlashAttentionConfig | None = None,
    *,
    k_new: Array | None = None,
    v_new: Array | None = None,
    cache_starts: Array | None = None,
    block_table: Array | None = None,
    num_splits: int | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    seed: int | Array | None = None,
    descale: tuple[Any, Any, Any] | None = None,
    return_lse: bool = False,
    seq_first: bool = False,
    out: Any = None,
    stream: Stream = None,
    **options: Any,
) -> Any:
    """`flash_attention` over the first `cache_lengths` keys of caches that are `[pages, heads, page_size, dim]`.

    Row `i` of `block_table` lists the pages of sequence `i`; without one, it is page `i`. `k_new` and `v_new` are
    written into the caches after those keys, and attended to. `cache_lengths` is not changed. A sequence's keys begin
    at slot `cache_starts[i]`, if that is given, and earlier slots are never read.
    """
    arrays = {"q": q, "k": k_cache, "v": v_cache, "cache_lengths": cache_lengths, "block_table": block_table}
    arrays |= {"cache_starts": cache_starts, "k_new": k_new, "v_new": v_new}
    arrays |= {"bias": bias, "alibi_slopes": alibi_slopes, "sinks": sinks}
    extras: dict[str, Any] = {
        "seed": seed,
        "descale": descale,
        "return_lse": return_lse,
        "num_splits": check_splits(num_splits),
        "seq_first": seq_first,
    }
    return _run("fwd_splitkv", arrays, config, options, out, stream, **extras)


def flash_attention_edge(
    q: Array,
    k: Array | tuple[Array, Array],
    v: Array | tuple[Array, Array],
    config: FlashAttentionConfig | None = None,
    *,
    sinks: Array | None = None,
    out: Array | None = None,
    stream: Stream = None,
    **options: Any,
) -> Array:
    """Softmax attention over keys and values held as int8, with one scale for each row.

    `k` and `v` are rounded that way first. To save the memory, keep only what `quantize_rows` returns, and pass that.
    """
    arrays = {"q": q, "sinks": sinks}
    for name, given in (("k", k), ("v", v)):
        arrays[name], arrays[f"{name}_scale"] = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    return _run("fwd", arrays, config, options, out, stream, variant="edge")


def flash_attention_neuromorphic(
    q: Array, k: Array, v: Array, *, out: Array | None = None, stream: Stream = None
) -> Array:
    """Spiking attention: the firing rate, over 4 steps, of neurons that `0.125 * Qs @ Ks.T @ Vs` drives.

    Each element of `q`, `k` and `v` drives a leaky integrate-and-fire neuron, whose spikes are `Qs`, `Ks` and `Vs`.
    """
    return _run("fwd", {"q": q, "k": k, "v": v}, None, {}, out, stream, variant="neuromorphic")


def flash_attention_quantum(q: Array, k: Array, v: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """Attention whose weights are the fidelity `(q·k)² / (‖q‖² ‖k‖²)`, normalised over each row."""
    return _run("fwd", {"q": q, "k": k, "v": v}, _UNSCALED, {}, out, stream, variant="quantum")
