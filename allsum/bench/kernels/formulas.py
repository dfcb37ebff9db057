"""Each elementwise and row kernel as users would write it in PyTorch and in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

EPS = 1e-6
FACTOR = 0.3


@dataclass(frozen=True)
class Formula:
    """`inputs` has a letter for each: an array (a), probabilities (p), a weight (w), targets (t), losses (l)."""

    inputs: str
    passes: int  # how many arrays of the full shape the job must read or write
    in_pytorch: Callable[..., Any]
    in_numpy: Callable[..., Any]
    by_autograd: bool = False  # `in_pytorch` is the forward formula, and takes no gradient
    compiled: bool = False  # whether torch.compile is a peer
    options: tuple[Any, ...] = ()


def _swiglu(gate: Any, up: Any) -> Any:
    return functional.silu(gate) * up


def _rms_norm(x: Any, weight: Any) -> Any:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def _add_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    total = x + residual
    return _rms_norm(total, weight), total


def _cross_entropy(logits: Any, targets: Any) -> Any:
    return functional.cross_entropy(logits, targets, reduction="none")


def _numpy_silu(x: Any) -> Any:
    return x / (1 + np.exp(-x))


def _numpy_silu_backward(grad: Any, x: Any) -> Any:
    sigmoid = 1 / (1 + np.exp(-x))
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _numpy_swiglu_backward(grad: Any, gate: Any, up: Any) -> Any:
    sigmoid = 1 / (1 + np.exp(-gate))
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


def numpy_softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _numpy_inverse_rms(x: Any) -> Any:
    return 1 / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


def _numpy_add_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    total = x + residual
    return total * _numpy_inverse_rms(total) * weight, total


def _numpy_rms_norm_backward(grad: Any, x: Any, weight: Any) -> Any:
    scale = _numpy_inverse_rms(x)
    unit, weighted = x * scale, grad * weight
    return scale * (weighted - unit * (weighted * unit).mean(-1, keepdims=True)), (grad * unit).sum(0)


def _numpy_cross_entropy(logits: Any, targets: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(targets)), targets]


def _numpy_cross_entropy_backward(grad: Any, logits: Any, targets: Any) -> Any:
    probabilities = numpy_softmax(logits)
    probabilities[np.arange(len(targets)), targets] -= 1
    return probabilities * grad[:, np.newaxis]


FORMULAS = {
    "silu": Formula("a", 2, functional.silu, _numpy_silu),
    "add": Formula("aa", 3, torch.add, np.add),
    "mul": Formula("aa", 3, torch.mul, np.multiply),
    "scale": Formula("a", 2, lambda x: x * FACTOR, lambda x: x * FACTOR, options=(FACTOR,)),
    "swiglu": Formula("aa", 3, _swiglu, lambda gate, up: _numpy_silu(gate) * up, compiled=True),
    "softmax": Formula("a", 2, lambda x: x.softmax(-1), numpy_softmax, compiled=True),
    "rms_norm": Formula("aw", 2, _rms_norm, lambda x, weight: x * _numpy_inverse_rms(x) * weight, compiled=True),
    "add_rms_norm": Formula("aaw", 4, _add_rms_norm, _numpy_add_rms_norm, compiled=True),
    "cross_entropy": Formula("at", 1, _cross_entropy, _numpy_cross_entropy, compiled=True),
    "argmax": Formula("a", 1, lambda x: x.argmax(-1), lambda x: x.argmax(-1), compiled=True),
    "silu_backward": Formula("aa", 3, torch.ops.aten.silu_backward, _numpy_silu_backward),
    "swiglu_backward": Formula("aaa", 5, _swiglu, _numpy_swiglu_backward, by_autograd=True),
    "softmax_backward": Formula(
        "ap",
        3,
        lambda grad, y: torch.ops.aten._softmax_backward_data(grad, y, -1, y.dtype),
        lambda grad, y: y * (grad - (grad * y).sum(-1, keepdims=True)),
    ),
    "rms_norm_backward": Formula("aaw", 3, _rms_norm, _numpy_rms_norm_backward, by_autograd=True),
    "cross_entropy_backward": Formula("lat", 2, _cross_entropy, _numpy_cross_entropy_backward, by_autograd=True),
}
