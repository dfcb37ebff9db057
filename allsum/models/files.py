"""A model's files, in a folder or on the Hugging Face hub."""

import contextlib
import importlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from allsum.errors import AllsumError


def import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise AllsumError(f"models need the package {error.name}. Install the extra: allsum[models]") from None


@contextlib.contextmanager
def reported_as(failure: str) -> Iterator[None]:
    """Bad files make transformers, tokenizers and templates raise errors of any type, over many lines."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{failure}: {' '.join(str(error).split())}") from error


def is_folder(model: str | os.PathLike[str]) -> bool:
    return Path(model).expanduser().is_dir()


def fetch(model: str | os.PathLike[str], names: Sequence[str]) -> Path:
    """The model's folder. For a name on the hub, it then holds those of `names` that the model has."""
    if is_folder(model):
        return Path(model).expanduser()
    if os.fspath(model).startswith((".", "/", "~")):
        raise ValueError(f"{model} is not a folder; expected one with config.json, or a name on the Hugging Face hub")
    hub = import_extra("huggingface_hub")
    try:
        return Path(hub.snapshot_download(os.fspath(model), allow_patterns=list(names)))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"{os.fspath(model)!r} is not a folder, nor could the hub supply it: {cause}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}")
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path} holds a {type(fields).__name__}; expected a JSON object")
    return fields
