"""The cases of `allsum bench attention` that a server meets. Each stands beside another way of allsum's own."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from allsum.bench.attention.cases import (
    DECODES,
    GRID_DIMS,
    GRID_LENGTHS,
    GRID_TOKENS,
    GRID_WIDTH,
    PAGE_SIZE,
    Case,
    in_pages,
    in_turn,
    labels_of,
    last_head,
    normal,
    plain,
    teraflops,
)
from allsum.kernels import flash_attention, flash_attention_decode, flash_attention_varlen

HEADS, KEY_HEADS, DIM = 32, 8, 128
PROMPT_TOKENS = 8192
ODD_PAGE_SIZES = (17, 1)  # which fit no tile
CHUNK_TOKENS, SINGLE_TOKENS, STEP_KEYS = 2048, 63, 4096
INVARIANT_BATCHES, INVARIANT_KEYS = (1, 16, 64), (512, 4096, 32768)


def _sequences(torch: Any, batch: int, queries: int, keys: int) -> list[Any]:
    """Queries, keys, values and lengths."""
    (q,) = normal(torch, 1, (batch, HEADS, queries, DIM), torch.bfloat16)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    return [q, *normal(torch, 2, (batch, KEY_HEADS, keys, DIM), torch.bfloat16), lengths]


def paged_prefill(torch: Any, name: str = "paged", page_size: int = PAGE_SIZE) -> Iterator[Case]:
    q, k, v, lengths = _sequences(torch, 1, PROMPT_TOKENS, PROMPT_TOKENS)
    caches, table = in_pages(torch, (k, v), page_size)
    contenders = {
        "allsum": lambda: [flash_attention_decode(q, *caches, lengths, block_table=table, causal=True)],  # type: ignore[call-arg]
        "own": lambda: [flash_attention(q, k, v, causal=True)],
    }
    labels, work = (
        labels_of(name, "forward", 1, PROMPT_TOKENS, DIM, True),
        teraflops(HEADS, PROMPT_TOKENS, DIM, True),
    )
    yield Case(labels, work, "TFLOP/s", contenders, last_head, plain(torch, *map(last_head, (q, k, v)), causal=True))


def step(torch: Any) -> Iterator[Case]:
    """One chunk of a prompt and many single tokens, in one call and in two."""
    singles, k, v, lengths = _sequences(torch, 1 + SINGLE_TOKENS, 1, STEP_KEYS)
    (chunk,) = normal(torch, 1, (1, HEADS, CHUNK_TOKENS, DIM), torch.bfloat16)
    caches, table = in_pages(torch, (k, v), PAGE_SIZE)
    packed = torch.cat([chunk[0].transpose(0, 1), singles[1:, :, 0]])
    offsets = torch.tensor([0, *range(CHUNK_TOKENS, len(packed) + 1)], dtype=torch.int32, device="cuda")

    def together() -> list[Any]:
        cache = {"block_table": table, "cache_lengths": lengths}
        output = flash_attention_varlen(packed, *caches, offsets, None, causal=True, **cache)  # type: ignore[call-arg]
        return [output[:CHUNK_TOKENS, -1], output[-1:, -1]]

    def apart() -> list[Any]:
        calls = (chunk, slice(1)), (singles[1:], slice(1, None))
        decode: Any = functools.partial(flash_attention_decode, causal=True)
        return [last_head(decode(q, *caches, lengths[own], block_table=table[own])) for q, own in calls]

    expected = plain(torch, chunk[0, -1], k[0, -1], v[0, -1], causal=True) + plain(
        torch, *map(last_head, (singles, k, v))
    )
    labels = labels_of("step", "paged", len(lengths), STEP_KEYS, DIM, True)
    yield Case(labels, 1e-3, "1/ms", {"allsum": together, "own": apart}, lambda x: x, expected, timing="graph")


def _decode_beside(
    torch: Any, name: str, batch: int, keys: int, dtype: Any, page_size: int = PAGE_SIZE, **options: Any
) -> Case:
    """Over such pages with `options`, beside the usual pages of bfloat16 without them."""
    q, k, v, lengths = _sequences(torch, batch, 1, keys)
    (pages, table), (usual_pages, usual_table) = (in_pages(torch, (k, v), size) for size in (page_size, PAGE_SIZE))
    ours, usual = in_turn([x.to(dtype) for x in pages]), in_turn(usual_pages)
    decode: Any = flash_attention_decode
    contenders = {
        "allsum": lambda: [decode(q, *next(ours), lengths, block_table=table, **options)],
        "own": lambda: [decode(q, *next(usual), lengths, block_table=usual_table)],
    }
    expected, of_usual = (
        plain(torch, last_head(q), *(last_head(x).to(each) for x in (k, v))) for each in (dtype, k.dtype)
    )
    labels, work = labels_of(name, "decode", batch, keys, DIM), 2e-12 * k.nbytes
    return Case(labels, work, "TB/s", contenders, last_head, expected, timing="graph", expected_of={"own": of_usual})


def float8_caches(torch: Any) -> Iterator[Case]:
    """The rate counts the bytes of bfloat16 on both sides."""
    for batch, keys in DECODES:
        yield _decode_beside(torch, "float8-cache", batch, keys, torch.float8_e4m3fn)


def odd_pages(torch: Any) -> Iterator[Case]:
    for page_size in ODD_PAGE_SIZES:
        yield from paged_prefill(torch, name := f"pages-of-{page_size}", page_size)
        for batch, keys in DECODES:
            yield _decode_beside(torch, name, batch, keys, torch.bfloat16, page_size)


def _invariant_forward(torch: Any, dim: int, causal: bool, length: int) -> Case:
    batch, heads, *_ = shape = GRID_TOKENS // length, GRID_WIDTH // dim, length, dim
    arrays = normal(torch, 3, shape, torch.bfloat16)
    contenders = {
        "allsum": lambda: [flash_attention(*arrays, causal=causal, invariant=True)],
        "own": lambda: [flash_attention(*arrays, causal=causal)],
    }
    labels, work = (
        labels_of("invariant", "forward", batch, length, dim, causal),
        teraflops(batch * heads, length, dim, causal),
    )
    return Case(labels, work, "TFLOP/s", contenders, last_head, plain(torch, *map(last_head, arrays), causal=causal))


def invariant(torch: Any) -> Iterator[Case]:
    for case in itertools.product(GRID_DIMS, (False, True), GRID_LENGTHS):
        yield _invariant_forward(torch, *case)
    for batch, keys in itertools.product(INVARIANT_BATCHES, INVARIANT_KEYS):
        yield _decode_beside(torch, "invariant", batch, keys, torch.bfloat16, invariant=True)
