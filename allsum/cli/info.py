"""`allsum info`: GPUs, links, libraries, and what would run. It starts no ranks and no CUDA context."""

import contextlib
import importlib.metadata
import os
import platform
import shlex
import shutil
from collections.abc import Callable, Iterator
from typing import Any

from allsum import settings
from allsum.bench.collectives import options
from allsum.bench.collectives.tune import cross_overs, format_limit
from allsum.bench.command import run_command
from allsum.bench.report import format_bytes
from allsum.collectives.algorithms.tuning import Hardware, default_tuning, load_tuning, tuning_path
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.compiler import nvrtc_version
from allsum.runtime.devices import Gpu, call, driver, driver_version, get_gpu, gpu_count, parse_device, processor_name

_PACKAGES = ("numpy", "ml_dtypes", "cuda-bindings", "cupy-cuda12x", "cupy-cuda13x", "torch", "mpi4py")
# NVML's levels of the nearest thing that two GPUs share.
_PATHS = {0: "board", 10: "PCIe switch", 20: "PCIe switches", 30: "host bridge", 40: "NUMA node", 50: "sockets"}


def main(argv: list[str]) -> int:
    return run_command(command, argv, "allsum info")


def command(ranks: options.RanksOption = None, device: options.DeviceOption = "auto") -> int:
    """Show the GPUs, their links, the libraries, and what a job of --ranks ranks would run."""
    device = options.resolve_device(device)
    ranks = options.resolve_ranks(ranks, device)
    sections = {
        f"allsum {importlib.metadata.version('allsum')}": _machine,
        "GPUs": _gpus,
        "Libraries": _libraries,
        "Settings": _settings,
        f"What {ranks} ranks would run": lambda: _choices(ranks, device),
    }
    with options.reporting():
        print("\n\n".join(_section(title, rows) for title, rows in sections.items()))
    return 0


def _section(title: str, rows: Callable[[], Iterator[tuple[str, str]]]) -> str:
    lines = [title]
    try:
        lines.extend(f"  {name:<16} {value}" for name, value in rows())
    except AllsumError as error:
        lines.append(f"  {error}")
    return "\n".join(lines)


def _machine() -> Iterator[tuple[str, str]]:
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "CPU", f"{processor_name()}, {len(os.sched_getaffinity(0))} cores"


def _gpus() -> Iterator[tuple[str, str]]:
    driver()
    gpus = [get_gpu(index) for index in range(gpu_count())]
    for gpu in gpus:
        memory = format_bytes(call("cuDeviceTotalMem", gpu.index))
        yield (
            f"cuda:{gpu.index}",
            f"{gpu.name}, {gpu.arch}, {gpu.multiprocessors} multiprocessors, {memory}, {gpu.uuid}",
        )
    for first in gpus:
        for second in gpus[first.index + 1 :]:
            pair = first.index, second.index
            access = call("cuDeviceCanAccessPeer", *pair) and call("cuDeviceCanAccessPeer", *pair[::-1])
            yield "link {} - {}".format(*pair), f"{_link(first, second)}, {'' if access else 'no '}peer access"


def _link(first: Gpu, second: Gpu) -> str:
    try:
        import pynvml
    except ImportError:
        return "kind unknown without nvidia-ml-py"
    try:
        pynvml.nvmlInit()
        handles: list[Any] = [pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in (first, second)]
        if pynvml.nvmlDeviceGetP2PStatus(*handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
            return "NVLink"
        return f"PCIe across {_PATHS.get(pynvml.nvmlDeviceGetTopologyCommonAncestor(*handles), 'an unknown path')}"
    except pynvml.NVMLError as error:
        return f"kind unknown (NVML: {error})"


def _libraries() -> Iterator[tuple[str, str]]:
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


def _settings() -> Iterator[tuple[str, str]]:
    yield "cache", str(settings.cache_folder())
    yield "timeout", f"{settings.timeout_seconds():g} s"
    for name, value in sorted(os.environ.items()):
        if name.startswith(("ALLSUM_", "NCCL_")) or name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_MAX_CONNECTIONS"):
            yield name, value


def _choices(ranks: int, device: str) -> Iterator[tuple[str, str]]:
    if (gpu := parse_device(device)) is None:
        hardware = Hardware(processor_name(), ranks, gpus=0)
        yield "device", "the CPU, over shared memory (transport shm)"
    else:
        hardware = Hardware(get_gpu(gpu).name, ranks, min(ranks, gpu_count()) if device == "cuda" else 1)
        sharing = ", shared by the ranks" * (hardware.gpus < ranks)
        yield "device", f"{hardware.gpus} × {hardware.processor}{sharing}, over peer memory (transport ipc)"
    tuning = load_tuning(hardware)
    measured = tuning != default_tuning(hardware)
    yield "cross-overs", str(tuning_path(hardware)) if measured else "the defaults; `allsum tune` measures them"
    for collective, step, nbytes in cross_overs(tuning):
        yield collective, f"{step}: {format_limit(nbytes)}"
