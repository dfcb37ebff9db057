"""The tests of the operations that take several steps, over the engines."""
# ruff: noqa: F401

from unittest import mock

import numpy as np
import pytest

from allsum.collectives.ops.steps import Steps
from tests.collectives import test_experts as experts
from tests.collectives import test_linear as linear
from tests.collectives.test_experts import (
    test_a_graph_follows_new_routing,
    test_a_graph_takes_scales_weights_and_a_placement,
    test_an_id_out_of_range_in_a_replay_names_its_rank,
    test_an_id_out_of_range_on_a_gpu_names_its_rank,
)
from tests.collectives.test_linear import (
    test_an_interrupt_between_the_steps_fails_the_call_on_every_rank,
    test_any_split_has_the_bits_of_one_rank,
    test_products_follow_their_inputs_in_a_graph,
)
from tests.kernels.helpers import VIEWS, random


def test_any_routing_has_the_reference_bits(threads):
    views = [name for name in VIEWS if not (threads.on_gpu and name == "packed record")]  # which CuPy cannot index
    threads.run(lambda comm: experts.check_routings(comm, 0, 12 if threads.on_gpu else 30, views))


def test_a_token_crosses_to_a_rank_once(cpu_world):
    def check(comm):
        with mock.patch.object(Steps, "run", autospec=True, side_effect=Steps.run) as run:
            comm.dispatch(random((10, 4096)), np.tile(np.arange(4), (10, 1)), 12)
        return sum(call.args[2].nbytes for call in run.call_args_list) / (10 * 4096 * 4)

    assert cpu_world.run(check) == [pytest.approx(1, abs=0.01)] * 3


def test_plans_follow_new_routing(cpu_world):
    experts.test_plans_and_calls_that_do_not_block_follow_new_routing(cpu_world)


def test_routes_of_two_dispatches_do_not_pass_for_one(threads):
    experts.test_routes_of_two_dispatches_do_not_pass_for_one(threads)


def test_any_split_has_the_bits_of_one_rank_on_a_gpu(gpu_world):
    linear.test_any_split_has_the_bits_of_one_rank_on_a_gpu(gpu_world, 0)


def test_ranks_that_differ_in_segments_get_a_mismatch(cpu_world):
    linear.test_ranks_that_differ_get_a_mismatch(cpu_world, "linear_all_reduce", {"segments": 6}, "segments [6]")


def test_ranks_that_differ_in_their_placement_get_a_mismatch(cpu_world):
    experts.test_ranks_that_differ_get_a_mismatch(cpu_world, {"placement": [2, 1, 0]}, "placement with checksum")
