"""What allsum chooses on common machines, and that each choice gives the same bits. One GPU or the CPU stands in."""

import dataclasses
import os
import resource
import warnings

import numpy as np
import pytest

import allsum
from allsum.collectives.algorithms.device.workspace import Path
from allsum.collectives.algorithms.tuning import default_tuning
from allsum.collectives.memory import pinned
from allsum.collectives.memory.gpu import GpuMemory
from allsum.runtime.devices import raise_failure
from allsum.runtime.links import Link
from allsum.validation import reference_all_reduce
from tests.collectives.expected import NAMES, check_collective
from tests.collectives.helpers import all_reduce_guarded, assert_same_bits, inputs_of, put, transport_of
from tests.collectives.machines import (
    BRIDGED_PAIRS,
    GEFORCE_PAIR,
    NVSWITCH,
    TWO_SOCKETS,
    as_if_on,
    break_links,
    described,
    nested,
    patching_each_process,
    ranks_on,
    without_peer_access,
)
from tests.collectives.programs import collective
from tests.collectives.test_rms_norm import check_guarded

SWITCHES_IN_SOCKETS = described("A100", range(8), nested((Link.SWITCH, 2), (Link.SOCKET, 4), (Link.SOCKETS, 8)))
ONE_CUT_PAIR = described("T4", range(4), lambda a, b: Link.NONE if {a, b} == {0, 3} else Link.SOCKET)
HIDDEN = described("H100", range(4), nested((Link.NVLINK, 2), (Link.UNKNOWN, 4)))


@pytest.mark.parametrize(
    ("machine", "path", "islands", "blocks", "link"),
    [
        (NVSWITCH, Path.PEER, 1, 32, "NVLink"),
        (BRIDGED_PAIRS, Path.PEER, 4, 16, "PCIe across sockets"),
        (ranks_on(BRIDGED_PAIRS, [2, 3]), Path.PEER, 1, 32, "NVLink"),
        (ranks_on(BRIDGED_PAIRS, range(6)), Path.PEER, 3, 16, "PCIe across sockets"),
        (ranks_on(BRIDGED_PAIRS, [0, 2, 1, 3]), Path.PEER, 1, 16, "PCIe within a socket"),  # no subtree is an island
        (TWO_SOCKETS, Path.PEER, 2, 16, "PCIe across sockets"),
        (ranks_on(TWO_SOCKETS, range(1, 7)), Path.PEER, 1, 16, "PCIe across sockets"),
        (SWITCHES_IN_SOCKETS, Path.PEER, 2, 16, "PCIe across sockets"),
        (HIDDEN, Path.PEER, 1, 32, "a link of unknown kind"),
        (GEFORCE_PAIR, Path.HOST, 1, 16, "host"),
        (ONE_CUT_PAIR, Path.HOST, 1, 16, "host"),
        (TWO_SOCKETS.through_host(), Path.HOST, 1, 16, "host"),
        (ranks_on(NVSWITCH, [5, 5]), Path.MEMORY, 1, 64, None),
    ],
)
def test_the_links_decide_the_path_the_islands_and_the_table(machine, path, islands, blocks, link):
    geometry = machine.geometry(machine.block_budget)
    assert (geometry.path, geometry.islands, geometry.channels, machine.hardware.link) == (path, islands, blocks, link)


@pytest.mark.parametrize(
    ("machine", "name", "options", "algorithm"),
    [
        (NVSWITCH, "all_reduce", {}, "StagedAllReduce"),
        (NVSWITCH, "all_gather", {}, "StagedMove"),
        (NVSWITCH, "broadcast", {}, "StagedRelay"),
        (BRIDGED_PAIRS, "all_reduce", {"dtype": "bfloat16"}, "IslandAllReduce"),
        (BRIDGED_PAIRS, "all_reduce", {"dtype": "float8_e5m2"}, "StagedAllReduce"),  # a pair's sum is twice its bytes
        (TWO_SOCKETS, "all_reduce", {"dtype": "float8_e5m2"}, "IslandAllReduce"),
        (TWO_SOCKETS, "reduce_scatter", {}, "IslandReduceScatter"),
        (TWO_SOCKETS, "all_gather", {}, "IslandAllGather"),
        (GEFORCE_PAIR, "all_reduce", {}, "StagedReduceScatter"),
        (without_peer_access(4), "all_gather", {}, "StagedSpread"),
    ],
)
def test_the_algorithm_of_a_large_message(machine, name, options, algorithm):
    assert collective(machine, name, 1 << 24, **options).source.expression.startswith(f"collective<{algorithm}")


def test_a_slower_link_leaves_packets_sooner():
    machines = NVSWITCH, TWO_SOCKETS
    assert [collective(machine, "all_reduce", 1 << 15).algorithm for machine in machines] == ["packet", "islands"]
    fast, slow = (default_tuning(machine.hardware).one_shot_bytes for machine in machines)
    assert fast > slow


def test_the_least_limit_of_any_rank_caps_the_blocks():
    limits = [None, 12, 6, 500] * 2
    seats = [seat._replace(most_blocks=limit) for seat, limit in zip(NVSWITCH.seats, limits, strict=True)]
    assert dataclasses.replace(NVSWITCH, seats=seats).block_budget == 6
    assert dataclasses.replace(NVSWITCH, seats=seats[3:4] * 8).block_budget == 16


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5"])
def test_a_bad_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv("ALLSUM_BLOCKS", text)
    with pytest.raises(ValueError, match=f"ALLSUM_BLOCKS is '{text}'"):
        allsum.init(device="cpu")


