"""`FmhaProblem`, `explain`, and the calls that are refused."""

import dataclasses
import re

import numpy as np
import pytest

from allsum.kernels import (
    FlashAttentionConfig,
    FmhaProblem,
    explain,
    flash_attention,
    flash_attention_backward,
    flash_attention_decode,
    flash_attention_edge,
    flash_attention_neuromorphic,
    flash_attention_quantum,
    flash_attention_varlen,
    merge_attention,
    online_softmax,
    quantize_rows,
)
from allsum.validation import reference_attention
from tests.kernels.attention.helpers import inputs, put

SIZES = {"batch": 2, "nhead_q": 16, "nhead_k": 16, "seqlen_q": 256, "seqlen_k": 512, "hdim_q": 128, "hdim_v": 128}
PROBLEM = FmhaProblem(family="fwd", arch="sm_80", data_type="fp16", **SIZES)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def test_operations_are_counted():
    assert PROBLEM.is_valid()
    assert PROBLEM.num_ops() == 2 * 2 * 16 * 256 * 512 * 256
    assert dataclasses.replace(PROBLEM, family="bwd").num_ops() == 2.5 * PROBLEM.num_ops()
    assert str(PROBLEM) == "fwd fp16 on sm_80: batch 2, heads 16/16, 256 queries, 512 keys, dimensions 128/128"


def test_a_paged_decode_is_described():
    cache, table = zeros(64, 2, 16, 128, dtype="float16"), zeros(3, 20, dtype="int32")
    options = {"cache_lengths": zeros(3, dtype="int32"), "block_table": table, "num_splits": 4}
    problem = FmhaProblem.from_invocation(zeros(3, 8, 1, 128, dtype="float16"), cache, cache, arch="gfx942", **options)
    assert (problem.family, problem.use_paged_kv, problem.page_size, problem.num_splits) == ("fwd_splitkv", True, 16, 4)
    assert (problem.arch, problem.batch, problem.nhead_k, problem.seqlen_k) == ("gfx942", 3, 2, 320)
    assert problem.is_valid()


def test_every_option_shows_in_the_problem():
    q, k, v, grad_out = inputs("bfloat16", value_dim=48)
    plain = FmhaProblem.from_invocation(q, k, v)
    sizes = {"batch": 2, "nhead_q": 4, "nhead_k": 2, "seqlen_q": 70, "seqlen_k": 90, "hdim_q": 32, "hdim_v": 48}
    assert plain == FmhaProblem(family="fwd", arch="cpu", data_type="bf16", **sizes)
    for options, fields in [
        ({"causal": True}, {"mask_type": "bottom_right"}),
        ({"causal": "top_left", "window": [3, None]}, {"mask_type": "top_left", "window": (3, None)}),
        ({"bias": zeros(90), "softcap": 30}, {"bias_type": "elementwise", "has_soft_cap": True}),
        ({"alibi_slopes": zeros(4), "return_lse": True}, {"bias_type": "alibi", "has_lse": True}),
        ({"dropout_p": 0.1, "seed": 0}, {"has_dropout": True}),
        ({"grad_out": grad_out}, {"family": "bwd", "has_lse": True}),
    ]:
        assert FmhaProblem.from_invocation(q, k, v, **options) == dataclasses.replace(plain, **fields)
    assert not FmhaProblem.from_invocation(q, k, np.asfortranarray(v)).v_rowmajor
    assert not FmhaProblem.from_invocation(q, k, v[:, :, ::-1]).positive_strides
    x, offsets = zeros(10, 2, 16, dtype="float8_e4m3fn"), np.array([0, 4, 10])
    packed = FmhaProblem.from_invocation(x, x, x, cu_seqlens_q=offsets, cu_seqlens_k=offsets, descale=(1, 1, 1))
    assert (packed.group_mode, packed.quant_scale, packed.data_type, packed.batch) == (True, True, "fp8", 2)


def test_splits_are_chosen_to_fill_the_gpu():
    def splits(batch, keys, arch="sm_80"):
        cache = np.empty((batch, 8, keys, 128), np.float16)  # never touched
        q, lengths = zeros(batch, 32, 1, 128, dtype="float16"), zeros(batch, dtype="int32")
        return FmhaProblem.from_invocation(q, cache, cache, cache_lengths=lengths, arch=arch).num_splits

    assert splits(1, 32768) >= 32
    assert 8 * splits(1, 32768, "sm_90") == 128  # one work for each multiprocessor
    assert splits(1, 100) == splits(512, 1024) == splits(1, 100, "sm_90") == splits(512, 1024, "sm_90") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"family": "sideways"},
        {"family": "bwd", "data_type": "fp8"},
        {"data_type": None},
        {"arch": 90},
        {"batch": -1},
        {"batch": "two"},
        {"batch": np.ones(2, int)},
        {"nhead_k": 0},
        {"nhead_k": 3},
        {"hdim_v": 257},
        {"mask_type": ["none"]},
        {"window": 5},
        {"num_splits": 0},
        {"use_paged_kv": True},
    ],
    ids=str,
)
def test_an_invalid_problem_can_be_built_and_explained(fields):
    problem = dataclasses.replace(PROBLEM, **fields)
    assert problem.is_valid() is False
    assert "no kernel runs it, because" in explain(problem)


