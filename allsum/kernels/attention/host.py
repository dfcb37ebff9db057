"""Takes a call on host arrays apart into sequences of one length: packed, cached or already so."""

import itertools
from collections.abc import Iterator

import numpy as np

from allsum.kernels.attention.cpu import Heads, Host, dropout_streams
from allsum.kernels.attention.invocation import SCALES, Invocation, Numbers
from allsum.kernels.attention.variants import neuromorphic_on_host, variant_inputs_on_host
from allsum.kernels.operands import NOT_NEGATIVE, divide_up

_BY_QUERY = ("q", "output", "grad_out", "dq")
_BY_KEY = ("k", "v", "dk", "dv")


@np.errstate(all="ignore")  # hidden scores may overflow, and empty rows divide by 0
def compute_on_host(invocation: Invocation, arrays: dict[str, Host], numbers: Numbers) -> None:
    request = invocation.request
    arrays |= {name: arrays[name].swapaxes(1, 2) for name in invocation.swapped if arrays[name].ndim == 4}
    if request.variant == "neuromorphic":
        neuromorphic_on_host(arrays["q"], arrays["k"], arrays["v"], arrays["output"])
        return
    variant_inputs_on_host(request.variant, arrays)
    options = _options_by_head(invocation, arrays, numbers)
    rows = {name: arrays[name] for name in (*_BY_QUERY, *_BY_KEY, "lse") if name in arrays}
    if "bias" in arrays:
        rows["bias"] = np.broadcast_to(arrays["bias"], (*invocation.lse_result[0], invocation.keys))
    if "cache_lengths" in arrays:
        pieces = _cached_sequences(invocation, rows, arrays)
    elif invocation.packed:
        pieces = _packed_sequences(invocation, rows, arrays["cu_seqlens_q"], arrays["cu_seqlens_k"])
    else:
        pieces = iter([(slice(None), rows)])
    for items, piece in pieces:
        piece |= {name: option[items] for name, option in options.items()}
        heads = Heads(piece, invocation.config, invocation.scale, request.variant == "quantum")
        heads.backward() if request.family == "bwd" else heads.forward()
    if "dsinks" in arrays:
        arrays["dsinks"][...] = options["dsinks"].sum(axis=0)


def _options_by_head(invocation: Invocation, arrays: dict[str, Host], numbers: Numbers) -> dict[str, Host]:
    """Each starts with axes of batch and heads."""
    batch, heads, key_heads = invocation.batch, invocation.heads, invocation.key_heads
    options = {name: arrays[name] for name in ("k_scale", "v_scale") if invocation.request.variant == "edge"}
    for name in ("alibi_slopes", "sinks"):
        if name in arrays:
            options[name] = np.broadcast_to(arrays[name], (batch, heads))
    if "dsinks" in arrays:
        options["dsinks"] = np.zeros((batch, heads), np.float32)
    if invocation.config.dropout_p:
        seed = int(arrays["seed"]) % 2**64 if "seed" in arrays else numbers.seed
        options["streams"] = dropout_streams(seed, batch, heads)
    if invocation.request.has_descale:
        q_scale, k_scale, v_scale = given = [arrays.get(name, np.ones((), np.float32)) for name in SCALES]
        for index, scale in enumerate(given):
            NOT_NEGATIVE.check_host_array(scale, f"descale[{index}]")
        scales = {"qk_descale": q_scale * k_scale * numbers.qk_descale, "v_descale": v_scale * numbers.v_descale}
        for name, scale in scales.items():
            options[name] = np.broadcast_to(scale, (batch, key_heads)).repeat(heads // key_heads, axis=1)
    return options


def _spans(offsets: Host, name: str, tokens: int) -> list[slice]:
    if offsets[0] != 0 or offsets[-1] > tokens or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"{name} is {offsets}; expected offsets that start at 0 and rise to at most {tokens} tokens")
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def _packed_sequences(
    invocation: Invocation, rows: dict[str, Host], query_offsets: Host, key_offsets: Host
) -> Iterator[tuple[slice, dict[str, Host]]]:
    query_spans = _spans(query_offsets, "cu_seqlens_q", invocation.queries)
    key_spans = _spans(key_offsets, "cu_seqlens_k", invocation.keys)
    # Tokens past the last offset see nothing and are seen by nothing.
    if invocation.request.family == "bwd":
        rows["dq"][query_offsets[-1] :] = rows["dk"][key_offsets[-1] :] = rows["dv"][key_offsets[-1] :] = 0
    else:
        _clear_padding(rows, query_offsets[-1])
    for item, (queries, keys) in enumerate(zip(query_spans, key_spans, strict=True)):
        piece = _packed_queries(rows, queries, keys)
        piece |= {name: rows[name][None, keys].swapaxes(1, 2) for name in _BY_KEY if name in rows}
        yield slice(item, item + 1), piece


