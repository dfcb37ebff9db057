"""Argmax and the samplers."""

import numpy as np
import pytest

import allsum.kernels
from tests.kernels.helpers import DTYPES, GPU, assert_same_bits, dtype_of, on_every_device, random, seeds_for

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def distribution(logits, temperature=1.0, k=None, p=1.0):
    """By sorting, in float64."""
    logits = logits.astype(np.float64)
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order] - logits.max()) / temperature)
    kept = min(k or len(logits), np.searchsorted(np.cumsum(weights), p * weights.sum()) + 1)
    result = np.zeros(len(logits))
    result[order[:kept]] = weights[:kept] / weights[:kept].sum()
    return result


def draw(kernels, logits, seeds, temperature=1.0, k=None, p=None):
    if k is not None and p is not None:
        return kernels.top_p_sample(logits, seeds, p, temperature, k=k)
    if k is not None:
        return kernels.top_k_sample(logits, seeds, k, temperature)
    return (
        kernels.sample(logits, seeds, temperature) if p is None else kernels.top_p_sample(logits, seeds, p, temperature)
    )


def assert_drawn_from(tokens, probabilities):
    """No token of probability 0, and chi-square within five standard deviations of its mean."""
    counts, possible = np.bincount(tokens, minlength=len(probabilities)), probabilities > 0
    assert not counts[~possible].any()
    expected, freedom = probabilities[possible] * len(tokens), possible.sum() - 1
    assert ((counts[possible] - expected) ** 2 / expected).sum() <= freedom + 5 * np.sqrt(2 * freedom)


@on_every_device
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(width, "bfloat16") for width in (1, 40, 1025, 5120, 50257, 131072, 1_000_003)]
    + [(width, dtype) for width in (255, 32768) for dtype in ("float16", "float32")],
)
def test_argmax_takes_the_first_of_the_largest(kernels, width, dtype):
    logits = np.round(random((8, width), scale=2))
    logits[0], logits[1], logits[2, -1], logits[3] = -np.inf, -0.0, 99, -5
    logits[1, width // 2 :], logits[4, width // 3 :: 2], logits[5, width // 2], logits[6] = 0.0, np.nan, np.inf, np.nan
    expected = logits.argmax(axis=-1).astype(np.int32)
    logits = logits.astype(dtype_of(dtype))
    assert_same_bits(kernels.argmax(logits), expected)
    assert_same_bits(kernels.sample(logits, seeds_for(8), 0.0), expected)


@on_every_device
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 2.5}, {"k": 4}, {"k": 7, "temperature": 0.7}, {"p": 0.5}, {"p": 0.9, "temperature": 2.0}],
    ids=str,
)
def test_frequencies_follow_the_exact_distribution(kernels, options):
    logits = np.array([0.5, 2, -np.inf, 1, 1, -1, 0, 1, 2.5, -2, 0, 0.25, 0], np.float32)
    seeds = np.arange(100_000, dtype=np.uint64)  # neighbouring seeds are the hard case for a generator
    tokens = draw(kernels, np.broadcast_to(logits, (len(seeds), len(logits))), seeds, **options)
    assert_drawn_from(tokens, distribution(logits, **options))


@on_every_device
@pytest.mark.parametrize("options", [{"k": 20}, {"p": 0.2}], ids=str)
def test_frequencies_on_a_wide_row_with_ties_at_the_cut(kernels, options):
    logits = random(20_001, "bfloat16")
    logits[3::500] = 7
    tokens = draw(kernels, np.broadcast_to(logits, (1000, len(logits))), seeds_for(1000), **options)
    assert_drawn_from(tokens, distribution(logits, **options))


