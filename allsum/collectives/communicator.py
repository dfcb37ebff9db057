"""The communicator: one rank's handle on a group of ranks."""

import atexit
import math
import os
import sys
import threading
import traceback
from types import TracebackType
from typing import Any, Self

from allsum.collectives import requests
from allsum.collectives.joining import Membership
from allsum.collectives.operations import Named, Operations
from allsum.collectives.plan import PLANNABLE, Plan, Planner
from allsum.collectives.requests import World, whole_number
from allsum.collectives.steps import Steps
from allsum.errors import AllsumError
from allsum.runtime.arrays import Array, view, wrap_bytes
from allsum.runtime.devices import device_name
from allsum.runtime.dtypes import is_torch_dtype, resolve_dtype
from allsum.runtime.libraries import CUPY, NUMPY, PYTORCH, cupy_dtype
from allsum.runtime.streams import Stream

_open: "list[Communicator]" = []


class Communicator(Operations):
    """Made by `init`, `spawn`, `split` and `shrink`. Every rank must make the same calls in the same order."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._control = membership, membership.control
        self._monitor = self._control.monitor
        self._world = World(self._control.rank, self._control.size)
        self._steps = Steps(self._world, membership.transports, self._monitor.check)
        self._splits = 0
        _open.append(self)

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def size(self) -> int:
        return self._world.size

    @property
    def local_rank(self) -> int:
        """The rank among this communicator's ranks on this machine."""
        return self._membership.place.rank

    @property
    def local_size(self) -> int:
        return self._membership.place.size

    @property
    def device(self) -> str:
        return device_name(self._membership.gpu)

    def barrier(self) -> None:
        """Return once every rank has entered the barrier. It does not wait for work on the GPU."""
        with self._monitor.take_turn():
            self._control.exchange("barrier")

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Return the root's picklable `obj` on every rank."""
        with self._monitor.take_turn():
            return self._control.broadcast("broadcast_object", obj, self._world.peer(root, "root"))

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return every rank's picklable `obj`, in rank order."""
        with self._monitor.take_turn():
            return self._control.all_gather("all_gather_object", obj)

    def empty(self, shape: Any, dtype: Any) -> Array:
        """Collective: an uninitialised array that peers address directly, which makes it the fastest operand.

        It is a PyTorch tensor for a PyTorch dtype, and otherwise NumPy on the CPU and CuPy on a GPU. It stays valid
        while referenced. Once it is not, the next `empty` or `close` frees it.
        """
        lengths = tuple(whole_number(length, "shape") for length in (shape if hasattr(shape, "__iter__") else [shape]))
        if min(lengths, default=0) < 0:
            raise ValueError(f"shape is {lengths}; expected no negative length")
        gpu, element = self._membership.gpu, resolve_dtype(dtype)
        library = PYTORCH if is_torch_dtype(dtype) else NUMPY if gpu is None else CUPY
        if library is CUPY:
            cupy_dtype(element)
        call = f"empty, {lengths[0] if len(lengths) == 1 else lengths} × {element}"
        with self._monitor.take_turn():
            self._monitor.check()
            self._steps.forget()  # they may name memory that is about to be reclaimed
            memory = self._steps.transports[gpu].shared_bytes(call, math.prod(lengths) * element.itemsize)
        return wrap_bytes(memory, library, lengths, element)

    def plan(self, name: str, x: Any, *args: Any, **kwargs: Any) -> Plan:
        """Check and choose once what the method `name` would do with these arguments. Calling the plan does it."""
        if name not in PLANNABLE:
            raise ValueError(f"name is {name!r}; expected one of {', '.join(PLANNABLE)}")
        self._monitor.check()
        return getattr(Planner(self._steps, self), name)(x, *args, **kwargs)

    def split(self, color: Any, key: int | None = None) -> "Communicator | None":
        """Collective: a communicator of the ranks that pass the same `color`, ordered by `key`, then by rank.

        Returns None for `color=None`.
        """
        order = self.rank if key is None else whole_number(key, "key")
        with self._monitor.take_turn():
            choices = self._control.all_gather("split", (color, order))
            self._splits += 1
            if color is None:
                return None
            ranks = [rank for rank, (theirs, _) in enumerate(choices) if rank == self.rank or theirs == color]
            ranks.sort(key=lambda rank: choices[rank][1])
            return Communicator(self._membership.subgroup(f"split {self._splits} of {ranks[0]}", ranks))

    def shrink(self) -> "Communicator":
        """After a failure: a new communicator of the ranks that call this too, in their old order. Closes this one."""
        with self._monitor.take_turn():
            if self not in _open:
                self._monitor.refuse()
            try:
                self._monitor.abandon("left to shrink the communicator")
                return Communicator(self._membership.subgroup("shrink", self._control.survivors()))
            finally:
                self._close()

    def synchronize(self) -> None:
        """Wait for this rank's GPU calls, and raise what they found."""
        with self._monitor.take_turn():
            self._synchronize()

    def close(self) -> None:
        """Wait for this rank's GPU calls, free the communicator, and raise any error not yet raised.

        From a signal handler that has interrupted a call, it makes that call raise instead of waiting.
        """
        if not self._monitor.is_nested():
            return self._close()
        self._monitor.abandon("closed the communicator in the middle of a call")
        threading.Thread(target=self._close, name="allsum-close").start()  # the call still uses the memory

    def _synchronize(self) -> None:
        self._monitor.check()
        for transport in self._steps.transports.values():
            transport.synchronize()
        self._monitor.check()

    def _close(self) -> None:
        with self._monitor.turn:
            if self not in _open:
                return
            _open.remove(self)
            try:
                if not self._monitor.collected:
                    self._synchronize()
            except BaseException:
                self._monitor.abandon("was interrupted while closing the communicator")
                raise
            finally:
                self._steps.forget()
                self._membership.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._abandon(error)
        self.close()

    def __repr__(self) -> str:
        return f"<allsum.Communicator rank {self.rank} of {self.size} on {self.device}>"

    def _abandon(self, error: BaseException) -> None:
        """The caller is failing, so its unfinished calls are not worth a wait, and their errors would hide its own."""
        if self in _open:
            self._monitor.abandon(f"failed with {type(error).__name__}")

    def _collective(self, call: tuple[Any, ...], x: Array, out: Array, stream: Stream) -> Array:
        find = self._steps.shortcuts.find
        if find and (run := find(call, x, out)):
            run(stream)
            return out
        step, result = self._steps.for_collective(call, x, out, stream)
        step.run(stream)
        if step.transport == "shm" and result is out:
            self._steps.shortcuts.add(call, x, out, step.run)
        return result

    def _transfers(self, sends: list[Named], recvs: list[Named], result: Array, stream: Stream) -> Array:
        self._steps.for_transfers(sends, recvs).run(stream)
        return result

    def _rms_norm(self, inputs: tuple[Array, Array, Array], eps: float, out: Any, stream: Stream) -> Any:
        step, results = self._steps.for_rms_norm(*inputs, eps, out, stream)
        step.run(stream)
        return results

    def _exchange_counts(self, x: Array, algorithm: str | None, send_counts: tuple[int, ...]) -> tuple[int, ...]:
        self._steps.request((requests.all_to_all, algorithm, send_counts, send_counts), view(x, "x")[1])
        with self._monitor.take_turn():
            return tuple(counts[self.rank] for counts in self._control.all_gather("all_to_all's counts", send_counts))


@atexit.register
def _close_at_exit() -> None:
    """An error that nobody collected must not pass for success."""
    failed = False
    for communicator in reversed(_open.copy()):
        if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            communicator._abandon(error)
        try:
            communicator.close()
        except AllsumError:
            traceback.print_exc()
            failed = True
    if failed:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to change the status


def _disown_in_child() -> None:
    for communicator in _open:
        communicator._monitor.disown()
    _open.clear()


os.register_at_fork(after_in_child=_disown_in_child)
