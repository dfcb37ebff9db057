"""The defined bits, however ranks lie on machines."""

import random
import time

import numpy as np
import pytest

import allsum
from allsum.collectives.network import gate, host, staging
from allsum.collectives.network.actions import Area, Arithmetic, Fold, Piece, Region
from allsum.collectives.requests import Span
from allsum.collectives.signature import MOST_RANKS
from allsum.runtime.compiler import compile_for_gpu
from allsum.runtime.dtypes import NUMBERS
from allsum.validation import reference_all_reduce
from tests.collectives.expected import NAMES, check_collective
from tests.collectives.helpers import all_reduce_guarded, assert_same_bits, inputs_of, put
from tests.collectives.network.worlds import on_machines
from tests.collectives.programs import vector
from tests.collectives.test_arithmetic import inputs_for


def check_layouts(layouts, check):
    def rank_main(parent):
        for machines in layouts:
            # An engine may serve inside the machines too, which spares compiling allsum's kernels for each size.
            with on_machines(parent, machines, transport="gloo") as comm:
                neighbours = [rank for rank, machine in enumerate(machines) if machine == machines[comm.rank]]
                assert (comm.local_rank, comm.local_size) == (neighbours.index(comm.rank), len(neighbours))
                check(comm)

    allsum.spawn(rank_main, len(layouts[0]), threads=True, device="cpu", timeout=90)


@pytest.mark.parametrize(
    "layouts",
    [["aaaabbbb", "aabbccdd", "abababab"], ["aaabbb", "abbbbb", "aaaaab", "aabbaa"], ["aaabbbbcccd"]],
    ids=["even and interleaved", "uneven", "more ranks than one round of agreement"],
)
def test_every_collective_has_the_reference_bits(layouts):
    def check(comm):
        for root, name in enumerate(NAMES):
            check_collective(comm, name, 9001, root=root % comm.size)
        for share in (1, 300_000):
            check_collective(comm, "all_reduce", share, "bfloat16")

    check_layouts(layouts, check)


@pytest.mark.parametrize("machines", ["aabb", "aaabb", "abab"])
def test_a_slow_neighbours_rows_last_until_it_has_read_them(machines, monkeypatch):
    """Each call has many more windows than the scratch has banks."""
    on_host = staging.on_host

    def sometimes_slow(task):
        kernel, choose = on_host(task), random.Random(task.parameters)
        return lambda: (time.sleep(0.002 * (choose.random() < 0.1)), kernel())

    def check(parent):
        with on_machines(parent, machines) as comm:
            for root, name in enumerate(NAMES):
                check_collective(
                    comm, name, 100_000 if name in ("all_reduce", "reduce") else 30_000, root=root % comm.size
                )

    monkeypatch.setattr(staging, "on_host", sometimes_slow)
    monkeypatch.setattr(host, "WINDOW_BYTES", 0)
    monkeypatch.setattr(host, "LEAST_PIECE_BYTES", 4 << 10)
    allsum.spawn(check, len(machines), threads=True, device="cpu", timeout=90)


def test_a_mismatch_reaches_ranks_that_do_not_hear_it_first_hand():
    def check(comm):
        with pytest.raises(allsum.MismatchError) as caught:
            comm.all_reduce(np.ones(4 + (comm.rank == 5), "float32"))
        assert caught.value.ranks == [5]

    check_layouts(["aaaabbbbcccc"], check)


ARITHMETIC = {
    "float8_e4m3fn": "sum",
    "float16": "avg",
    "bfloat16": "max",
    "float32": "min",
    "float64": "prod",
    "int8": "avg",
    "uint16": "prod",
    "int64": "bxor",
    "bool": "sum",
    "complex64": "avg",
}


@pytest.mark.parametrize(("name", "op"), ARITHMETIC.items())
def test_partial_results_lose_nothing(threads, name, op):
    inputs = [np.resize(x, 50_001) for x in inputs_for(NUMBERS[name], 3)]
    for result in threads.run(lambda comm: all_reduce_guarded(comm, inputs, op)):
        assert_same_bits(result, reference_all_reduce(inputs, op))


def test_all_reduce_rms_norm_is_its_two_steps(threads):
    def check(comm):
        x, residual = (put(comm, inputs_of(comm, (5, 256), seed=seed)[comm.rank]) for seed in range(2))
        expected = allsum.kernels.add_rms_norm(comm.all_reduce(x), residual, residual[0])
        for result, wanted in zip(comm.all_reduce_rms_norm(x, residual, residual[0]), expected, strict=True):
            assert_same_bits(result, allsum.to_device(wanted, "cpu"))

    threads.run(check)


def test_a_group_on_one_machine_goes_back_to_allsums_own_transport(threads):
    def check(comm):
        with comm.split(comm.rank // 2) as group:
            check_collective(group, "all_reduce", 4)
            x = put(comm, np.ones(4, "float32"))
            return comm.plan("all_reduce", x).transport, group.plan("all_reduce", x).transport

    assert threads.run(check) == [("nccl", "ipc") if threads.on_gpu else ("gloo", "shm")] * 3


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_the_staging_kernels_compile_for_gpus(arch):
    pytest.importorskip("cuda.core")
    tasks = [next(staging.copies(vector(7, step=step), [Piece(Span(0, 28), 0)], 0, False)) for step in (1, 2)]
    region = Region(Area.SCRATCH, 0, 64)
    for dtype in ("bfloat16", "float32"):
        fold = Fold(Arithmetic(NUMBERS[dtype], "avg"), 64, (region, region), (0, 1), (True, False), region, final=True)
        tasks.append(staging.fold(fold, [0], MOST_RANKS))
    sources = [*(task.source for task in tasks), gate.VOTE, gate.TALLY, gate.SEAL, gate.CHECK]
    sources.append(staging.source("sum_entries<bfloat16>", "padded_experts.cuh"))
    assert [compile_for_gpu(source, arch).spilled_bytes for source in sources] == [0] * len(sources)
