"""JAX's arrays: read where they lie, and made from the NumPy or CuPy arrays that hold results."""

import sys
from typing import Any

from allsum.runtime.dtypes import NUMBERS
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import CUPY, NUMPY


def is_jax(array: Any) -> bool:
    """Tracers count too."""
    return (jax := sys.modules.get("jax")) is not None and isinstance(array, jax.Array | jax.core.Tracer)


def view(array: Any, name: str) -> tuple[int, Layout]:
    """Waits until JAX has computed the array. DLPack would not, but NumPy takes no bfloat16 through it."""
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name} is a JAX tracer, which has no values yet; call allsum outside jit, grad and vmap")
    if (dtype := NUMBERS.get(str(array.dtype))) is None:
        raise TypeError(f"{name} is a JAX array of {array.dtype}; expected one of {', '.join(NUMBERS)}")
    device, *others = array.devices()
    if others or device.platform not in ("cpu", "gpu"):
        raise ValueError(f"{name} is on {', '.join(map(str, array.devices()))}; expected one CPU or CUDA device")
    pointer = array.block_until_ready().unsafe_buffer_pointer()
    byte_strides, stride = [0] * array.ndim, dtype.itemsize
    for axis in reversed(array.format.layout.major_to_minor):
        byte_strides[axis], stride = stride, stride * array.shape[axis]
    gpu, library = (None, NUMPY) if device.platform == "cpu" else (device.local_hardware_id, CUPY)
    return pointer, Layout(array.shape, tuple(byte_strides), dtype, gpu, library, writable=False)


def wrap(result: Any, like: Any) -> Any:
    """A finished result that nothing else refers to, as a JAX array on the device of `like`."""
    jax, (device,) = sys.modules["jax"], like.devices()
    with jax.enable_x64(True):  # or JAX would narrow a 64-bit result
        if device.platform == "cpu":
            return jax.device_put(result, device)
        if not result.size:
            return jax.numpy.zeros(result.shape, result.dtype, device=device)
        if result.dtype.name == "bfloat16":
            return jax.lax.bitcast_convert_type(jax.numpy.from_dlpack(result.view("uint16")), result.dtype)
        return jax.numpy.from_dlpack(result)
