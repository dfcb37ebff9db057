"""An operation that is several kernels or collectives, with work between them. To its user it is one call."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from allsum.collectives.ops.basic import Collective
from allsum.collectives.plan import Call, Plan, PlanCache
from allsum.collectives.requests import PATTERNS, Access
from allsum.collectives.signature import Signature
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.runtime.arrays import Array, as_cupy, as_numpy, view
from allsum.runtime.devices import Gpu, driver, get_gpu
from allsum.runtime.dtypes import DType
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import CUPY, Shape
from allsum.runtime.ordering import beside_captures, join, new_event, new_stream
from allsum.runtime.streams import is_capturing
from allsum.runtime.temporaries import temporary


class SideStream:
    """For transfers beside a call's own kernels. Its blocks go first."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        with beside_captures(), gpu.current():
            self.handle, self._event = new_stream(urgent=True), new_event()
        weakref.finalize(self, driver().cuStreamDestroy, self.handle).atexit = False
        weakref.finalize(self, driver().cuEventDestroy, self._event).atexit = False

    def order(self, waiter: int, awaited: int) -> None:
        join(self._gpu, waiter, awaited, self._event)


class Steps:
    """Entering notes the call. The peers then count on all of it, so any error fails the communicator.

    Each collective carries the operation's signature, and takes the path that its transport has for any other.
    """

    def __init__(self, cache: PlanCache, signature: Signature, x: Layout, stream: int | None) -> None:
        self._cache, self.signature, self.like, self.stream = cache, signature, x, stream
        self.state = cache.state
        self.transport, self._serial, self._replays = cache.transport_for(x, "x"), 0, 0
        self._captured, self._cleanup = stream is not None and is_capturing(stream), contextlib.ExitStack()

    def __enter__(self) -> Self:
        state, nbytes = self.state, self.like.nbytes
        self._serial = state.enter(self.transport.name, self.signature, True, nbytes, self._captured)
        if self._captured and self.stream is not None:
            has_kernel = isinstance(self.transport, PeerMemoryTransport)
            self._replays = state.count_replays(self.signature.operation, nbytes, self.stream, has_kernel)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._cleanup.close()
        if error is not None:
            self.state.interrupted(error)

    def temporary(self, shape: Shape, dtype: DType) -> Array:
        """It lasts until the call ends."""
        return self._cleanup.enter_context(temporary(self.like, shape, dtype, self.stream))

    def side_stream(self) -> SideStream:
        """One that has joined a capture takes no other work until that ends, so captures have their own."""
        assert self.like.gpu is not None
        scratches, key = self._cache.scratches, (SideStream, self._captured)
        return scratches.get(key) or scratches.setdefault(key, SideStream(get_gpu(self.like.gpu)))

    def launch(self, call: Call, *arrays: Array, stream: int | None = None) -> None:
        replays, self._replays = self._replays, 0
        self._cache.run_step(self._serial, replays, call, self.stream if stream is None else stream, *arrays)

    def run(self, name: str, x: Array, out: Array, sent: Any = None, received: Any = None, stream: Any = None) -> None:
        """A collective along axis 0, with these counts of rows. One that reduces is a sum."""
        self.launch((_plan_step, self.signature, name, sent, received), x, out, stream=stream)

    def read(self, array: Array) -> Any:
        """As NumPy's, once the collectives so far have ended. It raises their error."""
        if self.stream is None:
            return as_numpy(array)
        self.transport.synchronize()
        self.state.check()
        with CUPY.on_stream(self.like.gpu, self.stream):
            return as_cupy(array).get()


def plan(cache: PlanCache, x: Layout, steps: Callable[[int | None, tuple[Array, ...]], Any]) -> Plan:
    stream = None if x.gpu is None else x.library.stream_reader(x.gpu)
    return Plan("steps", cache.transport_for(x, "x").name, current_stream=stream, steps=steps)


def _plan_step(
    cache: PlanCache, arrays: tuple[Array, Array], access: object, signature: Signature, name: str, *counts: Any
) -> Plan:
    pattern, x, out = PATTERNS[name], view(arrays[0], "x"), view(arrays[1], "out")
    op = "sum" if pattern.reduces else None
    request = Collective(cache.world, pattern, None, op, None, 0, 0, *counts).request(x[1])
    request = dataclasses.replace(request, signature=signature._replace(op=op), scales=False)
    return cache.transport_for(x[1], "x").collective(request, x, out, Access.PRIVATE, (0, 1))
