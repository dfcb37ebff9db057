"""A trained model from the Hugging Face hub, with 9 query heads and 3 key heads."""

import os
import subprocess
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import allsum
from allsum.models import Checkpoint, Llama, Tokenizer, generate_batch, score
from tests.models.helpers import COMMAND, greedy_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain why the sky is blue."
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def peer():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    tokens = greedy_tokens(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), prompt, 32)
    assert len(tokens) == 32
    return SimpleNamespace(prompt=prompt, text=tokenizer.decode(tokens))


def test_the_chat_template_gives_the_tokens_of_transformers(peer):
    assert Tokenizer(MODEL).encode_chat(MESSAGES) == peer.prompt


def test_greedy_text_is_that_of_transformers(peer):
    options = ["--temperature", "0", "--dtype", "float32", "--max-tokens", "32", "--ranks", "2"]
    command = [*COMMAND, "generate", MODEL, "--prompt", QUESTION, *options]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # other tests run beside this one
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, env=environment)
    assert result.stdout == peer.text + "\n", result.stderr


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_log_probabilities_have_the_same_bits_on_any_ranks_in_a_batch_and_from_score(peer, monkeypatch, dtype):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    checkpoint, prompts = Checkpoint(MODEL), [peer.prompt, peer.prompt[-7:]]

    def on_ranks(ranks, function):
        return allsum.spawn(lambda comm: function(Llama(comm, checkpoint, dtype)), ranks, device="cpu")

    [(in_a_batch, _)] = on_ranks(1, lambda model: generate_batch(model, prompts, 32, seeds=[0, 1]))
    tokens, expected = in_a_batch.tokens, in_a_batch.log_probs.tobytes()
    assert len(tokens) == 32
    for [alone] in on_ranks(2, lambda model: generate_batch(model, prompts[:1], 32, seeds=[0])):
        assert (alone.tokens, alone.log_probs.tobytes()) == (tokens, expected)
    for scores in on_ranks(3, lambda model: score(model, prompts[0] + tokens)):
        assert scores[-32:].tobytes() == expected
