"""`allsum check` passes a sound machine, and names each kind of fault."""

import json

import pytest

from tests.bench.helpers import DEVICES, FLIP_LAST_BIT, allsum, sabotaged

CHECK = "check", "--device", "cpu"


def verdict(result):
    return result.stdout.rpartition("\n\n")[2]


@pytest.mark.parametrize("device", DEVICES)
def test_a_sound_machine_passes(device, tmp_path):
    result = allsum("check", "--ranks", 2, "--device", device, "--json", tmp_path / "report.json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert verdict(result).startswith("PASSED: 1 link and ")
    assert ("NCCL" in verdict(result)) is (device == "cuda")
    assert "all_reduce ok ok ok ok" in " ".join(result.stdout.split())
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["benchmark"], report["summary"][0]["passed"]) == (1, "check", True)
    assert ("cuda:0" in report["machine"]["GPUs"]) or device == "cpu"
    assert [row["time_us"] > 0 for row in report["results"] if row.get("link") == "0 - 1"] == [True, True]


def test_one_wrong_bit_of_one_algorithm_on_one_rank_fails():
    condition = "self.rank == 1 and options.get('algorithm') == 'staged' and out.size == 1025"
    result = sabotaged("reduce_scatter", condition, FLIP_LAST_BIT, *CHECK)
    assert result.returncode == 1
    assert "reduce_scatter ok ok WRONG N/A" in " ".join(result.stdout.split())
    assert verdict(result).splitlines() == [
        "FAILED: 1 fault",
        "  reduce_scatter (staged, 1025 × float32): wrong elements: 2 on rank 1",
    ]


def test_a_link_that_delivers_stale_data_fails():
    damage = "out[:] = vars(Communicator).get('first', out); Communicator.first = out.copy()"
    result = sabotaged("sendrecv", "self.rank == 0 and out.size == 4", damage, *CHECK)
    assert result.returncode == 1
    assert "link 0 - 1 (staged, 4 × uint32): wrong elements: 4 on rank 0" in verdict(result)


def test_a_rank_that_leaves_is_named_with_the_step(tmp_path):
    result = sabotaged("all_reduce", "self.rank == 1", "os._exit(0)", *CHECK, "--json", tmp_path / "report.json")
    assert result.returncode == 1
    assert "RankLostError" in json.loads((tmp_path / "report.json").read_text())["summary"][0]["faults"][0]
    assert "all_reduce: RankLostError" in verdict(result)
    assert "rank 1" in verdict(result)
