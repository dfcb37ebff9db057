"""The same bits on any ranks, in any batch, in prefill and decode, and for the trainer."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import allsum
from allsum.bench.decode import FIELDS, MODELS
from allsum.bench.invariance import RandomWeights
from allsum.cli import main
from allsum.models import Cache, Checkpoint, Llama, generate, generate_batch, generation, score
from tests.collectives.network.worlds import NCCL_ON_LOOPBACK, on_machines, require_nccl_for_a_shared_gpu
from tests.models.helpers import edit_json, greedy_tokens, save_llama
from tests.models.test_llama import TOKENS, logits_on_ranks, on_one_rank, peer_logits

PROMPTS = [TOKENS[:70], TOKENS[5:6], TOKENS[20:50]]
MIXTURES = {
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 20},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
}


def sampled_every_way(model, prompts, count):
    """The tokens and the bits of their log-probabilities, which must be alike in a batch, alone and from `score`."""
    completions = generate_batch(model, prompts, count, seeds=range(len(prompts)))
    (tokens, log_probs), (alone,) = completions[0], generate_batch(model, prompts[:1], count, seeds=[0])
    assert (tokens, log_probs.tobytes()) == (alone.tokens, alone.log_probs.tobytes())
    assert len(tokens) == count
    assert list(generate(model, prompts[0], 3, seed=0)) == tokens[:3]
    for prompt, (tokens, log_probs) in zip(prompts, completions, strict=True):
        assert score(model, prompt + tokens)[len(prompt) - 1 :].tobytes() == log_probs.tobytes()
    return [(tokens, log_probs.tobytes()) for tokens, log_probs in completions]


def on_ranks(folder, ranks, function, dtype="float32", device="cpu"):
    checkpoint = Checkpoint(folder)
    first, *others = allsum.spawn(
        lambda comm: function(Llama(comm, checkpoint, dtype)),
        ranks,
        threads=ranks == 1 or device == "cpu",
        device=device,
    )
    assert others == [first] * (ranks - 1)
    return first


@pytest.mark.parametrize(("dtype", "counts"), [("float32", [2, 3, 5, 6]), ("bfloat16", [2, 3])])
def test_log_probabilities_are_the_same_on_any_ranks_in_any_batch_and_from_score(tiny, dtype, counts):
    first, *others = (
        on_ranks(tiny.folder, ranks, lambda model: sampled_every_way(model, PROMPTS, 8), dtype)
        for ranks in [1, *counts]
    )
    assert others == [first] * len(counts)


@pytest.mark.gpus(1)
def test_generation_on_a_gpu_is_the_same_on_any_ranks_in_any_batch_and_from_score(tiny):
    one, three = (
        on_ranks(tiny.folder, ranks, lambda model: sampled_every_way(model, PROMPTS, 8), "bfloat16", "cuda")
        for ranks in (1, 3)
    )
    assert one == three


@pytest.mark.gpus(1)
def test_the_shapes_of_llama_3_8b_have_the_same_logits_on_any_ranks_and_in_any_batch():
    weights = RandomWeights(4096, **dict(zip(FIELDS, MODELS["8b"], strict=True)) | {FIELDS[0]: 2})
    tokens = np.random.default_rng(0).integers(0, 128_256, (64, 1100), np.int32)

    def logits(comm, ways):
        """After the first sequence's last token. Each way is a batch, and where its prompt ends."""
        model, results = Llama(comm, weights, "bfloat16"), []
        for batch, cut in ways:
            cache = Cache(model, [1100] * batch)
            cache.keys[...] = cache.values[...] = 0
            cache.length[1:] = cut  # the other sequences only keep it company
            model(model.xp.asarray(tokens[0, :cut]), cache[:1])
            results.append(model(model.xp.asarray(tokens[:batch, cut:]), cache)[0].get().tobytes())
        return results

    every = {1: [(1, 600), (1, 1099), (7, 1099), (64, 1099)], 2: [(16, 1099)], 4: [(1, 1090)], 8: [(64, 1099)]}
    runs = (allsum.spawn(logits, ranks, args=(ways,), threads=True, device="cuda") for ranks, ways in every.items())
    (only,) = {result for run in runs for results in run for result in results}
    assert 0.1 < np.frombuffer(only, "bfloat16").astype("f4").std() < 10


