"""The communicator: one rank's handle on a group of ranks."""

import contextlib
import functools
import math
import numbers
import pickle
import weakref
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

from allsum import settings
from allsum.collectives import adapters, lifetime
from allsum.collectives.array_calls import ArrayCalls
from allsum.collectives.bootstrap.healing import no_launcher_replaces
from allsum.collectives.bootstrap.joining import join_subgroup
from allsum.collectives.bootstrap.membership import Membership
from allsum.collectives.bootstrap.shrink import shrink
from allsum.collectives.control import plain_data
from allsum.collectives.control.base import pickled
from allsum.collectives.health.replay_counts import ReplayCounts
from allsum.collectives.health.state import WHOLE_TURN
from allsum.collectives.health.stats import Stats
from allsum.collectives.health.tracing import trace
from allsum.collectives.ops import basic
from allsum.collectives.ops.check_same import CheckSame
from allsum.collectives.plan import BoundPlan, Call
from allsum.collectives.requests import whole_number
from allsum.collectives.work import Work
from allsum.errors import AllsumError, RankError
from allsum.runtime import call_path
from allsum.runtime.arrays import Array, view, wrap_bytes
from allsum.runtime.devices import device_name, get_gpu
from allsum.runtime.dtypes import is_torch_dtype, resolve_dtype
from allsum.runtime.libraries import CUPY, NUMPY, PYTORCH, cupy_dtype
from allsum.runtime.streams import Stream, handle_of

PLANNABLE = tuple(name for name in vars(ArrayCalls) if not name.startswith("_"))


def resolve_timeout(timeout: Any, name: str = "timeout") -> float:
    if timeout is None:
        return settings.timeout_seconds()
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"{name} is {timeout!r}; expected a number of seconds")
    if not float(timeout) > 0:
        raise ValueError(f"{name} is {timeout!r}; expected a positive number of seconds")
    return float(timeout)


