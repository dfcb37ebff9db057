"""`allsum bench [COLLECTIVE]`."""

import csv
import json
import os
import pty
import select
import signal
import subprocess
import time
from pathlib import Path

import pytest

from allsum.bench.collectives.cases import Case, Measurement, Trial
from allsum.cli import main
from tests.bench.helpers import ALLSUM, DEVICES, FLIP_LAST_BIT, QUICK, allsum, measured, sabotaged

CPU = ["--device", "cpu", "--ranks", "2"]


def table(output):
    return [line.split() for line in output.splitlines() if not line.startswith("#")]


@pytest.mark.parametrize("device", DEVICES)
def test_the_table_and_the_files_agree(tmp_path, device):
    files = "--csv", tmp_path / "out.csv"
    output, saved = measured(
        tmp_path, "--device", device, "-b", "1K", "-e", "4M", "-f", 64, "--percentiles", *QUICK, *files
    )
    rows = saved["results"]
    assert saved["version"] == 1
    assert ("on the CPU" if device == "cpu" else saved["machine"]["gpu"]) in output.splitlines()[0]
    assert "size count type redop root" + " time algbw busbw #wrong" * 2 in " ".join(output.split())
    assert [(row["size_bytes"], row["in_place"], row["wrong"]) for row in rows] == [
        (size, in_place, 0) for size in (1 << 10, 1 << 16, 1 << 22) for in_place in (False, True)
    ]
    for line, row in zip(table(output), rows[::2], strict=True):
        assert line[:6] == [str(row["size_bytes"]), str(row["count"]), "float32", "sum", "-1", f"{row['time_us']:.2f}"]
        assert 0 < row["p50_us"] <= row["p90_us"] <= row["p99_us"] <= row["max_us"]
    with (tmp_path / "out.csv").open() as file:
        assert [float(row["time_us"]) for row in csv.DictReader(file)] == [row["time_us"] for row in rows]


