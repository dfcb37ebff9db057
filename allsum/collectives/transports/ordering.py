"""Keep one communicator's GPU calls in order when they come on different streams, and wait for them."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from allsum.errors import AllsumError
from allsum.runtime.devices import Gpu, call, driver, driver_library, error_name
from allsum.runtime.libraries import Library
from allsum.runtime.streams import Stream, is_capturing

_DEFAULT_STREAMS = (0, 1)  # they last as long as the context
_SPIN_SECONDS, _NAP_SECONDS = 0.002, 0.0001
_NOT_READY, _RELAXED_CAPTURE = 600, 2  # CUDA_ERROR_NOT_READY, CU_STREAM_CAPTURE_MODE_RELAXED


def new_event() -> Any:
    return call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)


def join(waiter: int, awaited: int, event: Any) -> None:
    """Make later work on `waiter` follow all that is now on `awaited`."""
    call("cuEventRecord", event, awaited)
    call("cuStreamWaitEvent", waiter, event, 0)


def _capture_id(stream: int) -> int:
    return int(call("cuStreamGetCaptureInfo", stream)[1]) if is_capturing(stream) else 0


class _Held(NamedTuple):
    handle: int
    owner: object  # keeps the handle valid


class StreamOrder:
    """Calls on one stream need nothing, so an event is recorded only when the stream changes.

    That needs the old stream to exist still. A bare handle promises no such thing, so it gets an event after each call.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.settled: int | None = None  # the stream on which a call can go with no more ado
        self._gpu = gpu
        self._held: dict[bool, _Held] = {}  # the last eager stream, and the last that was capturing
        self._bare_capture_id: int | None = None
        self._libraries: set[Library] = set()
        with gpu.current():
            self._event, self._bare_event = new_event(), new_event()

    def run(self, handle: int, stream: Stream, library: Library, launch: Callable[[], object]) -> None:
        """Call `launch`, whose work on `handle` then follows all earlier calls."""
        self._libraries.add(library)
        with self._gpu.current():
            capture_id = _capture_id(handle)
            # A graph cannot wait for work outside it, nor the reverse.
            for held in self._held.values():
                if held.handle != handle and _capture_id(held.handle) == capture_id:
                    join(handle, held.handle, self._event)
            if self._bare_capture_id == capture_id:
                call("cuStreamWaitEvent", handle, self._bare_event, 0)
            launch()
            self.settled = None
            if type(stream) is int and handle not in _DEFAULT_STREAMS:
                call("cuEventRecord", self._bare_event, handle)
                self._bare_capture_id = capture_id
                return
        owner = library.current_stream(self._gpu.index) if stream is None else stream
        self._held[capture_id != 0] = _Held(handle, owner)
        self.settled = None if capture_id else handle

    def wait(self) -> None:
        """Wait for the streams that calls used, and for the current ones, on which graphs are replayed.

        It polls, so that Ctrl-C works.
        """
        handles = {held.handle for held in self._held.values()}
        handles |= {library.current_handle(self._gpu.index) for library in self._libraries}
        with self._gpu.current():
            for handle in handles:
                if not is_capturing(handle):
                    _poll(driver().cuStreamQuery, handle)
            if self._bare_capture_id == 0:
                _poll(driver().cuEventQuery, self._bare_event)

    def close(self) -> None:
        self._held.clear()
        call("cuEventDestroy", self._event)
        call("cuEventDestroy", self._bare_event)


class Bookmark:
    """Shows another thread whether the GPU has got past the last call.

    That thread cannot ask the stream itself, since a query breaks any capture that has begun on it meanwhile.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, library = gpu, driver_library()
        with gpu.current():
            self._event = ctypes.c_void_p(int(new_event()))
        self._stream, self._capture = ctypes.c_void_p(), ctypes.c_int()
        self._find_capture = functools.partial(library.cuStreamIsCapturing, self._stream, ctypes.byref(self._capture))
        self._record = functools.partial(library.cuEventRecord, self._event, self._stream)

    def place(self, stream: int) -> bool:
        """After all that is now on `stream`, from one thread at a time. Returns False if that goes into a graph."""
        self._stream.value = stream
        if stream and not self._find_capture() and self._capture.value:
            return False
        if self._record():
            with self._gpu.current():
                call("cuEventRecord", self._event.value, stream)
        return True

    def is_ahead(self) -> bool:
        """It relaxes the calling thread's capture mode, or the query would break another thread's capture."""
        library = driver_library()
        library.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
        with self._gpu.current():
            return library.cuEventQuery(self._event) == _NOT_READY

    def close(self) -> None:
        call("cuEventDestroy", self._event.value)


def _poll(query: Callable[[Any], tuple[Any]], subject: Any) -> None:
    start = time.monotonic()
    while (status := query(subject)[0]) == driver().CUresult.CUDA_ERROR_NOT_READY:
        if time.monotonic() - start > _SPIN_SECONDS:
            time.sleep(_NAP_SECONDS)
    if status:
        raise AllsumError(f"work on the GPU failed with {error_name(status)}")
