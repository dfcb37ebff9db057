"""`allsum bench container`: an all-reduce of a list of arrays, beside a call for each."""

import statistics
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from typer import Option

from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, run_jobs
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import Graphs, time_streams
from allsum.runtime.arrays import to_device
from allsum.runtime.libraries import import_cupy
from allsum.validation import rank_input, reference_all_reduce, verify_all_reduce_sum

_STEPS, _REPEATS = 10, 7  # in a graph, and of the graph
_COLUMNS = {
    "ranks": Column("ranks", 5),
    "list_us": Column("one list", 9, ".2f"),
    "separate_us": Column("separate calls", 14, ".2f"),
    "ratio": Column("ratio", 6, ".1f"),
    "wrong": Column("#wrong", 6),
}


def _seconds(ranks: list[tuple[Callable[[], object], int]]) -> list[float]:
    """Takes each rank's step and stream, and returns its time for a step."""

    def record() -> None:
        for step, _ in ranks * _STEPS:
            step()

    streams = [stream for _, stream in ranks]
    with Graphs(record, streams) as graphs:
        return [statistics.median(samples) / _STEPS for samples in time_streams(graphs.replay, streams, _REPEATS)]


def _measure(bench_ranks: BenchRanks, count: int, length: int) -> Iterator[Any]:
    comm = bench_ranks.comm
    inputs = [rank_input(rank, (count, length), "float32") for rank in range(comm.size)]
    with import_cupy().cuda.Stream(non_blocking=True) as stream:
        x, out = ([to_device(row, comm.device) for row in inputs[comm.rank]] for _ in range(2))

        def separate() -> None:
            for each, result in zip(x, out, strict=True):
                comm.all_reduce(each, out=result, stream=stream)

        ways: dict[str, Callable[[], object]] = {
            "list": comm.plan("all_reduce", x, out=out, stream=stream),
            "separate": separate,
        }
        for step in ways.values():
            step()
        comm.synchronize()
        yield READY

        row: dict[str, Any] = {"ranks": comm.size, "arrays": count, "size_bytes": 4 * length, "wrong": 0}
        for name, step in ways.items():
            for result in out:
                result.fill(0)
            stream.synchronize()
            seconds = bench_ranks.together(_seconds, (step, stream.ptr))
            row[f"{name}_us"] = statistics.fmean(bench_ranks.gather(seconds)) * 1e6
            comm.synchronize()
            verified = verify_all_reduce_sum(import_cupy().stack(out), reference_all_reduce(inputs), 0)
            row["wrong"] += sum(bench_ranks.gather(verified.mismatches))
        machine = describe_machine(bench_ranks.gpu) | {"ranks_share_a_gpu": bench_ranks.threads}
        yield machine, row | {"ratio": row["separate_us"] / row["list_us"]}


def command(
    ranks: Annotated[str | None, Option(help="Rank counts, with commas. Default: 2,4,8.")] = None,
    arrays: Annotated[int, Option(min=1, help="Arrays in the list.")] = 200,
    length: Annotated[int, Option(min=1, help="Elements of float32 in an array.")] = 1024,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time the all-reduce of a list of arrays in CUDA graphs, beside separate calls, and check its bits."""
    report = Report("container", *((json_path, csv_path) if is_reporter() else ()))
    device = options.resolve_device("cuda")
    sizes = options.rank_counts(ranks, device)
    jobs = [options.make_job(_measure, (arrays, length), size, device, []) for size in sizes]
    columns = list(_COLUMNS.values())
    with options.reporting():
        print(f"µs for {arrays} arrays of {length} × float32\n{table_header(columns)}")
        for report.machine, row in run_jobs(jobs):
            report.rows.append(row)
            print(table_row(columns, [row[key] for key in _COLUMNS]), flush=True)
    report.save()
    return 1 if any(row["wrong"] for row in report.rows) else 0
