"""How ranks become a group over an engine: they pick it, find who shares their machine, and set up their transports."""

import importlib.util
import logging
import os
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from allsum.collectives.build import build_mismatch, build_name
from allsum.collectives.control import Control
from allsum.collectives.joining import Membership, PeerAccessError, join, join_peers, require_one_kind_of_device
from allsum.collectives.mesh import machine_identity
from allsum.collectives.network import gloo, mpi
from allsum.collectives.network.control import NetworkControl
from allsum.collectives.network.engine import Channel, Engine
from allsum.collectives.network.host import HostTransport
from allsum.collectives.network.nccl import NcclTransport
from allsum.collectives.network.sockets import SocketEngine
from allsum.collectives.network.topology import Topology
from allsum.collectives.requests import World
from allsum.collectives.signature import MOST_RANKS, mismatch
from allsum.errors import AllsumError
from allsum.launch.environment import Placement
from allsum.launch.launchers import MPICH, OPEN_MPI
from allsum.runtime.devices import get_gpu

logger = logging.getLogger("allsum")


class Choices(NamedTuple):
    """What a rank asked of `init`. Its subgroups inherit it."""

    gpu: int | None
    timeout_seconds: float
    transport: str


@dataclass
class NetworkMembership(Membership):
    control: NetworkControl
    transport: str = "auto"
    machine: Hashable = None
    topology: Topology | None = None
    local: Membership | None = None  # of this machine's ranks

    @property
    def place(self) -> World:
        assert self.topology
        neighbours = self.topology.neighbours[self.control.rank]
        return World(neighbours.index(self.control.rank), len(neighbours))

    def subgroup(self, name: str, ranks: list[int]) -> Membership:
        assert self.topology
        control, name = self.control, f"{self.control.name}/{name}"
        choices = Choices(self.gpu, control.monitor.timeout_seconds, self.transport)
        if self.transport == "auto" and set(ranks) <= set(self.topology.neighbours[control.rank]):
            return join(name, ranks.index(control.rank), len(ranks), self.gpu, choices.timeout_seconds, self.lanes)
        channel = Channel(control.channel.engine, [control.channel.ranks[rank] for rank in ranks])
        return assemble(name, channel, self.machine, choices, self.lanes)

    def leave(self) -> None:
        try:
            super().leave()
        finally:
            if self.local:
                self.local.leave()


def join_job(name: str, generation: str, placement: Placement, mpi_comm: Any, choices: Choices) -> Membership:
    """Join ranks on several machines. `generation` tells this call of `init` from the job's others."""
    if placement.size > MOST_RANKS:
        raise ValueError(f"this job has {placement.size} ranks; the limit is {MOST_RANKS}")
    purpose = (
        "a job on several machines" if choices.transport in ("auto", "nccl") else f"transport {choices.transport!r}"
    )
    engine: Engine
    if choices.transport == "mpi" or (choices.transport != "gloo" and _prefers_mpi(placement)):
        engine = _mpi_engine(placement.rank, placement.size, mpi_comm, purpose)
    else:
        gloo.import_distributed(purpose)
        engine = gloo.meet_at_master(generation, placement.rank, placement.size, choices.timeout_seconds)
    return assemble(name, Channel(engine, range(placement.size)), _machine(placement), choices)


def join_machine(name: str, rank: int, size: int, choices: Choices, mpi_comm: Any = None) -> Membership:
    """Join ranks that are all on this machine, and use an engine all the same."""
    return assemble(name, Channel(local_engine(name, rank, size, choices, mpi_comm), range(size)), None, choices)


def fall_back(name: str, rank: int, size: int, choices: Choices, fault: str) -> Membership:
    """Join a machine's ranks again, after all have found that their GPUs cannot reach each other."""
    _distrust_peer_access()
    try:
        membership = join_machine(f"{name}/nccl", rank, size, choices)
    except AllsumError as error:
        error.args = (f"{fault}. NCCL could not take over: {error}",)
        raise
    _say_once(rank, fault)
    return membership


def local_engine(name: str, rank: int, size: int, choices: Choices, mpi_comm: Any = None) -> Engine:
    if choices.transport == "mpi":
        return _mpi_engine(rank, size, mpi_comm, "transport 'mpi'")
    if choices.transport != "gloo":
        return SocketEngine(f"{name}/engine", rank, size, choices.timeout_seconds)
    gloo.import_distributed()
    control = Control(f"{name}/store", rank, size, choices.timeout_seconds)
    try:
        with open(os.memfd_create("allsum-store"), "rb") as file:
            descriptor = control.exchange("init", descriptor=file.fileno() if rank == 0 else None)[0].descriptor
            return gloo.meet_in_file(descriptor or os.dup(file.fileno()), rank, size, choices.timeout_seconds)
    finally:
        control.hang_up()
        control.close()


