"""The collectives beside all-reduce."""

import numpy as np
import pytest

from allsum.validation import rank_input, reference_all_reduce
from tests.collectives.expected import NAMES, check_collective, expected_result, options_for
from tests.collectives.helpers import Guarded, assert_same_bits, get, inputs_of, put

OTHERS = NAMES[1:]
PATHS = ("packet", "staged")


@pytest.mark.parametrize("algorithm", PATHS)
@pytest.mark.parametrize("name", OTHERS)
def test_every_collective_at_every_length(world, name, algorithm):
    def check(comm):
        for root, share in enumerate((0, 64, 700_000)):
            check_collective(comm, name, share, root=root, algorithm=algorithm)

    world.run(check)


@pytest.mark.parametrize("algorithm", PATHS)
@pytest.mark.parametrize("name", OTHERS)
def test_odd_lengths_at_odd_addresses(threads, name, algorithm):
    def check(comm):
        for share in (1, 7, 1025):
            check_collective(comm, name, share, "float16", root=1, algorithm=algorithm, offset=1)

    threads.run(check)


@pytest.mark.parametrize("ranks", [1, 8])
def test_other_numbers_of_ranks(threads, ranks):
    def check(comm):
        for name in OTHERS:
            for share in (4, 100_000):
                check_collective(comm, name, share, root=ranks - 1)

    threads.run(check, ranks)


@pytest.mark.parametrize("name", OTHERS)
def test_plans_of_strided_rows_return_new_arrays(threads, name):
    def check(comm):
        inputs = inputs_of(comm, (3000, 4))
        x = put(comm, np.repeat(inputs[comm.rank], 2, axis=1))[:, ::2]
        result, expected = comm.plan(name, x, **options_for(name, 2))(), expected_result(name, inputs, comm.rank, 2)
        if expected is None:
            assert result is None
        else:
            assert_same_bits(result, expected)

    threads.run(check)


@pytest.mark.parametrize("share", [16, 400_000])
def test_in_place(threads, share):
    def check(comm):
        inputs = inputs_of(comm, share * comm.size)
        own = slice(share * comm.rank, share * (comm.rank + 1))
        for name in ("broadcast", "all_to_all"):
            x = put(comm, inputs[comm.rank])
            assert_same_bits(getattr(comm, name)(x, out=x), expected_result(name, inputs, comm.rank))
        x = put(comm, inputs[comm.rank])
        comm.all_gather(comm.reduce_scatter(x, out=x[own]), out=x)
        assert_same_bits(x, get(comm.all_reduce(put(comm, inputs[comm.rank]))))

    threads.run(check)


@pytest.mark.parametrize("algorithm", PATHS)
@pytest.mark.parametrize("counts", [[5, 0, 2], [1, 200_001, 40]])
def test_uneven_all_gather_and_reduce_scatter(threads, counts, algorithm):
    def check(comm):
        inputs = inputs_of(comm, (sum(counts), 3))
        total = reference_all_reduce(inputs)
        piece = comm.reduce_scatter(put(comm, inputs[comm.rank]), counts=counts, algorithm=algorithm)
        assert_same_bits(piece, np.split(total, np.cumsum(counts))[comm.rank])
        assert_same_bits(comm.all_gather(piece, counts=np.array(counts), algorithm=algorithm), total)

    threads.run(check)


@pytest.mark.parametrize("given", [True, False], ids=["recv_counts given", "recv_counts exchanged"])
def test_uneven_all_to_all(world, given):
    def check(comm):
        for table in ([[1, 0, 3], [0, 0, 0], [2, 5, 1]], [[0] * 3] * 3, [[1, 1, 1], [3, 1, 900_001], [7, 1, 0]]):
            inputs = [rank_input(rank, (sum(row), 3), "float32") for rank, row in enumerate(table)]
            pieces = [np.split(x, np.cumsum(row))[comm.rank] for x, row in zip(inputs, table, strict=True)]
            expected = np.concatenate(pieces)
            out, recv_counts = Guarded(comm, expected.shape, "float32"), [len(piece) for piece in pieces]
            x = put(comm, inputs[comm.rank])
            comm.all_to_all(x, send_counts=table[comm.rank], recv_counts=recv_counts if given else None, out=out.array)
            assert_same_bits(out.read(), expected)

    world.run(check)


def test_a_0_d_array_counts_as_one_row(threads):
    def check(comm):
        gathered = comm.all_gather(put(comm, np.float32(comm.rank)))
        assert_same_bits(gathered, np.arange(3, dtype="float32"))
        out = put(comm, np.float32(-1))
        return float(comm.scatter(gathered if comm.rank == 1 else None, root=1, out=out))

    assert threads.run(check) == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["S3", ">i4", "datetime64[s]", [("id", "u1"), ("weight", "f8")]], ids=str)
def test_moving_takes_any_fixed_size_dtype(worlds, dtype):
    inputs = [rank_input(rank, 5 * np.dtype(dtype).itemsize, "uint8").view(dtype) for rank in range(3)]
    for result in worlds["cpu-threads"].run(lambda comm: comm.all_gather(inputs[comm.rank])):
        assert (result.dtype, result.tobytes()) == (np.dtype(dtype), b"".join(x.tobytes() for x in inputs))


def test_objects(world):
    def check(comm):
        large = comm.broadcast_object(bytes(range(256)) * 40_000 if comm.rank == 2 else None, root=2)
        return large == bytes(range(256)) * 40_000, comm.all_gather_object({"rank": comm.rank})

    assert world.run(check) == [(True, [{"rank": 0}, {"rank": 1}, {"rank": 2}])] * 3


def test_split_orders_by_key_and_leaves_out_none(world):
    def check(comm):
        group = comm.split(None if comm.rank == 1 else "even", key=-comm.rank)
        if group is None:
            return None
        with group:
            return group.rank, get(group.all_gather(put(comm, np.full(4, comm.rank, "float32"))))[::4].tolist()

    assert world.run(check) == [(1, [2, 0]), None, (0, [2, 0])]


def test_colors_are_compared_by_value_and_other_objects_are_refused(cpu_world):
    def check(comm):
        with pytest.raises(TypeError, match="color is a set; expected a number"):
            comm.split({1})
        with comm.split([("row", 1), ("row", np.int64(1)), ("row", "1")][comm.rank]) as group:
            return group.size

    assert cpu_world.run(check) == [2, 2, 1]


def test_sibling_groups_run_at_the_same_time(threads):
    def check(comm):
        with comm.split(comm.rank % 2) as group:
            for seed in range(5):
                check_collective(group, "all_reduce", 300_000, seed=10 * seed + comm.rank % 2)

    threads.run(check, ranks=4)
