"""Which shapes may differ between ranks, and which kinds of tensor the backend refuses."""

import pytest
import torch
import torch.distributed as dist

import allsum
from tests.integrations.helpers import assert_equal

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def shaped(values, form):
    """A copy with the same elements in C order. Each form has its own shape and strides."""
    count = values.numel()
    layouts = [(count,), (1,)], [(2, count // 2), (1, 2)], [(count // 2, 2), (2, 1)], [(count,), (2,)]
    x = values.new_empty_strided(*layouts[form % len(layouts)])
    return x.copy_(values.reshape(x.shape))


@pytest.mark.parametrize("async_op", [False, True])
def test_broadcast_goes_by_the_number_of_elements(ranks, async_op):
    def body(at):
        for shift in range(4):
            work = dist.broadcast(x := shaped(at.own(6), at.rank + shift), 1, async_op=async_op)
            assert work.wait() if async_op else work is None
            assert_equal(x.flatten(), at.values(1, 6))
        dist.broadcast(x := at.poisoned(2, 3) if at.rank else at.own(3).expand(2, 3), 0)
        assert_equal(x, at.values(0, 3).expand(2, 3))
        dist.broadcast(x := at.own(*[1] * at.rank), 1)
        assert x.item() == at.values(1, 1).item()

    ranks.run(body)


def test_calls_that_split_or_join_go_by_the_number_of_elements(ranks):
    def body(at):
        rank, size, everyones = at.rank, at.size, at.everyones(at.size, 6)
        rows, blank = [shaped(row, rank + peer) for peer, row in enumerate(everyones[rank])], at.poisoned(6)

        def check(call, count, expected):
            outputs = [shaped(blank, rank + peer + 1) for peer in range(count)]
            call(outputs)
            assert_equal([output.flatten() for output in outputs], list(expected))

        check(lambda outs: dist.all_gather(outs, rows[0]), size, everyones[:, 0])
        check(lambda outs: dist.all_to_all(outs, rows), size, everyones[:, rank])
        check(lambda outs: dist.gather(rows[0], outs or None, 0), size * (rank == 0), everyones[: size * (not rank), 0])
        check(lambda outs: dist.scatter(*outs, None if rank else rows, 0), 1, [everyones[0, rank]])
        check(lambda outs: dist.reduce_scatter(*outs, rows), 1, [everyones.sum(0)[rank]])
        check(lambda outs: reduce_scatter_single(*outs, shaped(everyones[rank], rank)), 1, [everyones.sum(0)[rank]])
        all_gather_single(out := shaped(at.poisoned(size, 6), rank + 1), rows[0])
        assert_equal(out.flatten(), everyones[:, 0].flatten())
        dist.all_to_all_single(out := at.poisoned(size, 6), everyones[rank].view((size, 2, 3) if rank else -1))
        assert_equal(out, everyones[:, rank])
        dist.all_gather(outs := [at.poisoned(2, peer) for peer in range(size)], at.own(2, rank))
        assert_equal(outs, [at.values(peer, 2, peer) for peer in range(size)])

    ranks.run(body)


def test_reductions_ignore_strides_and_axes_of_length_one(ranks):
    def body(at):
        for x in [
            at.own(2, 3).T.contiguous().T if at.rank else at.own(2, 3),
            at.own(6).view((6,) + (1,) * at.rank),
            at.own(1).view((1,) * at.rank),
            at.own(0, 2 + at.rank),
        ]:
            total = at.everyones(x.numel()).sum(0)
            dist.reduce(reduced := x.clone(), 0)
            dist.all_reduce(x)
            assert_equal(x.flatten(), total)
            assert at.rank or torch.equal(reduced, x)

    ranks.run(body)


@pytest.mark.parametrize("form", ["transposed", "reshaped", "sparse"])
def test_a_reduction_of_two_shapes_is_an_error(cpu_ranks, form):
    def body(at):
        dist.all_reduce(x := at.own(2, 3))  # a call on the same memory, which must not serve for the next
        x = (x.T if form == "transposed" else x.view(3, 2)) if at.rank == 1 else x
        with pytest.raises(allsum.MismatchError, match=r"\(3, 2\)") as caught:
            dist.all_reduce(x.to_sparse() if form == "sparse" else x)
        assert caught.value.ranks == [1]

    cpu_ranks.run(body)


def test_pytorchs_own_code_on_uneven_shards_and_inputs(cpu_ranks):
    def body(at):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (at.size,))
        for shape in [(5, 4), (2, 7)]:  # the second leaves a rank no rows
            rows = distribute_tensor(at.own(*shape), mesh, [Shard(0)])
            whole = at.values(0, *shape)
            assert_equal(rows.redistribute(mesh, [Shard(1)]).full_tensor(), whole)
            assert_equal(rows.sum(0).redistribute(mesh, [Shard(0)]).full_tensor(), whole.sum(0))
            assert_equal(rows.sum().redistribute(mesh, [Replicate()]).to_local(), whole.sum())

        sharded = fully_shard(torch.nn.Linear(5, 2, bias=False), mesh=mesh)
        sharded(torch.ones(1, 5)).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(sharded.parameters(), 100)
        assert norm.full_tensor().item() == pytest.approx(10**0.5)

        replicated = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 2))
        with replicated.join():
            for _ in range(1 + at.rank):
                replicated(at.own(1 + at.rank, 5)).sum().backward()
        return replicated.module.weight.tolist()

    first, *others = cpu_ranks.run(body)
    assert others == [first] * len(others)


def test_tensors_that_are_not_dense_are_refused_at_once_by_name(cpu_ranks):
    def body(at):
        x, group = at.own(4, 4), dist.group.WORLD
        for kind, bad in {
            "a quantized": torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
            "a nested": torch.nested.nested_tensor([x, x]),
            "a tensor of layout torch.sparse_csr": x.to_sparse_csr(),
        }.items():
            for call in [
                dist.all_reduce,
                lambda bad: dist.broadcast(bad, 0, async_op=True),
                lambda bad: group.reduce_scatter([x], [[bad] * at.size], dist.ReduceScatterOptions()),
                lambda bad: dist.isend(bad, 0),
            ]:
                # PyTorch's dispatcher refuses some before any backend sees them, and from 2.14 so does its recorder.
                theirs = "Could not run 'c10d::|NestedTensorImpl doesn't support sizes"
                with pytest.raises((TypeError, RuntimeError), match=f"tensor is {kind}|{theirs}"):
                    call(bad)
        dist.all_reduce(x)
        assert_equal(x, at.everyones(4, 4).sum(0))

    cpu_ranks.run(body)


def test_the_smaller_tensor_may_be_any_part_of_the_larger(ranks):
    def body(at):
        for start in (0, 1, 4 * at.rank):
            whole = at.poisoned(4 * at.size)
            dist.group.WORLD._allgather_base(whole, whole[start : start + 4].copy_(at.own(4))).wait()
            assert_equal(whole, at.everyones(4).flatten())
            whole = at.own(4 * at.size)
            dist.group.WORLD._reduce_scatter_base(part := whole[start : start + 4], whole).wait()
            assert_equal(part, at.everyones(4 * at.size).sum(0).chunk(at.size)[at.rank])

    ranks.run(body)
