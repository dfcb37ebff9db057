"""Turns an annotated function into an op of `torch.ops.allsum`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import _C, Tensor

F = TypeVar("F", bound=Callable[..., Any])

# Under autocast, products take its narrow dtype. Other kernels compute in float32 anyway, and only need one dtype.
Cast = Literal["narrow", "widest"]

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_library = torch.library.Library("allsum", "FRAGMENT")


def _is_observed(args: tuple[Any, ...]) -> bool:
    """Whether a mode, a subclass, a transform, a tracer or the profiler has to see a call."""
    return bool(
        type(args[0]) not in _PLAIN_TYPES
        or _C._len_torch_dispatch_stack()
        or _C._has_torch_function(args)
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


class _Op(torch.library.CustomOpDef):
    """An eager call that nothing observes skips the dispatcher, whose trips to Python take longer than a launch."""

    def __init__(self, function: Callable[..., Any], cast: Cast | None, operands: int, mutates: Sequence[str]) -> None:
        name = function.__name__.lstrip("_")
        super().__init__("allsum", name, torch.library.infer_schema(function, mutates_args=mutates), function)
        self.register_kernel(None)(function)
        self._function, self._cast, self._operands = function, cast, operands
        self._dispatch = getattr(torch.ops.allsum, name).default
        self._with_gradient: Callable[..., Any] | None = None
        defaults = [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
        self._defaults_after = {count: dict(defaults[count:]) for count in range(1, len(defaults))}
        self._mutated = [index for index, (parameter, _) in enumerate(defaults) if parameter in mutates]
        for device, key in _AUTOCAST_KEYS.items() if cast else ():
            _library.impl(name, functools.partial(self._under_autocast, device), key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() or not args or _is_observed(args)):
            try:
                return self._call_directly(args, kwargs)
            except (AttributeError, TypeError, ValueError):
                pass  # refused before any work. The dispatcher knows meta, negated and zero tensors, or refuses too
        return self._dispatch(*args, **kwargs)

    def register_autograd(self, backward: Callable[..., Any], /, *, setup_context: Callable[..., None]) -> None:
        super().register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *args: Any) -> Any:
            setup_context(ctx, args, output := self._function(*args))
            return output

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._with_gradient = type(f"allsum_{self._function.__name__}", (torch.autograd.Function,), members).apply  # type: ignore[attr-defined]

    def _call_directly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) in self._defaults_after:
            args += tuple((self._defaults_after.get(len(args), {}) | kwargs).values())
        if self._cast and _C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := args[0].device.type):
            args = self._cast_operands(device, args)
        if _C.is_grad_enabled() and _C._any_requires_grad(*args):
            return (self._with_gradient or self._dispatch)(*args)
        result = self._function(*args)
        for index in self._mutated:
            torch.autograd.graph.increment_version(args[index])
        return result

    def _cast_operands(self, device: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        floats = {index: x for index, x in enumerate(args[: self._operands]) if x is not None and x.dtype in _CASTABLE}
        dtype = torch.get_autocast_dtype(device)
        if self._cast == "widest" and floats:
            dtype = functools.reduce(torch.promote_types, (x.dtype for x in floats.values()))
        return tuple(x.to(dtype) if index in floats else x for index, x in enumerate(args))

    def _under_autocast(self, device: str, *args: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return self._dispatch(*self._cast_operands(device, args))


def like(x: Tensor, *_: Any) -> Tensor:
    """The shape function of a kernel whose result is like its first operand. Results are always contiguous."""
    return x.new_empty(x.shape)


def op(
    shapes: Callable[..., Any], *, cast: Cast | None = None, operands: int = 0, mutates: Sequence[str] = ()
) -> Callable[[F], Any]:
    """Autocast applies `cast` to the first `operands` arguments."""

    def define(function: F) -> Any:
        (defined := _Op(function, cast, operands, mutates)).register_fake(shapes)
        return defined

    return define


def gradient(of: Any, saves: Callable[[Any, Any], Sequence[Any]]) -> Callable[[F], F]:
    """Make a function the gradient of an op.

    It takes the gradient of each result, then what `saves(inputs, output)` returned. It returns the gradients of the
    op's leading arguments.
    """

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        saved = saves(inputs, output)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in saved))
        ctx.others = [None if isinstance(value, Tensor) else value for value in saved]

    def register(function: F) -> F:
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
            leading = function(*grads, *(other if tensor is None else tensor for tensor, other in pairs))
            return (*leading, *[None] * len(ctx.needs_input_grad))[: len(ctx.needs_input_grad)]

        of.register_autograd(backward, setup_context=setup_context)
        return function

    return register