@pytest.mark.parametrize(
    ("fields", "chosen", "reason"),
    [
        ({}, "runs portable_forward", "not decode: it takes 64 queries for each head of keys, not 256"),
        ({"seqlen_q": 1}, "runs decode", "not portable_forward: it could, but is slower here"),
        ({"family": "bwd"}, "runs portable_backward", "not portable_forward: it is a forward kernel"),
        ({}, "runs portable_forward", "not hopper_forward: it needs sm_90, and arch is sm_80"),
        ({"arch": "sm_90"}, "runs hopper_forward", "not portable_forward: it could, but is slower here"),
        ({"arch": "sm_90", "family": "bwd"}, "runs hopper_backward", "not hopper_forward: it is a forward kernel"),
        (
            {"arch": "sm_90", "has_dropout": True},
            "runs portable",
            "not hopper_forward: it takes no bias, ALiBi or dropout",
        ),
        ({"arch": "sm_90", "data_type": "fp32"}, "runs portable", "not hopper_forward: it does not take fp32"),
        ({"arch": "sm_90", "seqlen_q": 1}, "runs hopper_decode", "not decode: it could, but is slower here"),
        (
            {"arch": "sm_90", "family": "fwd_splitkv", "group_mode": True, "use_paged_kv": True, "page_size": 16},
            "runs hopper_forward for long sequences",
            "not portable_forward: it could, but is slower here",
        ),
        (
            {"arch": "sm_90", "family": "fwd_splitkv", "use_paged_kv": True, "page_size": 17, "has_cache_starts": True},
            "runs hopper_forward",
            "not portable_forward: it could, but is slower here",
        ),
        ({"arch": "cpu"}, "runs numpy", "not portable_forward: it needs sm_80 or later, and arch is cpu"),
        ({"arch": "sm_75"}, "no kernel runs it", "not numpy: it needs host arrays, and arch is sm_75"),
        ({"arch": "gfx942"}, "no kernel runs it", "not decode: it needs sm_80 or later, and arch is gfx942"),
    ],
)
def test_explain_names_the_kernel_and_why_not_the_others(fields, chosen, reason):
    lines = explain(dataclasses.replace(PROBLEM, **fields)).splitlines()
    assert lines[1].startswith(chosen)
    assert reason in lines


X = zeros(1, 4, 6, 8)


