"""An attention backend on vLLM's paged cache. One call serves a step's prompts, chunks and single tokens."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder

from allsum import kernels
from allsum.integrations.vllm.plugin import require_overrides
from allsum.kernels.attention.problem import MOST_HEAD_DIM

logger = init_logger("vllm.allsum")


class Step(NamedTuple):
    """The tensors are vLLM's own, whose addresses stay the same from one replay of a graph to the next."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor


class AllsumMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        given = common_attn_metadata
        if given.causal is not True:
            raise ValueError("causal is not True; allsum's attention backend serves only causal decoders")
        count = given.num_reqs
        sequences = given.query_start_loc[: count + 1], given.seq_lens[:count], given.block_table_tensor[:count]
        return Step(given.num_actual_tokens, *sequences)

    def use_cascade_attention(self, *args: Any, **kwargs: Any) -> bool:
        return False


class AllsumAttentionImpl(AttentionImpl):
    """A cache is `[pages, heads, page_size, 2 * dim]`, with each key before its value."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if unknown := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"this model passes {unknown[0]}, which allsum's attention backend does not take")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        window = None if sliding_window is None else (sliding_window - 1, 0)
        scores: dict[str, Any] = {"softmax_scale": scale, "window": window, "softcap": logits_soft_cap or None}
        self._config = kernels.FlashAttentionConfig(causal=True, invariant=envs.VLLM_BATCH_INVARIANT, **scores)
        logger.info_once("allsum serves attention")

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Padding has the slot -1. It writes zeros to page 0, which vLLM gives to no sequence."""
        count, slots, page_size = len(slot_mapping), slot_mapping.clamp(min=0), kv_cache.shape[2]
        rows = torch.cat([key[:count], value[:count]], -1).masked_fill_((slot_mapping < 0)[:, None, None], 0)
        kv_cache[slots // page_size, :, slots % page_size] = rows

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError(
                "output_scale was given; allsum's attention does not quantize, so turn off fuse_attn_quant"
            )
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        if self._slopes is not None:
            self._slopes = self._slopes.to(query.device)
        tokens, offsets, lengths, table = attn_metadata
        kernels.flash_attention_varlen(
            query[:tokens],
            kv_cache[..., : self.head_size],
            kv_cache[..., self.head_size :],
            *(offsets, None, self._config),
            block_table=table,
            cache_lengths=lengths,
            alibi_slopes=self._slopes,
            sinks=None if self.sinks is None else self.sinks.detach().float(),
            out=output[:tokens],
        )
        return output


class AllsumAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return AllsumAttentionImpl

    @staticmethod
    def get_builder_cls() -> type:
        return AllsumMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MOST_HEAD_DIM

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


require_overrides(AllsumMetadataBuilder, "__init__", "build")
require_overrides(AllsumAttentionImpl, "__init__", "forward")
require_overrides(
    AllsumAttentionBackend, *(name for name in vars(AllsumAttentionBackend) if name.startswith("supports"))
)
