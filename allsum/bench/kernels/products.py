"""`allsum bench linear`: products with a fixed order on the CPU, beside NumPy's BLAS."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum import kernels
from allsum.bench.collectives.options import parse_number
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.kernels.suite import parse_shapes
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import time_on_host
from allsum.kernels.host import Block
from allsum.kernels.segmented.cpu import threads

WEIGHTS = "6144x4096,4096x14336,768x4096,4096x1792"  # of Llama 3 8B on one rank, and on eight
COLD_BYTES = 256 << 20  # copies of a weight take turns until they add up to this, so that no cache holds one
SETTLE_SECONDS = 0.15  # BLAS's threads spin for about this long after a call

_MOST_ERROR = 1e-5  # by the norm
_COLUMNS = {
    "weight": Column("weight", 12),
    "rows": Column("rows", 5),
    "allsum_us": Column("allsum µs", 10, ".0f"),
    "blas_us": Column("BLAS µs", 10, ".0f"),
    "ratio": Column("ratio", 6, ".2f"),
    "valid": Column("valid", 5),
}


def _seconds(product: Callable[[Block], object], weights: Sequence[Block]) -> float:
    time.sleep(SETTLE_SECONDS)
    product(weights[-1])
    return time_on_host(lambda: [product(weight) for weight in weights], repeats=1, warmup=0)[0] / len(weights)


def _measure(x: Block, weights: Sequence[Block], segments: int, rounds: int) -> dict[str, Any]:
    out, transposed = np.empty((len(x), len(weights[0])), np.float32), np.empty((len(weights[0]), len(x)), np.float32)
    ways: list[Callable[[Block], object]] = [
        functools.partial(kernels.linear, x, segments=segments, out=out),
        lambda weight: np.matmul(x, weight.T, out=out),
        lambda weight: np.matmul(weight, x.T, out=transposed),
    ]
    samples = zip(*([_seconds(way, weights) for way in ways] for _ in range(rounds)), strict=True)
    ours, *peers = map(statistics.median, samples)

    result, exact = kernels.linear(x, weights[0], segments=segments), x[-1] @ weights[0].T.astype(np.float64)
    is_accurate = np.linalg.norm(result[-1] - exact) <= _MOST_ERROR * np.linalg.norm(exact)
    is_invariant = np.array_equal(result[-1], kernels.linear(x[-1], weights[0], segments=segments))
    times = {"allsum_us": ours * 1e6, "blas_us": min(peers) * 1e6, "ratio": min(peers) / ours}
    return times | {"valid": bool(is_accurate and is_invariant)}


def command(
    weights: Annotated[str, Option(help="Outputs and inputs of each, with commas.")] = WEIGHTS,
    rows: Annotated[str, Option(help="Row counts, with commas.")] = "1,16,256",
    segments: Annotated[int, Option(min=1, help="It must divide the inputs.")] = 1,
    rounds: Annotated[int, Option(min=1, help="How often allsum and BLAS take turns.")] = 5,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time linear with segments in float32 on the CPU, beside the faster of BLAS's two orders of the operands."""
    report = Report("linear", json_path, csv_path, machine=describe_machine(None))
    counts = [parse_number(count, "--rows", 1, 1 << 16) for count in rows.split(",")]
    shapes, normal = parse_shapes(weights, "--weights"), np.random.default_rng(0).standard_normal
    columns = list(_COLUMNS.values())
    print(f"# {report.machine['cpu']}, {threads()} threads, segments={segments}\n{table_header(columns)}")
    for shape in shapes:
        weight = normal(shape, np.float32)
        copies = [weight.copy() for _ in range(min(-(-COLD_BYTES // weight.nbytes), 1000))]
        for count in counts:
            figures = _measure(normal((count, shape[1]), np.float32), copies, segments, rounds)
            report.rows.append(row := {"weight": "{}x{}".format(*shape), "rows": count, "segments": segments} | figures)
            shown = row | {"valid": "yes" if row["valid"] else "NO"}
            print(table_row(columns, [shown[key] for key in _COLUMNS]), flush=True)
    for count in dict.fromkeys(counts):
        ratios = [row["ratio"] for row in report.rows if row["rows"] == count]
        mean = statistics.geometric_mean(ratios)
        report.summary.append({"rows": count, "mean_ratio": mean, "least_ratio": min(ratios)})
        print(f"Rows {count}: geometric mean {mean:.2f}×, least {min(ratios):.2f}×")
    report.save()
    return 0 if all(row["valid"] for row in report.rows) else 1
