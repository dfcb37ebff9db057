"""Decoding from contiguous and paged caches, and merging partial results."""

import numpy as np
import pytest

from allsum.kernels import (
    flash_attention,
    flash_attention_decode,
    flash_attention_varlen,
    merge_attention,
    online_softmax,
)
from tests.kernels.attention.helpers import (
    assert_forward,
    assert_same_bits,
    every_family,
    get,
    inputs,
    normal,
    on,
    paged,
    put,
)

LENGTHS = np.array([0, 1, 333, 97], np.int32)
ROOM = 336


def assert_decoded(output, lse, q, k, v, lengths, **options):
    for item, length in enumerate(lengths):
        own = np.s_[item : item + 1]
        cut = options | ({"bias": options["bias"][..., :length]} if "bias" in options else {})
        assert_forward(output[own], lse[own], q[own], k[own, :, :length], v[own, :, :length], **cut)


@every_family
@pytest.mark.parametrize("num_splits", [None, 1, 5, 40])
def test_slots_past_the_length_of_a_contiguous_cache_are_never_used(device, num_splits):
    q, k, v, _ = inputs("bfloat16", 4, 8, 2, 1, ROOM, 128)
    results = []
    for filling in (0, np.nan):
        for item, length in enumerate(LENGTHS):
            k[item, :, length:] = v[item, :, length:] = filling
        results.append(on(device, flash_attention_decode, q, k, v, LENGTHS, num_splits=num_splits, return_lse=True))
    assert_decoded(*results[0], q, k, v, LENGTHS)
    assert_same_bits(results[1][0], results[0][0])


@every_family
@pytest.mark.parametrize(
    ("dtype", "dim", "page_size", "heads", "queries", "options"),
    [
        ("bfloat16", 128, 16, 8, 1, {}),
        ("float16", 64, 1, 2, 1, {"window": (100, 0)}),
        ("float16", 256, 7, 6, 9, {"causal": True, "softcap": 4.0}),
        (
            "float32",
            36,
            48,
            14,
            3,
            {"causal": True, "alibi_slopes": abs(normal(1, 14)) / 50, "bias": normal(2, 14, 3, ROOM)},
        ),
        ("bfloat16", 64, 112, 4, 90, {"causal": True}),
        ("float16", 192, 24, 6, 5, {"causal": True, "window": (100, 0)}),
        ("bfloat16", 128, 256, 2, 200, {"causal": True, "softcap": 4.0}),
    ],
)
def test_paged_caches_of_any_page_size(device, dtype, dim, page_size, heads, queries, options):
    q, k, v, _ = inputs(dtype, 4, heads, 2, queries, ROOM, dim)
    k_cache, v_cache, table = paged(k, v, LENGTHS, page_size)
    results = on(
        device, flash_attention_decode, q, k_cache, v_cache, LENGTHS, block_table=table, return_lse=True, **options
    )
    assert_decoded(*results, q, k, v, LENGTHS, **options)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "dims", "page_size", "options"),
    [
        ("bfloat16", "bfloat16", (128, 128), 17, {}),
        ("bfloat16", "bfloat16", (128, 128), 1, {"num_splits": 3}),
        ("float16", "float16", (40, 72), 100, {"window": (700, 0)}),
        ("float16", "float16", (64, 64), 16, {"cache_starts": np.int32([0, 1, 150, 32] * 6)}),
        ("bfloat16", "bfloat16", (256, 256), 20, {}),
        ("bfloat16", "float8_e5m2", (80, 128), 18, {}),
        ("float8_e4m3fn", "float8_e4m3fn", (128, 128), 19, {"float8_products": True}),
    ],
)
def test_pages_that_fit_no_tile_give_the_bits_of_pages_that_do(dtype, cache_dtype, dims, page_size, options, queries):
    """On Hopper, warps gather these where the copy engine loads those. Each block has several works of many tiles."""
    lengths = np.int32([0, 1, 1500, 1111] * 6)
    q, (_, k, v, _) = normal(0, 24, 16, queries, dims[0], dtype=dtype), inputs(cache_dtype, 24, 8, 8, 1, 1500, *dims)
    options = {"causal": True, "return_lse": True, "num_splits": 1} | options

    def decode(k_cache, v_cache, table):
        return on("cuda", flash_attention_decode, q, k_cache, v_cache, lengths, block_table=table, **options)

    fitting = (k, v, None) if "cache_starts" in options else paged(k, v, lengths, 64)  # after a start, no pages fit
    for result, expected in zip(decode(*paged(k, v, lengths, page_size)), decode(*fitting), strict=True):
        assert_same_bits(result, expected)


