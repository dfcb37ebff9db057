"""NCCL's C interface, through ctypes. Buffers, streams and communicators are integer addresses.

nccl4py cannot be given a path. It binds the NCCL that is loaded already, such as PyTorch's, whatever
`ALLSUM_NCCL_LIBRARY` names.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from allsum import settings
from allsum.errors import AllsumError
from allsum.runtime.devices import missing_package

DATA_TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "float8_e4m3fn": 10,
    "float8_e5m2": 11,
}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}

WINDOWS_SINCE = (2, 27)
ALL_TO_ALL_SINCE = (2, 28)  # also ncclGather and ncclScatter
SHARED_GPU_SINCE = (2, 30)

IN_PROGRESS = 7  # ncclInProgress, which only a non-blocking communicator answers

_SYMMETRIC_WINDOW = 1
_CONFIG_MAGIC, _CONFIG_VERSION, _UNDEFINED = 0xCAFEBEEF, 21400, -(2**31)


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as of NCCL 2.14. Later versions give the fields past its size their defaults."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int), ("padding", c_int))


_DATA = (c_void_p, c_void_p, c_size_t, c_int)  # send buffer, receive buffer, count, data type
_QUEUE = (c_void_p, c_void_p)  # communicator, stream
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (c_void_p,),
    "ncclGetUniqueId": (c_void_p,),
    "ncclCommInitRankConfig": (c_void_p, c_int, _UniqueId, c_int, c_void_p),
    "ncclCommInitAll": (c_void_p, c_int, c_void_p),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclCommGetAsyncError": (c_void_p, c_void_p),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclMemAlloc": (c_void_p, c_size_t),
    "ncclMemFree": (c_void_p,),
    "ncclCommWindowRegister": (c_void_p, c_void_p, c_size_t, c_void_p, c_int),
    "ncclAllReduce": (*_DATA, c_int, *_QUEUE),  # op
    "ncclReduce": (*_DATA, c_int, c_int, *_QUEUE),  # op, root
    "ncclReduceScatter": (*_DATA, c_int, *_QUEUE),  # op
    "ncclBroadcast": (*_DATA, c_int, *_QUEUE),  # root
    "ncclGather": (*_DATA, c_int, *_QUEUE),  # root
    "ncclScatter": (*_DATA, c_int, *_QUEUE),  # root
    "ncclAllGather": (*_DATA, *_QUEUE),
    "ncclAlltoAll": (*_DATA, *_QUEUE),
    "ncclSend": (c_void_p, c_size_t, c_int, c_int, *_QUEUE),  # buffer, count, data type, peer
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int, *_QUEUE),
}


@functools.cache
def _library() -> ctypes.CDLL:
    if path := settings.nccl_library():
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            raise AllsumError(f"ALLSUM_NCCL_LIBRARY does not load: {error}") from None
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)
    except (ImportError, RuntimeError):
        raise missing_package("NCCL") from None


@functools.cache
def function(name: str) -> Any:
    """A function of nccl.h that raises `AllsumError` on failure. It releases the GIL while it runs."""
    try:
        found = _library()[name]
    except AttributeError:
        raise AllsumError(f"{_library()._name} has no {name}; a later NCCL is needed") from None
    found.argtypes, found.errcheck = _SIGNATURES[name], _raise_on_failure
    return found


def bind(name: str, *arguments: int) -> Callable[[int], None]:
    """A quicker `function(name)` with fixed arguments. It takes the last, its stream, from one thread at a time."""
    *kinds, _ = function(name).argtypes
    bare, stream = _library()[name], c_void_p()
    prepared = functools.partial(bare, *(kind(value) for kind, value in zip(kinds, arguments, strict=True)), stream)

    def run(handle: int) -> None:
        stream.value = handle
        if status := prepared():
            _raise_on_failure(status, bare, arguments)

    return run


def _raise_on_failure(status: Any, called: Any, arguments: Any) -> Any:
    if status and status != IN_PROGRESS:
        raise AllsumError(f"{called.__name__} failed: {describe_status(status)}")


def status_of(communicator: int) -> int:
    """0, `IN_PROGRESS` or an error. Like any call on a communicator, it must not run beside another."""
    status = c_int()
    function("ncclCommGetAsyncError")(communicator, ctypes.byref(status))
    return status.value


def describe_status(status: int) -> str:
    library = _library()
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    texts = library.ncclGetErrorString(status), library.ncclGetLastError(None)
    return ". ".join(text.decode().strip() for text in texts if text)


def version() -> tuple[int, int, int]:
    code = c_int()
    function("ncclGetVersion")(ctypes.byref(code))
    return code.value // 10000, code.value // 100 % 100, code.value % 100


def unique_id() -> bytes:
    identity = _UniqueId()
    function("ncclGetUniqueId")(ctypes.byref(identity))
    return bytes(identity)


def init_rank(identity: bytes, size: int, rank: int, blocking: bool = True) -> int:
    """Join a communicator, on the calling thread's current GPU.

    Without `blocking`, this and every later call on it go on in a thread of NCCL's while `status_of` is `IN_PROGRESS`.
    """
    communicator, unique = c_void_p(), _UniqueId.from_buffer_copy(identity)
    config = _Config(ctypes.sizeof(_Config), _CONFIG_MAGIC, _CONFIG_VERSION, blocking, _UNDEFINED)
    function("ncclCommInitRankConfig")(ctypes.byref(communicator), size, unique, rank, ctypes.byref(config))
    return communicator.value or 0


def init_all(gpus: Sequence[int]) -> list[int]:
    """Every rank of a communicator in this process, with rank `i` on `gpus[i]`."""
    communicators = (c_void_p * len(gpus))()
    function("ncclCommInitAll")(communicators, len(gpus), (c_int * len(gpus))(*gpus))
    return list(communicators)


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Calls inside start together when the block ends, so one thread can make them for several ranks."""
    function("ncclGroupStart")()
    try:
        yield
    finally:
        function("ncclGroupEnd")()


def allocate(nbytes: int) -> int:
    """Memory on the current GPU that can become a window. Free it with `ncclMemFree`."""
    pointer = c_void_p()
    function("ncclMemAlloc")(ctypes.byref(pointer), nbytes)
    return pointer.value or 0


def register_windows(buffers: Sequence[tuple[int, int]], nbytes: int) -> None:
    """Make one symmetric window of a (communicator, pointer) for each local rank, until the communicators end."""
    windows = [c_void_p() for _ in buffers]  # written when the group ends
    with group():
        for (communicator, pointer), window in zip(buffers, windows, strict=True):
            function("ncclCommWindowRegister")(communicator, pointer, nbytes, ctypes.byref(window), _SYMMETRIC_WINDOW)
