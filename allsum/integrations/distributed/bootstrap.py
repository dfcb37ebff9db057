"""How the ranks of a process group, or some of them, become a communicator."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

from allsum.collectives.bootstrap.joining import join
from allsum.collectives.bootstrap.launcher import Guard, placement_as, tell_of_evictions, watching_exits
from allsum.collectives.bootstrap.membership import Group
from allsum.collectives.bootstrap.store import meet
from allsum.collectives.communicator import Communicator, resolve_timeout
from allsum.collectives.health.job import Job
from allsum.collectives.health.state import State
from allsum.collectives.startup import resolve_transport
from allsum.errors import RankTimeoutError
from allsum.integrations.distributed.waits import Waits


class Bootstrap:
    """One rank's place in a process group. It has all of the group's communicators."""

    def __init__(
        self,
        store: Any,
        rank: int,
        world_ranks: Sequence[int],
        timeout_seconds: float,
        world_size: int,
        is_default: bool = False,
    ) -> None:
        """`world_ranks` and `world_size` are those of the job as it started, even once the default group has shrunk."""
        self.rank, self.size, self.timeout_seconds = rank, len(world_ranks), resolve_timeout(timeout_seconds)
        self.world_ranks, self.job = tuple(world_ranks), Job.named("PyTorch", world_ranks[rank])
        self._source, self._transport = resolve_transport()
        self._world_size, self.is_default = world_size, is_default
        self._is_world = is_default and self.size == world_size
        self.communicators: dict[Communicator, State] = {}
        self._timed: list[Communicator] = []
        self._placement = placement_as(self.job.rank, world_size)
        with watching_exits(self._placement, world_ranks) as guard:
            with contextlib.closing(State(self.job, world_ranks, self.timeout_seconds)) as state:
                state.guard = guard
                self.name, self._machines = meet(store, state)
            self.store = dist.PrefixStore(self.name, store)
            self.host, state = self._join("host", range(self.size), None, self.timeout_seconds, guard)
        self._timed.append(self.host)
        self.waits = Waits(state)

    def subgroup(self, store: Any, ranks: Sequence[int], timeout_seconds: float, is_default: bool = False) -> Self:
        """Collective among `ranks` of this group, which become a group in that order."""
        members = [self.world_ranks[rank] for rank in ranks]
        return type(self)(store, ranks.index(self.rank), members, timeout_seconds, self._world_size, is_default)

    def without(self, excluded: Collection[int], timeout_seconds: float) -> Self:
        """What takes this group's place. The launcher ends those of the excluded ranks that have caused a timeout."""
        cause, ranks = self.job.cause, [rank for rank in range(self.size) if rank not in excluded]
        rest = self.subgroup(
            dist.PrefixStore(f"without {excluded}", self.store), ranks, timeout_seconds, self.is_default
        )
        if self._placement and isinstance(cause, RankTimeoutError):
            tell_of_evictions(self._placement, {self.world_ranks[rank] for rank in excluded} & set(cause.world_ranks))
        return rest

    def join(
        self, purpose: str, members: Sequence[int], gpu: int | None, check: Callable[[], None] = lambda: None
    ) -> Communicator:
        """Wait for the other `members` to join for the same purpose. `check` may raise to end the wait."""
        with self.waits.blaming(), self._watching(f"the first call for {purpose}", members, check) as guard:
            # The guard's deadline comes first, since only that wait can see what the absent ranks are doing.
            comm, _ = self._join(purpose, members, gpu, 2 * self.timeout_seconds, guard)
        comm.set_timeout(self.timeout_seconds)
        self._timed.append(comm)
        return comm

    def join_for_messages(self, members: Sequence[int], guard: Guard) -> Communicator:
        """Its calls wait for ever, since a receive may be posted long before its send."""
        comm, _ = self._join("messages", members, None, self.timeout_seconds, guard)
        comm.set_timeout(math.inf)
        return comm

    def set_timeout(self, seconds: float) -> None:
        self.timeout_seconds = seconds
        for comm in self._timed:
            comm.set_timeout(seconds)

    def close(self) -> None:
        """Close every communicator, even if one raises."""
        with contextlib.ExitStack() as closing:
            for comm in list(self.communicators):
                closing.callback(comm.close)

    @contextlib.contextmanager
    def _watching(self, call: str, members: Sequence[int], check: Callable[[], None]) -> Iterator[Guard]:
        with self.waits.watched(call, self.timeout_seconds) as wait:

            def guard(awaited: frozenset[int]) -> None:
                check()
                wait.poll({members[rank] for rank in awaited} or set(members) - {self.rank})

            yield guard

    def _join(
        self, purpose: str, members: Sequence[int], gpu: int | None, timeout_seconds: float, guard: Guard | None
    ) -> tuple[Communicator, State]:
        name, world_ranks = f"{self.name}/{purpose}/{list(members)}", tuple(self.world_ranks[each] for each in members)
        # A forced transport is for one kind of device. MPI can also reach only the whole world.
        candidates = ("ipc", "host", "nccl") if gpu is not None else ("shm", "gloo")
        forced = self._transport in candidates or (self._transport == "mpi" and self._is_world and purpose == "host")
        group = Group(
            name, self.job, world_ranks, gpu, timeout_seconds, self._transport if forced else "auto", guard=guard
        )
        if len({self._machines[member] for member in members}) > 1:
            group = self._across_machines(group)
        with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
            membership = join(group)
        self.communicators[comm := Communicator(membership)] = membership.state
        return comm, membership.state

    def _across_machines(self, group: Group) -> Group:
        from allsum.collectives.bootstrap import network

        if group.transport in ("ipc", "shm"):
            raise ValueError(f"{self._source} is {group.transport!r}, which cannot leave a machine; this group does")
        connect = (
            network.through_mpi(None) if group.transport == "mpi" else network.through_store(self.store, group.name)
        )
        return dataclasses.replace(group, connect=connect, machine=self._machines[self.rank])
