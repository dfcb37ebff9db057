"""What a rank knows of a group before it meets the others, and what it holds once it has."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from allsum.collectives.control.base import Control
from allsum.collectives.health.job import Job
from allsum.collectives.health.state import State
from allsum.collectives.memory.lending import Lender
from allsum.collectives.memory.registry import Registry
from allsum.collectives.plan import PlanCache, Transport
from allsum.collectives.work import AsyncCalls
from allsum.errors import RankError

if TYPE_CHECKING:
    from allsum.collectives.network.engines.base import EngineGroup

ENGINES = ("nccl", "mpi", "gloo")


@dataclass(frozen=True)
class Group:
    name: str  # equal on the members of one machine, and unlike that of any other group there
    job: Job
    members: tuple[int, ...]  # the job's ranks, in the group's order
    gpu: int | None
    timeout_seconds: float
    transport: str = "auto"
    channels: int = 0  # the most blocks of a GPU call. Subgroups inherit it, since they may run side by side
    link_fault: str = ""  # why peer memory has failed, after which subgroups do not try it
    connect: "Callable[[State], EngineGroup] | None" = None  # for members that are not all on one machine
    machine: Hashable = None  # with `connect`: equal for those that are
    guard: Callable[[frozenset[int]], RankError | None] | None = None  # as in `State`
    heal: "Callable[[State, Callable[[], None]], Membership] | None" = None  # where a launcher replaces ranks


@dataclass(eq=False)
class Membership:
    group: Group
    state: State
    control: Control = field(init=False)
    neighbours: list[int] = field(init=False)  # the ranks on this machine
    transports: dict[int | None, Transport] = field(default_factory=dict)  # by the GPU whose arrays they carry
    lender: Lender | None = None  # where peers can read this rank's own arrays
    has_damaged_link: bool = False
    local: "Membership | None" = None  # of the neighbours, where an engine joins the machines
    new_ranks: list[int] = field(default_factory=list)  # those that joined it as replacements
    is_split: bool = False  # whether it comes from `split`, and not from `init` by `shrink` and `heal` alone

    def __post_init__(self) -> None:
        self.neighbours = list(range(self.state.size))
        self.plans = PlanCache(self.state, self.transports)
        self.async_calls = AsyncCalls(self.state, self.group.gpu)
        self.closers = contextlib.ExitStack()  # they run last, when the GPU has finished this rank's calls

    @functools.cached_property
    def registry(self) -> Registry:
        return Registry(self.control, self.lender)

    def refresh_segments(self) -> None:
        """Tell the call path which arrays peers can address."""
        self.plans.set_segments(self.transports[self.group.gpu].segments() + self.registry.segments())

    def leave(self) -> None:
        """Free all of it, however far start-up came."""
        self.plans.clear()
        try:
            for transport in self.transports.values():
                transport.finish()
        finally:
            control = getattr(self, "control", None)
            control.hang_up() if control else self.state.close()
            while self.transports:
                self.transports.popitem()[1].close()
            self.async_calls.close()
            if control:
                self.registry.close()
                self.plans.scratches.clear()
                control.close()
            if self.local:
                self.local.leave()
            self.closers.close()
