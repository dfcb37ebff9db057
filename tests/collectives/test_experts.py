"""`dispatch` and `combine`, against the reference's bits."""

import os
import random
import signal

import numpy as np
import pytest

from allsum import MismatchError, RankLostError, RankTimeoutError
from allsum.validation import reference_combine, reference_dispatch
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, get, mirrored, on_device, put, replayed
from tests.collectives.jobs import Job
from tests.kernels.helpers import DTYPES, VIEWS, laid_out
from tests.kernels.helpers import random as normal


def random_ids(choose, tokens, k, experts):
    """Among all experts, a few, one or none, so with repeats and with experts that get no token."""
    some = choose.choice([range(-1, experts), range(experts), choose.choices(range(experts), k=2), [experts - 1], [-1]])
    return np.array(choose.choices(some, k=tokens * k), choose.choice(["int32", "int64"])).reshape(tokens, k)


def check_routings(comm, seed, count, views=tuple(VIEWS)):
    choose, layouts, ranks = random.Random(seed), random.Random(comm.rank), range(comm.size)

    def anyhow(array):
        return mirrored(comm, laid_out(layouts.choice(views), array) if array.size else array)

    for _ in range(count):
        experts, k, hidden = (
            choose.choice([1, 2, 7, 64]),
            choose.choice([0, 1, 2, 8]),
            choose.choice([0, 1, 13, 64, 1001, 7168]),
        )
        dtype, tokens = choose.choice(DTYPES), [choose.choice([0, 1, 5, 90]) for _ in ranks]
        placement = choose.choice([None, choose.choices(ranks, k=experts), [comm.size - 1] * experts])
        max_tokens = choose.choice([None, max(tokens), 100])
        ids = [random_ids(choose, count, k, experts) for count in tokens]
        inputs = [normal((count, hidden), dtype, rank) for rank, count in enumerate(tokens)]
        expected = reference_dispatch(inputs, ids, experts, placement=placement)
        used = len(expected[comm.rank][0])

        room = None if max_tokens is None else Guarded(comm, (comm.size * max_tokens * k, hidden), dtype)
        options = {"max_tokens": max_tokens, "placement": placement, "out": room and room.array}
        rows, route = comm.dispatch(anyhow(inputs[comm.rank]), anyhow(ids[comm.rank]), experts, **options)
        assert_same_bits(room.read()[:used] if room else rows, expected[comm.rank][0])
        assert_same_bits(route.offsets, expected[comm.rank][1])

        width = choose.choice([11, 48, hidden])
        outputs = [normal((len(each), width), dtype, rank + 9) for rank, (each, _) in enumerate(expected)]
        weights = choose.choice([None, [normal(each.shape, seed=rank) for rank, each in enumerate(ids)]])
        own = np.full((len(rows), width), np.nan, dtype)
        own[:used] = outputs[comm.rank]
        out = Guarded(comm, (tokens[comm.rank], width), dtype)
        assert comm.combine(anyhow(own), route, weights and anyhow(weights[comm.rank]), out=out.array) is out.array
        assert_same_bits(out.read(), reference_combine(outputs, ids, experts, weights, placement=placement)[comm.rank])


def test_any_routing_has_the_reference_bits(world):
    world.run(lambda comm: check_routings(comm, 0, 30))


@pytest.mark.parametrize("ranks", [1, 2])
def test_other_numbers_of_ranks(threads, ranks):
    threads.run(lambda comm: check_routings(comm, ranks, 20), ranks)


@pytest.mark.parametrize(
    ("tokens", "hidden", "k", "experts"), [(3000, 16, 8, 2048), (3, 300_000, 2, 6), (9, 4096, 128, 300)]
)
def test_many_windows_many_strips_and_the_limits(threads, tokens, hidden, k, experts):
    def check(comm):
        ids = [np.random.default_rng(rank).integers(-1, experts, (tokens - rank, k)) for rank in range(comm.size)]
        inputs = [normal((len(own), hidden), "bfloat16", rank) for rank, own in enumerate(ids)]
        expected = [rows for rows, _ in reference_dispatch(inputs, ids, experts)]
        rows, route = comm.dispatch(put(comm, inputs[comm.rank]), put(comm, ids[comm.rank]), experts)
        assert_same_bits(rows, expected[comm.rank])
        assert_same_bits(comm.combine(rows, route), reference_combine(expected, ids, experts)[comm.rank])

    threads.run(check)


