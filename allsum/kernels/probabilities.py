"""Softmax, cross-entropy and their gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from allsum.kernels.host import Block, into, map_rows, widen
from allsum.kernels.operands import INTEGERS, REALS, Operand, Range, Result, Runner
from allsum.kernels.operation import Operation
from allsum.kernels.rows import RowKernel, RowLaunch, Tuning, require_per_row, require_rows
from allsum.runtime.arrays import Array
from allsum.runtime.dtypes import FLOAT32
from allsum.runtime.streams import Stream

_HEADER = "kernels/probabilities.cuh"
SOFTMAX = RowKernel(_HEADER, "Softmax", Tuning(8, 64, 8, 8), ragged_tuning=Tuning(8, 64, 8, 4))
SOFTMAX_BACKWARD = RowKernel(_HEADER, "SoftmaxBackward", Tuning(4, 64, 8, 8))
CROSS_ENTROPY = RowKernel(
    _HEADER,
    "CrossEntropy",
    Tuning(8, 48, 16, 8, split_warps=64),
    numbers="q",
    per_row=(1, 2),
    ragged_tuning=Tuning(8, 56, 16, 4, split_warps=16),
)
CROSS_ENTROPY_BACKWARD = RowKernel(
    _HEADER, "CrossEntropyBackward", Tuning(8, 64, 8, 8), numbers="q", per_row=(1, 2), ragged_tuning=Tuning(8, 72, 8, 4)
)

_INDEX = Range("a 64-bit integer", lambda value: -(1 << 63) <= value < 1 << 63, whole=True)
_LOWEST = np.finfo(np.float32).min


def softmax(x: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """The softmax of each row. A row of `-inf` gives zeros."""
    return _SOFTMAX((x,), (), out, stream)


def softmax_backward(grad_out: Array, output: Array, *, out: Array | None = None, stream: Stream = None) -> Array:
    """The gradient of `x`, given `output = softmax(x)` and its gradient."""
    return _SOFTMAX_BACKWARD((grad_out, output), (), out, stream)


def cross_entropy(
    logits: Array,
    targets: Array,
    *,
    ignore_index: int = -100,
    return_log_probs: bool = False,
    out: Array | Sequence[Array | None] | None = None,
    stream: Stream = None,
) -> Any:
    """The float32 loss of each row, or `(loss, log_probs)` with the float32 log-softmax.

    A row whose target is `ignore_index` has a loss of 0. Any other target outside the row raises `ValueError` on the
    CPU, and gives a loss of NaN on the GPU.
    """
    operation = _CROSS_ENTROPY_WITH_LOG_PROBS if return_log_probs else _CROSS_ENTROPY
    return operation((logits, targets), (_INDEX.number(ignore_index, "ignore_index"),), out, stream)


def cross_entropy_backward(
    grad_loss: Array,
    logits: Array,
    targets: Array,
    *,
    ignore_index: int = -100,
    out: Array | None = None,
    stream: Stream = None,
) -> Array:
    """The gradient of `logits`, given that of each row's loss. A 0-d `grad_loss` serves every row."""
    numbers = (_INDEX.number(ignore_index, "ignore_index"),)
    return _CROSS_ENTROPY_BACKWARD((logits, targets, grad_loss), numbers, out, stream)


def _check_rows(*operands: Operand) -> list[Result]:
    require_rows(*operands)
    return [operands[0].result]


def _check_cross_entropy(outputs: int, logits: Operand, targets: Operand) -> list[Result]:
    require_rows(logits, nonempty=True)
    require_per_row(targets, INTEGERS, logits)
    return [(targets.shape, FLOAT32), (logits.shape, FLOAT32)][:outputs]


def _check_cross_entropy_backward(logits: Operand, targets: Operand, grad_loss: Operand) -> list[Result]:
    _check_cross_entropy(1, logits, targets)
    require_per_row(grad_loss, REALS, logits, or_single=True)
    return [logits.result]


def _plan_cross_entropy(logits: Operand, targets: Operand, loss: Operand, log_probs: Operand | None = None) -> Runner:
    return RowLaunch(CROSS_ENTROPY, logits, [logits, targets, loss, log_probs], ["true" if log_probs else "false"]).run


