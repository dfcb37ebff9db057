"""Programs that read the benchmark results of a release can read today's."""

import json

import pytest

from tests.bench.helpers import QUICK, measured


def kinds(value, path=""):
    """Each key of a JSON document, at any depth, with the type of its value."""
    found = {(path, type(value))}
    if isinstance(value, dict):
        return found.union(*(kinds(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return found.union(*(kinds(item, f"{path}[]") for item in value))
    return found


def test_results_keep_the_keys_of_version_1_and_their_meanings(pytestconfig, tmp_path):
    released = json.loads((pytestconfig.rootpath / "tests/formats/benchmark-v1.json").read_text())
    _, saved = measured(tmp_path, "--device", "cpu", "--ranks", 2, "-b", "1K", "-e", "1K", *QUICK)
    assert (saved["version"], saved["benchmark"]) == (released["version"], released["benchmark"])
    assert kinds(released) - kinds(saved) == set()

    same = [
        "collective",
        "ranks",
        "size_bytes",
        "count",
        "dtype",
        "op",
        "root",
        "library",
        "arrays",
        "in_place",
        "wrong",
    ]
    for old, new in zip(released["results"], saved["results"], strict=True):
        assert {key: new[key] for key in same} == {key: old[key] for key in same}
        for row in (old, new):
            assert row["algbw_gb_per_s"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1e3)
            assert row["busbw_gb_per_s"] == pytest.approx(row["algbw_gb_per_s"])  # as it is for two ranks
