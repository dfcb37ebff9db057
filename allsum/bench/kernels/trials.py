"""What `allsum bench kernels` times: each kernel and its peers on the same data, and a check of its result."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.nn import functional

from allsum import kernels
from allsum.bench.kernels.formulas import FORMULAS, Formula, numpy_softmax
from allsum.runtime.arrays import as_numpy

Call = Callable[[], Any]

TOP_K, TOP_P = 50, 0.9
_ADAMW = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
_UNCACHED_BYTES = 256 << 20  # a model's weights come from memory, so `linear` rotates through more than any L2 holds


@dataclass(frozen=True)
class Setup:
    device: str
    dtype: Any
    shapes: Sequence[tuple[int, int]]
    matrix: int
    vocabulary: int
    compile: bool

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    def random(self, *shape: int) -> Any:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def ours(self, *tensors: Any) -> list[Any]:
        """allsum gets NumPy arrays on the CPU, as the NumPy formula does."""
        return [as_numpy(tensor) if self.on_cpu else tensor for tensor in tensors]

    def in_numpy(self, call: Call) -> dict[str, Call]:
        return {"numpy": call} if self.on_cpu and self.dtype == torch.float32 else {}


@dataclass(frozen=True)
class Trial:
    case: str
    calls: dict[str, Call]  # allsum and its peers
    valid: bool
    nbytes: int = 0  # the fewest that the job moves
    copied_bytes: int = 0  # what calls["copy"] moves
    clock: Literal["stream", "graph", "host"] = "stream"  # a graph for kernels that are shorter than their launch


def _tensor(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind == "i" else np.float32))


def _widened(tensor: Any) -> Any:
    return (
        tensor.to(torch.float64 if tensor.dtype == torch.float32 else torch.float32)
        if tensor.is_floating_point()
        else tensor
    )


def _close(setup: Setup, results: Any, expected: Any) -> bool:
    """Within a few roundings of each element, or of the array's typical size where terms cancel."""
    rtol = max(2 * torch.finfo(setup.dtype).eps, 1e-4)
    for result, wanted in zip(*(x if isinstance(x, tuple) else (x,) for x in (results, expected)), strict=True):
        tolerance = rtol * wanted.is_floating_point()
        subnormal_step = torch.finfo(setup.dtype).tiny * torch.finfo(setup.dtype).eps
        atol = tolerance * float(wanted.square().mean(dtype=torch.float64).sqrt()) + subnormal_step
        if not torch.allclose(_tensor(result).to(wanted.dtype), wanted, tolerance, atol):
            return False
    return True


def _with_copy(case: str, calls: dict[str, Call], valid: bool, array: Any, nbytes: int) -> Trial:
    calls["copy"] = functools.partial(torch.empty_like(array).copy_, array)
    return Trial(case, calls, valid, nbytes, 2 * array.nbytes)


def _in_pytorch(formula: Formula, inputs: list[Any]) -> Call:
    if not formula.by_autograd:
        return functools.partial(formula.in_pytorch, *inputs)
    arguments = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs[1:]]
    result, leaves = formula.in_pytorch(*arguments), [tensor for tensor in arguments if tensor.requires_grad]
    return functools.partial(torch.autograd.grad, result, leaves, inputs[0].to(result.dtype), retain_graph=True)


def _formula_trials(name: str, setup: Setup) -> Iterator[Trial]:
    return (_formula_trial(name, setup, *shape) for shape in setup.shapes)


def _formula_trial(name: str, setup: Setup, rows: int, width: int) -> Trial:
    formula = FORMULAS[name]
    makers: dict[str, Call] = {
        "a": lambda: setup.random(rows, width),
        "p": lambda: setup.random(rows, width).softmax(-1),
        "w": lambda: setup.random(width),
        "t": lambda: torch.randint(width, (rows,), device=setup.device),
        "l": lambda: setup.random(rows).float(),
    }
    inputs = [makers[letter]() for letter in formula.inputs]
    ours = setup.ours(*inputs)
    calls: dict[str, Call] = {
        "allsum": functools.partial(getattr(kernels, name), *ours, *formula.options),
        "pytorch": _in_pytorch(formula, inputs),
    }
    calls |= setup.in_numpy(functools.partial(formula.in_numpy, *ours))
    if formula.compiled and setup.compile:
        torch.compiler.reset()  # it recompiles a function for only a few shapes
        calls["compiled"] = functools.partial(torch.compile(formula.in_pytorch, dynamic=False), *inputs)
    valid = _close(setup, calls["allsum"](), _in_pytorch(formula, [_widened(tensor) for tensor in inputs])())
    array = inputs[formula.inputs.index("a")]
    return _with_copy(f"{rows}x{width}", calls, valid, array, formula.passes * array.nbytes)


