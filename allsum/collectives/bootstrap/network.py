"""Set up a group over an engine: pick the engine, find who shares this machine, and make the transports."""

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

from allsum.collectives.bootstrap import machine
from allsum.collectives.bootstrap.membership import Group, Membership
from allsum.collectives.bootstrap.store import digest
from allsum.collectives.control import plain_data
from allsum.collectives.control.build import build_mismatch, build_name
from allsum.collectives.control.local import LocalControl
from allsum.collectives.health.state import State
from allsum.collectives.memory.host import HostMemory
from allsum.collectives.memory.segments import Mapping, share
from allsum.collectives.network import host, signals
from allsum.collectives.network.control import NetworkControl
from allsum.collectives.network.engines import gloo, mpi
from allsum.collectives.network.engines.base import Engine, EngineGroup
from allsum.collectives.network.engines.sockets import SocketEngine
from allsum.collectives.network.nccl import NcclTransport
from allsum.collectives.network.schedule import Inside
from allsum.collectives.network.topology import Topology
from allsum.errors import AllsumError
from allsum.launch.environment import Placement
from allsum.launch.launchers import MPICH, OPEN_MPI
from allsum.runtime.devices import get_gpu

Connect = Callable[[State], EngineGroup]

_HOST_ENGINES = ("mpi", "gloo")  # as transports, they serve inside a machine too
_Seat = tuple[str, str, str | None, str]  # the build, machine, GPU and transport of a rank


def set_up(membership: Membership) -> None:
    state, group = membership.state, membership.group
    if group.connect is None:
        group = membership.group = dataclasses.replace(group, connect=on_this_machine(group.name, group.transport))
    assert group.connect
    control = membership.control = NetworkControl(group.name, state, group.connect(state), group.gpu is not None)
    uuid = None if group.gpu is None else get_gpu(group.gpu).uuid
    seat = build_name(), digest(group.machine), uuid, group.transport
    payloads = [message.payload for message in control.exchange("init", plain_data.encode(seat))]
    builds = [next(iter(fields), None) for fields in control.read(payloads, tuple[object, ...])]
    if different := build_mismatch(state.members, builds):
        state.fail(different)
    _, machines, uuids, transports = zip(*control.read(payloads, _Seat), strict=True)
    machine.require_one_kind_of_device(state, uuids)
    machine.require_alike(state, transports, "their transports")

    topology = Topology(machines)
    control.arrange(topology.block_size)
    membership.neighbours = topology.neighbours[state.rank]
    scheduler = host.scheduler_for(
        topology, control, Inside.ENGINE if group.transport in _HOST_ENGINES else Inside.SHARED
    )
    scratches = _join_neighbours(membership, scheduler.scratch_bytes)
    membership.transports[None] = host.HostTransport(control, scheduler, scratches)
    if group.gpu is None:
        return
    if membership.local and membership.local.has_damaged_link:
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")  # NCCL would use that link too
    inside = Inside.KERNELS if membership.group.transport == "auto" else Inside.ENGINE
    local: Any = membership.local.transports[group.gpu] if membership.local and inside is Inside.KERNELS else None
    sharing = len(set(uuids)) < len(uuids)
    membership.transports[group.gpu] = NcclTransport(control, topology, local, inside, get_gpu(group.gpu), sharing)


def across_machines(placement: Placement, generation: str, transport: str) -> Connect:
    """For the ranks of a launcher. `generation` tells this call of `init` from the job's others."""
    purpose = "a job on several machines" if transport in ("auto", "nccl") else f"transport {transport!r}"
    if transport == "mpi" or (transport != "gloo" and _prefers_mpi(placement)):
        return through_mpi(None, purpose)
    gloo.import_distributed(purpose)
    return lambda state: gloo.meet_at_master(generation, state).everyone()


