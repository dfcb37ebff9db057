"""Small random models give the same results with "allsum" as with "eager"."""

from unittest import mock

import pytest
import torch

from tests.integrations.helpers import assert_equal

SIZES = {
    "vocab_size": 50,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.1, "pad_token_id": 0}
MODELS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0},
    "gpt_oss": DECODER | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bert": SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.1},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    "bloom": {"vocab_size": 50, "hidden_size": 32, "n_layer": 1, "n_head": 2},
}
PADDINGS = {"none": slice(0), "left": slice(3), "right": slice(7, None)}


def build(name, device, implementation, head="ForCausalLM", **settings):
    import transformers

    import allsum.integrations.transformers  # noqa: F401

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **MODELS[name] | settings)
    return getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation=implementation).to(device)


def both(name, device, run, head="ForCausalLM"):
    return [run(build(name, device, implementation, head)) for implementation in ("allsum", "eager")]


def batch(device, padding):
    tokens = torch.randint(3, 50, (2, 11), generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones_like(tokens)
    mask[1, PADDINGS[padding]] = 0
    return {"input_ids": tokens, "attention_mask": mask}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "bert"])
def test_logits_and_gradients(name, padding, device):
    def run(model):
        inputs = batch(device, padding)
        logits = model.train()(**inputs).logits[inputs["attention_mask"].bool()]
        logits.logsumexp(-1).mean().backward()
        return logits, [parameter.grad for parameter in model.parameters()]

    results = both(name, device, run, "ForMaskedLM" if name == "bert" else "ForCausalLM")
    torch.testing.assert_close(*results, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_generation(name, padding, cache, device):
    def run(model):
        options = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
        options |= {"do_sample": False, "cache_implementation": cache, "disable_compile": True}
        return model.eval().generate(**batch(device, padding), **options).logits

    torch.testing.assert_close(*both(name, device, run), rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@torch.no_grad()
def test_several_new_tokens_against_a_cache(name, device):
    def run(model):
        tokens, mask = batch(device, "left").values()
        cache = model(tokens[:, :7], mask[:, :7], use_cache=True).past_key_values
        return model(tokens[:, 7:], mask, past_key_values=cache).logits

    torch.testing.assert_close(*both(name, device, run), rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("with_offsets", [False, True])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(with_offsets):
    model, tokens = build("mistral", "cpu", "allsum"), batch("cpu", "none")["input_ids"][:1]
    ends = torch.tensor([0, 3, 11], dtype=torch.int32)
    options = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends} if with_offsets else {"use_cache": False}
    packed = model(tokens, position_ids=torch.cat([torch.arange(3), torch.arange(8)])[None], **options).logits
    apart = torch.cat([model(part).logits for part in tokens.split([3, 8], 1)], 1)
    torch.testing.assert_close(packed, apart, rtol=1e-4, atol=5e-5)


def test_position_biases_serve_inference_and_refuse_training():
    inputs, head = batch("cpu", "right"), "ForSeq2SeqLM"
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :6]
    with torch.no_grad():
        torch.testing.assert_close(
            *both("t5", "cpu", lambda model: model.eval()(**inputs).logits, head), rtol=1e-4, atol=5e-5
        )
    with pytest.raises(ValueError, match="position_bias is not supported with gradients"):
        build("t5", "cpu", "allsum", head)(**inputs)


def test_sinks_get_the_gradients_of_eager_in_a_packed_batch():
    tokens, ends = batch("cpu", "none")["input_ids"][:1], torch.tensor([0, 3, 11], dtype=torch.int32)
    ours, eager = build("gpt_oss", "cpu", "allsum"), build("gpt_oss", "cpu", "eager")
    positions = torch.cat([torch.arange(3), torch.arange(8)])[None]
    ours(tokens, position_ids=positions, cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits.logsumexp(-1).sum().backward()
    sum(eager(part).logits.logsumexp(-1).sum() for part in tokens.split([3, 8], 1)).backward()
    actual, expected = ([layer.self_attn.sinks.grad for layer in model.model.layers] for model in (ours, eager))
    assert all(grad.abs().max() > 1e-2 for grad in expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=5e-5)


def test_training_under_autocast_with_dropout_and_checkpoints(device):
    def gradients(checkpoints):
        model, inputs = build("llama", device, "allsum", attention_dropout=0.3).train(), batch(device, "right")
        if checkpoints:
            model.gradient_checkpointing_enable()
        with torch.autocast(device, torch.bfloat16):
            loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
        loss.backward()
        return model.model.layers[0].self_attn.v_proj.weight.grad

    assert_equal(gradients(True), expected := gradients(False))
    assert expected.abs().sum() > 0


@torch.no_grad()
def test_a_model_compiles_as_one_graph():
    model, inputs = build("llama", "cpu", "allsum").eval(), batch("cpu", "left")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**inputs, use_cache=False).logits, model(**inputs).logits)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_model_with_attention_of_its_own_is_refused(is_compiled):
    model = build("bloom", "cpu", "allsum")
    with pytest.raises(Exception, match="bloom models compute attention by themselves"):
        (torch.compile(model, backend="eager") if is_compiled else model)(**batch("cpu", "left"))


@pytest.mark.parametrize("keyword", ["sinks", "block_indices", "alibi_slopes"])
def test_an_unknown_keyword_is_refused_by_name(keyword):
    model, inputs = build("llama", "cpu", "allsum"), batch("cpu", "none")
    model(**inputs, **{keyword: None})
    with pytest.raises(ValueError, match=f"{keyword}: not supported"):
        model(**inputs, **{keyword: torch.zeros(2)})


