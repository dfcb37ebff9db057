"""`allsum bench compress` and `allsum bench send`: calls on large GPU arrays, where the link sets the speed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.collectives.in_graphs import seconds_in_graphs
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, run_jobs
from allsum.bench.report import Column, Report, Row, describe_machine, format_bytes, table_header, table_row
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.libraries import import_cupy
from allsum.validation import rank_input, reference_all_reduce

SizesOption = Annotated[str, Option(help="With commas.")]
Point = Callable[[BenchRanks, Any, int], Iterator[Row | None]]  # prepares and yields, and then yields its figures

_CALLS = 8
_PERIOD = 64 * 1021  # of the inputs, so that the reference is quick. It is whole blocks, and no multiple of a window


def _repeated(values: np.ndarray[Any, Any], nbytes: int, device: str) -> Array:
    return to_device(np.resize(values, nbytes // values.itemsize), device)


def _wrong(out: Array, expected: np.ndarray[Any, Any]) -> int:
    return int(np.count_nonzero(to_device(out, "cpu").view("uint16") != np.resize(expected.view("uint16"), out.size)))


def _compress(bench_ranks: BenchRanks, stream: Any, nbytes: int) -> Iterator[Row | None]:
    inputs = [rank_input(rank, _PERIOD, "bfloat16") for rank in range(bench_ranks.size)]
    x, row, wrong = _repeated(inputs[bench_ranks.rank], nbytes // 128 * 128, bench_ranks.comm.device), {}, 0
    plans = {how: bench_ranks.comm.plan("all_reduce", x, compress=how, stream=stream) for how in (None, "int8")}
    results = {how: plan() for how, plan in plans.items()}
    yield None
    for how, plan in plans.items():
        results[how].fill(0)
        row[f"{how or 'plain'}_us"] = seconds_in_graphs(bench_ranks, plan, stream.ptr, _CALLS) * 1e6
        wrong += _wrong(results[how], reference_all_reduce(inputs, compress=how))
    yield row | {"ratio": row["plain_us"] / row["int8_us"], "wrong": wrong, "transport": plan.transport}


def _send(bench_ranks: BenchRanks, stream: Any, nbytes: int) -> Iterator[Row | None]:
    values = rank_input(0, _PERIOD, "bfloat16")
    x, is_sender = _repeated(values, nbytes, bench_ranks.comm.device), bench_ranks.rank == 0
    plan = bench_ranks.comm.plan("send" if is_sender else "recv", x, 1 - bench_ranks.rank, stream=stream)
    plan()
    yield None
    if not is_sender:
        x.fill(0)
    seconds = seconds_in_graphs(bench_ranks, plan, stream.ptr, _CALLS)
    figures = {"time_us": seconds * 1e6, "gb_per_s": x.nbytes / seconds / 1e9}
    yield figures | {"wrong": _wrong(x, values), "transport": plan.transport}


def _measure(bench_ranks: BenchRanks, point: Point, sizes: Sequence[int]) -> Iterator[Any]:
    with import_cupy().cuda.Stream(non_blocking=True) as stream:
        bench_ranks.barrier()
        points = [point(bench_ranks, stream, nbytes) for nbytes in sizes]
        for each in points:
            next(each)
        bench_ranks.comm.synchronize()
        yield READY
        machine = describe_machine(bench_ranks.gpu) | {"ranks_share_a_gpu": bench_ranks.threads}
        for nbytes, each in zip(sizes, points, strict=True):
            row = next(each)
            assert row
            wrong = sum(bench_ranks.gather(row["wrong"]))
            yield machine, {"ranks": bench_ranks.size, "size_bytes": nbytes, **row, "wrong": wrong}


def _run(report: Report, point: Point, ranks: str | None, sizes: str, figures: dict[str, Column]) -> int:
    byte_sizes = [options.parse_size(size, "--sizes") for size in sizes.split(",")]
    if min(byte_sizes) < 128:
        raise ValueError(f"--sizes is {sizes!r}; expected at least 128 bytes")
    device = options.resolve_device("cuda")
    jobs = [
        options.make_job(_measure, (point, byte_sizes), size, device) for size in options.rank_counts(ranks, device)
    ]
    columns = [Column("ranks", 5), Column("size", 8), *figures.values(), Column("#wrong", 6)]
    with options.reporting():
        print(table_header(columns))
        for report.machine, row in run_jobs(jobs):
            report.rows.append(row)
            cells = row["ranks"], format_bytes(row["size_bytes"]), *(row[key] for key in figures), row["wrong"]
            print(table_row(columns, cells), flush=True)
        where = "Ranks sharing one" if report.machine["ranks_share_a_gpu"] else "On"
        print(f"{where} {report.machine['gpu']}, with transport {row['transport']}")
    report.save()
    return 1 if any(row["wrong"] for row in report.rows) else 0


def compress(
    ranks: Annotated[str | None, Option(help="Rank counts, with commas. Default: 2,4,8.")] = None,
    sizes: SizesOption = "1M,8M,64M",
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time an all-reduce of bfloat16 with and without compress="int8", in CUDA graphs, and check its bits."""
    report = Report("compress", *((json_path, csv_path) if is_reporter() else ()))
    figures = {f"{how}_us": Column(f"{how} µs", 10, ".1f") for how in ("plain", "int8")}
    figures["ratio"] = Column("ratio", 5, ".2f")
    return _run(report, _compress, ranks, sizes, figures)


def send(sizes: SizesOption = "1K,1M,128M", json_path: JsonOption = None, csv_path: CsvOption = None) -> int:
    """Time a send from one rank to another, in CUDA graphs, and check what arrives."""
    report = Report("send", *((json_path, csv_path) if is_reporter() else ()))
    return _run(report, _send, "2", sizes, {"time_us": Column("µs", 9, ".2f"), "gb_per_s": Column("GB/s", 7, ".1f")})
