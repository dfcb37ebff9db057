"""`allsum tune` saves cross-overs that later jobs and `allsum info` use."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from allsum import settings
from allsum.bench.collectives.options import make_job
from allsum.bench.collectives.tune import best_cross_over, choose_tuning, measure_curves
from allsum.bench.ranks.jobs import run_jobs
from allsum.runtime.cache import make_cache_folder
from tests.bench.helpers import FLIP_LAST_BIT, QUICK, allsum, measured, sabotaged

SIZES = [100, 400, 1600, 6400]


@pytest.mark.parametrize(
    ("below", "above", "expected"),
    [
        ([1, 2, 8, 32], [3, 3, 4, 8], 800),
        ([1, 3.1, 3, 32], [3, 3, 4, 8], 3200),  # one close loss among wins
        ([1, 1, 1, 1], [2, 2, 2, 2], 6400),
        ([2, 2, 2, 2], [1, 1, 1, 1], 0),
    ],
)
def test_the_cross_over_lies_between_the_measured_sizes(below, above, expected):
    assert best_cross_over(SIZES, below, above) == expected


@pytest.fixture
def cache(tmp_path):
    """A cache folder with no table, which borrows the kernels that are compiled already, and hands back new ones."""
    (folder := tmp_path / "cache").mkdir()
    for path in settings.cache_folder().glob("*"):
        if path.suffix in (".so", ".kernel"):
            (folder / path.name).symlink_to(path)
    yield {"ALLSUM_CACHE_DIR": str(folder)}
    for path in folder.glob("*.so"):
        if not path.is_symlink():
            os.replace(shutil.copy(path, make_cache_folder() / f"{os.getpid()}.part"), make_cache_folder() / path.name)


def test_the_saved_table_decides_what_runs(tmp_path, cache):
    job = "--ranks", 2, "--device", "cpu"
    assert "the defaults" in allsum("info", *job, **cache).stdout
    result = allsum("tune", *job, **cache)
    assert result.returncode == 0, result.stdout + result.stderr
    path = Path(re.search("Saved in (.+)", result.stdout)[1])
    assert str(path) in allsum("info", *job, **cache).stdout

    limit = json.loads(path.read_text())["packet_bytes"]["all_reduce"]
    _, saved = measured(tmp_path, *job, "-b", 256, "-e", "256K", *QUICK, **cache)
    assert all((row["algorithm"] == "packet") is (row["size_bytes"] <= limit) for row in saved["results"])


@pytest.mark.gpus(1)
def test_gpu_ranks_measure_every_curve():
    (setup, hardware), *curves = run_jobs([make_job(measure_curves, ([4096],), 2, "cuda:0")])
    assert (hardware.processor, hardware.ranks, hardware.gpus) == (setup.machine["gpu"], 2, 1)
    assert set(choose_tuning(hardware, [4096], dict(curves)).packet_bytes.values()) <= {0, 4096}


def test_a_wrong_result_saves_nothing(cache):
    result = sabotaged("all_reduce", "self.rank == 1", FLIP_LAST_BIT, "tune", "--device", "cpu", **cache)
    assert result.returncode == 1
    assert "nothing was saved" in result.stderr
    assert not list(Path(cache["ALLSUM_CACHE_DIR"]).glob("tuning*"))
