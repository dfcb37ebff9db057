"""The matrix products, on one rank and across ranks, and their gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from allsum import kernels
from allsum.collectives.communicator import Communicator
from allsum.integrations.torch.library import gradient, op

Gradients = Sequence[Tensor | None]


def _product(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


@op(_product, cast="narrow", operands=2)
def gemm(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    return kernels.gemm(a, b, alpha=alpha)


@op(_product, cast="narrow", operands=2)
def gemm_batched(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    return kernels.gemm_batched(a, b, alpha=alpha)


@gradient(gemm, saves=lambda inputs, output: (*inputs, inputs[0].requires_grad, inputs[1].requires_grad))
@gradient(gemm_batched, saves=lambda inputs, output: (*inputs, inputs[0].requires_grad, inputs[1].requires_grad))
def _(grad: Tensor, a: Tensor, b: Tensor, alpha: float, needs_a: bool, needs_b: bool) -> Gradients:
    product = gemm if a.ndim == 2 else gemm_batched
    return product(grad, b.mT, alpha) if needs_a else None, product(a.mT, grad, alpha) if needs_b else None


@op(lambda x, weight, *_: _product(x, weight.T), cast="narrow", operands=3)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, segments: int | None = None) -> Tensor:
    return kernels.linear(x, weight, bias, segments=segments)


def _needs(*inputs: Tensor | None) -> list[bool]:
    return [x is not None and x.requires_grad for x in inputs]


@gradient(linear, saves=lambda inputs, output: (*inputs[:2], _needs(*inputs[:3]), inputs[3] and 1))
def _linear_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool], segments: int | None
) -> Gradients:
    """With `segments`, every sum has a fixed order."""
    grad_rows, x_rows = (torch.atleast_2d(each).flatten(0, -2) for each in (grad, x))
    dx = linear(grad, weight.T, None, segments) if needs[0] else None
    if segments is None:
        return dx, gemm(grad_rows.T, x_rows) if needs[1] else None, grad_rows.sum(0) if needs[2] else None
    return (
        dx,
        linear(grad_rows.T, x_rows.T, None, segments) if needs[1] else None,
        linear(grad.new_ones(len(grad_rows)), grad_rows.T, None, segments) if needs[2] else None,
    )


@op(lambda x, weights, *_: _product(x, weights.mT), cast="narrow", operands=2)
def grouped_linear(x: Tensor, weights: Tensor, offsets: Tensor, segments: int = 1) -> Tensor:
    """Rows past the last offset are zeros."""
    out = x.new_zeros(*x.shape[:1], *weights.shape[1:2])
    return kernels.grouped_linear(x, weights, offsets, segments=segments, out=out)


@op(lambda grad_out, x, offsets: x.new_empty((offsets.shape[0] - 1, grad_out.shape[1], x.shape[1])))
def _grouped_linear_backward(grad_out: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    dweights = x.new_empty((len(offsets) - 1, grad_out.shape[1], x.shape[1]))
    for out, (first, end) in zip(dweights, itertools.pairwise(offsets.tolist()), strict=True):
        kernels.linear(grad_out[first:end].T, x[first:end].T, segments=1, out=out)
    return dweights


@gradient(grouped_linear, saves=lambda inputs, output: (*inputs[:3], _needs(*inputs[:2])))
def _(grad: Tensor, x: Tensor, weights: Tensor, offsets: Tensor, needs: list[bool]) -> Gradients:
    return (
        grouped_linear(grad, weights.mT, offsets) if needs[0] else None,
        _grouped_linear_backward(grad, x, offsets) if needs[1] else None,
    )


class _AcrossRanks(torch.autograd.Function):
    """What every rank holds a copy of has the whole gradient on each: the bias of a sum, and an all-reduce's result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, comm: Communicator, name: str, segments: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.comm, ctx.name = comm, name
        return getattr(comm, name)(x, weight, bias, segments=segments)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weight), comm, gathers = ctx.saved_tensors, ctx.comm, ctx.name == "all_gather_linear"
        if ctx.name == "linear_reduce_scatter":
            grad = comm.all_gather(grad)
        dx, *others = _linear_gradients(grad, comm.all_gather(x) if gathers else x, weight, ctx.needs_input_grad, 1)
        return comm.reduce_scatter(dx) if gathers and dx is not None else dx, *others, None, None, None


@torch.compiler.disable
def _across_ranks(comm: Communicator, name: str, segments: Any, *tensors: Any) -> Tensor:
    if torch.is_autocast_enabled(device := tensors[0].device.type):
        tensors = tuple(x if x is None else x.to(torch.get_autocast_dtype(device)) for x in tensors)
    return _AcrossRanks.apply(*tensors, comm, name, segments)


def linear_all_reduce(
    comm: Communicator, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, segments: int | Sequence[int]
) -> Tensor:
    """`comm.linear_all_reduce`, with gradients. All ranks go on to compute one loss, so backward sends nothing."""
    return _across_ranks(comm, "linear_all_reduce", segments, x, weight, bias)


def linear_reduce_scatter(
    comm: Communicator, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, segments: int | Sequence[int]
) -> Tensor:
    """`comm.linear_reduce_scatter`, with gradients. Every rank must run the backward pass too."""
    return _across_ranks(comm, "linear_reduce_scatter", segments, x, weight, bias)


def all_gather_linear(
    comm: Communicator, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, segments: int = 1
) -> Tensor:
    """`comm.all_gather_linear`, with gradients. Every rank must run the backward pass too."""
    return _across_ranks(comm, "all_gather_linear", segments, x, weight, bias)
