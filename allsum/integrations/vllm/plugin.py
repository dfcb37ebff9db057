"""The two entry points that vLLM calls. It passes over a platform plugin that fails, so the other one checks."""

import contextlib
import importlib
import inspect
import logging
import os
from collections.abc import Iterator

from allsum import settings
from allsum.errors import AllsumError

TESTED_VERSIONS = "0.32 and 0.36"

_PACKAGE = "allsum.integrations.vllm"
_OTHER_ALL_REDUCES = ("VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_ALLREDUCE_USE_SYMM_MEM")  # which would only hold memory


def platform() -> str | None:
    """Of the group `vllm.platform_plugins`."""
    return f"{_PACKAGE}.platform.AllsumPlatform" if settings.vllm() else None


def register() -> None:
    """Of the group `vllm.general_plugins`."""
    if not settings.vllm():
        return
    for name in _OTHER_ALL_REDUCES:
        os.environ.setdefault(name, "0")
    with known_interface():
        from vllm.platforms import current_platform
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if not type(current_platform).__module__.startswith(_PACKAGE):
            raise AllsumError(
                f"ALLSUM_VLLM is set, and vLLM runs on its {type(current_platform).__name__} without allsum. "
                "Unset VLLM_TARGET_DEVICE, under which vLLM takes no platform plugin"
            )
        for module in ("communicator", "attention"):
            importlib.import_module(f"{_PACKAGE}.{module}")
        if not AttentionBackendEnum.CUSTOM.is_overridden():
            register_backend(AttentionBackendEnum.CUSTOM, f"{_PACKAGE}.attention.AllsumAttentionBackend")


def warn_of_exclusion() -> None:
    """vLLM calls no entry point that `VLLM_PLUGINS` leaves out, so PyTorch's has to ask."""
    if settings.vllm() and "allsum" not in os.environ["VLLM_PLUGINS"].split(","):
        logging.getLogger("allsum").warning("ALLSUM_VLLM has no effect until you add allsum to VLLM_PLUGINS")


@contextlib.contextmanager
def known_interface() -> Iterator[None]:
    """Around code that uses vLLM's names."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        version = getattr(importlib.import_module("vllm"), "__version__", "")
        raise AllsumError(
            f"allsum's plugin does not fit vLLM {version}: {error}. It works with vLLM {TESTED_VERSIONS}. "
            "Install one of those, or unset ALLSUM_VLLM"
        ) from error


def require_overrides(cls: type, *names: str) -> None:
    """vLLM would never call a method that its own class lacks, and may pass any argument that its own takes."""
    for name in names:
        ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (cls, cls.__base__))
        if list(theirs) != list(ours)[: len(theirs)]:
            raise TypeError(f"its {name} takes ({', '.join(theirs)}), and not ({', '.join(ours)})")
