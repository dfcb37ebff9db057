"""The suite for one machine, over the engines. Left out are the tests of allsum's own algorithms and their memory."""
# ruff: noqa: F401

import pytest

from tests.collectives import test_all_reduce as all_reduce
from tests.collectives import test_collectives as collectives
from tests.collectives import test_compress as compress
from tests.collectives import test_containers as containers
from tests.collectives import test_point_to_point as point_to_point
from tests.collectives import test_streams_and_graphs as graphs
from tests.collectives.expected import NAMES
from tests.collectives.helpers import assert_same_bits
from tests.collectives.test_all_reduce import (
    test_one_column_in_place_leaves_its_neighbours,
    test_the_result_is_a_new_array_of_the_same_kind_and_shape,
)
from tests.collectives.test_arithmetic import test_known_values
from tests.collectives.test_async import (
    test_a_pending_recv_does_not_hold_up_a_later_send,
    test_an_asynchronous_mismatch_is_raised_by_wait,
    test_calls_keep_their_order,
)
from tests.collectives.test_axes import test_all_to_all_swaps_two_axes, test_gather_and_scatter_with_counts
from tests.collectives.test_check_same import (
    test_one_flipped_bit_names_its_rank_and_array_and_the_communicator_lives_on,
)
from tests.collectives.test_collectives import (
    test_a_0_d_array_counts_as_one_row,
    test_in_place,
    test_objects,
    test_plans_of_strided_rows_return_new_arrays,
    test_uneven_all_to_all,
)
from tests.collectives.test_compress import (
    test_every_length_has_the_reference_bits,
    test_ranks_that_differ_in_it_get_a_mismatch,
    test_strides_containers_plans_and_calls_that_do_not_block,
)
from tests.collectives.test_containers import (
    test_a_part_that_differs_is_named_and_nothing_is_written,
    test_any_strides_in_place,
)
from tests.collectives.test_numbers import test_numbers_come_back_exact
from tests.collectives.test_plans import test_empty_refuses_more_than_the_machine_has
from tests.collectives.test_point_to_point import (
    test_a_planned_sendrecv_between_collectives,
    test_messages_between_two_ranks_keep_their_order,
)
from tests.collectives.test_register import test_bad_arguments_start_nothing
from tests.collectives.test_stats import (
    test_a_wait_goes_to_the_rank_that_came_last,
    test_replays_of_a_graph_are_counted,
)
from tests.collectives.test_streams_and_graphs import test_calls_on_two_unordered_streams


def test_sum_has_the_reference_bits_at_every_length(world):
    all_reduce.test_sum_has_the_reference_bits_at_every_length(world, None)


@pytest.mark.parametrize("name", NAMES[1:])
def test_every_collective_at_every_length(world, name):
    collectives.test_every_collective_at_every_length(world, name, None)


@pytest.mark.parametrize("name", containers.NAMES)
def test_a_container_has_the_bits_of_separate_calls(world, name):
    containers.test_a_container_has_the_bits_of_separate_calls(world, name, None, 3)


def test_odd_lengths_at_odd_addresses(threads):
    for name in NAMES:
        collectives.test_odd_lengths_at_odd_addresses(threads, name, None)


def test_ranks_may_have_different_layouts(threads):
    all_reduce.test_ranks_may_have_different_layouts(threads, None)


@pytest.mark.parametrize("counts", [[5, 0, 2], [1, 200_001, 40]])
def test_uneven_all_gather_and_reduce_scatter(threads, counts):
    collectives.test_uneven_all_gather_and_reduce_scatter(threads, counts, None)


def test_split_orders_by_key_and_leaves_out_none(cpu_world):
    collectives.test_split_orders_by_key_and_leaves_out_none(cpu_world)


@pytest.mark.parametrize("shift", [0, 1], ids=["to itself", "to the next rank"])
def test_one_exchange_may_hold_several_strided_messages_for_one_peer(world, shift):
    point_to_point.test_one_exchange_may_hold_several_strided_messages_for_one_peer(world, shift)


def test_an_exchange_progresses_in_whatever_order_its_peers_answer(cpu_world):
    point_to_point.test_an_exchange_progresses_in_whatever_order_its_peers_answer(cpu_world)


@pytest.mark.parametrize("name", ["all_reduce", "all_to_all"])
def test_each_replay_works_on_its_own_inputs(gpu_world, name):
    graphs.test_each_replay_works_on_its_own_inputs(gpu_world, name, 700_000)


def test_a_compressed_reduce_scatter_gives_its_rows_of_all_reduce(threads):
    for shape, options in ((30_003, 7), {}), ((5, 6, 32), {"axis": 1, "counts": [2, 0, 4]}):
        compress.test_reduce_scatter_gives_its_rows_of_all_reduce(threads, shape, options)


def test_a_compressed_sum_that_takes_several_rounds(threads):
    inputs = compress.normal(2, (4 << 20) + 70, "float64")
    assert_same_bits(
        threads.run(lambda comm: compress.compressed(comm, inputs, "avg"), 2)[1], compress.expected(inputs, "avg")
    )