def test_a_float8_cache(device):
    q, k, v, _ = inputs("float8_e4m3fn", 4, 8, 2, 1, ROOM, 128)
    results = on(device, flash_attention_decode, q, k, v, LENGTHS, descale=(1, 0.5, 2), return_lse=True)
    assert_decoded(*results, q.astype("f4"), k.astype("f4") / 2, v.astype("f4") * 2, LENGTHS)


@every_family
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "dim", "queries"),
    [
        ("bfloat16", "float8_e4m3fn", 128, 1),
        ("float16", "float8_e5m2", 80, 3),
        ("bfloat16", "float8_e5m2", 256, 90),
        ("float8_e4m3fn", "float8_e4m3fn", 64, 90),
    ],
)
def test_float8_pages_are_widened_exactly(device, dtype, cache_dtype, dim, queries):
    q, (_, k, v, _) = normal(0, 4, 8, queries, dim, dtype=dtype), inputs(cache_dtype, 4, 8, 2, 1, ROOM, dim)
    *caches, table = paged(k, v, LENGTHS, 16)
    options = {"block_table": table, "descale": (1, 0.5, 2), "return_lse": True, "causal": True}
    results = on(device, flash_attention_decode, q, *caches, LENGTHS, **options)
    assert_decoded(*results, q.astype("f4"), k.astype("f4") / 2, v.astype("f4") * 2, LENGTHS, causal=True)


