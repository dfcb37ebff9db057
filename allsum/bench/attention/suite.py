"""`allsum bench attention`: time and validate attention beside PyTorch's back ends."""

import importlib
import itertools
import statistics
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import typer

from allsum.bench.attention import cases, costs, serving
from allsum.bench.command import CsvOption, JsonOption, PlotOption
from allsum.bench.report import Column, Plot, Report, Row, describe_machine, table_header, table_row
from allsum.bench.timing import time_on_gpu, time_on_host, time_streams
from allsum.errors import CudaNotAvailableError
from allsum.kernels.attention.functions import portable_only
from allsum.runtime.devices import get_gpu, gpu_count

# A GPU's clock follows its power with a lag of tens of milliseconds. In turns that long, each contender would get the
# clock that the one before it had earned.
_TURN_SECONDS, _SETTLING_SECONDS = 0.002, 0.5
_ROUNDS, _HOST_ROUNDS = 30, 4
_CALLS_PER_GRAPH = 8
_LABELS = {"case": 12, "pass": 10, "batch": 5, "length": 6, "dim": 3, "causal": 6, "unit": 7}
_PEERS = ("cudnn", "flash2", "efficient", "bfloat16", "own", "numpy")


def _import_torch() -> Any:
    get_gpu(0)
    try:
        torch = importlib.import_module("torch")
        importlib.import_module("torch.nn.attention")
    except ImportError:
        raise CudaNotAvailableError("CUDA not available: the peers need PyTorch. Install allsum[torch]") from None
    if not torch.cuda.is_available():
        raise CudaNotAvailableError(f"CUDA not available: PyTorch {torch.__version__} cannot use the GPU")
    torch.manual_seed(0)
    return torch


def _turn(function: Callable[[], object], timing: str) -> tuple[Callable[[], object], int]:
    """What keeps the GPU busy with `function` for a turn, and how many calls that makes."""
    each = 1
    if timing == "graph":  # the GPU would outrun the host
        torch, each = sys.modules["torch"], _CALLS_PER_GRAPH
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(each):
                function()
        function = graph.replay
    count = max(1, round(_TURN_SECONDS / time_on_gpu(function, calls=1, repeats=1)[0]))

    def turn() -> None:
        for _ in range(count):
            function()

    return turn, count * each


def _time_in_turns(functions: dict[str, Any], timing: str, sustained: bool) -> dict[str, list[float]]:
    """Seconds for each call. Short turns give all contenders one clock, and sustained ones give each its own."""
    samples: dict[str, list[float]] = defaultdict(list)
    if timing == "host":
        for _, name in itertools.product(range(_HOST_ROUNDS), functions):
            samples[name] += time_on_host(functions[name])
        return samples
    turns = {name: _turn(function, timing) for name, function in functions.items()}
    if sustained:
        for name, (turn, calls) in turns.items():
            count = max(1, round(_SETTLING_SECONDS / time_on_gpu(turn, calls=1, repeats=1)[0]))
            samples[name] = [time_on_gpu(turn, calls=count, repeats=1)[0] / calls]
        return samples
    order = list(turns) * _ROUNDS
    upcoming = iter([order[-1], *order])
    times = time_streams(lambda: turns[next(upcoming)][0](), [0], len(order))[0]
    for name, seconds in zip(order, times, strict=True):
        samples[name].append(seconds / turns[name][1])
    return samples


def _error(case: cases.Case, name: str) -> float:
    """The largest norm of an error over that of the right result, or infinity for NaN."""
    pairs = zip(map(case.sample, case.contenders[name]()), case.expected_of.get(name, case.expected), strict=True)
    errors = [float(((actual - expected) ** 2).sum() / (expected**2).sum()) ** 0.5 for actual, expected in pairs]
    return max(error if error == error else float("inf") for error in errors)


def measure(case: cases.Case, sustained: bool = False) -> Row:
    """Each contender's rate. A peer that refuses the case or gets it wrong has none."""
    error = _error(case, "allsum")
    functions = {}
    for name, function in case.contenders.items():
        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch lists why each other back end is off
                if name != "allsum" and _error(case, name) > case.tolerance:
                    raise RuntimeError("its result is wrong")
        except RuntimeError as refusal:
            print(f"{name} is left out of the next row: {refusal}", file=sys.stderr)
        else:
            functions[name] = function
    rates: dict[str, float] = {}
    for name, seconds in _time_in_turns(functions, case.timing, sustained).items():
        contender = name.partition("/")[0]
        rates[contender] = max(rates.get(contender, 0), case.work / statistics.median(seconds))
    return case.labels | {"unit": case.unit} | rates | {"error": error, "valid": error <= case.tolerance}


