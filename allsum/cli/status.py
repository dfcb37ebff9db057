"""`allsum status`: what each rank of this user's jobs is doing. It asks nothing of them, so they may be frozen."""

import json
import os
import shlex
import sys
import time
from typing import Annotated

from typer import Option

from allsum.bench.command import run_command
from allsum.collectives.health.status_file import find_status_files
from allsum.collectives.overview import JobStatus, read_jobs

JSON_VERSION = 1

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_LONGEST_TEXT = 300


def main(argv: list[str]) -> int:
    return run_command(command, argv, "allsum status")


def command(
    watch: Annotated[bool, Option("--watch", help="Redraw every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each look.")] = False,
) -> int:
    """Show each rank of your jobs on this machine: its call, the call's line, for how long, and whom it waits for."""
    while True:
        jobs, unread = read_jobs(find_status_files())
        if as_json:
            described = [job._asdict() | {"ranks": [rank._asdict() for rank in job.ranks]} for job in jobs]
            print(json.dumps({"version": JSON_VERSION, "jobs": described, "unread_pids": unread}), flush=True)
        else:
            parts = [f"process {pid} runs another version of allsum" for pid in unread] + list(map(describe, jobs))
            text = "\n\n".join(parts) or "no allsum job of yours is running on this machine"
            print(_CLEAR_SCREEN * (watch and sys.stdout.isatty()) + text, flush=True)
        if not watch:
            return 0
        time.sleep(_WATCH_SECONDS)


def describe(job: JobStatus) -> str:
    rows = [("rank", "pid", "state", "for", "source", "call")]
    for each in job.ranks:
        cells = each.rank, each.pid or "-", each.state, _duration(each.seconds), each.source, each.error or each.text
        rows.append(tuple(_harmless(str(cell)) for cell in cells))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    program = [os.path.basename(word) for word in job.command[:1]] + job.command[1:]
    here = sum(each.pid is not None for each in job.ranks)
    size = f"{job.size} rank{'s' * (job.size > 1)}" + f", {here} of them here" * (here < job.size)
    table = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([f"{_harmless(shlex.join(program))} ({size})", *table, _harmless(job.verdict)])


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def _harmless(text: str) -> str:
    """Control characters, and those that turn the direction of writing, show as their escapes."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return shown if len(shown) <= _LONGEST_TEXT else f"{shown[: _LONGEST_TEXT // 2]}...{shown[-_LONGEST_TEXT // 2 :]}"
