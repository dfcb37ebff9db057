"""The tests of disagreement for one machine, over the engines."""
# ruff: noqa: F401

import threading
from unittest import mock

import numpy as np
import pytest

from allsum import MismatchError
from allsum.collectives.network.engines import base
from tests.collectives import test_mismatch as mismatch
from tests.collectives.helpers import failure_of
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


def test_a_large_call_sends_its_first_data_before_a_late_peer_has_called(cpu_world):
    def check(comm):
        x, group = np.full(100_000, comm.rank + 1, "float32"), comm._control.group
        comm.all_reduce(x)
        if comm.rank == 1:
            comm.recv(np.ones(1), 0)
            return comm.all_reduce(x)[0]

        def start(sends, recvs):
            pending = plain(sends, recvs)
            if any(each.buffer.size == x.nbytes // 2 for each in sends) and not told:
                told.append(threading.Thread(target=comm.send, args=(np.ones(1), 1)))
                told[0].start()
            return pending

        plain, told = group.engine.start, []
        with mock.patch.object(group.engine, "start", start):
            total = comm.all_reduce(x)[0]
        told[0].join()
        return total

    assert cpu_world.run(check, ranks=2) == [3, 3]


@pytest.mark.parametrize("has_sized_tags", [True, False])
@pytest.mark.parametrize("other", ["a longer one", "a small one", "another kind"])
def test_early_transfers_that_do_not_meet_leave_the_engine_fit_for_a_shrink(cpu_world, other, has_sized_tags):
    def check(parent):
        x, count = np.ones(900_000, "float32"), 300_000
        with mock.patch.object(base, "_SIZED_GROUPS", base._SIZED_GROUPS * has_sized_tags), parent.split(0) as comm:
            calls = {
                "a longer one": lambda: comm.all_reduce(x),
                "a small one": lambda: comm.all_reduce(x[:4]),
                "another kind": lambda: comm.all_to_all(x[:count]),
            }
            error = failure_of(comm, calls[other] if comm.rank == 1 else lambda: comm.all_reduce(x[:count]))
            with comm.shrink() as again:
                return type(error), error.ranks, np.unique(again.all_reduce(x[:count])).tolist()

    assert cpu_world.run(check) == [(MismatchError, [1], [3])] * 3
