"""The families of kernels, best first, and the choice among them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from allsum.errors import AllsumError
from allsum.kernels.attention import portable, tiling
from allsum.kernels.attention.hopper import family as hopper
from allsum.kernels.attention.invocation import Invocation
from allsum.kernels.attention.launches import Launches
from allsum.kernels.attention.problem import Problem, find_fault
from allsum.kernels.attention.program import Program
from allsum.kernels.attention.variants import add_neuromorphic, add_variant_inputs


@dataclass(frozen=True)
class Family:
    name: str
    summary: str
    obstacle: Callable[[Problem], str | None]  # why it cannot run a valid problem
    add: Callable[[Launches], None] | None  # None on the CPU


def _needs_tensor_cores(problem: Problem) -> str | None:
    return None if tiling.capability(problem.arch) >= 80 else f"it needs sm_80 or later, and arch is {problem.arch}"


def _forward_obstacle(problem: Problem) -> str | None:
    return "it is a forward kernel" if problem.family == "bwd" else _needs_tensor_cores(problem)


def _backward_obstacle(problem: Problem) -> str | None:
    return "it is a backward kernel" if problem.family != "bwd" else _needs_tensor_cores(problem)


def _decode_obstacle(problem: Problem) -> str | None:
    if (obstacle := _forward_obstacle(problem)) or tiling.is_decode_shaped(problem):
        return obstacle
    if problem.group_mode and not problem.use_paged_kv:
        return "it does not take packed batches of keys"
    return f"it takes {tiling.DECODE_ROWS} queries for each head of keys, not {tiling.rows_per_key_head(problem)}"


def _cpu_obstacle(problem: Problem) -> str | None:
    return None if problem.arch == "cpu" else f"it needs host arrays, and arch is {problem.arch}"


FAMILIES: tuple[Family, ...] = (
    Family(
        "decode",
        "a group's query heads share one read of each split of the keys",
        _decode_obstacle,
        portable.add_decode,
    ),
    Family(
        "hopper_forward",
        "wgmma on tiles loaded by TMA, in persistent blocks",
        lambda problem: _forward_obstacle(problem) or hopper.obstacle(problem),
        hopper.add_forward,
    ),
    Family(
        "hopper_backward",
        "wgmma on tiles loaded by TMA, with a tile of keys resident",
        lambda problem: _backward_obstacle(problem) or hopper.obstacle(problem),
        hopper.add_backward,
    ),
    Family("portable_forward", "mma.sync on tiles loaded by cp.async", _forward_obstacle, portable.add_forward),
    Family("portable_backward", "mma.sync, with a tile of keys resident", _backward_obstacle, portable.add_backward),
    Family("numpy", "tiles in float32, multiplied by NumPy's BLAS", _cpu_obstacle, None),
)


def choose(problem: Problem) -> Family | None:
    return next((family for family in FAMILIES if not family.obstacle(problem)), None)


def explain(problem: Problem) -> str:
    """Text that names the kernel that would run `problem`, and says why each other one would not."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem is a {type(problem).__name__}; expected an FmhaProblem")
    if fault := find_fault(problem):
        return f"{problem}\nno kernel runs it, because {fault}"
    chosen = choose(problem)
    lines = [str(problem), f"runs {chosen.name}: {chosen.summary}" if chosen else "no kernel runs it"]
    for family in FAMILIES:
        if family is not chosen:
            lines.append(f"not {family.name}: {family.obstacle(problem) or 'it could, but is slower here'}")
    return "\n".join(lines)


def plan_on_gpu(invocation: Invocation) -> Program:
    launches = Launches(invocation)
    if invocation.request.variant == "neuromorphic":
        add_neuromorphic(launches)
        return launches.program
    add_variant_inputs(launches)
    launches.add_offset_check()
    problem, arrays = launches.problem, launches.arrays
    if problem.family == "bwd" and not ("output" in arrays and "lse" in arrays):
        arrays["output"] = launches.program.workspace(*invocation.output_result, launches.row_axes)
        arrays["lse"] = launches.program.workspace(*invocation.lse_result, launches.lse_axes)
        _add_kernels(launches, dataclasses.replace(problem, family="fwd"))
    _add_kernels(launches, problem)
    return launches.program


def _add_kernels(launches: Launches, problem: Problem) -> None:
    family = choose(problem)
    if not family or not family.add:
        raise AllsumError(explain(problem))
    launches.problem = problem
    family.add(launches)
