import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import allsum
from allsum.collectives.health.state import State
from tests.integrations.helpers import assert_equal

LARGE = 5 << 20  # elements: more than the slots between two ranks hold


def test_a_ring_of_large_sends_that_all_come_before_the_receives(ranks):
    def body(at):
        after, before = (at.rank + 1) % at.size, (at.rank - 1) % at.size
        large, small = at.poisoned(LARGE), at.poisoned(3, 2).T
        sends = [dist.P2POp(dist.isend, x, after) for x in (at.own(LARGE), at.own(2, 3))]
        for work in dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, x, before) for x in (large, small)]):
            work.wait()
        assert torch.equal(large, at.values(before, LARGE))
        assert_equal(small, at.values(before, 2, 3))

    ranks.run(body)


def test_transfers_are_independent_of_collectives_and_of_other_ranks(ranks):
    def body(at):
        x = at.own(8)
        if at.rank == 0:
            dist.send(x.requires_grad_(), 1)
            work = dist.isend(x, 1)
        elif at.rank == 1:
            assert dist.recv(x, 0) == 0
            assert_equal(x, at.values(0, 8))
        dist.all_reduce(total := at.own(8))
        assert_equal(total, at.everyones(8).sum(0))
        if at.rank == 0:
            work.wait()
        elif at.rank == 1:
            dist.recv(y := at.poisoned(8), 0)
            assert_equal(y, x)

    ranks.run(body)


def test_transfers_start_by_themselves_and_a_send_does_not_hold_up_a_receive(ranks):
    def body(at):
        store, peer = dist.group.WORLD.get_group_store(), 1 - at.rank
        if at.rank == 0:
            work = dist.isend(at.own(8), 1)
            store.wait(["received"])
            work.wait()
        else:
            dist.recv(x := at.poisoned(8), 0)
            assert_equal(x, at.values(0, 8))
            store.set("received", "")
        sent, received = at.own(LARGE), at.poisoned(LARGE)
        for work in [dist.isend(sent, peer), dist.irecv(received, peer)]:
            work.wait()
        assert torch.equal(received, at.values(peer, LARGE))

    ranks.run(body, size=2)


def test_a_receive_that_nobody_answers_is_no_error(ranks):
    def body(at):
        (dist.send, dist.recv)[at.rank](at.own(8), 1 - at.rank)
        dist.all_reduce(x := at.own(8))
        dist.irecv(x, 1 - at.rank)

    ranks.run(body, size=2)


def test_a_rank_sends_to_itself(ranks):
    def body(at):
        for work in [dist.isend(at.own(8), at.rank), dist.irecv(x := at.poisoned(8), at.rank)]:
            work.wait()
        assert_equal(x, at.own(8))

    ranks.run(body)


def test_a_wrong_size_on_a_gpu_is_raised_by_the_next_barrier(gpu_ranks):
    def body(at):
        group = dist.new_group()
        (dist.recv if at.rank else dist.send)(at.own(8 + 4 * at.rank), 1 - at.rank, group)
        torch.cuda.synchronize()
        if at.rank:
            with pytest.raises(allsum.MismatchError, match="sends 8 × float32"):
                dist.barrier(group)
        dist.barrier()
        group.abort()

    gpu_ranks.run(body)


def test_tags_match_in_any_order_and_equal_ones_stay_in_order(cpu_ranks):
    def body(at):
        if at.rank == 0:
            for work in [dist.isend(torch.tensor([value]), 1, tag=tag) for value, tag in enumerate([5, 5, 7, 6])]:
                work.wait()
        elif at.rank == 1:
            for tag, value in [(6, 3), (5, 0), (7, 2), (5, 1)]:
                dist.recv(x := torch.tensor([-1]), 0, tag=tag)
                assert x.item() == value

    cpu_ranks.run(body)


def test_any_source_outlives_a_rank_that_left(cpu_ranks):
    def body(at):
        if at.rank == 0:
            sources = [dist.recv(x := at.poisoned(8))]
            dist.send(x, 2)
            sources.append(dist.recv(x))
            assert sources == [1, 2]
            assert_equal(x, 2 * at.values(1, 8))
        elif at.rank == 1:
            dist.send(at.own(8), 0)
        else:
            dist.recv(x := at.poisoned(8), 0)
            dist.send(2 * x, 0)

    cpu_ranks.run(body)


def test_a_message_outlives_a_sender_that_leaves_in_order(cpu_ranks):
    def body(at):
        check = State.check

        def after_losing_the_core(state):
            time.sleep(0.3)
            check(state)

        if at.rank == 0:
            dist.send(at.own(8), 1)
            time.sleep(0.75)  # the receiver is then inside a check of its wait for the next envelope
            dist.send(2 * at.own(8), 1)
        elif at.rank == 1:
            dist.recv(x := at.poisoned(8), 0)
            with mock.patch.object(State, "check", after_losing_the_core):
                dist.recv(x, 0)
            assert_equal(x, 2 * at.values(0, 8))

    cpu_ranks.run(body)


def test_a_wrong_size_fails_the_receive_and_writes_nothing(cpu_ranks):
    def body(at):
        if at.rank == 2:
            dist.send(at.own(8), 1)
        elif at.rank == 1:
            with pytest.raises(
                allsum.MismatchError, match=r"rank 2 sends 8 × torch\.float32 to rank 1, which expects 9"
            ):
                dist.recv(x := at.poisoned(9), 2)
            assert x.isnan().all()

    cpu_ranks.run(body)


@pytest.mark.parametrize("linked", [False, True])
def test_a_receive_from_a_rank_that_left_names_it(cpu_ranks, linked):
    def body(at):
        if linked and at.rank:
            (dist.recv if at.rank == 1 else dist.send)(at.own(8), 3 - at.rank)
        if at.rank == 1:
            with pytest.raises(allsum.RankLostError) as caught:
                dist.recv(at.own(8), 2)
            assert caught.value.ranks == [2]

    cpu_ranks.run(body)


def test_an_unanswered_call_times_out_and_leaves_no_thread(cpu_ranks):
    def body(at):
        threads, group = threading.active_count(), dist.new_group()
        group.set_timeout(timedelta(seconds=0.2))
        if at.rank < 2:
            with pytest.raises(allsum.RankTimeoutError, match="rank 2 did not arrive"):
                (dist.send, dist.recv)[at.rank](at.own(8), 2, group)
        at.comm.barrier()  # of another job, so that rank 2 is not seen to wait for the others
        dist.destroy_process_group(group)
        assert threading.active_count() == threads

    cpu_ranks.run(body)
