"""Offsets, lengths and pages that only the GPU sees: a wrong one gives NaN to its own sequence, and does no more."""

import numpy as np
import pytest

from allsum.kernels import flash_attention, flash_attention_backward, flash_attention_decode, flash_attention_varlen
from tests.kernels.attention.helpers import assert_same_bits, every_gpu_family, get, inputs, normal, on, paged, put

pytestmark = pytest.mark.gpus(1)


def guarded(array, filling=np.nan):
    """`array` on the GPU between guards as long as itself, and a check that those were not written."""
    guard = np.full_like(array, filling)
    whole, count = put(np.concatenate([guard, array, guard]), "cuda"), len(array)
    return whole[count:-count], lambda: get(whole[:count]).tobytes() == get(whole[-count:]).tobytes() == guard.tobytes()


def both_passes(arrays, cu_q, cu_k, deterministic):
    """The output, lse, dq, dk and dv, each with tokens first. They start as 7, so that a row left out shows."""
    q, k, v, grad_out = (guarded(array)[0] for array in arrays)
    blanks = [arrays[0], np.empty(arrays[0].shape[1::-1], np.float32), *arrays[:3]]
    results, checks = zip(*(guarded(np.full_like(blank, 7), 5) for blank in blanks), strict=True)
    options = put({"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "causal": True}, "cuda")
    output, lse = flash_attention_varlen(q, k, v, return_lse=True, out=results[:2], **options)
    options |= {"output": output, "lse": lse, "deterministic": deterministic}
    flash_attention_backward(grad_out, q, k, v, out=results[2:], **options)
    assert all(check() for check in checks)
    output, lse, *gradients = get(results)
    return output, lse.T, *gradients


@pytest.mark.parametrize(("count", "longest"), [(1, 300), (5, 300), (30, 100), (31, 100), (2100, 4)])
@pytest.mark.parametrize("deterministic", [False, True])
@every_gpu_family
def test_wrong_offsets_give_nan_between_the_sound_ones(device, deterministic, count, longest):
    """Up to 30 sequences are checked by each warp, and more by a kernel that takes 1024 at a time."""
    random = np.random.default_rng(count)
    sound = np.cumsum(random.integers(1, longest, (2, count + 2)), axis=1)
    sound -= sound[:, :1]  # the last column ends the padding
    arrays = [normal(seed, sound[side, -1], 2, 64, dtype="bfloat16") for seed, side in enumerate([0, 1, 1, 0])]
    expected = both_passes(arrays, *sound[:, :-1], deterministic)
    assert not any(np.isnan(result).any() for result in expected)

    middle, late = (count + 1) // 2, min(count, 1024)
    faults = [(0, 1), (0, -50), (middle, -1), (middle, 2**31 - 1), (count, sound[:, -1].max() + 1), (late, 2**32)]
    if count > 1:  # offsets that fall, but lie among the tokens
        faults += [(middle, 0), (late, 0), (slice(middle, middle + 2), 0), (slice(middle, count + 1), 0)]
    for turn, (where, value) in enumerate(faults):
        offsets = sound[:, :-1].astype(np.int32 if value < 2**31 and turn % 3 else np.int64)
        offsets[turn % 2, where] = value
        wrong = np.r_[where]
        first, last = max(wrong[0] - 1, 0), wrong[-1] + 1
        results = both_passes(arrays, *offsets, deterministic)
        for name, side, result, right in zip("olqkv", [0, 0, 0, 1, 1], results, expected, strict=True):
            broken = slice(sound[side, first], sound[side, last])
            assert np.isnan(result[broken]).all(), (name, where, value)
            result, right = np.delete(result, broken, 0), np.delete(right, broken, 0)
            if name == "q" and not deterministic:
                np.testing.assert_allclose(result.astype("f4"), right.astype("f4"), rtol=2**-7, atol=1e-5)
            else:
                assert_same_bits(result, right)


@pytest.mark.parametrize("products", [False, True])
def test_wrong_offsets_give_nan_in_float8(products):
    x = normal(0, 300, 2, 64, dtype="float8_e4m3fn")
    sound, wrong = np.array([0, 70, 150, 200, 300]), np.array([0, 70, 301, 200, 300])
    options = {"float8_products": products, "descale": (1, 1, 1)}
    expected, output = (on("cuda", flash_attention_varlen, x, x, x, cu, cu, **options) for cu in (sound, wrong))
    assert np.isnan(output[70:200]).all()
    assert_same_bits(np.delete(output, np.s_[70:200], 0), np.delete(expected, np.s_[70:200], 0))


ROOM, PAGE_SIZE = 320, 16


def decode(q, fresh, caches, **options):
    caches, checks = zip(*map(guarded, caches), strict=True)
    options = put(options | {"k_new": fresh, "v_new": fresh}, "cuda")
    results = flash_attention_decode(put(q, "cuda"), *caches, causal=True, return_lse=True, **options)
    assert all(check() for check in checks)
    return get(results), get(caches)


@pytest.mark.parametrize(("queries", "num_splits"), [(3, 1), (3, 5), (3, 40), (90, 1), (90, 2)])
@pytest.mark.parametrize(
    ("table_dtype", "has_starts"), [(None, True), (np.int32, True), (np.int64, True), (np.int64, False)]
)
@every_gpu_family
def test_a_cache_that_cannot_serve_a_sequence_gives_it_nan(device, table_dtype, has_starts, queries, num_splits):
    """Sequence 1 is at fault. Its three new keys lie on two pages."""
    q, k, v, _ = inputs("bfloat16", 3, 8, 2, queries, ROOM, 64)
    fresh, lengths = normal(9, 3, 2, 3, 64, dtype="bfloat16"), np.array([100, 207, ROOM - 3])
    *caches, table = paged(k, v, lengths + 3, PAGE_SIZE) if table_dtype else (k, v, None)
    sound = {
        "cache_lengths": lengths,
        "cache_starts": np.array([0, 20, 5]) if has_starts else None,
        "block_table": None,
    }
    faults = [("cache_lengths", 1, length) for length in (-1, ROOM - 2, ROOM + 1, 2**31 - 1, 2**32 + 207, -(2**63))]
    faults += [("cache_starts", 1, start) for start in (-1, 211, 2**32) if has_starts]
    if table_dtype:
        sound["block_table"] = table.astype(table_dtype)
        pages = [-1, len(caches[0]), *([2**32 + int(table[0, 0])] if table_dtype is np.int64 else [])]
        faults += [("block_table", (1, entry), page) for entry in (1, 7, 13) for page in pages]
    expected, filled = decode(q, fresh, caches, num_splits=num_splits, **sound)
    assert not any(np.isnan(result).any() for result in expected)
    own_pages = table[1, :14] if table_dtype else [1]

    for name, where, value in faults:
        wrong = sound[name].copy()
        wrong[where] = value
        results, after = decode(q, fresh, caches, num_splits=num_splits, **sound | {name: wrong})
        for result, right in zip(results, expected, strict=True):
            assert np.isnan(result[1]).all(), (name, where, value)
            assert_same_bits(result[::2], right[::2])
        for cache, before, right in zip(after, caches, filled, strict=True):
            assert_same_bits(np.delete(cache, own_pages, 0), np.delete(right, own_pages, 0))
            if name != "block_table":
                assert_same_bits(cache[own_pages], before[own_pages])


def test_pages_before_a_window_may_be_gone():
    q, k, v, _ = inputs("bfloat16", 1, 8, 2, 1, ROOM, 64)
    lengths = np.array([300])
    *caches, table = paged(k, v, lengths, PAGE_SIZE)

    def attend(left):
        return on("cuda", flash_attention_decode, q, *caches, lengths, block_table=table, window=(left, 0))

    expected = attend(91)  # from key 208, the first of page 13
    table[0, :13] = -1
    assert_same_bits(attend(91), expected)
    assert np.isnan(attend(92)).all()


@pytest.mark.parametrize("which", range(3))
@every_gpu_family
def test_a_negative_descale_gives_its_heads_nan(device, which):
    q, k, v, _ = inputs("float8_e4m3fn", dim=64)
    scales = np.ones((3, 2, 2), np.float32)
    scales[which, 1, 0] = -1
    is_nan = np.isnan(on(device, flash_attention, q, k, v, descale=tuple(scales)))
    assert is_nan[1, :2].all()
    assert is_nan.sum() == is_nan[1, :2].size
