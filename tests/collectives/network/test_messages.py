"""Point-to-point calls through NCCL, which kernels compare."""

import time

import numpy as np
import pytest

from allsum import MismatchError, RankLostError, RankTimeoutError
from allsum.collectives.network.opening import EXACT_ROOM_BYTES
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, headline, put, transport_of
from tests.collectives.network.test_nccl import wait_until
from tests.collectives.network.worlds import graph_of
from tests.collectives.test_point_to_point import message

ROOM = EXACT_ROOM_BYTES // 4


def test_messages_in_the_envelope_in_the_scratch_and_beyond_it_however_they_are_grouped(nccl_world):
    def check(comm):
        counts = (0, ROOM, ROOM + 1, transport_of(comm).scheduler.scratch_bytes // 4 + 1, *range(1, 18))
        arrays = [Guarded(comm, count, "float32") for count in counts]
        for sender in range(2):
            if comm.rank == sender:
                pairs = [(put(comm, np.arange(count, dtype="float32") + sender), 1 - sender) for count in counts]
            else:
                pairs = [(each.array, sender) for each in arrays]
            # Rank 0 makes one call in each direction, and rank 1 a call for each message.
            for some in [pairs] if comm.rank == 0 else ([pair] for pair in pairs):
                comm.exchange(some, []) if comm.rank == sender else comm.exchange([], some)
            comm.synchronize()
        for count, each in zip(counts, arrays, strict=True):
            assert_same_bits(each.read(), np.arange(count, dtype="float32") + (1 - comm.rank))

    nccl_world.run(check, ranks=2)


@pytest.mark.parametrize("count", [8, 3_000_000])
def test_they_return_before_a_late_peer_has_made_them(gpu_world, count):
    def check(comm):
        x, out = put(comm, message(comm.rank, count)), put(comm, np.zeros(count, "float32"))
        for has_late_peer in (False, True):  # the first connects NCCL
            out.fill(0)
            for peer in range(2) if has_late_peer and comm.rank == 2 else ():
                comm.recv(np.ones(1), peer)
            comm.sendrecv(x, (comm.rank + 1) % 3, out, (comm.rank - 1) % 3)
            if has_late_peer and comm.rank < 2:
                comm.send(np.ones(1), 2)
            assert_same_bits(out, message((comm.rank - 1) % 3, count))

    gpu_world.run(check)


def mismatched_exchange(world, first, count, dtype):
    def check(comm):
        kinds = [(5000, "int32"), (count, dtype) if comm.rank else (5000, "int32")][:: -1 if first else 1]
        arrays = [Guarded(comm, *kind) for kind in kinds]
        if comm.rank == 0:
            sends = [(put(comm, np.ones(*kind)), 1) for kind in kinds]
            return type(failure_of(comm, lambda: (comm.exchange(sends, []), comm.barrier())))
        error = failure_of(comm, lambda: comm.exchange([], [(each.array, 0) for each in arrays]))
        return type(error), headline(error), arrays[0 if first else 1].is_untouched()

    text = f"rank 0 sends 5000 × int32 to rank 1, which expects {count} × {dtype}"
    assert world.run(check, ranks=2) == [MismatchError, (MismatchError, text, True)]


@pytest.mark.parametrize("first", [True, False], ids=["first message", "later message"])
@pytest.mark.parametrize(("count", "dtype"), [(5000, "float32"), (8, "int32")])
def test_a_recv_that_differs_from_its_send_writes_nothing(mock_nccl_world, first, count, dtype):
    mismatched_exchange(mock_nccl_world, first, count, dtype)


def test_a_recv_of_another_length_writes_nothing_on_a_gpu(gpu_world):
    mismatched_exchange(gpu_world, False, 700_000, "int32")


def test_replays_are_compared(nccl_world):
    def check(comm):
        def trade(dtype):
            comm.sendrecv(x.view(dtype), 1 - comm.rank, out.array.view(dtype), 1 - comm.rank)

        x, out = put(comm, message(comm.rank, 5000)), Guarded(comm, 5000, "float32")
        graphs = [graph_of(comm, lambda dtype=dtype: trade(dtype)) for dtype in ("float32", "int32")]
        x[...] = put(comm, message(comm.rank, 5000, seed=1))
        graphs[0].launch()
        comm.synchronize()
        x.fill(0)
        error = failure_of(comm, graphs[comm.rank].launch)
        assert_same_bits(out.read(), message(1 - comm.rank, 5000, seed=1))
        return type(error)

    assert nccl_world.run(check, ranks=2) == [MismatchError] * 2


@pytest.mark.parametrize(
    ("expects_message", "text"),
    [
        (True, "a collective to rank 1, which expects 8 × float32"),
        (False, "8 × float32 to rank 1, which expects a coll"),
    ],
)
def test_a_message_that_meets_a_collective_is_a_mismatch(mock_nccl_world, expects_message, text):
    def check(comm):
        x, out = np.ones(8, "float32"), Guarded(comm, 8, "float32")
        calls = [lambda: comm.all_reduce(x, out=out.array), lambda: comm.recv(out.array, 0)]
        if comm.rank == 0:
            calls = [lambda: (comm.send(x, 1), wait_until(lambda: comm._state.heard), comm.barrier()), calls[0]]
        error = failure_of(comm, calls[expects_message])
        return type(error), f"rank 0 sends {text}" in str(error), comm.rank == 0 or out.is_untouched()

    assert mock_nccl_world.run(check, ranks=2) == [(MismatchError, True, True)] * 2


def test_only_the_peer_that_has_not_called_is_blamed_though_another_has_left(mock_nccl_world):
    def check(comm):
        x = np.ones(8, "float32")
        comm.barrier()
        if comm.rank == 1:
            comm.send(x, 0)
            return comm.close()
        if comm.rank == 2:
            return wait_until(lambda: comm._state.heard) or failure_of(comm, comm.barrier).ranks
        comm.set_timeout(2)
        error = failure_of(comm, lambda: comm.exchange([], [(x, 1), (x.copy(), 2)]))
        return type(error), error.ranks

    assert mock_nccl_world.run(check) == [(RankTimeoutError, [2]), None, [2]]


def test_a_recv_that_stalls_on_a_gpu_blames_its_sender_and_not_that_of_a_later_one(gpu_world):
    def check(comm):
        def receive_both():
            return [comm.recv(x, 2), comm.recv(x, 1)] if comm.rank == 0 else comm.send(x, 0)

        x = put(comm, np.ones(8, "float32"))
        receive_both()  # connects NCCL
        comm.synchronize()
        comm.barrier()
        if comm.rank == 0:
            comm.set_timeout(2)
            error = failure_of(comm, receive_both)
            return type(error), error.ranks
        if comm.rank == 1:
            comm.send(x, 0)
        wait_until(lambda: comm._state.heard)
        return failure_of(comm, comm.barrier).ranks

    assert gpu_world.run(check) == [(RankTimeoutError, [2]), [2], [2]]


@pytest.mark.parametrize("is_received", [True, False])
def test_a_sender_closes_only_once_its_message_has_been_asked_for(mock_nccl_world, is_received):
    def check(comm):
        if comm.rank == 0:
            comm.send(np.ones(1), 1)
            return comm.close() if is_received else type(failure_of(comm, comm.close))
        time.sleep(0.5)
        has_left = comm._state.recorder.read(0).closed
        return has_left, is_received and comm.recv(np.zeros(1), 0).item()

    assert mock_nccl_world.run(check, ranks=2) == [None if is_received else RankLostError, (False, is_received)]
