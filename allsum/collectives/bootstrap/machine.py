"""Set up allsum's own transports among the ranks of one machine."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence

from allsum.collectives.algorithms.device.workspace import MOST_CPU_RANKS, MOST_GPU_RANKS, Path
from allsum.collectives.bootstrap.membership import Group, Membership
from allsum.collectives.control.local import LocalControl
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import mismatch
from allsum.collectives.interconnect import Interconnect
from allsum.collectives.memory.segments import PeerAccessError
from allsum.collectives.transports.gpu import GpuTransport
from allsum.collectives.transports.link_test import DamagedLinkError
from allsum.collectives.transports.shm import SharedMemoryTransport
from allsum.errors import AllsumError
from allsum.runtime.devices import Gpu, get_gpu
from allsum.runtime.links import visible_index

_PROCESS_TOKEN = os.urandom(8)  # process ids alone repeat across containers
_SLURM_CURE = (
    ". Slurm hides each task's GPU from the others, as --gpus-per-task does; give srun "
    "--gres-flags=allow-task-sharing, or use --gpus-per-node"
)


def require_rank_count(ranks: int, on_gpu: bool) -> None:
    limit = MOST_GPU_RANKS if on_gpu else MOST_CPU_RANKS
    if ranks > limit:
        raise ValueError(f"{ranks} ranks on one machine's {'GPUs' if on_gpu else 'CPUs'}; the limit is {limit}")


def require_alike(state: State, values: Sequence[str], what: str) -> None:
    if len(set(values)) > 1:
        state.fail(mismatch(dict(zip(state.members, values, strict=True)), what))


def require_one_kind_of_device(state: State, gpus: Sequence[object]) -> None:
    require_alike(state, [f"init on {'a GPU' if gpu else 'the CPU'}" for gpu in gpus], "their devices")


def assemble(group: Group, set_up: Callable[[Membership], None]) -> Membership:
    """Every wait of `set_up` follows the rules of any other. If it fails, the peers hear why, and nothing is left."""
    group.job.introduce(group.name, max(group.members) + 1)
    state = State(group.job, group.members, group.timeout_seconds)
    state.guard = group.guard
    membership = Membership(dataclasses.replace(group, guard=None), state)
    try:
        set_up(membership)
    except BaseException as error:
        state.abandon(f"failed during start-up with {type(error).__name__}", error)
        membership.leave()
        raise
    state.guard = None
    return membership


def set_up(membership: Membership) -> None:
    group, state = membership.group, membership.state
    require_rank_count(state.size, group.gpu is not None)
    gpu = None if group.gpu is None else get_gpu(group.gpu)
    control = membership.control = LocalControl(group.name, state)
    own = (_PROCESS_TOKEN, os.getpid(), group.gpu), gpu is not None, group.transport == "host"
    contexts, on_gpus, through_host = zip(*control.all_gather("init", own), strict=True)
    require_one_kind_of_device(state, on_gpus)
    transports = [f"init with transport {'host' if each else 'ipc'}" for each in through_host]
    require_alike(state, transports, "their transports")
    membership.transports[None] = SharedMemoryTransport(control)
    if gpu:
        transport = _connect_gpus(membership, control, gpu, among_threads=state.size > 1 and len(set(contexts)) == 1)
        membership.transports[gpu.index], membership.lender = transport, transport.lender


def _connect_gpus(membership: Membership, control: LocalControl, gpu: Gpu, among_threads: bool) -> GpuTransport:
    """Over peer memory wherever that works, and otherwise through the host."""
    found = Interconnect.survey(gpu, functools.partial(control.all_gather, "init"))
    group = membership.group
    group = membership.group = dataclasses.replace(group, channels=group.channels or found.block_budget)

    def connect(way: Interconnect) -> GpuTransport:
        return GpuTransport(control, gpu, way.geometry(group.channels), way.hardware, among_threads)

    has_failed = any(control.all_gather("init", group.link_fault))
    if group.transport == "host" or (has_failed and found.path is Path.PEER):
        return connect(found.through_host())
    if group.transport == "ipc" and found.path is Path.HOST:
        raise AllsumError("transport is 'ipc', and these GPUs have no peer access; expected 'auto' or 'host'")
    try:
        return connect(found)
    except PeerAccessError as error:
        fault, membership.has_damaged_link = str(error), isinstance(error, DamagedLinkError)
    if "SLURM_JOB_ID" in os.environ and any(visible_index(seat.bus_id) is None for seat in found.seats):
        fault += _SLURM_CURE
    if group.transport == "ipc":
        raise AllsumError(fault)
    if control.rank == 0:
        warnings.warn(f"{fault}. GPU arrays go through host memory instead", stacklevel=2)
    membership.group = dataclasses.replace(group, link_fault=fault)
    return connect(found.through_host())
