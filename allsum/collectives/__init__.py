"""The communicator, how ranks meet, and the algorithms that they run."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from allsum.collectives.ops.ring_attention import ring_attention, ring_attention_backward

__all__ = ["ring_attention", "ring_attention_backward"]


def __getattr__(name: str) -> Any:
    """These load at first use, so that a communicator starts without the attention kernels."""
    if name not in __all__:
        raise AttributeError(f"module 'allsum.collectives' has no attribute {name!r}")
    return getattr(importlib.import_module("allsum.collectives.ops.ring_attention"), name)
