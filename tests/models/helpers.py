"""Small Llamas of random weights, saved by transformers."""

import json
import sys

import pytest

SIZES = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 259,
    "max_position_embeddings": 20_000,
    "bos_token_id": None,
    "eos_token_id": None,
}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
COMMAND = [sys.executable, "-m", "allsum"]

on_every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])


def save_llama(folder, model_type="llama", shard_size="1GB", **changes):
    """Norms and biases are random too, and weights are large enough that attention is far from uniform."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | changes))
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        parameter.normal_(float("norm" in name), 0.15)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def save_tokenizer(folder, **settings):
    """One token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def greedy_tokens(peer, prompt, count):
    import torch

    tokens = torch.tensor([prompt])
    result = peer.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)
    return result[0, len(prompt) :].tolist()
