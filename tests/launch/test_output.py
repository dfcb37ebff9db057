"""Output and input of real ranks, through pipes and files."""

import json
import os
import random
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.launch.helpers import (
    DEADLINE_SECONDS,
    allsum_run,
    is_alive,
    marked_pids,
    output_lines,
    read_until,
    summary_of,
    wait_until,
    write_script,
)


@pytest.mark.parametrize(("length", "count"), [(50, 3000), (700_000, 4)])
def test_lines_written_in_pieces_never_mix(length, count):
    script = write_script(f"""
        mark(f"ready{{rank}}")
        wait_for("ready0", "ready1", "ready2")
        for _ in range({count}):
            for piece in [str(rank) * {length}] * 3 + ["\\n"]:
                (sys.stderr if rank == 2 else sys.stdout).write(piece)
    """)
    lines = output_lines(allsum_run("-n", 3, script, stderr=subprocess.STDOUT))
    assert Counter(("".join(set(line)), len(line)) for line in lines) == {(rank, 3 * length): count for rank in "012"}


def test_any_bytes_go_in_to_rank_0_alone_and_come_out_unchanged():
    data = random.Random(0).randbytes(5 << 20) + b"\xff"
    result = allsum_run("-n", 3, "cat", input=data, text=False)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout == data


def test_the_two_streams_stay_apart_and_are_tagged():
    result = allsum_run("-n", 2, "--tag-output", "sh", "-c", "echo a; printf b; echo c >&2")
    assert output_lines(result) == [f"[1,{rank}]<stdout>:{text}" for rank in (0, 1) for text in "ab"]
    assert sorted(result.stderr.splitlines()) == ["[1,0]<stderr>:c", "[1,1]<stderr>:c"]


def test_a_python_ranks_unfinished_line_shows_while_it_runs(start):
    launcher = start("-n", 1, write_script("print('working', end=''); time.sleep(600)"))
    assert read_until(launcher.stdout.fileno(), b"working") == b"working"


def test_memory_stays_flat_under_a_flood_with_no_newline(start):
    script = write_script("""
        for _ in range(200):
            sys.stdout.buffer.write(bytes(1 << 20))
        if rank == 0:
            status = pathlib.Path(f"/proc/{os.getppid()}/status").read_text()
            pathlib.Path("peak").write_text(status.partition("VmHWM:")[2].split()[0])
    """)
    launcher = start("-n", 2, script, stderr=None)
    counter = subprocess.run(["wc", "-c"], stdin=launcher.stdout, capture_output=True, timeout=DEADLINE_SECONDS)
    assert launcher.wait(DEADLINE_SECONDS) == 0
    assert int(counter.stdout) >= 400 << 20
    assert int(Path("peak").read_text()) < 50 << 10  # KiB


FLOOD = """
    mark(f"ready{rank}")
    wait_for("ready0", "ready1")
    while True:
        print("y" * 1000)
"""


def test_a_reader_that_leaves_ends_the_job_quietly(start):
    launcher = start("-n", 2, write_script(FLOOD))
    read_until(launcher.stdout.fileno(), b"y\n")
    launcher.stdout.close()
    assert launcher.wait(DEADLINE_SECONDS) == 128 + signal.SIGPIPE
    assert launcher.stderr.read() == b""
    assert not any(map(is_alive, marked_pids("ready0", "ready1")))


def test_a_reader_that_stalls_delays_no_signal(start):
    launcher = start("-n", 2, write_script(FLOOD))
    pids = marked_pids("ready0", "ready1")
    wait_until(lambda: all("pipe_write" in Path(f"/proc/{pid}/wchan").read_text() for pid in pids))
    launcher.terminate()
    assert launcher.wait(DEADLINE_SECONDS) == 128 + signal.SIGTERM
    assert not any(map(is_alive, pids))


def test_a_late_reader_of_a_non_blocking_pipe_gets_everything(start):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    launcher = start("-n", 1, write_script("print('x' * 500_000); mark('written')"), stdout=writer)
    os.close(writer)
    (pid,) = marked_pids("written")
    wait_until(lambda: not is_alive(pid))
    assert read_until(reader, b"\n") == b"x" * 500_000 + b"\n"
    assert launcher.wait(DEADLINE_SECONDS) == 0
    os.close(reader)


