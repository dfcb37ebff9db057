"""A Llama's sizes as transformers reads them from config.json, and each rank's share of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

ARCHITECTURES = {
    "llama": ["LlamaForCausalLM"],
    "mistral": ["MistralForCausalLM"],
    "ministral": ["MinistralForCausalLM", "MistralForCausalLM"],  # also what a Mistral with layer_types is read as
    "qwen2": ["Qwen2ForCausalLM"],
    "qwen3": ["Qwen3ForCausalLM"],
    "mixtral": ["MixtralForCausalLM"],
    "qwen3_moe": ["Qwen3MoeForCausalLM"],
}
MOST_INVARIANT_RANKS = 8  # runs are chosen to suit up to so many. More runs make slower products
ROTARY_SCALINGS = ("default", "linear", "llama3")

# Fields that change what transformers computes, and the values of them that are built.
_BUILT: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "quantization_config": (None, {}),
    "attention_chunk_size": (None,),
    "per_layer_config": (None, {}),
}
_ALIGNMENT = 8  # elements; shares that are whole 16-byte vectors take the fastest kernels


class Share(NamedTuple):
    """What one rank holds."""

    query_heads: range
    key_heads: range
    inner: range  # of the feed-forward block
    vocabulary: range


class Runs(NamedTuple):
    """How many runs each rank holds of the two products that ranks sum."""

    attention: tuple[int, ...]
    inner: tuple[int, ...]


class Mixture(NamedTuple):
    """The feed-forward blocks that are mixtures of experts."""

    layers: tuple[int, ...]
    experts: int
    chosen: int  # for each token
    inner: int
    normalizes: bool  # the chosen experts' weights, to a sum of 1
    block: str
    projections: tuple[str, str, str]  # gate, up and down

    def names_of(self, expert: int) -> list[str]:
        return [f"{self.block}.experts.{expert}.{projection}" for projection in self.projections]


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    inner: int
    query_heads: int
    key_heads: int
    head_dim: int
    vocabulary: int
    context: int
    windows: tuple[int | None, ...]  # for each layer, how many keys a query sees, its own included
    eps: float
    frequencies: tuple[float, ...]
    biased: tuple[str, ...]  # how the names of the projections with a bias start
    normalizes_heads: bool  # of queries and keys, before they are turned
    tied: bool
    mixture: Mixture | None

    @classmethod
    def of(cls, config: Any) -> Self:
        """From a config of transformers. Whatever the model would compute differently is refused."""
        fields = config.to_dict()
        require_architecture(fields)
        for name, built in _BUILT.items():
            if name in fields and fields[name] not in built:
                raise ValueError(f"{name} in config.json is {fields[name]!r}, which is not built")
        hidden, query_heads = _positive(fields, "hidden_size"), _positive(fields, "num_attention_heads")
        key_heads = _positive(fields, "num_key_value_heads")
        if query_heads % key_heads:
            raise ValueError(f"config.json has {query_heads} heads, which its {key_heads} key heads do not divide")
        head_dim = hidden // query_heads if fields.get("head_dim") is None else _positive(fields, "head_dim")
        return cls(
            layers=_positive(fields, "num_hidden_layers"),
            hidden=hidden,
            inner=_positive(fields, "intermediate_size"),
            query_heads=query_heads,
            key_heads=key_heads,
            head_dim=head_dim,
            vocabulary=_positive(fields, "vocab_size"),
            context=_positive(fields, "max_position_embeddings"),
            windows=_windows(fields),
            eps=_positive(fields, "rms_norm_eps"),
            frequencies=_frequencies(config.rope_parameters, head_dim),
            biased=_biased(fields),
            normalizes_heads=config.model_type in ("qwen3", "qwen3_moe"),
            tied=config.tie_word_embeddings,
            mixture=_mixture(config),
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of a checkpoint."""
        hidden, queries, keys = self.hidden, self.query_heads * self.head_dim, self.key_heads * self.head_dim
        projections = {
            **{"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)},
            **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, hidden)),
            **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (self.inner, hidden)),
            "mlp.down_proj": (hidden, self.inner),
        }
        layer: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in projections.items()}
        layer |= dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (hidden,))
        layer |= {f"{name}.bias": shape[:1] for name, shape in projections.items() if name.startswith(self.biased)}
        if self.normalizes_heads:
            layer |= dict.fromkeys(["self_attn.q_norm.weight", "self_attn.k_norm.weight"], (self.head_dim,))
        layers = [layer] * self.layers
        if mixture := self.mixture:
            sparse = {name: shape for name, shape in layer.items() if not name.startswith("mlp.")}
            sparse[f"{mixture.block}.gate.weight"] = mixture.experts, hidden
            for gate, up, down in map(mixture.names_of, range(mixture.experts)):
                sparse |= dict.fromkeys([f"{gate}.weight", f"{up}.weight"], (mixture.inner, hidden))
                sparse[f"{down}.weight"] = hidden, mixture.inner
            layers = [sparse if index in mixture.layers else layer for index in range(self.layers)]
        return {
            **dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (self.vocabulary, hidden)),
            **{f"model.layers.{i}.{name}": shape for i, each in enumerate(layers) for name, shape in each.items()},
            "model.norm.weight": (hidden,),
        }

    @property
    def most_ranks(self) -> int:
        return min(self.query_heads, self.inner, self.vocabulary)

    def shares(self, ranks: int, runs: Runs | None = None) -> list[Share]:
        """Ranks divide the key heads. Where they outnumber those, several hold one and divide its query heads."""
        if ranks > self.most_ranks:
            raise ValueError(
                f"{ranks} ranks are too many for a model of {self.query_heads} attention heads; "
                f"use at most {self.most_ranks}"
            )
        group = self.query_heads // self.key_heads
        if ranks <= self.key_heads:
            heads = [(range(keys.start * group, keys.stop * group), keys) for keys in divide(self.key_heads, ranks)]
        else:
            heads = [
                (range(key * group + queries.start, key * group + queries.stop), range(key, key + 1))
                for key, holders in enumerate(divide(ranks, self.key_heads))
                for queries in divide(group, len(holders))
            ]
        inners = divide(self.inner, ranks, self.inner // sum(runs.inner) if runs else _ALIGNMENT)
        others = inners, divide(self.vocabulary, ranks, _ALIGNMENT)
        return [Share(*pair, inner, vocabulary) for pair, inner, vocabulary in zip(heads, *others, strict=True)]

    def runs(self, ranks: int) -> Runs | None:
        """Their totals are the same for any number of ranks, and so are the bits. None if a rank would split a run."""
        counts = range(1, min(self.most_ranks, MOST_INVARIANT_RANKS) + 1)
        run_heads = math.gcd(*(len(share.query_heads) for count in counts for share in self.shares(count)))
        inner_runs = next(total for total in range(len(counts), self.inner + 1) if self.inner % total == 0)
        heads = [len(share.query_heads) for share in self.shares(ranks)]
        if ranks > inner_runs or any(count % run_heads for count in heads):
            return None
        return Runs(tuple(count // run_heads for count in heads), tuple(map(len, divide(inner_runs, ranks))))

    def require_prompt(self, prompt: Sequence[int]) -> None:
        if not hasattr(prompt, "__len__") or not all(hasattr(token, "__index__") for token in prompt):
            raise TypeError(f"the prompt is {prompt!r:.60}; expected a sequence of token ids")
        if not len(prompt):
            raise ValueError("the prompt has no tokens")
        if len(prompt) > self.context:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and the model's context length is {self.context}")
        if outside := [token for token in prompt if not 0 <= token < self.vocabulary]:
            raise ValueError(f"the prompt holds token {outside[0]}, and the model's vocabulary is {self.vocabulary}")


def divide(length: int, parts: int, unit: int = 1) -> list[range]:
    unit = unit if length >= unit * parts else 1
    ends = [length // unit * part // parts * unit for part in range(parts)]
    return list(map(range, ends, [*ends[1:], length]))


def require_architecture(fields: Mapping[str, Any]) -> None:
    kind = fields.get("model_type")
    built = ARCHITECTURES.get(str(kind), [])
    for name in fields.get("architectures") or built or [kind]:
        if name not in built:
            known = ", ".join(names[0] for names in ARCHITECTURES.values())
            raise ValueError(f"the checkpoint's architecture is {name} (model_type {kind!r}); allsum runs {known}")


def _positive(fields: Mapping[str, Any], name: str) -> Any:
    value = fields.get(name)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} in config.json is {value!r}; expected a positive number")
    return value


def _biased(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """A model pays no heed to the flags of other types."""
    if fields["model_type"] == "qwen2":
        return "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    attention = {"self_attn": "attention_bias"}
    flags = {"llama": attention | {"mlp": "mlp_bias"}, "qwen3": attention, "qwen3_moe": attention}
    return tuple(block for block, flag in flags.get(fields["model_type"], {}).items() if fields[flag])


def _mixture(config: Any) -> Mixture | None:
    if config.model_type not in ("mixtral", "qwen3_moe"):
        return None
    fields = config.to_dict() | {"num_experts": config.num_experts}  # which has two names
    experts, chosen = _positive(fields, "num_experts"), _positive(fields, "num_experts_per_tok")
    if chosen > experts:
        raise ValueError(f"num_experts_per_tok in config.json is {chosen}; expected at most its {experts} experts")
    layers = tuple(range(config.num_hidden_layers))
    if config.model_type == "mixtral":
        return Mixture(layers, experts, chosen, config.intermediate_size, True, "block_sparse_moe", ("w1", "w3", "w2"))
    step, inner = _positive(fields, "decoder_sparse_step"), _positive(fields, "moe_intermediate_size")
    layers = tuple(layer for layer in layers[step - 1 :: step] if layer not in config.mlp_only_layers)
    return Mixture(layers, experts, chosen, inner, config.norm_topk_prob, "mlp", ("gate_proj", "up_proj", "down_proj"))


def _windows(fields: Mapping[str, Any]) -> tuple[int | None, ...]:
    window = None if fields.get("sliding_window") is None else _positive(fields, "sliding_window")
    usual = "sliding_attention" if window else "full_attention"
    kinds = fields.get("layer_types") or [usual] * fields["num_hidden_layers"]
    built = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if fields["model_type"] in ("mixtral", "qwen3_moe"):  # transformers gives all their layers one mask
        built = {usual: window}
    if unknown := [kind for kind in kinds if kind not in built]:
        raise ValueError(
            f"layer_types in config.json has {unknown[0]!r}, which is not built with sliding_window {window}"
        )
    windows = tuple(built[kind] for kind in kinds)
    if fields["model_type"] == "llama" and any(windows) and window < fields["max_position_embeddings"]:
        # Transformers gives such a model a window in its cache, and none in its mask.
        raise ValueError(f"sliding_window in config.json is {window}, which is not built for model_type 'llama'")
    return windows


def _frequencies(rotary: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """Transformers computes these with PyTorch."""
    if (scaling := rotary.get("rope_type")) not in ROTARY_SCALINGS:
        raise ValueError(f"the rope_type {scaling!r} is not built; allsum has {', '.join(ROTARY_SCALINGS)}")
    if (share := rotary.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError(f"partial_rotary_factor in config.json is {share!r}, which is not built")
    if head_dim % 2:
        raise ValueError(f"head_dim is {head_dim}; a rotary embedding needs an even one")
    frequencies = _positive(rotary, "rope_theta") ** -(np.arange(0, head_dim, 2) / head_dim)
    kept = 0.0  # the share of each frequency that is not slowed
    if scaling == "llama3":
        turns = _positive(rotary, "original_max_position_embeddings") * frequencies / (2 * math.pi)
        kept = np.interp(turns, [_positive(rotary, "low_freq_factor"), _positive(rotary, "high_freq_factor")], [0, 1])
    factor = 1 if scaling == "default" else _positive(rotary, "factor")
    return tuple(frequencies * (kept + (1 - kept) / factor))
