"""`allsum status`, on live jobs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from allsum.cli import main, status
from allsum.collectives.health.status_file import Found, find_status_files
from allsum.collectives.overview import read_jobs
from allsum.launch.job import free_port
from tests.launch.helpers import marked_pids, read_until, wait_until, write_script


def job_of(pid, verdict):
    """Once its last line holds `verdict`. Other tests' jobs may be running too."""
    seen = []

    def has_verdict():
        jobs, _ = read_jobs(find_status_files())
        seen[:] = [job for job in jobs if any(rank.pid == pid for rank in job.ranks)]
        return seen and verdict in seen[0].verdict

    try:
        wait_until(has_verdict)
    except AssertionError:
        pytest.fail(f"no {verdict!r} in {seen}")
    return seen[0]


def test_waits_are_followed_across_sub_groups_to_a_rank_that_sleeps_and_then_freezes(start, capsys):
    body = """
        import numpy as np, allsum
        comm = allsum.init()
        left, right = comm.split(rank < 2), comm.split(rank > 0)
        mark(f"rank{rank}")
        if rank == 2: time.sleep(99)
        right.all_reduce(np.ones(4))  # rank 1 waits here
        left.barrier()
    """
    start("-n", 3, name := write_script(body, "\x1b]0;title\x07\u202e.py"))
    pids = marked_pids("rank0", "rank1", "rank2")
    wait_until(lambda: [rank.waiting_for for rank in job_of(pids[0], "").ranks] == [[1], [2], []])
    job = job_of(pids[0], "rank 2 holds the job up: it last finished call 2, split at ")
    line = 1 + next(i for i, text in enumerate(Path(name).read_text().splitlines()) if "waits here" in text)
    assert job.ranks[1].source.endswith(f".py:{line}")
    assert job.ranks[1].text == "waits for rank 2 in call 1, all_reduce sum, 4 × float64"
    assert [rank.pid for rank in job.ranks] == pids

    assert main(["status"]) == 0
    shown = capsys.readouterr().out
    assert r"\x1b]0;title\x07\u202e.py" in shown
    assert shown.replace("\n", "").isprintable()
    assert main(["status", "--json"]) == 0
    assert [2] in [each["holding_up"] for each in json.loads(capsys.readouterr().out)["jobs"]]

    os.kill(pids[2], signal.SIGSTOP)
    job_of(pids[0], "rank 2 holds the job up: it is stopped")
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    assert "last seen: waits for rank 1" in job_of(pids[0], "the job is suspended").ranks[0].text


def test_a_deadlock_is_named_and_another_user_s_job_is_not_shown(start, monkeypatch):
    body = """
        import numpy as np, allsum
        comm = allsum.init()
        mark(f"rank{rank}")
        comm.recv(np.ones(4), (rank + 1) % 3)
    """
    start("-n", 3, write_script(body))
    [pid] = marked_pids("rank0")
    assert job_of(pid, "deadlock: rank 0 waits for 1 waits for 2 waits for 0").holding_up == [0, 1, 2]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert pid not in [found.pid for found in find_status_files()]


def test_pytorch_s_ranks_on_two_machines_name_a_rank_of_the_other(start):
    pytest.importorskip("torch")
    body = """
        import torch, torch.distributed as dist, allsum.integrations.distributed
        dist.init_process_group("allsum")
        dist.all_reduce(torch.ones(8))
        mark(f"rank{rank}")
        time.sleep(99) if rank else dist.all_reduce(torch.ones(8))
    """
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "-N", 1]
    name = write_script(body)
    for node in range(2):
        start(*flags, "--node-rank", node, name)
    pids = marked_pids("rank0", "rank1")

    def seen_from_the_first_machine():
        jobs, _ = read_jobs(found for found in find_status_files() if found.pid == pids[0])
        return [(job.holding_up, rank.pid, "script.py:" in rank.source) for job in jobs for rank in job.ranks]

    wait_until(lambda: seen_from_the_first_machine() == [([1], pids[0], True), ([1], None, True)])


def test_a_job_that_nothing_blocks_shows_its_straggler(start):
    body = """
        import allsum
        from allsum.collectives.health import stragglers
        stragglers.WINDOW_SECONDS, comm = 2.0, allsum.init()
        mark(f"rank{rank}")
        while True:
            time.sleep(0.1 * rank)
            comm.barrier()
    """
    start("-n", 2, write_script(body))
    assert job_of(*marked_pids("rank0"), "rank 1 kept the others waiting for").holding_up == [1]


def test_no_job_and_files_of_another_version(monkeypatch, capsys):
    files = []
    monkeypatch.setattr(status, "find_status_files", lambda: files)
    assert main(["status"]) == 0
    assert capsys.readouterr().out == "no allsum job of yours is running on this machine\n"
    files += [Found(5, "2", b"{}"), Found(6, "1", b"[not JSON")]
    assert main(["status"]) == 0
    assert capsys.readouterr().out.count("runs another version of allsum") == 2


def test_watch_redraws_a_terminal():
    terminal, its_end = os.openpty()
    with subprocess.Popen([sys.executable, "-m", "allsum", "status", "--watch"], stdout=its_end) as watcher:
        try:
            read_until(terminal, rb"(?s)\x1b\[2J.+\x1b\[2J")
        finally:
            watcher.terminate()
    os.close(terminal)
    os.close(its_end)
