"""`allsum bench host`, `startup`, `container`, `shapes`, `torch` and `native`."""

from statistics import geometric_mean

import pytest

from allsum.runtime import nccl
from tests.bench.helpers import measured


def test_startup_uses_a_cache_of_its_own(tmp_path):
    _, saved = measured(tmp_path, "startup", "--device", "cpu", ALLSUM_CACHE_DIR=str(tmp_path / "cache"))
    assert [row["cache"] for row in saved["results"]] == ["empty", "warm"]
    assert all(0 < row["first_call_seconds"] < row["from_start_seconds"] for row in saved["results"])
    assert not (tmp_path / "cache").exists()


@pytest.mark.gpus(1)
def test_host_times_stand_beside_their_peers(tmp_path):
    _, saved = measured(tmp_path, "host", "-n", 2, "--repeats", 1)
    times = {row["call"]: row["time_us"] for row in saved["results"]}
    compared = [row for row in saved["results"] if row["peer"]]
    assert len(compared) == 15
    assert all(row["ratio"] == pytest.approx(row["time_us"] / times[row["peer"]]) for row in compared)


@pytest.mark.gpus(1)
def test_a_list_stands_beside_separate_calls(tmp_path):
    _, saved = measured(tmp_path, "container", "--ranks", 2, "--arrays", 20)
    (row,) = saved["results"]
    assert (row["wrong"], row["ratio"]) == (0, pytest.approx(row["separate_us"] / row["list_us"]))


def test_memory_is_read_as_the_shapes_go_by(tmp_path):
    _, saved = measured(tmp_path, "shapes", "--shapes", 100)
    assert [row["shapes"] for row in saved["results"]] == list(range(10, 101, 10))
    assert all(row["resident_bytes"] > 1 << 20 for row in saved["results"])


def test_the_pytorch_backend_stands_beside_gloo(tmp_path):
    _, saved = measured(tmp_path, "torch", "--device", "cpu", "--sizes", "1K,1M", "--rounds", 1)
    rows = saved["results"]
    assert [(row["size_bytes"], row["peer"]) for row in rows] == [(1 << 10, "Gloo"), (1 << 20, "Gloo")]
    ratios = [row["peer_us"] / row["time_us"] for row in rows]
    assert saved["summary"][0]["mean_ratio_to_gloo"] == pytest.approx(geometric_mean(ratios))


@pytest.mark.gpus(1)
def test_the_pytorch_backends_host_time_stands_beside_nccls_and_that_of_the_ops_beside_pytorchs(tmp_path):
    _, saved = measured(tmp_path, "torch", "--device", "cuda", "--rounds", 1)
    assert [row["peer"] for row in saved["results"]] == ["NCCL", "NCCL, async_op and wait", *["SDPA", "F.rms_norm"] * 2]
    assert all(row["speedup"] == pytest.approx(row["peer_us"] / row["time_us"]) for row in saved["results"])


@pytest.mark.gpus(1)
def test_native_calls_stand_beside_nccls_own_in_every_mode(tmp_path):
    if nccl.version() < nccl.SHARED_GPU_SINCE:
        pytest.skip("needs NCCL 2.30 in ALLSUM_NCCL_LIBRARY")
    _, saved = measured(tmp_path, "native", "--sizes", "1M", "--rounds", 1)
    assert len({(row["mode"], row["call"]) for row in saved["results"]}) == 8
    assert all(row["ratio"] == pytest.approx(row["nccl_us"] / row["time_us"]) for row in saved["results"])


@pytest.mark.gpus(1)
def test_a_call_with_a_late_peer_stands_beside_nccls_own(tmp_path):
    if nccl.version() < nccl.SHARED_GPU_SINCE:
        pytest.skip("needs NCCL 2.30 in ALLSUM_NCCL_LIBRARY")
    _, saved = measured(tmp_path, "late", "--sizes", "1K", "--rounds", 1)
    assert [row["call"] for row in saved["results"]] == ["default", "native", "sendrecv"]
    assert all(row["ratio"] == pytest.approx(row["time_us"] / row["nccl_us"]) for row in saved["results"])
