"""`allsum bench linear` and `allsum bench experts` report what they measured, and fail on a wrong bit."""

import json

import pytest

from allsum import kernels
from allsum.bench.kernels import products
from allsum.cli import main
from tests.bench.helpers import sabotaged


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(products, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(products, "COLD_BYTES", 1)
    return lambda *more: main(
        ["bench", "linear", "--weights", "40x64", "--rows", "1,9", "--rounds", "1", "--device", "cpu", *more]
    )


def test_linear_is_timed_beside_blas(bench, tmp_path):
    assert bench("--segments", "4", "--json", str(tmp_path / "saved.json")) == 0
    saved = json.loads((tmp_path / "saved.json").read_text())
    ratios = [row["blas_us"] / row["allsum_us"] for row in saved["results"]]
    assert [row["mean_ratio"] for row in saved["summary"]] == pytest.approx(ratios)
    assert bench("--segments", "5") == 2


def test_a_product_whose_bits_depend_on_its_rows_fails_the_run(bench, monkeypatch):
    right = kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda x, weight, **_: right(x, weight, segments=x.ndim))
    assert bench() == 1


def test_experts_are_timed_and_one_wrong_element_is_found(tmp_path):
    small = "--device", "cpu", "--tokens", "32,64", "--hidden", 16, "--experts", 5, "--k", 2, "--rounds", 1
    small += "--json", tmp_path / "saved.json"
    result = sabotaged("combine", "self.rank == 1 and len(out) == 64", "out[0, 0] += 1", "bench", "experts", *small)
    assert result.returncode == 1, result.stderr
    rows = json.loads((tmp_path / "saved.json").read_text())["results"]
    assert [(row["routing"], row["wrong"]) for row in rows] == [("even", 0), ("even", 1), ("skewed", 0), ("skewed", 1)]
    assert all(row["ratio"] == pytest.approx(row["peer_us"] / row["allsum_us"]) for row in rows)
