"""With `invariant=True`, a query's bits do not depend on how its sequence is computed."""

import itertools
import random

import numpy as np
import pytest

from allsum.kernels import (
    FlashAttentionConfig,
    FmhaProblem,
    flash_attention,
    flash_attention_decode,
    flash_attention_varlen,
)
from allsum.kernels.attention.hopper import tiling as hopper_tiling
from allsum.kernels.attention.tiling import invariant_tiles
from tests.kernels.attention.helpers import (
    HALVES,
    assert_forward,
    assert_same_bits,
    check_both_passes,
    every_gpu_family,
    inputs,
    normal,
    on,
    paged,
)

HEADS, KEY_HEADS = 6, 2


class Sequence:
    """Each way computes the queries from `first` up to `end`, and returns the output and lse of a batch of one."""

    def __init__(self, choose, device, dtype, length, dim):
        self.choose, self.device, self.length = choose, device, length
        self.q, self.k, self.v, _ = inputs(dtype, 1, HEADS, KEY_HEADS, self.length, self.length, dim)
        self.options = {
            "causal": True,
            "window": choose.choice([None, None, (3, 0), (100, 0)]),
            "softcap": choose.choice([None, 5.0]),
            "sinks": choose.choice([None, normal(7, HEADS)]),
            "alibi_slopes": choose.choice([None, None, abs(normal(8, HEADS)) / 50]),
        }

    def run(self, function, *arrays, **more):
        return on(self.device, function, *arrays, invariant=True, return_lse=True, **self.options | more)

    def chunk(self, first, end):
        tiles = {name: self.choose.choice([None, 16, 128]) for name in ("block_size_q", "block_size_kv")}
        return self.run(flash_attention, self.q[:, :, first:end], self.k[:, :, :end], self.v[:, :, :end], **tiles)

    def in_a_batch(self, first, end):
        arrays = self.q[:, :, first:end], self.k[:, :, :end], self.v[:, :, :end]
        return [each[1:2] for each in self.run(flash_attention, *(np.concatenate([-x, x, x * 2]) for x in arrays))]

    def by_head(self, first, end):
        def one(head):
            own, shared = slice(head, head + 1), [head * KEY_HEADS // HEADS]
            by_head = {name: each[own] for name, each in self.options.items() if isinstance(each, np.ndarray)}
            arrays = self.q[:, own, first:end], self.k[:, shared, :end], self.v[:, shared, :end]
            return self.run(flash_attention, *arrays, **by_head)

        return [np.concatenate(parts, 1) for parts in zip(*map(one, range(HEADS)), strict=True)]

    def packed(self, first, end):
        before = self.choose.randrange(min(end - first, 9) + 1)
        spans = (self.q[0, :, first:end], self.k[0, :, :end], self.v[0, :, :end])
        arrays = [np.concatenate([x[:, :before], x, x[:, :1]], 1).swapaxes(0, 1) for x in spans]
        offsets = [np.cumsum([0, before, count, 1], dtype=np.int32) for count in (end - first, end)]
        output, lse = self.run(flash_attention_varlen, *arrays, *offsets)
        return output[None, before:-1].swapaxes(1, 2), lse[None, :, before:-1]

    def packed_on_pages(self, first, end):
        k, v, table = paged(self.k, self.v, [end], self.choose.choice([1, 16, 17, 48]))
        q, offsets = self.q[0, :, first:end].swapaxes(0, 1), np.int32([0, end - first])
        output, lse = self.run(
            flash_attention_varlen, q, k, v, offsets, None, block_table=table, cache_lengths=np.int32([end])
        )
        return output[None].swapaxes(1, 2), lse[None]

    def appended_after_padding(self, first, end):
        start = self.choose.randrange(70)
        padded = (np.pad(x, [(0, 0), (0, 0), (start, 0), (0, 0)], constant_values=np.nan) for x in (self.k, self.v))
        k, v, table = paged(*padded, [start + end], self.choose.choice([16, 64, 256]))
        new = {"k_new": self.k[:, :, first:end], "v_new": self.v[:, :, first:end], "cache_starts": np.int32([start])}
        cache = k, v, np.int32([start + first])
        return self.run(flash_attention_decode, self.q[:, :, first:end], *cache, block_table=table, num_splits=3, **new)


WAYS = [
    Sequence.chunk,
    Sequence.in_a_batch,
    Sequence.by_head,
    Sequence.packed,
    Sequence.packed_on_pages,
    Sequence.appended_after_padding,
]


def assert_the_same_every_way(sequence, whole):
    choose, length = sequence.choose, sequence.length
    for way in WAYS:
        singles = [(token, token + 1) for token in (0, length - 1, *choose.choices(range(length), k=4))]
        for first, end in (*itertools.pairwise(sorted({0, length, *choose.choices(range(length), k=3)})), *singles):
            for part, expected in zip(way(sequence, first, end), whole, strict=True):
                assert_same_bits(part, expected[:, :, first:end])


@pytest.mark.parametrize("seed", range(18))
def test_the_bits_are_the_same_every_way(seed):
    choose = random.Random(seed)
    shape = choose.choice([5, 70, 300, 1100]), choose.choice([8, 40, 72])
    sequence = Sequence(choose, "cpu", [*HALVES, "float32", "float32"][seed % 4], *shape)
    whole = sequence.chunk(0, sequence.length)
    if sequence.length < 1000:
        assert_forward(*whole, sequence.q, sequence.k, sequence.v, **sequence.options)
    assert_the_same_every_way(sequence, whole)


@pytest.mark.gpus(1)
@pytest.mark.parametrize(
    ("dtype", "length", "dim", "options"),
    [
        ("bfloat16", 6500, 128, {}),
        ("bfloat16", 4300, 64, {"window": (1500, 0), "softcap": 5.0, "sinks": normal(7, HEADS)}),
        ("float16", 2100, 256, {"sinks": normal(7, HEADS)}),
        ("float16", 1500, 40, {"window": (3, 0)}),
        ("float32", 2100, 24, {"softcap": 5.0, "alibi_slopes": abs(normal(8, HEADS)) / 50}),
    ],
)
def test_the_bits_are_the_same_every_way_on_a_gpu(dtype, length, dim, options):
    """On Hopper the ways reach both families of kernels, and both ways to combine runs of keys."""
    sequence = Sequence(random.Random(length), "cuda", dtype, length, dim)
    sequence.options = {"causal": True} | options
    sequence.q[:, :, ::3] *= 6  # so that some rows outgrow their bases
    whole = sequence.chunk(0, length)
    assert_forward(*(each[:, :, -70:] for each in (*whole, sequence.q)), sequence.k, sequence.v, **sequence.options)
    assert_the_same_every_way(sequence, whole)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("page_size", [16, 17])
def test_many_heads_on_a_gpu_have_the_bits_of_one(page_size):
    """On Hopper, only a call with many works has a third group of warps."""
    q, k, v, _ = inputs("bfloat16", 1, 48, 2, 2300, 2300, 128)
    q[:, :, ::3] *= 6
    *caches, table = paged(k, v, [2300], page_size)
    options = {"causal": True, "return_lse": True}

    def every_way(**more):
        yield on("cuda", flash_attention, q, k, v, **options, **more)
        yield on("cuda", flash_attention_decode, q, *caches, np.int32([2300]), block_table=table, **options, **more)
        packed, offsets = q[0].swapaxes(0, 1), np.int32([0, 2300])
        cache = {"block_table": table, "cache_lengths": offsets[1:]}
        output, lse = on("cuda", flash_attention_varlen, packed, *caches, offsets, None, **cache, **options, **more)
        yield output[None].swapaxes(1, 2), lse[None]

    one = q[:, -1:], k[:, -1:], v[:, -1:]
    expected = on("cuda", flash_attention, *one, invariant=True, **options)
    for results in every_way(invariant=True):
        for result, right in zip(results, expected, strict=True):
            assert_same_bits(result[:, -1:], right)
    for output, lse in every_way():
        assert_forward(output[:, -1:], lse[:, -1:], *one, causal=True)


@every_gpu_family
def test_a_float8_cache_has_the_bits_of_its_widened_values_in_prefill_and_decode(device):
    q, (_, k, v, _) = normal(0, 1, 4, 200, 128, dtype="bfloat16"), inputs("float8_e4m3fn", 1, 4, 1, 1, 2300, 128)
    options = {"causal": True, "invariant": True}
    expected = on(device, flash_attention, q, k.astype("bfloat16"), v.astype("bfloat16"), **options)
    for queries, splits in itertools.product((200, 1), (1, 3)):
        arrays = q[:, :, -queries:], k, v, np.int32([2300])
        output = on(device, flash_attention_decode, *arrays, num_splits=splits, **options)
        assert_same_bits(output, expected[:, :, -queries:])


@pytest.mark.parametrize("dim", [40, 64, 72, 128, 136, 256])
def test_every_kernel_on_hopper_has_the_same_tile_of_keys(dim):
    """The bits follow it, and each family chooses its own."""
    shape = {"nhead_q": 48, "nhead_k": 2, "seqlen_q": 2300, "seqlen_k": 2300, "hdim_q": dim, "hdim_v": dim}
    for batch, float8_keys, splits in itertools.product((1, 8), (False, True), (1, 3)):
        problem = FmhaProblem(
            arch="sm_90",
            data_type="bf16",
            invariant=True,
            batch=batch,
            float8_keys=float8_keys,
            num_splits=splits,
            **shape,
        )
        keys = hopper_tiling.forward_tiles(problem, 132).keys, hopper_tiling.decode_tiles(problem).keys
        assert set(keys) == {invariant_tiles(problem).keys}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it(value):
    q, k, v, _ = inputs("float32", queries=90)
    options = {"causal": True, "window": (9, 0), "invariant": True}
    expected = flash_attention(q, k, v, **options)
    v[:, :, 40, 3] = expected[:, :, 40:50, 3] = value
    np.testing.assert_array_equal(flash_attention(q, k, v, **options), expected)


def test_gradients_without_a_mask(device):
    check_both_passes(device, *inputs("float32", keys=1500), FlashAttentionConfig(invariant=True))


def test_dropout_is_refused():
    with pytest.raises(ValueError, match=r"invariant is True and dropout_p is 0\.1"):
        flash_attention(*inputs("float32")[:3], invariant=True, dropout_p=0.1, seed=0)
