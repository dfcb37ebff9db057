"""One view of any array: its address and its `Layout`. Nothing below this knows which library made it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from allsum.runtime import call_path, jax_arrays
from allsum.runtime.devices import device_name, get_gpu, on_gpu, parse_device
from allsum.runtime.dtypes import DType, resolve_dtype
from allsum.runtime.foreign import adopt
from allsum.runtime.layout import Layout, raw_elements
from allsum.runtime.libraries import CUPY, NUMPY, PYTORCH, Library, Shape, cupy_dtype, import_cupy
from allsum.runtime.plain import require_plain_subclass, require_plain_tensor
from allsum.runtime.streams import Stream, handle_of

Array: TypeAlias = Any
View: TypeAlias = tuple[int, Layout]

# Takes an array, and what errors call it. The pointer is valid while the caller holds the array.
view: Callable[[Array, str], View] = call_path.view


def _describe(array: Array, name: str) -> View:
    """`view`, for an array that the call path has not learnt to read, and for a layout that it has not met."""
    pointer, layout = _viewer_for(array)(array, name)
    if type(array) in layout.library.plain_types():
        call_path.learn(array, layout.library, layout.dtype)
    return pointer, layout


call_path.set_describer(_describe)


def _viewer_for(array: Array) -> Callable[[Any, str], View]:
    """Only subclasses and foreign arrays are examined at every call for a meaning that their bytes lack."""
    if isinstance(array, np.ndarray):
        return _view_numpy if type(array) is np.ndarray else functools.partial(_view_subclass, _view_numpy, np.ndarray)
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _view_torch
    if (cupy := sys.modules.get("cupy")) and isinstance(array, base := cupy.ndarray):
        return _view_cupy if type(array) is base else functools.partial(_view_subclass, _view_cupy, base)
    return _view_foreign


def _view_numpy(array: Any, name: str) -> View:
    dtype = resolve_dtype(array.dtype, f"the dtype of {name}")
    return array.ctypes.data, Layout(array.shape, array.strides, dtype, None, NUMPY, array.flags.writeable)


def _view_cupy(array: Any, name: str) -> View:
    return array.data.ptr, Layout(array.shape, array.strides, resolve_dtype(array.dtype), array.data.device_id, CUPY)


def _view_subclass(viewer: Callable[[Any, str], View], base: type, array: Any, name: str) -> View:
    require_plain_subclass(array, name, base)
    return viewer(array, name)


def _view_torch(tensor: Any, name: str) -> View:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which this call would drop; pass {name}.detach() or use torch.no_grad()"
        )
    require_plain_tensor(tensor, name)
    layout = _torch_layout(tensor, name)
    try:
        pointer = tensor.data_ptr()
    except RuntimeError as error:
        raise TypeError(f"{name} is not a dense tensor with memory of its own: {error}") from None
    if layout.size and pointer in (0, tensor.storage_offset() * tensor.itemsize):  # its offset from no memory
        raise TypeError(f"{name} is a {type(tensor).__name__} with no memory of its own; expected a plain tensor")
    return pointer, layout


def _torch_layout(tensor: Any, name: str) -> Layout:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; expected the CPU or a CUDA GPU")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{name} is a lazily conjugated or negated view; pass {name}.resolve_conj().resolve_neg()")
    dtype = resolve_dtype(tensor.dtype)
    byte_strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return Layout(tuple(tensor.shape), byte_strides, dtype, tensor.device.index if tensor.is_cuda else None, PYTORCH)


def _view_foreign(array: Any, name: str) -> View:
    if jax_arrays.is_jax(array):
        return jax_arrays.view(array, name)
    pointer, layout = view(adopt(array, name), name)
    if layout.gpu is not None and getattr(array, "__cuda_array_interface__", {"data": (0, False)})["data"][1]:
        layout = Layout(layout.shape, layout.byte_strides, layout.dtype, layout.gpu, CUPY, writable=False)
    return pointer, layout


def new_array(like: Layout, shape: Shape, dtype: DType, stream: Stream = None) -> Array:
    """An uninitialised contiguous array of the library and device of `like`, for use on `stream`."""
    return like.library.empty(shape, dtype, like.gpu, None if stream is None else handle_of(stream))


def require_output(layout: Layout, name: str, shape: Shape, dtype: DType, gpu: int | None) -> None:
    """Refuse an array that cannot take a result of this shape, dtype and device."""
    if layout.dtype is not dtype:
        raise TypeError(f"{name} has dtype {layout.dtype}; expected {dtype}")
    if layout.shape != shape:
        raise ValueError(f"{name} has shape {layout.shape}; expected {shape}")
    if layout.gpu != gpu:
        raise ValueError(f"{name} is on {layout.device}; expected {device_name(gpu)}")
    if not layout.writable:
        raise ValueError(f"{name} is read-only; expected a writable array")
    if layout.repeats_elements():
        raise ValueError(f"{name} has byte strides {layout.byte_strides} that repeat elements; expected distinct ones")


def as_numpy(array: Array, name: str = "array") -> np.ndarray[Any, Any]:
    """A host array of any library as a NumPy array over the same memory."""
    if type(array) is np.ndarray:
        return array
    pointer, layout = view(array, name)
    if layout.gpu is not None:
        raise ValueError(f"{name} is on {layout.device}; expected a host array")
    return raw_elements(pointer, layout, array).view(layout.dtype.numpy)


def as_cupy(x: Array) -> Any:
    """A view of any GPU array, in no order with its producer's stream. Float8 becomes uint8."""
    (pointer, layout), cupy = view(x, "x"), import_cupy()
    memory = cupy.cuda.UnownedMemory(pointer + layout.low, layout.high - layout.low, x, layout.gpu)
    dtype = np.uint8 if layout.dtype.name.startswith("float8") else layout.dtype.numpy
    return cupy.ndarray(layout.shape, dtype, cupy.cuda.MemoryPointer(memory, -layout.low), layout.byte_strides)


