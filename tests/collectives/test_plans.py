"""The cache of plans changes no result, and does not grow with the shapes that it meets."""

import random

import numpy as np
import pytest

import allsum
from allsum.bench.collectives.shapes import resident_bytes
from tests.collectives.expected import expected_result
from tests.collectives.helpers import Guarded, assert_same_bits, inputs_of


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "reduce_scatter"])
def test_ranks_agree_whatever_lengths_and_alignments_warmed_their_caches(threads, name):
    def check(comm):
        def length(choose):
            return comm.size * max((1 << choose.randrange(17)) + choose.choice([-4, -1, 0, 0, 1, 4]), 1)

        alone, together = random.Random(comm.rank), random.Random(-1)
        for _ in range(12):
            comm.plan(name, Guarded(comm, length(alone), "float32", offset=alone.randrange(2)).array)
        for seed in range(30):
            inputs = inputs_of(comm, length(together), seed=seed)
            x = Guarded.holding(comm, inputs[comm.rank], offset=alone.randrange(2))
            assert_same_bits(getattr(comm, name)(x.array), expected_result(name, inputs, comm.rank))

    threads.run(check)


def test_memory_stays_flat_over_many_shapes(cpu_world):
    def growth(comm):
        memory, sizes = np.ones(200 * 200, "float32"), []
        for all_rows in (range(1, 31), range(31, 201)):
            for rows in all_rows:
                for columns in range(1, 201):
                    comm.all_reduce(memory[: rows * columns].reshape(rows, columns))
            sizes.append(resident_bytes())
        return sizes[1] - sizes[0]

    assert cpu_world.run(growth, 1)[0] < 1 << 20  # 32 bytes for each new shape would be more


def test_empty_refuses_more_than_the_machine_has(cpu_world):
    def check(comm):
        with pytest.raises(allsum.AllsumError, match="more than this machine's memory"):
            comm.empty(1 << 44, "uint8")
        assert comm.empty(4, "float32").shape == (4,)

    cpu_world.run(check)
