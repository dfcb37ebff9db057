"""Memory that lasts for the work of one call, also in a CUDA graph."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

from allsum.runtime.arrays import Array
from allsum.runtime.devices import call, get_gpu
from allsum.runtime.dtypes import UINT8, DType
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import CUPY, Shape, import_cupy
from allsum.runtime.streams import is_capturing

_thread = threading.local()


@contextlib.contextmanager
def private_pool() -> Iterator[Any]:
    """CuPy arrays and temporaries made in the block come from a new pool. Keep it as long as their graph."""
    cupy = import_cupy()
    pool = cupy.cuda.MemoryPool()
    _thread.has_private_pool = True
    try:
        with cupy.cuda.using_allocator(pool.malloc):
            yield pool
    finally:
        _thread.has_private_pool = False


@contextlib.contextmanager
def temporary(like: Layout, shape: Shape, dtype: DType, stream: int | None) -> Iterator[Array]:
    """An array of the library and device of `like`, for the work that the block puts on `stream`."""
    library, gpu = like.library, like.gpu
    if gpu is None or stream is None:
        yield library.empty(shape, dtype, None, None)
    elif library is CUPY and is_capturing(stream) and not getattr(_thread, "has_private_pool", False):
        # CuPy's pool would hand the memory out again while the graph still writes to it. This way the graph owns it.
        cupy, nbytes = import_cupy(), max(math.prod(shape) * dtype.itemsize, 1)
        with get_gpu(gpu).current():
            pointer = call("cuMemAllocAsync", nbytes, stream)
            try:
                memory = cupy.cuda.UnownedMemory(int(pointer), nbytes, None, gpu)
                yield cupy.ndarray(shape, dtype.numpy, cupy.cuda.MemoryPointer(memory, 0))
            finally:
                call("cuMemFreeAsync", pointer, stream)
    else:
        held = library.empty(shape, dtype, gpu, None if stream == library.current_handle(gpu) else stream)
        yield held  # the name keeps it from its pool until the block ends, even if the caller drops it


@contextlib.contextmanager
def scratch(like: Layout, nbytes: int, stream: int) -> Iterator[int]:
    """The address of so many temporary bytes."""
    with temporary(like, (nbytes,), UINT8, stream) as memory:
        yield like.library.address(memory)
