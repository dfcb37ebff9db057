"""`algorithm="native"`. Integer sums are exact in any order, so they can be compared bit for bit."""

import numpy as np
import pytest

from allsum import MismatchError
from allsum.collectives.network.replays import EAGER_CALLS
from tests.collectives.expected import NAMES, REDUCTIONS, check_collective, expected_result, options_for
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, get, inputs_of, put
from tests.collectives.network.worlds import graph_of


def test_every_collective(world):
    def check(comm):
        for name in NAMES:
            for share in (0, 7, 7, 400_000):
                check_collective(comm, name, share, "int32", root=1, algorithm="native")
        x = put(comm, np.ones(6, "int32"))
        return [comm.plan(name, x, algorithm="native").algorithm for name in REDUCTIONS]

    assert world.run(check) == [["staged" if world.backend == "gloo-machines" else "native"] * 3] * 3


def test_strided_arrays_and_work_in_place(nccl_world):
    def check(comm):
        inputs = inputs_of(comm, (30, 4), "int32")
        for name in NAMES * (2 + EAGER_CALLS):  # the last ones replay a graph
            expected = expected_result(name, inputs, comm.rank)
            x = put(comm, np.repeat(inputs[comm.rank], 2, axis=1))[:, ::2] if comm.rank else put(comm, inputs[0])
            out = None if expected is None else put(comm, np.zeros_like(expected))[::-1]
            getattr(comm, name)(x, algorithm="native", out=out, **options_for(name, 0))
            if expected is not None:
                assert_same_bits(out, expected)
        for name in ("all_reduce", "all_to_all") * 2:
            x = put(comm, inputs[comm.rank])
            assert_same_bits(
                getattr(comm, name)(x, algorithm="native", out=x), expected_result(name, inputs, comm.rank)
            )

    nccl_world.run(check)


def test_what_the_engine_cannot_reduce_gets_the_defined_bits(world):
    def check(comm):
        plan = comm.plan("all_reduce", put(comm, np.arange(3) == comm.rank), algorithm="native")
        return plan.algorithm, plan().tolist()

    assert world.run(check) == [("staged", [True] * 3)] * 3


def test_with_no_engine_allsum_picks_an_algorithm_of_its_own(worlds):
    def check(comm):
        check_collective(comm, "all_reduce", 4, algorithm="native")
        return comm.plan("all_reduce", np.ones(12, "float32"), algorithm="native").algorithm

    assert worlds["cpu-threads"].run(check) == ["packet"] * 3


@pytest.mark.parametrize(
    ("count", "earlier"), [(8, EAGER_CALLS + 1), (5_000_000, 0)], ids=["a small repeat", "a large first call"]
)
def test_calls_that_differ_write_nothing(nccl_world, count, earlier):
    def check(comm):
        x, out = put(comm, np.ones(count, "int32")), Guarded(comm, count, "int32")
        for op in ("sum", "max") * earlier:
            comm.all_reduce(x, op, algorithm="native")
        op = "max" if comm.rank == 2 else "sum"
        error = failure_of(comm, lambda: comm.all_reduce(x, op, algorithm="native", out=out.array))
        return type(error), error.ranks, out.is_untouched()

    assert nccl_world.run(check) == [(MismatchError, [2], True)] * 3


def test_large_repeats_that_differ_are_a_mismatch(mock_nccl_world):
    def check(comm):
        x = np.ones(1_000_000, "int32")
        for op in ("sum", "max"):
            comm.all_reduce(x, op, algorithm="native")
        error = failure_of(comm, lambda: comm.all_reduce(x, "max" if comm.rank == 2 else "sum", algorithm="native"))
        return type(error), error.ranks

    assert mock_nccl_world.run(check) == [(MismatchError, [2])] * 3


def test_replays_that_differ_in_any_call_are_a_mismatch(nccl_world):
    def check(comm):
        def calls(last_op):
            comm.all_reduce(x, algorithm="native", out=outs[0])
            comm.all_reduce(x, last_op, algorithm="native", out=outs[1])

        x, *outs = (put(comm, np.full(8, comm.rank, "int32")) for _ in range(3))
        graphs = [graph_of(comm, lambda op=op: calls(op)) for op in ("sum", "max")]
        for graph, last in zip(graphs, (3, 2), strict=True):
            graph.launch()
            comm.synchronize()
            assert [get(out)[0] for out in outs] == [3, last]
        error = failure_of(comm, graphs[comm.rank == 2].launch)
        return type(error), error.ranks, "rank 2:     all_reduce max" in str(error)

    assert nccl_world.run(check) == [(MismatchError, [2], True)] * 3
