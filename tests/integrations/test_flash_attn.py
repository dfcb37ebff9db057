import inspect

import pytest
import torch

from allsum.integrations import flash_attn
from allsum.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.integrations.helpers import assert_equal, assert_same_with_gradients, band, plain_attention, random

MASK = "softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0"
TRAINING = f"dropout_p=0.0 {MASK} alibi_slopes=None deterministic=False return_attn_probs=False"
SIGNATURES = {
    flash_attn_func: f"q k v {TRAINING}",
    flash_attn_varlen_func: f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {TRAINING} block_table=None",
    flash_attn_with_kvcache: "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    f"cache_batch_idx=None cache_leftpad=None block_table=None {MASK} rotary_interleaved=True alibi_slopes=None "
    "num_splits=0 return_softmax_lse=False",
}


def plain(q, k, v, *args, **options):
    return plain_attention(*(x.transpose(1, 2) for x in (q, k, v)), *args, **options).transpose(1, 2)


@pytest.mark.parametrize("function", SIGNATURES)
def test_signatures_are_those_of_flash_attn_2(function):
    parameters = inspect.signature(function).parameters.values()
    assert " ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[function]


def test_func_with_every_option(device):
    shapes = [(2, 5, 4, 64), (2, 9, 2, 64), (2, 9, 2, 64)]
    inputs = [random(*shape, device=device, seed=seed, grad=True) for seed, shape in enumerate(shapes)]
    slopes = torch.tensor([0.5, 0.25, 0.1, 0.0], device=device)
    distances = (torch.arange(9, device=device) - torch.arange(4, 9, device=device)[:, None]).abs()
    output, lse, _ = flash_attn_func(*inputs, 0.0, 0.2, False, (3, 1), 5.0, slopes, True, True)
    expected = plain(*inputs, band(5, 9, 3, 1, device), -slopes[:, None, None] * distances, softcap=5.0, scale=0.2)
    assert output.is_contiguous()
    assert lse.shape == (2, 4, 5)
    assert_same_with_gradients(output, expected, inputs)


def test_func_in_bfloat16(device):
    inputs = [random(2, 200, 4, 64, device=device, dtype=torch.bfloat16, seed=seed, grad=True) for seed in range(3)]
    expected = plain(*inputs, band(200, 200, right=0, device=device))
    assert_same_with_gradients(flash_attn_func(*inputs, causal=True), expected, inputs, tolerance=0.02)


def test_varlen(device):
    inputs = [random(tokens, 2, 64, device=device, seed=seed, grad=True) for seed, tokens in enumerate([5, 9, 9])]
    cu_q, cu_k = (torch.tensor(ends, dtype=torch.int32, device=device) for ends in ([0, 2, 5], [0, 6, 9]))
    sequences = zip(inputs[0][None].split([2, 3], 1), *(x[None].split([6, 3], 1) for x in inputs[1:]), strict=True)
    expected = [plain(q, k, v, band(q.shape[1], k.shape[1], right=0, device=device)) for q, k, v in sequences]
    actual = flash_attn_varlen_func(*inputs, cu_q, cu_k, 3, 6, causal=True)
    assert_same_with_gradients(actual, torch.cat(expected, 1)[0], inputs)


def test_varlen_over_pages(device):
    q, k, v = (random(*shape, 64, device=device, seed=seed) for seed, shape in enumerate([(5, 4), *[(2, 8, 2)] * 2]))
    cu_q, cu_k, table = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 1, 5], [0, 7, 12], [[3, 2], [1, 0]])
    )
    caches = [x.view(4, 4, 2, 64).flip(0) for x in (k, v)]
    packed = [torch.cat([x[0, :7], x[1, :5]]) for x in (k, v)]
    actual = flash_attn_varlen_func(q, *caches, cu_q, cu_k, 4, 7, causal=True, block_table=table)
    expected = flash_attn_varlen_func(q, *packed, cu_q, cu_k, 4, 7, causal=True)
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def test_the_packed_forms_and_padding(device):
    qkv, lengths = random(2, 6, 3, 2, 64, device=device, grad=True), torch.tensor([[4], [6]], device=device)
    q, kv, mask = qkv[:, :, 0], qkv[:, :, 1:], torch.arange(6, device=device) < lengths

    def expected():
        return plain(*qkv.unbind(2), band(6, 6, right=0, device=device), scale=0.2)

    assert_same_with_gradients(flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, 0.2, True), expected(), [qkv])
    assert_same_with_gradients(flash_attn.flash_attn_kvpacked_func(q, kv, 0.0, 0.2, causal=True), expected(), [qkv])
    for attend in [
        lambda x, cu, most: flash_attn.flash_attn_varlen_qkvpacked_func(x, cu, most, 0.0, 0.2, True),
        lambda x, cu, most: flash_attn.flash_attn_varlen_kvpacked_func(
            x[:, 0], x[:, 1:], cu, cu, most, most, 0, 0.2, 1
        ),
    ]:
        tokens, indices, offsets, longest, used = flash_attn.unpad_input(qkv, mask)
        assert (offsets.tolist(), offsets.dtype, longest, used.tolist()) == ([0, 4, 10], torch.int32, 6, [4, 6])
        padded = flash_attn.pad_input(attend(tokens, offsets, longest), indices, 2, 6)
        assert_same_with_gradients(padded, expected() * mask[..., None, None], [qkv])
    _, _, offsets, _, used = flash_attn.unpad_input(qkv, mask, ~mask)
    assert (offsets.tolist(), used.tolist()) == ([0, 6, 12], [4, 6])


