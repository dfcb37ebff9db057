"""`allsum bench network`: count the bytes that an all-reduce sends between two hosts of two ranks.

The hosts are network namespaces. The least that an all-reduce can send is the message once in each direction. Times
include the kernel's work on both ends of the cable.
"""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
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
from allsum.collectives.communicator import Communicator
from allsum.collectives.startup import init

ENGINES = ("mpi", "gloo")

_LEAST_BYTES, _MOST_BYTES = 1 << 10, 1 << 30
_RESULTS_FILE = "results.json"
_COLUMNS = {
    "call": Column("call", 36),
    "bytes_over_least": Column("bytes / least", 13, ".3f"),
    "time_ms": Column("ms", 8, ".1f"),
    "wrong": Column("wrong", 6),
}


def command(
    engines: Annotated[str, Option(help="What carries the data between the hosts.")] = ",".join(ENGINES),
    size: Annotated[str, Option(help="The size of the message.")] = "16M",
    repeats: Annotated[int, Option(min=1, help="Timed calls, of which the median counts.")] = 9,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Count the bytes of an all-reduce on the link between two network namespaces, beside MPI's and Gloo's own."""
    require_no_launcher()
    report = Report("network", json_path, csv_path, machine=describe_machine(None))
    names = [options.choose(name, ENGINES, "--engines") for name in engines.split(",")]
    nbytes = options.parse_size(size, "--size") // 4 * 4
    if not _LEAST_BYTES <= nbytes <= _MOST_BYTES:
        raise ValueError(f"--size is {size!r}; expected {format_bytes(_LEAST_BYTES)} to {format_bytes(_MOST_BYTES)}")
    columns = list(_COLUMNS.values())
    print(
        f"An all-reduce of {format_bytes(nbytes)} between two hosts of two ranks\n{table_header(columns)}", flush=True
    )
    for engine in names:
        with Hosts() as hosts:
            hosts.environment["OMPI_MCA_mpi_yield_when_idle"] = "1"  # the hosts share this machine's cores
            launch = hosts.launch_with_mpirun if engine == "mpi" else hosts.launch_on_each
            outputs_of(launch(2, "-m", __name__, engine, str(nbytes), str(repeats)))
            for row in json.loads((hosts.folder / _RESULTS_FILE).read_text()):
                report.rows.append({"engine": engine, "size_bytes": nbytes, **row})
                print(table_row(columns, [row[key] for key in _COLUMNS]), flush=True)
    report.save()
    return int(any(row["wrong"] for row in report.rows))


def _calls(comm: Communicator, engine: str, nbytes: int) -> Iterator[tuple[str, Any, Callable[[], object]]]:
    """The title of each all-reduce, its array, and the call that reduces that in place."""
    x, half = np.empty(nbytes // 4, "float32"), np.empty(nbytes // 2, "float16")
    if engine == "mpi":
        mpi = importlib.import_module("mpi4py.MPI")
        yield "allsum over MPI", x, partial(comm.all_reduce, x, out=x)
        yield "MPI's own", x, partial(mpi.COMM_WORLD.Allreduce, mpi.IN_PLACE, x)
        yield "allsum over MPI, float16", half, partial(comm.all_reduce, half, out=half)
        interleaved = comm.split(0, key=comm.local_rank)
        assert interleaved
        with interleaved:
            yield "allsum over MPI, ranks interleaved", x, partial(interleaved.all_reduce, x, out=x)
    else:
        torch = importlib.import_module("torch")
        yield "allsum over Gloo", x, partial(comm.all_reduce, x, out=x)
        torch.distributed.init_process_group("gloo")
        yield "Gloo's own", x, partial(torch.distributed.all_reduce, torch.from_numpy(x))
        torch.distributed.destroy_process_group()


def _measure(comm: Communicator, repeats: int, title: str, x: Any, call: Callable[[], object]) -> Row:
    x[:] = comm.rank + 1
    call()  # this one also connects and compiles
    wrong = sum(comm.all_gather_object(int(np.count_nonzero(x != comm.size * (comm.size + 1) // 2))))
    x[:] = 0  # so that repeated sums stay finite
    before, seconds = bytes_on_the_cable(), []
    for _ in range(repeats):
        comm.barrier()
        start = time.perf_counter()
        call()
        comm.barrier()
        seconds.append(time.perf_counter() - start)
    excess = (bytes_on_the_cable() - before) / (repeats * 2 * x.nbytes)
    return dict(zip(_COLUMNS, (title, excess, statistics.median(seconds) * 1e3, wrong), strict=True))


def _rank_main(engine: str, nbytes: int, repeats: int) -> None:
    with init(device="cpu") as comm:
        rows = [_measure(comm, repeats, *each) for each in _calls(comm, engine, nbytes)]
        if comm.rank == 0:
            Path(_RESULTS_FILE).write_text(json.dumps(rows))


if __name__ == "__main__":
    _rank_main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
