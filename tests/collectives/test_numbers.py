"""Python numbers in, and Python numbers out."""

import numpy as np
import pytest

import allsum
from tests.collectives.helpers import failure_of


def test_numbers_come_back_exact(threads):
    def check(comm):
        rank = comm.rank
        for result, expected in [
            (comm.all_reduce(2**63 - 1), 3 * (2**63 - 1)),
            (comm.all_reduce(-(2**100), "prod"), -(2**300)),
            (comm.all_reduce(rank**2, "avg"), 5 / 3),
            (comm.all_reduce(rank - 1, "min"), -1),
            (comm.all_reduce(1 << rank, "bxor", async_op=True).wait(), 7),
            (comm.all_reduce(0.1 * (rank + 1)), 0.1 + 0.1 * 2 + 0.1 * 3),
            (comm.all_reduce(complex(rank, 1)), 3 + 3j),
            (comm.all_reduce(rank == 1, "max"), True),
            (comm.reduce(rank, root=2), 3 if rank == 2 else None),
            (comm.reduce(0.5, root=2), 1.5 if rank == 2 else None),
            (comm.broadcast(2**64 + rank, root=1), 2**64 + 1),
            (comm.plan("broadcast", rank / 3, root=1)(), 1 / 3),
        ]:
            assert (type(result), result) == (type(expected), expected)

    threads.run(check)


def test_bad_numbers_are_refused_and_an_int_does_not_pair_with_a_float(cpu_world):
    def check(comm):
        with pytest.raises(ValueError, match="an int of 128 bits; the limit is 127"):
            comm.all_reduce(2**127)
        with pytest.raises(TypeError, match="expected no out"):
            comm.all_reduce(1.0, out=np.zeros(()))
        with pytest.raises(ValueError, match="op is 'mean'"):
            comm.all_reduce(1, "mean")
        assert comm.all_reduce(np.float64(1)).shape == ()
        error = failure_of(comm, lambda: comm.all_reduce(0.5 if comm.rank else 0))
        assert isinstance(error, allsum.MismatchError)
        assert "all_reduce sum, a Python int" in str(error)

    cpu_world.run(check)
