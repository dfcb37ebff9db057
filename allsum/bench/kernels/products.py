"""`allsum bench linear`: products with a fixed order, beside cuBLAS on a GPU and NumPy's BLAS on the CPU."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum import kernels
from allsum.bench.collectives.options import parse_number, resolve_device
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.kernels.suite import parse_shapes, start_pytorch
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import time_on_gpu, time_on_host
from allsum.kernels.host import Block
from allsum.kernels.segmented.cpu import threads
from allsum.runtime.devices import parse_device

WEIGHTS = "6144x4096,4096x14336,768x4096,4096x1792"  # of Llama 3 8B on one rank, and on eight
COLD_BYTES = 256 << 20  # copies of a weight take turns until they add up to this, so that no cache holds one
_MOST_COPIES = 1000
SETTLE_SECONDS = 0.15  # BLAS's threads spin for about this long after a call

_MOST_ERROR, _MOST_HALF_ERROR = 1e-5, 2**-8  # by the norm
_TURN_SECONDS, _FEWEST_CALLS = 0.002, 8  # a GPU's clock follows its power, so short turns give both sides the same
_COLUMNS = {
    "weight": Column("weight", 12),
    "rows": Column("rows", 5),
    "allsum_us": Column("allsum µs", 10, ".1f"),
    "blas_us": Column("BLAS µs", 10, ".1f"),
    "ratio": Column("ratio", 6, ".2f"),
    "valid": Column("valid", 5),
}


def _seconds(product: Callable[[Block], object], weights: Sequence[Block]) -> float:
    time.sleep(SETTLE_SECONDS)
    product(weights[-1])
    return time_on_host(lambda: [product(weight) for weight in weights], repeats=1, warmup=0)[0] / len(weights)


def _figures(ours: float, peer: float, valid: object) -> dict[str, Any]:
    return {"allsum_us": ours * 1e6, "blas_us": peer * 1e6, "ratio": peer / ours, "valid": bool(valid)}


def _on_host(shape: tuple[int, int], rows: int, segments: int, rounds: int) -> dict[str, Any]:
    normal = np.random.default_rng(0).standard_normal
    x, weight = normal((rows, shape[1]), np.float32), normal(shape, np.float32)
    weights = [weight.copy() for _ in range(min(-(-COLD_BYTES // weight.nbytes), _MOST_COPIES))]
    out, transposed = np.empty((rows, shape[0]), np.float32), np.empty((shape[0], rows), np.float32)
    ways: list[Callable[[Block], object]] = [
        functools.partial(kernels.linear, x, segments=segments, out=out),
        lambda weight: np.matmul(x, weight.T, out=out),
        lambda weight: np.matmul(weight, x.T, out=transposed),
    ]
    samples = zip(*([_seconds(way, weights) for way in ways] for _ in range(rounds)), strict=True)
    ours, *peers = map(statistics.median, samples)

    result, exact = kernels.linear(x, weight, segments=segments), x[-1] @ weight.T.astype(np.float64)
    is_accurate = np.linalg.norm(result[-1] - exact) <= _MOST_ERROR * np.linalg.norm(exact)
    return _figures(
        ours, min(peers), is_accurate and np.array_equal(result[-1], kernels.linear(x[-1], weight, segments=segments))
    )


def _on_gpu(shape: tuple[int, int], rows: int, segments: int, rounds: int) -> dict[str, Any]:
    torch = sys.modules["torch"]
    x, weight = (torch.randn(each, dtype=torch.bfloat16, device="cuda") for each in ((rows, shape[1]), shape))
    weights = [weight.clone() for _ in range(min(-(-COLD_BYTES // weight.nbytes), _MOST_COPIES))]
    weights *= -(-_FEWEST_CALLS // len(weights))
    graphs = []
    for product in (functools.partial(kernels.linear, segments=segments), torch.nn.functional.linear):
        product(x, weight)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for each in weights:
                product(x, each)
        graphs.append(graph)
    replays = max(round(_TURN_SECONDS / time_on_gpu(graph.replay, calls=1, repeats=1)[0]), 1)
    turns = [time_on_gpu(graph.replay, calls=replays, repeats=1)[0] / len(weights) for graph in graphs * rounds]

    result, exact = kernels.linear(x, weight, segments=segments), x[-1].double() @ weight.double().T
    is_accurate = (result[-1] - exact).norm() <= _MOST_HALF_ERROR * exact.norm()
    is_invariant = torch.equal(result[-1], kernels.linear(x[-1], weight, segments=segments))
    return _figures(statistics.median(turns[::2]), statistics.median(turns[1::2]), is_accurate and is_invariant)


def command(
    weights: Annotated[str, Option(help="Outputs and inputs of each, with commas.")] = WEIGHTS,
    rows: Annotated[str | None, Option(help="With commas. Default: 1,16,256, and 64 and 4096 on a GPU.")] = None,
    segments: Annotated[int, Option(min=1, help="It must divide the inputs.")] = 1,
    rounds: Annotated[int, Option(min=1, help="How often allsum and BLAS take turns.")] = 5,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time linear with segments: in bfloat16 and CUDA graphs on a GPU, and in float32 on the CPU."""
    gpu = parse_device(resolve_device(device))
    report = Report("linear", json_path, csv_path, machine=describe_machine(gpu))
    rows = rows or ("1,16,256" if gpu is None else "1,16,64,256,4096")
    counts, shapes = (
        [parse_number(count, "--rows", 1, 1 << 16) for count in rows.split(",")],
        parse_shapes(weights, "--weights"),
    )
    if gpu is not None:
        start_pytorch(gpu)
    where, columns = report.machine.get("gpu", f"{report.machine['cpu']}, {threads()} threads"), list(_COLUMNS.values())
    print(f"# {where}, segments={segments}\n{table_header(columns)}")
    for shape in shapes:
        for count in counts:
            figures = (_on_host if gpu is None else _on_gpu)(shape, count, segments, rounds)
            report.rows.append(row := {"weight": "{}x{}".format(*shape), "rows": count, "segments": segments} | figures)
            shown = row | {"valid": "yes" if row["valid"] else "NO"}
            print(table_row(columns, [shown[key] for key in _COLUMNS]), flush=True)
    for count in dict.fromkeys(counts):
        ratios = [row["ratio"] for row in report.rows if row["rows"] == count]
        mean = statistics.geometric_mean(ratios)
        report.summary.append({"rows": count, "mean_ratio": mean, "least_ratio": min(ratios)})
        print(f"Rows {count}: geometric mean {mean:.2f}×, least {min(ratios):.2f}×")
    ratios = [row["ratio"] for row in report.rows]
    print(f"All: geometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×")
    report.save()
    return 0 if all(row["valid"] for row in report.rows) else 1
