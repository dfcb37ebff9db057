"""Calls that do not block. On the host they run on background threads, and on a GPU on a stream of high priority."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from allsum.collectives.health.state import State
from allsum.errors import AllsumError
from allsum.runtime import call_path
from allsum.runtime.call_path import PreparedCall
from allsum.runtime.devices import Gpu, call, driver, get_gpu
from allsum.runtime.ordering import new_event
from allsum.runtime.streams import Stream

Finish = Callable[[Any, Stream], Any]  # from a call's results, ready on this stream, to what the user gets

_NAP_SECONDS = 0.0001


class Work:
    """A call made with `async_op=True`. Its arrays belong to it until `wait` returns."""

    __slots__ = ("_finish", "_result")

    _finish: Finish | None
    _result: Any

    def wait(self, *, stream: Stream = None) -> Any:
        """Return the call's result, or raise its error. On a GPU only the current stream waits, or else `stream`."""
        self._await(stream)
        if self._finish:
            self._result, self._finish = self._finish(self._result, stream), None
        return self._result

    def done(self) -> bool:
        """Whether the call has ended, well or not. `wait` tells which."""
        raise NotImplementedError

    def _await(self, stream: Stream) -> None:
        raise NotImplementedError


class _HostWork(Work):
    __slots__ = ("_error", "_owner", "_prepared", "_state", "ended")

    def __init__(self, state: State, prepared: PreparedCall, finish: Finish | None, owner: object) -> None:
        self._state, self._prepared, self._finish, self._owner = state, prepared, finish, owner
        self._error: BaseException | None = None
        self.ended = threading.Event()

    def run(self) -> None:
        try:
            self._result = self._prepared.run(None)
            # After a failure the owner stays, since closing would report an error that `wait` may yet raise.
            self._owner = None
        except BaseException as error:
            self._error = error.with_traceback(None) if isinstance(error, AllsumError) else error
        del self._prepared
        self.ended.set()

    def done(self) -> bool:
        return self.ended.is_set()

    def _await(self, stream: Stream) -> None:
        self.ended.wait()
        if self._error:
            if not self._state.closed:
                self._state.check()  # so that the communicator knows that its error has reached the user
            raise self._error


class _GpuWork(Work):
    __slots__ = ("_current_stream", "_origin", "_side", "captured", "event")

    def __init__(self, side: "_SideStreams", prepared: PreparedCall, stream: Stream, finish: Finish | None) -> None:
        self._side, self._finish, self.event = side, finish, 0
        self._current_stream = prepared.plan().current_stream
        self._origin = origin = call_path.stream_handle(stream, self._current_stream)
        self.captured = call_path.is_capturing(origin)
        self.event = event = side.take_event()
        own = side.for_graphs if self.captured else side.eager
        call_path.join_streams(side.context, own, origin, event)
        try:
            self._result = prepared.run(own)
        finally:
            call_path.record_event(side.context, event, own)
            side.running[self] = prepared

    def __del__(self) -> None:
        if self.event:
            self._side.free_events.append(self.event)

    def done(self) -> bool:
        if self.captured:
            raise AllsumError(
                "this call is part of a CUDA graph, and runs only when that does; use wait() in the capture"
            )
        if self._side.closed or call_path.is_event_done(self._side.context, self.event):
            self._side.running.pop(self, None)
            return True
        return False

    def _await(self, stream: Stream) -> None:
        side = self._side
        if side.closed:
            if side.state.error:
                raise side.state.error
            return
        waiter = call_path.stream_handle(stream, self._current_stream)
        if not self.captured or call_path.is_capturing(side.for_graphs):
            call_path.wait_event(side.context, self.event, waiter)
        if waiter == self._origin:  # allocators reuse memory in the order of that stream
            side.running.pop(self, None)
        side.state.check()