def wrap_bytes(memory: Array, library: Library, shape: Shape, dtype: DType) -> Array:
    """Retype a flat NumPy or CuPy array of uint8, uncopied, as an array of `library`."""
    if library is not PYTORCH:
        return memory.view(cupy_dtype(dtype) if library is CUPY else dtype.numpy).reshape(shape)
    torch = sys.modules["torch"]
    if not memory.size:
        return PYTORCH.empty(shape, dtype, view(memory, "memory")[1].gpu, None)
    return torch.from_dlpack(memory).view(getattr(torch, dtype.name)).reshape(shape)


def to_device(x: Array, device: str) -> Array:
    """Return `x` on `device`, which is "cpu", "cuda" or "cuda:N". An array that is already there is not copied.

    PyTorch tensors stay tensors. Other arrays are NumPy arrays on the CPU and CuPy arrays on a GPU.
    """
    gpu = parse_device(device)
    if gpu is not None:
        get_gpu(gpu)
    viewer = _viewer_for(x)
    if viewer is _view_torch:
        require_plain_tensor(x, "x")
        return x.to(device_name(gpu))
    array = adopt(x, "x", may_copy=True) if viewer is _view_foreign else x
    _, layout = view(array, "x")
    if layout.gpu == gpu:
        return array
    cupy = import_cupy()
    if gpu is None:
        assert layout.gpu is not None
        with on_gpu(layout.gpu):
            return cupy.asnumpy(array)
    if layout.gpu is None:
        with on_gpu(gpu):
            return cupy.asarray(array, cupy_dtype(layout.dtype), blocking=True)
    return _between_gpus(array, layout.gpu, gpu)


def _between_gpus(array: Array, source: int, target: int) -> Array:
    """Copy in the order of both GPUs' current streams. CuPy puts the copy on the target's, and orders nothing."""
    cuda = import_cupy().cuda
    with on_gpu(source):
        dense = array.astype(array.dtype, order="C", copy=False)  # `copy` would do this after the event
        written = cuda.get_current_stream().record()
    with on_gpu(target):
        cuda.get_current_stream().wait_event(written)
        moved = dense.copy()
        read = cuda.get_current_stream().record()
    with on_gpu(source):
        cuda.get_current_stream().wait_event(read)  # before anything overwrites `dense`, or the pool reuses it
    return moved
