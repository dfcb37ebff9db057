"""`init`: from a launcher's environment, a store or MPI, and the caller's choices, to a communicator."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from allsum import settings
from allsum.collectives.bootstrap.healing import Healer, is_replaced
from allsum.collectives.bootstrap.joining import join
from allsum.collectives.bootstrap.launcher import tell_of_evictions, watching_exits
from allsum.collectives.bootstrap.membership import ENGINES, Group
from allsum.collectives.communicator import Communicator, resolve_timeout
from allsum.collectives.control.mesh import machine_identity
from allsum.collectives.health.job import Job
from allsum.collectives.health.state import State
from allsum.collectives.requests import whole_number
from allsum.collectives.signature import MOST_RANKS
from allsum.errors import CudaNotAvailableError
from allsum.launch.environment import Placement, find_placement
from allsum.runtime.devices import call, get_gpu, gpu_count, parse_device

_ON_ONE_MACHINE = ("ipc", "host", "shm")
TRANSPORTS = ("auto", *_ON_ONE_MACHINE, *ENGINES)

_DEVICE_OF = {"ipc": "cuda", "host": "cuda", "nccl": "cuda", "shm": "cpu", "mpi": "cpu", "gloo": "cpu"}

_generations = itertools.count()  # ranks call init in the same order, so their nth calls meet


def init(
    *,
    device: str = "auto",
    timeout: float | None = None,
    transport: str = "auto",
    mpi_comm: Any = None,
    store: Any = None,
    rank: int | None = None,
    size: int | None = None,
) -> Communicator:
    """Join the job that the launcher started. With no launcher, make a world of one.

    `device` is "auto", "cpu", "cuda" or "cuda:N". The chosen GPU becomes this thread's current one.
    `timeout` is how many seconds a rank waits for the others, at start-up and in each call.
    `transport` is "auto", or "ipc", "host", "shm", "nccl", "mpi" or "gloo" to force it.
    In place of a launcher's ranks, join those of `mpi_comm`, or be `rank` of `size` that meet in a key-value `store`.
    """
    timeout_seconds, (source, chosen) = resolve_timeout(timeout), resolve_transport(transport)
    settings.most_blocks()
    gpu = choose_gpu(device, 0, transport)  # so that a bad one is refused before any wait
    placement = None
    if store is not None or rank is not None or size is not None:
        if mpi_comm is not None:
            raise ValueError("mpi_comm and store are both given; expected one way to meet")
        group, local_rank, local_size = _from_store(store, rank, size, timeout_seconds, chosen)
    elif mpi_comm is not None:
        group, local_rank, local_size = _from_mpi(mpi_comm, timeout_seconds, chosen)
    else:
        group, local_rank, local_size = _from_launcher(placement := find_placement(), timeout_seconds, chosen)
    if local_size < len(group.members) and chosen in _ON_ONE_MACHINE:
        raise ValueError(
            f"{source} is {chosen!r}, which cannot leave a machine, and this one has {local_size} of the "
            f"job's {len(group.members)} ranks; expected one of auto, {', '.join(ENGINES)}"
        )
    gpu = None if gpu is None else choose_gpu(device, local_rank, transport)
    if placement and is_replaced(placement):
        _use(gpu)
        return Communicator(Healer(placement, dataclasses.replace(group, gpu=gpu)).start())
    with watching_exits(placement, group.members) as guard:
        return start(dataclasses.replace(group, gpu=gpu, guard=guard))


def start(group: Group) -> Communicator:
    _use(group.gpu)
    return Communicator(join(group))


def _use(gpu: int | None) -> None:
    if gpu is not None:
        call("cuCtxSetCurrent", get_gpu(gpu).context)
        # CuPy follows that. PyTorch may not: it remembers a device that it was told of before that had a context.
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.cuda.set_device(gpu)


def _from_launcher(placement: Placement, timeout_seconds: float, transport: str) -> tuple[Group, int, int]:
    generation = str(next(_generations))
    job, members = Job.named(placement.job, placement.rank), tuple(range(placement.size))
    job.introduce(placement.job, placement.size)
    job.tell_launcher = functools.partial(tell_of_evictions, placement)
    group = Group(f"{placement.job}/{generation}", job, members, None, timeout_seconds, transport)
    if placement.local_size < placement.size and transport not in _ON_ONE_MACHINE:
        from allsum.collectives.bootstrap import network

        # Ranks are neighbours if one launcher started them, and their Unix sockets can reach each other.
        connect, machine = (
            network.across_machines(placement, generation, transport),
            (machine_identity(), placement.job),
        )
        group = dataclasses.replace(group, connect=connect, machine=machine)
    return group, placement.local_rank, placement.local_size


def _from_mpi(mpi_comm: Any, timeout_seconds: float, transport: str) -> tuple[Group, int, int]:
    from allsum.collectives.bootstrap import network
    from allsum.collectives.bootstrap.store import digest
    from allsum.collectives.network.engines.mpi import gather_bytes

    mpi = sys.modules.get("mpi4py.MPI")  # importing it would initialise MPI
    if mpi is None or not isinstance(mpi_comm, mpi.Intracomm):
        raise TypeError(f"mpi_comm is a {type(mpi_comm).__name__}; expected an mpi4py intracommunicator")
    if mpi_comm == mpi.COMM_NULL:
        raise ValueError("mpi_comm is MPI.COMM_NULL; expected a communicator that this process belongs to")
    with _starting(mpi_comm.rank, mpi_comm.size, timeout_seconds) as state:
        own = f"{os.urandom(16).hex()} {digest(machine_identity())}".encode()
        names, machines = zip(*(each.decode().split() for each in gather_bytes(mpi_comm, own, state)), strict=True)
    group, local_rank, local_size = _among(names[0], list(machines), state, transport)
    if transport == "mpi" or (local_size < state.size and transport != "gloo"):
        group = dataclasses.replace(group, connect=network.through_mpi(mpi_comm))
    elif local_size < state.size:
        from allsum.collectives.network.engines.gloo import meet_at_master

        group = dataclasses.replace(group, connect=lambda state: meet_at_master(names[0], state).everyone())
    return group, local_rank, local_size


def _from_store(store: Any, rank: Any, size: Any, timeout_seconds: float, transport: str) -> tuple[Group, int, int]:
    from allsum.collectives.bootstrap import network
    from allsum.collectives.bootstrap.store import meet

    if not (hasattr(store, "set") and hasattr(store, "get")):
        raise TypeError(f"store is a {type(store).__name__}; expected one with set and get, to go with rank and size")
    if not 0 <= whole_number(rank, "rank") < whole_number(size, "size"):
        raise ValueError(f"rank is {rank} and size is {size}; expected a rank from 0 to size - 1")
    with _starting(int(rank), int(size), timeout_seconds) as state:
        name, machines = meet(store, state)
    group, local_rank, local_size = _among(name, machines, state, transport)
    if local_size < state.size and transport != "mpi":
        group = dataclasses.replace(group, connect=network.through_store(store, name))
    return group, local_rank, local_size


@contextlib.contextmanager
def _starting(rank: int, size: int, timeout_seconds: float) -> Iterator[State]:
    """For the waits of ranks that have yet to learn the name of their job."""
    if size > MOST_RANKS:
        raise ValueError(f"this job has {size} ranks; the limit is {MOST_RANKS}")
    with contextlib.closing(State(Job(rank), range(size), timeout_seconds)) as state:
        yield state


def _among(name: str, machines: list[str], state: State, transport: str) -> tuple[Group, int, int]:
    own = machines[state.rank]
    group = Group(name, state.job, state.members, None, state.timeout_seconds, transport, machine=own)
    return group, machines[: state.rank].count(own), machines.count(own)


def resolve_transport(transport: str = "auto") -> tuple[str, str]:
    """What chose the transport, and its name."""
    source, transport = (
        ("ALLSUM_TRANSPORT", settings.transport() or "auto") if transport == "auto" else ("transport", transport)
    )
    if transport not in TRANSPORTS:
        raise ValueError(f"{source} is {transport!r}; expected one of {', '.join(TRANSPORTS)}")
    return source, transport


def choose_gpu(device: Any, local_rank: int, transport: str = "auto") -> int | None:
    """This rank's GPU, or None for the CPU. Ranks that outnumber the GPUs share them."""
    source, transport = resolve_transport(transport)
    word = str(device).strip().lower()
    if word == "auto":
        word = _DEVICE_OF.get(transport) or _best_device()
    gpu = parse_device(word)
    if _DEVICE_OF.get(transport) == ("cuda" if gpu is None else "cpu"):
        raise ValueError(f"{source} is {transport!r}, which cannot serve device {device!r}")
    if gpu is None:
        return None
    return get_gpu(local_rank % max(gpu_count(), 1) if word == "cuda" else gpu).index


def _best_device() -> str:
    if not gpu_count():
        return "cpu"
    try:
        get_gpu(0)
    except CudaNotAvailableError as error:
        warnings.warn(f"this machine has a GPU, but allsum runs on the CPU. {error}", stacklevel=4)
        return "cpu"
    return "cuda"
