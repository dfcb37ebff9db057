"""`linear` with `segments`, and `grouped_linear`."""

import contextlib
import ctypes
import multiprocessing
import random as choices
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from allsum import kernels
from allsum.kernels.operands import Operand, contiguous_layout
from allsum.kernels.segmented import cpu, functions, gpu
from allsum.kernels.segmented.functions import linear_in
from allsum.runtime.arrays import view
from allsum.runtime.compiler import compile_for_gpu, compile_for_host
from allsum.runtime.dtypes import NUMBERS
from allsum.validation import reference_all_reduce
from tests.kernels.attention.test_compile import assert_tuned
from tests.kernels.helpers import (
    DTYPES,
    GPU,
    VIEWS,
    assert_accurate,
    assert_guards_intact,
    assert_same_bits,
    dtype_of,
    laid_out,
    poisoned,
    random,
)


@pytest.fixture
def new_plans():
    """A plan keeps its kernel and its number of threads."""
    yield linear_in.cache_clear
    linear_in.cache_clear()


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpus(1)) for name in ("gpu", "portable"))])
def device(request):
    """`allsum.kernels` on NumPy arrays. "portable" is the GPU without the kernel that only Hopper has."""
    with portable_only() if request.param == "portable" else contextlib.nullcontext():
        yield kernels if request.param == "cpu" else GPU


@contextlib.contextmanager
def portable_only():
    def forget_plans():
        linear_in.cache_clear()
        functions._grouped_linear.cache_clear()

    forget_plans()
    with mock.patch.object(gpu, "uses_hopper", False):
        yield
    forget_plans()


def in_the_documented_order(x, weight, bias, segments):
    """A product of two float32 is exact in float64, which so stands in for a fused multiply-add."""
    runs = []
    for columns in np.split(np.arange(x.shape[1]), segments):
        runs.append(np.zeros((len(x), len(weight)), np.float32))
        for first in range(0, len(columns), 64):
            chunk = np.zeros_like(runs[-1])
            for k in columns[first : first + 64]:
                chunk = (np.outer(x[:, k].astype(float), weight[:, k].astype(float)) + chunk).astype(np.float32)
            runs[-1] += chunk
    return (reference_all_reduce(runs) + (0 if bias is None else bias.astype(np.float32))).astype(x.dtype)


def operands(rows, columns, depth, dtype="float32", seed=0):
    return (
        random((rows, depth), dtype, seed),
        random((columns, depth), dtype, seed + 1),
        random(columns, dtype, seed + 2),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("segments", "run"), [(1, 1), (1, 600), (2, 64), (3, 65), (7, 37), (8, 16), (13, 3)])
