"""Parallel training gives the losses that it gives on Gloo, and those of one process."""

import pytest
import torch
from torch import nn

from tests.integrations.helpers import random

STEPS, BATCH = 4, 12


class Model(nn.Sequential):
    def forward(self, x):
        """Of its own, since torch.compile finds no graph in PyTorch's modules alone."""
        return self[2](self[1](self[0](x)))


def new_model(device):
    torch.manual_seed(0)
    return Model(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 12)).to(device)


def mesh_of(at):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(torch.device(at.device).type, (at.size,))


def with_ddp(model, at):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001, find_unused_parameters=True)


def with_ddp_defaults(model, at):
    return nn.parallel.DistributedDataParallel(model)


def with_ddp_hook(model, at):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    model.register_comm_hook(None, allreduce_hook)
    return model


def with_fsdp2(model, at):
    from torch.distributed.fsdp import fully_shard

    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh_of(at))
    return model


def with_tensor_parallelism(model, at):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    # Rows of the batch are gathered on the way in, and scattered on the way out.
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    return parallelize_module(model, mesh_of(at), plan)


def train(model, device, rank=0, size=1, loss_scale=1):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False), []
    for step in range(STEPS):
        x = random(BATCH, 12, device=device, seed=step % 2).chunk(size)[rank]
        loss = (model(x) - x.flip(1)).square().mean()
        optimizer.zero_grad()
        (loss * loss_scale).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("parallel", [with_ddp, with_ddp_hook, with_fsdp2, with_tensor_parallelism])
def test_losses(ranks, parallel):
    def body(at):
        loss_scale = 1 / at.size if parallel is with_tensor_parallelism else 1  # which sums gradients over the rows
        return train(parallel(new_model(at.device), at), at.device, at.rank, at.size, loss_scale)

    losses, alone = torch.tensor(ranks.run(body)), torch.tensor(train(new_model("cpu"), "cpu"))
    torch.testing.assert_close(losses.mean(0), alone, rtol=1e-5, atol=0)
    assert alone[2] < 0.9 * alone[0]
    if ranks.device == "cpu":
        torch.testing.assert_close(losses, torch.tensor(ranks.run(body, "gloo")), rtol=1e-6, atol=0)


@pytest.mark.parametrize("parallel", [with_ddp_defaults, with_fsdp2, with_tensor_parallelism])
def test_losses_of_a_compiled_model(ranks, parallel):
    def body(at):
        from torch._dynamo.utils import counters

        torch.compiler.reset()
        how = {"backend": "aot_eager"} if at.device == "cpu" else {"options": {"compile_threads": 1}}  # no C++ to build
        model, graphs = torch.compile(parallel(new_model(at.device), at), **how), counters["stats"]["unique_graphs"]
        losses = train(model, at.device, at.rank, at.size, 1 / at.size if parallel is with_tensor_parallelism else 1)
        assert counters["stats"]["unique_graphs"] > graphs
        return losses

    losses, alone = torch.tensor(ranks.run(body, size=2)), torch.tensor(train(new_model("cpu"), "cpu"))
    torch.testing.assert_close(losses.mean(0), alone, rtol=1e-5, atol=0)


def test_ddp_raises_when_a_rank_has_left(cpu_ranks):
    def body(at):
        model = nn.parallel.DistributedDataParallel(new_model("cpu"))
        if at.rank != 1:
            with pytest.raises(RuntimeError, match="rank 1 closed the communicator"):
                model(random(2, 12)).sum().backward()

    cpu_ranks.run(body)


def test_ring_attention_has_gradients(ranks):
    def body(at):
        from allsum.integrations.torch import flash_attention, ring_attention

        whole = [random(1, 2, 24 * at.size, 64, device=at.device, seed=seed, grad=True) for seed in range(3)]
        own = [x.detach().chunk(at.size, 2)[at.rank].requires_grad_() for x in whole]
        ring_attention(at.comm, *own, causal=True).square().sum().backward()
        flash_attention(*whole, causal=True).square().sum().backward()
        for part, x in zip(own, whole, strict=True):
            torch.testing.assert_close(part.grad, x.grad.chunk(at.size, 2)[at.rank], rtol=1e-4, atol=1e-4)

    ranks.run(body)
