"""A tensor-parallel Llama. The same lines run on NumPy arrays on the CPU and on CuPy arrays on a GPU.

Each rank holds some attention heads, some of the feed-forward width and some of the vocabulary. So every block ends
in a product that the ranks sum. An invariant model sums it in fixed runs, which gives the same bits on any ranks.
"""

import logging
from typing import Any, NamedTuple

import numpy as np

from allsum import kernels
from allsum.collectives.communicator import Communicator
from allsum.models.cache import Cache
from allsum.models.checkpoint import Checkpoint
from allsum.models.config import MOST_INVARIANT_RANKS, Config, Runs
from allsum.models.experts import Experts
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.libraries import import_cupy

DTYPES = ("float16", "bfloat16", "float32")


class _Linear(NamedTuple):
    weight: Array
    bias: Array | None


class _FeedForward(NamedTuple):
    gate_up: _Linear
    down: _Linear


class _Layer(NamedTuple):
    query_key_value: _Linear
    head_norms: list[Array]  # of queries and of keys, in Qwen3
    attention_out: _Linear
    mlp_norm: Array
    mlp: _FeedForward | Experts
    next_norm: Array  # of the next layer, or of the logits


def _choose_runs(comm: Communicator, config: Config, invariant: bool | None) -> Runs | None:
    """None for a model that is not invariant."""
    if not (invariant or invariant is None):
        return None
    if not (runs := config.runs(comm.size)):
        text = f"on {comm.size} ranks this model has other bits than on 1 to {MOST_INVARIANT_RANKS}"
        if invariant:
            raise ValueError(f"invariant is True, and {text}")
        if comm.rank == 0:
            logging.getLogger("allsum").warning("%s. invariant=False accepts that", text)
    return runs


