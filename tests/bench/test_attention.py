"""`allsum bench attention` reports what it measured, and fails on a wrong result."""

import json

import numpy as np
import pytest

from allsum.bench.attention import cases, suite
from allsum.cli import main
from allsum.runtime.devices import gpu_count


@pytest.fixture(autouse=True)
def small_cpu_case(monkeypatch):
    monkeypatch.setattr(cases, "CPU_SHAPE", (1, 2, 96, 16))


def test_the_cpu_case_is_timed_saved_and_plotted(tmp_path, capsys):
    files = {
        kind: tmp_path / f"attention.{suffix}" for kind, suffix in (("json", "json"), ("csv", "csv"), ("plot", "svg"))
    }
    assert main(["bench", "attention", "--cases", "cpu", *(f"--{kind}={path}" for kind, path in files.items())]) == 0
    document = json.loads(files["json"].read_text())
    (row,), (summary,) = document["results"], document["summary"]
    assert row["valid"]
    assert summary["geometric_mean"] == pytest.approx(row["allsum"] / row["numpy"])
    assert "cpu forward against numpy" in capsys.readouterr().out
    assert "GFLOP/s" in files["csv"].read_text()
    assert "<svg" in files["plot"].read_text()


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_result_fails_the_run(monkeypatch, factor):
    right = cases.flash_attention
    monkeypatch.setattr(cases, "flash_attention", lambda *arrays: right(*arrays) * factor)
    assert main(["bench", "attention", "--cases", "cpu"]) == 1


def test_a_peer_that_refuses_or_errs_gets_no_rate(capsys):
    def refuse():
        raise RuntimeError("no kernel")

    right = [np.ones(3)]
    contenders = {
        "allsum": lambda: right,
        "cudnn": refuse,
        "flash2": lambda: [np.zeros(3)],
        "numpy/best": lambda: right,
    }
    row = suite.measure(cases.Case({}, 1, "calls/s", contenders, np.asarray, right, timing="host"))
    assert row.keys() == {"unit", "allsum", "numpy", "error", "valid"}
    assert "cudnn is left out of the next row: no kernel" in capsys.readouterr().err


def test_an_unknown_case_is_refused(capsys):
    assert main(["bench", "attention", "--cases", "grid,nonsense"]) == 2
    assert "expected some of grid, decode" in capsys.readouterr().err


def test_gpu_cases_run_or_say_that_there_is_no_gpu(capsys):
    assert main(["bench", "attention", "--cases", "float32"]) == (0 if gpu_count() else 1)
    printed = capsys.readouterr()
    assert "float32 backward against efficient" in printed.out if gpu_count() else "CUDA not available" in printed.err
