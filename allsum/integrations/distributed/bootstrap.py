"""How the ranks of a process group, or some of them, become a communicator."""

import contextlib
import hashlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from allsum.collectives.communicator import Communicator
from allsum.collectives.mesh import machine_identity
from allsum.collectives.signature import name_ranks
from allsum.collectives.startup import resolve_timeout, resolve_transport, start
from allsum.errors import RankError, RankTimeoutError

_LONGEST_PAUSE_SECONDS = 0.02


def pauses() -> Iterator[None]:
    """Paces the polling of a store. Its own waits cannot be interrupted, and hold up other threads that use it."""
    seconds = _LONGEST_PAUSE_SECONDS / 64
    while True:
        yield
        time.sleep(seconds := min(1.5 * seconds, _LONGEST_PAUSE_SECONDS))


class Bootstrap:
    """One rank's place in a process group. It has all of the group's communicators."""

    def __init__(self, store: Any, rank: int, size: int, timeout_seconds: float) -> None:
        self.rank, self.size, self.timeout_seconds = rank, size, resolve_timeout(timeout_seconds)
        self._source, self._transport = resolve_transport()
        self._is_world = not dist.is_initialized()
        # A store may outlive a group, and then serve another under the same prefix.
        generation = store.add(f"allsum/generation/{rank}", 1)
        self.name = store.compare_set(f"allsum/name/{generation}", "", os.urandom(16).hex()).decode()
        self.store = dist.PrefixStore(self.name, store)
        self.communicators: list[Communicator] = []
        self._timed: list[Communicator] = []
        self._machines = self._await_everyone()

    def join(self, purpose: str, members: Sequence[int], gpu: int | None = None, *, timed: bool = True) -> Communicator:
        """Wait for the other `members` to join for the same purpose. Unless `timed`, later calls wait for ever."""
        name, rank = f"{self.name}/{purpose}/{list(members)}", members.index(self.rank)
        # A forced transport is for one kind of device. MPI can also reach only the whole world.
        candidates = ("ipc", "nccl") if gpu is not None else ("shm", "gloo")
        forced = self._transport in candidates or (self._transport == "mpi" and self._is_world and purpose == "host")
        with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
            if len({self._machines[member] for member in members}) == 1:
                transport = self._transport if forced else candidates[0]
                comm = start(name, rank, len(members), gpu, self.timeout_seconds, transport)
            elif self._transport == candidates[0]:
                raise ValueError(
                    f"{self._source} is {self._transport!r}, which cannot leave a machine; this group does"
                )
            else:
                comm = self._join_machines(name, rank, len(members), gpu, self._transport if forced else "auto")
        self.communicators.append(comm)
        if timed:
            self._timed.append(comm)
        else:
            comm._monitor.set_timeout(math.inf)
        return comm

    def set_timeout(self, seconds: float) -> None:
        self.timeout_seconds = seconds
        for comm in self._timed:
            comm._monitor.set_timeout(seconds)

    def close(self) -> None:
        """Close every communicator, even if one raises."""
        with contextlib.ExitStack() as closing:
            for comm in self.communicators:
                closing.callback(comm.close)

    def _await_everyone(self) -> dict[int, bytes]:
        """Each rank's machine."""
        deadline, machines = time.monotonic() + self.timeout_seconds, {}
        digest = hashlib.blake2b(repr(machine_identity()).encode(), digest_size=8).hexdigest()
        self.store.append("present", f"{self.rank}:{digest} ")
        for _ in pauses():
            entries = (entry.split(b":") for entry in self.store.get("present").split())
            machines = {int(rank): machine for rank, machine in entries}
            if not (missing := set(range(self.size)) - set(machines)):
                break
            if time.monotonic() > deadline:
                text = f"{name_ranks(missing)} did not join the group within {self.timeout_seconds:g} s"
                raise RankTimeoutError(text, missing)
        return machines

    def _join_machines(self, name: str, rank: int, size: int, gpu: int | None, transport: str) -> Communicator:
        from allsum.collectives.network.engine import Channel, Engine
        from allsum.collectives.network.gloo import GlooEngine
        from allsum.collectives.network.joining import Choices, assemble, local_engine

        choices = Choices(gpu, self.timeout_seconds, transport)
        engine: Engine
        if transport == "mpi":
            engine = local_engine(name, rank, size, choices)
        else:  # with a connection of its own to the store, in which it waits
            engine = GlooEngine(dist.PrefixStore(name, self.store.clone()), rank, size, self.timeout_seconds, False)
        return Communicator(assemble(name, Channel(engine, range(size)), self._machines[self.rank], choices))


@contextlib.contextmanager
def blaming(members: Sequence[int]) -> Iterator[None]:
    """Give the errors of a communicator of `members` the ranks that the caller knows."""
    try:
        yield
    except RankError as error:
        numbering = " and ".join(f"rank {member} is its rank {index}" for index, member in enumerate(members))
        ranks = [members[rank] for rank in error.ranks]
        raise type(error)(f"a point-to-point link failed ({numbering}): {error}", ranks) from None