class Communicator(ArrayCalls):
    """Made by `init`, `spawn`, `split`, `shrink` and `heal`. All ranks must make the same calls in the same order."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._state, self._control = membership, membership.state, membership.control
        self._plans, self._run = membership.plans, membership.plans.run
        gpu = None if membership.group.gpu is None else get_gpu(membership.group.gpu)
        self._check_same, self._replays = CheckSame(self._plans, self._control, gpu), gpu and ReplayCounts(gpu)
        membership.closers.callback(self._check_same.close)
        if self._replays:
            self._state.count_replays = self._replays.add
            membership.closers.callback(self._replays.close)
        trace(self._state, gpu, membership.closers)
        self._table_for_capture: Callable[[int, int], int] | None = None
        lifetime.opened(membership)
        when_dropped = weakref.finalize(self, lifetime.close_dropped, membership)
        when_dropped.atexit = False
        membership.closers.callback(when_dropped.detach)  # Python discards a Ctrl-C that lands in a finalizer

    @property
    def rank(self) -> int:
        return self._state.rank

    @property
    def size(self) -> int:
        return self._state.size

    @property
    def local_rank(self) -> int:
        """The rank among this communicator's ranks on this machine."""
        return self._membership.neighbours.index(self.rank)

    @property
    def local_size(self) -> int:
        return len(self._membership.neighbours)

    @property
    def world_ranks(self) -> list[int]:
        """The job's rank of each member."""
        return list(self._state.members)

    @property
    def new_ranks(self) -> list[int]:
        """The ranks that joined this communicator as replacements, and so lack what the others hold."""
        return list(self._membership.new_ranks)

    @property
    def device(self) -> str:
        return device_name(self._membership.group.gpu)

    def barrier(self) -> None:
        """Return once every rank has entered the barrier. It does not wait for work on the GPU."""
        self._on_host("barrier")

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Return the root's picklable `obj` on every rank."""
        root = self._plans.world.peer(root, "root")
        payloads = self._on_host(f"broadcast_object, root {root}", pickled(obj) if self.rank == root else b"")
        return obj if self.rank == root else pickle.loads(payloads[root])

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return every rank's picklable `obj`, in rank order."""
        return list(map(pickle.loads, self._on_host("all_gather_object", pickled(obj))))

    def check_same(self, x: Any, *, stream: Stream = None) -> None:
        """Collective: raise `MismatchError` unless an array, or a container of them, has the same bits on all ranks.

        The error names the ranks that differ from the majority. Only checksums travel, and the communicator lives on.
        """
        self._check_same(x, stream)

    def stats(self) -> Stats:
        """This rank's totals so far. It waits for no call, so `synchronize` first to count those still on the GPU."""
        waited, replayed = self._state.waited_seconds(), self._replays.totals() if self._replays else ()
        return Stats.of([*self._state.totals(), *replayed], (float(waited[rank]) for rank in range(self.size)))

    def empty(self, shape: Any, dtype: Any) -> Array:
        """Collective: an uninitialised array that peers address directly, which makes it the fastest operand.

        It is a PyTorch tensor for a PyTorch dtype, and otherwise NumPy on the CPU and CuPy on a GPU. It stays valid
        while referenced. Once it is not, the next `empty` or `close` frees it.
        """
        lengths = tuple(whole_number(length, "shape") for length in (shape if hasattr(shape, "__iter__") else [shape]))
        if min(lengths, default=0) < 0:
            raise ValueError(f"shape is {lengths}; expected no negative length")
        gpu, element = self._membership.group.gpu, resolve_dtype(dtype)
        library = PYTORCH if is_torch_dtype(dtype) else NUMPY if gpu is None else CUPY
        if library is CUPY:
            cupy_dtype(element)
        call, nbytes = (
            f"empty, {lengths[0] if len(lengths) == 1 else lengths} × {element}",
            math.prod(lengths) * element.itemsize,
        )
        with self._state.turn():
            self._state.enter(self._control.transport, call, True)
            transport = self._membership.transports[gpu]
            try:
                memory = transport.shared_bytes(call, nbytes)
            finally:
                self._membership.refresh_segments()
        return wrap_bytes(memory, library, lengths, element)

    def register(self, *arrays: Array) -> None:
        """Collective: let peers read these GPU arrays where they lie, which saves a copy. It keeps them alive.

        Memory that cannot be shared takes the usual path, as a plan's `algorithm` shows.
        """
        self._share("register", self._membership.registry.with_added, arrays)

    def unregister(self, *arrays: Array) -> None:
        """Collective: undo `register`."""
        self._share("unregister", self._membership.registry.with_removed, arrays)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Collective: around the capture of CUDA graphs. At its end, peers may read the inputs of the captured calls.

        Those are not kept alive, so a graph's pool reuses their memory as it would otherwise.
        """
        self._state.check()
        registry, outer = self._membership.registry, self._table_for_capture
        self._table_for_capture = registry.table_for_capture if registry.shares else None
        self._plans.set_capture(self._table_for_capture)
        try:
            yield
        finally:
            self._table_for_capture = outer
            self._plans.set_capture(outer)
        self._share("capture", registry.with_added, ())

    def plan(self, name: str, x: Any, *args: Any, **kwargs: Any) -> BoundPlan:
        """Check and choose once what the method `name` would do with these arguments. Calling the plan does it."""
        if name not in PLANNABLE:
            raise ValueError(f"name is {name!r}; expected one of {', '.join(PLANNABLE)}")
        return getattr(_Planner(self), name)(x, *args, **kwargs)

    def split(self, color: Any, key: int | None = None) -> "Communicator | None":
        """Collective: a communicator of the ranks that pass the same `color`, ordered by `key`, then by rank.

        Returns None for `color=None`.
        """
        state, order = self._state, self.rank if key is None else whole_number(key, "key")
        payload = plain_data.encode((_plain_color(color), order, self._control.reserve_tag()))
        with state.turn():
            state.enter(self._control.transport, "split", True)
            messages = self._control.exchange("split", payload)
            choices = self._control.read([message.payload for message in messages], tuple[object, int, int])
            if color is None:
                return None
            own_color = choices[self.rank][0]
            ranks = [rank for rank, (theirs, *_) in enumerate(choices) if rank == self.rank or theirs == own_color]
            ranks.sort(key=lambda rank: choices[rank][1])

            def failed_member(awaited: frozenset[int]) -> RankError | None:
                error = state.error or state.heard
                return error if error and {state.members[rank] for rank in ranks} & set(error.world_ranks) else None

            name, tags = f"split {state.count()} of {ranks[0]}", [choices[rank][2] for rank in ranks]
            try:
                membership = join_subgroup(self._membership, name, ranks, tags, failed_member)
                membership.is_split = True
                return Communicator(membership)
            except KeyboardInterrupt as error:
                state.interrupted(error)

    def shrink(self) -> "Communicator":
        """After a failure: a new communicator of the ranks that call this too, in their old order. Closes this one."""
        if self._state.is_nested():
            self._state.refuse_nested()
        self._state.leave_to("shrink")  # which ends the calls of other threads
        with self._state.turn(WHOLE_TURN):
            if not lifetime.is_open(self._membership):
                self._state.refuse()
            try:
                membership = shrink(self._membership)
                membership.is_split = self._membership.is_split
                return Communicator(membership)
            finally:
                lifetime.close_in_turn(self._membership)

    def heal(self) -> "Communicator":
        """After a failure: a communicator of the whole job, once `allsum run --replace` has replaced the lost ranks.

        It closes this one and all sub-groups. If a rank cannot be replaced, it raises, and `shrink` is still possible.
        """
        state, heal = self._state, self._membership.group.heal
        if heal is None:
            raise no_launcher_replaces()
        if self._membership.is_split:
            raise AllsumError("this communicator comes from split. Heal the one from init, and split that again")
        if not lifetime.is_open(self._membership):
            state.refuse()
        failed = lifetime.open_in(state.job)
        if any(membership.state.is_nested() for membership in failed):
            state.refuse_nested()
        for membership in (self._membership, *failed):
            membership.state.leave_to("heal")  # which also reaches the ranks that wait in a sub-group

        def close_failed() -> None:
            while failed:
                lifetime.close(failed.pop())

        return Communicator(heal(state, close_failed))

    def synchronize(self) -> None:
        """Wait for this rank's GPU calls and asynchronous calls, and raise what they found."""
        self._membership.async_calls.finish_on_host()
        with self._state.turn():
            lifetime.synchronize(self._membership)

    def check(self) -> None:
        """Raise what has been found so far, without waiting for any call."""
        self._state.check()

    def set_timeout(self, seconds: float) -> None:
        """Change how long this rank waits for the others, in the calls that are waiting too."""
        self._state.set_timeout(resolve_timeout(seconds, "seconds"))

    def abort(self, cause: BaseException | None = None) -> None:
        """End this rank's waits, from any thread. The communicator fails on every rank, and gives the `cause`."""
        self._state.abandon(f"failed with {type(cause).__name__}" if cause else "aborted the communicator", cause)

    def close(self) -> None:
        """Wait for this rank's unfinished calls, free the communicator, and raise any error not yet raised.

        From a signal handler that has interrupted a call, it makes that call raise instead of waiting.
        """
        lifetime.close(self._membership)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # The unfinished calls of a caller that is failing are not worth a wait, and their errors would hide its own.
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.abort(error)
        self.close()

    def __repr__(self) -> str:
        return f"<allsum.Communicator rank {self.rank} of {self.size} on {self.device}>"

    def _start(self, call: Call, stream: Stream, *arrays: Array) -> Work:
        finish = None
        if not call_path.are_plain(*arrays):
            call, arrays, finish, _ = adapters.adapt(self._plans, call, arrays)
        prepared = call_path.PreparedCall(self._plans, call, stream, *arrays)
        return self._membership.async_calls.start(prepared, stream, finish, self)

    def _share(self, call: str, change: Callable[..., Any], arrays: tuple[Array, ...]) -> None:
        views = [view(array, f"arrays[{index}]") for index, array in enumerate(arrays)]
        for index, (_, layout) in enumerate(views):
            self._plans.transport_for(layout, f"arrays[{index}]")
        self._membership.async_calls.finish_on_host()
        with self._state.turn():
            entries = change(arrays, views)
            lifetime.synchronize(self._membership)
            self._state.enter(self._control.transport, call, True)
            try:
                self._membership.registry.update(call, entries)
            finally:
                self._membership.refresh_segments()

    def _on_host(self, call: str, payload: bytes = b"") -> list[bytes | bytearray]:
        with self._state.turn():
            self._state.enter(self._control.transport, call, True)
            return [message.payload for message in self._control.exchange(call, payload)]

    def _exchange_counts(self, call: Call, x: Array, sent: tuple[int, ...]) -> tuple[int, ...]:
        basic.plan(self._plans, (x, None), (0, 0), *call[1:], sent, sent)  # to refuse bad arguments first
        everyones = self._control.read(self._on_host("all_to_all's counts", plain_data.encode(sent)), tuple[int, ...])
        self._state.continue_call()
        return tuple(counts[self.rank] for counts in everyones)


