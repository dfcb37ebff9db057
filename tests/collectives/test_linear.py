"""Products across ranks have the bits of `kernels.linear` on one."""

import functools
import itertools
import random
from unittest import mock

import numpy as np
import pytest

from allsum import MismatchError, RankLostError, kernels
from allsum.collectives.ops import linear
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, get, mirrored, on_device, put, replayed
from tests.kernels.helpers import DTYPES, VIEWS, laid_out
from tests.kernels.test_segmented import operands


def own_part(comm, x, weight, runs):
    edges = [count * (x.shape[-1] // sum(runs)) for count in itertools.accumulate(runs, initial=0)]
    return (each[..., edges[comm.rank] : edges[comm.rank + 1]] for each in (x, weight))


def check_split(comm, x, weight, bias, runs, segments, anyhow=lambda part: part):
    here = functools.partial(mirrored, comm)
    whole = get(kernels.linear(here(x), here(weight), here(bias), segments=sum(runs)))
    parts = [here(anyhow(part) if part.size else part) for part in own_part(comm, x, weight, runs)]
    out = Guarded(comm, whole.shape, whole.dtype)
    assert comm.linear_all_reduce(*parts, here(bias), segments=segments, out=out.array) is out.array
    assert_same_bits(out.read(), whole)
    assert_same_bits(comm.linear_all_reduce(parts[0][1:], parts[1], here(bias), segments=segments), whole[1:])
    scattered = comm.linear_reduce_scatter(*parts, here(bias), segments=segments)
    assert_same_bits(scattered, np.split(whole, comm.size)[comm.rank])
    own = slice(comm.rank, None, comm.size + 1)
    arrays = np.split(x, comm.size)[comm.rank], weight[own], None if bias is None else bias[own]
    assert_same_bits(comm.all_gather_linear(*map(here, arrays), segments=sum(runs)), whole[:, own])


def check_splits(comm, seed, count):
    choose, layouts = random.Random(seed), random.Random(comm.rank)
    for _ in range(count):
        each = choose.choice([1, 2, 3, 4])
        runs = choose.choice([[each] * comm.size, [choose.choice([0, 1, 2, 3, 5]) for _ in range(comm.size)]])
        runs[-1] = runs[-1] or 1
        rows, columns = choose.choice([0, 1, 2, 40]) * comm.size, choose.choice([1, 33, 400])
        x, weight, bias = operands(rows, columns, sum(runs) * choose.choice([1, 24, 70]), choose.choice(DTYPES))
        segments = sum(runs) if len(set(runs)) == 1 and layouts.random() < 0.5 else runs
        anyhow = functools.partial(laid_out, layouts.choice(list(VIEWS)))
        check_split(comm, x, weight, choose.choice([bias, None]), runs, segments, anyhow)


def test_any_split_has_the_bits_of_one_rank(cpu_world):
    cpu_world.run(lambda comm: check_splits(comm, 0, 20))


@pytest.mark.parametrize("seed", range(2))
def test_any_split_has_the_bits_of_one_rank_on_a_gpu(gpu_world, seed):
    gpu_world.run(lambda comm: check_splits(comm, seed, 3))  # each is many kernels to compile


@pytest.mark.parametrize("runs", [[2, 2], [1, 3, 2]], ids=str)
def test_a_product_that_travels_in_pieces(gpu_world, runs):
    def check(comm):
        x, weight, bias = operands(1536, 4200, 3072, "bfloat16")
        check_split(comm, np.tile(x, (2, 1)), weight, bias, runs, runs)

    gpu_world.run(check, len(runs))


@pytest.mark.parametrize("rows", [2, 2048])
def test_products_follow_their_inputs_in_a_graph(gpu_world, rows):
    def check(comm):
        x, weight, _ = (put(comm, each) for each in operands(rows, 2048, 4096, "bfloat16"))
        parts, out = list(own_part(comm, x, weight, [1, 1])), put(comm, np.empty((rows, 2048), x.dtype))
        gathered = put(comm, np.empty((2 * rows, 2048), x.dtype))

        def step():
            comm.linear_all_reduce(*parts, segments=2, out=out)
            comm.all_gather_linear(x, weight, segments=2, out=gathered)

        before = comm.stats().calls.get("linear_all_reduce", 0)
        with replayed(comm, step) as replay:
            x[...] = x[::-1].copy()
            replay()
            expected = get(kernels.linear(x, weight, segments=2))
            assert_same_bits(out, expected)
            assert_same_bits(gathered, np.tile(expected, (2, 1)))
        assert comm.stats().calls["linear_all_reduce"] == before + 2

    gpu_world.run(check, 2)


@pytest.mark.parametrize("ranks", [1, 4])
def test_other_numbers_of_ranks(worlds, ranks):
    worlds["cpu-threads"].run(lambda comm: check_splits(comm, ranks, 10), ranks)


def test_every_split_of_a_tree_is_put_together_again():
    for total in range(1, 14):
        x, weight, _ = operands(3, 16, 2 * total, seed=total)
        for edges in itertools.combinations_with_replacement(range(total + 1), 2):
            spans = itertools.pairwise([0, *edges, total])
            sizes = [size for own in spans for size in linear._subtrees(range(*own), range(total))]
            pieces = zip(
                *(np.split(each, 2 * np.cumsum(sizes[:-1], dtype=int), 1) for each in (x, weight)), sizes, strict=True
            )
            out = np.empty((3, 16), np.float32)
            linear.cpu.combine([(kernels.linear(*pair, segments=size), size) for *pair, size in pieces], None, out)
            assert_same_bits(out, kernels.linear(x, weight, segments=total))


def test_plans_calls_that_do_not_block_and_more_axes(cpu_world):
    def check(comm):
        x, weight, bias = operands(12, 12, 60)
        x, runs = x.reshape(6, 2, 60), [2, 1, 2]
        whole, parts = kernels.linear(x, weight, bias, segments=5), list(own_part(comm, x, weight, runs))
        before = comm.stats().calls.get("linear_all_reduce", 0)
        works = [
            comm.linear_all_reduce(part, parts[1], bias, segments=runs, async_op=True)
            for part in (parts[0], parts[0][0, 0])
        ]
        assert_same_bits(comm.linear_reduce_scatter(*parts, bias, segments=runs), whole[2 * comm.rank :][:2])
        assert_same_bits(works[0].wait(), whole)
        assert_same_bits(works[1].wait(), whole[0, 0])
        plan = comm.plan("linear_all_reduce", *parts, segments=np.array(runs))
        parts[0][...] = 0
        assert not plan().any()
        assert comm.stats().calls["linear_all_reduce"] == before + 3

    cpu_world.run(check)


def test_the_output_may_be_the_input(cpu_world):
    def check(comm):
        x, weight, _ = operands(4, 8, 24)
        own, columns = (part.copy() for part in own_part(comm, x, weight, [1] * 3))
        assert_same_bits(
            comm.linear_all_reduce(own, columns, segments=3, out=own), kernels.linear(x, weight, segments=3)
        )

    cpu_world.run(check)


@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("linear_all_reduce", {"segments": 6}, "run width 6, segments [6]"),
        ("linear_all_reduce", {"segments": [1, 1, 2]}, "segments [1, 1, 2]"),
        ("linear_reduce_scatter", {"bias": np.ones(5, "float32")}, "bias given"),
        (
            "linear_reduce_scatter",
            {"x": np.ones((3, 4), "float32"), "weight": np.ones((5, 4), "float32")},
            "run width 4",
        ),
        ("all_gather_linear", {"segments": 2}, "(3, 12) × float32, segments 2"),
    ],
)
def test_ranks_that_differ_get_a_mismatch(mapping_threads, name, change, text):
    def check(comm):
        arguments = {"x": np.ones((3, 12), "float32"), "weight": np.ones((5, 12), "float32"), "segments": 3}
        arguments = on_device(comm, arguments | (change if comm.rank == 1 else {}))
        return failure_of(comm, lambda: getattr(comm, name)(**arguments))

    for error in mapping_threads.run(check):
        assert (type(error), error.ranks) == (MismatchError, [1])
        assert text in str(error)


