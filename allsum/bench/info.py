"""`allsum info`: GPUs, links, libraries, and what would run. It starts no ranks and no CUDA context."""

import contextlib
import importlib.metadata
import itertools
import os
import platform
import shlex
import shutil
from collections.abc import Callable, Iterator

from allsum import settings
from allsum.bench.collectives import options
from allsum.bench.collectives.tune import cross_overs, format_limit
from allsum.bench.report import format_bytes
from allsum.collectives.algorithms.device.workspace import Path
from allsum.collectives.algorithms.tuning import Hardware, default_tuning, load_tuning, saved_for, tuning_path
from allsum.collectives.interconnect import GpuSeat, Interconnect, links_from
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.compiler import nvrtc_version
from allsum.runtime.devices import Gpu, call, driver, driver_version, get_gpu, gpu_count, parse_device, processor_name

Fact = tuple[str, str]

_PACKAGES = ("numpy", "ml_dtypes", "cuda-bindings", "cupy-cuda12x", "cupy-cuda13x", "torch", "mpi4py")


def command(ranks: options.RanksOption = None, device: options.DeviceOption = "auto") -> int:
    """Show the GPUs, their links, the libraries, and what a job of --ranks ranks would run."""
    device = options.resolve_device(device)
    ranks = options.resolve_ranks(ranks, device)
    with options.reporting():
        print("\n\n".join(_section(title, rows) for title, rows in describe(ranks, device).items()))
    return 0


def describe(ranks: int, device: str) -> dict[str, list[Fact]]:
    """By the title of each section. A fact with no name says why a section stops short."""
    sections = {
        f"allsum {importlib.metadata.version('allsum')}": _machine(),
        "GPUs": _gpus(),
        "Libraries": _libraries(),
        "Settings": _settings(),
        f"What {ranks} ranks would run": _choices(ranks, device),
    }
    return {title: list(_until_an_error(facts)) for title, facts in sections.items()}


def _until_an_error(facts: Iterator[Fact]) -> Iterator[Fact]:
    try:
        yield from facts
    except AllsumError as error:
        yield "", str(error)


def _section(title: str, facts: list[Fact]) -> str:
    return "\n".join([title, *(f"  {name:<16} {value}" if name else f"  {value}" for name, value in facts)])


def _machine() -> Iterator[Fact]:
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "CPU", f"{processor_name()}, {len(os.sched_getaffinity(0))} cores"


def _gpus() -> Iterator[Fact]:
    driver()
    gpus = [get_gpu(index) for index in range(gpu_count())]
    for gpu in gpus:
        memory = format_bytes(call("cuDeviceTotalMem", gpu.index))
        yield (
            f"cuda:{gpu.index}",
            f"{gpu.name}, {gpu.arch}, {gpu.multiprocessors} multiprocessors, {memory}, {gpu.uuid}",
        )
    machine = _interconnect(gpus)
    for pair in itertools.combinations(range(len(gpus)), 2):
        yield "link {} - {}".format(*pair), machine.link(*pair).value


def _interconnect(gpus: list[Gpu]) -> Interconnect:
    """As ranks on these GPUs would find it."""
    seats = list(map(GpuSeat.of, gpus))
    return Interconnect(seats, [links_from(gpu, seats) for gpu in gpus])


def _libraries() -> Iterator[Fact]:
    versions: dict[str, Callable[[], tuple[int, ...]]] = {
        "CUDA driver": driver_version,
        "NVRTC": nvrtc_version,
        "NCCL": nccl.version,
    }
    for name, version in versions.items():
        try:
            yield name, ".".join(map(str, version()))
        except AllsumError as error:
            yield name, str(error).removeprefix("CUDA not available: ")
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield package, importlib.metadata.version(package)
    compiler = shlex.split(settings.host_compiler())[0]
    yield "C++ compiler", shutil.which(compiler) or f"{compiler} is missing; collectives on host arrays need it"
    yield "mpirun", shutil.which("mpirun") or "not on PATH"


def _settings() -> Iterator[Fact]:
    yield "cache", str(settings.cache_folder())
    yield "timeout", f"{settings.timeout_seconds():g} s"
    for name, value in sorted(os.environ.items()):
        if name.startswith(("ALLSUM_", "NCCL_")) or name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_MAX_CONNECTIONS"):
            yield name, value


def _choices(ranks: int, device: str) -> Iterator[Fact]:
    if (gpu := parse_device(device)) is None:
        hardware = Hardware(processor_name(), ranks, gpus=0)
        yield "device", "the CPU, over shared memory (transport shm)"
    else:
        machine = _interconnect([get_gpu(rank % gpu_count() if device == "cuda" else gpu) for rank in range(ranks)])
        machine = machine.through_host() if settings.transport() == "host" else machine
        hardware, geometry = machine.hardware, machine.geometry(machine.block_budget)
        sharing = ", shared by the ranks" * (hardware.gpus < ranks)
        way = (
            "through pinned host memory (transport host)"
            if geometry.path is Path.HOST
            else "over peer memory (transport ipc)"
        )
        yield "device", f"{hardware.gpus} × {hardware.processor}{sharing}, {way}"
        if geometry.path is Path.PEER:
            yield "slowest link", machine.slowest.value
            yield (
                "islands",
                f"{geometry.islands} of {ranks // geometry.islands} ranks" if geometry.islands > 1 else "none",
            )
        yield "blocks", f"at most {geometry.channels} for a call"
    tuning, saved = load_tuning(hardware), saved_for(hardware)
    is_measured = saved and tuning != default_tuning(hardware)
    yield (
        "cross-overs",
        str(tuning_path(saved)) if saved and is_measured else "the defaults; `allsum tune` measures them",
    )
    for collective, step, nbytes in cross_overs(tuning):
        yield collective, f"{step}: {format_limit(nbytes)}"
