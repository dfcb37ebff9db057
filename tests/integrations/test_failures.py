"""No error of a background call is lost, and no failed call lets later ones pair with the wrong calls of peers."""

import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import allsum
from tests.integrations.helpers import assert_equal


def uneven(at):
    return at.own(6 + at.rank)


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)
    return work


def coalesced(at, group):
    with dist._coalescing_manager(group, async_ops=True) as manager:
        dist.all_reduce(at.own(4), group=group)
        dist.all_reduce(uneven(at), group=group)
    return manager


def in_a_callback(call):
    """The first call cannot end until rank 0 has added its callback, which therefore runs in the background."""

    def start(at, group):
        store = group.get_group_store()
        if at.rank:
            store.wait(["chained"])
        work = dist.all_reduce(at.own(4), group=group, async_op=True)
        if at.rank:
            return call(at, group, True)
        work.get_future().then(lambda _: call(at, group, False))
        store.set("chained", "")

    return start


UNAWAITED = {
    "dropped": lambda at, group: dist.all_reduce(uneven(at), group=group, async_op=True),
    "polled": lambda at, group: poll(dist.all_reduce(uneven(at), group=group, async_op=True)),
    "future": lambda at, group: dist.all_reduce(uneven(at), group=group, async_op=True).get_future().then(id),
    "functional": lambda at, group: functional.all_reduce(uneven(at), "sum", group),
    "coalesced": coalesced,
    "callback": in_a_callback(lambda at, group, later: dist.all_reduce(uneven(at), group=group, async_op=later)),
}


@pytest.mark.parametrize("way", UNAWAITED)
def test_destroying_a_group_raises_what_nobody_awaited(cpu_ranks, way):
    start = UNAWAITED[way]

    def body(at):
        start(at, group := dist.new_group())
        with pytest.raises(allsum.MismatchError, match="nobody called wait"):
            dist.destroy_process_group(group)

    cpu_ranks.run(body)


def test_destroying_a_group_raises_what_nobody_awaited_on_a_gpu(gpu_ranks):
    def body(at):
        dist.all_reduce(uneven(at), group=(group := dist.new_group()), async_op=True)
        with pytest.raises(allsum.MismatchError):
            dist.destroy_process_group(group)

    gpu_ranks.run(body)


def test_a_work_tells_its_failure_once_the_host_has_waited(ranks):
    def body(at):
        with pytest.raises(allsum.MismatchError):
            (work := dist.all_reduce(uneven(at), async_op=True)).wait(timedelta(seconds=60))
        assert not work.is_success()
        with pytest.raises(allsum.MismatchError):
            work.result()

    ranks.run(body)


@pytest.mark.parametrize("way", ["exception", "later work", "later call", "abort"])
def test_an_error_that_was_seen_or_given_up_is_not_raised_again(cpu_ranks, way):
    def body(at):
        group = dist.new_group()
        first, second = (dist.all_reduce(uneven(at), group=group, async_op=True) for _ in range(2))
        poll(second)
        if way == "exception":
            assert isinstance(first.exception(), allsum.MismatchError)
        elif way == "abort":
            group.abort()
        else:
            with pytest.raises(allsum.MismatchError, match="an earlier call ended") as caught:
                second.wait() if way == "later work" else dist.all_reduce(at.own(4), group=group)
            assert caught.value.ranks == [1, 2]
        dist.destroy_process_group(group)

    cpu_ranks.run(body)


def test_a_group_is_destroyed_while_the_error_of_a_future_is_handled(cpu_ranks):
    def body(at):
        group = dist.new_group()
        future = dist.all_reduce(uneven(at), group=group, async_op=True).get_future().then(lambda done: done.value())
        try:
            future.wait()
        except RuntimeError:
            dist.destroy_process_group(group)
            return True

    assert all(cpu_ranks.run(body))


def test_a_call_refused_in_the_background_ends_the_group_on_every_rank(cpu_ranks):
    def body(at):
        inputs = [torch.ones(1).expand(4) if at.rank == 1 else torch.ones(4), torch.full((4,), 100.0)]
        first, second = (dist.all_reduce(x, async_op=True) for x in inputs)
        with pytest.raises(allsum.AllsumError, match=r"an earlier call ended .* ValueError"):
            second.wait()
        with pytest.raises(ValueError if at.rank == 1 else allsum.RankLostError, match=r"repeat|rank 1 failed"):
            first.wait()
        assert [x.tolist() for x in inputs] == [[1] * 4, [100] * 4]

    cpu_ranks.run(body)


