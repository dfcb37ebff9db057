"""Read the options that the collective benchmarks share, and decide where their ranks run."""

import contextlib
import importlib.util
import io
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Annotated, Any

import typer

from allsum.bench.collectives.cases import COLLECTIVES
from allsum.bench.collectives.libraries import nccl_environment, require_nccl
from allsum.bench.ranks.jobs import Job, is_reporter, launcher_ranks
from allsum.collectives.algorithms.device.workspace import MOST_CPU_RANKS
from allsum.collectives.algorithms.tuning import block_budget
from allsum.collectives.bootstrap.machine import require_rank_count
from allsum.errors import CudaNotAvailableError
from allsum.launch.environment import find_placement
from allsum.runtime.devices import driver, get_gpu, gpu_count, missing_package, parse_device

PEER_DEVICES = {"nccl": "cuda", "mpi": "cpu", "gloo": "cpu"}
ALGORITHMS = COLLECTIVES["all_reduce"].algorithms

RanksOption = Annotated[
    int | None,
    typer.Option("--ranks", min=1, help="Default: the launcher's, else one for each GPU and at least 2."),
]
DeviceOption = Annotated[str, typer.Option("--device", help="auto, cpu, cuda, or cuda:N for all ranks on that GPU.")]
AlgorithmOption = Annotated[
    str | None, typer.Option("--algorithm", help=f"Force one of allsum's: {', '.join(ALGORITHMS)}.")
]


def unsupported(short: str, long: str, advice: str) -> Any:
    """An option of nccl-tests that may only be 0, which asks for nothing."""

    def refuse(value: int) -> None:
        if value:
            raise ValueError(f"nccl-tests' {short} ({long}) is not supported; {advice}")

    return typer.Option(short, long, hidden=True, callback=refuse)


def choose(text: str, choices: Collection[str], flag: str) -> str:
    if text not in choices:
        raise ValueError(f"{flag} is {text!r}; expected one of {', '.join(choices)}")
    return text


def collective_named(text: str) -> str:
    """By allsum's name, or by that of nccl-tests' program."""
    name = text.removesuffix("_perf")
    return choose({"alltoall": "all_to_all"}.get(name, name), COLLECTIVES, "the collective")


def require_algorithm(algorithm: str | None, collective: str) -> None:
    if algorithm not in (None, *(known := COLLECTIVES[collective].algorithms)):
        raise ValueError(f"--algorithm is {algorithm!r}; {collective} has {', '.join(known) or 'none to choose from'}")


def parse_size(text: str, flag: str) -> int:
    """Such as 4096, 1.5K, 8M or 1GiB. Units are powers of 1024, as in nccl-tests."""
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMG])I?)?B?", text.strip().upper())):
        raise ValueError(f"{flag} is {text!r}; expected a size such as 4096, 64K or 1G")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))


def parse_number(text: str, flag: str, least: int, most: int) -> int:
    if not text.strip().isdecimal() or not least <= int(text) <= most:
        raise ValueError(f"{flag} is {text!r}; expected a whole number from {least} to {most}")
    return int(text)


def resolve_ranks(ranks: int | None, device: str) -> int:
    launched = launcher_ranks()
    if launched == 1 and ranks:  # as in `srun -n 1 allsum bench --ranks 8`: the one process starts them
        launched = None
    if launched and ranks not in (None, launched):
        raise ValueError(f"--ranks is {ranks}, but the launcher started {launched}")
    ranks = launched or ranks or max(gpu_count() if device == "cuda" else 0, 2)
    if not launched:
        require_rank_count(ranks, device != "cpu")
    return ranks


def ranks_from_nccl_tests(ranks: int | None, gpus: int | None, threads: int | None) -> int | None:
    """--ranks, given nccl-tests' -g and -t, whose product is the ranks of each process."""
    if gpus is None and threads is None:
        return ranks
    each = (gpus or 1) * (threads or 1)
    if (launched := launcher_ranks() or 1) == 1:
        if ranks not in (None, each):
            raise ValueError(f"--ranks is {ranks}, but -g and -t make {each}; give one or the other")
        return each
    if each > 1:
        raise ValueError(
            f"-g and -t ask for {each} ranks in each of the launcher's {launched} processes, but a process is one "
            f"rank here; have the launcher start {launched * each}, and pass -g 1"
        )
    return ranks


def rank_counts(text: str | None, device: str) -> list[int]:
    if text:
        counts = [parse_number(count, "--ranks", 1, MOST_CPU_RANKS) for count in text.split(",")]
        return [resolve_ranks(count, device) for count in dict.fromkeys(counts)]
    if launcher_ranks() or device == "cpu":
        return [resolve_ranks(None, device)]
    return [count for count in (2, 4, 8) if device != "cuda" or not 1 < gpu_count() < count]


def resolve_device(device: str) -> str:
    """Return "cpu", "cuda" or "cuda:N". A GPU that was asked for must work; "auto" says why it passed one over."""
    if device != "auto" and parse_device(device, "--device") is None:
        return "cpu"
    try:
        driver()
        get_gpu(0 if device == "auto" else parse_device(device) or 0)
        if not importlib.util.find_spec("cupy"):
            raise missing_package("CuPy")
    except CudaNotAvailableError as error:
        if device != "auto":
            raise
        if gpu_count():
            print(f"allsum: using the CPU. {error}", file=sys.stderr)
        return "cpu"
    return "cuda" if device == "auto" else device.strip().lower()


def shares_one_gpu(ranks: int, device: str) -> bool:
    """Whether the ranks are threads. Processes would take turns on the GPU, which says nothing about speed."""
    return device != "cpu" and launcher_ranks() != ranks and ranks > (gpu_count() if device == "cuda" else 1)


def make_job(
    function: Callable[..., Iterator[Any]],
    arguments: tuple[Any, ...],
    ranks: int,
    device: str,
    peers: Sequence[str] = (),
) -> Job:
    threads = shares_one_gpu(ranks, device)
    gpu = parse_device(device)
    environment = {}
    if threads:
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        device = f"cuda:{gpu}"
    if "nccl" in peers:
        require_nccl(threads)
        place = find_placement()
        blocks = block_budget(ranks, get_gpu(gpu or 0).multiprocessors) if threads else None
        environment |= nccl_environment(place.local_size == place.size, blocks)
    return Job(function, arguments, ranks, device, threads, "mpi" in peers, environment)


def reporting() -> contextlib.AbstractContextManager[Any]:
    """Under a launcher every rank runs the command, and only the first one prints."""
    return contextlib.nullcontext() if is_reporter() else contextlib.redirect_stdout(io.StringIO())
