"""Views of every kind, outputs in place and overlapping, odd shapes, and other libraries' arrays."""

import numpy as np
import pytest
import torch

import allsum.kernels
from tests.kernels.cases import CASES, ELEMENTWISE, ROWS, TOKENS
from tests.kernels.helpers import (
    GPU,
    VIEWS,
    as_tuple,
    assert_accurate,
    assert_guards_intact,
    assert_same_bits,
    laid_out,
    memory_of,
    on_every_device,
    poisoned,
    random,
    to_torch,
)


def as_out(arrays):
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@on_every_device
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["scale", "swiglu_backward", *ROWS, "argmax", "top_p_sample"])
def test_any_view_gives_the_same_bits_and_touches_nothing_else(kernels, name, view):
    case = CASES[name]
    for width in (40, 1025):
        inputs = case.inputs((3, 5, width), "bfloat16")
        expected = as_tuple(case.call(kernels, name, inputs))
        views = [laid_out(view, array) for array in inputs]
        before = [memory_of(array).copy() for array in views]
        outs = [laid_out(view, poisoned(array.shape, array.dtype)) for array in expected]
        results = as_tuple(case.call(kernels, name, views, out=as_out(outs)))
        for result, out, wanted in zip(results, outs, expected, strict=True):
            assert result is out
            assert_same_bits(out, wanted)
            assert_guards_intact(out)
        for array, memory in zip(views, before, strict=True):
            assert_same_bits(memory_of(array), memory)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", [*ROWS, "argmax"])
def test_a_ragged_row_has_the_same_bits_at_every_alignment(name, dtype):
    """These rows end just before, at and after the end of a warp's run, wherever they start."""
    case = CASES[name]
    for width in (2047, 2049, 4095, 4102, 4105, 50257):
        inputs = case.inputs((9, width), dtype)
        expected = as_tuple(case.call(GPU, name, inputs))
        if name in ROWS:
            assert_accurate(expected, case.formula, *inputs)
        for shift in range(1, 8):
            moved = [poisoned(array.shape, array.dtype, shift * array.itemsize) for array in inputs]
            for target, array in zip(moved, inputs, strict=True):
                target[...] = array
            outs = [poisoned(array.shape, array.dtype, 3 * shift % 8 * array.itemsize) for array in expected]
            case.call(GPU, name, moved, out=as_out(outs))
            for out, wanted in zip(outs, expected, strict=True):
                assert_same_bits(out, wanted)
                assert_guards_intact(out)


@on_every_device
@pytest.mark.parametrize("name", ["swiglu", "add_rms_norm", "cross_entropy", "top_p_sample"])
@pytest.mark.parametrize(
    "change",
    [lambda x: np.broadcast_to(x[:1], x.shape), lambda x: x.swapaxes(0, 2).copy().swapaxes(0, 2)],
    ids=["broadcast", "permuted"],
)
def test_operands_may_differ_in_layout(kernels, name, change):
    case = CASES[name]
    first, *others = case.inputs((2, 3, 4, 40), "bfloat16")
    results = as_tuple(case.call(kernels, name, [change(first), *others]))
    for result, expected in zip(
        results, as_tuple(case.call(kernels, name, [change(first).copy(), *others])), strict=True
    ):
        assert_same_bits(result, expected)


@on_every_device
@pytest.mark.parametrize("name", [name for name in ELEMENTWISE | ROWS if name != "cross_entropy"])
@pytest.mark.parametrize("shape", [(3, 40), (3, 50257), (1, 1 << 20)], ids=str)
def test_any_input_of_the_right_shape_can_be_the_output(kernels, name, shape):
    case = CASES[name]
    inputs = case.inputs(shape, "bfloat16")
    expected = as_tuple(case.call(kernels, name, inputs))
    for output, wanted in enumerate(expected):
        for index in [index for index, array in enumerate(inputs) if array.shape == wanted.shape]:
            copies = [array.copy() for array in inputs]
            outs = [copies[index] if slot == output else None for slot in range(len(expected))]
            for result, value in zip(
                as_tuple(case.call(kernels, name, copies, out=as_out(outs))), expected, strict=True
            ):
                assert_same_bits(result, value)


@on_every_device
@pytest.mark.parametrize("name", ["silu", "softmax"])
@pytest.mark.parametrize("shift", [lambda x: x[1:], lambda x: x[:0:-1]], ids=["one row on", "reversed"])
def test_an_output_that_partly_overlaps_its_input_gets_the_right_result(kernels, name, shift):
    memory = random((2001, 512), "bfloat16")
    expected = getattr(kernels, name)(memory[:-1].copy())
    assert_same_bits(getattr(kernels, name)(memory[:-1], out=shift(memory)), expected)


@on_every_device
def test_swiglu_on_the_halves_of_one_array_in_place(kernels):
    both = random((9, 80), "bfloat16")
    gate, up = both[:, :40], both[:, 40:]
    expected = np.concatenate([kernels.swiglu(gate.copy(), up.copy()), up], axis=1)
    kernels.swiglu(gate, up, out=gate)
    assert_same_bits(both, expected)


@on_every_device
@pytest.mark.parametrize("name", CASES)
def test_arrays_with_no_rows_and_with_one_axis(kernels, name):
    case = CASES[name]
    for shape in [(0, 40), (3, 0, 40), (40,)]:
        first, *others = as_tuple(case.call(kernels, name, case.inputs(shape, "bfloat16")))
        assert first.shape == (shape[:-1] if name in ("cross_entropy", *TOKENS) else shape)
        assert np.isfinite(first.astype(np.float32)).all()
        if name == "rms_norm_backward":
            assert others[0].astype(np.float32).any() == (0 not in shape)


@on_every_device
@pytest.mark.parametrize("name", ["swiglu", "softmax", "rms_norm", "rms_norm_backward"])
def test_rows_of_no_elements(kernels, name):
    assert as_tuple(CASES[name].call(kernels, name, CASES[name].inputs((3, 0), "float32")))[0].shape == (3, 0)


@on_every_device
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_arrays_with_no_axis(kernels, name):
    case = CASES[name]
    inputs = case.inputs((1,), "float32")
    results = as_tuple(case.call(kernels, name, [array.reshape(()) for array in inputs]))
    assert_same_bits(results[0], as_tuple(case.call(kernels, name, inputs))[0].reshape(()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
@pytest.mark.parametrize("name", CASES)
def test_tensors_go_in_and_come_out(name, device):
    case = CASES[name]
    inputs = case.inputs((5, 40), "bfloat16")
    results = as_tuple(case.call(allsum.kernels, name, [to_torch(array).to(device) for array in inputs]))
    expected = as_tuple(case.call(allsum.kernels, name, [allsum.to_device(array, device) for array in inputs]))
    for result, wanted in zip(results, expected, strict=True):
        assert (type(result), result.device.type) == (torch.Tensor, device)
        assert str(result.dtype) == f"torch.{wanted.dtype.name}"
        assert result.tolist() == allsum.to_device(wanted, "cpu").astype(np.float64).tolist()
