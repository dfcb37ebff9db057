"""`allsum bench recovery`: the time from a death to every survivor's error, and to the first call after `shrink`."""

import json
import os
import signal
import subprocess
import sys
import time
from typing import Annotated

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.jobs import ALLSUM_RUN, job_environment, require_no_launcher
from allsum.bench.report import Column, Report, Row, describe_machine, table_header, table_row
from allsum.collectives.communicator import Communicator
from allsum.collectives.startup import init
from allsum.errors import AllsumError, RankLostError
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.devices import parse_device
from allsum.validation import verify_all_reduce_sum

_COUNT = 256
_LIFE_SECONDS = 0.3  # how long the victim takes part in all-reduces
_COLUMNS = {
    "survivors": Column("survivors", 9),
    "error_seconds": Column("the error", 9, ".3f"),
    "working_seconds": Column("working again", 13, ".3f"),
}


def command(
    ranks: Annotated[int, Option(min=3, help="Process ranks at the start.")] = 4,
    device: options.DeviceOption = "auto",
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Kill the last rank in a loop of all-reduces until two are left, and time how the others recover."""
    require_no_launcher()
    device = options.resolve_device(device)
    report = Report("recovery", json_path, csv_path, machine=describe_machine(parse_device(device)))
    options.resolve_ranks(ranks, device)
    for _ in range(2):  # the first job compiles a kernel for each number of ranks
        report.rows = _run_job(ranks, device)
    columns = list(_COLUMNS.values())
    print(f"Seconds after a rank's death, on the slowest survivor; {report.machine.get('gpu', report.machine['cpu'])}")
    print(table_header(columns), *(table_row(columns, [row[key] for key in _COLUMNS]) for row in report.rows), sep="\n")
    report.save()
    return 0


def _run_job(ranks: int, device: str) -> list[Row]:
    command = [*ALLSUM_RUN, "-n", str(ranks), "--keep-going", sys.executable, "-P", "-m", __name__, device]
    result = subprocess.run(command, env=job_environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    rows = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    if len(rows) != ranks - 2:  # the exit status is that of the first victim
        raise AllsumError(f"the ranks recovered from {len(rows)} of {ranks - 2} deaths:\n{result.stderr}")
    return rows


def work_until_a_rank_is_lost(comm: Communicator, x: Array, victim: int, death: float) -> None:
    try:
        while True:
            if comm.rank == victim and time.monotonic() > death:
                os.kill(os.getpid(), signal.SIGKILL)
            comm.all_reduce(x)
            comm.synchronize()
    except RankLostError:
        return


def _rank_main(device: str) -> None:
    comm = init(device=device)
    x = to_device(np.ones(_COUNT, "float32"), comm.device)
    comm.all_reduce(x)
    while comm.size > 2:
        death = comm.broadcast_object(time.monotonic() + _LIFE_SECONDS)  # one machine's processes share this clock
        work_until_a_rank_is_lost(comm, x, comm.size - 1, death)
        noticed = time.monotonic() - death
        comm = comm.shrink()
        out = comm.all_reduce(x)
        comm.synchronize()
        working = time.monotonic() - death
        if not (result := verify_all_reduce_sum(out, np.full(_COUNT, comm.size, "float32"), 0)):
            raise AllsumError(f"the all-reduce after shrink is wrong on rank {comm.rank}: {result}")
        slowest = np.max(comm.all_gather_object((noticed, working)), axis=0).tolist()
        if comm.rank == 0:
            print(json.dumps(dict(zip(_COLUMNS, [comm.size, *slowest], strict=True))))
    comm.close()


if __name__ == "__main__":
    _rank_main(sys.argv[1])