def test_a_coalesced_call_refused_half_way_ends_the_group(ranks):
    def body(at):
        group, second = dist.new_group(), at.own(1).expand(4) if at.rank == 1 else at.own(4)
        with pytest.raises(ValueError if at.rank == 1 else allsum.RankLostError):  # noqa: PT012
            with dist._coalescing_manager(group):
                dist.all_reduce(at.own(4), group=group)
                dist.all_reduce(second, group=group)
            dist.barrier(group)  # where a GPU's error shows
        with pytest.raises(allsum.AllsumError):
            dist.all_reduce(at.own(4), group=group)
        dist.barrier()

    ranks.run(body)


def test_an_output_that_cannot_be_filled_is_refused_before_any_rank_is_called(ranks):
    def body(at):
        bad, good = at.own(1).expand(4), [at.poisoned(4) for _ in range(at.size)]
        for call in [
            lambda: dist.all_gather([*good[1:], bad], at.own(4)),
            lambda: dist.all_to_all([*good[1:], bad], list(at.own(at.size, 4))),
            lambda: dist.gather(at.own(4), [*good[1:], bad], 1),
            lambda: dist.scatter(bad, None, 0),
            lambda: dist.broadcast(bad, 0),
            lambda: dist.reduce_scatter(bad, good),
        ] * (at.rank == 1):
            with pytest.raises(ValueError, match="repeat elements"):
                call()
        dist.all_gather(good, at.own(4))
        assert_equal(good, list(at.everyones(4)))

    ranks.run(body)


def test_a_wrong_message_that_nobody_awaits_is_raised_though_another_was_seen(cpu_ranks):
    def body(at):
        group = dist.new_group()
        if at.rank == 0:
            for _ in range(3):
                dist.send(at.own(8), 1, group)
        elif at.rank == 1:
            seen, *_ = (poll(dist.irecv(at.own(length), 0, group)) for length in (9, 10, 11))
            assert seen.exception()
            with pytest.raises(allsum.MismatchError, match=r"(?s)expects 10 .* expects 11 "):
                dist.destroy_process_group(group)

    cpu_ranks.run(body)


def test_a_send_that_nobody_awaits_to_a_rank_that_left_is_raised(cpu_ranks):
    def body(at):
        group = dist.new_group()
        if at.rank == 0:
            dist.isend(at.own(8), 1, group)
            with pytest.raises(allsum.RankLostError, match="rank 1 closed"):
                dist.destroy_process_group(group)

    cpu_ranks.run(body)


def test_a_send_refused_in_the_background_is_not_replaced_by_the_next(cpu_ranks):
    def body(at):
        if at.rank == 0:
            works = [dist.isend(freed := at.own(8), 1), dist.isend(2 * at.own(8), 1)]
            freed.untyped_storage().resize_(0)
        dist.barrier()
        if at.rank == 0:
            with pytest.raises(TypeError, match="no memory"):
                works[0].wait()
        elif at.rank == 1:
            with pytest.raises(allsum.RankLostError, match="TypeError"):
                dist.recv(at.poisoned(8), 0)
        dist.barrier()

    cpu_ranks.run(body)


def test_gpu_transfers_that_were_dropped_are_not_replaced_by_the_next(gpu_ranks):
    def body(at):
        group, x = dist.new_group(), at.own(8)
        (dist.recv if at.rank else dist.send)(x, 1 - at.rank, group)
        dist.barrier(group)
        dist.barrier()
        if at.rank:
            with pytest.raises(ValueError, match="two arrays overlap"):
                dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 0, group)] * 2)
            with pytest.raises(allsum.AllsumError, match="ended this group's GPU transfers with rank 0"):
                dist.irecv(x, 0, group)
        dist.barrier()
        group.abort()

    gpu_ranks.run(body)


def test_a_refused_batch_leaves_later_all_reduces_working(ranks):
    def body(at):
        after = (at.rank + 1) % at.size
        with pytest.raises(ValueError, match="repeat elements"):
            dist.batch_isend_irecv([dist.P2POp(call, at.own(1).expand(4), after) for call in (dist.irecv, dist.isend)])
        dist.all_reduce(x := at.own(4))
        assert_equal(x, at.everyones(4).sum(0))

    ranks.run(body)


NEVER_AWAITED = """
import sys, torch, torch.distributed as dist
dist.init_process_group("allsum")
dist.all_reduce(torch.ones(4 + dist.get_rank(), device=sys.argv[1]), async_op=True)
"""


def test_a_rank_that_exits_without_awaiting_a_failed_call_prints_it_and_fails(tmp_path, device):
    (script := tmp_path / "script.py").write_text(NEVER_AWAITED)
    command = [sys.executable, "-m", "allsum", "run", "-n", "2", script, device]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1, result.stderr
    assert "MismatchError: ranks disagree" in result.stderr
