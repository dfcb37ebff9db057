"""A tensor-parallel Llama. The same lines run on NumPy arrays on the CPU and on CuPy arrays on a GPU.

Each rank holds some attention heads, some of the feed-forward width and some of the vocabulary. So every block ends
in a partial sum, and one kernel adds up the ranks' parts, adds the residual and normalizes for the next block.
"""

from typing import Any, NamedTuple

import numpy as np

from allsum import kernels
from allsum.collectives.communicator import Communicator
from allsum.models.checkpoint import Checkpoint
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.libraries import import_cupy

DTYPES = ("float16", "bfloat16", "float32")
PAGE_TOKENS = 64


class _Linear(NamedTuple):
    weight: Array
    bias: Array | None


class _Layer(NamedTuple):
    attention_norm: Array
    query_key_value: _Linear
    head_norms: list[Array]  # of queries and of keys, in Qwen3
    attention_out: _Linear
    mlp_norm: Array
    gate_up: _Linear
    down: _Linear


class Cache:
    """One sequence's keys and values, in pages. Its length stays on the device, where a replayed graph advances it."""

    def __init__(self, model: "Llama", tokens: int) -> None:
        xp, config, pages = model.xp, model.config, -(-tokens // PAGE_TOKENS)
        shape = (2, config.layers, pages, len(model.share.key_heads), PAGE_TOKENS, config.head_dim)
        self.keys, self.values = xp.empty(shape, model.dtype)
        self.block_table = xp.arange(pages, dtype="int32").reshape(1, pages)
        self.length = xp.zeros(1, "int32")


class Llama:
    """This rank's share of the model. `dtype` defaults to the checkpoint's on a GPU, and to float32 on the CPU."""

    def __init__(self, comm: Communicator, checkpoint: Checkpoint, dtype: str | None = None) -> None:
        self.comm, self.config, self._checkpoint = comm, checkpoint.config, checkpoint
        self.dtype = dtype or ("float32" if comm.device == "cpu" else checkpoint.dtype)
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype is {dtype!r}; expected one of {', '.join(DTYPES)}")
        self.xp: Any = np if comm.device == "cpu" else import_cupy()
        shares = self.config.shares(comm.size)
        self.share, self._vocabularies = shares[comm.rank], [len(share.vocabulary) for share in shares]

        # Tokens of other ranks look up the row of zeros.
        rows = self._read("model.embed_tokens.weight", self.share.vocabulary)
        self._embedding = self.xp.concatenate([rows, self.xp.zeros((1, self.config.hidden), self.dtype)])
        self._layers = [self._read_layer(f"model.layers.{index}") for index in range(self.config.layers)]
        self._norm = self._read("model.norm.weight")
        self._head = self._embedding[:-1] if checkpoint.is_tied else self._read("lm_head.weight", self.share.vocabulary)
        self._frequencies = self.xp.asarray(self.config.frequencies, "float32")

    def __call__(self, tokens: Array, cache: Cache) -> Array:
        """Append `tokens` to `cache`, which must have room, and return the logits after the last, on every rank."""
        xp, vocabulary = self.xp, self.share.vocabulary
        positions = cache.length + xp.arange(len(tokens), dtype="int32")
        part = self._embedding[xp.clip(tokens - vocabulary.start, -1, len(vocabulary))]
        residual = xp.zeros(part.shape, self.dtype)
        for index, layer in enumerate(self._layers):
            x, residual = self._sum_and_normalize(part, residual, layer.attention_norm)
            x = self._attend(kernels.linear(x, *layer.query_key_value), positions, cache, index)
            part = kernels.linear(x, *layer.attention_out)

            x, residual = self._sum_and_normalize(part, residual, layer.mlp_norm)
            gate, up = xp.split(kernels.linear(x, *layer.gate_up), 2, axis=1)
            part = kernels.linear(kernels.swiglu(gate, up), *layer.down)

        x, _ = self._sum_and_normalize(part[-1:], residual[-1:], self._norm)
        logits = kernels.linear(x[0], self._head)
        cache.length += len(tokens)
        return self.comm.all_gather(logits, counts=self._vocabularies) if self.comm.size > 1 else logits

    def _sum_and_normalize(self, part: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
        fused = self.comm.all_reduce_rms_norm if self.comm.size > 1 else kernels.add_rms_norm
        return fused(part, residual, weight, self.config.eps)

    def _attend(self, projected: Array, positions: Array, cache: Cache, layer: int) -> Array:
        config, queries, keys = self.config, len(self.share.query_heads), len(self.share.key_heads)
        heads = projected.reshape(len(positions), -1, config.head_dim)
        if norms := self._layers[layer].head_norms:
            for some, weight in zip((heads[:, :queries], heads[:, queries : queries + keys]), norms, strict=True):
                kernels.rms_norm(some, weight, config.eps, out=some)
        turned = heads[:, : queries + keys]
        kernels.rotary_embedding(turned, positions, self._frequencies, out=turned)

        q, k, v = self.xp.split(heads.swapaxes(0, 1)[np.newaxis], [queries, queries + keys], axis=1)
        result = self.xp.empty((len(positions), queries, config.head_dim), self.dtype)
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
            out=result.swapaxes(0, 1)[np.newaxis],
        )
        return result.reshape(len(positions), -1)

    def _read_layer(self, name: str) -> _Layer:
        dim, inner = self.config.head_dim, self.share.inner
        queries, keys = (range(heads.start * dim, heads.stop * dim) for heads in self.share[:2])
        return _Layer(
            self._read(f"{name}.input_layernorm.weight"),
            self._read_outputs(f"{name}.self_attn", q_proj=queries, k_proj=keys, v_proj=keys),
            [self._read(f"{name}.self_attn.{kind}_norm.weight") for kind in "qk" if self.config.normalizes_heads],
            self._read_inputs(f"{name}.self_attn.o_proj", queries),
            self._read(f"{name}.post_attention_layernorm.weight"),
            self._read_outputs(f"{name}.mlp", gate_proj=inner, up_proj=inner),
            self._read_inputs(f"{name}.mlp.down_proj", inner),
        )

    def _read_outputs(self, block: str, **rows: range) -> _Linear:
        """Some rows of several projections of one input, joined into one product."""

        def join(kind: str) -> Array:
            return self.xp.concatenate([self._read(f"{block}.{name}.{kind}", part) for name, part in rows.items()])

        return _Linear(join("weight"), join("bias") if f"{block}.{min(rows)}.bias" in self._checkpoint else None)

    def _read_inputs(self, name: str, columns: range) -> _Linear:
        """Some columns of a projection. The ranks' results are summed, so only one adds the bias."""
        bias = self._read(f"{name}.bias") if self.comm.rank == 0 and f"{name}.bias" in self._checkpoint else None
        return _Linear(self._read(f"{name}.weight", range(self.config.hidden), columns), bias)

    def _read(self, name: str, *parts: range) -> Array:
        return to_device(self._checkpoint.read(name, self.dtype, *parts), self.comm.device)
