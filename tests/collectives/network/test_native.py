"""`algorithm="native"`. Integer sums are exact in any order, so they can be compared bit for bit."""

import numpy as np
import pytest

from allsum import MismatchError
from allsum.collectives.network.replays import EAGER_CALLS
from tests.collectives.expected import NAMES, REDUCTIONS, check_collective, expected_result, options_for
from tests.collectives.helpers import assert_same_bits, failure_of, inputs_of, put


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


def repeat_and_then(world, last_call):
    def check(comm):
        x = put(comm, np.ones(8, "int32"))
        for op in ("sum", "max"):
            comm.all_reduce(x, op, algorithm="native")
        comm.synchronize()
        return failure_of(comm, lambda: last_call(comm, x))

    errors = world.run(check)
    assert [(type(error), error.ranks) for error in errors] == [(MismatchError, [2])] * 3
    return str(errors[0])


def test_a_new_call_against_a_repeated_one_is_a_mismatch(nccl_world):
    text = repeat_and_then(nccl_world, lambda comm, x: comm.all_reduce(x[: 8 - comm.rank // 2], algorithm="native"))
    assert "7 × int32" in text


def test_repeated_calls_that_differ_are_found_at_the_next_agreement(mock_nccl_world):
    def last_call(comm, x):
        comm.all_reduce(x, "max" if comm.rank == 2 else "sum", algorithm="native")
        comm.barrier()

    assert "the calls before this barrier" in repeat_and_then(mock_nccl_world, last_call)


@pytest.mark.parametrize("first", [True, False], ids=["first message", "later message"])
def test_a_recv_that_differs_from_its_send_writes_nothing(mock_nccl_world, first):
    def check(comm):
        dtypes = ["int32", "float32" if comm.rank else "int32"][:: -1 if first else 1]
        arrays = [put(comm, np.full(8, comm.rank, dtype)) for dtype in dtypes]
        pairs = [(array, 1 - comm.rank) for array in arrays]
        error = failure_of(comm, lambda: comm.exchange([], pairs) if comm.rank else comm.exchange(pairs, []))
        return type(error), arrays[0 if first else 1].tolist()

    assert mock_nccl_world.run(check, ranks=2) == [(MismatchError, [rank] * 8) for rank in range(2)]
