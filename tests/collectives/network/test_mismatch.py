"""The tests of disagreement for one machine, over the engines."""
# ruff: noqa: F401

from tests.collectives import test_mismatch as mismatch
from tests.collectives.network.worlds import ON_THE_CPU, fixture_over
from tests.collectives.test_mismatch import (
    test_a_barrier_against_an_all_reduce,
    test_a_call_in_a_signal_handler_pairs_only_with_its_like,
    test_a_failed_communicator_refuses_everything_but_shrink_and_close,
    test_a_message_needs_only_the_same_count_and_dtype,
    test_all_to_all_counts,
    test_other_disagreements,
    test_rows_of_two_widths_in_calls_with_counts,
)

# Ranks agree on the host, whatever the device, and each failure costs a start of NCCL.
world = fixture_over(*ON_THE_CPU)


def test_counts_that_differ(threads):
    mismatch.test_counts(threads, (4, 4_000_000))


def test_collectives_that_differ(cpu_world):
    mismatch.test_collectives(cpu_world)
