"""What PyTorch builds on its dispatcher and on `c10d::Backend` works as it does for its own backends."""

import json
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import allsum
from allsum.integrations.distributed import check_same, communicator, stats
from tests.integrations.helpers import assert_equal

c10d = torch._C._distributed_c10d


def test_meta_and_fake_tensors_reach_no_rank(cpu_ranks):
    def body(at):
        if at.rank == 0:
            dist.all_reduce(torch.ones(2, device="meta"))
            with torch._subclasses.FakeTensorMode():
                dist.all_reduce(torch.ones(2))
        dist.all_reduce(x := at.own(4))
        assert_equal(x, at.everyones(4).sum(0))

    cpu_ranks.run(body)


def test_the_profiler_and_comm_debug_mode_see_each_call(ranks):
    def body(at):
        from torch.distributed.tensor.debug import CommDebugMode

        def calls():
            dist.all_reduce(x := at.own(6))
            dist.broadcast(x, 0, async_op=True).wait()

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            calls()
        spans = [(event.name, event.input_shapes) for event in profile.events() if event.name.startswith("allsum:")]
        assert spans == [("allsum:all_reduce", [[6]]), ("allsum:broadcast", [[6]])]
        assert [event.name for event in profile.events()].count("record_param_comms") == 2
        with CommDebugMode() as mode:
            calls()
        assert mode.get_total_counts() == 2

    ranks.run(body)


def test_collectives_are_numbered(cpu_ranks):
    def body(at):
        assert dist.group.WORLD._get_sequence_number_for_group() == 0
        dist.all_reduce(at.own(4))
        dist.barrier()
        assert dist.group.WORLD._get_sequence_number_for_group() == 2

    cpu_ranks.run(body)


@pytest.mark.skipif(not hasattr(c10d, "FlightRecorderHook"), reason="before 2.14, only PyTorch's own backends have it")
def test_the_flight_recorder_has_each_call(cpu_ranks):
    def body(at):
        dist.all_reduce(at.own(7, 3))
        assert json.loads(c10d._dump_fr_trace_json())["entries"][-1]["input_sizes"] == [[7, 3]]

    cpu_ranks.run(body)


def test_any_collective_may_be_inside_a_compiled_function(ranks):
    def step(x, group):
        dist.barrier()
        dist.all_reduce(x, async_op=True).wait()
        dist.broadcast(y := x + dist.get_rank(), 1)
        return functional.all_reduce(y, "sum", group) + 1

    def body(at):
        torch.compiler.reset()
        result = torch.compile(step, backend="aot_eager")(at.own(4), dist.group.WORLD)
        assert_equal(result, (at.everyones(4).sum(0) + 1) * at.size + 1)

    ranks.run(body)


def test_inductor_buckets_all_gathers(cpu_ranks):
    def body(at):
        def gather_both(*shards):
            return [functional.wait_tensor(x) for x in [gather(x, 0, dist.group.WORLD) for x in shards]]

        gather = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor
        compiled = torch.compile(
            gather_both, fullgraph=True, options={"bucket_all_gathers_fx": "all", "compile_threads": 1}
        )
        assert_equal(compiled(at.own(4), at.own(6)), [at.everyones(length).flatten() for length in (4, 6)])
        assert dist.group.WORLD._get_sequence_number_for_group() == 1

    cpu_ranks.run(body, size=2)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_may_have_a_timeout_of_its_own(ranks, async_op):
    def body(at):
        group, options, x = dist.new_group(), dist.AllreduceOptions(), at.own(4)
        options.timeout, options.asyncOp = timedelta(seconds=60), async_op
        group.allreduce([x], options).wait()
        assert_equal(x, at.everyones(4).sum(0))
        dist.barrier(group)
        options.timeout = timedelta(seconds=0.5)
        if at.rank == 0:
            with pytest.raises(allsum.RankTimeoutError, match=r"rank 1 did not arrive within 0\.5 s"):  # noqa: PT012
                group.allreduce([x], options).wait()
                dist.barrier(group)  # where a GPU's error shows
            assert group._get_backend(x.device).get_error() == c10d.ErrorType.TIMEOUT
        at.comm.barrier()

    ranks.run(body, size=2)


def test_the_short_forms_of_a_groups_methods(cpu_ranks):
    def body(at):
        group, everyones = dist.group.WORLD, at.everyones(at.size)
        group.reduce(x := at.own(at.size), 1, timeout=timedelta(seconds=60)).wait()
        assert_equal(x, everyones.sum(0) if at.rank == 1 else everyones[at.rank])
        rows = [at.poisoned(at.size) for _ in range(at.size)]
        group.gather(rows if at.rank == 0 else [], at.own(at.size), 0).wait()
        group.scatter(x := at.poisoned(at.size), rows[::-1] if at.rank == 0 else [], 0).wait()
        assert_equal(x, everyones[-1 - at.rank])
        group.alltoall_base(x, at.own(at.size), [], []).wait()
        assert_equal(x, everyones[:, at.rank])

    cpu_ranks.run(body)


def test_a_groups_own_shared_arrays_take_the_direct_path(ranks):
    def body(at):
        comm, length = communicator(device=at.device), 1 << 20
        dist.all_reduce(x := comm.empty(length, torch.float32).copy_(at.own(length)))
        assert_equal(x, at.everyones(length).sum(0))
        assert comm.plan("all_reduce", x, out=x).algorithm == "direct"

    ranks.run(body)


def test_peers_read_the_tensors_of_a_registered_pool_where_they_lie(gpu_ranks):
    def body(at):
        backend, comm = dist.group.WORLD._get_backend(torch.device(at.device)), communicator(device=at.device)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(backend.mem_allocator)):
            _, x = (torch.empty(1 << 20, device=at.device) for _ in range(2))
        backend.register_mem_pool(pool)
        assert comm.plan("all_reduce", x, out=x).algorithm == "direct"
        dist.all_reduce(x.copy_(at.own(1 << 20)))
        assert_equal(x, at.everyones(1 << 20).sum(0))
        backend.deregister_mem_pool(pool)
        assert comm.plan("all_reduce", x, out=x).algorithm != "direct"

    gpu_ranks.run(body)


def test_a_group_has_statistics_and_compares_replicas(ranks):
    def body(at):
        dist.all_reduce(x := at.own(8), async_op=True).wait()
        dist.barrier()
        assert (stats().calls["all_reduce"], stats().bytes["all_reduce"]) == (1, 32)
        check_same({"sum": x})
        with pytest.raises(allsum.MismatchError, match="own"):
            check_same({"sum": x, "own": at.own(8)})

    ranks.run(body)
