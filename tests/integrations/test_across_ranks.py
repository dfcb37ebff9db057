"""The gradients of the ordered products and of the experts, against PyTorch's on one rank."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import allsum
from allsum.integrations import torch as ops
from allsum.kernels.segmented.functions import linear_in


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_gradients(function, grad, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, grad)


def on_ranks(function, device="cpu"):
    """PyTorch runs all backward passes of a GPU on one thread, so its ranks are processes."""
    return allsum.spawn(function, 3, threads=device == "cpu", device=device)


@pytest.mark.parametrize("name", ["linear_all_reduce", "linear_reduce_scatter", "all_gather_linear"])
def test_each_rank_gets_its_part_of_the_gradients(name):
    x, weight, bias, grad = normal(0, 6, 2, 30), normal(1, 9, 30), normal(2, 9), normal(3, 6, 2, 9)
    exact = with_gradients(functional.linear, grad, x, weight, bias)
    # The axis that ranks split, if any, of the result, x, the weight and the bias.
    axes = {"linear_all_reduce": (None, 2, 1, None), "linear_reduce_scatter": (0, 2, 1, None)}.get(name, (2, 0, 0, 0))

    def check(comm):
        def own(tensors):
            return [
                each if axis is None else each.chunk(3, axis)[comm.rank]
                for each, axis in zip(tensors, axes, strict=True)
            ]

        results = with_gradients(
            lambda *parts: getattr(ops, name)(comm, *parts, segments=3), *own([grad, x, weight, bias])
        )
        torch.testing.assert_close(list(results), own(exact), atol=1e-5, rtol=1e-5)
        assert torch.equal(results[0], own([ops.linear(x, weight, bias, segments=3), x, weight, bias])[0])

    on_ranks(check)


def test_the_gradients_of_an_ordered_product_do_not_depend_on_the_threads(monkeypatch):
    inputs, results = (normal(0, 700, 96), normal(1, 700, 600), normal(2, 96, 600), normal(3, 96)), []
    for threads in ("1", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        linear_in.cache_clear()
        results.append(with_gradients(lambda *leaves: ops.linear(*leaves, segments=2), *inputs))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    torch.testing.assert_close(results[0], with_gradients(functional.linear, *inputs), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("where", "max_tokens", "is_weighted"),
    [*itertools.product(["cpu"], [None, 9], [True, False]), pytest.param("cuda", 9, True, marks=pytest.mark.gpus(1))],
)
def test_a_mixture_has_the_gradients_of_the_dense_formula(where, max_tokens, is_weighted):
    tokens, placement = [7, 0, 4], [2, 0, 2, 0, 0]
    ids = torch.randint(-1, 5, (11, 3), generator=torch.Generator().manual_seed(0))
    x, experts, weights, grad = normal(1, 11, 8), normal(2, 5, 6, 8), normal(3, 11, 3), normal(4, 11, 6)

    def dense(x, experts, weights):
        outputs = torch.einsum("tkoi,ti->tko", experts[ids], x) * (ids >= 0)[..., None]
        return (outputs * (weights if is_weighted else 1 + 0 * weights)[..., None]).sum(1)

    exact = with_gradients(dense, grad, x, experts, weights)

    def check(comm):
        own = [expert for expert, rank in enumerate(placement) if rank == comm.rank]

        def part(tensor):
            return tensor.split(tokens)[comm.rank].to(comm.device)

        def sparse(x, experts, *weights):
            rows, route = ops.dispatch(comm, x, part(ids), 5, max_tokens=max_tokens, placement=placement)
            assert not rows[route.offsets[-1] :].any()
            return ops.combine(comm, ops.grouped_linear(rows, experts, route.offsets), route, *weights)

        results = with_gradients(
            sparse, part(grad), part(x), experts[own].to(comm.device), *[part(weights)] * is_weighted
        )
        expected = part(exact[0]), part(exact[1]), exact[2][own].to(comm.device), *[part(exact[3])] * is_weighted
        torch.testing.assert_close(results, expected, atol=1e-5, rtol=1e-5)

    exact = [each.detach() for each in exact]
    on_ranks(check, where)


def test_the_ops_describe_themselves_rightly():
    x, weights, offsets = (
        normal(0, 6, 8).requires_grad_(),
        normal(1, 2, 4, 8).requires_grad_(),
        torch.tensor([0, 2, 5]).int(),
    )
    torch.library.opcheck(torch.ops.allsum.grouped_linear, (x, weights, offsets, 2))
    torch.library.opcheck(torch.ops.allsum.linear, (x, weights[0].detach().requires_grad_(), None, 2))


def test_the_example_gives_a_dead_ranks_experts_to_the_survivors(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "train_experts.py"
    command = [sys.executable, "-m", "allsum", "run", "-n", "3", "--keep-going", example, "--kill-rank", "1"]
    result = subprocess.run([*command, "--folder", tmp_path], capture_output=True, text=True, timeout=240)
    assert "2 ranks go on, with experts [1, 4] from the checkpoint" in result.stdout, result.stderr
    (first, loss), (second, same) = sorted(re.findall(r"of 2: experts (\[.*\]), loss (\S+);", result.stdout))
    assert (first, second, loss) == ("[0, 1, 3]", "[2, 4, 5]", same)
    assert float(loss) < 2  # it starts near 16, and one linear map gets no lower than about 8
