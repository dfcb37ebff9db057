"""The streams and graphs through which a schedule reaches the GPU."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable
from typing import Any

from allsum.errors import AllsumError
from allsum.runtime import call_path
from allsum.runtime.devices import Gpu, call, driver, driver_library, raise_failure
from allsum.runtime.ordering import embed, new_event, new_stream

Enqueue = Callable[[int], object]  # takes the stream's handle


class Fragment:
    """Captured work. Call it with a stream that is being captured, to add a copy of it there."""

    def __init__(self, gpu: Gpu, graph: Any) -> None:
        self.graph = graph
        self.close = weakref.finalize(self, _destroy, gpu, "cuGraphDestroy", graph)
        self.close.atexit = False

    def __call__(self, stream: int) -> None:
        embed(int(self.graph), stream)


class Graph:
    """Call it with a stream."""

    def __init__(self, gpu: Gpu, executable: Any) -> None:
        self._gpu, self._context, self._executable = gpu, int(gpu.context), ctypes.c_void_p(int(executable))
        self._current, self._library = ctypes.c_void_p(), driver_library()
        self.close = weakref.finalize(self, _destroy, gpu, "cuGraphExecDestroy", executable)
        self.close.atexit = False

    def __call__(self, stream: int) -> None:
        self._library.cuCtxGetCurrent(ctypes.byref(self._current))
        if self._current.value != self._context:
            with self._gpu.current():
                return self(stream)
        if status := self._library.cuGraphLaunch(self._executable, ctypes.c_void_p(stream)):
            raise_failure("launching a graph", status)


class Streams:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._context = gpu, int(gpu.context)
        self._graphs = weakref.WeakSet[Graph | Fragment]()
        with gpu.current():
            flags, (_, highest) = driver().CUstream_flags.CU_STREAM_NON_BLOCKING, call("cuCtxGetStreamPriorityRange")
            # For eager calls, the caller's graphs and ours. A stream that has joined a capture takes no other work.
            self._sides = [int(call("cuStreamCreateWithPriority", flags, highest)) for _ in range(3)]
            self._recording, self._event = new_stream(), new_event()

    def fork(self, enqueue: Enqueue, stream: int) -> None:
        """Run work after all that is on `stream`, and beside what follows up to `join`."""
        side = self._sides[call_path.is_capturing(stream) + (stream == self._recording)]
        call_path.join_streams(self._context, side, stream, self._event)
        enqueue(side)
        call_path.record_event(self._context, self._event, side)

    def join(self, stream: int) -> None:
        call_path.wait_event(self._context, self._event, stream)

    def capture(self, enqueue: Enqueue) -> Fragment:
        with self._gpu.current():
            call("cuStreamBeginCapture", self._recording, driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                enqueue(self._recording)
            except BaseException:
                with contextlib.suppress(AllsumError):
                    call("cuGraphDestroy", call("cuStreamEndCapture", self._recording))
                raise
            self._graphs.add(fragment := Fragment(self._gpu, call("cuStreamEndCapture", self._recording)))
        return fragment

    def record(self, enqueue: Enqueue) -> Graph:
        with contextlib.closing(self.capture(enqueue)) as whole, self._gpu.current():
            self._graphs.add(graph := Graph(self._gpu, call("cuGraphInstantiate", whole.graph, 0)))
        return graph

    def close(self) -> None:
        for graph in list(self._graphs):
            graph.close()
        with contextlib.suppress(AllsumError), self._gpu.current():
            for stream in (*self._sides, self._recording):
                call("cuStreamDestroy", stream)
            call("cuEventDestroy", self._event)


def _destroy(gpu: Gpu, function: str, handle: Any) -> None:
    """The driver waits for launches that are under way."""
    with contextlib.suppress(AllsumError), gpu.current():
        call(function, handle)
