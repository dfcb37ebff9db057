"""Every `ALLSUM_*` environment variable that users set is read here."""

import os
from pathlib import Path

DEFAULT_TIMEOUT_SECONDS = 600.0


def _text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _word(name: str) -> str | None:
    word = (_text(name) or "auto").lower()
    return None if word == "auto" else word


def _is_on(name: str) -> bool:
    return _word(name) not in (None, "0", "false", "no", "off")


def timeout_seconds() -> float:
    text = _text("ALLSUM_TIMEOUT")
    try:
        seconds = DEFAULT_TIMEOUT_SECONDS if text is None else float(text)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise ValueError(f"ALLSUM_TIMEOUT is {text!r}; expected a positive number of seconds")
    return seconds


def most_blocks() -> int | None:
    """The most GPU blocks that a collective may take."""
    text = _text("ALLSUM_BLOCKS")
    if text is not None and not (text.isdecimal() and int(text)):
        raise ValueError(f"ALLSUM_BLOCKS is {text!r}; expected a positive whole number")
    return None if text is None else int(text)


def transport() -> str | None:
    return _word("ALLSUM_TRANSPORT")


def algorithm() -> str | None:
    return _word("ALLSUM_ALGORITHM")


def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    if text := _text("ALLSUM_CACHE_DIR"):
        return Path(text).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("allsum")


def host_compiler() -> str:
    """The command that compiles kernels for the CPU."""
    return _text("CXX") or "c++"


def most_host_threads() -> int | None:
    """For a compiled CPU kernel. Launchers set OpenMP's variable, which may list nested levels."""
    text = (_text("OMP_NUM_THREADS") or "").partition(",")[0]
    return int(text) if text.isdecimal() else None


def nccl_library() -> str | None:
    """The path of the NCCL to load, in place of the installed one."""
    return _text("ALLSUM_NCCL_LIBRARY")


def nvtx() -> bool:
    """Whether GPU collectives carry NVTX ranges."""
    return _is_on("ALLSUM_NVTX")


def vllm() -> bool:
    """Whether the plugin for vLLM is on."""
    return _is_on("ALLSUM_VLLM")
