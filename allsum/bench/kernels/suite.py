"""`allsum bench kernels`: time each kernel beside PyTorch and a plain copy, and validate it."""

import functools
import importlib.util
import re
import statistics
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.report import Column, Report, describe_machine, progress, table_header, table_row
from allsum.bench.timing import time_on_gpu, time_on_host
from allsum.errors import AllsumError, CudaNotAvailableError
from allsum.runtime.devices import device_name, get_gpu, gpu_count, parse_device

if TYPE_CHECKING:
    from allsum.bench.kernels.trials import Trial

_GPU_SHAPES, _CPU_SHAPES = "32768x4096,8192x32768,2048x131072", "2048x4096"
_DTYPES = ("float16", "bfloat16", "float32")
_GRAPH_CALLS, _HOST_CALLS = 32, 500

_COLUMNS = {
    "kernel": Column("kernel", 22),
    "case": Column("case", 16),
    "allsum_us": Column("allsum µs", 10, ".1f"),
    "gigabytes_per_second": Column("GB/s", 7, ".0f"),
    "share_of_copy": Column("of copy", 7, ".1%"),
    "pytorch_us": Column("PyTorch µs", 10, ".1f"),
    "compiled_us": Column("compile µs", 10, ".1f"),
    "numpy_us": Column("NumPy µs", 10, ".1f"),
    "speedup": Column("speedup", 7, ".2f"),
    "valid": Column("valid", 5),
}


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[KERNEL]...", help="The default is all of them.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str | None, typer.Option(help="The default is bfloat16 on a GPU and float32 on the CPU.")] = None,
    shapes: Annotated[str | None, typer.Option(help=f"Rows and widths. On a GPU the default is {_GPU_SHAPES}.")] = None,
    matrix: Annotated[int | None, typer.Option(min=1, help="The side of matrices: 4096, or 1024 on the CPU.")] = None,
    vocabulary: Annotated[int, typer.Option(min=64, help="The width of the logits that are sampled.")] = 128_256,
    rounds: Annotated[int, typer.Option(min=1, help="How often allsum and its peers take turns.")] = 3,
    compile: Annotated[bool, typer.Option("--compile", help="Time torch.compile too, which is slow to start.")] = False,
    json: JsonOption = None,
    csv: CsvOption = None,
) -> int:
    """Time each kernel beside PyTorch and a plain copy, and validate it. The speedup is over the fastest peer."""
    gpu = (0 if gpu_count() else None) if device == "auto" else parse_device(device, "--device")
    dtype = dtype or ("float32" if gpu is None else "bfloat16")
    if dtype not in _DTYPES:
        raise ValueError(f"--dtype is {dtype!r}; expected one of {', '.join(_DTYPES)}")
    sizes = parse_shapes(shapes or (_CPU_SHAPES if gpu is None else _GPU_SHAPES), "--shapes")
    report = Report("kernels", json, csv, machine=describe_machine(gpu))
    torch = start_pytorch(gpu)
    from allsum.bench.kernels.trials import TRIALS, Setup

    if unknown := [name for name in names or () if name not in TRIALS]:
        raise ValueError(f"there is no kernel {unknown[0]!r}; expected some of {', '.join(TRIALS)}")
    setup = Setup(
        device_name(gpu), getattr(torch, dtype), sizes, matrix or (1024 if gpu is None else 4096), vocabulary, compile
    )
    report.machine["pytorch"] = torch.__version__
    hidden = ["compiled_us"] * (not compile) + ["numpy_us"] * (gpu is not None)
    columns = {key: column for key, column in _COLUMNS.items() if key not in hidden}
    print(f"# {report.machine.get('gpu', report.machine['cpu'])}, {dtype}, PyTorch {torch.__version__}")
    print(table_header(list(columns.values())))
    with progress(len(names or TRIALS), "kernels") as advance:
        for name in names or TRIALS:
            for trial in TRIALS[name](setup):
                row = {"kernel": name, "dtype": dtype, **_measure(trial, gpu is not None, rounds)}
                report.rows.append(row)
                shown = row | {"valid": "yes" if trial.valid else "NO"}
                print(table_row(list(columns.values()), [shown.get(key) for key in columns]), flush=True)
            advance()
    report.save()
    if wrong := dict.fromkeys(row["kernel"] for row in report.rows if not row["valid"]):
        print(f"allsum bench kernels: wrong results from {', '.join(wrong)}", file=sys.stderr)
    return 1 if wrong else 0


def parse_shapes(text: str, flag: str) -> list[tuple[int, int]]:
    matches = [re.fullmatch(r"([1-9][0-9]*)x([1-9][0-9]*)", shape.strip()) for shape in text.split(",")]
    if not all(matches):
        raise ValueError(f"{flag} is {text!r}; expected ROWSxWIDTH, such as 32768x4096, or several with commas")
    return [(int(match[1]), int(match[2])) for match in matches if match]


def start_pytorch(gpu: int | None) -> Any:
    if not importlib.util.find_spec("torch"):
        raise AllsumError("this benchmark needs PyTorch as its peer. Install the extra: allsum[torch]")
    import torch

    if gpu is not None:
        if not torch.cuda.is_available():
            raise CudaNotAvailableError(
                f"CUDA not available: PyTorch {torch.__version__} cannot use {get_gpu(gpu).name}"
            )
        torch.cuda.set_device(gpu)
    torch.manual_seed(0)
    return torch


def _timer(call: Callable[[], object], clock: str, on_gpu: bool) -> Callable[[], list[float]]:
    """A function that gives a few samples of the seconds that one call takes."""
    if clock == "host" or not on_gpu:
        return functools.partial(time_on_host, call, calls=_HOST_CALLS if clock == "host" else 1, repeats=3)
    call()
    if clock == "stream":
        return functools.partial(time_on_gpu, call, calls=5, repeats=3)
    torch = sys.modules["torch"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_GRAPH_CALLS):
            call()
    return lambda: [seconds / _GRAPH_CALLS for seconds in time_on_gpu(graph.replay, calls=1, repeats=3)]


def _measure(trial: "Trial", on_gpu: bool, rounds: int) -> dict[str, Any]:
    """Contenders take turns, so that a drifting clock or temperature favours none."""
    timers = {name: _timer(call, trial.clock, on_gpu) for name, call in trial.calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in reversed(timers) if turn % 2 else timers:
            samples[name] += timers[name]()
    seconds = {name: statistics.median(values) for name, values in samples.items()}
    rate = trial.nbytes / seconds["allsum"]
    return {
        "case": trial.case,
        **{f"{name}_us": value * 1e6 for name, value in seconds.items()},
        "gigabytes_per_second": rate / 1e9 or None,
        "share_of_copy": rate * seconds["copy"] / trial.copied_bytes if "copy" in seconds else None,
        "speedup": min(value for name, value in seconds.items() if name not in ("allsum", "copy")) / seconds["allsum"],
        "valid": trial.valid,
    }
