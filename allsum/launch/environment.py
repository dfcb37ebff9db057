"""A rank's place in its job, read from the variables that its launcher set."""

import os
import re
import sys
from dataclasses import dataclass
from typing import NamedTuple

from allsum.errors import AllsumError
from allsum.launch.launchers import LAUNCHERS, MOST_RANKS, MOST_RANKS_ON_A_MACHINE, SLURM, Launcher, new_job_name
from allsum.launch.processes import ancestors

__all__ = ["Placement", "find_placement"]

_NO_NAME = {"MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "none"}  # any free port, and torchrun's default
_SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_INTERACTIVE_STEP = str(0xFFFFFFFA)  # Slurm's number for the shell that salloc opens on a node


@dataclass(frozen=True)
class Placement:
    """Where this process stands in its job.

    `job` is equal on all of a job's ranks on one machine, and differs between concurrent jobs and between restarts.
    `launcher` is "allsum", "torchrun", "openmpi", "mpich", "slurm", "mpi" (from a communicator) or "none".
    """

    rank: int
    size: int
    local_rank: int
    local_size: int
    job: str
    launcher: str


def find_placement() -> Placement:
    """This process's place under the innermost launcher that started it, or a world of one."""
    present = [launcher for launcher in LAUNCHERS if _is_present(launcher)]
    if not present:
        return Placement(rank=0, size=1, local_rank=0, local_size=1, job=new_job_name(), launcher="none")
    if len(present) > 1:
        present.sort(key=lambda launcher: _starter(launcher).generations)
    return _read(next(launcher for launcher in present if not _echoes_another(launcher, present)))


def _is_present(launcher: Launcher) -> bool:
    if launcher is not SLURM:
        return any(map(os.environ.get, launcher.required))
    # A batch script has SLURM_PROCID and SLURM_LOCALID too, but only the tasks of `srun` are ranks.
    return any(map(os.environ.get, (SLURM.size, SLURM.local_size))) and not _is_in_slurm_shell()


def _is_in_slurm_shell() -> bool:
    """Whether the step is a shell that someone types in, as after `srun -n 8 --pty bash`.

    SLURM_PTY_PORT alone does not tell: `srun --pty python` has it, and so has an `srun` that was typed in such a shell.
    """
    step = os.environ.get("SLURM_STEP_ID")
    if step == _INTERACTIVE_STEP:
        return True
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get(SLURM.rank) != "0":
        return False
    for process in ancestors():
        program, *arguments = process.command() or [""]
        if program.startswith("slurmstepd"):
            return False
        if not _shares_variables(process.environment() or {}, SLURM):
            break
        if os.path.basename(program).lstrip("-") in _SHELLS and all(word.startswith("-") for word in arguments):
            return True
    # The tree is cut, as in a container. srun names a job after the program of its first step.
    return step == "0" and os.path.basename(os.environ.get("SLURM_JOB_NAME", "")) in _SHELLS


def _shares_variables(environment: dict[str, str], launcher: Launcher) -> bool:
    return all(environment.get(name) == os.environ.get(name) for name in launcher.required + launcher.job)


def _missing(launcher: Launcher) -> list[str]:
    return [name for name in launcher.required if not os.environ.get(name)]


def _is_named(launcher: Launcher) -> bool:
    def is_set(name: str) -> bool:
        return os.environ.get(name, "").strip() not in ("", _NO_NAME.get(name))

    return any(all(map(is_set, names)) for names in launcher.apart)


def _echoes_another(launcher: Launcher, present: list[Launcher]) -> bool:
    """Whether a set of variables that is partial, or names no job, only repeats a fuller one.

    Scripts copy their MPI or Slurm rank into RANK for torch.distributed, and `srun --mpi=pmi2` sets PMI_RANK.
    """

    def fullness(each: Launcher) -> int:
        return 0 if _missing(each) else 1 + _is_named(each)

    def agrees(other: Launcher) -> bool:
        pairs = zip(launcher.required, other.required, strict=True)
        return all(os.environ[own] == os.environ[theirs] for own, theirs in pairs if os.environ.get(own))

    return any(agrees(other) for other in present if fullness(other) > fullness(launcher))


class _Starter(NamedTuple):
    generations: int
    identity: str


def _starter(launcher: Launcher) -> _Starter:
    """The process that set a launcher's variables: the nearest ancestor that was not itself started with them."""
    for generations, process in enumerate(ancestors()):
        theirs = process.environment()
        if theirs is not None and not _shares_variables(theirs, launcher):
            return _Starter(generations, f"{process.pid}@{process.start_ticks}")
    return _Starter(sys.maxsize, "")


def _read(launcher: Launcher) -> Placement:
    if missing := _missing(launcher):
        found = next(name for name in launcher.required if name not in missing)
        raise AllsumError(
            f"{found} is set, as under {launcher.name}, but {', '.join(missing)} "
            f"{'is' if len(missing) == 1 else 'are'} not. Set all of them, or none for a world of one"
        )
    size = _number(launcher.size, 1, MOST_RANKS)
    most_here = min(size, MOST_RANKS_ON_A_MACHINE)
    local_size = _slurm_local_size(most_here) if launcher is SLURM else _number(launcher.local_size, 1, most_here)
    rank = _number(launcher.rank, 0, size - 1)
    local_rank = _number(launcher.local_rank, 0, local_size - 1)
    job = _job_name(launcher, local_size)
    return Placement(rank, size, local_rank, local_size, f"{launcher.name}/{job}", launcher.name)


def _job_name(launcher: Launcher, local_size: int) -> str:
    """Ranks on one machine find each other by this name alone, so it is never a guess."""
    values = [os.environ[name] for name in launcher.job if name in os.environ]
    if _is_named(launcher) and (name := "/".join(values) or _starter(launcher).identity):
        return name
    if local_size == 1:
        return new_job_name()  # it meets no one here, and other machines only through MPI or MASTER_PORT
    if launcher.job:
        names = " or ".join(" and ".join(names) for names in launcher.apart)
        remedy = f"Set {names}, alike for all of its ranks and unlike any other job's, or start it with `allsum run`"
    else:
        remedy = "Start it with `allsum run`, or with an mpirun that sets PMI_FD and that its ranks can see in /proc"
    raise AllsumError(
        f"{launcher.size} is {os.environ[launcher.size]}, but this job has no name, so its ranks could meet those of "
        f"another job on this machine. {remedy}"
    )


def _number(name: str, least: int, most: int) -> int:
    text = os.environ.get(name, "")
    if not re.fullmatch(r"\s*\d{1,18}\s*", text) or not least <= int(text) <= most:
        found = repr(text) if text else "not set"
        raise AllsumError(f"{name} is {found}; expected a whole number from {least} to {most}")
    return int(text)


def _slurm_local_size(most: int) -> int:
    """This node's entry in a list such as `8(x3),4`: eight tasks on each of three nodes, then four."""
    text = os.environ[SLURM.local_size]
    counts: list[int] = []
    for entry in text.split(","):
        match = re.fullmatch(r"(\d{1,18})(?:\(x(\d{1,18})\))?", entry)
        if not match or len(counts) + (nodes := int(match[2] or 1)) > MOST_RANKS:
            raise AllsumError(
                f"{SLURM.local_size} is {text!r}; expected a list such as '8(x3),4', of at most {MOST_RANKS} nodes"
            )
        counts += [int(match[1])] * nodes
    if not 1 <= (count := counts[_number("SLURM_NODEID", 0, len(counts) - 1)]) <= most:
        raise AllsumError(f"{SLURM.local_size} is {text!r}; expected from 1 to {most} tasks on this node")
    return count