def _pytorch_adamw(params: list[Any], grads: list[Any]) -> Any:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    options = {name: value for name, value in _ADAMW.items() if not name.startswith("beta")}
    return torch.optim.AdamW(params, betas=(_ADAMW["beta1"], _ADAMW["beta2"]), fused=True, **options).step


def _numpy_adamw(param: Any, grad: Any, m: Any, v: Any) -> None:
    lr, beta1, beta2, eps, weight_decay = _ADAMW.values()
    m *= beta1
    m += (1 - beta1) * grad
    v *= beta2
    v += (1 - beta2) * grad * grad
    param *= 1 - lr * weight_decay
    param -= lr / (1 - beta1) * m / (np.sqrt(v / (1 - beta2)) + eps)


def _adamw_trials(setup: Setup) -> Iterator[Trial]:
    cases = [(shape, 1) for shape in setup.shapes] + [(setup.shapes[0], min(32, setup.shapes[0][0]))]
    return (_adamw_trial(setup, shape, pieces) for shape, pieces in cases)


def _adamw_trial(setup: Setup, shape: tuple[int, int], pieces: int) -> Trial:
    param, grad = setup.random(*shape), setup.random(*shape)
    arrays = [param, grad, torch.zeros_like(param), torch.zeros_like(param)]
    expected = _widened(param)
    _pytorch_adamw([expected], [_widened(grad)])()
    lists = [setup.ours(*array.chunk(pieces)) for array in arrays]
    calls: dict[str, Call] = {
        "allsum": lambda: kernels.adamw_step(*lists, step=1, **_ADAMW),
        "pytorch": _pytorch_adamw(list(param.clone().chunk(pieces)), list(grad.chunk(pieces))),
        **setup.in_numpy(lambda: list(map(_numpy_adamw, *lists))),
    }
    calls["allsum"]()
    valid = _close(setup, (param, arrays[2]), (expected, (1 - _ADAMW["beta1"]) * _widened(grad)))
    return _with_copy(f"{shape[0]}x{shape[1]}" + f" in {pieces}" * (pieces > 1), calls, valid, param, 7 * param.nbytes)