def through_mpi(mpi_comm: Any, purpose: str = "transport 'mpi'") -> Connect:
    def connect(state: State) -> EngineGroup:
        world = mpi.import_mpi(purpose).COMM_WORLD if mpi_comm is None else mpi_comm
        if (world.rank, world.size) != (state.rank, state.size):
            raise AllsumError(
                f"this is rank {state.rank} of {state.size}, but mpi4py sees rank {world.rank} of {world.size}. Start "
                "the job with `allsum run --mpi`, with the mpirun of the library that mpi4py loads, or with "
                "`srun --mpi=pmix`"
            )
        return mpi.engine_of(world, state).everyone()

    return connect


def through_store(store: Any, prefix: str) -> Connect:
    """For ranks that have met in `store` already."""
    gloo.import_distributed("a job on several machines")
    from allsum.collectives.network.engines.any_store import for_gloo

    return lambda state: gloo.meet_in_store(for_gloo(store, prefix, state.timeout_seconds), state).everyone()


def on_this_machine(name: str, transport: str) -> Connect:
    """For ranks that use an engine all the same."""
    if transport == "mpi":
        return through_mpi(None)
    if transport == "gloo":
        return lambda state: _gloo_on_this_machine(name, state).everyone()
    return lambda state: SocketEngine(f"{name}/engine", state).everyone()


def subgroup_of(parent: Membership, ranks: Sequence[int], tags: Sequence[int]) -> Connect:
    assert isinstance(parent.control, NetworkControl)
    group = parent.control.group
    engine, engine_ranks = group.engine, [group.ranks[rank] for rank in ranks]
    return lambda state: EngineGroup(engine, engine_ranks, tags)


def _gloo_on_this_machine(name: str, state: State) -> Engine:
    def connect(membership: Membership) -> None:
        membership.control = LocalControl(membership.group.name, membership.state)

    gloo.import_distributed()
    group = Group(f"{name}/store", state.job, state.members, None, state.timeout_seconds, guard=state.guard)
    with contextlib.ExitStack() as closing:
        closing.callback((membership := machine.assemble(group, connect)).leave)
        assert isinstance(membership.control, LocalControl)
        file = closing.enter_context(open(os.memfd_create("allsum-store"), "rb"))
        messages = membership.control.exchange("init", descriptor=file.fileno() if state.rank == 0 else None)
        return gloo.meet_in_file(messages[0].descriptor or os.dup(file.fileno()), state)


def _join_neighbours(membership: Membership, scratch_bytes: int) -> list[Mapping]:
    """Set up allsum's own transports among this machine's ranks. Returns their scratches."""
    state, group, ranks = membership.state, membership.group, membership.neighbours
    scratches: list[Mapping] = []
    if len(ranks) == 1 or group.transport in _HOST_ENGINES:
        return scratches

    def set_up_machine(local: Membership) -> None:
        machine.set_up(local)
        assert isinstance(local.control, LocalControl)
        mappings = share(local.control, HostMemory(), "init", scratch_bytes + signals.room_for(len(ranks))).mappings
        scratches.extend(mappings[rank] for rank in range(len(ranks)))

    neighbours = dataclasses.replace(
        group,
        name=f"{group.name}/machine of {ranks[0]}",
        members=tuple(group.members[rank] for rank in ranks),
        gpu=group.gpu if group.transport == "auto" else None,
        guard=lambda awaited: state.heard or (state.guard(frozenset()) if state.guard else None),
    )
    local = membership.local = machine.assemble(neighbours, set_up_machine)
    membership.group = dataclasses.replace(group, channels=local.group.channels, link_fault=local.group.link_fault)
    local.state.nest_in(state, ranks)
    return scratches


def _prefers_mpi(placement: Placement) -> bool:
    if placement.launcher == "allsum":  # it hands a hostfile over to mpirun
        under_mpirun = any(os.environ.get(each.size) == str(placement.size) for each in (OPEN_MPI, MPICH))
    else:
        under_mpirun = placement.launcher != "torchrun"
    can_meet_otherwise = "MASTER_ADDR" in os.environ and importlib.util.find_spec("torch") is not None
    return under_mpirun and (importlib.util.find_spec("mpi4py") is not None or not can_meet_otherwise)
