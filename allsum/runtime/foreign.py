"""Take the arrays of other libraries, through DLPack or the CUDA array interface, as NumPy or CuPy arrays."""

import contextlib
from typing import Any

import numpy as np

from allsum.runtime.devices import on_gpu
from allsum.runtime.libraries import import_cupy
from allsum.runtime.plain import require_unqualified

_DLPACK_CUDA_DEVICES = (2, 13)  # device memory, managed memory


def adopt(array: Any, name: str, *, may_copy: bool = False) -> Any:
    """The producer's own memory, on its own device. CuPy orders it after the producer's stream."""
    if isinstance(array, np.number | np.bool):
        return np.frombuffer(array, array.dtype).reshape(())
    require_unqualified(array, name)
    if hasattr(array, "__dlpack_device__"):
        return _from_dlpack(array, name, may_copy)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_cuda_array_interface(array, name)
    raise TypeError(f"{name} is a {type(array).__name__}; expected a NumPy, CuPy, PyTorch or DLPack array")


def _from_dlpack(array: Any, name: str, may_copy: bool) -> Any:
    library = import_cupy() if array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES else np
    try:
        return library.from_dlpack(array, copy=None if may_copy else False)
    except TypeError:  # a producer from before DLPack 1.0, which brought both the keyword and the leave to copy
        return library.from_dlpack(array)
    except BufferError as error:
        raise TypeError(f"{name} is a {type(array).__name__} that cannot share its memory: {error}") from None


def _from_cuda_array_interface(array: Any, name: str) -> Any:
    cupy, interface = import_cupy(), array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a {type(array).__name__} with a mask, which this call would drop")
    pointer, _ = interface["data"]
    gpu = cupy.cuda.runtime.pointerGetAttributes(pointer).device if pointer else -1  # negative if no GPU owns it
    # With another GPU current, `asarray` would copy the array there, and wait for that GPU's default stream.
    with on_gpu(gpu) if gpu >= 0 else contextlib.nullcontext():
        return cupy.asarray(array)