@pytest.mark.parametrize(
    ("collective", "count", "factor"),
    [
        ("all_reduce", 1024, 1.5),
        ("reduce", 1024, 1),
        ("broadcast", 1024, 1),
        ("sendrecv", 1024, 1),
        *((name, 256, 0.75) for name in ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")),
    ],
)
def test_counts_and_bandwidths_are_those_of_nccl_tests(collective, count, factor):
    row = Measurement(Trial(Case.of_size(collective, 4, 4096)), None, 1e-6, (0,) * 4).row()
    assert (row["size_bytes"], row["count"]) == (4096, count)
    assert (row["algbw_gb_per_s"], row["busbw_gb_per_s"]) == pytest.approx((4.096, 4.096 * factor))


@pytest.mark.parametrize("device", DEVICES)
def test_steps_roots_cycles_and_blocking(tmp_path, device):
    flags = "-b 4K -e 12K -i 4K -r all -N 2 -m 2 -a 3 -z 1 -c 2 -d half --ranks 2"
    output, saved = measured(tmp_path, "broadcast", "--device", device, *flags.split(), *QUICK)
    expected = [[str(size), str(size // 2), "float16", "none", root] for root in "01" for size in (4096, 8192, 12288)]
    assert [line[:5] for line in table(output)] == 2 * expected
    assert saved["summary"][0]["wrong"] == 0


def test_every_op_of_a_dtype_is_measured_and_plotted(tmp_path):
    _, saved = measured(tmp_path, *CPU, "-b", "4K", "-e", "4K", "-o", "all", *QUICK, "--plot", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert [row["op"] for row in saved["results"][::2]] == ["sum", "avg", "prod", "min", "max"]


@pytest.mark.parametrize("algorithm", ["packet", "direct"])
def test_a_forced_algorithm_runs(tmp_path, algorithm):
    _, saved = measured(tmp_path, *CPU, "-b", "64K", "-e", "64K", "--algorithm", algorithm, *QUICK)
    assert {row["algorithm"] for row in saved["results"]} == {algorithm}


@pytest.mark.parametrize(("processes", "flags", "ranks"), [(0, "-g 3", 3), (1, "-t 2 -g 1", 2), (2, "-g 1", 2)])
def test_the_lines_of_nccl_tests(tmp_path, processes, flags, ranks):
    launcher = ["run", "-n", processes, *ALLSUM] if processes else []
    line = f"all_reduce_perf -b 8 -e 32 -f 2 {flags} -p 1 -C 0 -T 100 -R 2 -I 1 --device cpu"
    result = allsum(*launcher, "bench", *line.split(), *QUICK, "-J", tmp_path / "saved.json")
    assert result.returncode == 0, result.stderr
    assert [line[0] for line in table(result.stdout)] == ["8", "16", "32"]
    assert "p99" in result.stdout
    rows = json.loads((tmp_path / "saved.json").read_text())["results"]
    assert {(row["ranks"], row["arrays"], row["wrong"]) for row in rows} == {(ranks, "shared", 0)}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NCCL_TESTS_SPLIT": "MOD 8"}, "NCCL_TESTS_SPLIT is not supported"),
        ({"RANK": "0", "WORLD_SIZE": "10", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, "have the launcher start 40"),
    ],
)
def test_a_layout_of_nccl_tests_that_allsum_lacks_is_refused(variables, message, capsys, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["bench", "-g", "4", "--device", "cpu"]) == 2
    assert message in capsys.readouterr().err


def test_one_wrong_bit_fails_the_run_unless_checking_is_off():
    arguments = (
        "all_reduce",
        "self.rank == 1 and out.size == 1024",
        FLIP_LAST_BIT,
        "bench",
        *CPU,
        "-b1K",
        "-e4K",
        *QUICK,
    )
    result = sabotaged(*arguments)
    assert result.returncode == 1
    assert [(line[8], line[12]) for line in table(result.stdout)] == [("0", "0"), ("2", "1")]  # timed calls count too
    assert result.stdout.count("Wrong elements: 3 FAILED") == 1
    result = sabotaged(*arguments, "-c", "0")
    assert result.returncode == 0
    assert "Wrong elements: not checked" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("allreduce", "the collective is 'allreduce'"),
        ("-b 1X", "-b is '1X'"),
        ("-b 2K -e 1K", "-e is 1024 bytes"),
        ("-i 1K -f 2", "-i and -f"),
        ("-i 0", "-i is 0"),
        ("-i 1", "at most 10000 sizes"),
        ("-b 1 -e 2", "at least one float32 element"),
        ("-d float33", "-d is 'float33'"),
        ("-o band", "-o is 'band'"),
        ("reduce -r 2", "-r is '2'"),
        ("-G 3", "CUDA graphs need a GPU"),
        ("-G 3 -z 1", "drop -G"),
        ("-g 2 -t 2 --ranks 2", "-g and -t make 4"),
        ("-C 1", "-C (--report_cputime) is not supported; use `allsum bench host`"),
        ("--unalign 1", "-u (--unalign) is not supported"),
        ("-R 1", "-R 1 is not supported"),
        ("--ranks 65", "the limit is 64"),
        ("--against ucx", "--against is 'ucx'"),
        ("--against nccl", "compares arrays on cuda"),
        ("gather --algorithm direct", "gather has packet, staged"),
        ("--json missing/out.json", "--json is"),
        ("--plot out.doc", "--plot is"),
        ("grid --ranks 2,x", "--ranks is 'x'"),
        ("grid --sizes 1", "at least one float32 element"),
        ("grid --arrays some", "--arrays is 'some'"),
    ],
)
def test_bad_options_are_refused_by_name(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments.split(), "--device", "cpu"]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_gpu_and_a_ranks_error_are_one_line_each():
    result = allsum("bench", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "CUDA not available" in result.stderr
    result = allsum("bench", *CPU, "-e", "16", CXX="no-such-compiler")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "need a C++ compiler" in result.stderr


def processes_with(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [path] * (mark.encode() in path.read_bytes())
        except OSError:
            continue
    return found


def test_a_terminal_gets_a_bar_and_ctrl_c_keeps_the_results_and_leaves_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    screen, terminal = pty.openpty()
    command = [*ALLSUM, "bench", *CPU, "-b4K", "-e4K", "-N0", "--json", tmp_path / "out.json"]
    environment = os.environ | {"TMPDIR": str(scratch), "TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        shown, deadline, interrupted = b"", time.monotonic() + 120, False
        while process.poll() is None and time.monotonic() < deadline:
            shown += os.read(screen, 1 << 16) if select.select([screen], [], [], 0.1)[0] else b""
            if b" 4096 " in shown and not interrupted:
                process.send_signal(signal.SIGINT)
                interrupted = True
        process.kill()
    os.close(screen)
    os.close(terminal)
    assert process.returncode == 130
    assert "━" in shown.decode(errors="replace")
    assert b"Traceback" not in shown
    assert json.loads((tmp_path / "out.json").read_text())["results"]
    while processes_with(str(scratch)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not processes_with(str(scratch))
    assert not list(scratch.iterdir())
