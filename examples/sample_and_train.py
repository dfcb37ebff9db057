"""A step of reinforcement learning in which the sampler and the trainer have the same log-probabilities.

    python examples/sample_and_train.py HuggingFaceTB/SmolLM2-135M-Instruct

Two ranks sample, token by token and in a batch. One PyTorch process then scores each whole sequence with gradients.
Both use the same kernels with the same `segments`, so the bits are equal and the step needs no importance weights.
"""

import argparse

import torch

import allsum
from allsum.integrations import torch as ops
from allsum.models import Checkpoint, Llama, generate_batch

QUESTIONS, NEW_TOKENS, LEARNING_RATE = ["Name a river.", "Why is the sky blue?"], 12, 1e-4


def sample(comm, checkpoint, prompts):
    return generate_batch(Llama(comm, checkpoint, invariant=True), prompts, NEW_TOKENS, seeds=range(len(prompts)))


def log_probs(config, weights, tokens):
    """Of each token after the first. It is the model of `allsum.models`, for checkpoints without experts."""
    runs, positions = config.runs(ranks=1), torch.arange(len(tokens) - 1)
    frequencies = torch.tensor(config.frequencies, dtype=torch.float32)

    def linear(x, name, segments=1):
        return ops.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), segments)

    def norm(x, name):
        return ops.rms_norm(x, weights[f"{name}.weight"], config.eps) if f"{name}.weight" in weights else x

    def attend(x, name, window):
        q, k, v = (linear(x, f"{name}.{kind}_proj").unflatten(1, (-1, config.head_dim)) for kind in "qkv")
        q = ops.rotary_embedding(norm(q, f"{name}.q_norm"), positions, frequencies)
        k = ops.rotary_embedding(norm(k, f"{name}.k_norm"), positions, frequencies)
        options = {"causal": True, "window": window and (window - 1, 0), "seq_first": True}
        heads = ops.flash_attention(q[None], k[None], v[None], invariant=True, deterministic=True, **options)
        return linear(heads[0].flatten(1), f"{name}.o_proj", sum(runs.attention))

    x = weights["model.embed_tokens.weight"][tokens[:-1]]
    for index, window in enumerate(config.windows):
        layer = f"model.layers.{index}"
        x = x + attend(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", window)
        normed = norm(x, f"{layer}.post_attention_layernorm")
        inner = ops.swiglu(linear(normed, f"{layer}.mlp.gate_proj"), linear(normed, f"{layer}.mlp.up_proj"))
        x = x + linear(inner, f"{layer}.mlp.down_proj", sum(runs.inner))
    head = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
    return -ops.cross_entropy(linear(norm(x, "model.norm"), head), tokens[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    checkpoint = Checkpoint(parser.parse_args().model)
    prompts = [checkpoint.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in QUESTIONS]
    completions, _ = allsum.spawn(sample, 2, args=(checkpoint, prompts), device="cpu")

    names = [name for name in checkpoint.config.shapes() if name in checkpoint]
    weights = {name: torch.tensor(checkpoint.read(name, "float32"), requires_grad=True) for name in names}

    def scores():
        for prompt, completion in zip(prompts, completions, strict=True):
            yield log_probs(checkpoint.config, weights, torch.tensor(prompt + completion.tokens))[len(prompt) - 1 :]

    before = list(scores())
    for scored, completion in zip(before, completions, strict=True):
        assert torch.equal(scored, torch.from_numpy(completion.log_probs))
    print(f"all {sum(map(len, before))} log-probabilities have the sampler's bits")

    (before[1].sum() - before[0].sum()).backward()  # as if the first answer had earned the higher reward
    torch.optim.SGD(weights.values(), LEARNING_RATE).step()
    with torch.no_grad():
        first, second = (float(new.sum() - old.sum()) for old, new in zip(before, scores(), strict=True))
    print(f"the step changed the rewarded answer's log-probability by {first:+.3f}, and the other's by {second:+.3f}")


if __name__ == "__main__":
    main()
