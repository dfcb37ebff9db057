import struct

import numpy as np
import pytest

from allsum.validation import rank_input, reference_all_reduce
from tests.collectives.helpers import (
    ALGORITHMS,
    Guarded,
    all_reduce_guarded,
    assert_same_bits,
    for_shared_arrays,
    get,
    inputs_of,
    put,
    transport_of,
)


def check_sum(comm, shape, dtype="float32", seed=0, **options):
    inputs = inputs_of(comm, shape, dtype, seed)
    assert_same_bits(all_reduce_guarded(comm, inputs, **options), reference_all_reduce(inputs))


@pytest.mark.parametrize("algorithm", [None, *ALGORITHMS])
def test_sum_has_the_reference_bits_at_every_length(world, algorithm):
    def check(comm):
        for count in (0, 1, 7, 256, 1025, 70_001, 3_000_000):
            check_sum(comm, count, algorithm=algorithm)

    world.run(check)


@pytest.mark.parametrize("ranks", [1, 2, 4, 5, 7, 8, 16])
def test_any_number_of_ranks_combines_as_a_tree(threads, ranks):
    def check(comm):
        for algorithm, count in (("packet", 256), ("packet", 262_144), ("staged", 700_000), ("direct", 700_000)):
            check_sum(comm, count, algorithm=algorithm)

    threads.run(check, ranks)


def test_the_most_cpu_ranks(worlds):
    worlds["cpu-threads"].spawn(lambda comm: check_sum(comm, 4096), ranks=64)


def test_the_result_is_a_new_array_of_the_same_kind_and_shape(world):
    def check(comm):
        for shape in ((), (0, 3), (2, 3, 4)):
            inputs = inputs_of(comm, shape)
            x = put(comm, inputs[comm.rank])
            result = comm.all_reduce(x)
            assert type(result) is type(x)
            assert result is not x
            assert_same_bits(result, reference_all_reduce(inputs))

    world.run(check)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_in_place(world, algorithm):
    def check(comm):
        for count in (256, 1_000_000):
            inputs = inputs_of(comm, count)
            x = Guarded.holding(comm, inputs[comm.rank], shared=algorithm == "direct")
            comm.all_reduce(x.array, algorithm=algorithm, out=x.array)
            assert_same_bits(x.read(), reference_all_reduce(inputs))

    world.run(check)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_elements_1_to_64_of_a_float16_buffer(threads, algorithm):
    threads.run(lambda comm: check_sum(comm, 64, "float16", algorithm=algorithm, offset=1))


def test_one_column_in_place_leaves_its_neighbours(world):
    def check(comm):
        inputs = inputs_of(comm, (3, 3))
        x, expected = put(comm, inputs[comm.rank]), inputs[comm.rank].copy()
        comm.all_reduce(x[:, 1], out=x[:, 1])
        expected[:, 1] = reference_all_reduce(inputs)[:, 1]
        assert_same_bits(x, expected)

    world.run(check)


@pytest.mark.parametrize("algorithm", ["packet", "staged"])
def test_ranks_may_have_different_layouts(threads, algorithm):
    def check(comm):
        inputs = inputs_of(comm, (6, 50, 36))
        inputs[2] = np.broadcast_to(inputs[2][:1], inputs[2].shape)
        own = inputs[comm.rank]
        if comm.rank == 0:
            x = put(comm, own.transpose(2, 0, 1).copy()).transpose(1, 2, 0)
        elif comm.rank == 1:
            x = put(comm, own[::-1].copy())[::-1]
        else:
            x = np.broadcast_to(put(comm, own[:1]), own.shape)
        padded = Guarded(comm, (6, 50, 40), "float32")
        comm.all_reduce(x, algorithm=algorithm, out=padded.array[:, :, :36])
        assert_same_bits(padded.read()[:, :, :36], reference_all_reduce(inputs))
        assert (padded.read()[:, :, 36:].copy().view("uint8") == 0xA5).all()

    threads.run(check)


def test_the_same_values_give_the_same_bits_in_a_small_message_and_a_large_one(threads):
    def check(comm):
        small = rank_input(comm.rank, 1024, "bfloat16")
        large = np.resize(small, 16 << 20)
        assert_same_bits(comm.all_reduce(put(comm, large))[:1024], get(comm.all_reduce(put(comm, small))))

    threads.run(check)


