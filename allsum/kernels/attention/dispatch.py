"""The families of kernels, best first, and the choice among them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from allsum.errors import AllsumError
from allsum.kernels.attention import portable, tiling
from allsum.kernels.attention.forward import affordable_splits
from allsum.kernels.attention.hopper import family as hopper
from allsum.kernels.attention.hopper import tiling as hopper_tiling
from allsum.kernels.attention.invocation import Invocation
from allsum.kernels.attention.launches import Launches, Takes
from allsum.kernels.attention.problem import Problem, find_fault
from allsum.kernels.attention.variants import add_neuromorphic, add_variant_inputs
from allsum.kernels.tiles.architectures import capability
from allsum.kernels.tiles.program import Program


@dataclass(frozen=True)
class Family:
    name: str
    summary: str
    obstacle: Callable[[Problem], str | None]  # why it cannot run a valid problem
    add: Callable[[Launches], None] | None  # None on the CPU
    splits: Callable[[Problem, int], int] = lambda problem, multiprocessors: 1  # blocks that share a tile's keys


def _needs_tensor_cores(problem: Problem) -> str | None:
    return None if capability(problem.arch) >= 80 else f"it needs sm_80 or later, and arch is {problem.arch}"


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
        "hopper_decode",
        "as hopper_forward, where a group's query heads share one read of each split of the keys",
        lambda problem: _decode_obstacle(problem) or hopper.obstacle(problem),
        hopper.add_decode,
        hopper_tiling.decode_splits,
    ),
    Family(
        "decode",
        "a group's query heads share one read of each split of the keys",
        _decode_obstacle,
        portable.add_decode,
        tiling.decode_splits,
    ),
    Family(
        "hopper_forward",
        "wgmma on tiles loaded by TMA, in persistent blocks",
        lambda problem: _forward_obstacle(problem) or hopper.obstacle(problem),
        hopper.add_forward,
        hopper.forward_splits,
    ),
    Family(
        "hopper_backward",
        "wgmma on tiles loaded by TMA, with a tile of keys resident",
        lambda problem: _backward_obstacle(problem) or hopper.obstacle(problem),
        hopper.add_backward,
    ),
    Family(
        "portable_forward",
        "mma.sync on tiles loaded by cp.async",
        _forward_obstacle,
        portable.add_forward,
        portable.forward_splits,
    ),
    Family("portable_backward", "mma.sync, with a tile of keys resident", _backward_obstacle, portable.add_backward),
    Family("numpy", "tiles in float32, multiplied by NumPy's BLAS", _cpu_obstacle, None),
)


def choose(problem: Problem) -> Family | None:
    return next((family for family in FAMILIES if not family.obstacle(problem)), None)


def with_splits(problem: Problem, invocation: Invocation) -> Problem:
    """With the number that its kernel chooses, unless the caller did."""
    if invocation.request.num_splits or not problem.batch * problem.seqlen_q or not (family := choose(problem)):
        return problem
    return dataclasses.replace(problem, num_splits=family.splits(problem, invocation.multiprocessors))


def _shares(problem: Problem, tokens: int) -> dict[Takes, Problem]:
    """Only the device knows which of the packed sequences over a cache are prompts, so a kernel for each kind looks.

    The problem of the long ones is that of one prompt among single tokens.
    """
    short = tiling.short_queries(problem)
    if not (problem.group_mode and problem.use_paged_kv and short):
        return {"all": problem}
    long = dataclasses.replace(problem, batch=1, seqlen_q=max(tokens - problem.batch + 1, short + 1))
    shares: dict[Takes, Problem] = {"long_sequences": long} if tokens > short else {}
    return shares | {"short_sequences": dataclasses.replace(problem, seqlen_q=short)}


def explain(problem: Problem) -> str:
    """Text that names the kernel that would run `problem`, and says why each other one would not."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem is a {type(problem).__name__}; expected an FmhaProblem")
    if fault := find_fault(problem):
        return f"{problem}\nno kernel runs it, because {fault}"
    shares = {takes: choose(share) for takes, share in _shares(problem, problem.batch * problem.seqlen_q).items()}
    lines = [str(problem)]
    for takes, chosen in shares.items():
        which = "" if len(set(shares.values())) == 1 else f" for {takes.replace('_', ' ')}"
        lines.append(f"runs {chosen.name}{which}: {chosen.summary}" if chosen else "no kernel runs it")
    for family in FAMILIES:
        if family not in shares.values():
            lines.append(f"not {family.name}: {family.obstacle(problem) or 'it could, but is slower here'}")
    return "\n".join(dict.fromkeys(lines))


def plan_on_gpu(invocation: Invocation) -> Program:
    launches = Launches(invocation)
    if invocation.request.variant == "neuromorphic":
        add_neuromorphic(launches)
        return launches.program
    add_variant_inputs(launches)
    problem, arrays = launches.problem, launches.arrays
    if problem.family == "bwd" and not ("output" in arrays and "lse" in arrays):
        arrays["output"] = launches.program.workspace(*invocation.output_result, launches.row_axes)
        arrays["lse"] = launches.program.workspace(*invocation.lse_result, launches.lse_axes)
        _add_kernels(launches, dataclasses.replace(problem, family="fwd"))
    for launches.takes, share in _shares(problem, invocation.queries).items():
        _add_kernels(launches, share)
    return launches.program


def _add_kernels(launches: Launches, problem: Problem) -> None:
    family, invocation = choose(problem), launches.invocation
    if not family or not family.add:
        raise AllsumError(explain(problem))
    # With a token for each sequence, a long one is unlikely, and its merge would be one more idle kernel.
    is_unlikely = launches.takes == "long_sequences" and invocation.queries < invocation.batch + problem.seqlen_q - 1
    launches.problem = problem if is_unlikely else with_splits(problem, invocation)
    launches.problem = dataclasses.replace(launches.problem, num_splits=affordable_splits(launches))
    family.add(launches)