def test_a_graph_follows_new_routing(gpu_world):
    def check(comm):
        inputs = [normal((20 + rank, 512), "bfloat16", rank) for rank in range(comm.size)]
        x, ids, results = put(comm, inputs[comm.rank]), put(comm, np.zeros((20 + comm.rank, 4), np.int32)), []

        def step():
            rows, route = comm.dispatch(x, ids, 10, max_tokens=32)
            results[:] = rows, route, comm.combine(rows, route)

        with replayed(comm, step) as replay:
            for seed in range(5):
                every = [random_ids(random.Random(9 * seed + rank), len(own), 4, 10) for rank, own in enumerate(inputs)]
                ids.set(every[comm.rank].astype(np.int32))
                replay()
                expected, offsets = zip(*reference_dispatch(inputs, every, 10), strict=True)
                assert_same_bits(results[0][: len(expected[comm.rank])], expected[comm.rank])
                assert_same_bits(results[1].offsets, offsets[comm.rank])
                assert_same_bits(results[2], reference_combine(expected, every, 10)[comm.rank])
        return [comm.stats().calls[name] for name in ("dispatch", "combine")]

    assert gpu_world.run(check) == [[6, 6]] * 3


@pytest.mark.parametrize(("tokens", "hidden", "k"), [([0, 301, 7], 13, 3), ([1, 2, 0], 4104, 1), ([2, 2, 2], 8, 0)])
def test_a_graph_takes_scales_weights_and_a_placement(gpu_world, tokens, hidden, k):
    def check(comm):
        placement, rank = [2, 0, 2, 2, 0], comm.rank
        ids = [np.random.default_rng(count).integers(-1, 5, (count, k)) for count in tokens]
        values, scales, weights = (
            [normal((count, *shape), dtype, rank) for rank, count in enumerate(tokens)]
            for shape, dtype in [((hidden,), "float16"), ((), "float32"), ((k,), "float32")]
        )
        x, own_ids, own_weights = on_device(comm, ((values[rank], scales[rank]), ids[rank], weights[rank]))
        results = []

        def step():
            rows, route = comm.dispatch(x, own_ids, 5, max_tokens=max(tokens), placement=placement)
            results[:] = *rows, comm.combine(rows[0], route, own_weights)

        with replayed(comm, step) as replay:
            replay()
            rows = [own for own, _ in reference_dispatch(values, ids, 5, placement=placement)]
            scaled = reference_dispatch([each[:, None] for each in scales], ids, 5, placement=placement)[rank][0]
            assert_same_bits(results[0][: len(scaled)], rows[rank])
            assert_same_bits(results[1][: len(scaled)], scaled[:, 0])
            assert_same_bits(results[2], reference_combine(rows, ids, 5, weights, placement=placement)[rank])

    gpu_world.run(check)


def test_an_id_out_of_range_in_a_replay_names_its_rank(gpu_world):
    def check(comm):
        x, ids = put(comm, normal((2, 4))), put(comm, np.zeros((2, 2), np.int64))
        with replayed(comm, lambda: comm.dispatch(x, ids, 3, max_tokens=2)) as replay:
            ids.set(np.array([[0, 1], [2, 1 << 32 if comm.rank == 1 else -1]]))
            return failure_of(comm, replay)

    for error in gpu_world.run(check):
        assert (type(error), error.ranks) == (MismatchError, [1])
        assert " holds 4294967296; expected 0 to 2, or -1" in str(error)


@pytest.mark.parametrize("max_tokens", [None, 2])
def test_an_id_out_of_range_on_a_gpu_names_its_rank(gpu_world, max_tokens):
    def check(comm):
        x, ids = put(comm, normal((2, 4))), put(comm, np.array([[0, 1], [2, -7 if comm.rank == 2 else -1]]))
        return failure_of(comm, lambda: comm.dispatch(x, ids, 3, max_tokens=max_tokens))

    for error in gpu_world.run(check):
        assert (type(error), error.ranks) == (MismatchError, [2])
        assert " holds -7; expected 0 to 2, or -1" in str(error)


