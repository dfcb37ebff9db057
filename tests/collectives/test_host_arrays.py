"""What only host arrays have: plans found by NumPy's headers, and peers that read each other's memory."""

import numpy as np
import pytest

from allsum.validation import reference_all_reduce
from tests.collectives.expected import check_collective
from tests.collectives.helpers import assert_same_bits, inputs_of, transport_of

MOVES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all"]
SHARE = 20_001  # elements, of more bytes than a single copy needs


def test_a_repeated_call_sees_every_change_to_its_arrays(cpu_world):
    def check(comm):
        inputs = inputs_of(comm, (4, 4), "int32")
        x, out = inputs[comm.rank].copy(), np.empty((4, 4), "int32")
        views = [lambda a: a, lambda a: a.view("float32"), lambda a: a.reshape(16), lambda a: a[:2], lambda a: a[2:]]
        for op in ("sum", "max"):
            for seen_as in views * 2:
                result = comm.all_reduce(seen_as(x), op, out=seen_as(out))
                assert_same_bits(result, reference_all_reduce([seen_as(each) for each in inputs], op))
        assert_same_bits(comm.all_reduce(x.T, out=out), reference_all_reduce([each.T.copy() for each in inputs]))
        with pytest.raises(ValueError, match="op is"):
            comm.all_reduce(x, ["sum"], out=out)
        out.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(x, out=out)

    cpu_world.run(check, 2)


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("ranks", [2, 3])
def test_large_moves_with_and_without_reading_peers(cpu_world, ranks, allowed):
    def check(comm):
        target = transport_of(comm).target
        target.reads_peers &= allowed
        plan = comm.plan("all_gather", np.empty(SHARE, "float32"))
        assert plan.algorithm == ("direct" if target.reads_peers else "staged")
        for name in MOVES:
            check_collective(comm, name, SHARE)

    cpu_world.run(check, ranks)


def test_a_move_beyond_the_caches_at_any_alignment(cpu_world):
    def check(comm):
        for offset in (0, 5):
            check_collective(comm, "all_gather", (8 << 20) + 7, "uint8", offset=offset)

    cpu_world.run(check, 2)


def test_one_strided_rank_sends_all_through_the_workspace(cpu_world):
    def check(comm):
        inputs = inputs_of(comm, SHARE)
        x = np.repeat(inputs[1], 2)[::2] if comm.rank == 1 else inputs[comm.rank]
        assert_same_bits(comm.all_gather(x), np.concatenate(inputs))

    cpu_world.run(check)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_two_ranks_sum_large_arrays_of_any_layout(cpu_world, dtype):
    def check(comm):
        for count in (4097, 300_001):
            check_collective(comm, "all_reduce", count, dtype, offset=comm.rank)
            inputs = inputs_of(comm, count, dtype)
            x = np.repeat(inputs[1], 2)[::2] if comm.rank else inputs[0].copy()
            assert_same_bits(comm.all_reduce(x, out=x), reference_all_reduce(inputs))

    cpu_world.run(check, 2)


@pytest.mark.parametrize("name", ["all_reduce", "sendrecv"])
def test_a_plan_follows_a_tensor_to_its_new_memory(processes, name):
    def check(comm):
        import torch

        x, out = torch.ones(1000, device=comm.device), torch.zeros(1000, device=comm.device)
        plan = (
            comm.plan(name, x, out=out)
            if name == "all_reduce"
            else comm.plan(name, x, 1 - comm.rank, out, 1 - comm.rank)
        )
        old = out.data
        x.data, out.data = 3 * x, out.clone()
        assert plan() is out
        values = out.unique().tolist(), old.unique().tolist()
        out.data = out[:10].expand(2, 10)
        with pytest.raises(ValueError, match="out has"):
            plan()
        return values

    assert processes.run(check, ranks=2) == [([6 if name == "all_reduce" else 3], [0])] * 2
