import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import allsum
from allsum.integrations.distributed import communicator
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
    batch = [dist.P2POp(dist.isend, at.own(1000), before, group), dist.P2POp(dist.irecv, x, after, group)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_equal(x, at.values(after, 1000))
    dist.barrier(group)


def transport_of(group, at):
    return communicator(group, at.device).plan("all_reduce", at.own(4)).transport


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


def test_a_group_with_a_device_id_is_ready_for_a_graph_and_so_are_its_parts(gpu_ranks):
    def body(at):
        x, graph = at.own(8), torch.cuda.CUDAGraph()
        groups = [dist.group.WORLD, dist.new_group(), dist.split_group(split_ranks=[[0, 1]])]
        with torch.cuda.graph(graph):
            for group in groups:
                dist.all_reduce(x, group=group)
        graph.replay()
        assert_equal(x, 4 * at.everyones(8).sum(0))
        mesh = dist.init_device_mesh("cuda", (2, 1), mesh_dim_names=("wide", "alone"))  # which splits
        dist.all_reduce(x := at.own(8), group=mesh.get_group("wide"))
        dist.all_reduce(x, group=mesh.get_group("alone"))
        assert_equal(x, at.everyones(8).sum(0))

    gpu_ranks.run(body, bound=True)


def test_a_group_splits(cpu_ranks):
    def body(at):
        members = [1] if at.rank == 1 else [0, 2]
        part = dist.group.WORLD.split_group(members, timedelta(seconds=60), group_name=str(members))
        part.allreduce(x := at.own(8)).wait()
        assert_equal(x, at.everyones(8)[members].sum(0))
        assert communicator(part).world_ranks == members
        part.shutdown()

    cpu_ranks.run(body)


def test_a_group_shrinks(ranks):
    def body(at):
        group = dist.new_group()
        dist.all_reduce(at.own(8), group=group)
        if at.rank:
            group = dist.shrink_group([0], group)
            dist.all_reduce(x := at.own(8), group=group)
            assert_equal(x, at.everyones(8)[1:].sum(0))
            assert communicator(group, at.device).world_ranks == list(range(1, at.size))
        at.comm.barrier()

    ranks.run(body, bound=ranks.device == "cuda")


def test_each_kind_of_device_may_have_its_own_backend(ranks):
    def body(at):
        group = dist.group.WORLD
        assert [group._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")] == ["gloo", "allsum"]
        for device in dict.fromkeys(("cpu", at.device)):
            dist.all_reduce(x := at.own(8).to(device))
            assert_equal(x, at.everyones(8).sum(0).to(device))
        with pytest.raises(ValueError, match="backend for cpu is 'gloo'"):
            communicator()

    ranks.run(body, "cpu:gloo,cuda:allsum")


def test_the_options_of_another_backend_are_refused(cpu_ranks):
    def body(at):
        with pytest.raises(ValueError, match="pg_options is a"):
            dist.new_group(pg_options=dist.ProcessGroupGloo._Options())

    cpu_ranks.run(body)
