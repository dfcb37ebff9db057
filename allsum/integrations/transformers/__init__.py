"""Importing this lets transformers' models take `attn_implementation="allsum"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from allsum.integrations.transformers.attention import attend
from allsum.integrations.transformers.masks import build_mask

__all__: list[str] = []

AttentionInterface.register("allsum", attend)
AttentionMaskInterface.register("allsum", build_mask)  # without it, models would pass no mask at all
