"""What differs between NumPy, CuPy and PyTorch once an array is described: making one, and the current stream."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from allsum.runtime.devices import device_name, driver, missing_package, on_gpu
from allsum.runtime.dtypes import DType

Shape = tuple[int, ...]


@functools.cache
def import_cupy() -> Any:
    driver()
    try:
        import cupy
    except ImportError:
        raise missing_package("CuPy") from None
    return cupy


def cupy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype.name.startswith("float8"):
        raise TypeError(f"CuPy has no {dtype}; use PyTorch tensors for float8 on the GPU")
    return dtype.numpy


@dataclass(frozen=True)
class _StreamHandle:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Constructor(NamedTuple):
    """The quickest way to an empty array, for the call path: `make(shape, dtype)` or `make(shape, strides, dtype)`."""

    make: Callable[..., Any]
    dtype: Any
    takes_strides: bool = False  # in elements
    current_gpu: Callable[[], int] | None = None  # where it would put the array, which must be the next
    gpu: int | None = None


class Library:
    """NumPy, and the base of the libraries that have streams."""

    name = "NumPy"

    def plain_types(self) -> tuple[type, ...]:
        """Those whose headers the call path can read."""
        return (np.ndarray,)

    def empty(self, shape: Shape, dtype: DType, gpu: int | None, stream: int | None) -> Any:
        """A contiguous array. Pools reuse memory by stream, so a `stream` that is not the current one is named."""
        return np.empty(shape, dtype.numpy)

    def allocator(self, shape: Shape, dtype: DType, gpu: int | None) -> Callable[[], Any]:
        """`empty` for the current stream, prepared once for a plan that calls it often."""
        return functools.partial(np.empty, shape, dtype.numpy)

    def constructor(self, dtype: DType, gpu: int | None) -> Constructor:
        return Constructor(np.empty, dtype.numpy)

    def address(self, array: Any) -> int:
        """The pointer of an array that `empty` made. It costs a fraction of a `view`."""
        return array.ctypes.data

    def on_stream(self, gpu: Any, stream: Any) -> contextlib.AbstractContextManager[Any]:
        """A context in which the library's own work goes to this GPU and this stream's handle."""
        return contextlib.nullcontext()

    def current_stream(self, gpu: int) -> Any:
        """The library's own stream object."""
        raise NotImplementedError

    def current_handle(self, gpu: int) -> int:
        raise NotImplementedError

    def stream_reader(self, gpu: int) -> Callable[[], Any]:
        """`current_handle` for the call path. It may instead return an object whose `ptr` is that."""
        return functools.partial(self.current_handle, gpu)


class _CuPy(Library):
    name = "CuPy"

    def plain_types(self) -> tuple[type, ...]:
        return (import_cupy().ndarray,)

    def stream_reader(self, gpu: int) -> Callable[[], Any]:
        return functools.partial(import_cupy().cuda.get_current_stream, gpu)

    def allocator(self, shape: Shape, dtype: DType, gpu: int | None) -> Callable[[], Any]:
        make, theirs, _, current_gpu, _ = self.constructor(dtype, gpu)
        assert current_gpu
        return lambda: make(shape, theirs) if current_gpu() == gpu else self.empty(shape, dtype, gpu, None)

    def constructor(self, dtype: DType, gpu: int | None) -> Constructor:
        return Constructor(import_cupy().ndarray, cupy_dtype(dtype), False, import_cupy().cuda.runtime.getDevice, gpu)

    def empty(self, shape: Shape, dtype: DType, gpu: int | None, stream: int | None) -> Any:
        cupy = import_cupy()
        if stream is None and gpu == cupy.cuda.runtime.getDevice():
            return cupy.ndarray(shape, cupy_dtype(dtype))
        with self.on_stream(gpu, stream):
            return cupy.ndarray(shape, cupy_dtype(dtype))

    def address(self, array: Any) -> int:
        return array.data.ptr

    @contextlib.contextmanager
    def on_stream(self, gpu: Any, stream: Any) -> Iterator[None]:
        cuda = import_cupy().cuda
        with on_gpu(gpu):
            current = stream is None or stream == self.current_handle(gpu)
            with contextlib.nullcontext() if current else cuda.Stream.from_external(_StreamHandle(stream)):
                yield

    def current_stream(self, gpu: int) -> Any:
        return import_cupy().cuda.get_current_stream(gpu)

    def current_handle(self, gpu: int) -> int:
        return import_cupy().cuda.get_current_stream(gpu).ptr


class _PyTorch(Library):
    name = "PyTorch"

    def plain_types(self) -> tuple[type, ...]:
        torch = sys.modules["torch"]
        return (torch.Tensor, torch.nn.Parameter) if hasattr(torch.Tensor, "__dlpack_c_exchange_api__") else ()

    def stream_reader(self, gpu: int) -> Callable[[], Any]:
        return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, gpu)

    def constructor(self, dtype: DType, gpu: int | None) -> Constructor:
        # What PyTorch's own generated code calls. It skips the dispatcher, which takes as long as the allocation.
        torch = sys.modules["torch"]
        makers, theirs = torch._C._dynamo.guards, getattr(torch, dtype.name)
        if gpu is None:
            return Constructor(makers._empty_strided_cpu, theirs, takes_strides=True)
        return Constructor(makers._empty_strided_cuda, theirs, True, torch._C._cuda_getDevice, gpu)

    def empty(self, shape: Shape, dtype: DType, gpu: int | None, stream: int | None) -> Any:
        torch = sys.modules["torch"]
        if stream is None or gpu is None or stream == self.current_handle(gpu):
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu" if gpu is None else gpu)
        with self.on_stream(gpu, stream):
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device=device_name(gpu))

    def on_stream(self, gpu: Any, stream: Any) -> contextlib.AbstractContextManager[Any]:
        is_current = gpu is None or stream == self.current_handle(gpu)
        return contextlib.nullcontext() if is_current else self._on_other_stream(gpu, stream)

    @contextlib.contextmanager
    def _on_other_stream(self, gpu: int, stream: int) -> Iterator[None]:
        cuda = sys.modules["torch"].cuda
        with on_gpu(gpu), cuda.stream(cuda.ExternalStream(stream, gpu) if stream else cuda.default_stream(gpu)):
            yield

    def allocator(self, shape: Shape, dtype: DType, gpu: int | None) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        make, theirs, _, current_gpu, _ = self.constructor(dtype, gpu)
        here = functools.partial(make, shape, torch.empty(shape, device="meta").stride(), theirs)
        if current_gpu is None:
            return here
        return lambda: here() if current_gpu() == gpu else self.empty(shape, dtype, gpu, None)

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def current_stream(self, gpu: int) -> Any:
        return sys.modules["torch"].cuda.current_stream(gpu)

    def current_handle(self, gpu: int) -> int:
        # What PyTorch's own generated code calls: building a Stream object takes as long as a launch.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu)


NUMPY, CUPY, PYTORCH = Library(), _CuPy(), _PyTorch()
