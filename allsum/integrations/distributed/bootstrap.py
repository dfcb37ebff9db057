"""How the ranks of a process group, or some of them, become a communicator."""

import contextlib
import dataclasses
import hashlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from allsum.collectives.bootstrap.joining import join
from allsum.collectives.bootstrap.membership import Group
from allsum.collectives.communicator import Communicator, resolve_timeout
from allsum.collectives.control.mesh import machine_identity
from allsum.collectives.health.job import Job
from allsum.collectives.health.state import State
from allsum.collectives.startup import resolve_transport
from allsum.errors import RankError

_LONGEST_PAUSE_SECONDS = 0.02


def pauses() -> Iterator[None]:
    """Paces the polling of a store. Its own waits cannot be interrupted, and hold up other threads that use it."""
    seconds = _LONGEST_PAUSE_SECONDS / 64
    while True:
        yield
        time.sleep(seconds := min(1.5 * seconds, _LONGEST_PAUSE_SECONDS))


class Bootstrap:
    """One rank's place in a process group. It has all of the group's communicators."""

    def __init__(self, store: Any, rank: int, world_ranks: Sequence[int], timeout_seconds: float) -> None:
        self.rank, self.size, self.timeout_seconds = rank, len(world_ranks), resolve_timeout(timeout_seconds)
        self.world_ranks, self._job = tuple(world_ranks), Job.named("PyTorch", world_ranks[rank])
        self._source, self._transport = resolve_transport()
        self._is_world = not dist.is_initialized()
        # A store may outlive a group, and then serve another under the same prefix.
        generation = store.add(f"allsum/generation/{rank}", 1)
        self.name = store.compare_set(f"allsum/name/{generation}", "", os.urandom(16).hex()).decode()
        self.store = dist.PrefixStore(self.name, store)
        self.states: dict[Communicator, State] = {}
        self._timed: list[Communicator] = []
        self._machines = self._await_everyone()

    def join(self, purpose: str, members: Sequence[int], gpu: int | None = None, *, timed: bool = True) -> Communicator:
        """Wait for the other `members` to join for the same purpose. Unless `timed`, later calls wait for ever."""
        name, world_ranks = f"{self.name}/{purpose}/{list(members)}", tuple(self.world_ranks[each] for each in members)
        # A forced transport is for one kind of device. MPI can also reach only the whole world.
        candidates = ("ipc", "nccl") if gpu is not None else ("shm", "gloo")
        forced = self._transport in candidates or (self._transport == "mpi" and self._is_world and purpose == "host")
        group = Group(name, self._job, world_ranks, gpu, self.timeout_seconds, self._transport if forced else "auto")
        if len({self._machines[member] for member in members}) > 1:
            group = self._across_machines(group)
        with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
            membership = join(group)
        self.states[comm := Communicator(membership)] = membership.state
        if timed:
            self._timed.append(comm)
        else:
            comm.set_timeout(math.inf)
        return comm

    def set_timeout(self, seconds: float) -> None:
        self.timeout_seconds = seconds
        for comm in self._timed:
            comm.set_timeout(seconds)

    def close(self) -> None:
        """Close every communicator, even if one raises."""
        with contextlib.ExitStack() as closing:
            for comm in self.states:
                closing.callback(comm.close)

    def _await_everyone(self) -> dict[int, bytes]:
        """Each rank's machine."""
        digest = hashlib.blake2b(repr(machine_identity()).encode(), digest_size=8).hexdigest()
        self.store.append("present", f"{self.rank}:{digest} ")
        with (
            contextlib.closing(State(self._job, self.world_ranks, self.timeout_seconds)) as state,
            state.waiting() as wait,
        ):
            for _ in pauses():
                entries = (entry.split(b":") for entry in self.store.get("present").split())
                machines = {int(rank): machine for rank, machine in entries}
                if not (missing := set(range(self.size)) - set(machines)):
                    break
                wait.poll(missing)
        return machines

    def _across_machines(self, group: Group) -> Group:
        from allsum.collectives.bootstrap import network

        if group.transport in ("ipc", "shm"):
            raise ValueError(f"{self._source} is {group.transport!r}, which cannot leave a machine; this group does")
        connect = (
            network.through_mpi(None) if group.transport == "mpi" else network.through_store(self.store, group.name)
        )
        return dataclasses.replace(group, connect=connect, machine=self._machines[self.rank])


@contextlib.contextmanager
def blaming(members: Sequence[int]) -> Iterator[None]:
    """Give the errors of a communicator of `members` the ranks that the caller's group knows."""
    try:
        yield
    except RankError as error:
        error.ranks = sorted(members[rank] for rank in error.ranks)
        raise
