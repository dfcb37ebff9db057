"""Packed batches give what each sequence would give alone."""

import numpy as np
import pytest

from allsum.kernels import flash_attention, flash_attention_backward, flash_attention_varlen
from allsum.validation import reference_attention
from tests.kernels.attention.helpers import (
    assert_accurate,
    assert_forward,
    assert_gradients,
    assert_lse,
    every_family,
    inputs,
    normal,
    on,
    paged,
)

QUERIES, KEYS = [130, 0, 3, 64, 9, 201], [150, 7, 0, 64, 270, 33]


def offsets(lengths, dtype=np.int32):
    return np.cumsum([0, *lengths]).astype(dtype)


def packed_inputs(dtype, dim, queries, keys):
    return [np.ascontiguousarray(x[0].swapaxes(0, 1)) for x in inputs(dtype, 1, 4, 2, queries, keys, dim)]


def alone(array, span):
    return array[None, span].swapaxes(1, 2)


@pytest.mark.parametrize(
    ("dtype", "dim", "deterministic", "options"),
    [
        ("bfloat16", 128, False, {}),
        ("bfloat16", 128, False, {"causal": True}),
        ("bfloat16", 128, True, {"causal": "top_left", "window": (40, 0)}),
        ("float16", 64, False, {"window": (20, 30)}),
        ("float32", 32, False, {"softcap": 3.0, "alibi_slopes": abs(normal(1, 6, 4)) / 8, "bias": normal(2, 412, 527)}),
    ],
)
@every_family
def test_each_sequence_is_attended_alone(device, dtype, dim, deterministic, options):
    cu_q, cu_k = offsets(QUERIES), offsets(KEYS, np.int64)
    q, k, v, grad_out = packed_inputs(dtype, dim, cu_q[-1] + 5, cu_k[-1] + 3)
    q[cu_q[-1] :] = k[cu_k[-1] :] = v[cu_k[-1] :] = np.nan  # padding
    output, lse = on(device, flash_attention_varlen, q, k, v, cu_q, cu_k, return_lse=True, **options)
    saved = {"output": output, "lse": lse, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "deterministic": deterministic}
    dq, dk, dv = on(device, flash_attention_backward, grad_out, q, k, v, **saved, **options)
    for item in range(len(QUERIES)):
        rows, keys = slice(*cu_q[item : item + 2]), slice(*cu_k[item : item + 2])
        own = dict(options)
        if "bias" in options:
            own |= {"alibi_slopes": options["alibi_slopes"][item], "bias": options["bias"][rows, keys]}
        arrays = alone(q, rows), alone(k, keys), alone(v, keys)
        assert_forward(alone(output, rows), lse[None, :, rows], *arrays, **own)
        assert_gradients([alone(dq, rows), alone(dk, keys), alone(dv, keys)], *arrays, alone(grad_out, rows), **own)
    for padding in (output[cu_q[-1] :], dq[cu_q[-1] :], dk[cu_k[-1] :], dv[cu_k[-1] :]):
        assert not padding.any()
    assert (lse[:, cu_q[-1] :] == -np.inf).all()


def paged_inputs(dtype, dim, queries, keys, page_size):
    """`q`, which has two tokens of padding, each sequence's keys and values, and the arguments that hold those."""
    q = normal(0, sum(queries) + 2, 4, dim, dtype=dtype)
    k, v = (normal(seed, len(keys), 2, max(keys), dim, dtype=dtype) for seed in (1, 2))
    k_cache, v_cache, table = paged(k, v, keys, page_size)
    arguments = {"k": k_cache, "v": v_cache, "block_table": table, "cache_lengths": np.array(keys, np.int32)}
    return q, k, v, arguments | {"cu_seqlens_q": offsets(queries), "cu_seqlens_k": None}


@pytest.mark.parametrize(
    ("dtype", "dim", "queries", "keys", "page_size", "options"),
    [
        ("bfloat16", 128, QUERIES, KEYS, 16, {"causal": True}),
        ("bfloat16", 128, [1, 1, 37, 0, 1], [900, 1, 300, 5, 513], 16, {"causal": True, "sinks": normal(3, 4)}),
        ("float32", 32, [1, 3] * 20, list(range(3, 43)), 5, {"window": (9, 0), "alibi_slopes": abs(normal(1, 4))}),
    ],
    ids=["prompts", "mostly single tokens", "many sequences"],
)
def test_packed_queries_attend_to_paged_keys(device, dtype, dim, queries, keys, page_size, options):
    q, k, v, arguments = paged_inputs(dtype, dim, queries, keys, page_size)
    output, lse = on(device, flash_attention_varlen, q, **arguments, return_lse=True, **options)
    for item, rows in enumerate(map(slice, offsets(queries), offsets(queries)[1:])):
        own = (x[item, None, :, : keys[item]] for x in (k, v))
        assert_forward(alone(output, rows), lse[None, :, rows], alone(q, rows), *own, **options)
    assert not output[-2:].any()
    assert (lse[:, -2:] == -np.inf).all()


