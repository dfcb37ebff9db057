"""`allsum bench late`: the host time of a GPU call through NCCL while a peer has yet to make it."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from typer import Option

from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, launcher_ranks, run_jobs
from allsum.bench.report import Column, Report, Row, describe_machine, table_header, table_row
from allsum.bench.timing import time_on_host, wait_for
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.libraries import import_cupy

LATE_SECONDS = 0.1

_CALLS = 8
_PEERS = {"default": "NCCL", "native": "NCCL", "sendrecv": "NCCL's sendrecv"}
_COLUMNS = {
    "size_bytes": Column("bytes", 10),
    "call": Column("call", 9),
    "time_us": Column("µs", 9, ".1f"),
    "nccl_us": Column("NCCL µs", 9, ".1f"),
    "ratio": Column("over NCCL's", 11, ".2f"),
}


def command(
    ranks: options.RanksOption = None,
    sizes: Annotated[str, Option(help="The sizes of the messages.")] = "1K,1M,16M",
    rounds: Annotated[int, Option(min=1, help="How often the calls take turns. The median counts.")] = 5,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time how long rank 0 takes to enqueue a call through NCCL, when the last rank is 0.1 s late."""
    report = Report("late", *((json_path, csv_path) if is_reporter() else ()))
    counts = [max(options.parse_size(text, "--sizes") // 4, 1) for text in sizes.split(",")]
    device = options.resolve_device("cuda")
    size = options.resolve_ranks(ranks or (None if launcher_ranks() else 2), device)
    job = options.make_job(_time_calls, (counts, rounds), size, device, ["nccl"])
    # allsum mixes graphs with eager calls, and a late rank needs a process of its own.
    environment = {name: value for name, value in job.environment.items() if name != "NCCL_GRAPH_MIXING_SUPPORT"}
    job = replace(job, threads=False, environment=environment | {"ALLSUM_TRANSPORT": "nccl"})
    [(report.machine, report.rows)] = run_jobs([job])
    columns = list(_COLUMNS.values())
    with options.reporting():
        print(f"Host time on rank 0 of {size} processes; {report.machine['gpu']}, {report.machine['nccl']}")
        print(table_header(columns))
        for row in report.rows:
            print(table_row(columns, [row[key] for key in _COLUMNS]))
    report.save()
    return 0


def _nccl_sendrecv(x: Any, destination: int, out: Any, source: int, handle: int, stream: int) -> None:
    with nccl.group():
        for name, array, peer in (("ncclSend", x, destination), ("ncclRecv", out, source)):
            nccl.function(name)(array.data.ptr, array.size, nccl.DATA_TYPES["float32"], peer, handle, stream)


def _time_calls(bench_ranks: BenchRanks, counts: Sequence[int], rounds: int) -> Iterator[Any]:
    cupy, comm, rank, size = import_cupy(), bench_ranks.comm, bench_ranks.rank, bench_ranks.size
    rows: list[Row] = []
    following, preceding = (rank + 1) % size, (rank - 1) % size
    with cupy.cuda.Stream(non_blocking=True) as stream:
        handle = nccl.init_rank(comm.broadcast_object(nccl.unique_id() if rank == 0 else None), size, rank)
        yield READY
        for count in counts:
            x, out = cupy.full(count, rank + 1, "float32"), cupy.empty(count, "float32")
            arguments = x.data.ptr, out.data.ptr, count, nccl.DATA_TYPES["float32"], nccl.OPS["sum"], handle, stream.ptr
            calls = {
                "NCCL": partial(nccl.function("ncclAllReduce"), *arguments),
                "default": partial(comm.all_reduce, x, out=out),
                "native": partial(comm.all_reduce, x, algorithm="native", out=out),
                "NCCL's sendrecv": partial(_nccl_sendrecv, x, following, out, preceding, handle, stream.ptr),
                "sendrecv": partial(comm.sendrecv, x, following, out, preceding),
            }
            samples: dict[str, list[float]] = {name: [] for name in calls}
            for _ in range(1 + rounds):  # the first connects and compiles
                for name, call in calls.items():
                    out.fill(0)
                    bench_ranks.barrier()
                    time.sleep(LATE_SECONDS * (rank == size - 1))
                    samples[name] += time_on_host(call, calls=_CALLS, repeats=1, warmup=0)
                    wait_for([stream.ptr])
                    comm.synchronize()
                    if not (out == (preceding + 1 if "sendrecv" in name else size * (size + 1) // 2)).all():
                        raise AllsumError(f"the result of {x.nbytes} bytes is wrong with {name} on rank {rank}")
            times = {name: statistics.median(seconds[1:]) * 1e6 for name, seconds in samples.items()}
            for name, peer in _PEERS.items():
                values = x.nbytes, name, times[name], times[peer], times[name] / times[peer]
                rows.append(dict(zip(_COLUMNS, values, strict=True)))
        nccl.function("ncclCommDestroy")(handle)
    yield describe_machine(bench_ranks.gpu) | {"nccl": "NCCL {}.{}.{}".format(*nccl.version())}, rows
