"""The one path by which ranks become a group."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

from allsum.collectives.bootstrap import machine
from allsum.collectives.bootstrap.membership import ENGINES, Group, Membership
from allsum.errors import RankError
from allsum.runtime.devices import device_name

logger = logging.getLogger("allsum")


def join(group: Group) -> Membership:
    """Collective among the members."""
    if group.connect is None and group.transport not in ENGINES:
        return _ready(machine.assemble(group, machine.set_up))
    from allsum.collectives.bootstrap import network  # most jobs would load the engines for nothing

    return _ready(machine.assemble(group, network.set_up))


def join_subgroup(
    parent: Membership,
    name: str,
    ranks: Sequence[int],
    tags: Sequence[int],
    guard: Callable[[frozenset[int]], RankError | None],
) -> Membership:
    """Collective among `ranks` of the parent, which become a group in that order. Each has reserved its tag."""
    group, connect = parent.group, None
    if group.connect and not (group.transport == "auto" and set(ranks) <= set(parent.neighbours)):
        from allsum.collectives.bootstrap import network

        connect = network.subgroup_of(parent, ranks, tags)
    members, timeout_seconds = tuple(group.members[rank] for rank in ranks), parent.state.timeout_seconds
    changes = {"members": members, "timeout_seconds": timeout_seconds, "connect": connect, "guard": guard}
    return join(dataclasses.replace(group, name=f"{group.name}/{name}", **changes))  # type: ignore[arg-type]


def _ready(membership: Membership) -> Membership:
    state, device = membership.state, device_name(membership.group.gpu)
    logger.debug("rank %d of %d is ready on %s", state.rank, state.size, device)
    return membership
