import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import allsum
from allsum.integrations.vllm import CustomAllreduce
from tests.integrations.helpers import assert_equal

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def as_two_machines(at, **variables):
    """The last rank is a node of its own, which the others reach over loopback."""
    node = str(int(at.rank == at.size - 1))
    return mock.patch.dict(os.environ, GROUP_RANK=node, **ON_LOOPBACK, **variables)


def exercise(at, group):
    dist.all_reduce(x := at.own(1000), group=group, async_op=True).wait()
    assert_equal(x, at.everyones(1000).sum(0))
    after, before = (at.rank + 1) % at.size, (at.rank - 1) % at.size
    for work in [dist.isend(at.own(1000), after, group), dist.irecv(x, before, group)]:
        work.wait()
    assert_equal(x, at.values(before, 1000))
    dist.barrier(group)


def transport_of(group, at):
    comm = group._queue(x := at.own(4)).ready()
    return comm.plan("all_reduce", x).transport


def test_a_group_spans_machines(ranks):
    def body(at):
        with as_two_machines(at):
            exercise(at, group := dist.new_group())
            assert CustomAllreduce(group, at.device).disabled
        return transport_of(group, at)

    assert set(ranks.run(body)) == {"gloo" if ranks.device == "cpu" else "nccl"}


@pytest.mark.parametrize(("forced", "used"), [("gloo", "gloo"), ("ipc", "shm"), ("nccl", "shm")])
def test_a_forced_transport_serves_its_own_kind_of_device(cpu_ranks, forced, used):
    def body(at):
        with mock.patch.dict(os.environ, ALLSUM_TRANSPORT=forced):
            exercise(at, group := dist.new_group())
        return transport_of(group, at)

    assert set(cpu_ranks.run(body)) == {used}


def test_shared_memory_cannot_be_forced_across_machines(cpu_ranks):
    def body(at):
        with as_two_machines(at, ALLSUM_TRANSPORT="shm"), pytest.raises(ValueError, match="cannot leave a machine"):
            dist.new_group()

    cpu_ranks.run(body)


def test_a_rank_that_does_not_join_is_named(cpu_ranks):
    def body(at):
        if at.rank != 1:
            with pytest.raises(allsum.RankTimeoutError, match="rank 1 did not start") as caught:
                dist.new_group(timeout=timedelta(seconds=0.2))
            assert 1 in caught.value.ranks

    cpu_ranks.run(body)


def test_a_store_serves_one_default_group_after_another(cpu_ranks):
    def body(at):
        store = dist.group.WORLD.get_group_store()
        for _ in range(2):
            dist.destroy_process_group()
            dist.init_process_group("allsum", store=store, rank=at.rank, world_size=at.size)
            exercise(at, None)

    cpu_ranks.run(body)


def test_device_id_is_accepted(gpu_ranks):
    def body(at):
        dist.all_reduce(x := at.own(8), group=dist.new_group(device_id=torch.device(at.device)))
        assert_equal(x, at.everyones(8).sum(0))

    gpu_ranks.run(body)
