"""`allsum bench grid`, and the real NCCL, MPI and Gloo. Their agreement also proves what the bench expects."""

from statistics import geometric_mean

import pytest

from allsum.bench.collectives.cases import COLLECTIVES
from allsum.runtime import nccl
from allsum.validation import gpu_count
from tests.bench.helpers import QUICK, allsum, measured
from tests.launch.helpers import use_mpi


@pytest.fixture
def open_mpi(tmp_path, monkeypatch):
    use_mpi("openmpi", tmp_path / "bin", monkeypatch)


def assert_every_collective_ran(saved, peer):
    theirs = [row for row in saved["results"] if row["library"] == peer]
    assert {row["collective"] for row in theirs} == set(COLLECTIVES)
    assert all(row["wrong"] == 0 and row["time_us"] > 0 for row in saved["results"])


@pytest.mark.parametrize("peer", ["mpi", "gloo"])
def test_host_peers_give_what_the_bench_expects_of_every_collective(tmp_path, peer, open_mpi):
    pytest.importorskip("torch")
    flags = "--sizes", "768K", "--ranks", 3, "--arrays", "ordinary", "--no-bfloat16", "--against", peer
    _, saved = measured(tmp_path, "grid", *COLLECTIVES, *flags)
    assert_every_collective_ran(saved, peer)


def test_a_sweep_takes_several_peers_in_and_out_of_place(tmp_path, open_mpi):
    pytest.importorskip("torch")
    output, saved = measured(tmp_path, "--against", "mpi,gloo", "-b4K", "-e4K", *QUICK)
    times = {(row["library"], row["in_place"]): row["time_us"] for row in saved["results"] if row["wrong"] == 0}
    assert len(times) == 6
    for peer in ("mpi", "gloo"):
        ratios = [times[peer, in_place] / times["allsum", in_place] for in_place in (False, True)]
        assert saved["summary"][0][f"mean_ratio_to_{peer}"] == pytest.approx(geometric_mean(ratios))
        assert f"Against {peer}: geometric mean {geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×" in output


def assert_summary_follows_from_results(saved, peer):
    for summary in saved["summary"]:
        rows = [
            row for row in saved["results"] if (row["collective"], row["dtype"]) == (summary["collective"], "float32")
        ]
        ratios = [
            min(
                row["time_us"]
                for row in rows
                if (row["library"], row["ranks"], row["size_bytes"]) == (peer, ours["ranks"], ours["size_bytes"])
                and "shared" not in {row["arrays"]} - {summary["arrays"]}
            )
            / ours["time_us"]
            for ours in rows
            if (ours["library"], ours["arrays"]) == ("allsum", summary["arrays"])
        ]
        assert summary["mean_ratio"] == pytest.approx(geometric_mean(ratios))
        least = min(ratio for ratio in (summary["least_ratio_small"], summary["least_ratio_large"]) if ratio)
        assert least == pytest.approx(min(ratios))


def test_the_summary_covers_every_rank_count_and_size(tmp_path, open_mpi):
    flags = "--device", "cpu", "--ranks", "2,3", "--sizes", "16K,1M", "--no-bfloat16", "--plot", tmp_path / "grid.svg"
    _, saved = measured(tmp_path, "grid", *flags)
    assert [row["ranks"] for row in saved["results"]] == [2] * 6 + [3] * 6
    assert [summary["arrays"] for summary in saved["summary"]] == ["ordinary", "shared"]
    assert_summary_follows_from_results(saved, "mpi")
    assert "<svg" in (tmp_path / "grid.svg").read_text()


@pytest.mark.gpus(1)
def test_nccl_gives_what_the_bench_expects_of_every_collective(tmp_path):
    if gpu_count() < 2 and nccl.version() < nccl.SHARED_GPU_SINCE:
        pytest.skip("needs two GPUs, or NCCL 2.30 in ALLSUM_NCCL_LIBRARY")
    _, saved = measured(tmp_path, "grid", *COLLECTIVES, "--sizes", "2M", "--ranks", 2, "--no-bfloat16")
    assert_every_collective_ran(saved, "nccl")
    assert_summary_follows_from_results(saved, "nccl")


@pytest.mark.gpus(1)
def test_nccl_joins_by_its_unique_id_as_process_ranks_do(tmp_path):
    _, saved = measured(tmp_path, "--against", "nccl", "--ranks", 1, "-b4K", "-e4K", *QUICK)
    assert [row["wrong"] for row in saved["results"] if row["library"] == "nccl"] == [0, 0]


@pytest.mark.gpus(1)
def test_an_nccl_that_does_not_load_is_named(tmp_path):
    result = allsum("bench", "--against", "nccl", ALLSUM_NCCL_LIBRARY=str(tmp_path / "libnccl.so.2"))
    assert result.returncode == 1
    assert "ALLSUM_NCCL_LIBRARY does not load" in result.stderr
