"""Launching for thread ranks that share a GPU.

Freeing memory or loading a kernel blocks while any kernel of the process spins. If each thread launched for itself,
one could block there before its launch, while the kernels that wait for it spin for ever. So threads meet on the
host, and the last to arrive launches for all. Each kernel runs on a stream of its own, since the threads' current
streams may be one and the same.
"""

import collections
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from allsum.collectives.control.local import LocalControl
from allsum.runtime import call_path
from allsum.runtime.devices import Gpu, call
from allsum.runtime.launch import LOADING, Launch
from allsum.runtime.ordering import join, new_event, new_stream

_WAKE_SECONDS = 0.02


class BoundKernel(NamedTuple):
    launch: Launch
    blocks: int
    parameters: bytes

    def run(self, stream: int) -> None:
        self.launch.packed(self.blocks, self.parameters, stream)


class Part(NamedTuple):
    """Work that must start together with that of each other member."""

    queue: Hashable  # members meet in order within a queue
    members: frozenset[int]
    kernels: Sequence[BoundKernel]


@dataclass
class _Gathering:
    absent: set[int]
    launches: list[tuple[call_path.Launch, int, bytes, int]] = field(default_factory=list)
    launched: bool = False
    last: int = -1  # to arrive


class _Pending:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.gatherings: dict[Hashable, _Gathering] = {}


_groups: "weakref.WeakValueDictionary[str, _Pending]" = weakref.WeakValueDictionary()
_groups_lock = threading.Lock()


class GroupLaunch:
    """One thread's place among them."""

    def __init__(self, control: LocalControl, gpu: Gpu) -> None:
        self._control, self._gpu = control, gpu
        self._turns: collections.Counter[Hashable] = collections.Counter()
        with _groups_lock, gpu.current():
            self._pending = _groups.setdefault(control.name, _Pending())
            self._stream, self._event = new_stream(), new_event()

    def launch(self, parts: Sequence[Part], collective: bool, stream: int) -> None:
        """Return once every part is enqueued, in order with the other work on `stream`."""
        state, changed = self._control.state, self._pending.changed
        gatherings: list[_Gathering] = []
        join(self._gpu, self._stream, stream, self._event)
        try:
            with changed:
                gatherings += map(self._attend, parts)
            with state.waiting(collective) as wait:
                while absent := self._await(gatherings):
                    wait.poll(absent, absent & state.gone.keys(), needs_all=collective)
                wait.arrived({gathering.last for gathering in gatherings} - {state.rank})
        except BaseException as error:
            state.interrupted(error)
        finally:
            with changed:
                for gathering in gatherings:
                    gathering.absent.add(state.rank)  # nobody may launch on arrays that the caller has let go
            join(self._gpu, stream, self._stream, self._event)

    def _await(self, gatherings: list[_Gathering]) -> set[int]:
        """The ranks that are still absent after a short wait."""
        with self._pending.changed:
            self._pending.changed.wait_for(lambda: all(each.launched for each in gatherings), _WAKE_SECONDS)
            return set[int]().union(*(each.absent for each in gatherings if not each.launched))

    def close(self) -> None:
        call("cuStreamDestroy", self._stream)
        call("cuEventDestroy", self._event)

    def _attend(self, part: Part) -> _Gathering:
        self._turns[part.queue] += 1
        key = part.queue, self._turns[part.queue]
        gathering = self._pending.gatherings.setdefault(key, _Gathering(set(part.members)))
        gathering.absent.remove(self._control.rank)
        gathering.launches += ((*kernel, self._stream) for kernel in part.kernels)
        if not gathering.absent:
            del self._pending.gatherings[key]
            with LOADING:  # by a thread that is not a member
                call_path.launch_together(tuple(gathering.launches))
            gathering.launched, gathering.last = True, self._control.rank
            self._pending.changed.notify_all()
        return gathering
