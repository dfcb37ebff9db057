"""`allsum bench counters`, `straggler`, `check_same` and `heal`."""

import pytest

from allsum.bench.watching.counters import without_counters
from allsum.runtime.compiler import compile_for_gpu
from tests.bench.helpers import DEVICES, measured
from tests.collectives.programs import collective


@pytest.mark.parametrize("device", DEVICES)
def test_calls_are_timed_with_and_without_counters_and_traced(tmp_path, device):
    _, saved = measured(tmp_path, "counters", "--device", device, "--ranks", 2, "--sizes", "1K", "--rounds", 2)
    assert [row["what"] for row in saved["results"]] == ["the call"] + ["the host"] * (device == "cuda")
    assert all(row[f"{variant}_us"] > 0 for row in saved["results"] for variant in ("uncounted", "counted", "traced"))


def test_the_kernel_without_counters_has_none():
    counted = collective(2, "all_reduce", 256).source
    sources = counted, without_counters(counted)
    assert [b"globaltimer" in compile_for_gpu(each, "sm_90", "ptx").code for each in sources] == [True, False]


def test_a_very_late_rank_is_counted_as_named(tmp_path):
    flags = ["--device", "cpu", "--ranks", 2, "--runs", 1, "--late", 1, "--step", 0.05, "--window", 2]
    output, saved = measured(tmp_path, "straggler", *flags)
    assert "was named in 1 of 1 runs, with a share of" in output
    assert [row["late_rank"] for row in saved["results"]] == [0, None]


@pytest.mark.parametrize("device", DEVICES)
def test_check_same_is_timed_beside_a_copy(tmp_path, device):
    _, saved = measured(tmp_path, "check_same", "--device", device, "--ranks", 2, "--size", "1M")
    [row] = saved["results"]
    assert row["share_of_copy_rate"] == pytest.approx(row["read_gb_per_second"] / row["copy_gb_per_second"])


def test_healing_is_timed_for_each_kill(tmp_path):
    _, saved = measured(tmp_path, "heal", "--device", "cpu", "--ranks", 2, "--kills", 2)
    assert [row["victim"] for row in saved["results"]] == [0, 1]
    assert all(0 < row["beyond_seconds"] < row["total_seconds"] for row in saved["results"])
