"""The CUDA driver and its GPUs. CUDA loads at the first call that needs it."""

import contextlib
import ctypes
import functools
import platform
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from allsum.errors import AllsumError, CudaNotAvailableError

OLDEST_CAPABILITY = (7, 0)  # scoped loads, stores and fences
OLDEST_DRIVER = (12, 1)  # more than 4 KiB of a kernel's parameters

_OUT_OF_MEMORY = 2  # of CUresult


@functools.cache
def driver_library() -> ctypes.CDLL:
    """The driver itself, for the few calls that are made on every launch or without the CUDA packages."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise CudaNotAvailableError("CUDA not available: no NVIDIA driver (libcuda.so.1) is installed") from None


def error_name(status: int) -> str:
    name = ctypes.c_char_p()
    driver_library().cuGetErrorName(int(status), ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {int(status)}"


class OutOfMemoryError(AllsumError):
    """The driver is out of memory, or of channels."""


def raise_failure(what: str, status: int) -> NoReturn:
    raise (OutOfMemoryError if status == _OUT_OF_MEMORY else AllsumError)(f"{what} failed with {error_name(status)}")


def _count_gpus() -> int:
    library, count = driver_library(), ctypes.c_int()
    if status := library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        raise CudaNotAvailableError(f"CUDA not available: the driver offers no GPU ({error_name(status)})")
    return count.value


def gpu_count() -> int:
    """How many GPUs the driver shows to this process, whether or not the CUDA packages are installed."""
    try:
        return _count_gpus()
    except CudaNotAvailableError:
        return 0


def driver_version() -> tuple[int, int]:
    version = ctypes.c_int()
    driver_library().cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def missing_package(package: str) -> CudaNotAvailableError:
    extra = "cu13"
    with contextlib.suppress(CudaNotAvailableError):
        extra = "cu13" if driver_version() >= (13, 0) else "cu12"
    return CudaNotAvailableError(f"CUDA not available: {package} is missing. Install the extra: allsum[{extra}]")


@functools.cache
def driver() -> Any:
    """The module `cuda.bindings.driver`, started."""
    _count_gpus()
    if driver_version() < OLDEST_DRIVER:
        found, needed = (".".join(map(str, version)) for version in (driver_version(), OLDEST_DRIVER))
        raise CudaNotAvailableError(f"CUDA not available: the driver is for CUDA {found}, and allsum needs {needed}")
    try:
        from cuda.bindings import driver as bindings
    except ImportError:
        raise missing_package("cuda-bindings") from None
    return bindings


def call(function: str, *arguments: Any) -> Any:
    """Call the driver, raise on failure, and return nothing, its one result or a tuple of them."""
    status, *results = getattr(driver(), function)(*arguments)
    if status:
        raise_failure(function, status)
    return tuple(results) if len(results) > 1 else results[0] if results else None


@dataclass(frozen=True, eq=False)
class Gpu:
    index: int
    name: str
    uuid: str  # a MIG slice has its own
    bus_id: str  # its PCI address, which slices share
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which CuPy and PyTorch use too."""
        return call("cuDevicePrimaryCtxRetain", self.index)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's GPU for the block."""
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")


def gpu_attribute(index: int, name: str) -> int:
    return call("cuDeviceGetAttribute", getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), index)


def _uuid_of(index: int) -> str:
    """By its symbol, since the bindings of CUDA 12 give this name to the older call, which all slices answer alike."""
    raw = ctypes.create_string_buffer(16)
    if status := driver_library().cuDeviceGetUuid_v2(raw, index):
        raise_failure("cuDeviceGetUuid_v2", status)
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


@functools.cache
def get_gpu(index: int) -> Gpu:
    if index >= (count := _count_gpus()):
        raise CudaNotAvailableError(f"CUDA not available: cuda:{index} was asked for, and {count} GPUs are visible")
    attribute = functools.partial(gpu_attribute, index)
    gpu = Gpu(
        index=index,
        name=call("cuDeviceGetName", 256, index).partition(b"\0")[0].decode(),
        uuid=_uuid_of(index),
        bus_id=call("cuDeviceGetPCIBusId", 32, index).partition(b"\0")[0].decode(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
    )
    if gpu.capability < OLDEST_CAPABILITY:
        raise CudaNotAvailableError(f"CUDA not available: {gpu.name} is {gpu.arch}, and allsum needs sm_70 or later")
    return gpu


def on_gpu(index: int) -> contextlib.AbstractContextManager[None]:
    """CuPy and PyTorch follow it. In a thread with no context, their own guards would open one on GPU 0."""
    return get_gpu(index).current()


def parse_device(device: object, argument: str = "device") -> int | None:
    """Turn "cuda:N" into N, "cuda" into 0 and "cpu" into None. It needs no GPU."""
    match = re.fullmatch(r"cpu|(cuda)(?::([0-9]+))?", str(device).strip().lower())
    if not match:
        raise ValueError(f"{argument} is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    return int(match[2] or 0) if match[1] else None


def processor_name() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()


def device_name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"
