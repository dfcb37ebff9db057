"""A checkpoint's files mean what they mean to transformers."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from allsum.models import Checkpoint, Tokenizer
from tests.models.helpers import edit_json, save_llama, save_tokenizer

MESSAGES = [{"role": "user", "content": " <ü> & 'x'"}, {"role": "assistant", "content": "</s>"}]
TEMPLATES = {
    "tojson": "{{ messages | tojson }}{{ messages[0] | tojson(indent=1) }}",
    "generation": "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
    "special tokens": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
    "named": [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ messages[1].role }}"}],
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_chat_tokens_are_those_of_transformers(folder, name):
    save_tokenizer(folder, chat_template=TEMPLATES[name], eos_token="</s>")
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": "<s>"}))
    peer = AutoTokenizer.from_pretrained(folder)
    expected = peer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert Tokenizer(folder).encode_chat(MESSAGES) == expected != []


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"added_tokens_decoder": {"257": {"content": "<a>", "special": True}}}, 2),
        ({"split_special_tokens": True}, 7),
        ({"model_max_length": 2}, 4),
    ],
)
def test_settings_beside_the_vocabulary_apply_to_plain_text(folder, settings, count):
    save_tokenizer(folder, **settings)
    tokens = Tokenizer(folder).encode("<a></s>")
    assert tokens == AutoTokenizer.from_pretrained(folder).encode("<a></s>")
    assert len(tokens) == count


def test_a_character_is_streamed_once_it_is_whole(tiny):
    tokenizer = Tokenizer(tiny.folder)
    assert list(tokenizer.stream(tokenizer.encode("a€</s>b"))) == ["a", "", "", "€", "", "b"]


def test_code_that_comes_with_a_checkpoint_never_runs(folder, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "mine.Config"})
    save_tokenizer(folder, auto_map={"AutoTokenizer": ["mine.Tokenizer", None]})
    assert len(Checkpoint(folder).tokenizer.encode("abc")) == 3
    assert not (folder / "ran").exists()


def test_stop_tokens_are_the_generation_configs_or_else_the_models_and_the_tokenizers(folder):
    assert Checkpoint(folder).stop_tokens == []
    edit_json(folder / "config.json", eos_token_id=7)
    assert Checkpoint(folder).stop_tokens == [7]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    assert Checkpoint(folder).stop_tokens == [8, 9]
    save_tokenizer(folder, eos_token="</s>")
    assert Checkpoint(folder).stop_tokens == [8, 9, 256]
    (folder / "tokenizer.json").unlink()
    assert Checkpoint(folder).stop_tokens == [8, 9]


def test_a_single_file_wins_over_shards_and_a_named_one_over_both(folder, tmp_path):
    def last_norm():
        return Checkpoint(folder).read("model.norm.weight", "float32")

    model = save_llama(tmp_path / "other")
    for name, value in {"model.safetensors": 2, "named.safetensors": 3}.items():
        model.model.norm.weight.fill_(value)
        model.save_pretrained(tmp_path / "other")
        (tmp_path / "other" / "model.safetensors").rename(folder / name)
    np.testing.assert_array_equal(last_norm(), 2)
    edit_json(folder / "config.json", transformers_weights="named.safetensors")
    np.testing.assert_array_equal(last_norm(), 3)


def test_a_mistral_with_layer_types_has_a_window_in_those_layers(folder):
    edit_json(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=5)
    assert Checkpoint(folder).config.windows == (5, 5)
    edit_json(folder / "config.json", layer_types=["sliding_attention", "full_attention"])
    assert Checkpoint(folder).config.windows == (5, None)


def test_rotary_settings_in_their_older_form(folder):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    edit_json(folder / "config.json", rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **scaling})
    expected = Checkpoint(folder).config
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=5e5, rope_scaling={"type": "llama3", **scaling})
    assert Checkpoint(folder).config == expected
