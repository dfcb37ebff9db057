"""Both passes against float64: shapes, dtypes, every option, and mixes of them."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from allsum.kernels import FlashAttentionConfig, flash_attention, flash_attention_backward, flash_attention_forward
from allsum.validation import reference_attention
from tests.kernels.attention.helpers import (
    HALVES,
    assert_accurate,
    assert_forward,
    assert_gradients,
    assert_same_bits,
    check_both_passes,
    dropout_mask,
    every_family,
    every_gpu_family,
    formula,
    inputs,
    normal,
    on,
)

SLOPES = np.array([0.5, 0.25, 0.06, 0.01], np.float32)
MASKS = {
    "none": {},
    "causal": {"causal": True},
    "top left": {"causal": "top_left"},
    "window": {"window": (9, 20)},
    "open left": {"window": (None, 3)},
    "open right": {"window": (70, None)},
    "causal window": {"causal": True, "window": (150, None)},
    "top left window": {"causal": "top_left", "window": (33, 5)},
}
OPTIONS = {
    "scale": {"softmax_scale": 0.3},
    "negative scale": {"softmax_scale": -0.2, "causal": True},
    "zero scale": {"softmax_scale": 0.0, "causal": True},
    "soft cap": {"softcap": 1.5},
    "bias": {"bias": normal(7, 2, 4, 70, 90)},
    "bias for each key": {"bias": np.where(np.arange(90) % 7, normal(8, 90), -np.inf)},
    "boolean mask": {"bias": normal(9, 2, 1, 70, 90) > 0},
    "boolean blocks": {"bias": np.equal.outer(np.arange(70) < 64, np.arange(90) < 64)},
    "alibi": {"alibi_slopes": SLOPES},
    "alibi for each item": {"alibi_slopes": np.stack([SLOPES, SLOPES[::-1]]), "causal": "top_left"},
    "dropout": {"dropout_p": 0.3, "seed": 2**63 + 5},
}
PROPERTY = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("options", [*OPTIONS.values(), *MASKS.values()], ids=[*OPTIONS, *MASKS])
def test_the_reference_agrees_with_pytorch(options):
    q, k, v, grad_out = inputs("float32")
    expected = formula("float64", q, k, v, grad_out, **options)[0]
    np.testing.assert_allclose(reference_attention(q, k, v, **options), expected, atol=1e-12)


@pytest.mark.parametrize("block", [8, 16, 32, 64, 128])
def test_float32_is_accurate_at_every_block_size(device, block):
    config = FlashAttentionConfig(4, 32, block_size_q=block, block_size_kv=block)
    check_both_passes(device, *inputs("float32", batch=1, queries=140, keys=150), config, causal=True)


@pytest.mark.parametrize("dim", [16, 32, 64])
@settings(PROPERTY, max_examples=15)
@given(batch=st.integers(1, 3), heads=st.integers(1, 7), length=st.integers(16, 127))
def test_float32_is_accurate_at_any_size(device, dim, batch, heads, length):
    q, k, v, _ = inputs("float32", batch, heads, heads, length, length, dim)
    assert_accurate(on(device, flash_attention_forward, q, k, v), reference_attention(q, k, v), None)


@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"),
    [
        ("float16", 1, 3),
        ("bfloat16", 40, 80),
        ("float16", 64, 64),
        ("float16", 96, 96),
        ("bfloat16", 192, 128),
        ("float32", 100, 36),
        ("float32", 256, 256),
    ],
)
@every_family
def test_any_head_dimension(device, dtype, dim, value_dim):
    check_both_passes(device, *inputs(dtype, 1, 2, 1, 140, 150, dim, value_dim), causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
@every_family
def test_every_mask_across_many_tiles(device, dim):
    config = FlashAttentionConfig(block_size_q=128)  # few blocks would otherwise get a smaller tile
    for index, mask in enumerate(MASKS.values()):
        queries, keys = (290, 411) if index % 2 else (400, 270)
        check_both_passes(device, *inputs("bfloat16", 1, 2, 1, queries, keys, dim), config, **mask)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 300), (300, 1), (2, 5), (5, 2), (128, 128), (129, 63)])
@pytest.mark.parametrize("causal", [False, True, "top_left"])
def test_any_lengths(device, queries, keys, causal):
    check_both_passes(device, *inputs("float32", queries=queries, keys=keys), causal=causal)


@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (6, 2), (5, 1)])
def test_grouped_and_multi_query_heads(device, heads, key_heads):
    check_both_passes(device, *inputs("float32", heads=heads, key_heads=key_heads), causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.gpus(1)
def test_more_tiles_than_multiprocessors(dim):
    """A persistent block goes on from tile to tile, past some whose queries see nothing or whose keys nobody sees."""
    check_both_passes("cuda", *inputs("bfloat16", 5, 16, 16, 400, 140, dim), causal=True)
    check_both_passes("cuda", *inputs("bfloat16", 9, 16, 8, 70, 300, dim), window=(70, 0))


@pytest.mark.parametrize(("heads", "length"), [(9, 4096), (17, 2048), (23, 1600), (55, 640), (34, 1024), (5, 7000)])
@pytest.mark.gpus(1)
def test_a_causal_head_has_the_same_bits_alone_and_among_others(heads, length):
    """With these counts, the shortest tiles of the last heads are left until all blocks have done their pairs."""
    import torch

    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = torch.randn((3, 1, heads, length, 128), generator=generator, dtype=torch.bfloat16, device="cuda")
    together = flash_attention(q, k, v, causal=True, out=torch.full_like(q, torch.nan))
    alone = [flash_attention(*(x[:, [head]] for x in (q, k, v)), causal=True) for head in range(heads)]
    assert torch.equal(together, torch.cat(alone, 1))


@pytest.mark.gpus(1)
def test_long_sequences_which_have_tiles_of_their_own():
    q, k, v, _ = inputs("bfloat16", 1, 1, 1, 4097, 6200, 128)
    for causal in (False, True):
        output, lse = on("cuda", flash_attention, q, k, v, causal=causal, return_lse=True)
        for rows, keys in ((np.s_[:200], 6200 - 3897), (np.s_[-200:], 6200)):
            seen = np.s_[:, :, : keys if causal else None]
            assert_forward(output[:, :, rows], lse[:, :, rows], q[:, :, rows], k[seen], v[seen], causal=causal)


@pytest.mark.parametrize(("queries", "keys"), [(300, 3), (65, 129), (128, 128), (193, 63)])
@every_gpu_family
def test_any_lengths_in_half_precision(device, queries, keys):
    for causal in (False, True):
        check_both_passes(device, *inputs("bfloat16", 1, 2, 2, queries, keys, 128), causal=causal)


@every_family
@pytest.mark.parametrize(("dim", "deterministic"), [(64, False), (64, True), (256, True)])
def test_many_queries_on_few_keys(device, dim, deterministic):
    check_both_passes(device, *inputs("float16", 1, 4, 1, 600, 20, dim), deterministic=deterministic)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option(device, options):
    check_both_passes(device, *inputs("float32"), **options)


@pytest.mark.parametrize("seed", range(8))
def test_random_mixes_of_options(device, seed):
    random = np.random.default_rng(seed)
    dtype = [*HALVES, "float32"][seed % 3]
    options = dict(list(MASKS.values())[seed])
    for choices in (["soft cap"], ["bias", "bias for each key", "boolean mask"], ["alibi"], ["dropout"], ["scale"]):
        if random.random() < 0.6:
            options |= OPTIONS[random.choice(choices)]
    if seed % 2 and "bias" in options and options["bias"].dtype != bool:
        options["bias"] = options["bias"].astype(dtype)
    check_both_passes(device, *inputs(dtype), deterministic=seed >= 5, **options)


@pytest.mark.parametrize("dim", [64, 128, 256])
@every_family
def test_a_soft_cap_in_half_precision(device, dim):
    check_both_passes(device, *inputs("float16", 1, 2, 1, 150, 270, dim), softcap=2.0, causal=True)


@pytest.mark.parametrize("start", [0, -35, -140], ids=["above 0", "through 0", "below 0"])
@pytest.mark.parametrize("dtype", HALVES)
@every_family
def test_scores_that_keep_growing(device, dtype, start):
    """Each tile of keys outweighs all before it, so the running sums are rescaled again and again."""
    q, k, v, _ = inputs(dtype, 1, 2, 1, 140, 700, 64)
    q[..., 0], k[..., 0] = 8, start + np.arange(700) / 10
    q[:, 1, ::5, 0] = -8  # and these rows' scores fall, beside them
    assert_forward(*on(device, flash_attention, q, k, v, return_lse=True), q, k, v)


def test_the_lowest_float_is_a_usable_bias(device):
    q, k, v, _ = inputs("float32")
    bias = np.where(normal(3, 70, 90) > 0, 0, np.finfo(np.float32).min).astype(np.float32)
    bias[5] = np.finfo(np.float32).min
    assert_forward(on(device, flash_attention, q, k, v, bias=bias), None, q, k, v, bias=bias)


def test_the_backward_pass_recomputes_what_it_is_not_given(device):
    q, k, v, grad_out = inputs("float32")
    options = OPTIONS["dropout"] | {"causal": True}
    assert_gradients(on(device, flash_attention_backward, grad_out, q, k, v, **options), q, k, v, grad_out, **options)


def test_keywords_override_the_config(device):
    q, k, v, _ = inputs("float32")
    output = on(device, flash_attention, q, k, v, FlashAttentionConfig(causal=True, window=[5, 5]), causal=False)
    assert_forward(output, None, q, k, v, window=(5, 5))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_query_with_every_key_masked_gives_zeros(device, dtype):
    q, k, v, grad_out = inputs(dtype)
    bias = np.ones((70, 90), bool)
    bias[3] = False
    output, lse = on(device, flash_attention, q, k, v, bias=bias, return_lse=True)
    assert not output[:, :, 3].any()
    assert (lse[:, :, 3] == -np.inf).all()
    gradients = on(device, flash_attention_backward, grad_out, q, k, v, bias=bias, output=output, lse=lse)
    assert not gradients[0][:, :, 3].any()
    assert_gradients(gradients, q, k, v, grad_out, bias=bias)


def test_causal_aligns_the_last_query_with_the_last_key(device):
    def seen(queries, keys):
        q, k, v = np.zeros((1, 1, queries, 32), "f4"), np.zeros((1, 1, keys, 32), "f4"), np.eye(keys, 32, dtype="f4")
        return (on(device, flash_attention, q, k, v[None, None], causal=True)[0, 0] > 0).sum(-1).tolist()

    assert seen(2, 5) == [4, 5]
    assert seen(5, 2) == [0, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("dtype", "dim", "options", "hidden"),
    [
        ("bfloat16", 128, {"causal": "top_left"}, np.s_[70:]),
        ("bfloat16", 128, {"window": (6, 0)}, np.s_[:14]),
        ("float32", 32, {"causal": "top_left"}, np.s_[70:]),
        ("float32", 32, {"bias": np.arange(90) % 7 > 0}, np.s_[::7]),
        ("float32", 32, OPTIONS["bias for each key"], np.s_[::7]),
    ],
)
@every_family
def test_keys_and_values_that_nobody_sees_change_no_bit(device, dtype, dim, options, hidden):
    q, k, v, grad_out = inputs(dtype, dim=dim)
    before = on(device, flash_attention, q, k, v, return_lse=True, **options)
    k[:, :, hidden], v[:, :, hidden] = 3.3e38 * np.sign(k[:, :, hidden]), -3.3e38 * np.sign(v[:, :, hidden])
    for actual, expected in zip(on(device, flash_attention, q, k, v, return_lse=True, **options), before, strict=True):
        assert_same_bits(actual, expected)
    gradients = on(device, flash_attention_backward, grad_out, q, k, v, **options)
    k[:, :, hidden] = v[:, :, hidden] = 0
    assert_gradients(gradients, q, k, v, grad_out, **options)


def test_both_passes_drop_the_same_weights(device):
    """With V the identity, the output is the weights. With dO the identity, dV is their transpose."""
    q, k, _, _ = inputs("float32", key_heads=4, queries=32, keys=32)
    identity = np.broadcast_to(np.eye(32, dtype=np.float32), q.shape)
    options = {"dropout_p": 0.4, "seed": np.array(-3)}
    weights = on(device, flash_attention, q, k, identity, **options)
    dv = on(device, flash_attention_backward, identity, q, k, identity, **options)[2]
    assert np.array_equal(weights > 0, dropout_mask(q.shape, 0.4, 2**64 - 3))
    assert np.array_equal(weights > 0, dv.mT > 0)


def test_dropout_is_even_and_independent():
    masks = np.stack([dropout_mask((2, 2, 256, 256), 0.25, seed) for seed in (0, 1)])
    centred = (masks - 0.75) / np.sqrt(0.75 * 0.25)
    bound = 5 / np.sqrt(masks.size / 2)
    assert abs(centred.mean()) < bound
    for axis in range(5):
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < bound
    corners = centred * np.roll(centred, 1, -1)
    assert abs((corners * np.roll(corners, 1, -2)).mean()) < bound


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 128), ("float32", 32)])
@every_family
def test_deterministic_gradients_have_the_same_bits_every_time(device, dtype, dim):
    q, k, v, grad_out = inputs(dtype, 1, 4, 1, 300, 520, dim)
    runs = [on(device, flash_attention_backward, grad_out, q, k, v, causal=True, deterministic=True) for _ in range(10)]
    assert_gradients(runs[0], q, k, v, grad_out, causal=True)
    assert len({b"".join(gradient.tobytes() for gradient in run) for run in runs}) == 1


@pytest.mark.parametrize(("dtype", "dim"), [("float8_e4m3fn", 128), ("float8_e4m3fn", 256), ("float8_e5m2", 24)])
@pytest.mark.parametrize("per_head", [False, True])
@every_family
def test_float8_inputs_are_descaled(device, dtype, dim, per_head):
    q, k, v, _ = inputs(dtype, queries=150, keys=300, dim=dim)
    descale = (0.5, 2.0, 0.25)
    if per_head:
        descale = (np.array(0.5, np.float32), 2.0, np.array([[0.25, 4], [1, 0.5]], np.float32))
    output, lse = on(device, flash_attention, q, k, v, descale=descale, causal=True, return_lse=True)
    assert output.dtype == "bfloat16"
    # The scales are powers of two, so these are exact.
    q, k, v = (
        x.astype(np.float32) * np.asarray(scale)[..., None, None] for x, scale in zip((q, k, v), descale, strict=True)
    )
    assert_forward(output, lse, q, k, v, causal=True)


@pytest.mark.parametrize("kind", ["even", "sharp", "sink", "negative"])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (128, 48), (256, 256), (192, 144)])
def test_float8_products(device, dim, value_dim, kind):
    """The error may be twice that of the plain formula with its weights in float8."""
    q, k, v, _ = inputs("float8_e4m3fn", 1, 2, 1, 210, 900, dim, value_dim)
    if kind == "sink":
        q[..., 0], k[:, :, 0, 0] = 4, 2 * dim**0.5
    if kind == "negative":
        q[..., 0], k[..., 0] = 4, -3 * dim**0.5
    options = {"causal": True, "softmax_scale": dim**-0.5 * (3 if kind == "sharp" else 1)}
    output = on(device, flash_attention, q, k, v, float8_products=True, **options)
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    weights = reference_attention(q, k, np.eye(900)[None, None], **options)
    assert_accurate(output, weights @ v, weights.astype("float8_e4m3fn").astype(np.float64) @ v)
