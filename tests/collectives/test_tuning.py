import dataclasses
import json
import shutil

import numpy as np
import pytest

import allsum
from allsum.collectives.algorithms import tuning as tuning_module
from allsum.collectives.algorithms.tuning import Hardware, default_tuning, load_tuning, save_tuning, tuning_path
from allsum.runtime.devices import processor_name

HARDWARE = Hardware("a GPU", ranks=4, gpus=4)
TUNED = dataclasses.replace(default_tuning(HARDWARE), one_shot_bytes=123)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ALLSUM_CACHE_DIR", str(tmp_path))


def test_a_saved_table_loads_for_its_own_hardware_only():
    save_tuning(HARDWARE, TUNED)
    other = dataclasses.replace(HARDWARE, ranks=8)
    assert (load_tuning(HARDWARE), load_tuning(other)) == (TUNED, default_tuning(other))


@pytest.fixture
def released_table(pytestconfig, tmp_path):
    """What `allsum tune` of release 0.1.0 saved, in the cache folder. Gives the hardware that it is for."""
    shutil.copy(pytestconfig.rootpath / "tests/formats/tuning-53a2b8d9b1bb.json", tmp_path)
    return Hardware("AMD EPYC", ranks=2, gpus=0)


@pytest.mark.filterwarnings("error")
def test_a_released_table_loads_under_its_name_with_all_of_its_values(released_table):
    tuning = load_tuning(released_table)
    sizes = dict.fromkeys(["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "gather"], 0)
    assert (tuning.one_shot_bytes, tuning.direct_bytes) == (0, 1448)
    assert tuning.packet_bytes.items() >= (sizes | {"reduce": 362, "scatter": 362}).items()


@pytest.mark.filterwarnings("error")
def test_a_collective_that_is_newer_than_a_table_keeps_its_default_until_it_is_tuned(released_table, monkeypatch):
    before = load_tuning(released_table)
    monkeypatch.setattr(tuning_module, "PATTERNS", (*tuning_module.PATTERNS, "scan"))
    default = default_tuning(released_table).packet_bytes["scan"]
    assert load_tuning(released_table) == dataclasses.replace(
        before, packet_bytes=before.packet_bytes | {"scan": default}
    )

    tuned = dataclasses.replace(before, packet_bytes=before.packet_bytes | {"scan": default + 1})
    save_tuning(released_table, tuned)
    assert load_tuning(released_table) == tuned


def test_each_kind_of_link_has_a_table_and_one_that_names_none_serves_peer_memory():
    nvlink, pcie, host = (dataclasses.replace(HARDWARE, link=link) for link in ("NVLink", "a PCIe switch", "host"))
    save_tuning(HARDWARE, TUNED)
    assert "link" not in json.loads(tuning_path(HARDWARE).read_text())["hardware"]
    save_tuning(pcie, other := dataclasses.replace(TUNED, direct_bytes=5))
    assert list(map(load_tuning, (nvlink, pcie, host))) == [TUNED, other, default_tuning(host)]


def test_a_version_1_file_as_an_editor_on_windows_saves_it():
    sizes = dict.fromkeys(
        ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "reduce", "broadcast", "gather", "scatter"], 7
    )
    content = {"version": 1, "hardware": {"processor": "a GPU", "ranks": 4, "gpus": 4}}
    content |= {"one_hop_bytes": 5, "direct_bytes": 6, "packet_bytes": sizes}
    tuning_path(HARDWARE).write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert dataclasses.astuple(load_tuning(HARDWARE)) == (5, 6, sizes)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:40], "line"),
        (lambda text: "[]", "not a table of version 1"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "not a table of version 1"),
        (lambda text: text.replace("a GPU", "another GPU"), "was measured on .*another GPU"),
        (lambda text: text.replace(": 123,", ": -1,"), "one_hop_bytes is -1"),
        (lambda text: text.replace('"scatter"', '"splatter"'), "scatter is None"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_with_a_warning(damage, reason):
    path = save_tuning(HARDWARE, TUNED)
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match=reason):
        assert load_tuning(HARDWARE) == default_tuning(HARDWARE)


def test_a_communicator_follows_the_saved_table():
    def algorithm(comm):
        return comm.plan("all_reduce", np.ones(4, "float32")).algorithm, Hardware(processor_name(), comm.size, gpus=0)

    before, hardware = allsum.spawn(algorithm, 2, threads=True, device="cpu")[0]
    tuning = default_tuning(hardware)
    save_tuning(hardware, dataclasses.replace(tuning, packet_bytes=tuning.packet_bytes | {"all_reduce": 0}))
    assert (before, allsum.spawn(algorithm, 2, threads=True, device="cpu")[1][0]) == ("packet", "staged")