def test_known_values(cpu_world):
    ids = [np.array([[2, 0], [0, 0]]), np.array([[-1, 1]])]
    inputs = [np.float32([[1], [2]]), np.float32([[3]])]

    def check(comm):
        rows, route = comm.dispatch(inputs[comm.rank], ids[comm.rank], 3)
        weights = np.float32([[10, 100]] * len(ids[comm.rank]))
        return rows.ravel().tolist(), route.offsets.tolist(), route.experts, comm.combine(rows, route, weights).tolist()

    assert cpu_world.run(check, 2) == [([1, 2, 2, 3], [0, 3, 4], (0, 1), [[110], [220]]), ([1], [0, 1], (2,), [[300]])]
    assert [offsets.tolist() for _, offsets in reference_dispatch(inputs, ids, 3)] == [[0, 3, 4], [0, 1]]


def test_a_sum_is_in_the_order_of_k_and_rounded_once(cpu_world):
    def check(comm):
        rows, route = comm.dispatch(normal((1, 1), "bfloat16"), np.array([[2, 0, 1]]), 3)
        rows[...] = 1
        return [float(comm.combine(rows, route, np.float32([w]))[0, 0]) for w in ([2**30, 1, -(2**30)], [256, 1, 1])]

    assert cpu_world.run(check) == [[0, 258]] * 3


@pytest.mark.parametrize("scales_shape", [(9,), (9, 3)])
def test_float8_values_travel_with_their_scales(world, scales_shape):
    def check(comm):
        ids = [random_ids(random.Random(rank), 9, 2, 5) for rank in range(3)]
        kinds = ((9, 21), "float8_e4m3fn"), (scales_shape, "float32")
        parts = [[normal(*kind, seed=rank) for rank in range(3)] for kind in kinds]
        own = tuple(Guarded.holding(comm, part[comm.rank]).array for part in parts)
        outs = [Guarded(comm, (54, *shape[1:]), dtype) for shape, dtype in kinds]
        comm.dispatch(own, put(comm, ids[comm.rank]), 5, max_tokens=9, out=tuple(out.array for out in outs))
        for out, part in zip(outs, parts, strict=True):
            expected = reference_dispatch(part, ids, 5)[comm.rank][0]
            assert_same_bits(out.read()[: len(expected)], expected)

    world.run(check)


def test_plans_and_calls_that_do_not_block_follow_new_routing(world):
    def check(comm):
        x, ids = put(comm, normal((4, 8), seed=comm.rank)), put(comm, np.zeros((4, 2), np.int32))
        before = comm.stats().calls
        plan = comm.plan("dispatch", x, ids, 6, max_tokens=4)
        works = []
        for seed in range(3):
            ids[...] = put(comm, np.random.default_rng([seed, comm.rank]).integers(0, 6, ids.shape))
            rows, route = plan() if seed else comm.dispatch(x, ids, 6, async_op=True).wait()
            works.append(comm.combine(rows, route, async_op=True))
        for work in works:
            assert_same_bits(work.wait(), 2 * get(x))
        return [comm.stats().calls[name] - before.get(name, 0) for name in ("dispatch", "combine")]

    assert world.run(check) == [[3, 3]] * 3


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"num_experts": 4}, "k 2, num_experts 4"),
        ({"expert_ids": np.zeros((2, 1), int)}, "k 1, num_experts 3"),
        ({"x": np.ones((2, 5), "float32")}, "dispatch, 5 × float32"),
        ({"placement": [2, 1, 0]}, "placement with checksum"),
        ({"max_tokens": 2}, "max_tokens 2"),
        ({"x": (np.ones((2, 4), "float32"), np.ones((2, 7), "float32"))}, "max_tokens None, scales 7 a token"),
    ],
)
def test_ranks_that_differ_get_a_mismatch(world, change, text):
    def check(comm):
        arguments = {"x": np.ones((2, 4), "float32"), "expert_ids": np.zeros((2, 2), int), "num_experts": 3}
        arguments = on_device(comm, arguments | (change if comm.rank == 1 else {}))
        return failure_of(comm, lambda: comm.dispatch(**arguments))

    for error in world.run(check):
        assert (type(error), error.ranks) == (MismatchError, [1])
        assert text in str(error)


