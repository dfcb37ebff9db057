"""A prepared call, and the only cache of them. csrc/plans.hpp finds and runs what this module describes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from allsum import settings
from allsum.collectives.algorithms.selection import KernelLaunch
from allsum.collectives.health.state import COLLECTIVES_TURN, State
from allsum.collectives.memory.segments import Segment
from allsum.collectives.requests import Access, Container, Request, Transfer, World
from allsum.runtime import call_path
from allsum.runtime.arrays import Array, View, new_array
from allsum.runtime.devices import device_name
from allsum.runtime.launch import Launch
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import Constructor, Shape
from allsum.runtime.ordering import StreamOrder
from allsum.runtime.streams import Stream

# An operation's planner, then its options. The planner takes the cache, the arrays, the `Access` of peers to each,
# and those options. It raises for a bad argument.
Call = tuple[Any, ...]


@dataclass(frozen=True)
class Kernel:
    """A loaded kernel. The call path puts each call's addresses and lengths into its parameters."""

    packed: KernelLaunch
    host_function: int | None = None
    withdraw: Callable[[int, int], None] | None = None  # takes the output's bounds, after a failure on the host
    launch: Launch | None = None  # with `order`, all that a call outside a graph needs
    order: StreamOrder | None = None
    enqueue: Callable[[int, bytes, int], object] | None = None  # for any other: takes blocks, parameters and stream


@dataclass(frozen=True)
class AnyLength:
    """A plan with this serves contiguous arrays of any shape, whose input has a size in this range."""

    least_bytes: int = 1
    most_bytes: int = 1 << 62
    splits: int = 1  # the input's rows, over this and times the next, are the result's
    joins: int = 1
    signature_head: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Plan:
    """One call with all checking and choosing done. It has `kernel`, `run`, `steps` or `missing`.

    A plan with a kernel or steps serves arrays of the same layouts at any addresses that are aligned and overlap alike.
    One with `run` serves only the addresses that it was made for.
    """

    algorithm: str = ""
    transport: str = ""
    description: object = None  # for the flight recorder, as its `str`. None if there is nothing to note
    collective: bool = True
    resources: tuple[int, ...] = COLLECTIVES_TURN
    current_stream: Callable[[], Any] | None = None  # a library's `stream_reader`, on a GPU
    kernel: Kernel | None = None
    earlier_kernels: tuple[Kernel, ...] = ()  # of a call that does not fit in one kernel's parameters
    run: Callable[[Any], object] | None = None  # takes the stream's handle, or None on the host
    steps: Callable[..., Any] | None = None  # as `run`, with the arrays too. It notes the call, and returns its results
    then: Callable[[Stream, tuple[Array, ...]], object] | None = None  # follows it, with the call's stream and arrays
    outputs: tuple[int, ...] = ()  # the arrays that the call returns
    inputs: int = 1  # how many of a collective's first arrays make its size, in the totals and in a trace
    any_length: AnyLength | None = None
    missing: tuple[tuple[int, Shape], ...] = ()  # outputs to allocate, after which another plan is looked up
    allocate: Callable[[Shape, Stream], Array] | None = None
    constructor: Constructor | None = None  # a quicker way, for the current stream

    @classmethod
    def allocating(cls, like: Layout, shapes: dict[int, Shape], any_length: AnyLength | None = None) -> "Plan":
        def allocate(shape: Shape, stream: Stream) -> Array:
            return new_array(like, shape, like.dtype, stream)

        constructor = like.library.constructor(like.dtype, like.gpu)
        return cls(missing=tuple(shapes.items()), allocate=allocate, constructor=constructor, any_length=any_length)


class Transport(Protocol):
    """How bytes travel between ranks."""

    name: str
    stopped: int  # 0, or the address of a word that tells kernels beside an engine to write no output

    def collective(self, request: Request, x: View, out: View, access: Access, indices: tuple[int, int]) -> Plan:
        """`indices` say where the two arrays stand among the call's."""

    def container(self, container: Container, like: View) -> Plan:
        """`like` is any array of the parts' library and device."""

    def exchange(self, transfers: Sequence[Transfer]) -> Plan: ...

    def shared_bytes(self, call: str, nbytes: int) -> Array:
        """Collective: a flat array of uint8 that peers can address."""

    def segments(self) -> tuple[Segment, ...]:
        """The memory that holds such arrays."""

    def synchronize(self) -> None:
        """Wait for the calls that have been enqueued."""

    def finish(self) -> None:
        """Wait for all that may touch the peers' memory, then let go of it. This precedes hanging up."""

    def close(self) -> None:
        """Free this rank's own memory. This follows hanging up."""


class PlanCache(call_path.PlanCache):
    def __init__(self, state: State, transports: dict[int | None, Transport]) -> None:
        """`transports` are keyed by the GPU whose arrays they carry."""
        super().__init__(state)
        self.state, self.world, self._transports = state, World(state.rank, state.size), transports
        self.scratches: dict[object, Any] = {}  # memory that the plans of an operation share

    def make(self, call: Call, arrays: tuple[Array, ...], access: tuple[int, ...]) -> Plan:
        planner, *options = call
        plan: Plan = planner(self, arrays, access, *options)
        if self.state.with_stamps and plan.run and plan.current_stream and plan.description:
            plan = dataclasses.replace(plan, run=self.state.with_stamps(plan.run))
        return _in_nvtx_range(plan) if plan.current_stream and not plan.steps and settings.nvtx() else plan

    def transport_for(self, layout: Layout, name: str) -> Transport:
        self.state.check()
        if layout.gpu not in self._transports:
            devices = " or ".join(map(device_name, self._transports))
            raise ValueError(f"{name} is on {layout.device}; this communicator takes arrays on {devices}")
        return self._transports[layout.gpu]


class BoundPlan:
    """Call it to repeat the collective. It returns what the method would, and keeps its arrays alive.

    It looks at the arrays on each call, since one may have been given other memory.
    """

    __slots__ = ("_arrays", "_owner", "_run", "_stream", "algorithm", "transport")

    def __init__(
        self, plan: Plan, owner: object, run: Callable[..., Any], stream: Stream, arrays: tuple[Array, ...]
    ) -> None:
        """`run` takes a stream and the arrays."""
        self.algorithm, self.transport = plan.algorithm, plan.transport
        self._run, self._owner, self._stream, self._arrays = run, owner, stream, arrays

    def __call__(self, *, stream: Stream = None) -> Array:
        """Run on `stream`, or else on the plan's own, or else on the current one."""
        return self._run(self._stream if stream is None else stream, *self._arrays)


def _in_nvtx_range(plan: Plan) -> Plan:
    from cupy.cuda import nvtx

    def around(function: Any, *arguments: Any) -> None:
        nvtx.RangePush(f"allsum {plan.description}")
        try:
            function(*arguments)
        finally:
            nvtx.RangePop()

    if plan.kernel is None:
        return dataclasses.replace(plan, run=functools.partial(around, plan.run))
    kernel = dataclasses.replace(plan.kernel, launch=None, enqueue=functools.partial(around, plan.kernel.enqueue))
    return dataclasses.replace(plan, kernel=kernel, any_length=None)  # the label names the length
