"""`allsum bench native`: time `algorithm="native"` beside calling NCCL directly.

The ranks are streams of one process on one GPU, and one thread makes the calls of all. Processes would take turns on
the GPU, and hide any difference.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, TypeVar

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.collectives.libraries import Call
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, require_no_launcher, run_jobs
from allsum.bench.report import Column, Report, Row, describe_machine, table_header, table_row
from allsum.bench.timing import Graphs, time_streams, wait_for
from allsum.collectives.network.engines.nccl import group
from allsum.collectives.network.replays import EAGER_CALLS
from allsum.collectives.startup import init
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.devices import get_gpu
from allsum.runtime.libraries import CUPY, import_cupy

Result = TypeVar("Result")

MODES = ("in a graph", "eager, host ahead", "eager, GPU idle", "host time of a rank")

_REPEATS = 5
_SLEEP = 'extern "C" __global__ void sleep() { for (int i = 0; i < 500; ++i) __nanosleep(100000); }'  # 50 ms
_COLUMNS = {
    "size_bytes": Column("bytes", 10),
    "mode": Column("mode", 20),
    "call": Column("call", 11),
    "time_us": Column("µs", 9, ".1f"),
    "nccl_us": Column("NCCL µs", 9, ".1f"),
    "ratio": Column("ratio", 6, ".2f"),
}


def command(
    ranks: Annotated[int, Option(min=2, help="Ranks that share the first GPU.")] = 2,
    sizes: Annotated[str, Option(help="The sizes of the messages.")] = "1M,8M,64M,256M",
    rounds: Annotated[int, Option(min=1, help="How often the calls take turns. The median counts.")] = 7,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time allsum's native all-reduce through NCCL beside ncclAllReduce itself. It needs NCCL 2.30 or later."""
    require_no_launcher()
    report = Report("native", json_path, csv_path)
    counts = [max(options.parse_size(text, "--sizes") // 4, 1) for text in sizes.split(",")]
    device = options.resolve_device("cuda:0")
    job = options.make_job(_time_calls, (ranks, counts, rounds), options.resolve_ranks(ranks, device), device, ["nccl"])
    # The job's one process needs the settings of ranks that share a GPU, and makes those ranks itself.
    [(report.machine, report.rows)] = run_jobs([replace(job, ranks=1, threads=False)])
    columns = list(_COLUMNS.values())
    print(f"{ranks} ranks sharing one {report.machine['gpu']}, {report.machine['nccl']}\n{table_header(columns)}")
    for row in report.rows:
        print(table_row(columns, [row[key] for key in _COLUMNS]))
    report.save()
    return 0


class _Store(dict[str, bytes]):
    set = dict.__setitem__


class _StreamRanks:
    """Each rank has a stream, two arrays, a communicator of allsum's and one of NCCL's."""

    def __init__(self, size: int, longest: int) -> None:
        cupy = import_cupy()
        self._owners = [cupy.cuda.Stream(non_blocking=True) for _ in range(size)]
        self.streams = [stream.ptr for stream in self._owners]
        self._inputs = [cupy.full(longest, rank + 1, "float32") for rank in range(size)]
        self._outputs = [cupy.empty_like(x) for x in self._inputs]
        cupy.cuda.Device().synchronize()
        self._handles = nccl.init_all([0] * size)
        store = _Store()
        self._comms = _in_threads(
            [
                partial(init, device="cuda:0", transport="nccl", store=store, rank=rank, size=size)
                for rank in range(size)
            ]
        )

    def calls(self, count: int) -> dict[str, Call]:
        """One all-reduce of every rank, in each way. All have run, and their results have been checked."""
        kind, size = (nccl.DATA_TYPES["float32"], nccl.OPS["sum"]), len(self._comms)
        direct: list[Call] = []
        ours: list[Call] = []
        plans: list[Call] = []
        for rank, (comm, stream) in enumerate(zip(self._comms, self._owners, strict=True)):
            x, out = self._inputs[rank][:count], self._outputs[rank][:count]
            queue = self._handles[rank], stream.ptr
            direct.append(partial(nccl.function("ncclAllReduce"), x.data.ptr, out.data.ptr, count, *kind, *queue))
            ours.append(partial(comm.all_reduce, x, algorithm="native", out=out, stream=stream))
            plans.append(comm.plan("all_reduce", x, algorithm="native", out=out, stream=stream))
        ways = {"NCCL": direct, "all_reduce": ours, "a plan": plans}
        for way, calls in ways.items():
            for out in self._outputs:
                out[:count].fill(0)
            import_cupy().cuda.Device().synchronize()
            # In allsum's first calls the ranks connect and capture, so each needs a thread.
            for _ in range(2 + EAGER_CALLS):
                _in_one_group(nccl.group, calls) if calls is direct else _in_threads(calls)
                wait_for(self.streams)
            if not all((out[:count] == size * (size + 1) // 2).all() for out in self._outputs):
                raise AllsumError(f"the sum of {4 * count} bytes is wrong with {way}")
        return {
            way: partial(_in_one_group, nccl.group if calls is direct else group, calls) for way, calls in ways.items()
        }

    def close(self) -> None:
        _in_threads([comm.close for comm in self._comms])


def _in_threads(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    def on_gpu(call: Callable[[], Result]) -> Result:
        with get_gpu(0).current():
            return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(on_gpu, calls))


def _in_one_group(grouping: Callable[[], AbstractContextManager[None]], calls: Sequence[Call]) -> None:
    with grouping():
        for call in calls:
            call()


def _microseconds(call: Call, streams: list[int], calls: int) -> list[float]:
    """A call's time in each of `MODES`."""
    host_seconds = []

    def repeat() -> None:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        host_seconds.append((time.perf_counter() - start) / len(streams))

    eager = time_streams(repeat, streams, _REPEATS)[0]
    on_host = list(host_seconds)
    for stream in streams:  # keep them busy, so that the host gets ahead
        with CUPY.on_stream(0, stream):
            import_cupy().RawKernel(_SLEEP, "sleep")((1,), (1,), ())
    queued = time_streams(repeat, streams, _REPEATS)[0]
    with Graphs(repeat, streams) as graphs:
        replayed = time_streams(graphs.replay, streams, _REPEATS)[0]
    return [statistics.median(samples) / calls * 1e6 for samples in (replayed, queued, eager, on_host)]


def _time_calls(_: BenchRanks, size: int, counts: Sequence[int], rounds: int) -> Iterator[Any]:
    ranks = _StreamRanks(size, max(counts))
    cases = {4 * count: ranks.calls(count) for count in counts}
    yield READY
    rows: list[Row] = []
    for nbytes, ways in cases.items():
        calls = 40 if nbytes <= 8 << 20 else 5
        # The ways take turns, so that a change in the host's load touches them all.
        turns = [[_microseconds(call, ranks.streams, calls) for call in ways.values()] for _turn in range(rounds)]
        times = dict(zip(ways, np.median(turns, axis=0).tolist(), strict=True))
        for index, (mode, theirs) in enumerate(zip(MODES, times.pop("NCCL"), strict=True)):
            for way, ours in times.items():
                values = nbytes, mode, way, ours[index], theirs, theirs / ours[index]
                rows.append({"ranks": size, **dict(zip(_COLUMNS, values, strict=True))})
    ranks.close()
    yield describe_machine(0) | {"nccl": "NCCL {}.{}.{}".format(*nccl.version())}, rows
