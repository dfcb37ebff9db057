"""The variables through which each launcher tells a rank its place."""

import os
from typing import NamedTuple

# Far beyond any real job. They turn a mistyped count into an error, before it uses up memory or processes.
MOST_RANKS = 1 << 20
MOST_RANKS_ON_A_MACHINE = 4096

LIFE_VARIABLE = "ALLSUM_REPLACED"  # how often this rank has been. It is set only under `allsum run --replace`


class Launcher(NamedTuple):
    """The names of one launcher's variables."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...]  # together, these name a job
    apart: tuple[tuple[str, ...], ...]  # any one of these sets shows that concurrent jobs have different names

    @property
    def required(self) -> tuple[str, ...]:
        return self.rank, self.size, self.local_rank, self.local_size


ALLSUM = Launcher(
    "allsum",
    "ALLSUM_RANK",
    "ALLSUM_SIZE",
    "ALLSUM_LOCAL_RANK",
    "ALLSUM_LOCAL_SIZE",
    ("ALLSUM_JOB",),
    apart=(("ALLSUM_JOB",),),
)
TORCHRUN = Launcher(
    "torchrun",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    apart=(("MASTER_PORT",), ("TORCHELASTIC_RUN_ID",)),
)
OPEN_MPI = Launcher(
    "openmpi",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    # Open MPI 4's namespace is a 16-bit hash, which two jobs can share; the address of their daemons they cannot.
    ("PMIX_NAMESPACE", "PMIX_SERVER_URI2"),
    apart=(("PMIX_NAMESPACE",),),
)
# MPICH gives its jobs no name, but one proxy process starts all of a job's ranks on a machine. PMI_FD leads to it.
MPICH = Launcher("mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", (), apart=(("PMI_FD",),))
SLURM = Launcher(
    "slurm",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    "SLURM_STEP_TASKS_PER_NODE",
    ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    apart=(("SLURM_JOB_ID", "SLURM_STEP_ID"),),
)
# The usual nesting, inside first. It decides where the process tree cannot.
LAUNCHERS = (ALLSUM, TORCHRUN, OPEN_MPI, MPICH, SLURM)


def new_job_name() -> str:
    return os.urandom(16).hex()


def require_within_limits(ranks: int, machines: int) -> None:
    if ranks > MOST_RANKS:
        raise ValueError(f"the job would have {ranks} ranks; the limit is {MOST_RANKS}")
    if (on_one := -(-ranks // machines)) > MOST_RANKS_ON_A_MACHINE:
        raise ValueError(f"one machine would have {on_one} ranks; the limit is {MOST_RANKS_ON_A_MACHINE}")
