"""What a job is, and the environment of its ranks."""

import _socket  # `socket` builds enums for as long as it takes to start two ranks
import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from allsum.launch.binding import CpuMap, Seat, seat_ranks, this_machine
from allsum.launch.gpus import Gpu
from allsum.launch.launchers import ALLSUM, LIFE_VARIABLE, MPICH, OPEN_MPI, TORCHRUN
from allsum.launch.logs import Logs

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Job(NamedTuple):
    """Everything that one machine needs to run its ranks. It travels to other machines as JSON."""

    command: list[str]
    directory: str
    exports: dict[str, str]
    ranks_by_node: list[int]
    round_robin: bool  # ranks are numbered one of each node in turn, not node by node
    node_rank: int
    role: str
    nodes_of_other_roles: list[int]
    master_address: str
    master_port: int | None  # None: a free one for each attempt
    name: str  # unique to this launch
    run_id: str  # the user's name for it
    under_mpirun: bool
    bind_to: str | None
    cpu_map: CpuMap
    logs: Logs
    reads_input: bool
    stop_signals: Sequence[int]  # besides those that always stop a job
    timeout_seconds: float | None
    shutdown_seconds: float | None
    max_restarts: int
    keep_going: bool
    replacements: int | None  # in all, of ranks that fail
    trace: str | None  # the absolute path of the file

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Job":
        return Job(**fields)._replace(cpu_map=CpuMap(*fields["cpu_map"]), logs=Logs(*fields["logs"]))

    @property
    def size(self) -> int:
        return sum(self.ranks_by_node)

    @property
    def local_size(self) -> int:
        return self.ranks_by_node[self.node_rank]

    def name_of(self, attempt: int) -> str:
        return f"{self.name}.{attempt}"

    def rank_of(self, local_rank: int) -> int:
        earlier = self.ranks_by_node[: self.node_rank]
        if not self.round_robin:
            return sum(earlier) + local_rank
        return sum(min(ranks, local_rank) for ranks in self.ranks_by_node) + sum(
            ranks > local_rank for ranks in earlier
        )

    def nodes_by_rank(self) -> list[int]:
        nodes = list(enumerate(self.ranks_by_node))
        if not self.round_robin:
            return [node for node, ranks in nodes for _ in range(ranks)]
        return [node for turn in range(max(self.ranks_by_node)) for node, ranks in nodes if turn < ranks]

    def seats(self, gpus: Sequence[Gpu]) -> list[Seat]:
        return seat_ranks(self.local_size, gpus, self.bind_to, this_machine(), self.cpu_map)


def rank_environment(job: Job, local_rank: int, seat: Seat, attempt: int, master_port: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(seat.threads), "PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    environment = defaults | os.environ | job.exports
    environment.pop(LIFE_VARIABLE, None)  # of a job around this one
    if not job.under_mpirun:
        # These would describe the launcher's own place under an outer mpirun, not the rank's.
        for name in OPEN_MPI.required + MPICH.required:
            environment.pop(name, None)
    if job.size > 1:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP_FOLDER, environment.get("PYTHONPATH"))))

    rank = job.rank_of(local_rank)
    place = (rank, job.size, local_rank, job.local_size)
    others = {node: job.ranks_by_node[node] for node in job.nodes_of_other_roles}
    variables = {
        **dict(zip(ALLSUM.required, place, strict=True)),
        **dict(zip(TORCHRUN.required, place, strict=True)),
        "ALLSUM_JOB": job.name_of(attempt),
        "GROUP_RANK": job.node_rank,
        "GROUP_WORLD_SIZE": len(job.ranks_by_node),
        "ROLE_NAME": job.role,
        "ROLE_RANK": rank - sum(ranks for node, ranks in others.items() if node < job.node_rank),
        "ROLE_WORLD_SIZE": job.size - sum(others.values()),
        "MASTER_ADDR": job.master_address,
        "MASTER_PORT": master_port,
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        # Rank 0 serves PyTorch's store, except where the store must outlive it.
        "TORCHELASTIC_USE_AGENT_STORE": job.replacements is not None and job.size > job.local_size,
    }
    return environment | {name: str(value) for name, value in variables.items()}


def free_port() -> int:
    with contextlib.closing(_socket.socket()) as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def is_free(port: int) -> bool:
    """Whether PyTorch's store could listen there."""
    with contextlib.closing(_socket.socket()) as probe:
        probe.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
