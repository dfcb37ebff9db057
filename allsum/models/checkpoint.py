"""A Llama's safetensors files, from which each rank reads only its own rows and columns."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from allsum.models.config import Config, require_architecture
from allsum.models.files import fetch, import_extra, read_json, reported_as
from allsum.models.text import TOKENIZER_FILE, Tokenizer
from allsum.runtime.arrays import Array
from allsum.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, resolve_dtype

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_GENERATION_FILE, _ADAPTER_FILE = "generation_config.json", "adapter_config.json"
_DTYPES = {"F16": FLOAT16, "BF16": BFLOAT16, "F32": FLOAT32}


class Checkpoint:
    """`model` is a folder, or a name on the Hugging Face hub. This checks each tensor's header, and reads none."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        folder = fetch(model, ["config*.json", _GENERATION_FILE, _ADAPTER_FILE, TOKENIZER_FILE])
        require_architecture(read_json(folder / "config.json"))  # transformers would ask to run an unknown one's code
        if (folder / _ADAPTER_FILE).is_file():
            raise ValueError(f"{folder} has {_ADAPTER_FILE}, and adapters are not built; merge it into the weights")
        transformers = import_extra("transformers")
        with reported_as(f"cannot read {folder / 'config.json'}"):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.config = Config.of(config)  # before the download of weights that could not run
        self._model, self._has_tokenizer = model, (folder / TOKENIZER_FILE).is_file()
        stops = None
        if (folder / _GENERATION_FILE).is_file():
            with reported_as(f"cannot read {folder / _GENERATION_FILE}"):
                stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
        self._config_stops = config.eos_token_id if stops is None else stops

        shards = _shard_names(model, getattr(config, "transformers_weights", None))
        folder = fetch(model, shards)
        self._paths: dict[str, Path] = {}
        shapes = self.config.shapes()
        for shard in shards:
            self._add_shard(folder / shard, shapes)
        self.is_tied = self.config.tied and "lm_head.weight" not in self._paths
        if missing := shapes.keys() - self._paths.keys() - ({"lm_head.weight"} if self.is_tied else set()):
            raise ValueError(f"the checkpoint lacks {len(missing)} of its tensors, such as {min(missing)}")
        with _open(self._paths["model.embed_tokens.weight"]) as file:
            self.dtype = _DTYPES[file.get_slice("model.embed_tokens.weight").get_dtype()].name

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._model)

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """Those of the configs, and the tokenizer's, which is all that many tuned models change."""
        stops = [*np.ravel(self._config_stops).tolist(), self.tokenizer.stop_token if self._has_tokenizer else None]
        return [token for token in dict.fromkeys(stops) if token is not None]

    def __getstate__(self) -> dict[str, Any]:
        """Ranks that get a checkpoint start without importing transformers."""
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, dtype: str, *parts: range) -> Array:
        """A tensor, or its `parts`: one range for each leading axis."""
        with _open(self._paths[name]) as file:
            tensor = file.get_slice(name)
            _ = _DTYPES[tensor.get_dtype()].numpy  # teaches NumPy, and so safetensors, bfloat16
            values = tensor[tuple(slice(part.start, part.stop) for part in parts) or slice(None)]
        return values.astype(resolve_dtype(dtype).numpy, copy=False)

    def _add_shard(self, path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118  (the file is not iterable)
                if name.endswith("rotary_emb.inv_freq"):  # old checkpoints store what config.json implies
                    continue
                if name not in shapes:
                    raise ValueError(f"{path.name} holds {name}, which the Llama of config.json does not have")
                dtype, shape = file.get_slice(name).get_dtype(), tuple(file.get_slice(name).get_shape())
                if dtype not in _DTYPES:
                    raise ValueError(f"{name} has dtype {dtype}; allsum reads {', '.join(map(str, _DTYPES.values()))}")
                if shape != shapes[name]:
                    raise ValueError(f"{name} has shape {shape}, and config.json implies {shapes[name]}")
                self._paths[name] = path


def _shard_names(model: str | os.PathLike[str], named: str | None) -> list[str]:
    """In transformers' order: the file that config.json names, the single file, and only then the index."""
    for name in [named] if named else [_SINGLE_FILE, _INDEX]:
        if (path := fetch(model, [name]) / name).is_file() and name.endswith(".index.json"):
            fields = read_json(path)
            with reported_as(f"{path} has no valid weight_map"):
                return sorted(set(map(str, fields["weight_map"].values())))
        if path.is_file():
            return [name]
    return [named or _SINGLE_FILE]  # to be reported as missing


def _open(path: Path) -> Any:
    safetensors = import_extra("safetensors")
    if not path.is_file():
        raise ValueError(f"the weights file {path.name} is missing from {path.parent}")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