class Llama:
    """This rank's share of the model. `dtype` defaults to the checkpoint's on a GPU, and to float32 on the CPU.

    An invariant model has the same logits on any ranks, in any batch, and however a sequence is cut into calls. With
    `invariant=None` it is one wherever it can be.
    """

    def __init__(
        self, comm: Communicator, checkpoint: Checkpoint, dtype: str | None = None, *, invariant: bool | None = None
    ) -> None:
        self.comm, self.config, self._checkpoint = comm, checkpoint.config, checkpoint
        self.dtype = dtype or ("float32" if comm.device == "cpu" else checkpoint.dtype)
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype is {dtype!r}; expected one of {', '.join(DTYPES)}")
        self.runs = _choose_runs(comm, self.config, invariant)
        self.invariant = self.runs is not None
        self.xp: Any = np if comm.device == "cpu" else import_cupy()
        shares = self.config.shares(comm.size, self.runs)
        self.share, self._vocabularies = shares[comm.rank], [len(share.vocabulary) for share in shares]

        # Tokens of other ranks look up the row of zeros.
        rows = self._read("model.embed_tokens.weight", self.share.vocabulary)
        self._embedding = self.xp.concatenate([rows, self.xp.zeros((1, self.config.hidden), self.dtype)])
        self._first_norm = self._read("model.layers.0.input_layernorm.weight")
        self._layers = list(map(self._read_layer, range(self.config.layers)))
        head = self._embedding[:-1] if checkpoint.is_tied else self._read("lm_head.weight", self.share.vocabulary)
        self._head, self._frequencies = _Linear(head, None), self.xp.asarray(self.config.frequencies, "float32")

    def __call__(self, tokens: Array, cache: Cache) -> Array:
        """Append `tokens` to `cache`, which must have room, and return the logits after the last, on every rank.

        For a cache of several sequences, `tokens` has a row for each, and so has the result.
        """
        logits = self.logits(self.hidden_states(tokens.reshape(1, -1) if tokens.ndim == 1 else tokens, cache)[:, -1])
        return logits[0] if tokens.ndim == 1 else logits

    def hidden_states(self, tokens: Array, cache: Cache) -> Array:
        """Append `[sequences, tokens]` to `cache`, and return what `logits` takes, for each of them."""
        if tokens.ndim != 2 or len(tokens) != len(cache.length) or not tokens.size:
            raise ValueError(
                f"tokens has shape {tokens.shape}; expected some for each of {len(cache.length)} sequences"
            )
        xp, vocabulary, runs = self.xp, self.share.vocabulary, self.runs
        positions = cache.length[:, np.newaxis] + xp.arange(tokens.shape[1], dtype="int32")
        part = self._embedding[xp.clip(tokens.ravel() - vocabulary.start, -1, len(vocabulary))]
        x, residual = self._sum_and_normalize(part, xp.zeros(part.shape, self.dtype), self._first_norm)
        for index, layer in enumerate(self._layers):
            x = self._attend(self._multiply(x, layer.query_key_value), positions, cache, index)
            x, residual = self._end_block(x, layer.attention_out, runs and runs.attention, residual, layer.mlp_norm)
            if isinstance(layer.mlp, Experts):
                x, residual = kernels.add_rms_norm(layer.mlp(x), residual, layer.next_norm, self.config.eps)
            else:
                x = kernels.swiglu(*xp.split(self._multiply(x, layer.mlp.gate_up), 2, axis=1))
                x, residual = self._end_block(x, layer.mlp.down, runs and runs.inner, residual, layer.next_norm)
        cache.length += tokens.shape[1]
        return x.reshape(*tokens.shape, -1)

    def logits(self, hidden_states: Array) -> Array:
        own = self._multiply(hidden_states, self._head)
        return self.comm.all_gather(own, axis=-1, counts=self._vocabularies) if self.comm.size > 1 else own

    def _multiply(self, x: Array, linear: _Linear) -> Array:
        return kernels.linear(x, *linear, segments=1 if self.invariant else None)

    def _end_block(self, x: Array, linear: _Linear, runs: Any, residual: Array, weight: Array) -> tuple[Array, Array]:
        """Sum the ranks' products, add the residual, and normalize for the next block."""
        if not runs:
            return self._sum_and_normalize(kernels.linear(x, *linear), residual, weight)
        if self.comm.size == 1:
            total = kernels.linear(x, *linear, segments=runs[0])
        else:
            total = self.comm.linear_all_reduce(x, *linear, segments=runs)
        return kernels.add_rms_norm(total, residual, weight, self.config.eps)

    def _sum_and_normalize(self, part: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
        fused = self.comm.all_reduce_rms_norm if self.comm.size > 1 else kernels.add_rms_norm
        return fused(part, residual, weight, self.config.eps)

    def _attend(self, projected: Array, positions: Array, cache: Cache, layer: int) -> Array:
        config, queries, keys = self.config, len(self.share.query_heads), len(self.share.key_heads)
        heads = projected.reshape(positions.size, -1, config.head_dim)
        if norms := self._layers[layer].head_norms:
            for some, weight in zip((heads[:, :queries], heads[:, queries : queries + keys]), norms, strict=True):
                kernels.rms_norm(some, weight, config.eps, out=some)
        turned = heads[:, : queries + keys]
        kernels.rotary_embedding(turned, positions.ravel(), self._frequencies, out=turned)

        by_head = heads.reshape(*positions.shape, -1, config.head_dim).swapaxes(1, 2)
        q, k, v = self.xp.split(by_head, [queries, queries + keys], axis=1)
        result = self.xp.empty((*positions.shape, queries, config.head_dim), self.dtype)
        kernels.flash_attention_decode(
            q,
            cache.keys[layer],
            cache.values[layer],
            cache.length,
            k_new=k,
            v_new=v,
            block_table=cache.block_table,
            causal=True,
            window=(window - 1, 0) if (window := config.windows[layer]) else None,
            invariant=self.invariant,
            out=result.swapaxes(1, 2),
        )
        return result.reshape(positions.size, -1)

    def _read_layer(self, index: int) -> _Layer:
        name, config, inner = f"model.layers.{index}", self.config, self.share.inner
        queries, keys = (range(heads.start * config.head_dim, heads.stop * config.head_dim) for heads in self.share[:2])
        mlp: _FeedForward | Experts
        if config.mixture and index in config.mixture.layers:
            mlp = Experts(self.comm, self._checkpoint, config.mixture, name, self.dtype, self.xp)
        else:
            gate_up = self._read_outputs(f"{name}.mlp", gate_proj=inner, up_proj=inner)
            mlp = _FeedForward(gate_up, self._read_inputs(f"{name}.mlp.down_proj", inner))
        following = f"model.layers.{index + 1}.input_layernorm" if index + 1 < config.layers else "model.norm"
        return _Layer(
            self._read_outputs(f"{name}.self_attn", q_proj=queries, k_proj=keys, v_proj=keys),
            [self._read(f"{name}.self_attn.{kind}_norm.weight") for kind in "qk" if config.normalizes_heads],
            self._read_inputs(f"{name}.self_attn.o_proj", queries),
            self._read(f"{name}.post_attention_layernorm.weight"),
            mlp,
            self._read(f"{following}.weight"),
        )

    def _read_outputs(self, block: str, **rows: range) -> _Linear:
        """Some rows of several projections of one input, joined into one product."""

        def join(kind: str) -> Array:
            return self.xp.concatenate([self._read(f"{block}.{name}.{kind}", part) for name, part in rows.items()])

        return _Linear(join("weight"), join("bias") if f"{block}.{min(rows)}.bias" in self._checkpoint else None)

    def _read_inputs(self, name: str, columns: range) -> _Linear:
        """Some columns of a projection. Where ranks sum their own products, only one may add the bias."""
        has_bias = f"{name}.bias" in self._checkpoint and (self.invariant or self.comm.rank == 0)
        bias = self._read(f"{name}.bias") if has_bias else None
        return _Linear(self._read(f"{name}.weight", range(self.config.hidden), columns), bias)

    def _read(self, name: str, *parts: range) -> Array:
        return to_device(self._checkpoint.read(name, self.dtype, *parts), self.comm.device)
