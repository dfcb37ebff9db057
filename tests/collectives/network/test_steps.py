"""The tests of the operations that take several steps, over the engines."""
# ruff: noqa: F401

import pytest

from tests.collectives import test_experts as experts
from tests.collectives import test_linear as linear
from tests.collectives.test_experts import (
    test_any_routing_has_the_reference_bits,
    test_plans_and_calls_that_do_not_block_follow_new_routing,
    test_routes_of_two_dispatches_do_not_pass_for_one,
)
from tests.collectives.test_linear import (
    test_an_interrupt_between_the_steps_fails_the_call_on_every_rank,
    test_any_split_has_the_bits_of_one_rank,
)


def test_ranks_that_differ_in_segments_get_a_mismatch(cpu_world):
    linear.test_ranks_that_differ_get_a_mismatch(cpu_world, "linear_all_reduce", {"segments": 6}, "segments [6]")


def test_ranks_that_differ_in_their_placement_get_a_mismatch(cpu_world):
    experts.test_ranks_that_differ_get_a_mismatch(cpu_world, {"placement": [2, 1, 0]}, "placement with checksum")