def test_the_order_is_the_documented_one(dtype, segments, run):
    x, weight, bias = operands(9, 21, segments * run, dtype)
    expected = in_the_documented_order(x, weight, bias, segments)
    for rows in (1, 2, 3, 4, 5, 9):
        assert_same_bits(kernels.linear(x[:rows], weight, bias, segments=segments), expected[:rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(4))
def test_any_rows_and_columns_in_any_layout_have_the_bits_of_the_whole(device, dtype, seed):
    choose = choices.Random(seed)
    segments = choose.choice([1, 2, 3, 8])
    x, weight, bias = operands(150, 300, segments * choose.choice([19, 64, 136, 300]), dtype, seed)
    whole = device.linear(x, weight, bias, segments=segments)
    for _ in range(25 if device is kernels else 4):  # each layout is a kernel to compile
        rows, columns = (choose.sample(range(most), choose.choice([1, 3, 7, 17, 140])) for most in whole.shape)
        *given, out = (
            laid_out(choose.choice(list(VIEWS)), part)
            for part in (x[rows], weight[columns], bias[columns], poisoned((len(rows), len(columns)), x.dtype))
        )
        assert device.linear(*given, segments=segments, out=out) is out
        assert_same_bits(out, whole[np.ix_(rows, columns)])
        assert_guards_intact(out)


@pytest.mark.parametrize("lanes", [4, 16])
def test_vectors_of_another_processor_give_the_same_bits(monkeypatch, new_plans, lanes):
    x, weight, bias = operands(9, 90, 3 * 150, "bfloat16")
    expected = kernels.linear(x, weight, bias, segments=3)
    source = f"#define ALLSUM_LANES {lanes}\n{cpu.SOURCE.format(dtype='bfloat16')}"
    library = ctypes.CDLL(str(compile_for_host(source, (*cpu.FLAGS, "-O1", "-Wno-psabi"))))
    monkeypatch.setattr(cpu, "load", lambda dtype: library)
    new_plans()
    for rows in (1, 9):
        for layout in (weight, np.asfortranarray(weight)):
            assert_same_bits(kernels.linear(x[:rows], layout, bias, segments=3), expected[:rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "depth", "segments"), [(1, 4096, 1), (1, 512, 8), (40, 4096, 8), (40, 100, 1)])
def test_accuracy(device, dtype, rows, depth, segments):
    x, weight, bias = operands(rows, 500, depth, dtype)
    assert_accurate(device.linear(x, weight, bias, segments=segments), lambda x, w, b: x @ w.T + b, x, weight, bias)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_value_is_widened_exactly(device, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype_of(dtype))
    for column in (0, 1):
        weight, one = np.zeros((len(values), 32), values.dtype), np.ones(32, values.dtype)
        weight[:, column] = values
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(device.linear(one, weight, segments=1).astype(float), values.astype(float))


def test_shapes_without_elements_and_with_several_leading_axes(device):
    x, weight, bias = operands(6, 5, 8)
    assert device.linear(x[:0], weight, segments=2).shape == (0, 5)
    assert_same_bits(device.linear(x[:, :0], weight[:, :0], bias, segments=10**15), np.tile(bias, (6, 1)))
    out = poisoned((3, 2, 5), x.dtype).swapaxes(0, 1)
    device.linear(x.reshape(2, 3, 8), weight, segments=2, out=out)
    assert_same_bits(out.reshape(6, 5), device.linear(x, weight, segments=2))


def test_an_output_may_be_the_input(device):
    x, weight, _ = operands(200, 300, 300)
    expected = device.linear(x, weight, segments=3)
    assert_same_bits(device.linear(x, weight, segments=3, out=x), expected)


def test_threads_and_a_forked_child_get_the_same_bits(monkeypatch, new_plans):
    x, weight, _ = operands(20, 600, 256)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    expected = kernels.linear(x, weight, segments=2)
    monkeypatch.setattr(cpu, "threads", lambda: 4)
    new_plans()

    def check(_=None):
        assert_same_bits(kernels.linear(x, weight, segments=2), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(200)))
    (child := multiprocessing.get_context("fork").Process(target=check, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_subnormals_survive_a_library_that_flushes_them():
    import torch

    x, weight = np.full((1, 8), 2.0**-140, np.float32), np.ones((1, 8), np.float32)
    torch.set_flush_denormal(True)
    try:
        result = kernels.linear(x, weight, segments=2)
    finally:
        torch.set_flush_denormal(False)
    assert result == 2.0**-137


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_group_has_the_bits_of_linear_and_later_rows_are_not_touched(device, dtype):
    offsets = np.array([0, 0, 1, 4, 4, 150, 157], np.int32)
    x, weights = random((160, 72), dtype), random((6, 40, 72), dtype, seed=1)
    out = device.grouped_linear(x, weights, offsets.repeat(2)[::2], segments=3, out=poisoned((160, 40), x.dtype))
    for weight, rows in zip(weights, map(slice, offsets, offsets[1:]), strict=True):
        assert_same_bits(out[rows], device.linear(x[rows], weight, segments=3))
    assert_same_bits(out[157:], poisoned((3, 40), x.dtype))


def test_no_groups_touch_nothing(device):
    out = poisoned((3, 4), np.float32)
    device.grouped_linear(random((3, 8)), random((0, 4, 8)), np.zeros(1, np.int32), out=out)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("segments", "error", "message"),
    [
        (5, ValueError, "segments is 5, which does not divide the width 12 of x; these would: 1, 2, 3, 4, 6, 12"),
        (0, ValueError, "segments is 0; expected an integer of at least 1"),
        (2.0, TypeError, "segments is 2.0"),
        ([2, 2], TypeError, r"segments is \[2, 2\]"),
    ],
)
def test_bad_segments(segments, error, message):
    x, weight, _ = operands(2, 3, 12)
    with pytest.raises(error, match=message):
        kernels.linear(x, weight, segments=segments)
    with pytest.raises(error, match=message):
        kernels.grouped_linear(x, weight[None], np.array([0, 2], np.int32), segments=segments)


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        *(
            (np.int32(each), ValueError, "start at 0 and rise to at most 4 rows")
            for each in ([1, 2, 4], [0, 3, 2], [0, 2, 5])
        ),
        (np.int64([0, 2, 4]), TypeError, "offsets has dtype int64; expected int32"),
        (np.int32([0, 4]), ValueError, r"offsets has shape \(2,\); expected \(3,\)"),
    ],
)
def test_bad_offsets(offsets, error, message):
    out = poisoned((4, 3), np.float32)
    with pytest.raises(error, match=message):
        kernels.grouped_linear(random((4, 8)), random((2, 3, 8)), offsets, out=out)
    assert np.isnan(out).all()


