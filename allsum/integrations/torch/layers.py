"""The elementwise and row kernels, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from allsum import kernels
from allsum.integrations.torch.library import gradient, like, op

Pair = tuple[Tensor, Tensor]
Gradients = Sequence[Tensor | None]


def _inputs(inputs: Any, output: Any) -> Any:
    return inputs


@op(like, cast="widest", operands=2)
def add(a: Tensor, b: Tensor) -> Tensor:
    return kernels.add(a, b)


@gradient(add, saves=lambda inputs, output: ())
def _(grad: Tensor) -> Gradients:
    return grad, grad


@op(like, cast="widest", operands=2)
def mul(a: Tensor, b: Tensor) -> Tensor:
    return kernels.mul(a, b)


@gradient(mul, saves=_inputs)
def _(grad: Tensor, a: Tensor, b: Tensor) -> Gradients:
    return mul(grad, b), mul(grad, a)


@op(like)
def scale(x: Tensor, factor: float) -> Tensor:
    return kernels.scale(x, factor)


@gradient(scale, saves=lambda inputs, output: inputs[1:])
def _(grad: Tensor, factor: float) -> Gradients:
    return [scale(grad, factor)]


@op(like)
def silu(x: Tensor) -> Tensor:
    return kernels.silu(x)


@op(like)
def _silu_backward(grad_out: Tensor, x: Tensor) -> Tensor:
    return kernels.silu_backward(grad_out, x)


@gradient(silu, saves=_inputs)
def _(grad: Tensor, x: Tensor) -> Gradients:
    return [_silu_backward(grad, x)]


@op(like, cast="widest", operands=2)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return kernels.swiglu(gate, up)


@op(lambda grad_out, gate, up: (like(gate), like(up)))
def _swiglu_backward(grad_out: Tensor, gate: Tensor, up: Tensor) -> Pair:
    return kernels.swiglu_backward(grad_out, gate, up)


gradient(swiglu, saves=_inputs)(_swiglu_backward)


@op(like)
def rotary_embedding(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    return kernels.rotary_embedding(x, positions, frequencies)


@gradient(rotary_embedding, saves=lambda inputs, output: inputs[1:])
def _(grad: Tensor, positions: Tensor, frequencies: Tensor) -> Gradients:
    if frequencies.requires_grad:
        raise ValueError("frequencies requires a gradient, which is not computed; pass frequencies.detach()")
    return [rotary_embedding(grad, positions, -frequencies)]


@op(like)
def softmax(x: Tensor) -> Tensor:
    return kernels.softmax(x)


@op(like)
def _softmax_backward(grad_out: Tensor, output: Tensor) -> Tensor:
    return kernels.softmax_backward(grad_out, output)


@gradient(softmax, saves=lambda inputs, output: [output])
def _(grad: Tensor, output: Tensor) -> Gradients:
    return [_softmax_backward(grad, output)]


def _norm_weight(weight: Tensor, x: Tensor) -> Tensor:
    """Autocast can hand a norm another dtype than its model's. A float32 weight suits them all."""
    return weight if weight.dtype == x.dtype else weight.float()


@op(like)
def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return kernels.rms_norm(x, _norm_weight(weight, x), eps)


@op(lambda grad_out, x, weight, eps: (like(x), like(weight)))
def _rms_norm_backward(grad_out: Tensor, x: Tensor, weight: Tensor, eps: float) -> Pair:
    dx, dweight = kernels.rms_norm_backward(grad_out, x, _norm_weight(weight, x), eps)
    return dx, dweight.to(weight.dtype)


gradient(rms_norm, saves=_inputs)(_rms_norm_backward)


@op(lambda x, *_: (like(x), like(x)), cast="widest", operands=2)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> Pair:
    return kernels.add_rms_norm(x, residual, _norm_weight(weight, x), eps)


@gradient(add_rms_norm, saves=lambda inputs, output: (output[1], *inputs[2:]))
def _(grad_normed: Tensor, grad_total: Tensor, total: Tensor, weight: Tensor, eps: float) -> Gradients:
    through_norm, dweight = _rms_norm_backward(grad_normed, total, weight, eps)
    dx = add(through_norm, grad_total)
    return dx, dx, dweight


@op(lambda logits, *_: logits.new_empty(logits.shape[:-1], dtype=torch.float32))
def cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    return kernels.cross_entropy(logits, targets, ignore_index=ignore_index)


@op(lambda grad_loss, logits, *_: like(logits))
def _cross_entropy_backward(grad_loss: Tensor, logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    return kernels.cross_entropy_backward(grad_loss, logits, targets, ignore_index=ignore_index)


@gradient(cross_entropy, saves=_inputs)
def _(grad: Tensor, logits: Tensor, targets: Tensor, ignore_index: int) -> Gradients:
    return [_cross_entropy_backward(grad, logits, targets, ignore_index)]