@pytest.mark.parametrize("cache_dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_float8_value_comes_through(device, cache_dtype):
    values = np.arange(256, dtype=np.uint8).view(cache_dtype).reshape(4, 1, 1, 64)
    q, lengths = normal(0, 4, 1, 1, 64, dtype="bfloat16"), np.ones(4, np.int32)
    output = on(device, flash_attention_decode, q, np.zeros_like(values), values, lengths)
    np.testing.assert_array_equal(output.astype("f4"), values.astype("f4"))


@pytest.mark.gpus(1)
@pytest.mark.parametrize(("invariant", "page_size"), [(False, 16), (True, 16), (False, 21)])
def test_a_step_of_many_prompts_and_single_tokens(invariant, page_size):
    """With more works than multiprocessors, which then take tickets."""
    counts, lengths = [1, 300, 1, 0, 16, 17, 2, 700] * 6, np.int32([2100, 300, 1, 50, 900, 1100, 640, 2100] * 6)
    _, k, v, _ = inputs("bfloat16", len(counts), 8, 8, 1, 2100, 64)
    *caches, table = paged(k, v, lengths, page_size)
    offsets = np.cumsum([0, *counts], dtype=np.int32)
    q = normal(5, offsets[-1] + 3, 32, 64, dtype="bfloat16")
    options = {"block_table": table, "cache_lengths": lengths, "causal": True, "invariant": invariant}
    output = on("cuda", flash_attention_varlen, q, *caches, offsets, None, **options)
    assert not output[-3:].any()
    for item, (rows, length) in enumerate(zip(map(slice, offsets, offsets[1:]), lengths, strict=True)):
        head = item % 32
        own = (
            [x[None, None, rows, head] for x in (output, q)],
            [x[None, None, item, head // 4, :length] for x in (k, v)],
        )
        assert_forward(own[0][0], None, own[0][1], *own[1], causal=True)


@pytest.mark.gpus(1)
def test_float8_that_many_queries_see_has_the_bits_that_it_has_for_few():
    q, k, v, _ = inputs("float8_e4m3fn", 1, 8, 1, 700, 700, 128)
    many, few = (on("cuda", flash_attention, x, k, v, causal=True, invariant=True) for x in (q, q[:, :1]))
    assert_same_bits(many[:, :1], few)
    assert_forward(few, None, *(x.astype("f4") for x in (q[:, :1], k, v)), causal=True)


@pytest.mark.parametrize("page_size", [None, 16])
def test_new_keys_are_stored_and_attended_to(device, page_size):
    q, k, v, _ = inputs("bfloat16", 4, 8, 2, 3, ROOM, 128)
    before = np.array([0, 15, 333, 97])
    k_new, v_new = (np.stack([x[item, :, start : start + 3] for item, start in enumerate(before)]) for x in (k, v))
    *expected, table = paged(k, v, before + 3, page_size) if page_size else (k, v, None)
    caches = [cache.copy() for cache in expected]
    for item, start in enumerate(before):
        for key in range(start, start + 3):
            page, slot = (table[item, key // page_size], key % page_size) if page_size else (item, key)
            caches[0][page, :, slot] = caches[1][page, :, slot] = np.nan
    caches, lengths = put(caches, device), put(before, device)
    extras = put({"k_new": k_new, "v_new": v_new, "block_table": table}, device)
    results = flash_attention_decode(put(q, device), *caches, lengths, causal=True, return_lse=True, **extras)
    assert_decoded(*get(results), q, k, v, before + 3, causal=True)
    for cache, full in zip(get(caches), expected, strict=True):
        assert_same_bits(cache, full)
    assert_same_bits(get(lengths), before)


STARTS = np.array([0, 1, 150, 32])


@every_family
@pytest.mark.parametrize(
    ("dtype", "page_size", "queries", "options"),
    [
        ("bfloat16", None, 1, {}),
        ("bfloat16", 16, 1, {"num_splits": 5}),
        ("bfloat16", 16, 90, {"causal": True, "window": (100, 0)}),
        ("float32", None, 3, {"causal": "top_left", "bias": normal(2, 8, 3, ROOM)}),
        ("float32", 7, 3, {"alibi_slopes": abs(normal(1, 8)) / 50}),
    ],
)
def test_slots_before_a_start_are_never_read(device, dtype, page_size, queries, options):
    q, k, v, _ = inputs(dtype, 4, 8, 2, queries, ROOM, 128 if dtype == "bfloat16" else 32)
    for item, start in enumerate(STARTS):
        k[item, :, :start] = v[item, :, :start] = np.nan
    *caches, table = paged(k, v, LENGTHS, page_size) if page_size else (k, v, None)
    for item, start in enumerate(STARTS if page_size else ()):
        table[item, : start // page_size] = -1
    extras = {"cache_starts": STARTS, "block_table": table, "return_lse": True}
    output, lse = on(device, flash_attention_decode, q, *caches, LENGTHS, **extras, **options)
    for item, keys in enumerate(map(slice, STARTS, LENGTHS)):
        own, cut = np.s_[item : item + 1], {name: value for name, value in options.items() if name != "num_splits"}
        if "bias" in cut:
            cut["bias"] = cut["bias"][..., keys]
        assert_forward(output[own], lse[own], q[own], k[own, :, keys], v[own, :, keys], **cut)


@pytest.mark.parametrize("page_size", [None, 16])
def test_a_left_padded_prompt_fills_an_empty_cache(device, page_size):
    q, k, v, _ = inputs("bfloat16", 3, 2, 2, 32, 32, 128)
    starts, lengths = np.array([0, 19, 32], np.int32), np.zeros(3, np.int32)
    *expected, table = paged(k, v, lengths + 32, page_size) if page_size else (k, v, None)
    caches = put([np.full_like(cache, np.nan) for cache in expected], device)
    extras = put({"k_new": k, "v_new": v, "block_table": table, "cache_starts": starts}, device)
    output = get(flash_attention_decode(put(q, device), *caches, put(lengths, device), causal=True, **extras))
    for item, start in enumerate(starts):
        own = np.s_[item : item + 1]
        assert_forward(output[own], None, q[own], k[own, :, start:], v[own, :, start:], causal=True)
    for cache, full in zip(get(caches), expected, strict=True):
        assert_same_bits(cache, full)


def test_one_query_on_many_keys_needs_no_cache(device):
    q, k, v, _ = inputs("bfloat16", 1, 8, 2, 1, 3000, 128)
    assert_forward(*on(device, flash_attention, q, k, v, return_lse=True), q, k, v)


@pytest.mark.parametrize(
    ("lengths", "page", "message"),
    [
        ([-1, 3], 1, "cache_lengths is"),
        ([3, 8], 1, "room for 8 keys and 1 are new"),
        ([3, 4], 4, "names page 4"),
        ([3, 4], -1, "page -1"),
    ],
)
def test_lengths_and_pages_out_of_range_raise_on_the_host(lengths, page, message):
    q, fresh, cache = normal(0, 2, 1, 1, 8), normal(1, 2, 1, 1, 8), np.zeros((4, 1, 4, 8), np.float32)
    table = np.array([[0, 3], [2, page]])
    with pytest.raises(ValueError, match=message):
        flash_attention_decode(q, cache, cache, np.array(lengths), block_table=table, k_new=fresh, v_new=fresh)
    assert not cache.any()


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ([0, -1], r"cache_starts is \[ 0 -1\]"),
        ([5, 0], r"with its new keys, \[4 5\]"),
        ([0], r"must have shape \(2,\)"),
    ],
)
def test_starts_out_of_range_raise_on_the_host(starts, message):
    q, cache = normal(0, 2, 1, 1, 8), np.zeros((2, 1, 8, 8), np.float32)
    with pytest.raises(ValueError, match=message):
        flash_attention_decode(q, cache, cache, np.array([3, 4]), cache_starts=np.array(starts), k_new=q, v_new=q)
    assert not cache.any()


@pytest.mark.parametrize("form", ["listed", "stacked", "packed", "in place"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_merged_parts_equal_attention_over_all_keys(device, dtype, form):
    q, k, v, _ = inputs(dtype, batch=1, value_dim=40)
    parts = [flash_attention(q, k[:, :, keys], v[:, :, keys], return_lse=True) for keys in np.s_[:20, 20:20, 20:]]
    outputs, lses = (np.stack(results) for results in zip(*parts, strict=True))
    outputs[1] = np.nan  # the part that saw no key
    if form == "packed":
        outputs, lses = outputs[:, 0].swapaxes(1, 2), lses[:, 0]
    outputs, lses = put((outputs, lses) if form == "stacked" else (list(outputs), list(lses)), device)
    output, lse = get(merge_attention(outputs, lses, out=(outputs[2], lses[2]) if form == "in place" else None))
    if form == "packed":
        output, lse = output.swapaxes(0, 1)[None], lse[None]
    assert_forward(output, lse, q, k, v)


def test_merging_parts_that_saw_nothing_gives_zeros(device):
    outputs, lses = np.ones((3, 1, 2, 3, 40), np.float32), np.full((3, 1, 2, 3), -np.inf, np.float32)
    output, lse = on(device, merge_attention, outputs, lses)
    assert not output.any()
    assert (lse == -np.inf).all()


@pytest.mark.parametrize("block_size", [8, 128])
def test_online_softmax_is_the_softmax(device, block_size):
    x = normal(0, 3, 5, 300) * 30
    x[0, 0], x[0, 1, :200] = -np.inf, -np.inf
    weights = np.exp(x.astype(np.float64))
    expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    np.testing.assert_allclose(on(device, online_softmax, x, block_size), expected, atol=1e-6)