@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_closed_standard_stream_is_an_empty_one(closed):
    result = allsum_run("-n", 1, "sh", "-c", "cat && echo 1 && echo 2 >&2", preexec_fn=lambda: os.close(closed))
    assert result.returncode == 0
    assert (result.stdout + result.stderr).split() == [text for text in "12" if text != str(closed)]


def test_a_full_disk_is_a_failure():
    with open("/dev/full", "w") as full:
        result = allsum_run("-n", 1, "echo", "lost", stdout=full)
    assert result.returncode == 1
    assert summary_of(result.stderr) == "allsum run: cannot write the ranks' output: No space left on device\n"


def test_each_run_gets_its_own_log_folder_and_still_prints():
    for _ in range(2):
        result = allsum_run("-n", 2, "--log-dir", "logs", "--rdzv-id", "job", "sh", "-c", "echo $RANK; echo oh >&2")
        assert output_lines(result) == ["0", "1"]
    assert [file.read_text() for file in Path().glob("logs/job_*/attempt_0/1/stdout.log")] == ["1\n"] * 2
    assert [file.read_text() for file in Path().glob("logs/job_*/attempt_0/*/stderr.log")] == ["oh\n"] * 4


@pytest.mark.parametrize(
    ("tee", "redirects", "shown"), [("3", "0", "0"), ("0", "3", ""), ("0:1,2:2", "0:3,1:1", ""), ("1", "2:2", "1,2,9")]
)
def test_streams_go_where_the_real_torchrun_sends_them(tee, redirects, shown):
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

    specs = DefaultLogsSpecs("theirs", Std.from_str(redirects), Std.from_str(tee), set(json.loads(f"[{shown}]")))
    theirs = specs.reify({rank: {} for rank in range(3)})
    flags = ["--tee", tee, "--redirects", redirects, "--local-ranks-filter", shown, "--role=trainer", "--log-dir=ours"]
    result = allsum_run("-n", 3, *flags, "sh", "-c", "echo stdout$RANK; echo stderr$RANK >&2")
    for name in ("stdout", "stderr"):
        files, teed = getattr(theirs, f"{name}s"), getattr(theirs, f"tee_{name}s")
        lines = [f"[trainer{rank}]:{name}{rank}" for rank in teed] + [
            f"{name}{rank}" for rank in files if not files[rank]
        ]
        assert sorted(getattr(result, name).splitlines()) == sorted(lines)
        saved = {file.parent.name: file.read_text() for file in Path().glob(f"ours/*/attempt_0/*/{name}.log")}
        assert saved == {str(rank): f"{name}{rank}\n" for rank, file in files.items() if file.endswith(".log")}


def test_a_hidden_rank_that_fails_is_still_quoted_and_its_log_can_be_found(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = allsum_run("-n", 2, "--tee=3", "--local-ranks-filter=0", write_script("rank and sys.exit('no data')"))
    (log,) = tmp_path.glob("torchelastic_*/*/attempt_0/1/stderr.log")
    assert (result.returncode, log.read_text(), log.parents[3].stat().st_mode & 0o777) == (1, "no data\n", 0o700)
    assert result.stderr.splitlines() == [
        f"allsum run: the output that is not shown is saved under {log.parents[2]}",
        "allsum run: rank 1 exited with code 1. Its standard error ended with:",
        "    no data",
    ]


@pytest.mark.parametrize(
    ("flags", "line"),
    [("-l", "[2] a"), ("-t 1 --log-dir=logs --role=$r", "$r 2 0>a"), ("-r 3 --log-dir=/dev/null", "a")],
)
def test_other_tags(monkeypatch, flags, line):
    monkeypatch.setenv("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "${role_name} ${rank} ${local_rank}>")
    assert output_lines(allsum_run("--nnodes=3", "--node-rank=2", *flags.split(), "echo", "a")) == [line]
