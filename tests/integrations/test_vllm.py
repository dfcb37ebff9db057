import pytest
import torch
import torch.distributed as dist

from allsum.integrations.vllm import CustomAllreduce
from tests.integrations.helpers import assert_equal


def test_it_gathers_and_scatters_within_its_limits(ranks):
    def body(at):
        limits = {"max_all_gather_size": 64, "max_reduce_scatter_size": 16 * at.size}
        ours = CustomAllreduce(
            dist.group.WORLD, at.device, **limits, symm_mem_enabled=False, register_graph_buffers=True
        )
        assert_equal(ours.custom_all_gather(at.own(2, 8)), at.everyones(2, 8).flatten(0, 1))
        assert_equal(ours.custom_reduce_scatter(at.own(at.size, 4)), at.everyones(at.size, 4).sum(0)[at.rank, None])
        declined = at.own(at.size, 5), at.own(at.size + 1)
        assert [ours.custom_all_gather(at.own(17)), *map(ours.custom_reduce_scatter, declined)] == [None] * 3
        ours.close()

    ranks.run(body, "gloo")


def test_it_sums_what_it_accepts_and_declines_the_rest(ranks):
    @torch.inference_mode()
    def body(at):
        reducer = CustomAllreduce(group=dist.group.WORLD, device=at.device, max_size=4096)
        assert not reducer.disabled
        for x, expected in [
            (at.own(8, 16, dtype=torch.bfloat16), at.everyones(8, 16, dtype=torch.bfloat16).sum(0)),
            (at.own(7, 3).T, at.everyones(7, 3).sum(0).T),
        ]:
            before = x.clone()
            assert reducer.should_custom_ar(x)
            assert_equal((reducer.custom_all_reduce(x), x), (expected, before))
        for x in (at.own(1024), at.own(4, dtype=torch.int32), torch.ones(4, device="meta")):
            assert not reducer.should_custom_ar(x)
            assert reducer.custom_all_reduce(x) is None
        reducer.close()
        reducer.close()
        assert reducer.custom_all_reduce(at.own(4)) is None

    ranks.run(body, "gloo")


def test_a_captured_call_sums_new_inputs(gpu_ranks):
    def body(at):
        reducer, graph = CustomAllreduce(dist.group.WORLD, torch.device(at.device).index), torch.cuda.CUDAGraph()
        x = at.own(8, 16, dtype=torch.bfloat16)
        with reducer.capture():
            reducer.custom_all_reduce(x * 2)
            with torch.cuda.graph(graph):
                total = reducer.custom_all_reduce(x * 2)
        for scale in (1, 2):
            x.copy_(scale * at.own(8, 16))
            graph.replay()
            assert_equal(total.float(), 2 * scale * at.everyones(8, 16).sum(0))
        reducer.close()

    gpu_ranks.run(body, "gloo")


@pytest.mark.parametrize("size", [1, 2])
def test_it_is_disabled_on_every_rank_when_alone_or_when_one_has_no_gpu(cpu_ranks, size):
    def body(at):
        reducer = CustomAllreduce(None, "cuda:99" if at.rank else "cpu")
        return reducer.disabled, reducer.custom_all_reduce(at.own(4))

    assert cpu_ranks.run(body, "gloo", size) == [(True, None)] * size