def test_a_model_that_is_not_invariant_is_right_too_and_has_other_bits(tiny):
    one, two = (logits_on_ranks(tiny.folder, ranks, "cpu", invariant=False) for ranks in (1, 2))
    np.testing.assert_allclose(two, peer_logits(tiny.peer), atol=1e-4)
    assert (one != two).any()


def test_scores_are_those_of_transformers(tiny, monkeypatch):
    import torch

    monkeypatch.setattr(generation, "PROMPT_CHUNK_TOKENS", 64)
    monkeypatch.setattr(generation, "_SCORED_ROWS", 50)
    expected = tiny.peer(torch.tensor([TOKENS])).logits[0].log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
    scores, none = on_one_rank(tiny.folder, "cpu", lambda model: (score(model, TOKENS), score(model, TOKENS[:1])))
    assert (scores.dtype, none.shape) == (np.float32, (0,))
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_each_sequence_of_a_batch_ends_by_itself(tiny, folder):
    edit_json(folder / "config.json", max_position_embeddings=72)
    expected = [greedy_tokens(tiny.peer, prompt, count) for prompt, count in zip(PROMPTS, (3, 9, 9), strict=True)]
    stop, expected[1] = expected[1][4], expected[1][:5]

    def check(model):
        completions = generate_batch(model, PROMPTS, 9, temperature=0, stop_tokens=[stop])
        for prompt, (tokens, log_probs) in zip(PROMPTS, completions, strict=True):
            np.testing.assert_array_equal(log_probs, score(model, prompt + tokens)[len(prompt) - 1 :])
        assert generate_batch(model, [], 9) == []
        assert len({tuple(each.tokens) for each in generate_batch(model, [PROMPTS[1]] * 2, 9, temperature=9)}) == 2
        return [each.tokens for each in completions]

    assert on_one_rank(folder, "cpu", check) == expected


def test_bad_arguments(tiny):
    def check(model):
        for call, error, message in [
            (lambda: generate_batch(model, PROMPTS, 4, seeds=[1]), ValueError, "one for each of the 3 prompts"),
            (lambda: generate_batch(model, [[1], []], 4), ValueError, "the prompt has no tokens"),
            (lambda: generate_batch(model, [1, 2], 4), TypeError, "the prompt is 1; expected a sequence of token ids"),
            (lambda: generate(model, "text", 4), TypeError, "expected a sequence of token ids"),
            (lambda: score(model, [1, 259]), ValueError, "holds token 259"),
            (lambda: score(model, []), ValueError, "no tokens"),
            (lambda: model(np.zeros(1, "int32"), Cache(model, [4, 4])), ValueError, "for each of 2 sequences"),
            (lambda: model(np.zeros((2, 65), "int32"), Cache(model, [4, 99])), ValueError, "names page -1"),
        ]:
            with pytest.raises(error, match=message):
                call()

    on_one_rank(tiny.folder, "cpu", check)


@pytest.mark.parametrize(
    ("query_heads", "key_heads", "inner", "totals"),
    [(32, 8, 14336, (8, 8)), (9, 3, 1536, (9, 8)), (28, 4, 18944, (28, 8)), (64, 8, 99, (8, 9)), (2, 1, 7, (2, 7))],
)
def test_up_to_eight_ranks_hold_whole_runs_of_one_size(tiny, query_heads, key_heads, inner, totals):
    sizes = {"query_heads": query_heads, "key_heads": key_heads, "inner": inner}
    config = dataclasses.replace(Checkpoint(tiny.folder).config, **sizes)
    for ranks in range(1, min(query_heads, 8) + 1):
        runs = config.runs(ranks)
        assert tuple(map(sum, runs)) == totals
        for share, attention, feed_forward in zip(config.shares(ranks, runs), *runs, strict=True):
            assert len(share.query_heads) * totals[0] == attention * query_heads
            assert len(share.inner) * totals[1] == feed_forward * inner