@pytest.mark.parametrize(("name", "wrong"), [("cache_lengths", 16), ("cache_lengths", -1), ("block_table", 9)])
def test_a_paged_sequence_out_of_range_raises_or_gives_nan(device, name, wrong):
    q, _, _, arguments = paged_inputs("float32", 32, [2, 3, 1], [7, 12, 4], 5)
    expected = on(device, flash_attention_varlen, q, **arguments)
    arguments[name][1] = wrong
    if device == "cpu":
        with pytest.raises(ValueError, match=name):
            flash_attention_varlen(q, **arguments)
    else:
        expected[2:5] = np.nan
        np.testing.assert_array_equal(on(device, flash_attention_varlen, q, **arguments), expected)


@pytest.mark.parametrize("change", [{"block_table": None}, {"cache_lengths": None}, {"cu_seqlens_k": offsets([7])}])
def test_paged_keys_need_a_table_and_lengths_and_no_offsets(change):
    q, _, _, arguments = paged_inputs("float32", 8, [2], [7], 5)
    with pytest.raises(TypeError, match="paged keys need"):
        flash_attention_varlen(q, **arguments | change)


@every_family
def test_nan_in_one_sequence_stays_there(device):
    cu = offsets([70, 100, 70])
    q, k, v, grad_out = arrays = packed_inputs("bfloat16", 128, 240, 240)
    for array in arrays:
        array[70:170] = np.nan
    output = on(device, flash_attention_varlen, q, k, v, cu, cu)
    gradients = on(device, flash_attention_backward, grad_out, q, k, v, cu_seqlens_q=cu, cu_seqlens_k=cu)
    for span in np.s_[:70, 170:]:
        own = [alone(array, span) for array in arrays]
        assert_forward(alone(output, span), None, *own[:3])
        assert_gradients([alone(gradient, span) for gradient in gradients], *own)


@pytest.mark.gpus(1)
def test_more_packed_tiles_than_multiprocessors():
    lengths = [0, 70, 200, 5] * 30
    cu = offsets(lengths)
    q, k, v, _ = packed_inputs("float16", 64, cu[-1], cu[-1])
    output = on("cuda", flash_attention_varlen, q, k, v, cu, cu, causal=True)
    for span in map(slice, cu[:-1], cu[1:]):
        assert_forward(alone(output, span), None, *(alone(x, span) for x in (q, k, v)), causal=True)


def test_a_packed_batch_drops_what_a_padded_one_drops(device):
    q, k, v, grad_out = inputs("float32", 3, 4, 1, 400, 40)
    options = {"dropout_p": 0.5, "seed": 11}
    packed = [x.swapaxes(1, 2).reshape(-1, x.shape[1], 32) for x in (q, k, v, grad_out)]
    lengths = {"cu_seqlens_q": offsets([400] * 3), "cu_seqlens_k": offsets([40] * 3)}
    results = [on(device, flash_attention_varlen, *packed[:3], **lengths, **options)]
    results += on(device, flash_attention_backward, packed[3], *packed[:3], **lengths, **options)
    output, *gradients = (x.reshape(3, -1, x.shape[1], 32).swapaxes(1, 2) for x in results)
    np.testing.assert_allclose(output, on(device, flash_attention, q, k, v, **options), atol=1e-5)
    assert_gradients(gradients, q, k, v, grad_out, **options)


@pytest.mark.parametrize("wrong", [[0, 9, 5], [1, 5, 10], [0, 5, 11], [0, -1, 10]])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_offsets_out_of_range_raise_on_the_host(name, wrong):
    q, k, v, _ = packed_inputs("float32", 8, 10, 10)
    lengths = {"cu_seqlens_q": offsets([5, 5]), "cu_seqlens_k": offsets([5, 5]), name: np.array(wrong)}
    out = np.full_like(q, 7)
    with pytest.raises(ValueError, match=f"{name} is .*at most 10 tokens"):
        flash_attention_varlen(q, k, v, **lengths, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(("dim", "products"), [(64, False), (64, True), (80, True), (128, True), (256, True)])
def test_packed_float8(device, dim, products):
    """With `float8_products`, the error may be twice that of the plain formula with its weights in float8."""
    cu_q, cu_k = offsets(QUERIES), offsets(KEYS)
    q, k, v, _ = packed_inputs("float8_e4m3fn", dim, cu_q[-1], cu_k[-1])
    options = {"descale": (0.5, 2.0, 0.25), "float8_products": products, "causal": True, "return_lse": True}
    output, lse = on(device, flash_attention_varlen, q, k, v, cu_q, cu_k, **options)
    for item in range(len(QUERIES)):
        rows, keys = slice(*cu_q[item : item + 2]), slice(*cu_k[item : item + 2])
        own_q, own_k, own_v = (alone(x, span).astype(np.float32) for x, span in ((q, rows), (k, keys), (v, keys)))
        own_v /= 4
        if not products:
            assert_forward(alone(output, rows), lse[None, :, rows], own_q, own_k, own_v, causal=True)
        elif KEYS[item]:
            identity = np.broadcast_to(np.eye(KEYS[item]), (1, 2, KEYS[item], KEYS[item]))
            weights, exact_lse = reference_attention(own_q, own_k, identity, causal=True, return_lse=True)
            exact, plain = (x @ own_v.repeat(2, 1) for x in (weights, weights.astype(q.dtype).astype(np.float64)))
            assert_accurate(alone(output, rows), exact, plain)
            assert_lse(lse[None, :, rows], exact_lse, 2**-8)  # scores up to 8, summed in 14 bits
