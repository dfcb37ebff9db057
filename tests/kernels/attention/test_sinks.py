"""Sinks in every function, and their gradient."""

import numpy as np
import pytest

from allsum.kernels import (
    flash_attention,
    flash_attention_backward,
    flash_attention_decode,
    flash_attention_edge,
    flash_attention_varlen,
    quantize_rows,
)
from allsum.validation import reference_attention
from tests.kernels.attention.helpers import (
    assert_accurate,
    assert_forward,
    assert_gradients,
    assert_same_bits,
    every_family,
    formula,
    inputs,
    normal,
    on,
    paged,
)

SINKS = np.array([0.5, 6, -2, 3], np.float32)


def assert_dsinks(dsinks, sequences, **options):
    """The gradient sums over `sequences`, each a list of q, k, v and grad_out."""
    dtype = sequences[0][0].dtype
    exact, plain = (sum(formula(name, *own, **options)[4] for own in sequences) for name in ("float64", dtype.name))
    assert dsinks.dtype == np.float32
    assert_accurate(dsinks.astype(dtype), exact, plain, "dsinks")


def test_a_sink_is_a_key_of_that_score_whose_value_is_zero():
    q, k, v, _ = inputs("float32")
    wider = (np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
    bias = np.pad(SINKS[:, None, None], [(0, 0), (0, 0), (k.shape[2], 0)])
    expected = reference_attention(q, *wider, bias=bias, return_lse=True)
    for result, right in zip(reference_attention(q, k, v, sinks=SINKS, return_lse=True), expected, strict=True):
        np.testing.assert_allclose(result, right, atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "dim", "queries", "options"),
    [
        ("bfloat16", 64, 300, {"causal": True, "window": (127, 0)}),
        ("float16", 128, 150, {"softcap": 2.0}),
        ("bfloat16", 256, 150, {"causal": "top_left"}),
        ("float32", 32, 70, {"dropout_p": 0.3, "seed": 4, "bias": normal(9, 70, 270) > 0}),
    ],
)
@every_family
def test_both_passes(device, dtype, dim, queries, options):
    """Of 300 queries, the first 30 see only their sink."""
    q, k, v, grad_out = arrays = inputs(dtype, 2, 4, 2, queries, 270, dim)
    options = options | {"sinks": SINKS}
    output, lse = on(device, flash_attention, q, k, v, return_lse=True, **options)
    assert_forward(output, lse, q, k, v, **options)
    saved, again, repeated = (
        on(device, flash_attention_backward, grad_out, q, k, v, return_dsinks=True, **given, **options)
        for given in [{"output": output, "lse": lse}] * 2 + [{}]
    )
    for gradients in (saved, repeated):
        assert_gradients(gradients, *arrays, **options)
        assert_dsinks(gradients[3], [arrays], **options)
    assert_same_bits(again[3], saved[3])


@every_family
def test_sinks_far_above_and_below_the_scores(device):
    q, k, v, _ = inputs("bfloat16", 1, 4, 2, 100, 90, 64)
    options = {"sinks": np.array([-np.inf, -300, 300, 20], np.float32), "causal": True}
    assert_forward(*on(device, flash_attention, q, k, v, return_lse=True, **options), q, k, v, **options)


@every_family
def test_packed_batches(device):
    cu_q, cu_k = np.array([0, 130, 130, 133, 300]), np.array([0, 150, 157, 157, 230])
    arrays = [x[0].swapaxes(0, 1).copy() for x in inputs("bfloat16", 1, 4, 2, 305, 230, 64)]
    q, k, v, grad_out = arrays
    q[300:] = grad_out[300:] = np.nan  # padding
    options = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "sinks": SINKS}
    output, lse = on(device, flash_attention_varlen, q, k, v, return_lse=True, **options)
    *gradients, dsinks = on(device, flash_attention_backward, grad_out, q, k, v, return_dsinks=True, **options)
    sequences = []
    for rows, keys in zip(map(slice, cu_q, cu_q[1:]), map(slice, cu_k, cu_k[1:]), strict=True):
        spans = [rows, keys, keys, rows] * 2
        *own, dq, dk, dv, own_output = (
            x[None, span].swapaxes(1, 2) for x, span in zip([*arrays, *gradients, output], spans, strict=True)
        )
        assert_forward(own_output, lse[None, :, rows], *own[:3], sinks=SINKS)
        assert_gradients([dq, dk, dv], *own, sinks=SINKS)
        sequences.append(own)
    assert_dsinks(dsinks, sequences, sinks=SINKS)
    assert not output[300:].any()
    assert (lse[:, 300:] == -np.inf).all()