def test_an_interrupt_between_the_steps_fails_the_call_on_every_rank(cpu_world):
    def check(comm):
        x, weight, _ = operands(60, 400, 3)
        if comm.rank != 1:
            return failure_of(comm, lambda: comm.linear_all_reduce(x, weight, segments=9))
        with mock.patch.object(linear.cpu, "combine", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            comm.linear_all_reduce(x, weight, segments=9)
        return failure_of(comm, comm.barrier)

    assert [(type(error), error.ranks) for error in cpu_world.run(check)] == [(RankLostError, [1])] * 3


def test_bad_arguments_start_nothing(cpu_world):
    def check(comm):
        x, weight, bias = operands(4, 10, 10)
        cases = [
            (
                {"segments": 4},
                ValueError,
                "each of 3 ranks would hold part of a run in its width of 10; these would work: 3, 6, 15, 30,",
            ),
            ({"segments": 9}, ValueError, "these would work: 3, 6, 15, 30,"),
            (
                {"segments": [3] * 3},
                ValueError,
                "is 3, which does not divide the width 10 of x; these would: 1, 2, 5, 10",
            ),
            ({"segments": [1, 1]}, ValueError, "expected 3 counts of runs"),
            ({"segments": [0] * 3}, ValueError, "not all 0"),
            ({"segments": 0}, ValueError, "segments is 0"),
            ({"segments": 3.0}, TypeError, "segments is 3.0"),
            ({"segments": None}, TypeError, "segments is None"),
            ({"weight": None}, TypeError, "weight"),
            ({"weight": weight[:, :5]}, ValueError, r"weight has shape \(10, 5\)"),
            ({"bias": bias[:3]}, ValueError, r"bias has shape \(3,\)"),
            ({"out": weight[:4]}, ValueError, "out overlaps weight"),
            ({"out": x.astype(float)}, TypeError, "out has dtype float64"),
        ]
        comm.linear_all_reduce(x, weight, segments=3)
        for change, error, message in cases:
            with pytest.raises(error, match=message):
                comm.linear_all_reduce(**{"x": x, "weight": weight, "segments": 3} | change)
        with pytest.raises(ValueError, match="x has 4 rows; expected a multiple of the 3 ranks"):
            comm.linear_reduce_scatter(x, weight, segments=3)
        with pytest.raises(ValueError, match="expected 2 or more axes"):
            comm.all_gather_linear(x[0], weight)
        comm.barrier()

    cpu_world.run(check)
