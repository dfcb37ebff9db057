"""`allsum bench straggler`: whether rank 0 names a rank that is a little late, and none in an even job."""

import logging
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from typing import Annotated

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.jobs import require_no_launcher
from allsum.bench.report import Report, Row, describe_machine
from allsum.collectives.communicator import Communicator
from allsum.collectives.health import stragglers
from allsum.collectives.spawn import spawn
from allsum.runtime.arrays import to_device
from allsum.runtime.devices import parse_device

_JITTER = 0.05  # each rank's step is longer or shorter by up to this share, at random
_LOOKS_SECONDS = 2.5  # beside a fifth of the window, so that rank 0 looks twice


def command(
    ranks: Annotated[int, Option(min=2, help="Process ranks in each job.")] = 4,
    device: options.DeviceOption = "auto",
    runs: Annotated[int, Option(min=1, help="Runs with a late rank, and as many without.")] = 20,
    late: Annotated[float, Option(min=0, help="By what share of each step that rank is late.")] = 0.05,
    step: Annotated[float, Option(min=0.001, help="The seconds of a step.")] = 0.2,
    window: Annotated[float, Option(min=1, help="The seconds that rank 0 looks back.")] = stragglers.WINDOW_SECONDS,
    jobs: Annotated[int, Option(min=1, help="Jobs that run side by side.")] = 10,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Run steps that sleep and then all-reduce, and count the runs in which rank 0's notice is right."""
    require_no_launcher()
    device = options.resolve_device(device)
    report = Report("straggler", json_path, csv_path, machine=describe_machine(parse_device(device)))
    cases = [(run, victim) for run in range(runs) for victim in (run % ranks, None)]

    def run_job(first: int) -> list[Row]:
        return spawn(_rank_main, ranks, args=(cases[first::jobs], late, step, window), device=device)[0]

    with ThreadPoolExecutor(jobs) as pool:
        report.rows = [row for rows in pool.map(run_job, range(min(jobs, len(cases)))) for row in rows]
    uneven, even = ([row for row in report.rows if (row["late_rank"] is None) == each] for each in (False, True))
    right = [row for row in uneven if row["named"] == str(row["late_rank"])]
    report.summary = [{"runs": runs, "named": len(right), "silent": (silent := sum(not row["named"] for row in even))}]
    shares = sorted(row["percent"] for row in right)
    said = f", with a share of {shares[0]}% to {shares[-1]}%" if shares else ""
    print(f"A rank that is late by {late:.0%} was named in {len(right)} of {runs} runs{said}")
    print(f"No rank of an even job was named in {silent} of {runs} runs")
    report.save()
    return 0


def _rank_main(
    comm: Communicator, cases: list[tuple[int, int | None]], late: float, step: float, window: float
) -> list[Row]:
    logging.getLogger("allsum").addHandler(notices := BufferingHandler(1 << 20))
    x, job, rows = to_device(np.ones(256, "float32"), comm.device), comm._state.job, list[Row]()
    stragglers.WINDOW_SECONDS = window
    for run, victim in cases:
        comm.all_reduce(x)
        comm.synchronize()
        with job.lock:
            job.wait_history, job.notice = stragglers.WaitHistory(), stragglers.Notice()
            notices.flush()
        jitter = random.Random(f"{run} {victim} {comm.rank}")
        for _ in range(int((1.2 * window + _LOOKS_SECONDS) / step)):
            time.sleep(step * (1 + jitter.uniform(-_JITTER, _JITTER) + late * (comm.rank == victim)))
            comm.all_reduce(x)
            comm.synchronize()
        said = "\n".join(record.getMessage() for record in notices.buffer)
        named, percent = found.groups() if (found := re.search(r"ranks? (.*) kept .* (\d+)%", said)) else ("", 0)
        rows.append({"run": run, "late_rank": victim, "named": named, "percent": int(percent)})
    return rows
