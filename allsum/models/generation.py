"""The loop that draws one token after another, and the log-probabilities of given ones."""

import functools
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from allsum import kernels
from allsum.kernels.operands import AT_LEAST_ONE, NOT_NEGATIVE, PROBABILITY, WHOLE
from allsum.models.cache import Cache
from allsum.models.llama import Llama
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.temporaries import private_pool

PROMPT_CHUNK_TOKENS = 2048  # bounds the activations of a long prompt, and still fills the tensor cores
_SCORED_ROWS = 256  # bounds the logits


class Completion(NamedTuple):
    tokens: list[int]
    log_probs: Array  # NumPy's float32: the model's own for each token, before temperature or cut-offs


class _Options(NamedTuple):
    max_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_tokens: Collection[int] = ()


class _Draw(NamedTuple):
    prompt: int
    token: int
    log_prob: float


def generate(
    model: Llama,
    prompt: Sequence[int],
    max_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop_tokens: Collection[int] = (),
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`: up to `max_tokens`, a stop token, or the end of the context.

    Every rank must make this call with the same arguments and take as many tokens, and all get the same ones.
    """
    options = _Options(max_tokens, temperature, top_k, top_p, stop_tokens)
    return (draw.token for draw in _draws(model, [prompt], [seed], options, with_log_probs=False))


def generate_batch(
    model: Llama,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    *,
    seeds: Sequence[int] | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: Collection[int] = (),
) -> list[Completion]:
    """`generate` for prompts of any lengths at once, each with its own seed."""
    if seeds is not None and len(seeds) != len(prompts):
        raise ValueError(f"seeds has {len(seeds)} items; expected one for each of the {len(prompts)} prompts")
    options = _Options(max_tokens, temperature, top_k, top_p, stop_tokens)
    drawn: list[list[_Draw]] = [[] for _ in prompts]
    for draw in _draws(model, prompts, [None] * len(prompts) if seeds is None else seeds, options, with_log_probs=True):
        drawn[draw.prompt].append(draw)
    return [
        Completion([each.token for each in own], np.array([each.log_prob for each in own], "float32")) for own in drawn
    ]


def score(model: Llama, tokens: Sequence[int]) -> Array:
    """The log-probability of each token after the first, as NumPy's float32. Every rank must make this call."""
    model.config.require_prompt(tokens[:-1] if len(tokens) > 1 else tokens)
    model.config.require_prompt(tokens[-1:])
    sequence, losses = model.xp.asarray(tokens, "int32"), model.xp.empty(len(tokens) - 1, "float32")
    cache, inputs, targets = Cache(model, len(tokens)), sequence[:-1], sequence[1:]
    for start in range(0, len(inputs), PROMPT_CHUNK_TOKENS):
        states = model.hidden_states(inputs[np.newaxis, start : start + PROMPT_CHUNK_TOKENS], cache)[0]
        for first in range(0, len(states), _SCORED_ROWS):
            logits = model.logits(states[first : first + _SCORED_ROWS])
            rows = slice(start + first, start + first + len(logits))
            kernels.cross_entropy(logits, targets[rows], out=losses[rows])
    model.comm.synchronize()
    return -to_device(losses, "cpu")


class _Batch(NamedTuple):
    """What stays on the device for each sequence that goes on."""

    cache: Cache
    tokens: Array
    seeds: Array
    losses: Array

    def select(self, sequences: Any) -> "_Batch":
        return _Batch._make(each[sequences] for each in self)


def _draws(
    model: Llama, prompts: Sequence[Sequence[int]], seeds: Sequence[int | None], options: _Options, with_log_probs: bool
) -> Iterator[_Draw]:
    """It checks its arguments at once, and starts on the prompts when the first item is taken."""
    for prompt, seed in zip(prompts, seeds, strict=True):
        model.config.require_prompt(prompt)
        check_options(*options[:4], seed)
    if not len(prompts):
        return iter(())
    if any(seed is None for seed in seeds):
        seeds = model.comm.broadcast_object([secrets.randbits(64) if seed is None else seed for seed in seeds])
    # The last token is never read back.
    left = [min(options.max_tokens, model.config.context + 1 - len(prompt)) for prompt in prompts]
    xp, cache = model.xp, Cache(model, [len(prompt) + count - 1 for prompt, count in zip(prompts, left, strict=True)])
    words = xp.asarray(np.concatenate([np.random.SeedSequence(seed).generate_state(1, np.uint64) for seed in seeds]))

    def step(batch: _Batch, tokens: Array) -> None:
        logits = model(tokens, batch.cache)
        kernels.top_p_sample(logits, batch.seeds, options.top_p, options.temperature, k=options.top_k, out=batch.tokens)
        if with_log_probs:
            kernels.cross_entropy(logits, batch.tokens, out=batch.losses)
        xp.add(batch.seeds, np.uint64(1), out=batch.seeds)

    def stream(batch: _Batch) -> Iterator[_Draw]:
        for index, prompt in enumerate(prompts):
            for start in range(0, len(prompt), PROMPT_CHUNK_TOKENS):
                chunk = xp.asarray(prompt[start : start + PROMPT_CHUNK_TOKENS], "int32")
                step(batch.select(slice(index, index + 1)), chunk[np.newaxis])
        indices, steps = list(range(len(prompts))), None
        while True:
            log_probs = (-loss for loss in batch.losses.tolist()) if with_log_probs else [0.0] * len(indices)
            draws = list(map(_Draw, indices, batch.tokens.tolist(), log_probs))
            model.comm.synchronize()  # raises if a rank was lost, which leaves the tokens undefined
            for index in indices:
                left[index] -= 1
            going = [i for i, each in enumerate(draws) if left[each.prompt] and each.token not in options.stop_tokens]
            if not going:
                yield from draws
                return
            if len(going) < len(indices):
                indices, batch, steps = [indices[i] for i in going], batch.select(xp.asarray(going)), None
            steps = steps or _repeated(functools.partial(step, batch, batch.tokens[:, np.newaxis]), xp)
            if xp is np:
                yield from draws
                next(steps)
            else:
                next(steps)  # the GPU works on the next tokens while the caller handles these
                yield from draws

    return stream(_Batch(cache, xp.empty(len(prompts), "int32"), words, xp.empty(len(prompts), "float32")))


def check_options(max_tokens: int, temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
    AT_LEAST_ONE.number(max_tokens, "max_tokens")
    NOT_NEGATIVE.number(temperature, "temperature")
    AT_LEAST_ONE.number(1 if top_k is None else top_k, "top_k")
    PROBABILITY.number(top_p, "top_p")
    WHOLE.number(seed or 0, "seed")


def _repeated(step: Callable[[], None], xp: Any) -> Iterator[None]:
    """Run `step` once for each item taken. On a GPU the first run loads its kernels, and the rest replay one graph."""
    step()
    yield
    while xp is np:
        step()
        yield
    with private_pool() as _memory_of_the_graph, xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            step()
        finally:
            graph = stream.end_capture()
    while True:
        graph.launch()
        yield
