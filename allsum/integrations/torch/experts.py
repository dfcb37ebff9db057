"""`dispatch` and `combine` with gradients. Each is the other's backward pass, which every rank must run too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from allsum.collectives.communicator import Communicator
from allsum.collectives.ops.experts import Route, as_placement


@dataclass(frozen=True)
class _Routing:
    comm: Communicator
    expert_ids: Tensor
    num_experts: int
    max_tokens: int | None
    placement: Sequence[int] | None

    def dispatch(self, x: Any) -> tuple[Any, Route]:
        """Spare rows are zeros, since a product with whatever they held could put NaN into a gradient."""
        options: dict[str, Any] = {"max_tokens": self.max_tokens, "placement": self.placement}
        rows, route = self.comm.dispatch(x, self.expert_ids, self.num_experts, **options)
        for part in rows if isinstance(rows, tuple) else [rows]:
            part[route.offsets[-1] :].zero_()
        return rows, route

    def by_entry(self) -> "_Routing":
        """With each entry as a token of its own. Rows get the same places."""
        most = self.max_tokens and self.max_tokens * self.expert_ids.shape[1]
        return _Routing(self.comm, self.expert_ids.reshape(-1, 1), self.num_experts, most, self.placement)


@dataclass(frozen=True, eq=False)
class _RememberedRoute(Route):
    routing: _Routing = field(repr=False)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: _Routing) -> tuple[Tensor, Route]:
        rows, ctx.route = routing.dispatch(x)
        ctx.comm = routing.comm
        return rows, ctx.route

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor, None]:
        return ctx.comm.combine(grad, ctx.route), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, weights: Any, comm: Communicator, route: _RememberedRoute) -> Tensor:
        ctx.save_for_backward(None if weights is None else outputs, weights)
        ctx.routing = route.routing
        return comm.combine(outputs, route, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (outputs, weights), routing = ctx.saved_tensors, ctx.routing
        rows, _ = routing.dispatch(grad)
        if weights is None:
            return rows, None, None, None
        factors, entries = routing.by_entry().dispatch(weights.reshape(-1, 1))
        dweights = routing.comm.combine((rows.float() * outputs).sum(1, keepdim=True), entries)
        return (rows * factors).to(rows.dtype), dweights.reshape(weights.shape), None, None


@torch.compiler.disable
def dispatch(
    comm: Communicator,
    x: Any,
    expert_ids: Tensor,
    num_experts: int,
    *,
    max_tokens: int | None = None,
    placement: Sequence[int] | None = None,
) -> tuple[Any, Route]:
    """`comm.dispatch`, with a gradient for `x`. A pair of values and scales has none."""
    routing = _Routing(comm, torch.as_tensor(expert_ids).clone(), num_experts, max_tokens, as_placement(placement))
    rows, route = _Dispatch.apply(x, routing) if isinstance(x, Tensor) else routing.dispatch(x)
    return rows, _RememberedRoute(**vars(route), routing=routing)


@torch.compiler.disable
def combine(comm: Communicator, expert_outputs: Tensor, route: Route, weights: Tensor | None = None) -> Tensor:
    """`comm.combine`, with gradients for `expert_outputs` and `weights`, which may have any float dtype."""
    if not isinstance(route, _RememberedRoute):
        raise TypeError(f"route is a {type(route).__name__}; expected one from allsum.integrations.torch.dispatch")
    return _Combine.apply(expert_outputs, None if weights is None else weights.float(), comm, route)
