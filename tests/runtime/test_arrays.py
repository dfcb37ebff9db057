import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import allsum
from allsum.runtime.arrays import as_numpy, view
from allsum.runtime.dtypes import BFLOAT16, resolve_dtype
from allsum.runtime.layout import overlaps, same_elements

BASE = np.arange(4 * 5 * 6, dtype="int32").reshape(4, 5, 6)
VIEWS = st.builds(
    lambda order, index: BASE.transpose(order)[(*index, ...)],
    st.permutations(range(3)),
    arrays.basic_indices((4, 4, 4), allow_ellipsis=False).map(
        lambda index: index if type(index) is tuple else (index,)
    ),
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(VIEWS, VIEWS)
def test_a_view_agrees_with_numpy(first, second):
    pointer, layout = view(first, "first")
    assert (pointer, layout.shape, layout.contiguous) == (first.ctypes.data, first.shape, first.flags.c_contiguous)
    assert not layout.repeats_elements()
    if first.size:
        assert (pointer + layout.low, pointer + layout.high) == np.lib.array_utils.byte_bounds(first)
    assert overlaps(pointer, layout, *view(second, "second")) == bool(set(first.flat) & set(second.flat))
    if same_elements(pointer, layout, *view(second, "second")) and first.size and second.size:
        assert list(first.flat) == list(second.flat)


def test_equal_layouts_are_one_object():
    assert view(np.zeros((2, 3)), "a")[1] is view(np.ones((2, 3)), "b")[1]


def test_a_tensor_is_seen_as_numpy_without_a_copy():
    import torch

    tensor = torch.zeros(3, 2, dtype=torch.bfloat16).T
    as_numpy(tensor)[1, 2] = 1.5
    assert (tensor[1, 2].item(), view(tensor, "x")[1].dtype, view(tensor, "x")[1].strides) == (1.5, BFLOAT16, (1, 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda torch: torch.ones(2, requires_grad=True), "x requires a gradient"),
        (lambda torch: torch.ones(2, dtype=torch.complex64).conj(), "x is a lazily conjugated"),
        (lambda torch: torch.ones(2, device="meta"), "x is on meta"),
        (lambda torch: torch._to_functional_tensor(torch.ones(2)), "x is a Tensor with no memory"),
    ],
)
def test_tensors_whose_memory_is_not_their_value_are_refused(make, message):
    import torch

    with pytest.raises((TypeError, ValueError), match=message):
        view(make(torch), "x")


def test_every_spelling_of_a_dtype_is_one_object():
    import torch

    assert len({resolve_dtype(name) for name in ("float32", "f4", np.float32, np.dtype("<f4"), torch.float32)}) == 1
    assert resolve_dtype(">f4").kind == "opaque"


def test_to_device_keeps_an_array_that_is_already_there_and_refuses_what_it_cannot_reach():
    assert allsum.to_device(BASE, "cpu") is BASE
    with pytest.raises(ValueError, match="device is 'tpu'"):
        allsum.to_device(BASE, "tpu")
    with pytest.raises(allsum.CudaNotAvailableError, match=r"^CUDA not available"):
        allsum.to_device(BASE, "cuda:99")
