"""`allsum bench network`: the time of an all-reduce between hosts, and the bytes that it sends.

The hosts are network namespaces. The least that one of `n` can send is the message `2 (n - 1) / n` times. Times include
the kernel's work on both ends of the cable.
"""

import collections
import contextlib
import importlib
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum.bench.cluster.hosts import Hosts, bytes_on_the_cable, outputs_of
from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.jobs import require_no_launcher
from allsum.bench.report import Column, Report, Row, describe_machine, format_bytes, table_header, table_row
from allsum.bench.timing import time_on_host
from allsum.collectives.communicator import Communicator
from allsum.collectives.startup import init

ENGINES = ("mpi", "gloo")

_Contender = tuple[str, Any, Callable[[], object]]  # a title, an array, and the call that reduces that in place

_CALLS = 4  # in a row
_LEAST_BYTES, _MOST_BYTES = 1 << 10, 1 << 30
_MOST_DELAYED_BYTES = 1 << 20  # the switch is slow
_RESULTS_FILE = "results.json"
_COLUMNS = {
    "call": Column("call", 36),
    "bytes_over_least": Column("bytes / least", 13, ".3f"),
    "time_ms": Column("ms", 8, ".2f"),
    "wrong": Column("wrong", 6),
}


def command(
    engines: Annotated[str, Option(help="What carries the data between the hosts.")] = ",".join(ENGINES),
    size: Annotated[str, Option(help="The size of the message. Default: 16M, or 1K with a delay.")] = "",
    delay: Annotated[float, Option(min=0, max=100, help="Milliseconds each way, between four hosts of one rank.")] = 0,
    repeats: Annotated[int, Option(min=1, help="How often the calls take turns. The median counts.")] = 15,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time an all-reduce between network namespaces and count its bytes, beside MPI's and Gloo's own."""
    require_no_launcher()
    report = Report("network", json_path, csv_path, machine=describe_machine(None))
    names = [options.choose(name, ENGINES, "--engines") for name in engines.split(",")]
    size, most_bytes = (size or "1K", _MOST_DELAYED_BYTES) if delay else (size or "16M", _MOST_BYTES)
    nbytes = options.parse_size(size, "--size") // 4 * 4
    if not _LEAST_BYTES <= nbytes <= most_bytes:
        raise ValueError(f"--size is {size!r}; expected {format_bytes(_LEAST_BYTES)} to {format_bytes(most_bytes)}")
    columns = list(_COLUMNS.values())
    layout = f"four hosts of one rank, {delay:g} ms apart" if delay else "two hosts of two ranks"
    print(f"An all-reduce of {format_bytes(nbytes)} between {layout}\n{table_header(columns)}", flush=True)
    for engine in names:
        with Hosts(delay / 1e3) as hosts:
            hosts.environment["OMPI_MCA_mpi_yield_when_idle"] = "1"  # the hosts share this machine's cores
            launch = hosts.launch_with_mpirun if engine == "mpi" else hosts.launch_on_each
            outputs_of(launch(1 if delay else 2, "-m", __name__, engine, str(nbytes), str(repeats)))
            for row in json.loads((hosts.folder / _RESULTS_FILE).read_text()):
                report.rows.append({"engine": engine, "size_bytes": nbytes, "delay_ms": delay, **row})
                print(table_row(columns, [row[key] for key in _COLUMNS]), flush=True)
    report.save()
    return int(any(row["wrong"] for row in report.rows))


def _calls(comm: Communicator, engine: str, nbytes: int, closing: contextlib.ExitStack) -> Iterator[_Contender]:
    x, half = np.empty(nbytes // 4, "float32"), np.empty(nbytes // 2, "float16")
    if engine == "mpi":
        mpi = importlib.import_module("mpi4py.MPI")
        yield "allsum over MPI", x, partial(comm.all_reduce, x, out=x)
        yield "MPI's own", x, partial(mpi.COMM_WORLD.Allreduce, mpi.IN_PLACE, x)
        yield "allsum over MPI, float16", half, partial(comm.all_reduce, half, out=half)
        if comm.local_size > 1 and (interleaved := comm.split(0, key=comm.local_rank)):
            closing.enter_context(interleaved)
            yield "allsum over MPI, ranks interleaved", x, partial(interleaved.all_reduce, x, out=x)
    else:
        torch = importlib.import_module("torch")
        torch.distributed.init_process_group("gloo")
        closing.callback(torch.distributed.destroy_process_group)
        yield "allsum over Gloo", x, partial(comm.all_reduce, x, out=x)
        yield "Gloo's own", x, partial(torch.distributed.all_reduce, torch.from_numpy(x))


def _measure(comm: Communicator, repeats: int, contenders: Sequence[_Contender]) -> Iterator[Row]:
    hosts, wrong = comm.size // comm.local_size, {}
    for title, x, call in contenders:
        x[:] = comm.rank + 1
        call()  # this one also connects and compiles
        wrong[title] = sum(comm.all_gather_object(int(np.count_nonzero(x != comm.size * (comm.size + 1) // 2))))
        x[:] = 0  # so that repeated sums stay finite
    seconds, excess = collections.defaultdict(list), collections.defaultdict(list)
    for _ in range(repeats):
        for title, x, call in contenders:
            before = bytes_on_the_cable()
            comm.barrier()
            own = time_on_host(call, calls=_CALLS, repeats=1, warmup=1)[0]
            seconds[title].append(max(comm.all_gather_object(own)))
            least = 2 * (1 + _CALLS) * x.nbytes * 2 * (hosts - 1) / hosts  # sent and received
            excess[title].append((bytes_on_the_cable() - before) / least)
            comm.barrier()
    for title in wrong:
        values = title, statistics.median(excess[title]), statistics.median(seconds[title]) * 1e3, wrong[title]
        yield dict(zip(_COLUMNS, values, strict=True))


def _rank_main(engine: str, nbytes: int, repeats: int) -> None:
    with init(device="cpu") as comm, contextlib.ExitStack() as closing:
        rows = list(_measure(comm, repeats, list(_calls(comm, engine, nbytes, closing))))
        if comm.rank == 0:
            Path(_RESULTS_FILE).write_text(json.dumps(rows))


if __name__ == "__main__":
    _rank_main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