@pytest.mark.parametrize(
    ("k", "v", "options", "message"),
    [
        (X, X[:, :, :5], {}, "same batch, heads and length"),
        (X[..., :4], X, {}, "same head dimension"),
        (X[:, :3], X[:, :3], {}, "must divide"),
        (X[0], X[0], {}, "must be [batch, heads, seq, dim]"),
        (zeros(2, 4, 6, 8), zeros(2, 4, 6, 8), {}, "same batch"),
        (X, zeros(1, 4, 6, 257), {}, "from 1 to 256"),
        (X, X, {"config": FlashAttentionConfig(2, 8)}, "num_heads is 2, which contradicts q"),
        (X, X, {"head_dim": 16}, "head_dim is 16, which contradicts q"),
        (X, X, {"dropout_p": 0.1}, "dropout needs a seed"),
        (X, X, {"bias": zeros(6, 5)}, "bias must broadcast to (1, 4, 6, 6)"),
        (X, X, {"alibi_slopes": zeros(3)}, "alibi_slopes must broadcast to (1, 4)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused_and_shown(device, k, v, options, message):
    shapes = f"q has shape {X.shape}, k has shape {k.shape}, v has shape {v.shape}"
    q, k, v, options = put((X, k, v, options), device)
    for function in (flash_attention, lambda *arrays, **options: flash_attention_backward(q, *arrays, **options)):
        with pytest.raises(ValueError, match=f"{re.escape(message)}.*{re.escape(shapes)}"):
            function(q, k, v, **options)


@pytest.mark.parametrize(
    "variant", [flash_attention_edge, flash_attention_neuromorphic, flash_attention_quantum, reference_attention]
)
def test_the_variants_and_the_reference_check_shapes_too(variant):
    with pytest.raises(ValueError, match=r"\(1, 4, 5, 8\)"):
        variant(X, X, X[:, :, :5])


LENGTH, FLOAT8 = np.array([3]), X.astype("float8_e4m3fn")
READ_ONLY = np.broadcast_to(X, X.shape)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: flash_attention(X, X, X, block_size_q=24), ValueError, "block_size_q is 24; expected a power of two"),
        (lambda: flash_attention(X, X, X, causal="yes"), ValueError, "causal is 'yes'"),
        (lambda: flash_attention(X, X, X, window=(-1, 0)), ValueError, "None for an open side"),
        (lambda: flash_attention(X, X, X, window=4), ValueError, "expected a pair"),
        (lambda: flash_attention(X, X, X, softcap=0), ValueError, "softcap is 0"),
        (lambda: flash_attention(X, X, X, softmax_scale=np.nan), ValueError, "softmax_scale is nan"),
        (lambda: flash_attention(X, X, X, dropout_p=1, seed=0), ValueError, "dropout_p is 1"),
        (lambda: flash_attention(X, X, X, dropout_p=0.5, seed=0.5), TypeError, "seed is 0.5"),
        (lambda: flash_attention(X, X, X, casual=True), TypeError, "casual is not an option"),
        (lambda: flash_attention(X, X, X, {"causal": True}), TypeError, "expected a FlashAttentionConfig"),
        (lambda: flash_attention(X, None, X), TypeError, "k is None"),
        (lambda: flash_attention(X, X.astype("float16"), X), TypeError, "k has dtype float16; expected float32"),
        (lambda: flash_attention(*[X.astype("float64")] * 3), TypeError, "q has dtype float64"),
        (lambda: flash_attention(X, X, X, descale=(1, 1, 1)), TypeError, "expected float8 inputs"),
        (lambda: flash_attention(*[FLOAT8] * 3, descale=2.0), ValueError, "expected three scales"),
        (lambda: flash_attention(*[FLOAT8] * 3, descale=(1, -1, 1)), ValueError, "descale[1] is -1"),
        (lambda: flash_attention(*[FLOAT8] * 3, descale=(1, 1, zeros(4) - 1)), ValueError, "descale[2] holds -1"),
        (lambda: flash_attention(X, X, X, out=X[:, :, :5].copy()), ValueError, "out has shape (1, 4, 5, 8)"),
        (lambda: flash_attention(X, *[np.broadcast_to(X[:, :, :1], (1, 4, 2**30, 8))] * 2), ValueError, "longest axis"),
        (lambda: flash_attention_backward(X, *[FLOAT8] * 3), TypeError, "q has dtype float8_e4m3fn"),
        (lambda: flash_attention_backward(X[:, :2], X, X, X), ValueError, "grad_out must have shape (1, 4, 6, 8)"),
        (lambda: flash_attention_backward(X, X, X, X, lse=X), ValueError, "lse must have shape (1, 4, 6)"),
        (lambda: flash_attention_backward(*[X[0]] * 4, cu_seqlens_q=LENGTH), ValueError, "expected both or neither"),
        (
            lambda: flash_attention_varlen(*[X[0]] * 3, LENGTH, np.arange(2)),
            ValueError,
            "cu_seqlens_k must have shape (1,)",
        ),
        (lambda: flash_attention_varlen(*[X[0]] * 3, zeros(2), zeros(2)), TypeError, "expected int32 or int64"),
        (lambda: flash_attention_decode(X, X, X, np.arange(2)), ValueError, "cache_lengths must have shape (1,)"),
        (lambda: flash_attention_decode(X, X, X, LENGTH, num_splits=0), ValueError, "num_splits is 0"),
        (lambda: flash_attention_decode(X, X, X, LENGTH, k_new=X), ValueError, "expected both or neither"),
        (
            lambda: flash_attention_decode(X, X, X, LENGTH, block_table=LENGTH),
            ValueError,
            "block_table must have shape",
        ),
        (lambda: flash_attention_decode(X, READ_ONLY, X, LENGTH, k_new=X, v_new=X), ValueError, "k_cache is read-only"),
        (lambda: merge_attention([X, X], [X[..., 0]]), ValueError, "2 outputs and 1 lses"),
        (lambda: merge_attention([X], [X]), ValueError, "lses[0] has shape (1, 4, 6, 8); expected (1, 4, 6)"),
        (lambda: online_softmax(X, 0), ValueError, "block_size is 0"),
        (lambda: quantize_rows(X[0]), ValueError, "x has shape (4, 6, 8)"),
        (lambda: explain("fwd"), TypeError, "expected an FmhaProblem"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