def rotated(x, angles, interleaved):
    """`x` is `[seq, heads, dim]`. Pairs are complex numbers, and the first 32 elements turn."""
    pairs = x[..., :32].unflatten(-1, (16, 2)) if interleaved else x[..., :32].unflatten(-1, (2, 16)).mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles.cpu())[:, None])
    return torch.cat([(turned if interleaved else turned.mT).flatten(-2), x[..., 32:]], -1)


@pytest.mark.parametrize("cache", ["plain", "indexed", "paged", "left-padded"])
@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (True, None), (False, False)])
def test_kvcache(device, cache, causal, interleaved):
    q, k, v = (random(2, 2, heads, 64, seed=seed) for seed, heads in enumerate([4, 2, 2]))
    before = [random(2, 12, 2, 64, seed=seed) for seed in (3, 4)]
    lengths, starts = [7, 3], [2, 1] if cache == "left-padded" else [0, 0]
    for cache_before in before:
        cache_before[0, : starts[0]] = cache_before[1, : starts[1]] = torch.nan
    angles = random(12, 16)
    store, extra = {
        "plain": (torch.clone, {}),
        "indexed": (lambda x: x.flip(0), {"cache_batch_idx": [1, 0]}),
        "paged": (lambda x: x.view(6, 4, 2, 64).flip(0), {"block_table": [[5, 4, 3], [2, 1, 0]]}),
        "left-padded": (torch.clone, {"cache_leftpad": starts}),
    }[cache]
    options = {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in extra.items()}
    options["cache_seqlens"] = torch.tensor(lengths, dtype=torch.int32, device=device)
    if interleaved is not None:
        options |= {"rotary_cos": angles.cos().to(device), "rotary_sin": angles.sin().to(device)}
        options["rotary_interleaved"] = interleaved
    caches = [store(x).to(device) for x in before]
    actual = flash_attn_with_kvcache(q.to(device), *caches, k.to(device), v.to(device), causal=causal, **options).cpu()

    for item, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        queries, keys = q[item], k[item]
        if interleaved is not None:
            queries = rotated(queries, angles[length : length + (2 if causal else 1)], interleaved)
            keys = rotated(keys, angles[length : length + 2], interleaved)
        before[0][item, length : length + 2], before[1][item, length : length + 2] = keys, v[item]
        visible = band(2, length + 2 - start, right=0 if causal else None)
        expected = plain(queries[None], *(x[item, None, start : length + 2] for x in before), visible)
        torch.testing.assert_close(actual[item], expected[0].float(), rtol=2e-5, atol=2e-5)
    torch.testing.assert_close([x.cpu() for x in caches], [store(x) for x in before], equal_nan=True)


def test_a_position_outside_the_rotary_table_raises_or_gives_nan(device):
    x, cache, table = random(2, 1, 2, 64, device=device), random(2, 12, 2, 64, device=device), random(8, 16).to(device)

    def attend(*lengths):
        lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        return flash_attn_with_kvcache(x, cache.clone(), cache.clone(), x, x, table, table, lengths)

    for position in (8, -1):
        if device == "cpu":
            with pytest.raises(ValueError, match=f"position {position}; expected 0 to 7"):
                attend(7, position)
        else:
            healthy, broken = attend(7, position)
            assert broken.isnan().all()
            assert_equal(healthy, attend(7, 7)[0])


def test_kvcache_lengths_may_be_a_number_or_absent():
    q, cache = random(2, 1, 4, 8), random(2, 12, 2, 8)
    output, lse = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=5, return_softmax_lse=True)
    assert_equal(output, flash_attn_with_kvcache(q, cache[:, :5], cache[:, :5]))
    assert lse.shape == (2, 4, 1)


def test_what_is_not_supported_is_refused_by_name():
    x, ends = random(1, 4, 2, 8), torch.tensor([0, 4], dtype=torch.int32)
    for name, call in {
        "return_attn_probs": lambda: flash_attn_func(x, x, x, 0.1, return_attn_probs=True),
        "qkv has shape": lambda: flash_attn.flash_attn_qkvpacked_func(x),
        "attention_mask has shape": lambda: flash_attn.unpad_input(x, ends),
        "cache_seqlens": lambda: flash_attn_with_kvcache(x, x, x, x, x),
        "rotary_sin": lambda: flash_attn_with_kvcache(x, x, x, rotary_cos=random(4, 4)),
        "cache_batch_idx": lambda: flash_attn_with_kvcache(x, x, x, cache_batch_idx=ends, block_table=ends),
        "q has shape": lambda: flash_attn_func(x[0], x, x),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()