def test_routes_of_two_dispatches_do_not_pass_for_one(world):
    def check(comm):
        both = [comm.dispatch(put(comm, normal((3, 4))), put(comm, ids)[:, None], 3) for ids in ([0, 1, 2], [2, 1, 0])]
        return failure_of(comm, lambda: comm.combine(*both[comm.rank == 1]))

    for error in world.run(check):
        assert (type(error), error.ranks) == (MismatchError, [1])
        assert "combine, 4 × float32, route number" in str(error)


@pytest.mark.parametrize("is_dead", [True, False], ids=["dead", "late"])
def test_a_missing_rank_is_named(processes, is_dead):
    def rank_main(comm):
        rows, route = comm.dispatch(put(comm, normal((3, 4))), put(comm, np.arange(3))[:, None], 3)
        comm.synchronize()
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL if is_dead else signal.SIGSTOP)
        comm.set_timeout(60 if is_dead else 0.5)
        error = failure_of(comm, lambda: comm.combine(rows, route))
        return type(error), error.ranks

    with Job(rank_main, processes) as job:
        assert [job.result(0), job.result(2)] == [(RankLostError if is_dead else RankTimeoutError, [1])] * 2


def test_bad_arguments_start_nothing(cpu_world):
    def check(comm):
        x, ids = normal((2, 4)), np.array([[0, 1], [2, -1]])
        rows, route = comm.dispatch(x, ids, 3)
        dispatches = [
            ({"max_tokens": 1}, ValueError, "x has 2 tokens, and max_tokens is 1"),
            ({"max_tokens": 1 << 30}, ValueError, "the limit is 2147483647"),
            ({"placement": [0, 1, 3]}, ValueError, r"placement\[2\] is 3; expected a rank from 0 to 2"),
            ({"placement": [0, 1]}, ValueError, "expected one for each of the 3 experts"),
            ({"placement": [0, 1, 2.0]}, TypeError, "expected a rank for each expert"),
            ({"expert_ids": ids + 1}, ValueError, "expert_ids holds 3; expected 0 to 2, or -1"),
            ({"expert_ids": ids - 1}, ValueError, "expert_ids holds -2"),
            ({"expert_ids": ids[:1]}, ValueError, r"expert_ids has shape \(1, 2\); expected \[2, k\]"),
            ({"expert_ids": ids * 1.0}, TypeError, "expert_ids has dtype float64; expected int32 or int64"),
            ({"num_experts": 0}, ValueError, "num_experts is 0"),
            ({"num_experts": 2049}, ValueError, "expected 1 to 2048"),
            ({"expert_ids": np.zeros((2, 129), int)}, ValueError, "129 ids for each token; the limit is 128"),
            ({"num_experts": 3.0}, TypeError, "num_experts is 3.0"),
            ({"x": x[0]}, ValueError, r"expected \[tokens, hidden\]"),
            ({"x": (x, x, x)}, TypeError, "a pair of values and scales"),
            ({"x": (x, x[:1])}, ValueError, r"x\[1\] has shape \(1, 4\); expected \[2, scales\]"),
            ({"out": rows}, ValueError, "out needs max_tokens"),
            ({"out": x, "max_tokens": 2}, ValueError, r"expected \(12, 4\)"),
        ]
        combines = [
            ({"route": route.offsets}, TypeError, "expected the second result of dispatch"),
            ({"expert_outputs": rows[1:]}, ValueError, r"expected \[3, hidden\]"),
            ({"expert_outputs": rows.astype(int)}, TypeError, "expected float16 or bfloat16 or float32"),
            ({"out": rows[:2]}, ValueError, "out overlaps expert_outputs"),
            ({"weights": x}, ValueError, r"weights has shape \(2, 4\); expected \[2, 2\]"),
            ({"weights": np.ones((2, 2))}, TypeError, "weights has dtype float64; expected float32"),
        ]
        for call, right, cases in (
            (comm.dispatch, {"x": x, "expert_ids": ids, "num_experts": 3}, dispatches),
            (comm.combine, {"expert_outputs": rows, "route": route}, combines),
        ):
            for change, error, message in cases if comm.rank == 1 else ():
                with pytest.raises(error, match=message):
                    call(**right | change)
        with comm.split(comm.rank) as alone, pytest.raises(ValueError, match="expected one from this communicator"):
            alone.combine(rows, route)
        assert_same_bits(comm.combine(rows, route), x * np.float32([[2], [1]]))

    cpu_world.run(check)
