"""`allsum bench check_same`: how fast ranks compare an array, beside how fast memory is copied."""

import statistics
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, run_jobs
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import copy_rate, time_on_host
from allsum.errors import AllsumError, MismatchError
from allsum.runtime.libraries import import_cupy

_COLUMNS = {
    "ranks": Column("ranks", 5),
    "size_bytes": Column("bytes", 11),
    "time_us": Column("µs", 10, ".1f"),
    "read_gb_per_second": Column("read, GB/s", 10, ".1f"),
    "copy_gb_per_second": Column("copy, GB/s", 10, ".1f"),
    "share_of_copy_rate": Column("share", 6, ".0%"),
}


def command(
    ranks: Annotated[str | None, Option(help="Rank counts, with commas. Default: 2,4,8; on the CPU, 2.")] = None,
    size: Annotated[str, Option(help="The bytes of each rank's array.")] = "1G",
    device: options.DeviceOption = "auto",
    repeats: Annotated[int, Option(min=1, help="Calls, of which the median counts.")] = 15,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time whole calls of check_same. A copy's rate counts the bytes that it reads and those that it writes."""
    report = Report("check_same", *((json_path, csv_path) if is_reporter() else ()))
    device, columns = options.resolve_device(device), list(_COLUMNS.values())
    arguments = max(options.parse_size(size, "--size") // 4, 1), repeats
    jobs = [options.make_job(_time_checks, arguments, each, device, []) for each in options.rank_counts(ranks, device)]
    with options.reporting():
        print(table_header(columns))
        for report.machine, row in run_jobs(jobs):
            report.rows.append(row)
            print(table_row(columns, list(row.values())), flush=True)
        print(f"Ranks that share a GPU read together; {report.machine.get('gpu', report.machine['cpu'])}")
    report.save()
    return 0


def _time_checks(bench_ranks: BenchRanks, count: int, repeats: int) -> Iterator[Any]:
    comm = bench_ranks.comm
    x = (np if bench_ranks.gpu is None else import_cupy()).arange(count, dtype="uint32")
    comm.check_same(x)
    yield READY
    if bench_ranks.gpu is None:
        copy = np.empty_like(x)
        bench_ranks.barrier()
        rate = 2 * x.nbytes / statistics.median(time_on_host(lambda: np.copyto(copy, x)))
    else:
        rate = bench_ranks.together(lambda items: [copy_rate()] * len(items), None)
    seconds = statistics.median(time_on_host(lambda: comm.check_same(x), repeats=repeats, warmup=3))
    _require_a_flipped_bit_to_show(bench_ranks, x)
    read = x.nbytes * (comm.size if bench_ranks.threads else 1) / seconds
    figures = comm.size, x.nbytes, seconds * 1e6, read / 1e9, rate / 1e9, read / rate
    yield describe_machine(bench_ranks.gpu), dict(zip(_COLUMNS, figures, strict=True))


def _require_a_flipped_bit_to_show(bench_ranks: BenchRanks, x: Any) -> None:
    last, named = bench_ranks.size - 1, []
    if bench_ranks.rank == last:
        x[-1:] ^= 1 << 31
    try:
        bench_ranks.comm.check_same(x)
    except MismatchError as error:
        named = error.ranks
    if last and named != [last]:
        raise AllsumError(f"check_same named ranks {named} for a flipped bit of rank {last}")
