"""The defined bits, and the bytes that cross between machines, however ranks lie on them."""

import collections
import itertools
import random

import numpy as np
import pytest

import allsum
from allsum.collectives.network import staging
from allsum.collectives.network.schedule import Fold, Hop, Piece, Scheduler
from allsum.collectives.network.topology import Topology
from allsum.collectives.requests import Span, World
from allsum.collectives.signature import MOST_RANKS
from allsum.runtime.compiler import compile_for_gpu
from allsum.runtime.dtypes import NUMBERS
from allsum.validation import reference_all_reduce
from tests.collectives.expected import NAMES, check_collective
from tests.collectives.helpers import all_reduce_guarded, assert_same_bits, inputs_of, put
from tests.collectives.network.worlds import on_machines
from tests.collectives.programs import request as request_of
from tests.collectives.programs import vector
from tests.collectives.test_arithmetic import inputs_for

SLOT_BYTES = 64 << 10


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


def schedules(machines, name, *options, count, dtype="float32"):
    topology, layout = Topology(machines), vector(count, dtype)[1]
    for rank in range(len(machines)):
        request = request_of(name, World(rank, len(machines)), layout, *options)
        scheduler = Scheduler(topology, rank, SLOT_BYTES)
        yield scheduler, [stage for window in scheduler.windows(request) for stage in window.stages]


@pytest.mark.parametrize("seed", range(20))
def test_every_send_meets_its_receive_inside_the_scratch(seed):
    choose = random.Random(seed)
    machines = [choose.randrange(4) for _ in range(choose.randrange(1, 20))]
    machines = sorted(machines) if seed % 2 else machines
    count, root = len(machines) * choose.randrange(1, 70_000), choose.randrange(len(machines))
    calls = ("all_reduce", "avg"), ("reduce_scatter", "avg"), ("all_gather",), ("broadcast", None, root)
    for call in calls:
        sent, received = collections.defaultdict(list), collections.defaultdict(list)
        for scheduler, stages in schedules(machines, *call, count=count, dtype="int8"):
            for hop in (stage for stage in stages if isinstance(stage, Hop)):
                assert all(sum(leg.span) <= scheduler.scratch_bytes for leg in hop.sends + hop.recvs)
                for peer, span in hop.sends:
                    sent[scheduler.rank, peer].append(span.nbytes)
                for peer, span in hop.recvs:
                    received[peer, scheduler.rank].append(span.nbytes)
        assert sent == received


@pytest.mark.parametrize(("machines", "each"), [(2, 2), (8, 8), (3, 4)])
@pytest.mark.parametrize(("dtype", "excess"), [("float32", 1), ("bfloat16", 1.5)])
def test_the_bytes_between_machines_are_those_of_the_model(machines, each, dtype, excess):
    layout = [rank // each for rank in range(machines * each)]
    count = len(layout) * SLOT_BYTES // 2
    leaving = collections.Counter()
    for scheduler, stages in schedules(layout, "all_reduce", "sum", count=count, dtype=dtype):
        for peer, span in itertools.chain(*(stage.sends for stage in stages if isinstance(stage, Hop))):
            if layout[peer] != layout[scheduler.rank]:
                assert peer % each == scheduler.rank % each
                leaving[layout[scheduler.rank]] += span.nbytes
    least = 2 * (machines - 1) * count * NUMBERS[dtype].itemsize // machines
    assert list(leaving.values()) == [excess * least] * machines


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_the_staging_kernels_compile_for_gpus(arch):
    pytest.importorskip("cuda.core")
    tasks = [next(staging.copies(vector(7, step=step), [Piece(Span(0, 28), 0)], 0, False)) for step in (1, 2)]
    fold = Fold(0, 0, 0, 0, 0, 64, merges=(0, 1), wide=(True, False), final=True)
    tasks += [staging.fold(fold, 0, NUMBERS["bfloat16"], "avg", MOST_RANKS)]
    assert [compile_for_gpu(task.source, arch).spilled_bytes for task in tasks] == [0] * 3