@pytest.mark.gpus(1)
@pytest.mark.parametrize(("segments", "run"), [(1, 600), (3, 65), (8, 16), (13, 3)])
def test_float32_has_the_bits_of_the_cpu(segments, run):
    x, weight, bias = operands(70, 90, segments * run)
    for rows in (1, 70):
        expected = kernels.linear(x[:rows], weight, bias, segments=segments)
        assert_same_bits(GPU.linear(x[:rows], weight, bias, segments=segments), expected)


@pytest.mark.gpus(1)
@pytest.mark.parametrize(
    ("dtype", "segments", "run"), [("bfloat16", 1, 1000), ("float16", 8, 224), ("bfloat16", 21, 72)]
)
def test_every_tile_of_the_gpu_gives_the_same_bits(dtype, segments, run):
    x, weight, bias = operands(2100, 4200, segments * run, dtype)
    with portable_only():
        whole = GPU.linear(x, weight, bias, segments=segments)
    assert_accurate(whole[-40:], lambda x, w, b: x @ w.T + b, x[-40:], weight, bias)
    for rows, columns in [(2100, 4200), (2100, 700), (250, 4200), (64, 4200), (20, 700), (1, 4200)]:
        assert_same_bits(
            GPU.linear(x[:rows], weight[:columns], bias[:columns], segments=segments), whole[:rows, :columns]
        )


@pytest.mark.gpus(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("offsets", [[9, 2, 4], [0, 300, 2], [0, 2, 1 << 30], [-(1 << 31), -5, 70]], ids=str)
def test_bad_offsets_touch_nothing_outside_the_output_on_a_gpu(dtype, offsets):
    out = poisoned((100, 40), dtype_of(dtype))
    GPU.grouped_linear(random((100, 64), dtype), random((2, 40, 64), dtype), np.int32(offsets), out=out)
    assert_guards_intact(out)


@pytest.mark.parametrize(
    ("arch", "dtype", "rows", "segments", "groups"),
    [
        *(
            ("sm_90", "bfloat16", *call)
            for call in [(1, 1, ()), (4096, 1, ()), (4096, 8, ()), (256, 8, ()), (900, 1, (8,))]
        ),
        *(("sm_80", *call) for call in [("float16", 4096, 8, ()), ("float32", 900, 2, (8,))]),
    ],
)
def test_the_gpu_kernels_compile_without_spills(arch, dtype, rows, segments, groups):
    def operand(*shape, dtype=dtype):
        return Operand("", contiguous_layout(view(np.empty(0), "")[1], shape, NUMBERS[dtype]))

    third = operand(*groups, dtype="int32") if groups else operand(4096)
    arrays = operand(rows, 4096), operand(*groups, 4096, 4096), third, operand(rows, 4096)
    (step,) = gpu.plan_product(arrays, segments, arch, 132).steps
    assert_tuned(compile_for_gpu(step.source, step.arch or arch))
