"""Describes a call from its arguments, without running it."""

from dataclasses import dataclass
from typing import Any

from allsum.kernels.attention.config import FlashAttentionConfig, resolve_config
from allsum.kernels.attention.dispatch import with_splits
from allsum.kernels.attention.invocation import Invocation, Request, check_splits, split_numbers
from allsum.kernels.attention.problem import Problem
from allsum.kernels.operands import VECTOR_BYTES, Operand
from allsum.runtime.arrays import Array, view

_FLAGS = ("return_lse", "deterministic", "return_dsinks", "seq_first")
_OPTIONAL_ARRAYS = (
    *("bias", "alibi_slopes", "sinks", "cu_seqlens_q", "cu_seqlens_k", "grad_out", "output", "lse"),
    *("cache_lengths", "cache_starts", "block_table", "k_new", "v_new"),
)


@dataclass(frozen=True, kw_only=True)
class FmhaProblem(Problem):
    """A fused multi-head attention call, for `explain`. Build one from keywords, or from a call's arguments."""

    @classmethod
    def from_invocation(
        cls,
        q: Array,
        k: Array,
        v: Array,
        config: FlashAttentionConfig | None = None,
        *,
        arch: str | None = None,
        **options: Any,
    ) -> "FmhaProblem":
        """The problem of a call with these arguments, on `arch` or else on the device of `q`.

        `cache_lengths`, `block_table` or `num_splits` make it a decode, and `grad_out` a backward pass.
        """
        invocation = describe_arguments(q, k, v, config, arch, options)
        return cls(**vars(with_splits(invocation.problem, invocation)))


def describe_arguments(
    q: Array, k: Array, v: Array, config: FlashAttentionConfig | None, arch: str | None, options: dict[str, Any]
) -> Invocation:
    """The invocation that the keywords of any attention function stand for."""
    arrays = {"q": q, "k": k, "v": v} | {name: options.pop(name, None) for name in _OPTIONAL_ARRAYS}
    seed, descale = options.pop("seed", None), options.pop("descale", None)
    split_numbers(seed, descale, arrays)
    views = {name: view(array, name) for name, array in arrays.items() if array is not None or name in ("q", "k", "v")}
    operands = {name: Operand(name, layout, pointer % VECTOR_BYTES) for name, (pointer, layout) in views.items()}
    num_splits = check_splits(options.pop("num_splits", None))
    decodes = num_splits or "cache_lengths" in operands or "block_table" in operands
    return_lse, deterministic, dsinks, seq_first = (bool(options.pop(name, False)) for name in _FLAGS)
    family = "bwd" if "grad_out" in operands else "fwd_splitkv" if decodes else "fwd"
    config = resolve_config(config, options)
    request = Request(family, config, return_lse, seed is not None, descale is not None, deterministic, num_splits)
    return Invocation(request._replace(return_dsinks=dsinks, seq_first=seq_first), operands, arch)
