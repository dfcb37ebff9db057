"""`allsum bench counters`: all-reduces as they are, beside ones that count nothing and ones under `--trace`."""

import contextlib
import dataclasses
import functools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, require_no_launcher, run_jobs
from allsum.bench.report import Column, Report, Row, describe_machine, table_header, table_row
from allsum.bench.timing import Graphs, time_on_host, time_streams
from allsum.collectives.communicator import Communicator
from allsum.errors import AllsumError
from allsum.launch.trace_writer import writing
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.compiler import KernelSource
from allsum.runtime.libraries import import_cupy

# In this order, since each can be made from the one before.
_VARIANTS = ("traced", "counted", "uncounted")
_HOST_SIZES = "1K,16K,128K,1M,8M,64M"
_SMALL_BYTES = 1024
_COLUMNS = {
    "what": Column("time of", 9),
    "ranks": Column("ranks", 5),
    "size_bytes": Column("bytes", 10),
    "uncounted_us": Column("uncounted", 10, ".3f"),
    "counted_us": Column("counted", 10, ".3f"),
    "traced_us": Column("traced", 10, ".3f"),
    "counters_cost": Column("counters", 8, "+.1%"),
    "trace_cost_us": Column("trace, µs", 9, "+.2f"),
}


def command(
    ranks: Annotated[str | None, Option(help="Rank counts, with commas. Default: 2,4,8; on the CPU, 2.")] = None,
    sizes: Annotated[str | None, Option(help=f"Default: {_HOST_SIZES}, and on a GPU 256M.")] = None,
    device: options.DeviceOption = "auto",
    rounds: Annotated[int, Option(min=1, help="How often the three take turns. The median counts.")] = 15,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time the grid's all-reduces, and a GPU call's host time, without the counters of stats() and under --trace."""
    require_no_launcher()
    report, device = Report("counters", json_path, csv_path), options.resolve_device(device)
    texts = (sizes or _HOST_SIZES + ",256M" * (device != "cpu")).split(",")
    counts, columns = [max(options.parse_size(text, "--sizes") // 4, 1) for text in texts], list(_COLUMNS.values())
    with tempfile.TemporaryDirectory(prefix="allsum-") as folder, writing(f"{folder}/trace", "bench") as tracing:
        function = _time_on_the_host if device == "cpu" else _time_graphs
        jobs = [
            options.make_job(function, (counts, rounds, tracing), size, device, [])
            for size in options.rank_counts(ranks, device)
        ]
        if device != "cpu":  # alone, so that no peer fills the queue
            jobs.append(options.make_job(_time_on_the_host, ([_SMALL_BYTES // 4], 9 * rounds, tracing), 1, device, []))
        print(f"Microseconds for one call\n{table_header(columns)}")
        for report.machine, row in run_jobs(jobs):
            report.rows.append(row)
            print(table_row(columns, [row[key] for key in _COLUMNS]), flush=True)
    costs = (1 + row["counters_cost"] for row in report.rows if row["what"] == "the call")
    report.summary = [{"mean_counters_cost": (mean := statistics.geometric_mean(costs) - 1)}]
    print(f"The counters cost {mean:+.2%} on the geometric mean; {report.machine.get('gpu', report.machine['cpu'])}")
    report.save()
    return 0


def _traced_copy(bench_ranks: BenchRanks, tracing: Mapping[str, str]) -> Communicator:
    os.environ.update(tracing)
    comm = bench_ranks.comm.split(0)
    assert comm
    return comm


def without_counters(source: KernelSource) -> KernelSource:
    return dataclasses.replace(source, macros=(*source.macros, "ALLSUM_UNCOUNTED"))


def _turn_into(variant: str, comm: Communicator) -> None:
    if variant != "traced":
        comm._state.set_tracer()
    if variant == "uncounted":
        transport: Any = comm._membership.transports[comm._membership.group.gpu]
        load = transport._load
        transport._load = lambda launch: load(launch._replace(source=without_counters(launch.source)))
        comm._state.stop_counting()
        comm._plans.clear()


def _row(what: str, bench_ranks: BenchRanks, count: int, samples: Mapping[str, Sequence[float]]) -> tuple[Any, Row]:
    """The costs are medians over the rounds, in each of which the variants ran side by side."""
    traced, counted, uncounted = (np.array(samples[variant]) * 1e6 for variant in _VARIANTS)
    figures = [
        float(np.median(each)) for each in (uncounted, counted, traced, counted / uncounted - 1, traced - counted)
    ]
    row = dict(zip(_COLUMNS, (what, bench_ranks.size, 4 * count, *figures), strict=True))
    return describe_machine(bench_ranks.gpu), row


def _arrays(comm: Communicator, counts: Sequence[int]) -> tuple[Array, Array]:
    module = np if comm.device == "cpu" else import_cupy()
    return module.full(max(counts), comm.rank + 1, "float32"), module.zeros(max(counts), "float32")


def _require_sum(comm: Communicator, out: Array) -> None:
    comm.synchronize()
    ends = np.concatenate([to_device(part, "cpu") for part in (out[:1024], out[-1024:])])
    if not (ends == comm.size * (comm.size + 1) // 2).all():
        raise AllsumError(f"the sum of {out.nbytes} bytes is wrong on rank {comm.rank}")


def _time_on_the_host(
    bench_ranks: BenchRanks, counts: Sequence[int], rounds: int, tracing: Mapping[str, str]
) -> Iterator[Any]:
    comms = {variant: _traced_copy(bench_ranks, tracing) for variant in _VARIANTS}
    x, out = _arrays(bench_ranks.comm, counts)
    for variant, comm in comms.items():
        _turn_into(variant, comm)
        for count in counts:
            comm.all_reduce(x[:count], out=out[:count])
            _require_sum(comm, out[:count])
    yield READY
    for count in counts:
        samples: dict[str, list[float]] = {variant: [] for variant in _VARIANTS}
        for turn in range(rounds * len(_VARIANTS)):
            variant = _VARIANTS[(turn + turn // len(_VARIANTS)) % len(_VARIANTS)]  # each round starts with another
            call = functools.partial(comms[variant].all_reduce, x[:count], out=out[:count])
            samples[variant] += time_on_host(call, calls=min(max((8 << 20) // count, 2), 200), repeats=1, warmup=2)
            comms[variant].synchronize()
        yield _row("the call" if bench_ranks.gpu is None else "the host", bench_ranks, count, samples)
    for comm in comms.values():
        comm.close()


def _time_graphs(
    bench_ranks: BenchRanks, counts: Sequence[int], rounds: int, tracing: Mapping[str, str]
) -> Iterator[Any]:
    """One communicator's calls are captured as each variant in turn, so all three use the same memory."""
    comm, cuda = _traced_copy(bench_ranks, tracing), import_cupy().cuda
    bench_ranks.barrier()  # streams that are made in a row get hardware queues of their own
    stream = cuda.Stream(non_blocking=True)
    x, out = _arrays(comm, counts)
    cuda.Device().synchronize()
    calls = {count: functools.partial(comm.all_reduce, x[:count], out=out[:count], stream=stream) for count in counts}
    graphs: dict[tuple[str, int], Graphs] = {}

    def repeats_of(count: int) -> int:
        return 200 if count <= 1 << 18 else 10

    def capture(key: tuple[str, int], ranks: list[tuple[Callable[[], object], int]]) -> list[None]:
        functions = [function for function, _ in ranks] * repeats_of(key[1])
        graphs[key] = stack.enter_context(Graphs(lambda: [each() for each in functions], [each for _, each in ranks]))
        return [None] * len(ranks)

    def measure(count: int, streams: list[int]) -> list[dict[str, list[float]]]:
        samples: dict[str, list[float]] = {variant: [] for variant in _VARIANTS}
        for variant in _VARIANTS * rounds:
            seconds = time_streams(graphs[variant, count].replay, streams, repeats=1)
            samples[variant].append(statistics.fmean(each for [each] in seconds) / repeats_of(count))
        return [samples] * len(streams)

    with contextlib.ExitStack() as stack:
        for variant in _VARIANTS:
            _turn_into(variant, comm)
            if bench_ranks.rank == 0:  # planning compiles, and waits for no other rank
                with ThreadPoolExecutor() as pool:
                    list(pool.map(lambda count: comm.plan("all_reduce", x[:count], out=out[:count]), counts))
            for count, call in calls.items():
                with stream:
                    out.fill(0)
                bench_ranks.barrier()
                call()
                _require_sum(comm, out[:count])
                bench_ranks.together(functools.partial(capture, (variant, count)), (call, stream.ptr))
        yield READY
        for count in counts:
            samples = bench_ranks.together(functools.partial(measure, count), stream.ptr)
            _require_sum(comm, out[:count])
            yield _row("the call", bench_ranks, count, samples)
        bench_ranks.barrier()
    comm.close()