def _plain_color(color: Any) -> object:
    if isinstance(color, tuple | list):
        return [_plain_color(each) for each in color]
    if getattr(color, "ndim", None) == 0:
        color = color.item()
    if not isinstance(color, int | float | str | None):
        raise TypeError(f"color is a {type(color).__name__}; expected a number, a string, a tuple of those, or None")
    return color


def _bind(comm: Communicator, run: Callable[..., Any], call: Call, stream: Stream, *arrays: Array) -> BoundPlan:
    if stream is not None:
        handle_of(stream)
    comm.check()
    adapted = adapters.adapt(comm._plans, call, arrays)
    prepared = call_path.PreparedCall(comm._plans, adapted.call, stream, *adapted.arrays)
    return BoundPlan(prepared.plan(), comm, functools.partial(run, call), stream, adapted.bind(prepared.arrays()))


class _Planner(ArrayCalls):
    def __init__(self, comm: Communicator) -> None:
        self._comm, self._run = comm, functools.partial(_bind, comm, comm._run)

    def _start(self, call: Call, stream: Stream, *arrays: Array) -> BoundPlan:
        return _bind(self._comm, self._comm._start, call, stream, *arrays)

    def _exchange_counts(self, call: Call, x: Array, sent: tuple[int, ...]) -> tuple[int, ...]:
        return self._comm._exchange_counts(call, x, sent)
