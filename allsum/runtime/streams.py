"""Any library's stream as a driver handle."""

from typing import Any, TypeAlias

from allsum.runtime import call_path
from allsum.runtime.layout import Layout

Stream: TypeAlias = Any  # None, an integer handle, or a CuPy, PyTorch or cuda.core stream

is_capturing = call_path.is_capturing


def handle_of(stream: Stream) -> int:
    if type(stream) is int and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream is {stream!r}; expected a CuPy, PyTorch or cuda.core stream, or an integer handle")


def stream_handle(stream: Stream, layout: Layout) -> int:
    """The handle of `stream`, or of the current stream of the library that made this GPU array."""
    if stream is None:
        return layout.library.current_handle(layout.gpu)  # type: ignore[arg-type]
    return handle_of(stream)
