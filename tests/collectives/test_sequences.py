"""Random sequences of collectives. Calls are not awaited one by one, so each meets what the last one left behind."""

import random
import time

import pytest

from tests.collectives.expected import NAMES, expected_result, options_for
from tests.collectives.helpers import Guarded, assert_same_bits, inputs_of, transport_of
from tests.collectives.soak import soak


def sizes_around_cross_overs(comm, name):
    tuning = transport_of(comm).target.tuning
    edges = [tuning.packet_bytes[name], *([tuning.one_shot_bytes, tuning.direct_bytes] * (name == "all_reduce"))]
    return [0, 1 << 21, *(edge + side for edge in edges if edge < 1 << 30 for side in (0, 256))]


@pytest.mark.parametrize("seed", range(3))
def test_every_bit_of_a_random_sequence(world, seed):
    def check(comm):
        choose = random.Random(seed)  # the same on every rank
        with comm.split(comm.rank // 2, key=-comm.rank) as part:
            calls = []
            for step in range(60):
                group, name = choose.choice([comm, comm, part]), choose.choice([*NAMES, "all_reduce", "sendrecv"])
                dtype, root, shared = (
                    choose.choice(["float32", "bfloat16"]),
                    choose.randrange(6) % group.size,
                    choose.random() < 0.2,
                )
                sizes = sizes_around_cross_overs(group, name if name in NAMES else "all_to_all")
                nbytes = sizes[choose.randrange(24) % len(sizes)] // (group.size if "gather" in name else 1)
                count = nbytes // (16 * group.size) * group.size * (4 if dtype == "float32" else 8)
                inputs = inputs_of(group, count, dtype, seed=step)
                x = Guarded.holding(group, inputs[group.rank], shared=shared)
                if name == "sendrecv":
                    expected, out = inputs[group.rank - 1], Guarded(group, count, dtype)
                    arguments = ((group.rank + 1) % group.size, out.array, (group.rank - 1) % group.size)
                    plan = group.plan(name, x.array, *arguments)
                else:
                    expected = expected_result(name, inputs, group.rank, root)
                    out = Guarded(group, expected_result(name, inputs, root, root).shape, dtype, shared=shared)
                    plan = group.plan(name, x.array, out=out.array, **options_for(name, root))
                calls.append((plan, choose.randrange(3 * comm.size), out, expected))

            comm.barrier()
            for plan, late_rank, _, _ in calls:
                time.sleep(0.002 * (comm.rank == late_rank))
                plan()
            for _, _, out, expected in calls:
                if expected is None:
                    assert out.is_untouched()
                else:
                    assert_same_bits(out.read(), expected)

    world.run(check)


def test_a_short_soak(threads):
    assert [result[:2] for result in threads.run(lambda comm: soak(comm, 750))] == [(750, 0)] * 3


def test_a_soak_notices_a_call_that_writes_nothing(worlds):
    def check(comm):
        comm.broadcast = lambda *args, **kwargs: None
        return soak(comm, 40)[1]

    assert all(worlds["cpu-threads"].run(check))