@pytest.mark.parametrize("num_splits", [1, 5, 40])
def test_a_decode_counts_each_sink_once(device, num_splits):
    q, k, v, _ = inputs("bfloat16", 3, 4, 2, 2, 336, 64)
    lengths, options = np.array([0, 20, 333]), {"sinks": SINKS, "causal": True}
    *caches, table = paged(k, v, lengths, 16)
    extras = {"block_table": table, "num_splits": num_splits, "return_lse": True}
    output, lse = on(device, flash_attention_decode, q, *caches, lengths, **extras, **options)
    for item, length in enumerate(lengths):
        own = np.s_[item : item + 1]
        assert_forward(output[own], lse[own], q[own], k[own, :, :length], v[own, :, :length], **options)


@pytest.mark.parametrize("products", [False, True])
def test_float8(device, products):
    q, k, v, _ = inputs("float8_e4m3fn", 1, 4, 2, 150, 200, 64)
    output = on(device, flash_attention, q, k, v, sinks=SINKS, descale=(1, 0.5, 2), float8_products=products)
    q, k, v = q.astype("f4"), k.astype("f4") / 2, v.astype("f4") * 2
    if not products:
        assert_forward(output, None, q, k, v, sinks=SINKS)
    weights = reference_attention(q, k, np.broadcast_to(np.eye(200), (1, 2, 200, 200)), sinks=SINKS)
    exact, plain = (x @ v.repeat(2, 1) for x in (weights, weights.astype("float8_e4m3fn").astype(np.float64)))
    assert_accurate(output, exact, plain)


def test_int8_keys(device):
    q, k, v, _ = inputs("float32")
    pairs = quantize_rows(k), quantize_rows(v)
    output = on(device, flash_attention_edge, q, *pairs, sinks=SINKS)
    assert_forward(output, None, q, *(values * scales[..., None] for values, scales in pairs), sinks=SINKS)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_with_nothing_to_attend_to_the_gradient_is_zero(device, sizes):
    q, k, v, grad_out = inputs("float32", **sizes)
    options = {"sinks": SINKS, "return_dsinks": True, "out": (None, None, None, np.full(4, np.nan, np.float32))}
    assert not on(device, flash_attention_backward, grad_out, q, k, v, **options)[3].any()


@pytest.mark.parametrize(
    ("sinks", "error", "message"),
    [
        (SINKS[:2], ValueError, r"must have shape \(4,\): sinks has shape \(2,\), q has shape \(2, 4, 70, 32\)"),
        (SINKS[:1], ValueError, r"sinks has shape \(1,\)"),
        (np.stack([SINKS, SINKS]), ValueError, r"sinks has shape \(2, 4\)"),
        (SINKS.astype(np.float16), TypeError, "sinks has dtype float16; expected float32"),
    ],
)
def test_bad_sinks_are_refused(sinks, error, message):
    with pytest.raises(error, match=message):
        flash_attention(*inputs("float32")[:3], sinks=sinks)


def test_the_reference_and_the_backward_pass_refuse_what_does_not_fit():
    q, k, v, grad_out = inputs("float32")
    with pytest.raises(ValueError, match=r"sinks has shape \(2,\); expected \(4,\)"):
        reference_attention(q, k, v, sinks=SINKS[:2])
    with pytest.raises(ValueError, match="return_dsinks needs sinks"):
        flash_attention_backward(grad_out, q, k, v, return_dsinks=True)
