"""Refuse arrays whose bytes are not their values. A call sees only bytes, and would drop the rest."""

import sys
from typing import Any

_QUALIFIERS = {"mask": "a mask", "unit": "a unit", "units": "a unit"}


def require_unqualified(array: Any, name: str) -> None:
    """Refuse an array that carries a mask or a unit, under the names that the libraries for them use."""
    for attribute, qualifier in _QUALIFIERS.items():
        # Not `hasattr(array, ...)`, which would also find the fields of a record array.
        if hasattr(type(array), attribute) or attribute in getattr(array, "__dict__", ()):
            value = getattr(array, attribute, None)
            if value is not None and not callable(value):
                raise TypeError(
                    f"{name} is a {type(array).__name__} with {qualifier}, which this call would drop; "
                    "pass a plain array of its values"
                )


def require_plain_subclass(array: Any, name: str, base: Any) -> None:
    """`base` is NumPy's or CuPy's `ndarray`. Subclasses such as `np.matrix` and `np.memmap` pass."""
    require_unqualified(array, name)
    if type(array).__array_ufunc__ is not base.__array_ufunc__:
        raise TypeError(
            f"{name} is a {type(array).__name__} with arithmetic of its own, which this call would ignore; "
            f"if its bytes are its values, pass {name}.view({base.__module__}.ndarray)"
        )


def require_plain_tensor(tensor: Any, name: str) -> None:
    """Subclasses that only add to a dense tensor, such as `Parameter`, pass."""
    torch = sys.modules["torch"]
    if tensor.is_nested:
        kind, remedy = "a nested tensor", f"{name}.values()"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind, remedy = f"a {type(tensor).__name__}", "the plain tensor that it stands for"
    elif tensor.layout is not torch.strided:
        kind, remedy = f"a tensor of layout {tensor.layout}", f"{name}.to_dense()"
    elif tensor.is_quantized:
        kind, remedy = "a quantized tensor", f"{name}.dequantize() or {name}.int_repr()"
    elif tensor._is_zerotensor():
        kind, remedy = "a ZeroTensor", f"{name}.clone()"
    else:
        return
    raise TypeError(f"{name} is {kind}, whose memory is not a dense array of its values; pass {remedy}")
