"""`allsum bench launch`, `recovery`, `network` and `simulate`."""

import pytest

from allsum.bench.cluster.hosts import Hosts, NoNamespaces
from tests.bench.helpers import ALLSUM, DEVICES, allsum, measured
from tests.launch.helpers import use_mpi


def test_launchers_are_timed_on_the_same_jobs(tmp_path):
    _, saved = measured(tmp_path, "launch", "--ranks", 2, "--repeats", 1, "--launchers", "allsum,openmpi")
    jobs = {launcher: set() for launcher in ("allsum", "openmpi")}
    for row in saved["results"]:
        jobs[row["launcher"]].add(row["job"])
        assert 0 < row["least_seconds"] <= row["median_seconds"] <= row["most_seconds"]
    assert jobs["allsum"] & jobs["openmpi"] == {"init, all-reduce, exit", "true"}
    assert jobs["allsum"] ^ jobs["openmpi"] == {"from a crash to the exit", "the same with MPI or Gloo"}


@pytest.mark.parametrize("device", DEVICES)
def test_recovery_is_timed_for_each_death_even_in_a_kubeflow_pod(tmp_path, device):
    _, saved = measured(tmp_path, "recovery", "--ranks", 4, "--device", device, PET_NNODES="3")
    assert [row["survivors"] for row in saved["results"]] == [3, 2]
    assert all(0 < row["error_seconds"] < row["working_seconds"] for row in saved["results"])


def require_hosts(delay_seconds=0):
    try:
        Hosts(delay_seconds).close()
    except NoNamespaces as error:
        pytest.skip(str(error))


def test_a_delayed_link_takes_at_least_its_delay(tmp_path, monkeypatch):
    require_hosts(0.001)
    use_mpi("openmpi", tmp_path / "bin", monkeypatch)
    _, saved = measured(tmp_path, "network", "--engines", "mpi", "--delay", 5, "--repeats", 1)
    assert [(row["wrong"], row["time_ms"] > 3) for row in saved["results"]] == [(0, True)] * 3


def test_the_simulator_reaches_the_most_ranks(tmp_path):
    _, saved = measured(tmp_path, "simulate", "--machines", "2,3,2048", "--sizes", "256M")
    assert [row["ranks"] for row in saved["results"]] == [16, 24, 16384]
    for row in saved["results"]:
        assert row["bytes_over_least"] == pytest.approx(1, abs=0.01)
        assert row["simulated_us"] > 2 * 7 / 8 * row["size_bytes"] / 150e3  # what a machine's own links take


def test_the_bytes_between_hosts_are_counted_for_both_engines(tmp_path, monkeypatch):
    require_hosts()
    use_mpi("openmpi", tmp_path / "bin", monkeypatch)
    _, saved = measured(tmp_path, "network", "--size", "1M", "--repeats", 2)
    excess = {row["call"]: row["bytes_over_least"] for row in saved["results"]}
    assert [row["wrong"] for row in saved["results"]] == [0] * 6
    assert [excess["allsum over MPI"], excess["allsum over Gloo"]] == pytest.approx([1, 1], abs=0.05)
    assert excess["allsum over MPI, ranks interleaved"] == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "launch", "--launchers", "allsum,srun"], "--launchers is 'srun'; expected one of allsum"),
        (["bench", "network", "--engines", "nccl"], "--engines is 'nccl'"),
        (["bench", "network", "--size", "8G"], "expected 1 KiB to 1 GiB"),
        (["bench", "simulate", "--machines", "1"], "expected numbers from 2 to 2048"),
        (["run", "-n", 1, *ALLSUM, "bench", "recovery"], "run it without a launcher"),
    ],
)
def test_bad_input_is_refused(arguments, cause):
    result = allsum(*arguments)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
