"""The model and its loop, against transformers."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import allsum
from allsum.models import Cache, Checkpoint, Llama, generate, generation
from tests.models.helpers import edit_json, greedy_tokens, on_every_device, save_llama

TOKENS = np.random.default_rng(0).integers(0, 259, 140).tolist()
ENDS = [60, 126, 127, 128, 129, 140]  # pieces that start, fill and cross pages
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA_3}},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "window": {"model_type": "mistral", "sliding_window": 20},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3 with biases": {"model_type": "qwen3", "attention_bias": True, "mlp_bias": True},
    "some windows": {
        "model_type": "ministral",
        "sliding_window": 20,
        "layer_types": ["full_attention", "sliding_attention"],
    },
}


def logits_on_ranks(folder, ranks, device, dtype="float32", invariant=None):
    checkpoint = Checkpoint(folder)

    def compute(comm, tokens=TOKENS, ends=ENDS):
        model = Llama(comm, checkpoint, dtype, invariant=invariant)
        cache = Cache(model, len(tokens))
        cache.block_table = cache.block_table[:, ::-1].copy()
        pieces = np.split(np.array(tokens, np.int32), ends[:-1])
        logits = [model(allsum.to_device(piece, comm.device), cache) for piece in pieces]
        return np.array([allsum.to_device(row, "cpu") for row in logits], np.float32)

    first, *others = allsum.spawn(compute, ranks, threads=ranks == 1 or device == "cpu", device=device, timeout=50)
    for other in others:
        np.testing.assert_array_equal(other, first)
    return first


def peer_logits(peer):
    return peer(torch.tensor([TOKENS])).logits[0, np.array(ENDS) - 1].float().numpy()


def on_one_rank(folder, device, function):
    with allsum.init(device=device) as comm:
        return function(Llama(comm, Checkpoint(folder), "float32"))


@pytest.mark.parametrize(
    ("device", "ranks"),
    [("cpu", ranks) for ranks in (1, 2, 3, 5, 6)]
    + [pytest.param("cuda", ranks, marks=pytest.mark.gpus(1)) for ranks in (1, 2)],
)
def test_logits_are_those_of_transformers(tiny, device, ranks):
    np.testing.assert_allclose(logits_on_ranks(tiny.folder, ranks, device), peer_logits(tiny.peer), atol=1e-4)


@on_every_device
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_of_the_architecture(tmp_path, device, variant):
    peer = save_llama(tmp_path, **VARIANTS[variant])
    logits = logits_on_ranks(tmp_path, 2 if device == "cpu" else 1, device)
    np.testing.assert_allclose(logits, peer_logits(peer), atol=1e-4)


@on_every_device
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_qwen_generates_the_tokens_of_transformers(tmp_path, device, model_type):
    peer = save_llama(tmp_path, model_type, hidden_size=192)
    if model_type == "qwen2":  # whose published configs give no head_dim, and a window that they do not use
        fields = json.loads((tmp_path / "config.json").read_text()) | {"sliding_window": 8}
        del fields["head_dim"], fields["layer_types"]
        (tmp_path / "config.json").write_text(json.dumps(fields))
    tokens = on_one_rank(tmp_path, device, lambda model: list(generate(model, TOKENS[:50], 16, temperature=0)))
    assert tokens == greedy_tokens(peer, TOKENS[:50], 16)


@on_every_device
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_dtypes_err_at_most_twice_as_much_as_in_transformers(tiny, tmp_path, device, dtype):
    narrow = type(tiny.peer).from_pretrained(tiny.folder, dtype=dtype).requires_grad_(False)
    narrow.save_pretrained(tmp_path)
    theirs, exact = peer_logits(narrow), peer_logits(narrow.float())
    ours = logits_on_ranks(tmp_path, 2 if device == "cpu" else 1, device, dtype)
    assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize(("query_heads", "key_heads"), [(9, 3), (32, 8), (7, 7), (12, 1)])
def test_shares_cover_the_model_once_for_any_number_of_ranks(tiny, query_heads, key_heads):
    config = dataclasses.replace(Checkpoint(tiny.folder).config, query_heads=query_heads, key_heads=key_heads)
    for ranks in range(1, query_heads + 1):
        shares = config.shares(ranks)
        assert len(shares) == ranks
        assert all(map(all, shares))
        for name in ("query_heads", "inner", "vocabulary"):
            assert [index for share in shares for index in getattr(share, name)] == [*range(getattr(config, name))]
        for share in shares:
            assert {head * key_heads // query_heads for head in share.query_heads} == set(share.key_heads)


def test_each_rank_reads_only_its_share(tiny):
    class Counting(Checkpoint):
        elements = 0

        def read(self, *arguments):
            values = super().read(*arguments)
            self.elements += values.size
            return values

    def count(comm):
        Llama(comm, checkpoint := Counting(tiny.folder))
        return checkpoint.elements

    assert max(allsum.spawn(count, 2, threads=True, device="cpu")) < 0.52 * tiny.peer.num_parameters()


@on_every_device
def test_greedy_tokens_are_those_of_transformers(tiny, device, monkeypatch):
    monkeypatch.setattr(generation, "PROMPT_CHUNK_TOKENS", 32)
    tokens = on_one_rank(tiny.folder, device, lambda model: list(generate(model, TOKENS[:50], 32, temperature=0)))
    assert tokens == greedy_tokens(tiny.peer, TOKENS[:50], 32)


@on_every_device
def test_two_processes_draw_the_same_tokens(tiny, device):
    def draw(comm, folder=tiny.folder, prompt=TOKENS[:32]):
        model = Llama(comm, Checkpoint(folder))
        return [list(generate(model, prompt, 32, temperature=temperature)) for temperature in (0, 2)]

    first, second = allsum.spawn(draw, 2, device=device, timeout=50)
    assert first == second
    assert first[0] == greedy_tokens(tiny.peer, TOKENS[:32], 32) != first[1]


@on_every_device
def test_sampling_follows_its_seed_and_options(tiny, device):
    def check(model):
        def draw(**options):
            return list(generate(model, TOKENS[:32], 24, **options))

        assert draw(seed=1) == draw(seed=1) != draw(seed=2)
        assert draw() != draw()
        assert draw(top_k=1) == draw(top_p=1e-6) == draw(temperature=0)
        assert len(set(draw(temperature=1e6, seed=0))) > 18  # so each step has a seed of its own

    on_one_rank(tiny.folder, device, check)


def test_generation_ends_at_a_stop_token_and_at_the_end_of_the_context(tiny, folder):
    expected = greedy_tokens(tiny.peer, TOKENS[:60], 5)
    edit_json(folder / "config.json", max_position_embeddings=64)

    def check(model):
        assert list(generate(model, TOKENS[:60], 10**12, temperature=0)) == expected
        assert list(generate(model, TOKENS[:60], 9, temperature=0, stop_tokens=expected[2:3])) == expected[:3]

    on_one_rank(folder, "cpu", check)


@pytest.mark.gpus(1)
def test_a_decode_step_is_one_graph_that_other_allocations_leave_alone(tiny, monkeypatch):
    calls, forward = [], Llama.__call__
    monkeypatch.setattr(Llama, "__call__", lambda *arguments: calls.append(1) or forward(*arguments))

    def check(model):
        tokens, bystanders = [], []
        for token in generate(model, TOKENS[:32], 32, temperature=0):
            tokens.append(token)
            bystanders += [model.xp.zeros(size, "uint8") for size in (512, 1024, 2048) * 4]
        assert not any(array.get().any() for array in bystanders)
        return tokens

    assert on_one_rank(tiny.folder, "cuda", check) == greedy_tokens(tiny.peer, TOKENS[:32], 32)
    assert len(calls) == 3  # the prompt, the step that loads the kernels, and the capture
