"""Load a compiled kernel onto a GPU and launch it with little host time.

Every kernel takes one struct by value, which Python packs with a `struct` format. A launch is prepared once; a call
then packs the struct and makes one driver call, from the compiled call path.
"""

import ctypes
import functools
import struct
import threading
from dataclasses import dataclass
from typing import Any

from allsum.errors import AllsumError
from allsum.runtime import call_path
from allsum.runtime.compiler import KernelSource, compile_for_capability, compile_for_gpu
from allsum.runtime.devices import Gpu, call, driver, driver_library
from allsum.runtime.ordering import beside_captures

Dimensions = int | tuple[int, ...]

# Loading a kernel waits for those that run, and meanwhile keeps other threads from launching. So hold this to launch
# kernels that wait for each other.
LOADING = threading.Lock()

_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute: an id and a 64-byte union
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6
_DEFAULT_SHARED_BYTES = 48 << 10
_PORTABLE_CLUSTER_BLOCKS = 8


@dataclass(eq=False)
class Kernel:
    source: KernelSource
    gpu: Gpu
    function: Any
    parameter_bytes: int

    def raise_limit(self, attribute: str, value: int) -> None:
        """Raise a `CU_FUNC_ATTRIBUTE_*`. It never falls, since other launches of this kernel rely on it."""
        name = getattr(driver().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
        with self.gpu.current():
            if call("cuFuncGetAttribute", name, self.function) < value:
                call("cuFuncSetAttribute", self.function, name, value)

    def resident_blocks(self, threads: int, shared_bytes: int = 0) -> int:
        """How many blocks the whole GPU holds at once."""
        self.raise_limit("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes)
        with self.gpu.current():
            blocks = call("cuOccupancyMaxActiveBlocksPerMultiprocessor", self.function, threads, shared_bytes)
        return blocks * self.gpu.multiprocessors

    def resident_clusters(self, threads: int, cluster: int) -> int:
        """How many clusters of `cluster` blocks the whole GPU holds at once; 0 if it cannot run one."""
        if cluster > _PORTABLE_CLUSTER_BLOCKS:
            self.raise_limit("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        attribute = _ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)
        config, count = _Config(_three(cluster), _three(threads), 0, None, attribute, 1), ctypes.c_int()
        with self.gpu.current():
            arguments = ctypes.byref(count), ctypes.c_void_p(int(self.function)), ctypes.byref(config)
            return 0 if driver_library().cuOccupancyMaxActiveClusters(*arguments) else count.value


@functools.cache
def load_kernel(source: KernelSource, gpu: Gpu, arch: str | None = None) -> Kernel:
    """Compile `source` or find it in the cache, and load it. `arch` may be a variant of the GPU's, such as "sm_90a"."""
    binary = (
        compile_for_gpu(source, arch) if arch and arch != gpu.arch else compile_for_capability(source, gpu.capability)
    )
    with LOADING, beside_captures(), gpu.current():
        function = call("cuModuleGetFunction", call("cuModuleLoadData", binary.code), binary.symbol.encode())
    return Kernel(source, gpu, function, binary.parameter_bytes)


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_char_p),
        ("attribute_count", ctypes.c_uint),
    )


def _three(dimensions: Dimensions) -> tuple[int, ...]:
    return (*((dimensions,) if isinstance(dimensions, int) else dimensions), 1, 1)[:3]


class Launch(call_path.Launch):
    """A kernel with its grid. Call it with a stream handle and the fields of the kernel's struct, from any thread.

    `parameters` is the struct's format in native alignment, such as "PPqf". With `overlap`, the kernel may start
    before the previous one on its stream ends, and must run `griddepcontrol.wait` before it touches memory.
    """

    def __init__(
        self,
        kernel: Kernel,
        parameters: str,
        grid: Dimensions,
        block: Dimensions,
        *,
        shared_bytes: int = 0,
        cluster: int = 1,
        overlap: bool = False,
    ) -> None:
        packer = struct.Struct(parameters)
        if not 0 <= kernel.parameter_bytes - packer.size < 64:  # C++ pads the end to the struct's alignment
            raise AllsumError(f"{kernel.source.expression} takes {kernel.parameter_bytes} bytes, not {packer.size}")
        attributes = []
        if shared_bytes > _DEFAULT_SHARED_BYTES // 2:  # static shared memory counts against the default too
            kernel.raise_limit("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes)
        if cluster > _PORTABLE_CLUSTER_BLOCKS:
            kernel.raise_limit("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        if cluster > 1:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1))
        if overlap and kernel.gpu.capability >= (9, 0):
            attributes.append(_ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0))
        self.kernel = kernel
        pack = struct.Struct(f"{parameters}{kernel.parameter_bytes - packer.size}x").pack
        what, context, function = f"launching {kernel.source.expression}", int(kernel.gpu.context), int(kernel.function)
        super().__init__(what, context, function, _three(grid), _three(block), shared_bytes, b"".join(attributes), pack)
