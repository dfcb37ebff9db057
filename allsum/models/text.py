"""Between text and tokens, with a checkpoint's own tokenizer and chat template as transformers reads them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from allsum.models.files import fetch, import_extra, is_folder, reported_as

TOKENIZER_FILE = "tokenizer.json"

_FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"]


class Decoder:
    """The half of a tokenizer that a rank needs. It unpickles without importing transformers."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        state = import_extra("tokenizers").decoders.DecodeStream(skip_special_tokens=True)
        return (state.step(self._backend, token) or "" for token in tokens)


class Tokenizer:
    """`model` is a folder, or a name on the Hugging Face hub."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        folder, load = fetch(model, _FILES), import_extra("transformers").AutoTokenizer.from_pretrained
        if not (folder / TOKENIZER_FILE).is_file():  # transformers would make one with an empty vocabulary
            raise ValueError(f"{folder} has no {TOKENIZER_FILE}")
        source = folder if is_folder(model) else model  # transformers corrects some tokenizers by their name on the hub
        with reported_as(f"cannot read the tokenizer in {folder}"):
            self._tokenizer = load(source, trust_remote_code=False, local_files_only=True, mistral_format=False)
            self.decoder = Decoder(self._tokenizer.backend_tokenizer)
        self.stop_token: int | None = self._tokenizer.eos_token_id
        self.has_chat_template = bool(self._tokenizer.chat_template)

    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, after whatever the model expects at the start."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens of messages that have a "role" and a "content", up to where the assistant's reply starts."""
        if not self.has_chat_template:
            raise ValueError("the checkpoint has no chat template")
        with reported_as("the chat template failed"):
            text = self._tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        return self._encode(text, add_special_tokens=False)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text that each token completes, which is empty for a special token or part of a character."""
        return self.decoder.stream(tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        text.encode()  # names a character that is not Unicode, where the tokenizer would only refuse the type
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
