"""`allsum bench shapes`: a rank's memory while it meets shapes that never repeat."""

import itertools
import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, Job, is_reporter, launcher_ranks, run_jobs
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.errors import AllsumError

_READINGS = 10


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _watch_memory(bench_ranks: BenchRanks, count: int, strided: bool) -> Iterator[Any]:
    comm, side = bench_ranks.comm, math.ceil(count ** (1 / 3)) + 1
    memory = np.ones(2 * side**3, "float32")[:: 1 + strided]
    comm.all_reduce(memory)  # touches the whole workspace
    shapes = itertools.product(range(1, side + 1), repeat=3)
    yield READY
    rows = []
    for reading in range(1, _READINGS + 1):
        for shape in itertools.islice(shapes, count // _READINGS):
            if comm.all_reduce(memory[: math.prod(shape)].reshape(shape)).flat[-1] != comm.size:
                raise AllsumError(f"the all-reduce of shape {shape} is wrong on rank {comm.rank}")
        rows.append({"shapes": reading * (count // _READINGS), "strided": strided, "resident_bytes": resident_bytes()})
    yield describe_machine(None), rows


def command(
    ranks: options.RanksOption = None,
    count: Annotated[int, Option("--shapes", min=_READINGS, help="How many distinct shapes.")] = 200_000,
    strided: Annotated[bool, Option("--strided", help="Use strided arrays, which each need a plan.")] = False,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Show the resident memory of a CPU rank while it all-reduces arrays of distinct shapes."""
    report = Report("shapes", *((json_path, csv_path) if is_reporter() else ()))
    size = options.resolve_ranks(ranks or (None if launcher_ranks() else 2), "cpu")
    [(report.machine, report.rows)] = run_jobs([Job(_watch_memory, (count, strided), size, "cpu")])
    columns = Column("shapes", 8), Column("resident MiB", 13, ".1f")
    with options.reporting():
        print(f"Memory of rank 0 of {size} processes; {report.machine['cpu']}")
        print(table_header(columns))
        for row in report.rows:
            print(table_row(columns, [row["shapes"], row["resident_bytes"] / 2**20]))
    report.save()
    return 0
