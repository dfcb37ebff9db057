"""Check results against references that share no code with what they judge."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from allsum.runtime.devices import gpu_count
    from allsum.validation.attention import reference_attention
    from allsum.validation.convert import convert_buffer_to_float
    from allsum.validation.experts import reference_combine, reference_dispatch
    from allsum.validation.hardware import has_n_gpus
    from allsum.validation.inputs import rank_input
    from allsum.validation.reduction import reference_all_reduce, tolerance_for
    from allsum.validation.verify import ValidationResult, verify_all_reduce_sum

__all__ = [
    "ValidationResult",
    "convert_buffer_to_float",
    "gpu_count",
    "has_n_gpus",
    "rank_input",
    "reference_all_reduce",
    "reference_attention",
    "reference_combine",
    "reference_dispatch",
    "tolerance_for",
    "verify_all_reduce_sum",
]

# These load at first use: pytest imports this package, for its plugin, in every run of the environment.
_HOMES = {
    "ValidationResult": "validation.verify",
    "convert_buffer_to_float": "validation.convert",
    "gpu_count": "runtime.devices",
    "has_n_gpus": "validation.hardware",
    "rank_input": "validation.inputs",
    "reference_all_reduce": "validation.reduction",
    "reference_attention": "validation.attention",
    "reference_combine": "validation.experts",
    "reference_dispatch": "validation.experts",
    "tolerance_for": "validation.reduction",
    "verify_all_reduce_sum": "validation.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"allsum.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
