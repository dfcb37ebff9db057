"""Elementwise, row, matrix, sampling, optimizer and attention kernels, for the GPU and the CPU."""

from allsum.kernels.attention.config import FlashAttentionConfig
from allsum.kernels.attention.dispatch import explain
from allsum.kernels.attention.functions import (
    flash_attention,
    flash_attention_backward,
    flash_attention_decode,
    flash_attention_edge,
    flash_attention_forward,
    flash_attention_neuromorphic,
    flash_attention_quantum,
    flash_attention_varlen,
)
from allsum.kernels.attention.inspection import FmhaProblem
from allsum.kernels.attention.merge import merge_attention, online_softmax
from allsum.kernels.attention.variants import quantize_rows
from allsum.kernels.elementwise import add, mul, scale, silu, silu_backward, swiglu, swiglu_backward
from allsum.kernels.matmul import gemm, gemm_batched, linear
from allsum.kernels.norm import add_rms_norm, rms_norm, rms_norm_backward
from allsum.kernels.optimizer import adamw_step
from allsum.kernels.placement import Context, DeviceDispatcher
from allsum.kernels.probabilities import cross_entropy, cross_entropy_backward, softmax, softmax_backward
from allsum.kernels.rotary import rotary_embedding
from allsum.kernels.sampling import argmax, sample, top_k_sample, top_p_sample
from allsum.kernels.segmented.functions import grouped_linear

__all__ = [
    "Context",
    "DeviceDispatcher",
    "FlashAttentionConfig",
    "FmhaProblem",
    "adamw_step",
    "add",
    "add_rms_norm",
    "argmax",
    "cross_entropy",
    "cross_entropy_backward",
    "explain",
    "flash_attention",
    "flash_attention_backward",
    "flash_attention_decode",
    "flash_attention_edge",
    "flash_attention_forward",
    "flash_attention_neuromorphic",
    "flash_attention_quantum",
    "flash_attention_varlen",
    "gemm",
    "gemm_batched",
    "grouped_linear",
    "linear",
    "merge_attention",
    "mul",
    "online_softmax",
    "quantize_rows",
    "rms_norm",
    "rms_norm_backward",
    "rotary_embedding",
    "sample",
    "scale",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "swiglu",
    "swiglu_backward",
    "top_k_sample",
    "top_p_sample",
]