def _clear_padding(rows: dict[str, Host], start: int) -> None:
    rows["output"][start:] = 0
    if "lse" in rows:
        rows["lse"][:, start:] = -np.inf


def _packed_queries(rows: dict[str, Host], queries: slice, keys: slice) -> dict[str, Host]:
    piece = {name: rows[name][None, queries].swapaxes(1, 2) for name in _BY_QUERY if name in rows}
    if "lse" in rows:
        piece["lse"] = rows["lse"][None, :, queries]
    if "bias" in rows:
        piece["bias"] = rows["bias"][None, :, queries, keys]
    return piece


def _gather(cache: Host, pages: Host, start: int, end: int) -> Host:
    """The slots from `start` up to `end` of a sequence's pages, as `[1, heads, keys, dim]`."""
    _, heads, page_size, dim = cache.shape
    first, skipped = divmod(start, page_size)
    own = pages[first : divide_up(end, page_size) if end > start else first]
    return cache[own].swapaxes(0, 1).reshape(1, heads, -1, dim)[:, :, skipped : skipped + end - start]


def _cached_sequences(
    invocation: Invocation, rows: dict[str, Host], arrays: dict[str, Host]
) -> Iterator[tuple[slice, dict[str, Host]]]:
    lengths, new_keys, room = arrays["cache_lengths"].astype(np.int64), invocation.new_keys, invocation.keys
    pages, _, page_size, _ = rows["k"].shape
    if ((lengths < 0) | (lengths > room - new_keys)).any():
        raise ValueError(
            f"cache_lengths is {lengths}; expected 0 to {room - new_keys}, "
            f"since a sequence has room for {room} keys and {new_keys} are new"
        )
    starts, ends = arrays.get("cache_starts", np.zeros_like(lengths)), lengths + new_keys
    if ((starts < 0) | (starts > ends)).any():
        raise ValueError(f"cache_starts is {starts}; expected 0 to each sequence's length with its new keys, {ends}")
    table = arrays.get("block_table", np.arange(pages)[:, None])
    edges = np.arange(table.shape[1]) * page_size
    in_use = np.maximum(edges, np.minimum(starts, lengths)[:, None]) < np.minimum(edges + page_size, ends[:, None])
    if (wrong := table[in_use & ((table < 0) | (table >= pages))]).size:
        raise ValueError(
            f"block_table names page {wrong[0]}; expected 0 to {pages - 1}, for caches of {rows['k'].shape}"
        )
    if invocation.packed:
        query_spans = _spans(arrays["cu_seqlens_q"], "cu_seqlens_q", invocation.queries)
        _clear_padding(rows, arrays["cu_seqlens_q"][-1])
    if new_keys:
        page_indices, slots = np.divmod(lengths[:, None] + np.arange(new_keys), page_size)
        for name in "kv":
            rows[name][np.take_along_axis(table, page_indices, 1), :, slots] = arrays[f"{name}_new"].swapaxes(1, 2)
    for item, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        items = slice(item, item + 1)
        if invocation.packed:
            piece = _packed_queries(rows, query_spans[item], slice(start, end))
        else:
            piece = {name: array[items] for name, array in rows.items()}
            if "bias" in piece:
                piece["bias"] = piece["bias"][..., start:end]
        for name in "kv":
            if invocation.page_size:
                piece[name] = _gather(rows[name], table[item], start, end)
            else:
                piece[name] = piece[name][:, :, start:end]
        yield items, piece
