"""`allsum bench all_reduce_rms_norm`: the fused kernel beside allsum's two calls, and beside NCCL and then the norm."""

import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.collectives.cases import Case, Trial
from allsum.bench.collectives.in_graphs import seconds_in_stages
from allsum.bench.collectives.libraries import Library, Nccl
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, run_jobs
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.kernels import add_rms_norm
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.libraries import import_cupy
from allsum.validation import rank_input, reference_all_reduce

_DTYPE = "bfloat16"
_CALLS = 100
_DISTINCT_ROWS = 67  # they then repeat, which keeps the reference quick
_COLUMNS = {
    "ranks": Column("ranks", 5),
    "tokens": Column("tokens", 6),
    "fused_us": Column("fused", 8, ".2f"),
    "two_calls_us": Column("two calls", 9, ".2f"),
    "two_calls_ratio": Column("ratio", 5, ".2f"),
    "nccl_us": Column("NCCL, norm", 10, ".2f"),
    "nccl_ratio": Column("ratio", 5, ".2f"),
    "wrong": Column("#wrong", 6),
}


def _bits(array: Array) -> Array:
    return to_device(array, "cpu").view("uint16")


def _point(bench_ranks: BenchRanks, nccl: Nccl, tokens: int, hidden: int) -> Iterator[dict[str, Any] | None]:
    """Prepares and checks, yields, and then yields the figures."""
    comm, stream = bench_ranks.comm, nccl.stream
    shape = min(tokens, _DISTINCT_ROWS), hidden
    inputs = [rank_input(rank, shape, _DTYPE) for rank in range(bench_ranks.size + 1)]
    x, residual, exact = (
        to_device(np.resize(array, (tokens, hidden)), comm.device)
        for array in (inputs[bench_ranks.rank], inputs[-1], reference_all_reduce(inputs[:-1]))
    )
    weight = to_device(inputs[-1][0], comm.device)
    sums, out = x.copy(), (x.copy(), x.copy())
    norm = functools.partial(add_rms_norm, sums, residual, weight, out=out, stream=stream)
    fused = comm.plan("all_reduce_rms_norm", x, residual, weight, out=out, stream=stream)
    all_reduce = comm.plan("all_reduce", x, out=sums, stream=stream)
    peer = nccl.bind(Trial(Case("all_reduce", bench_ranks.size, x.size, _DTYPE, "sum"), "nccl"), x, sums)
    expected = add_rms_norm(exact, residual, weight)
    seconds_in_stages(bench_ranks, stream.ptr, nccl, (peer, norm), 0)
    all_reduce()
    fused()
    comm.synchronize()
    yield None

    row: dict[str, Any] = {"ranks": bench_ranks.size, "tokens": tokens, "hidden": hidden}
    own, calls_in_graph = Library(bench_ranks, stream), _CALLS if x.nbytes <= 1 << 20 else _CALLS // 10
    ways: dict[str, Any] = {"nccl": (nccl, peer, norm), "two_calls": (own, all_reduce, norm), "fused": (own, fused)}
    for name, (library, *calls) in ways.items():
        for array in out:
            array.fill(0)
        row[f"{name}_us"] = seconds_in_stages(bench_ranks, stream.ptr, library, calls, calls_in_graph) * 1e6
    comm.synchronize()
    wrong = [int(np.count_nonzero(_bits(ours) != _bits(wanted))) for ours, wanted in zip(out, expected, strict=True)]
    row["wrong"] = sum(bench_ranks.gather(sum(wrong)))
    yield row | {f"{name}_ratio": row[f"{name}_us"] / row["fused_us"] for name in ("two_calls", "nccl")}


def _measure(bench_ranks: BenchRanks, token_counts: Sequence[int], hidden: int) -> Iterator[Any]:
    with import_cupy().cuda.Stream(non_blocking=True) as stream:
        bench_ranks.barrier()
        nccl = Nccl(bench_ranks, stream)
        points = [_point(bench_ranks, nccl, tokens, hidden) for tokens in token_counts]
        for point in points:
            next(point)
        yield READY
        machine = describe_machine(bench_ranks.gpu) | {"nccl": nccl.version, "ranks_share_a_gpu": bench_ranks.threads}
        for point in points:
            yield machine, next(point)
        nccl.close()


def command(
    ranks: Annotated[str | None, Option(help="Rank counts, with commas. Default: 2,4,8.")] = None,
    tokens: Annotated[str, Option(help="Row counts, with commas.")] = "1,2,4,8,16,32,64",
    hidden: Annotated[int, Option(min=1, help="Elements in a row.")] = 4096,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time all_reduce_rms_norm of bfloat16 rows in CUDA graphs, and check its bits."""
    report = Report("all_reduce_rms_norm", *((json_path, csv_path) if is_reporter() else ()))
    token_counts = [options.parse_number(count, "--tokens", 1, 1 << 16) for count in tokens.split(",")]
    device = options.resolve_device("cuda")
    sizes = options.rank_counts(ranks, device)
    jobs = [options.make_job(_measure, (token_counts, hidden), size, device, ["nccl"]) for size in sizes]
    columns = list(_COLUMNS.values())
    with options.reporting():
        print(f"µs for each call, rows of {hidden} × {_DTYPE}\n{table_header(columns)}")
        for report.machine, row in run_jobs(jobs):
            report.rows.append(row)
            print(table_row(columns, [row[key] for key in _COLUMNS]), flush=True)
        two_calls, nccl = (
            statistics.geometric_mean(row[key] for row in report.rows) for key in ("two_calls_ratio", "nccl_ratio")
        )
        report.summary = [{"mean_two_calls_ratio": two_calls, "mean_nccl_ratio": nccl}]
        where = f"{'ranks sharing one' if report.machine['ranks_share_a_gpu'] else 'on'} {report.machine['gpu']}"
        print(
            f"Geometric means, {where}: {two_calls:.2f}× two calls, {nccl:.2f}× {report.machine['nccl']} and the norm"
        )
    report.save()
    return 1 if any(row["wrong"] for row in report.rows) else 0
