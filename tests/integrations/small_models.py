"""Any model type of transformers, shrunk to a few layers of random weights."""

import copy
import importlib
import inspect
import itertools

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

MOST_ELEMENTS = 30_000_000  # of weights and buffers. A size under a name that SIZES lacks can make billions
VOCABULARY = 128
LAYERS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth"
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size src_vocab_size decoder_vocab_size"
    " entity_vocab_size",
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim"
    " out_hidden_size pooler_hidden_size hidden_size_global",
    32: "intermediate_size moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size d_ff n_inner"
    " dense_intermediate_size intermediate_size_mlp ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size hidden_dim"
    " expert_ffn_hidden_size moe_shared_expert_intermediate_size dim_ff dff mamba_d_ssm lru_width"
    " shared_experts_intermediate_size mlp_only_intermediate_size",
    16: "head_dim d_kv kv_channels global_head_dim swa_head_dim v_head_dim q_lora_rank kv_lora_rank o_lora_rank"
    " index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input"
    " mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size indexer_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim indexer_budget",
    # Windows are shorter than the inputs, or they would hide nothing.
    6: "sliding_window sliding_window_size attention_chunk_size local_attention attention_window_size index_topk",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads index_n_heads"
    " swa_num_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads"
    " num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts o_groups"
    " num_kv_shared_layers indexer_n_heads indexer_compress_ratio",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups indexer_kv_heads",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
# Tried in turn, since no one set of sizes fits the constraints of every model.
VARIANTS = [
    {},
    {"num_key_value_heads": 4, "head_dim": 8},
    {"num_key_value_heads": 4, "qk_rope_head_dim": 0},
    {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "mamba_num_heads": 8, "mamba_head_dim": 16},
    {"head_dim": 64, "hidden_size": 128, "num_attention_heads": 2},  # these two fit rotary sections of fixed widths
    {"head_dim": 128, "hidden_size": 256, "num_attention_heads": 2},
]
FIELDS = {  # where the defaults give no model that runs, or none with attention
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 127}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "esm": {"pad_token_id": 0, "mask_token_id": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
HEADS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def model_class(model_type):
    """The type's language model, or else its bare one."""
    config = transformers.CONFIG_MAPPING[model_type]
    mappings = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in HEADS]
    if kinds := [mapping[config] for mapping in mappings if config in mapping]:
        return next((kind for kind in kinds if kind.config_class is config), kinds[0])  # not one for its text alone
    package = importlib.import_module(f"transformers.models.{model_type_to_module_name(model_type)}")
    for name in dir(package):
        if name.endswith("ForCausalLM") and getattr(package, name).config_class is config:
            return getattr(package, name)
    bare = transformers.MODEL_MAPPING.get(config, None)
    return bare[0] if isinstance(bare, tuple) else bare


def small_configs(model_type):
    """The fields of each config to try."""
    default, tried = transformers.CONFIG_MAPPING[model_type](), []
    for layers, fill, changes in itertools.product((4, None), (True, False), VARIANTS):
        fields = _small_fields(default, SIZE_OF | changes, layers, fill) | FIELDS.get(model_type, {})
        if fields not in tried and (layers or not changes):
            tried.append(fields)
            yield copy.deepcopy(fields)


def _small_fields(config, sizes, layers, fill):
    """`fill` also sets sizes that default to None. With no `layers`, the model keeps its depth."""
    fields, depth = {}, getattr(config, "num_hidden_layers", None)
    accepted = inspect.signature(type(config)).parameters
    for name, value in vars(config).items():
        if name not in accepted:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = _small_fields(value, sizes, layers, fill) | {"model_type": value.model_type}
        elif name in sizes and ((type(value) is int and value > 0) or (value is None and fill)):
            fields[name] = sizes[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCABULARY:
            fields[name] = 0 if name.startswith("pad") else VOCABULARY - 1
        elif name == "image_size" and type(value) is int and type(getattr(config, "patch_size", None)) is int:
            fields[name] = min(value, 8 * config.patch_size)
        elif layers and name in LAYERS.split() and type(value) is int:
            fields[name] = layers
        elif layers and isinstance(value, list) and len(value) == depth and depth > layers:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            fields[name] = (kinds * layers)[:layers]
    if getattr(config, "is_heterogeneous", False):
        fields["global_head_dim"] = 32
    return fields


def require_small(kind, config):
    with torch.device("meta"):
        model = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
    if (elements := sum(x.numel() for x in (*model.parameters(), *model.buffers()))) > MOST_ELEMENTS:
        raise MemoryError(f"it would have {elements} elements")


def build(kind, config, implementation):
    """Weights are the same for each implementation, and large enough that attention is far from uniform."""
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.is_floating_point() and weight.ndim == 2 and weight.numel():
            weight.normal_(0, weight.shape[-1] ** -0.5)
        elif weight.is_floating_point() and not weight.any():  # a gate of zero would hide its attention
            weight.normal_(0, 0.1)
    return model
