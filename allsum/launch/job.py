"""What a job is, and the environment of its ranks."""

import _socket  # `socket` builds enums for as long as it takes to start two ranks
import contextlib
import os
from typing import NamedTuple

from allsum.launch.binding import Seat
from allsum.launch.launchers import ALLSUM, MPICH, OPEN_MPI, TORCHRUN

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Job(NamedTuple):
    """Everything that one machine needs to run its ranks. It travels to other machines as JSON."""

    command: list[str]
    directory: str
    exports: dict[str, str]
    ranks_by_node: list[int]
    node_rank: int
    master_address: str
    master_port: int | None  # None: a free one for each attempt
    name: str  # unique to this launch
    run_id: str  # the user's name for it
    under_mpirun: bool
    bind_to: str | None
    tag_output: bool
    log_folder: str | None
    timeout_seconds: float | None
    shutdown_seconds: float | None
    max_restarts: int
    keep_going: bool

    @property
    def size(self) -> int:
        return sum(self.ranks_by_node)

    @property
    def local_size(self) -> int:
        return self.ranks_by_node[self.node_rank]

    def name_of(self, attempt: int) -> str:
        return f"{self.name}.{attempt}"

    def rank_of(self, local_rank: int) -> int:
        return sum(self.ranks_by_node[: self.node_rank]) + local_rank


def rank_environment(job: Job, local_rank: int, seat: Seat, attempt: int, master_port: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(seat.threads), "PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    environment = defaults | os.environ | job.exports
    if not job.under_mpirun:
        # These would describe the launcher's own place under an outer mpirun, not the rank's.
        for name in OPEN_MPI.required + MPICH.required:
            environment.pop(name, None)
    if job.size > 1:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP_FOLDER, environment.get("PYTHONPATH"))))

    rank = job.rank_of(local_rank)
    place = (rank, job.size, local_rank, job.local_size)
    variables = {
        **dict(zip(ALLSUM.required, place, strict=True)),
        **dict(zip(TORCHRUN.required, place, strict=True)),
        "ALLSUM_JOB": job.name_of(attempt),
        "GROUP_RANK": job.node_rank,
        "GROUP_WORLD_SIZE": len(job.ranks_by_node),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": job.size,
        "MASTER_ADDR": job.master_address,
        "MASTER_PORT": master_port,
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 serves PyTorch's store, since the launcher does not
    }
    return environment | {name: str(value) for name, value in variables.items()}


def free_port() -> int:
    with contextlib.closing(_socket.socket()) as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
