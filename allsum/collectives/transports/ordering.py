"""Keep one communicator's GPU calls in the order of the host, whatever their streams and graphs, and wait for them."""

import collections
import ctypes
import functools
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from allsum.errors import AllsumError
from allsum.runtime.devices import Gpu, call, driver, driver_library, error_name
from allsum.runtime.streams import is_capturing

_SPIN_SECONDS, _NAP_SECONDS = 0.002, 0.0001
_NOT_READY, _RELAXED_CAPTURE, _WAIT_EXTERNAL = 600, 2, 1  # of CUresult, CUstreamCaptureMode and CUevent_wait_flags
_MOST_CAPTURES = 64  # nothing tells when a capture ends, so the oldest are taken to have


def new_event() -> Any:
    return call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)


def join(waiter: int, awaited: int, event: Any) -> None:
    """Make later work on `waiter` follow all that is now on `awaited`."""
    call("cuEventRecord", event, awaited)
    call("cuStreamWaitEvent", waiter, event, 0)


def _call_by_symbol(symbol: str, *arguments: Any) -> None:
    """For the functions whose arguments differ between the bindings of CUDA 12 and 13."""
    if status := getattr(driver_library(), symbol)(*arguments):
        raise AllsumError(f"{symbol} failed with {error_name(status)}")


class _Capture:
    """The calls in one graph. They follow a node that waits for the event, and precede one that records it.

    A pair of nodes around each call would keep consecutive kernels from overlapping.
    """

    def __init__(self, graph: c_void_p, event: c_void_p, stream: int) -> None:
        self._graph, self._record, self._stream = graph, c_void_p(), stream
        self._tail: Any = ()  # the nodes that end the last call
        _call_by_symbol("cuStreamWaitEvent", c_void_p(stream), event, _WAIT_EXTERNAL)
        _call_by_symbol("cuGraphAddEventRecordNode", byref(self._record), graph, None, c_size_t(0), event)

    def run(self, stream: int, launch: Callable[[int], object]) -> None:
        if stream != self._stream:
            tail = self._tail, c_size_t(len(self._tail))
            _call_by_symbol("cuStreamUpdateCaptureDependencies", c_void_p(stream), *tail, 0)
        launch(stream)
        self._link_tail("cuGraphRemoveDependencies")
        self._stream, self._tail = stream, _capture_info(stream)[2]
        self._link_tail("cuGraphAddDependencies")

    def _link_tail(self, symbol: str) -> None:
        for node in self._tail:
            _call_by_symbol(symbol, self._graph, byref(c_void_p(node)), byref(self._record), c_size_t(1))


def _capture_info(stream: int) -> tuple[int, c_void_p, Any]:
    """The capture's id, its graph, and the nodes that the stream's next work will follow."""
    status, number, graph, nodes, count = c_int(), c_uint64(), c_void_p(), ctypes.POINTER(c_void_p)(), c_size_t()
    _call_by_symbol("cuStreamGetCaptureInfo_v2", c_void_p(stream), *map(byref, (status, number, graph, nodes, count)))
    return number.value, graph, (c_void_p * count.value)(*nodes[: count.value])


class StreamOrder:
    """One event follows the latest call. Each eager call and each graph waits for it first, and records it last."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream: int | None = None  # of the latest call, as long as no graph can have come after it
        self._captures: collections.OrderedDict[int, _Capture] = collections.OrderedDict()
        with gpu.current():
            self._event = c_void_p(int(new_event()))

    def run(self, stream: int, launch: Callable[[int], object]) -> None:
        """Call `launch`, whose work on `stream` then follows all earlier calls and replays."""
        if is_capturing(stream):
            with self._gpu.current():
                return self._capture(stream).run(stream, launch)
        if stream != self._stream:
            with self._gpu.current():
                call("cuStreamWaitEvent", stream, self._event.value, 0)
            self._stream = None if self._captures else stream
        launch(stream)
        if driver_library().cuEventRecord(self._event, c_void_p(stream)):
            with self._gpu.current():
                call("cuEventRecord", self._event.value, stream)

    def wait(self) -> None:
        """It polls, so that Ctrl-C works."""
        start, library, mode = time.monotonic(), driver_library(), c_int(_RELAXED_CAPTURE)
        library.cuThreadExchangeStreamCaptureMode(byref(mode))  # or the query would break a capture
        try:
            while (status := library.cuEventQuery(self._event)) == _NOT_READY:
                if time.monotonic() - start > _SPIN_SECONDS:
                    time.sleep(_NAP_SECONDS)
        finally:
            library.cuThreadExchangeStreamCaptureMode(byref(mode))
        if status:
            raise AllsumError(f"work on the GPU failed with {error_name(status)}")

    def close(self) -> None:
        call("cuEventDestroy", self._event.value)

    def _capture(self, stream: int) -> _Capture:
        number, graph, _ = _capture_info(stream)
        if number not in self._captures:
            self._stream, self._captures[number] = None, _Capture(graph, self._event, stream)
        self._captures.move_to_end(number)
        if len(self._captures) > _MOST_CAPTURES:
            self._captures.popitem(last=False)
        return self._captures[number]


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