def test_calls_keep_to_the_limit(gpu_world, monkeypatch):
    def check(comm):
        for name in ("all_reduce", "all_gather"):
            check_collective(comm, name, 300_000)
        return transport_of(comm).target.geometry.channels

    monkeypatch.setenv("ALLSUM_BLOCKS", " 3 ")
    assert gpu_world.spawn(check, 2) == [3, 3]


STAND_INS = {
    "two on NVLink": ranks_on(NVSWITCH, range(2)),
    "three on NVLink": ranks_on(NVSWITCH, range(3)),
    "three bridged pairs": ranks_on(BRIDGED_PAIRS, range(6)),
    "two without peer access": GEFORCE_PAIR,
    "four without peer access": without_peer_access(4),
}


def on(threads, machine, check):
    def rank_main(parent):
        ranks = len(machine.seats)  # they share one GPU, and so its blocks
        seats = [seat._replace(most_blocks=128 // ranks) for seat in machine.seats]
        parent._membership.group = dataclasses.replace(parent._membership.group, channels=0)
        with as_if_on(parent, dataclasses.replace(machine, seats=seats)) as comm:
            assert transport_of(comm).target.geometry.path is machine.path
            return check(comm)

    return threads.run(rank_main, len(machine.seats))


@pytest.mark.parametrize("machine", STAND_INS)
def test_every_collective_has_the_reference_bits(mapping_threads, machine):
    # One window, and then enough for every block to fill its pipeline. The last piece ends inside a vector.
    shares = 1001, 600_001 if mapping_threads.on_gpu else 9001

    def check(comm):
        for name in NAMES if comm.size < 6 else NAMES[:3]:
            for seed, share in enumerate(shares):
                check_collective(comm, name, share, root=1, seed=seed, algorithm="staged")
        for name in ("all_reduce", "all_gather"):
            check_collective(comm, name, 2001, algorithm="packet")

    on(mapping_threads, STAND_INS[machine], check)


@pytest.mark.parametrize(("dtype", "op"), [("bfloat16", "avg"), ("int16", "avg"), ("bool", "bxor")])
def test_the_sums_of_islands_are_not_rounded(mapping_threads, dtype, op):
    def check(comm):
        inputs = inputs_of(comm, 70_001, dtype)
        assert comm.plan("all_reduce", put(comm, inputs[0]), op, algorithm="staged").algorithm == "islands"
        assert_same_bits(all_reduce_guarded(comm, inputs, op, "staged"), reference_all_reduce(inputs, op))

    on(mapping_threads, TWO_SOCKETS, check)


def test_the_other_pipelines_between_gpus(mapping_threads):
    def check(comm):
        inputs = inputs_of(comm, 900_000 if mapping_threads.on_gpu else 40_000)
        x, expected = put(comm, inputs[comm.rank]), reference_all_reduce(inputs, compress="int8")
        assert_same_bits(comm.all_reduce(x, compress="int8"), expected)
        comm.register(x)
        assert_same_bits(comm.all_reduce(x, out=x), reference_all_reduce(inputs))
        check_guarded(comm, (700, 4096 if mapping_threads.on_gpu else 8))

    on(mapping_threads, STAND_INS["three on NVLink"], check)


def start_with(parent, fault, transport="auto"):
    """The transport that a new communicator and its subgroup take, and the warnings."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        break_links(patch, parent, fault)
        parent._membership.group = dataclasses.replace(parent._membership.group, transport=transport)
        with parent.split(0) as comm, comm.split(0) as subgroup:
            check_collective(subgroup, "all_reduce", 100_000)
            x = put(comm, np.ones(4, "float32"))
            return {each.plan("all_reduce", x).transport for each in (comm, subgroup)}, [str(w.message) for w in warned]


@pytest.mark.parametrize("fault", ["cannot map", "no flag came", "arrived damaged"])
def test_the_host_takes_over_from_a_link_that_fails(gpu_processes, fault):
    transports, said = zip(*gpu_processes.run(lambda parent: start_with(parent, fault), 2), strict=True)
    assert transports == ({"host"},) * 2
    assert [len(each) for each in said] == [1, 0]
    assert fault in said[0][0]
    assert "Slurm" not in said[0][0]


def test_a_forced_transport_does_not_give_way_and_slurms_cure_is_named(gpu_processes):
    def check(parent):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_JOB_ID", "7")
            patch.setattr("allsum.collectives.bootstrap.machine.visible_index", lambda bus_id: None)
            with pytest.raises(allsum.AllsumError, match=r"rank 1 cannot map.*--gres-flags=allow-task-sharing"):
                start_with(parent, "cannot map", "ipc")

    gpu_processes.run(check, 2)


def test_a_lack_of_memory_is_not_taken_for_a_bad_link(gpu_processes):
    def check(parent):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(GpuMemory, "_adopt" if parent.rank else "attach", lambda *_: raise_failure("cuMemMap", 2))
            with pytest.raises(allsum.AllsumError, match="OUT_OF_MEMORY"):
                parent.split(0)
        return os.environ.get("NCCL_P2P_DISABLE")

    assert gpu_processes.run(check, 2) == [None, None]


def test_too_little_pinned_memory_gives_the_bytes_and_the_setting(mapping_gpus):
    def check(parent):
        geometry = GEFORCE_PAIR.geometry(parent._membership.group.channels)
        parent._membership.group = dataclasses.replace(parent._membership.group, transport="host")
        with patching_each_process(parent) as patch:
            if patch:
                patch.setattr(pinned, "call", lambda function, *_: raise_failure(function, 2))
                patch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
            parent.barrier()
            with pytest.raises(allsum.AllsumError, match=f"needs {2 * geometry.nbytes} bytes.*ulimit -l`, now 65536"):
                parent.split(0)

    mapping_gpus.run(check, 2)