def assemble(name: str, channel: Channel, machine: Hashable, choices: Choices, lanes: int = 0) -> Membership:
    """`name` is equal on a machine's ranks, and so is `machine`, which differs from machine to machine."""
    gpu, timeout_seconds, transport = choices
    control = NetworkControl(name, channel, timeout_seconds, has_gpu=gpu is not None)
    membership = NetworkMembership(control, gpu, lanes, transport=transport, machine=machine)
    try:
        seat = machine, None if gpu is None else get_gpu(gpu).uuid, transport, os.urandom(8).hex()
        seats = control.all_gather("init", (build_name(), *seat))
        if different := build_mismatch([each[0] for each in seats]):
            control.monitor.fail(different)
        _, machines, uuids, transports, tokens = zip(*seats, strict=True)
        require_one_kind_of_device(control, uuids)
        if len(set(transports)) > 1:
            control.monitor.fail(mismatch(dict(enumerate(transports)), "their transports"))
        topology = membership.topology = Topology(machines)
        fault = _join_neighbours(membership, topology.neighbours[control.rank])
        local = membership.local.transports if membership.local else {}
        membership.transports[None] = HostTransport(control, topology, local.get(None), tokens[0])
        if gpu is not None:
            if fault := next(filter(None, control.all_gather("init", fault)), ""):
                _distrust_peer_access()
            peers, sharing = None if fault else local.get(gpu), len(set(uuids)) < len(uuids)
            membership.transports[gpu] = NcclTransport(control, topology, peers, get_gpu(gpu), sharing)
            if fault:
                membership.transport = "nccl"
                _say_once(control.rank, fault)
    except BaseException as error:
        control.monitor.abandon(f"failed during start-up with {type(error).__name__}")
        membership.leave()
        raise
    logger.debug("rank %d of %d is ready, on one of %d machines", control.rank, control.size, len(topology.machines))
    return membership


def _join_neighbours(membership: NetworkMembership, ranks: list[int]) -> str:
    """Set up allsum's own transports among this machine's ranks. Returns why their GPUs have none, if so."""
    control, fault = membership.control, ""
    if len(ranks) == 1 or membership.transport in ("mpi", "gloo"):
        return fault
    name, place = f"{control.name}/machine of {ranks[0]}", (ranks.index(control.rank), len(ranks))
    gpu, timeout_seconds = membership.gpu if membership.transport == "auto" else None, control.monitor.timeout_seconds
    try:
        local = join_peers(name, *place, gpu, timeout_seconds, membership.lanes)
    except PeerAccessError as error:
        fault, local = str(error), join_peers(f"{name}/host", *place, None, timeout_seconds)
    membership.local, membership.lanes = local, local.lanes
    assert isinstance(local.control, Control)
    control.monitor.adopt(local.control.monitor, ranks)
    return fault


def _prefers_mpi(placement: Placement) -> bool:
    if placement.launcher == "allsum":  # it hands a hostfile over to mpirun
        under_mpirun = any(os.environ.get(each.size) == str(placement.size) for each in (OPEN_MPI, MPICH))
    else:
        under_mpirun = placement.launcher != "torchrun"
    can_meet_otherwise = "MASTER_ADDR" in os.environ and importlib.util.find_spec("torch") is not None
    return under_mpirun and (importlib.util.find_spec("mpi4py") is not None or not can_meet_otherwise)


def _mpi_engine(rank: int, size: int, mpi_comm: Any, purpose: str) -> Engine:
    world = mpi.import_mpi(purpose).COMM_WORLD if mpi_comm is None else mpi_comm
    if (world.rank, world.size) != (rank, size):
        raise AllsumError(
            f"this is rank {rank} of {size}, but mpi4py sees rank {world.rank} of {world.size}. Start the job with "
            "`allsum run --mpi`, with the mpirun of the library that mpi4py loads, or with `srun --mpi=pmix`"
        )
    return mpi.engine_of(world)


def _machine(placement: Placement) -> Hashable:
    """Ranks are neighbours if one launcher started them, and their Unix sockets can reach each other."""
    return machine_identity(), placement.job


def _distrust_peer_access() -> None:
    os.environ.setdefault("NCCL_P2P_DISABLE", "1")  # NCCL would use a link that damages data


def _say_once(rank: int, fault: str) -> None:
    if rank == 0:
        warnings.warn(f"{fault}. All ranks use NCCL instead", stacklevel=2)
