"""Set up allsum's own transports among the ranks of one machine."""

import dataclasses
import os
from collections.abc import Callable, Sequence

from allsum.collectives.algorithms.device.workspace import MOST_CPU_RANKS, MOST_GPU_RANKS
from allsum.collectives.bootstrap.membership import Group, Membership, PeerAccessError
from allsum.collectives.control.base import JointError
from allsum.collectives.control.local import LocalControl
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import mismatch
from allsum.collectives.memory.gpu import supports_descriptors
from allsum.collectives.transports.ipc import GpuSeat, IpcTransport, channels_for
from allsum.collectives.transports.shm import SharedMemoryTransport
from allsum.runtime.devices import get_gpu

_PROCESS_TOKEN = os.urandom(8)  # process ids alone repeat across containers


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
        if not isinstance(error, PeerAccessError):
            state.abandon(f"failed during start-up with {type(error).__name__}", error)
        membership.leave()
        raise
    state.guard = None
    return membership


def set_up(membership: Membership) -> None:
    group, state, seat = membership.group, membership.state, None
    require_rank_count(state.size, group.gpu is not None)
    if gpu := None if group.gpu is None else get_gpu(group.gpu):
        seat = GpuSeat(gpu.uuid, gpu.name, gpu.multiprocessors, supports_descriptors(gpu))
    control = membership.control = LocalControl(group.name, state)
    processes, seats = zip(*control.all_gather("init", ((_PROCESS_TOKEN, os.getpid()), seat)), strict=True)
    require_one_kind_of_device(state, seats)
    membership.transports[None] = SharedMemoryTransport(control)
    if not gpu:
        return
    membership.group = dataclasses.replace(group, channels=group.channels or channels_for(seats))
    among_threads = state.size > 1 and len(set(processes)) == 1
    try:
        membership.transports[gpu.index] = IpcTransport(control, gpu, seats, membership.group.channels, among_threads)
    except JointError as error:
        if state.size == 1 or among_threads:
            raise
        raise PeerAccessError(str(error)) from None
