"""Views, streams and launches on a real GPU."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import allsum
from allsum import kernels
from allsum.runtime.arrays import _between_gpus, new_array, view, wrap_bytes
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import BFLOAT16, FLOAT32
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.libraries import PYTORCH, import_cupy
from allsum.runtime.streams import is_capturing, stream_handle

pytestmark = pytest.mark.gpus(1)

FILL = KernelSource(
    "runtime/numeric.cuh",
    "fill",
    "struct Fill { float* out; float value; };\n"
    "__global__ void fill(Fill f) { f.out[blockIdx.x * blockDim.x + threadIdx.x] = f.value; }",
)


@pytest.fixture
def fill():
    return Launch(load_kernel(FILL, get_gpu(0)), "Pf", grid=2, block=32)


def streams():
    import torch
    from cuda.core import Device

    device = Device(0)
    device.set_current()
    return [None, 0, import_cupy().cuda.Stream(), torch.cuda.Stream(), device.create_stream()]


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_kernel_fills_a_new_array_on_every_kind_of_stream(fill, library):
    import torch

    like = import_cupy().zeros(1) if library == "cupy" else torch.zeros(1, device="cuda")
    _, layout = view(like, "like")
    for value, stream in enumerate(streams()):
        out = new_array(layout, (64,), FLOAT32, stream)
        fill(stream_handle(stream, layout), view(out, "out")[0], value)
        torch.cuda.synchronize()
        assert type(out) is type(like)
        assert out.tolist() == [value] * 64


def test_no_stream_means_the_current_stream_of_the_arrays_library():
    import torch

    cupy = import_cupy()
    with cupy.cuda.Stream() as ours, torch.cuda.stream(theirs := torch.cuda.Stream()):
        assert stream_handle(None, view(cupy.zeros(1), "x")[1]) == ours.ptr
        assert stream_handle(None, view(torch.zeros(1, device="cuda"), "x")[1]) == theirs.cuda_stream


def test_a_thread_with_no_context_can_launch(fill):
    out = import_cupy().zeros(64, "float32")
    thread = threading.Thread(target=fill, args=(0, out.data.ptr, 3.0))
    thread.start()
    thread.join(60)
    assert out.tolist() == [3.0] * 64


def test_a_launch_is_captured_and_replayed(fill):
    cupy = import_cupy()
    with cupy.cuda.Stream() as stream:
        out = cupy.zeros(64, "float32")
        stream.begin_capture()
        assert is_capturing(stream.ptr)
        fill(stream.ptr, out.data.ptr, 5.0)
        graph = stream.end_capture()
        assert not is_capturing(stream.ptr)
        assert not out.any()
        graph.launch()
        assert out.tolist() == [5.0] * 64


def test_a_format_that_does_not_fit_the_struct_is_refused():
    with pytest.raises(allsum.AllsumError, match="takes 16 bytes, not 24"):
        Launch(load_kernel(FILL, get_gpu(0)), "PPP", grid=1, block=1)


@pytest.mark.parametrize("gpu", [0, pytest.param(1, marks=pytest.mark.gpus(2))])
@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)])
def test_other_producers_are_viewed_and_written_in_place(protocol, gpu):
    array, x = (allsum.to_device(np.full((4, 6), value, "float32"), f"cuda:{gpu}")[:, 1::2] for value in (0, 2))
    producer = SimpleNamespace(**{name: getattr(array, name) for name in protocol})
    with import_cupy().cuda.Device(0):
        assert view(producer, "x") == view(array, "x")
        kernels.add(x, x, out=producer)
    assert allsum.to_device(array, "cpu").tolist() == [[4] * 3] * 4


def test_an_empty_producer_has_no_pointer_to_look_up():
    interface = import_cupy().zeros((0, 3), "float32").__cuda_array_interface__
    assert view(SimpleNamespace(__cuda_array_interface__=interface), "x")[1].shape == (0, 3)


def test_a_subclass_of_cupys_array_is_taken_unless_it_has_a_unit():
    cupy = import_cupy()
    array = cupy.zeros(4, "float32")
    assert view(array.view(type=type("Labelled", (cupy.ndarray,), {})), "x") == view(array, "x")
    with pytest.raises(TypeError, match="x is a Length with a unit"):
        view(array.view(type=type("Length", (cupy.ndarray,), {"unit": "m"})), "x")


@pytest.mark.parametrize("target", [0, pytest.param(1, marks=pytest.mark.gpus(2))])
@pytest.mark.parametrize("step", [1, 2])
def test_a_copy_between_gpus_follows_one_write_and_precedes_the_next(target, step):
    """With one GPU, there is one stream, and this shows only that CuPy takes the calls."""
    cuda = import_cupy().cuda
    with cuda.Device(target), cuda.Stream(non_blocking=True), cuda.Device(0), cuda.Stream(non_blocking=True):
        array = import_cupy().zeros(1 << 25, "float32")[::step]
        for _ in range(50):
            array += 1
        moved = _between_gpus(array, 0, target)
        array.fill(-1)
        assert (allsum.to_device(moved, "cpu") == 50).all()
    assert moved.device.id == target


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_to_device_round_trip(dtype):
    host = np.arange(12).reshape(3, 4).astype(dtype.numpy)[:, ::2]
    moved = allsum.to_device(host, "cuda:0")
    assert view(moved, "x")[1].device == "cuda:0"
    assert allsum.to_device(moved, "cuda") is moved
    assert allsum.to_device(moved, "cpu").tobytes() == host.tobytes()


def test_bytes_become_a_tensor_without_a_copy():
    import torch  # which a caller who names its dtypes has done

    memory = import_cupy().zeros(24, "uint8")
    tensor = wrap_bytes(memory, PYTORCH, (3, 4), BFLOAT16)
    assert tensor.dtype == torch.bfloat16
    assert (tensor.data_ptr(), tuple(tensor.shape)) == (memory.data.ptr, (3, 4))
