"""allsum in vLLM: a plugin that `ALLSUM_VLLM=1` turns on, and a class with the interface of vLLM's `CustomAllreduce`.

vLLM imports this package in every process of the environment, so it loads nothing until asked.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from allsum.integrations.vllm.custom_all_reduce import CustomAllreduce

__all__ = ["CustomAllreduce"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from allsum.integrations.vllm.custom_all_reduce import CustomAllreduce

    return CustomAllreduce