@on_every_device
def test_equal_logits_give_a_uniform_draw(kernels):
    tokens = kernels.sample(np.broadcast_to(np.zeros(4096, np.float32), (3000, 4096)), np.arange(3000))
    assert_drawn_from(tokens // 128, np.full(32, 1 / 32))
    assert_drawn_from(tokens % 32, np.full(32, 1 / 32))


@on_every_device
@pytest.mark.parametrize(
    "options",
    [{"k": 2}, {"k": 50}, {"k": 5000}, {"p": 0.01}, {"p": 0.9, "temperature": 0.8}, {"k": 30, "p": 0.2}],
    ids=str,
)
@pytest.mark.parametrize(
    ("width", "dtype"), [(1000, "float16"), (9001, "float32"), (128_256, "bfloat16"), (300_000, "bfloat16")]
)
def test_a_filter_gives_the_token_of_sampling_with_the_rest_masked(kernels, width, dtype, options):
    rows = min(16, max(1, (1 << 19) // width))
    logits, seeds = random((rows, width), dtype, scale=2), seeds_for(rows)
    masked = logits.copy()
    masked[np.array([distribution(row, **options) == 0 for row in logits])] = -np.inf
    expected = kernels.sample(masked, seeds, options.get("temperature", 1.0))
    assert_same_bits(draw(kernels, logits, seeds, **options), expected)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("options", [{}, {"k": 50}, {"p": 0.9}], ids=str)
@pytest.mark.parametrize("width", [40, 9001, 128_256])
def test_the_gpu_and_the_cpu_draw_the_same_tokens(width, options):
    logits, seeds = random((16, width), "bfloat16", scale=2), seeds_for(16)
    assert_same_bits(draw(GPU, logits, seeds, **options), draw(allsum.kernels, logits, seeds, **options))


@on_every_device
@pytest.mark.parametrize(("name", "values"), [("k", [1, 3, 50, 10**6, 7, 2]), ("p", [0.1, 1.0, 0.5, 0.9, 1e-9, 0.3])])
def test_a_token_depends_only_on_its_own_row_and_options(kernels, name, values):
    logits, seeds, temperatures = random((6, 9001)), seeds_for(6), np.array([1, 0.5, 0, 2, 1, 3], np.float32)
    together = draw(kernels, logits, seeds, temperatures, **{name: np.array(values)})
    for row, value in enumerate(values):
        alone = draw(kernels, logits[row].copy(), np.array(seeds[row]), float(temperatures[row]), **{name: value})
        assert alone == together[row]


@on_every_device
def test_ties_go_to_the_lowest_index(kernels):
    logits, seeds = np.tile(np.array([1, 5, 5, 0], np.float32), (100, 1)), np.arange(100, dtype=np.uint64)
    assert set(kernels.top_k_sample(logits, seeds, 1)) == {1}
    assert set(kernels.top_p_sample(logits, seeds, 0.01)) == {1}
    assert set(kernels.top_k_sample(np.zeros((100, 9001), np.float32), seeds, 3)) == {0, 1, 2}
    assert set(kernels.top_p_sample(np.zeros((100, 4), np.float32), seeds, 0.5)) == {0, 1}


@on_every_device
def test_options_that_keep_everything_are_plain_sampling(kernels):
    logits, seeds = random((50, 40)), seeds_for(50)
    expected = kernels.sample(logits, seeds)
    assert_same_bits(kernels.top_k_sample(logits, seeds, 10**30), expected)
    assert_same_bits(kernels.top_p_sample(logits, seeds, 1.0), expected)
    assert_same_bits(kernels.sample(logits, seeds.view(np.int64), np.array(1.0)), expected)


@on_every_device
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"k": 3}, {"p": 0.5}, {"temperature": 1e-42}, {"temperature": 1e300}], ids=str)
def test_any_row_gives_an_index_inside_it(kernels, dtype, options):
    logits = random((5, 1000), dtype)
    logits[0], logits[1], logits[2, 7], logits[3, 9], logits[4, :-1] = np.nan, -np.inf, np.nan, np.inf, -np.inf
    assert draw(kernels, logits, seeds_for(5), **options).tolist() == [0, 0, 7, 9, 999]


@pytest.mark.gpus(1)
@pytest.mark.parametrize("width", [40, 9001, 70000])
def test_an_option_out_of_range_gives_no_token_on_a_gpu(width):
    logits, seeds = random((4, width)), seeds_for(4)
    for name, values in {
        "k": [0, 5, -1, -(2**40)],
        "p": [0, 1e-60, 1.5, np.nan],
        "temperature": [-1, 1e300, np.inf, np.nan],
    }.items():
        healthy = draw(GPU, logits, seeds, **{name: values[1]})[1]
        assert draw(GPU, logits, seeds, **{name: np.array(values)}).tolist() == [-1, healthy, -1, -1]
