"""Keep one communicator's GPU calls in the order of the host, whatever their streams and graphs, and wait for them."""

import collections
import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from allsum.runtime import call_path
from allsum.runtime.devices import Gpu, call, driver, driver_library, raise_failure

_SPIN_SECONDS, _NAP_SECONDS = 0.002, 0.0001
_NOT_READY, _RELAXED_CAPTURE, _WAIT_EXTERNAL = 600, 2, 1  # of CUresult, CUstreamCaptureMode and CUevent_wait_flags
_SET_DEPENDENCIES = 1  # of CUstreamUpdateCaptureDependencies_flags
_HIGHEST_PRIORITY = -100  # the driver raises it to the highest that there is
_MOST_CAPTURES = 64  # nothing tells when a capture ends, so the oldest are taken to have


def new_event() -> int:
    return int(call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING))


def new_stream(urgent: bool = False) -> int:
    """A stream of the current GPU that does not synchronize with the default one. An urgent one's blocks go first."""
    flags = driver().CUstream_flags.CU_STREAM_NON_BLOCKING
    return int(call("cuStreamCreateWithPriority", flags, _HIGHEST_PRIORITY if urgent else 0))


def join(gpu: Gpu, waiter: int, awaited: int, event: int) -> None:
    """Make later work on `waiter` follow all that is now on `awaited`."""
    call_path.join_streams(int(gpu.context), waiter, awaited, event)


def _call_by_symbol(symbol: str, *arguments: Any) -> None:
    """For the functions whose arguments differ between the bindings of CUDA 12 and 13."""
    if status := getattr(driver_library(), symbol)(*arguments):
        raise_failure(symbol, status)


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Outside this block, a query of an event or an allocation breaks a capture, even on another thread."""
    exchange, mode = driver_library().cuThreadExchangeStreamCaptureMode, c_int(_RELAXED_CAPTURE)
    exchange(byref(mode))
    try:
        yield
    finally:
        exchange(byref(mode))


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


def capture_id(stream: int) -> int:
    """Of a stream that is being captured. No two captures of a process have the same."""
    return _capture_info(stream)[0]


def embed(graph: int, stream: int) -> None:
    """Make a copy of `graph` the next work of a stream that is being captured."""
    (_, parent, nodes), node = _capture_info(stream), c_void_p()
    _call_by_symbol("cuGraphAddChildGraphNode", byref(node), parent, nodes, c_size_t(len(nodes)), c_void_p(graph))
    _call_by_symbol("cuStreamUpdateCaptureDependencies", c_void_p(stream), byref(node), c_size_t(1), _SET_DEPENDENCIES)


class StreamOrder(call_path.StreamOrder):
    """One event follows the latest call. Each eager call and each graph waits for it first, and records it last."""

    def __init__(self, gpu: Gpu, prologue: Callable[[int], object] | None = None) -> None:
        """`prologue` adds work to each graph, between its wait and its first call."""
        self._gpu, self._prologue = gpu, prologue
        self._captures: collections.OrderedDict[int, _Capture] = collections.OrderedDict()
        with gpu.current():
            self._event = c_void_p(event := new_event())
        super().__init__(int(gpu.context), event)

    def capture(self, stream: int, launch: Callable[[int], object]) -> None:
        with self._gpu.current():
            number, graph, _ = _capture_info(stream)
            if number not in self._captures:
                self._captures[number] = _Capture(graph, self._event, stream)
                if self._prologue:
                    self._prologue(stream)
            self._captures.move_to_end(number)
            if len(self._captures) > _MOST_CAPTURES:
                self._captures.popitem(last=False)
            self._captures[number].run(stream, launch)

    def wait(self, unless: Callable[[], object] = bool) -> None:
        """Wait for all calls and replays so far. It polls, so that Ctrl-C works."""
        start, library = time.monotonic(), driver_library()
        with beside_captures():
            while (status := library.cuEventQuery(self._event)) == _NOT_READY:
                if time.monotonic() - start > _SPIN_SECONDS:
                    if unless():
                        return
                    time.sleep(_NAP_SECONDS)
        if status:
            raise_failure("work on the GPU", status)

    def is_pending(self) -> bool:
        """Whether any call or replay has yet to finish. Any thread may ask."""
        with beside_captures(), self._gpu.current():
            return driver_library().cuEventQuery(self._event) == _NOT_READY

    def close(self) -> None:
        call("cuEventDestroy", self._event.value)