def _gemm_trials(name: str, setup: Setup) -> Iterator[Trial]:
    shape = (setup.matrix,) * 2 if name == "gemm" else (32, max(1, setup.matrix // 4), max(1, setup.matrix // 4))
    a, b = setup.random(*shape), setup.random(*shape)
    ours = setup.ours(a, b)
    calls = {"allsum": lambda: getattr(kernels, name)(*ours), "pytorch": lambda: a @ b}
    valid = _close(setup, calls["allsum"](), _widened(a) @ _widened(b))
    yield Trial("x".join(map(str, (*shape, shape[-1]))), calls | setup.in_numpy(lambda: np.matmul(*ours)), valid)


def _linear_trials(setup: Setup) -> Iterator[Trial]:
    first = setup.random(setup.matrix, setup.matrix)
    weights = [first.clone() for _ in range(max(1, min(8, _UNCACHED_BYTES // first.nbytes)))]
    return (_linear_trial(setup, rows, weights) for rows in (1, 4, 8, 16))


def _linear_trial(setup: Setup, rows: int, weights: list[Any]) -> Trial:
    x, bias = setup.random(rows, setup.matrix), setup.random(setup.matrix)
    our_x, our_bias, *our_weights = setup.ours(x, bias, *weights)
    ours, theirs = itertools.cycle(our_weights), itertools.cycle(weights)
    calls = {
        "allsum": lambda: kernels.linear(our_x, next(ours), our_bias),
        "pytorch": lambda: functional.linear(x, next(theirs), bias),
        **setup.in_numpy(lambda: our_x @ next(ours).T + our_bias),
    }
    valid = _close(setup, calls["allsum"](), functional.linear(*map(_widened, (x, weights[0], bias))))
    return Trial(f"{rows}x{setup.matrix}x{setup.matrix}", calls, valid, weights[0].nbytes, clock="graph")


def _race(probabilities: Any) -> Any:
    """What `torch.multinomial` does for one draw, without its checks."""
    return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1, keepdim=True)


def _pytorch_sample(name: str, logits: Any) -> Any:
    if name == "sample":
        return _race(logits.softmax(-1, dtype=torch.float32))
    ranked, order = logits.sort(-1, descending=True)
    probabilities = (ranked[:, :TOP_K] if name == "top_k_sample" else ranked).softmax(-1, dtype=torch.float32)
    if name == "top_p_sample":
        probabilities = probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities >= TOP_P, 0)
    return order.gather(-1, _race(probabilities))


def _numpy_sample(name: str, logits: Any, random: np.random.Generator) -> Any:
    order = None if name == "sample" else np.argsort(-logits)[:, : TOP_K if name == "top_k_sample" else None]
    sums = numpy_softmax(logits if order is None else np.take_along_axis(logits, order, -1)).cumsum(-1)
    total = (
        np.take_along_axis(sums, (sums >= TOP_P).argmax(-1, keepdims=True), -1)
        if name == "top_p_sample"
        else sums[:, -1:]
    )
    ranks = (sums >= random.random(total.shape, np.float32) * total).argmax(-1, keepdims=True)
    return ranks if order is None else np.take_along_axis(order, ranks, -1)


def _sampling_trial(name: str, setup: Setup, rows: int) -> Trial:
    logits = 2 * setup.random(rows, setup.vocabulary)
    # The work varies with the seed, so calls take turns with several.
    ours, *seeds = setup.ours(logits, *torch.randint(1 << 62, (16, rows), device=setup.device))
    turns = itertools.cycle(seeds)
    options = [] if name == "sample" else [TOP_K if name == "top_k_sample" else TOP_P]
    calls = {
        "allsum": lambda: getattr(kernels, name)(ours, next(turns), *options),
        "pytorch": lambda: _pytorch_sample(name, logits),
        **setup.in_numpy(functools.partial(_numpy_sample, name, ours, np.random.default_rng(0))),
    }
    # Each token must be one that sorting keeps, and the tokens' ranks must look drawn rather than chosen.
    tokens = torch.stack([_tensor(calls["allsum"]()).long() for _ in seeds], -1)
    ranked, order = logits.double().sort(dim=-1, descending=True, stable=True)
    ranks, probabilities = order.argsort(-1).gather(-1, tokens), ranked.softmax(-1)
    ahead = (probabilities.cumsum(-1) - probabilities).gather(-1, ranks)
    kept = {"top_k_sample": ranks < TOP_K, "top_p_sample": ahead < TOP_P + 1e-5}.get(name, ranks >= 0)
    return Trial(f"{rows}x{setup.vocabulary}", calls, bool(kept.all() and ranks.any()), clock="graph")


def _sampling_trials(name: str, setup: Setup) -> Iterator[Trial]:
    return (_sampling_trial(name, setup, rows) for rows in (1, 64))


def _call_trials(setup: Setup) -> Iterator[Trial]:
    """The host's time for a call on a small array, beside `torch.add`."""
    x, weight, out = setup.random(4, 256), setup.random(256), setup.random(4, 256)
    calls: dict[str, tuple[Call, Any]] = {
        "add": (lambda: kernels.add(x, x), 2 * _widened(x)),
        "add, out=": (lambda: kernels.add(x, x, out=out), 2 * _widened(x)),
        "softmax": (lambda: kernels.softmax(x), _widened(x).softmax(-1)),
        "rms_norm": (
            lambda: kernels.rms_norm(x, weight),
            FORMULAS["rms_norm"].in_pytorch(_widened(x), _widened(weight)),
        ),
    }
    for case, (call, expected) in calls.items():
        yield Trial(
            case, {"allsum": call, "pytorch": lambda: torch.add(x, x)}, _close(setup, call(), expected), clock="host"
        )


TRIALS: dict[str, Callable[[Setup], Iterator[Trial]]] = {
    **{name: functools.partial(_formula_trials, name) for name in FORMULAS},
    "adamw_step": _adamw_trials,
    **{name: functools.partial(_gemm_trials, name) for name in ("gemm", "gemm_batched")},
    "linear": _linear_trials,
    **{name: functools.partial(_sampling_trials, name) for name in ("sample", "top_k_sample", "top_p_sample")},
    "host_time": _call_trials,
}
