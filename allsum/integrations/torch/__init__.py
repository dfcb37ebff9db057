"""allsum's kernels as `torch.library` ops, with gradients. Importing this also registers the backend "allsum"."""

from allsum.integrations.distributed import register as _register_backend
from allsum.integrations.torch.attention import (
    flash_attention,
    flash_attention_decode,
    flash_attention_varlen,
    ring_attention,
)
from allsum.integrations.torch.experts import combine, dispatch
from allsum.integrations.torch.layers import (
    add,
    add_rms_norm,
    cross_entropy,
    mul,
    rms_norm,
    rotary_embedding,
    scale,
    silu,
    softmax,
    swiglu,
)
from allsum.integrations.torch.products import (
    all_gather_linear,
    gemm,
    gemm_batched,
    grouped_linear,
    linear,
    linear_all_reduce,
    linear_reduce_scatter,
)
from allsum.integrations.torch.steps import adamw_step, argmax, sample, top_k_sample, top_p_sample

__all__ = [
    "adamw_step",
    "add",
    "add_rms_norm",
    "all_gather_linear",
    "argmax",
    "combine",
    "cross_entropy",
    "dispatch",
    "flash_attention",
    "flash_attention_decode",
    "flash_attention_varlen",
    "gemm",
    "gemm_batched",
    "grouped_linear",
    "linear",
    "linear_all_reduce",
    "linear_reduce_scatter",
    "mul",
    "ring_attention",
    "rms_norm",
    "rotary_embedding",
    "sample",
    "scale",
    "silu",
    "softmax",
    "swiglu",
    "top_k_sample",
    "top_p_sample",
]

_register_backend()