def _shifted(x: Block) -> Block:
    """A new array of each element less its row's peak. The peak is never -inf, so a masked row gives no NaN."""
    values = widen(x)
    peak = values.max(axis=-1, keepdims=True, initial=_LOWEST)
    return np.subtract(values, peak, out=None if values is x else values)


def _exponentials(x: Block) -> tuple[Block, Block]:
    """The unnormalized softmax, and the factor that normalizes each row."""
    weights = _shifted(x)
    total = np.exp(weights, out=weights).sum(axis=-1, keepdims=True)
    return weights, np.where(total == 0, 0, 1 / total)


def _softmax_block(x: Block, out: Block) -> None:
    into(out, np.multiply, *_exponentials(x))


def _softmax_backward_block(grad_out: Block, output: Block, out: Block) -> None:
    grad_out, output = widen(grad_out), widen(output)
    work = grad_out * output
    into(out, np.multiply, np.subtract(grad_out, work.sum(axis=-1, keepdims=True), out=work), output)


def _columns(targets: Block, width: int, ignore_index: int) -> tuple[Block, Block]:
    """Each row's target as an index of the last axis, and whether the row is ignored."""
    ignored = np.asarray(targets == ignore_index)
    columns = np.where(ignored, 0, targets)
    if (outside := columns[(columns < 0) | (columns >= width)]).size:
        raise ValueError(f"targets holds {outside[0]}; expected 0 to {width - 1}, or ignore_index ({ignore_index})")
    return columns[..., np.newaxis], ignored


def _cross_entropy_block(logits: Block, columns: Block, ignored: Block, loss: Block, *log_probs: Block) -> None:
    shifted = _shifted(logits)
    chosen = np.take_along_axis(shifted, columns, -1)
    log_sum = np.log(np.exp(shifted, out=None if log_probs else shifted).sum(axis=-1, keepdims=True))
    loss[...] = np.where(ignored, 0, (log_sum - chosen)[..., 0])
    for out in log_probs:
        np.subtract(shifted, log_sum, out=out)


def _cross_entropy_on_host(logits: Block, targets: Block, *outputs_and_index: Any) -> None:
    *outputs, ignore_index = outputs_and_index
    map_rows(_cross_entropy_block, logits, *_columns(targets, logits.shape[-1], ignore_index), *outputs)


def _cross_entropy_backward_block(logits: Block, columns: Block, ignored: Block, grad: Block, out: Block) -> None:
    weights, normalizer = _exponentials(logits)
    grad = widen(grad)[..., np.newaxis]
    at_target = (np.take_along_axis(weights, columns, -1) * normalizer - 1) * grad
    into(out, np.multiply, weights, normalizer * grad)
    np.put_along_axis(out, columns, at_target, -1)
    out[ignored] = 0


def _cross_entropy_backward_on_host(logits: Block, targets: Block, grad: Block, out: Block, ignore_index: int) -> None:
    columns, ignored = _columns(targets, logits.shape[-1], ignore_index)
    map_rows(_cross_entropy_backward_block, logits, columns, ignored, np.broadcast_to(grad, targets.shape), out)


_SOFTMAX = Operation(
    ["x"], _check_rows, lambda x, out: RowLaunch(SOFTMAX, x, [x, out]).run, functools.partial(map_rows, _softmax_block)
)
_SOFTMAX_BACKWARD = Operation(
    ["grad_out", "output"],
    _check_rows,
    lambda *operands: RowLaunch(SOFTMAX_BACKWARD, operands[0], operands).run,
    functools.partial(map_rows, _softmax_backward_block),
)
_CROSS_ENTROPY, _CROSS_ENTROPY_WITH_LOG_PROBS = (
    Operation(
        ["logits", "targets"],
        functools.partial(_check_cross_entropy, outputs),
        _plan_cross_entropy,
        _cross_entropy_on_host,
        outputs=outputs,
        apart=["logits", "targets"],
    )
    for outputs in (1, 2)
)
_CROSS_ENTROPY_BACKWARD = Operation(
    ["logits", "targets", "grad_loss"],
    _check_cross_entropy_backward,
    lambda *operands: RowLaunch(CROSS_ENTROPY_BACKWARD, operands[0], operands).run,
    _cross_entropy_backward_on_host,
    apart=["targets", "grad_loss"],
)
