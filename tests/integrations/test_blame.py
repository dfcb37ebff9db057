"""In a 2 × 2 grid of groups, every survivor names the rank at fault as the job numbers it."""

import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import allsum
import allsum.integrations.distributed.group
from allsum.collectives.health import policy
from allsum.integrations.distributed import register
from tests.collectives.worlds import TIMEOUT_SECONDS
from tests.integrations.helpers import assert_equal


def all_reduce(group, peer):
    dist.all_reduce(torch.ones(4), group=group)


def awaited_all_reduce(group, peer):
    dist.all_reduce(torch.ones(4), group=group, async_op=True).wait()


def recv(group, peer):
    dist.recv(torch.ones(4), peer, group)


def swap(group, peer):
    for work in [dist.isend(torch.ones(4), peer, group), dist.irecv(torch.ones(4), peer, group)]:
        work.wait()


def rank_main(rank, folder, pipe, fault, call, warm, ending, timeouts):
    """Ranks 1 and 2 need rank 3. Rank 0 needs only rank 1."""
    register()
    dist.init_process_group("allsum", f"file://{folder}/store", timedelta(seconds=TIMEOUT_SECONDS), 4, rank)
    groups = {pair: dist.new_group(pair) for pair in [(0, 1), (2, 3), (0, 2), (1, 3)]}
    for pair, group in groups.items():
        if rank in pair and warm:
            swap(group, sum(pair) - rank)
    dist.barrier()
    pipe.send("ready")
    pipe.recv()
    if rank == 3:
        pipe.send(time.monotonic())
        os.kill(os.getpid(), fault)
    peer = 3 if rank else 1
    (group := groups[rank, peer]).set_timeout(timedelta(seconds=timeouts[rank]))
    try:
        call(group, peer)
    except allsum.AllsumError as error:
        pipe.send((error, time.monotonic()))
    if ending == "exits":
        os._exit(1)
    if ending == "aborts":
        dist.distributed_c10d._abort_process_group()
    elif ending == "destroys":
        dist.destroy_process_group()
    time.sleep(TIMEOUT_SECONDS)


def errors_in_a_grid(fault, call, warm, ending, timeouts=(20, 20, 20)):
    """Each survivor's error, and how long after the fault it came."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that PyTorch is imported once
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        pipes = []
        for rank in range(4):
            ours, theirs = map(cleanup.enter_context, context.Pipe())
            process = context.Process(
                target=rank_main, args=(rank, folder, theirs, fault, call, warm, ending, timeouts)
            )
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            pipes.append(ours)

        def hear(pipe):
            assert pipe.poll(TIMEOUT_SECONDS)
            return pipe.recv()

        assert list(map(hear, pipes)) == ["ready"] * 4
        for pipe in pipes:
            pipe.send("go")
        *outcomes, fault_at = map(hear, pipes)
    return [(error, at - fault_at) for error, at in outcomes]


def assert_blames_rank_3(outcomes, kind, call):
    for rank, (error, _) in enumerate(outcomes):
        assert (type(error), error.world_ranks, error.ranks) == (kind, [3], [1] if rank else []), error
        assert str(error).startswith("rank 3 ")
        assert str(error).endswith(f"This rank's call is at {__file__}:{call.__code__.co_firstlineno + 1}")
        assert str(error).count("This rank's call") == 1


@pytest.mark.parametrize("ending", ["exits", "destroys", "aborts"])
@pytest.mark.parametrize(
    ("call", "warm"), [(all_reduce, False), (awaited_all_reduce, False), (recv, False), (recv, True)]
)
def test_a_death_is_named_through_a_rank_that_stopped_at_it(call, warm, ending):
    outcomes = errors_in_a_grid(signal.SIGKILL, call, warm, ending)
    assert_blames_rank_3(outcomes, allsum.RankLostError, call)
    assert max(seconds for _, seconds in outcomes) < 10, "it took a timeout"


@pytest.mark.parametrize(("call", "warm"), [(all_reduce, False), (recv, False), (recv, True)])
def test_a_frozen_rank_is_blamed_and_not_the_rank_that_waits_for_it(call, warm):
    outcomes = errors_in_a_grid(signal.SIGSTOP, call, warm, "stays", timeouts=(1, 1.5, 1.5))
    assert_blames_rank_3(outcomes, allsum.RankTimeoutError, call)


def test_the_backends_own_mismatches_number_ranks_as_the_job_does(cpu_ranks):
    def body(at):
        group = dist.new_group([1, 2])
        if at.rank == 1:
            dist.send(at.own(8), 2, group)
        elif at.rank == 2:
            with pytest.raises(allsum.MismatchError, match=r"rank 1 sends 8 .* to rank 2, which") as caught:
                dist.recv(at.own(9), 1, group)
            assert (caught.value.ranks, caught.value.world_ranks) == ([0, 1], [1, 2])
        if at.rank:
            with pytest.raises(allsum.MismatchError, match=r"rank 2: .*sparse \(6,\)") as caught:
                dist.all_reduce(at.own(4 + at.rank).to_sparse(), group=group)
            assert (caught.value.ranks, caught.value.world_ranks) == ([1], [2])

    cpu_ranks.run(body)


def test_a_wait_with_a_timeout_names_the_late_rank_and_the_call_goes_on(cpu_ranks):
    def body(at):
        group, x = dist.new_group([1, 2]), at.own(4)
        if at.rank == 1:
            work = dist.all_reduce(x, group=group, async_op=True)
            with pytest.raises(allsum.RankTimeoutError, match=r"(?s)rank 2 did not .*call is at") as caught:
                work.wait(timedelta(seconds=0.6))
            assert (caught.value.ranks, caught.value.world_ranks) == ([1], [2])
        at.comm.barrier()
        if at.rank:
            (work if at.rank == 1 else dist.all_reduce(x, group=group, async_op=True)).wait()
            assert_equal(x, at.everyones(4)[1:].sum(0))

    cpu_ranks.run(body)


def test_a_long_receive_says_whom_it_waits_for(cpu_ranks):
    def body(at):
        group, store = dist.new_group([1, 2]), dist.group.WORLD.get_group_store()
        if at.rank == 1:
            with (
                mock.patch.object(policy, "NOTICE_SECONDS", 0.1),
                mock.patch.object(logging.getLogger("allsum"), "warning") as warning,
            ):
                warning.side_effect = lambda text, *values: store.set("notice", text % values)
                dist.recv(at.own(4), 2, group)
        elif at.rank == 2:
            assert store.get("notice").endswith(b"for rank 2 in recv from rank 2")
            dist.send(at.own(4), 1, group)
        dist.barrier()

    cpu_ranks.run(body)


def test_the_start_up_of_a_later_communicator_follows_the_chain_of_waits(cpu_ranks):
    """As for GPU tensors, whose communicators open at the first call."""

    def body(at):
        group = dist.new_group()
        bootstrap = group._get_backend(torch.device("cpu")).group._bootstrap
        with bootstrap.join("a sound test", range(3), None) as comm:
            assert comm.all_gather_object(at.rank) == [0, 1, 2]
        group.set_timeout(timedelta(seconds=0.7 + 0.5 * at.rank))
        if at.rank < 2:
            with pytest.raises(allsum.RankTimeoutError, match="rank 2 did not arrive") as caught:
                dist.recv(at.own(4), 2, group) if at.rank else bootstrap.join("a test", [0, 1], None)
            assert caught.value.ranks == [2]
        at.comm.barrier()  # of another job, so rank 2 is not seen to wait

    cpu_ranks.run(body)