def test_the_keywords_of_a_trainer_are_taken():
    def run(model):
        inputs = batch("cpu", "right") | {"token_type_ids": torch.zeros(2, 11), "output_hidden_states": True}
        return model(**inputs, labels=inputs["input_ids"], num_items_in_batch=torch.tensor(7)).loss

    torch.testing.assert_close(*both("llama", "cpu", run))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("mask", ["padding", "prefix", "none"])
@torch.no_grad()
def test_offsets_and_a_mask_both_hide_keys(rows, mask, device):
    tokens, padding = (tensor[-rows:] for tensor in batch(device, "right").values())
    ends = torch.tensor([0, 3, 11, 16, 22][: 2 * rows + 1], dtype=torch.int32, device=device)
    visible = torch.ones(rows, 1, 11, 11, dtype=torch.bool, device=device).tril()
    visible[..., :5] |= mask == "prefix"
    given = {"padding": padding, "prefix": visible.clone(), "none": None}[mask]
    if mask == "padding":
        visible &= padding[:, None, None].bool()
    for row, start in enumerate([3, 5][:rows]):
        visible[row, :, start:, :start] = visible[row, :, :start, start:] = False
    ours = build("llama", device, "allsum")(tokens, given, cu_seq_lens_q=ends, cu_seq_lens_k=ends)
    expected = build("llama", device, "eager")(tokens, torch.where(visible, 0, -1e30))
    torch.testing.assert_close(ours.logits, expected.logits, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_edited_between_calls(mode, device):
    from transformers.masking_utils import create_causal_mask

    model, eager = build("llama", device, "allsum"), build("llama", device, "eager")
    tokens, padding = batch(device, "right").values()
    with mode():
        mask = create_causal_mask(model.config, torch.zeros(2, 11, 1, device=device), padding, None)
        for prefix in (0, 4, 6):
            mask.data[..., :prefix] = True  # which PyTorch does not count as an edit
            expected = eager(tokens, torch.where(mask, 0, -1e30)).logits
            torch.testing.assert_close(model(tokens, mask).logits, expected, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_edited_between_layers(mode):
    def show_a_prefix(layer, arguments, keywords):
        mask = keywords["attention_mask"]
        mask[..., :4] = True if mask.dtype == torch.bool else 0

    def run(model):
        model.model.layers[1].register_forward_pre_hook(show_a_prefix, with_kwargs=True)
        with mode():
            return model(**batch("cpu", "right")).logits

    torch.testing.assert_close(*both("llama", "cpu", run), rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", ["whole", "padded", "packed", "static cache"])
def test_the_usual_masks_reach_the_kernels_as_a_window(layout, mode, monkeypatch):
    from transformers import StaticCache

    from allsum.integrations.transformers import attention, masks

    spies = {"flash_attention": attention, "flash_attention_varlen": attention, "_simplest": masks}
    for name, module in spies.items():
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
    model = build("llama" if layout == "static cache" else "mistral", "cpu", "allsum")
    inputs, ends = batch("cpu", "left" if layout == "padded" else "none"), torch.tensor([0, 3, 11], dtype=torch.int32)
    if layout == "packed":
        inputs = {"input_ids": inputs["input_ids"][:1], "cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
        inputs |= {"position_ids": torch.cat([torch.arange(3), torch.arange(8)])[None], "use_cache": False}
    if layout == "static cache":
        inputs["past_key_values"] = StaticCache(model.config, max_cache_len=20)
    with mode():
        model(**inputs)
    options = (attention.flash_attention_varlen if layout == "packed" else attention.flash_attention).call_args.kwargs
    assert (options["causal"], options["window"]) == (
        ("top_left", None) if layout == "static cache" else (True, (3, 0))
    )
    assert options["bias"].shape == (2, 1, 1, 11) if layout == "padded" else options["bias"] is None
    assert masks._simplest.call_count == 1  # for both layers


@pytest.mark.parametrize(
    ("model_type", "verdict"),
    [
        ("gemma4_text", "matches"),  # its last layers get only the last queries
        ("deepseek_v32", "matches"),  # lists each query's keys
        ("deepseek_v4", "matches"),  # extends its mask with floats
        ("doge", "matches"),  # makes a bias from its mask
        ("markuplm", "matches"),  # its layers do not say if they are causal
        ("modernbert", "matches"),  # has a window on both sides
        ("recurrent_gemma", "matches"),  # carries the outputs of padding on to real tokens
        ("paligemma", "matches"),  # has a causal mask on layers that are not causal
        ("pegasus_x", "matches"),  # likewise, in its decoder
        ("aimv2", "matches"),  # likewise, in its text encoder
        ("vit", "matches"),
        ("bridgetower", "refused"),  # its layers claim to be causal, and get no mask
        ("mpt", "refused"),
        ("mamba", "never calls allsum"),
    ],
)
def test_a_sample_of_the_sweep(model_type, verdict):
    from tests.integrations.transformers_sweep import check

    found, details = check(model_type)
    assert found == verdict, details


def test_the_sweep_notices_a_dropped_mask(monkeypatch):
    from allsum.integrations.transformers import attention, masks
    from tests.integrations.transformers_sweep import check

    monkeypatch.setattr(attention, "read_mask", lambda *_: masks.Masking(causal=True))
    assert check("llama")[0] == "wrong"


def test_the_sweep_builds_no_huge_model():
    import transformers

    from tests.integrations.small_models import require_small

    with pytest.raises(MemoryError, match="it would have 6738"):
        require_small(transformers.LlamaForCausalLM, transformers.LlamaConfig())
