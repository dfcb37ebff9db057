"""`allsum bench heal`: the time from a kill to the end of the first call after `heal`."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import time
from typing import Annotated

import numpy as np
from typer import Option

from allsum.bench.cluster.recovery import work_until_a_rank_is_lost
from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.jobs import ALLSUM_RUN, job_environment, require_no_launcher
from allsum.bench.report import Column, Report, Row, describe_machine, table_header, table_row
from allsum.collectives.startup import choose_gpu, init
from allsum.errors import AllsumError
from allsum.launch.environment import find_placement
from allsum.launch.job import free_port
from allsum.launch.launchers import LIFE_VARIABLE
from allsum.launch.processes import find_process
from allsum.runtime.arrays import to_device
from allsum.runtime.devices import device_name, parse_device
from allsum.validation import verify_all_reduce_sum

_COUNT = 256
_LIFE_SECONDS = 0.1  # how long the victim takes part in all-reduces
_COLUMNS = {
    "victim": Column("victim", 6),
    "total_seconds": Column("in all", 7, ".3f"),
    "own_start_seconds": Column("its own start", 13, ".3f"),
    "beyond_seconds": Column("beyond that", 11, ".3f"),
}


def command(
    ranks: Annotated[int, Option(min=2, help="Process ranks.")] = 4,
    device: options.DeviceOption = "auto",
    kills: Annotated[int, Option(min=1, help="The ranks are killed in turn, from rank 0.")] = 4,
    nodes: Annotated[int, Option(min=1, help="Launchers on this machine, whose ranks then meet through Gloo.")] = 1,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Kill ranks in a loop of all-reduces. A replacement's own start is Python, its imports and its CUDA context."""
    require_no_launcher()
    device = options.resolve_device(device)
    report = Report("heal", json_path, csv_path, machine=describe_machine(parse_device(device)))
    options.resolve_ranks(ranks, device)
    report.rows, columns = _run_job(ranks, device, kills, nodes), list(_COLUMNS.values())
    print(f"Seconds after a kill, on the slowest rank; {report.machine.get('gpu', report.machine['cpu'])}")
    print(table_header(columns), *(table_row(columns, list(row.values())) for row in report.rows), sep="\n")
    report.save()
    return 0


def _run_job(ranks: int, device: str, kills: int, nodes: int) -> list[Row]:
    flags = [*ALLSUM_RUN, "-n", ranks, "--replace", kills, "--nnodes", nodes, "--master-port", free_port()]
    environment = {"GLOO_SOCKET_IFNAME": "lo"} | job_environment()
    with contextlib.ExitStack() as stack:
        launchers = []
        for node in range(nodes):
            command = map(str, [*flags, "--node-rank", node, sys.executable, "-P", "-m", __name__, device, kills])
            pipes = subprocess.DEVNULL, subprocess.PIPE, subprocess.STDOUT
            launchers.append(stack.enter_context(subprocess.Popen(list(command), -1, None, *pipes, env=environment)))
            stack.callback(launchers[-1].terminate)
        output = "".join(launcher.communicate()[0].decode(errors="replace") for launcher in launchers)
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    if len(rows) != kills or any(launcher.returncode for launcher in launchers):
        raise AllsumError(f"the ranks healed after {len(rows)} of {kills} kills:\n{output}")
    return rows


def _age_seconds() -> float:
    """Of this process, and no more than that: the kernel rounds its start down to a tick."""
    process = find_process(os.getpid())
    assert process
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (process.start_ticks + 1) / os.sysconf("SC_CLK_TCK")


def _rank_main(device: str, kills: int) -> None:
    place = find_placement()
    x = to_device(np.ones(_COUNT, "float32"), device_name(choose_gpu(device, place.local_rank)))
    if place.local_size < place.size:
        for module in ("torch.distributed", "allsum.collectives.bootstrap.network"):
            importlib.import_module(module)
    own_start, done, death = _age_seconds() * (os.environ[LIFE_VARIABLE] != "0"), 0, 0.0
    comm = init(device=device)
    while True:
        out = comm.all_reduce(x)
        comm.synchronize()
        # One machine's processes share this clock. A replacement knows only its own start.
        working, own_start, done, death = np.max(comm.all_gather_object((time.monotonic(), own_start, done, death)), 0)
        if not (result := verify_all_reduce_sum(out, np.full(_COUNT, comm.size, "float32"), 0)):
            raise AllsumError(f"the all-reduce after heal is wrong on rank {comm.rank}: {result}")
        if done and comm.rank == 0:
            figures = *comm.new_ranks, working - death, own_start, working - death - own_start
            print(json.dumps(dict(zip(_COLUMNS, figures, strict=True))))
        if done == kills:
            return comm.close()
        death = comm.broadcast_object(time.monotonic() + _LIFE_SECONDS)
        work_until_a_rank_is_lost(comm, x, int(done) % comm.size, death)
        comm, own_start, done = comm.heal(), 0.0, done + 1


if __name__ == "__main__":
    _rank_main(sys.argv[1], int(sys.argv[2]))