def _portable_grid() -> Iterator[Row]:
    with portable_only():
        yield from map(measure, cases.grid(_import_torch(), "portable", ["flash2"]))


def _sustained() -> Iterator[Row]:
    torch = _import_torch()
    for case in itertools.chain(cases.grid(torch, "sustained", ["cudnn"]), cases.float8(torch, "sustained")):
        yield measure(case, sustained=True)


_SUITES: dict[str, Callable[[], Iterable[Row]]] = {
    "grid": lambda: map(measure, cases.grid(_import_torch())),
    "decode": lambda: map(measure, cases.decode(_import_torch())),
    "portable": _portable_grid,
    "uneven": lambda: map(measure, cases.uneven(_import_torch())),
    "float8": lambda: map(measure, cases.float8(_import_torch())),
    "paged": lambda: map(measure, serving.paged_prefill(_import_torch())),
    "odd-pages": lambda: map(measure, serving.odd_pages(_import_torch())),
    "step": lambda: map(measure, serving.step(_import_torch())),
    "float8-cache": lambda: map(measure, serving.float8_caches(_import_torch())),
    "invariant": lambda: map(measure, serving.invariant(_import_torch())),
    "overlap": lambda: costs.overlap(_import_torch()),
    "sustained": _sustained,
    "float32": lambda: map(measure, cases.float32(_import_torch())),
    "memory": lambda: costs.gpu_memory(_import_torch()),
    "compile": costs.first_calls,
    "cpu": lambda: map(measure, cases.cpu()),
    "cpu-memory": costs.cpu_memory,
}


def summarise(rows: Iterable[Row]) -> Iterator[Row]:
    """allsum's rate over each peer's, for each kind of case."""
    ratios = defaultdict(list)
    for row, peer in itertools.product(rows, _PEERS):
        if peer in row:
            ratios[row["case"], row["pass"], peer].append(row["allsum"] / row[peer])
    for (case, phase, peer), values in ratios.items():
        mean = statistics.geometric_mean(values)
        yield {"case": case, "pass": phase, "peer": peer, "geometric_mean": mean, "least": min(values)}


def _plot(report: Report) -> Plot:
    panels: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(
        (row for row in report.rows if "valid" in row),
        key=lambda row: (row["unit"] != "TFLOP/s", row["pass"] != "forward"),
    ):
        title = f"{row['case']}, {row['pass']}, dim {row['dim']} ({row['unit']})"
        for name in filter(row.__contains__, ("allsum", *_PEERS)):
            panels[title][name + ", causal" * row["causal"]].append((row["length"], row[name]))
    curves = {title: {label: sorted(points) for label, points in panel.items()} for title, panel in panels.items()}
    return Plot(curves, "keys", "rate", report.machine.get("gpu", report.machine["cpu"]), "{:.0f}".format, log_y=False)


def command(
    names: Annotated[
        str | None,
        typer.Option(
            "--cases",
            metavar="LIST",
            help=f"Any of {', '.join(_SUITES)}, with commas. The default is grid,decode, or cpu without a GPU.",
        ),
    ] = None,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
    plot_path: PlotOption = None,
) -> int:
    """Time attention beside PyTorch's cuDNN and FlashAttention-2 back ends. Exit with 1 if a result is wrong."""
    chosen = ("grid,decode" if gpu_count() else "cpu").split(",") if names is None else names.split(",")
    if not set(chosen) <= set(_SUITES):
        raise ValueError(f"--cases is {names!r}; expected some of {', '.join(_SUITES)}, with commas between")
    gpu = None if all(name.startswith("cpu") for name in chosen) else 0
    report = Report("attention", json_path, csv_path, plot_path, describe_machine(gpu))
    print(", ".join(f"{key}: {value}" for key, value in report.machine.items()))
    columns = [Column(title, width) for title, width in _LABELS.items()]
    columns += [
        *(Column(name, 9, ".4g") for name in ("allsum", *_PEERS)),
        Column("error", 8, ".1e"),
        Column("valid", 5),
    ]
    print(table_header(columns))
    for row in itertools.chain.from_iterable(_SUITES[name]() for name in chosen):
        report.rows.append(row)
        values = (row.get(column.title) for column in columns)
        print(table_row(columns, [str(value) if isinstance(value, bool) else value for value in values]), flush=True)
    report.summary += summarise(report.rows)
    for line in report.summary:
        print("{case} {pass} against {peer}: geometric mean {geometric_mean:.2f}×, least {least:.2f}×".format(**line))
    report.save(_plot(report))
    return 0 if all(row.get("valid", True) for row in report.rows) else 1