class _SideStreams:
    """A communicator's streams for asynchronous calls, and the arrays that those may still be using."""

    def __init__(self, state: State, gpu: Gpu) -> None:
        self.state, self._gpu, self.context, self.closed = state, gpu, int(gpu.context), False
        self.running: dict[_GpuWork, PreparedCall] = {}  # the oldest first
        self.free_events: list[int] = []
        self._events: list[int] = []
        with gpu.current():
            flags, (_, highest) = driver().CUstream_flags.CU_STREAM_NON_BLOCKING, call("cuCtxGetStreamPriorityRange")
            # A stream that has joined a capture takes no other work until that ends.
            self.eager, self.for_graphs = (int(call("cuStreamCreateWithPriority", flags, highest)) for _ in range(2))

    def take_event(self) -> int:
        with contextlib.suppress(IndexError):
            return self.free_events.pop()
        with self._gpu.current():
            self._events.append(event := new_event())
        return event

    def release_ended(self) -> None:
        """Let go of the arrays of calls that nobody has waited for."""
        while work := next(iter(self.running), None):
            if not (not call_path.is_capturing(self.for_graphs) if work.captured else work.done()):
                return
            self.running.pop(work, None)

    def finish(self) -> None:
        for work in list(self.running):
            while not (work.captured or work.done()):
                time.sleep(_NAP_SECONDS)
        self.release_ended()

    def close(self) -> None:
        with contextlib.suppress(AllsumError), self._gpu.current():
            self.finish()
            self.closed = True
            for stream in (self.eager, self.for_graphs):
                call("cuStreamDestroy", stream)
            for event in self._events:
                call("cuEventDestroy", event)
        self.closed = True
        self.running.clear()


class AsyncCalls:
    """Host calls that need the same resources form a queue, which has a thread for as long as it is not empty."""

    def __init__(self, state: State, gpu: int | None) -> None:
        self._state, self._gpu, self._lock = state, gpu, threading.RLock()
        self._queues: dict[tuple[int, ...], collections.deque[_HostWork]] = {}
        self._side: _SideStreams | None = None

    def start(self, prepared: PreparedCall, stream: Stream, finish: Finish | None, owner: object) -> Work:
        """A pending host call keeps `owner`, its communicator, from being closed as unused."""
        if self._gpu is None or prepared.plan().current_stream is None:
            return self._start_on_host(prepared, _HostWork(self._state, prepared, finish, owner))
        side = self._side or self._open_streams(self._gpu)
        if side.running:
            side.release_ended()
        return _GpuWork(side, prepared, stream, finish)

    def finish_on_host(self) -> None:
        """Wait for the host calls that have been started so far."""
        if not self._queues or self._state.closed:
            return
        if self._state.is_nested():
            self._state.refuse_nested()
        with self._lock:
            latest = [queue[-1] for queue in self._queues.values()]
        for work in latest:
            work.ended.wait()

    def finish_on_gpu(self) -> None:
        if self._side:
            self._side.finish()

    def close(self) -> None:
        side, self._side = self._side, None
        if side:
            side.close()

    def _open_streams(self, gpu: int) -> _SideStreams:
        self._state.check()
        with self._lock:
            self._side = self._side or _SideStreams(self._state, get_gpu(gpu))
            return self._side

    def _start_on_host(self, prepared: PreparedCall, work: _HostWork) -> Work:
        self._state.check()
        if self._state.is_nested():
            self._state.refuse_nested()
        resources = prepared.plan().resources
        with self._lock:  # so that a queue has the order of its reservations
            try:
                prepared.reserve()
                if queue := self._queues.get(resources):
                    queue.append(work)
                else:
                    queue = collections.deque([work])
                    threading.Thread(
                        target=self._serve, args=[resources, queue], name="allsum-work", daemon=True
                    ).start()
                    self._queues[resources] = queue
            except BaseException as error:
                prepared.cancel()
                self._state.interrupted(error)
        return work

    def _serve(self, resources: tuple[int, ...], queue: collections.deque[_HostWork]) -> None:
        while True:
            queue[0].run()
            with self._lock:
                queue.popleft()
                if not queue:
                    self._queues.pop(resources, None)
                    return
