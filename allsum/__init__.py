"""Fast, bit-reproducible collectives for GPUs and CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from allsum.errors import AllsumError, CudaNotAvailableError, MismatchError, RankLostError, RankTimeoutError

if TYPE_CHECKING:
    from allsum.collectives.communicator import Communicator
    from allsum.collectives.ops.experts import Route
    from allsum.collectives.spawn import spawn
    from allsum.collectives.startup import init
    from allsum.collectives.work import Work
    from allsum.runtime.arrays import to_device

__all__ = [
    "AllsumError",
    "Communicator",
    "CudaNotAvailableError",
    "MismatchError",
    "RankLostError",
    "RankTimeoutError",
    "Route",
    "Work",
    "init",
    "spawn",
    "to_device",
]

# These load at first use, so that the launcher starts without NumPy.
_HOMES = {
    "Communicator": "collectives.communicator",
    "Route": "collectives.ops.experts",
    "Work": "collectives.work",
    "init": "collectives.startup",
    "spawn": "collectives.spawn",
    "to_device": "runtime.arrays",
}
_SUBPACKAGES = ("collectives", "kernels", "validation")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"allsum.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'allsum' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"allsum.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBPACKAGES})