@pytest.mark.parametrize("count", [150_000, 3_000_000])
def test_a_shared_array_on_one_rank_and_an_ordinary_one_on_another(world, count):
    def check(comm):
        inputs = inputs_of(comm, count)
        shared = Guarded.holding(comm, inputs[comm.rank], shared=True)
        x = put(comm, inputs[1]) if comm.rank == 1 else shared.array
        plan = comm.plan("all_reduce", x, out=x)
        assert_same_bits(plan(), reference_all_reduce(inputs))
        return plan.algorithm == "direct"

    assert world.run(check) == [world.transport != "host", False, world.transport != "host"]


def test_shared_arrays_may_lie_at_different_places_on_each_rank(world):
    def check(comm):
        count, inputs = 200_000, inputs_of(comm, 200_000)
        pools = [comm.empty(count + 64, "float32") for _ in range(2)]
        x, out = pools[comm.rank % 2][4 * comm.rank :][:count], pools[1 - comm.rank % 2][:count]
        x[...] = put(comm, inputs[comm.rank])
        plan = comm.plan("all_reduce", x, out=out)
        assert_same_bits(plan(), reference_all_reduce(inputs))
        return plan.algorithm

    assert world.run(check) == [for_shared_arrays(world)] * 3


def test_both_ends_of_more_than_2_gib_arrive(threads):
    def check(comm):
        x = np.zeros_like(put(comm, np.zeros(1, "uint8")), shape=2**31 + 8)
        x[0], x[-1] = 1 + comm.rank, 10 + comm.rank
        comm.all_reduce(x, out=x)
        return int(x[0]), int(x[-1]), int(np.count_nonzero(x[2**30 :]))

    assert threads.run(check, ranks=2) == [(3, 21, 1)] * 2


@pytest.mark.parametrize("algorithm", ["packet", "staged"])
def test_no_data_word_can_stall_a_call(threads, algorithm):
    def check(comm):
        for round_number in range(1, 5):
            words = np.resize(np.array([0xFFFFFFFF, round_number, round_number + 1, 0], "uint32"), 64)
            inputs = [words * np.uint32(rank == 0) for rank in range(comm.size)]
            assert_same_bits(all_reduce_guarded(comm, inputs, algorithm=algorithm), words)

    threads.run(check)


@pytest.mark.parametrize("start", [2**31 - 3, 2**32 - 3])
@pytest.mark.parametrize("algorithm", ["packet", "staged"])
def test_round_numbers_wrap(threads, start, algorithm):
    def check(comm):
        transport = transport_of(comm)
        geometry = transport.target.geometry
        for channel in range(geometry.channels):
            address = transport.channel_states + channel * geometry.state_bytes
            transport.memory.write(address, struct.pack("IIQ", start, start, start))
        comm.barrier()
        # Growing messages reach slots that still hold zeros, which look like round 0.
        for call in range(10):
            inputs = inputs_of(comm, 16 * (call + 1), seed=call)
            assert_same_bits(all_reduce_guarded(comm, inputs, algorithm=algorithm), reference_all_reduce(inputs))

    threads.run(check)


def test_a_plan_repeats_the_call_on_new_values(world):
    def check(comm):
        x = put(comm, np.zeros(256, "float32"))
        plan = comm.plan("all_reduce", x, "sum")
        for seed in range(3):
            inputs = inputs_of(comm, 256, seed=seed)
            x[...] = put(comm, inputs[comm.rank])
            assert_same_bits(plan(), reference_all_reduce(inputs))
        return plan.transport

    assert world.run(check) == [world.transport] * 3


def test_the_algorithm_follows_the_size_and_the_memory(threads):
    def check(comm):
        small, large = (put(comm, np.zeros(count, "float32")) for count in (16, 4 << 20))
        shared = comm.empty(4 << 20, "float32")
        plans = [comm.plan("all_reduce", x, out=x) for x in (small, large, shared)]
        plans += [comm.plan("all_reduce", large, algorithm=name, out=large) for name in ("packet", "direct")]
        return [plan.algorithm for plan in plans]

    assert threads.run(check)[0] == ["packet", "staged", for_shared_arrays(threads), "packet", "staged"]


def test_host_arrays_of_every_library_work_on_any_communicator(threads):
    import torch

    class Producer:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def check(comm):
        inputs = inputs_of(comm, 16)
        own, expected = inputs[comm.rank], reference_all_reduce(inputs)
        tensor = comm.all_reduce(torch.from_numpy(own))
        assert isinstance(tensor, torch.Tensor)
        assert_same_bits(tensor.numpy(), expected)
        assert_same_bits(comm.all_reduce(Producer(own)), expected)
        assert comm.all_reduce(own[0]) == expected[0]

    threads.run(check)