def test_more_ranks_say_once_that_their_bits_differ(tmp_path, caplog):
    save_llama(tmp_path, num_attention_heads=12, num_key_value_heads=1, num_hidden_layers=1)
    assert on_ranks(tmp_path, 9, lambda model: model.invariant) is False
    assert caplog.text.count("on 9 ranks this model has other bits than on 1 to 8") == 1
    checkpoint = Checkpoint(tmp_path)
    with pytest.raises(ValueError, match="invariant is True, and on 9 ranks"):
        allsum.spawn(lambda comm: Llama(comm, checkpoint, invariant=True), 9, threads=True, device="cpu")


@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        ("mixtral", {}),
        ("qwen3_moe", {}),
        (
            "qwen3_moe",
            {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2, "attention_bias": True},
        ),
    ],
)
def test_a_mixture_has_the_logits_of_transformers_with_the_same_bits_on_any_ranks(tmp_path, model_type, more):
    peer = save_llama(tmp_path, model_type, **MIXTURES[model_type] | more)
    first, *others = (logits_on_ranks(tmp_path, ranks, "cpu") for ranks in (1, 2, 4))
    np.testing.assert_allclose(first, peer_logits(peer), atol=1e-4)
    np.testing.assert_array_equal(others, [first] * 2)
    on_ranks(tmp_path, 2, lambda model: sampled_every_way(model, PROMPTS, 3), "bfloat16")


@pytest.mark.gpus(1)
@pytest.mark.parametrize("model_type", MIXTURES)
def test_a_mixture_on_a_gpu(tmp_path, model_type):
    peer = save_llama(tmp_path, model_type, **MIXTURES[model_type])
    first, *others = (logits_on_ranks(tmp_path, ranks, "cuda") for ranks in (1, 2, 4))
    np.testing.assert_allclose(first, peer_logits(peer), atol=1e-4)
    np.testing.assert_array_equal(others, [first] * 2)
    on_ranks(tmp_path, 2, lambda model: sampled_every_way(model, PROMPTS, 4), "bfloat16", "cuda")


@pytest.mark.gpus(1)
def test_a_mixture_that_decodes_in_a_graph_through_nccl_has_the_bits_of_one_rank(tmp_path, monkeypatch):
    require_nccl_for_a_shared_gpu()
    for name, value in NCCL_ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    save_llama(tmp_path, "qwen3_moe", **MIXTURES["qwen3_moe"])

    def sample(parent):
        with on_machines(parent, "ab", timeout=120) as comm:
            return sampled_every_way(Llama(comm, Checkpoint(tmp_path), "bfloat16"), PROMPTS, 4)

    alone = on_ranks(tmp_path, 1, lambda model: sampled_every_way(model, PROMPTS, 4), "bfloat16", "cuda")
    assert allsum.spawn(sample, 2, device="cuda") == [alone] * 2


def test_the_command_completes_several_prompts(tiny, capsys):
    command = ["generate", str(tiny.folder), "--device", "cpu", "--raw", "--max-tokens", "6"]

    def output_of(*options):
        assert main([*command, *options]) == 0
        return capsys.readouterr().out

    both = ["--prompt", "hello", "--prompt", "a", "--seed", "4"]
    lines = [json.loads(line) for line in output_of(*both, "--json").splitlines()]
    assert output_of(*both) == f"{lines[0]['text']}\n\n{lines[1]['text']}\n"
    assert output_of("--prompt", "a", "--seed", "5") == lines[1]["text"] + "\n"
    for line in lines:
        scores = on_one_rank(
            tiny.folder, "cpu", lambda model, line=line: score(model, line["prompt_tokens"] + line["tokens"])
        )
        assert (line["version"], line["log_probs"]) == (1, scores[-6:].tolist())


def test_the_trainer_of_the_example_has_the_samplers_bits(tiny):
    example = Path(__file__).parents[2] / "examples" / "sample_and_train.py"
    result = subprocess.run([sys.executable, example, tiny.folder], capture_output=True, text=True, timeout=240)
    assert "all 24 log-probabilities have the sampler's bits" in result.stdout, result.stderr
    assert re.search(r"by \+\S+, and the other's by -", result.stdout)
