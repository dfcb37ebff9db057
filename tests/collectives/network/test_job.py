"""The tests of a job's failures for one machine, over the engines."""
# ruff: noqa: F401

from tests.collectives.network.worlds import fixture_over
from tests.collectives.test_job import (
    test_a_sub_group_names_ranks_as_the_job_does,
    test_an_error_gives_the_line_and_the_number_of_the_users_call,
    test_another_thread_ends_a_wait,
    test_one_thread_receives_while_another_sends_and_reduces,
    test_ranks_stay_together_after_an_interrupt_at_any_point,
)

world = fixture_over("gloo-machines", "mpi")
cpu_world = fixture_over("gloo-machines", "mpi", "sockets-machines")
