"""The attention function. Each keyword that a model passes is honoured, known to be harmless, or refused."""

from typing import Any

import torch
from torch import Tensor

from allsum.integrations.torch import flash_attention, flash_attention_varlen
from allsum.integrations.transformers.masks import read_mask, same_sequence, selected, without_mask

# Models hand the keywords of their own call down to each layer. These are meant for other parts than attention.
HARMLESS = frozenset({
    *("output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep", "return_shared_kv_states"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index"),
    *("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "special_tokens_mask", "encoder_outputs"),
    *("decoder_input_ids", "decoder_inputs_embeds", "decoder_attention_mask", "decoder_position_ids"),
    *("position_ids", "position_embeddings", "cache_position", "seq_idx", "max_length_q", "max_length_k"),
    *("use_cache", "cache", "cache_params", "past_key_values"),  # a paged cache is refused for its `read_index`
    *("pixel_values", "image_sizes", "grid_thw", "image_grid_thw", "video_grid_thw", "interpolate_pos_encoding"),
    *("vision_feature_layer", "vision_feature_select_strategy", "vision_aspect_ratio"),
})  # fmt: skip

# A padding token that sees no key gets zeros, as in "sdpa". In these models its output flows on to real tokens, so it
# gets the mean of the values, as in "eager".
READS_PADDING = frozenset({"recurrent_gemma", "blt_local_encoder", "blt_local_decoder", "blt_patcher"})


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """As in "eager", a mask says all that is hidden. `is_causal` stands in for one, and `sliding_window` is a hint."""
    if unknown := [name for name, given in others.items() if given is not None and name not in HARMLESS]:
        raise ValueError(f'{", ".join(unknown)}: not supported by "allsum" attention; leave it out, or use "eager"')
    if output_attentions:
        raise ValueError('output_attentions is not supported, since the weights are never stored; use "eager"')
    if position_bias is not None and position_bias.requires_grad and torch.is_grad_enabled():
        raise ValueError('position_bias is not supported with gradients; use torch.no_grad(), or "eager" for training')
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    offsets = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None or queries != keys:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k are not supported apart, or with more keys than queries")
        offsets = cu_seq_lens_q, cu_seq_lens_k

    if attention_mask is None:
        masking = without_mask(module, is_causal)
    else:
        window = sliding_window if isinstance(sliding_window, int) else None
        masking = read_mask(module, attention_mask, queries, keys, window, offsets)
    if position_bias is not None:
        masking = masking.plus(position_bias)
    if indices is not None:
        if indices.ndim != 3:
            raise ValueError(f'indices of shape {tuple(indices.shape)} are not supported; use "eager"')
        masking = masking.plus(selected(indices, keys))

    options: dict[str, Any] = {"softmax_scale": scaling, "softcap": softcap, "sinks": s_aux, "return_lse": True}
    options |= {"dropout_p": dropout if module.training else 0.0, "deterministic": bool(deterministic)}
    if offsets and batch == 1 and masking.bias is None:
        packed = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
        output, lse = flash_attention_varlen(*packed, *offsets, **options | masking._asdict())
        output, lse = output[None], lse[None]
    else:
        if offsets:
            masking = masking.plus(same_sequence(offsets, batch, keys))
        output, lse = flash_attention(query, key, value, **options | masking._asdict())
        output = output.transpose(1, 2)
    if getattr(getattr(module, "config", None), "model_type", None) in READS_PADDING:
        means = value.mean(2).repeat_interleave(query.shape[1] // value.shape[1], 1)[:, None].to(output.dtype)
        output = torch.where(lse.transpose(1, 2)[..., None].isneginf(), means, output)
    return output, None
