"""The timed cases of `allsum bench attention`: inputs, contenders, and the right answer for a sample of each result."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from allsum.kernels import flash_attention, flash_attention_backward, flash_attention_decode, flash_attention_varlen
from allsum.validation import reference_attention

GRID_TOKENS, GRID_WIDTH = 16384, 2048  # batch × length, and heads × dim
GRID_DIMS, GRID_LENGTHS = (64, 128, 256), (1024, 4096, 16384)
DECODES = ((1, 32768), (1, 131072), (64, 4096))  # batch and keys
PAGE_SIZE = 16
CPU_SHAPE = (1, 8, 1024, 64)
UNEVEN_LENGTHS = (1000, 4097)
PACKED_LENGTHS = (3000, 517, 1000, 4097, 128, 2048, 777, 1500, 64, 2500, 753)  # GRID_TOKENS in all

_BACKENDS = {"cudnn": "CUDNN_ATTENTION", "flash2": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
_DECODE_BYTES = 512 << 20  # caches take turns until they add up to this, so that L2 holds none of them


@dataclass
class Case:
    """Each contender returns its results. Names that differ only after a "/" are set-ups of one; the best counts."""

    labels: dict[str, Any]
    work: float  # in the unit's numerator
    unit: str
    contenders: dict[str, Any]
    sample: Callable[[Any], Any]
    expected: Sequence[Any]
    tolerance: float = 1e-2  # of the error's norm over the result's
    timing: str = "stream"  # "stream", "graph" or "host"
    expected_of: dict[str, Sequence[Any]] = field(default_factory=dict)  # contenders that have other inputs


def labels_of(case: str, phase: str, batch: int, length: int, dim: int, causal: bool = False) -> dict[str, Any]:
    return {"case": case, "pass": phase, "batch": batch, "length": length, "dim": dim, "causal": causal}


def normal(torch: Any, count: int, shape: tuple[int, ...], dtype: Any) -> list[Any]:
    return [torch.randn(shape, dtype=dtype, device="cuda") for _ in range(count)]


def _pytorch(torch: Any, backend: str, *arrays: Any, **options: Any) -> list[Any]:
    attention = torch.nn.attention
    with attention.sdpa_kernel(getattr(attention.SDPBackend, _BACKENDS[backend])):
        return [torch.nn.functional.scaled_dot_product_attention(*arrays, **options)]


def plain(torch: Any, q: Any, k: Any, v: Any, grad_out: Any = None, *, causal: bool = False) -> list[Any]:
    """The output of one head in float64 on the GPU, followed by its gradients if `grad_out` is given."""
    q, k, v = leaves = [x.detach().double().requires_grad_() for x in (q, k, v)]
    scores = q @ k.T * q.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1 + len(k) - len(q)), -torch.inf)
    output = scores.softmax(-1) @ v
    return [output.detach(), *(() if grad_out is None else torch.autograd.grad(output, leaves, grad_out.double()))]


def last_head(array: Any) -> Any:
    return array[-1, -1]


def teraflops(heads: int, length: int, dim: int, causal: bool) -> float:
    return 4e-12 * heads * length * length * dim / (2 if causal else 1)


def _both_passes(
    torch: Any, name: str, shape: tuple[int, ...], causal: bool, dtype: Any, peers: Sequence[str]
) -> Iterator[Case]:
    batch, heads, length, dim = shape
    q, k, v, grad_out = normal(torch, 4, shape, dtype)
    expected = plain(torch, *map(last_head, (q, k, v, grad_out)), causal=causal)
    work, tolerance = teraflops(batch * heads, length, dim, causal), 1e-5 if dtype == torch.float32 else 1e-2

    def case(phase: str, work: float, contenders: dict[str, Any], expected: list[Any]) -> Case:
        labels = labels_of(name, phase, batch, length, dim, causal)
        return Case(labels, work, "TFLOP/s", contenders, last_head, expected, tolerance)

    forwards = {peer: functools.partial(_pytorch, torch, peer, q, k, v, is_causal=causal) for peer in peers}
    yield case("forward", work, {"allsum": lambda: [flash_attention(q, k, v, causal=causal)], **forwards}, expected[:1])

    output, lse = flash_attention(q, k, v, causal=causal, return_lse=True)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    recorded = functools.cache(lambda peer: _pytorch(torch, peer, *leaves, is_causal=causal))

    def backward(peer: str) -> Any:
        return torch.autograd.grad(recorded(peer), leaves, grad_out, retain_graph=True)

    backwards = {
        "allsum": functools.partial(flash_attention_backward, grad_out, q, k, v, output=output, lse=lse, causal=causal)
    }
    yield case(
        "backward", 2.5 * work, backwards | {peer: functools.partial(backward, peer) for peer in peers}, expected[1:]
    )


def grid(torch: Any, name: str = "grid", peers: Sequence[str] = ("cudnn", "flash2")) -> Iterator[Case]:
    for dim, causal, length in itertools.product(GRID_DIMS, (False, True), GRID_LENGTHS):
        shape = (GRID_TOKENS // length, GRID_WIDTH // dim, length, dim)
        yield from _both_passes(torch, name, shape, causal, torch.bfloat16, peers)


def _packed(torch: Any, dim: int, causal: bool) -> Iterator[Case]:
    heads, last = GRID_WIDTH // dim, PACKED_LENGTHS[-1]
    q, k, v, grad_out = arrays = normal(torch, 4, (sum(PACKED_LENGTHS), heads, dim), torch.bfloat16)
    offsets = torch.tensor([0, *itertools.accumulate(PACKED_LENGTHS)], dtype=torch.int32, device="cuda")
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": causal}
    output, lse = flash_attention_varlen(q, k, v, return_lse=True, **options)

    def last_sequence(array: Any) -> Any:
        return array[-last:, -1]

    expected = plain(torch, *map(last_sequence, arrays), causal=causal)
    work = sum(teraflops(heads, length, dim, causal) for length in PACKED_LENGTHS)
    backward = functools.partial(flash_attention_backward, grad_out, q, k, v, output=output, lse=lse, **options)
    for phase, function, own_work, right in (
        ("forward", lambda: [flash_attention_varlen(q, k, v, **options)], work, expected[:1]),
        ("backward", backward, 2.5 * work, expected[1:]),
    ):
        labels = labels_of("packed", phase, len(PACKED_LENGTHS), max(PACKED_LENGTHS), dim, causal)
        yield Case(labels, own_work, "TFLOP/s", {"allsum": function}, last_sequence, right)


def uneven(torch: Any) -> Iterator[Case]:
    """Lengths that fit no tile, and a packed batch of mixed lengths."""
    dim = 128
    for causal in (False, True):
        for length in UNEVEN_LENGTHS:
            shape = (round(GRID_TOKENS / length), GRID_WIDTH // dim, length, dim)
            yield from _both_passes(torch, "uneven", shape, causal, torch.bfloat16, ["cudnn"])
        yield from _packed(torch, dim, causal)


def _float8_case(torch: Any, name: str, dim: int, causal: bool, products: bool) -> Case:
    batch, heads, length, _ = shape = (1, GRID_WIDTH // dim, GRID_TOKENS, dim)
    wide = normal(torch, 3, shape, torch.bfloat16)
    narrow = [x.to(torch.float8_e4m3fn) for x in wide]
    contenders = {
        "allsum": lambda: [flash_attention(*narrow, causal=causal, float8_products=products)],
        "bfloat16": lambda: [flash_attention(*wide, causal=causal)],
    }
    labels = labels_of(name, "products" if products else "widened", batch, length, dim, causal)
    expected, of_wide = (plain(torch, *map(last_head, arrays), causal=causal) for arrays in (narrow, wide))
    work, tolerance = teraflops(heads, length, dim, causal), 2**-4 if products else 1e-2  # one rounding to float8
    return Case(labels, work, "TFLOP/s", contenders, last_head, expected, tolerance, expected_of={"bfloat16": of_wide})


def float8(torch: Any, name: str = "float8") -> Iterator[Case]:
    """The forward pass in both ways, beside allsum's own in bfloat16."""
    for products, dim, causal in itertools.product((True, False), GRID_DIMS[1:], (False, True)):
        yield _float8_case(torch, name, dim, causal, products)


def float32(torch: Any) -> Iterator[Case]:
    yield from _both_passes(torch, "float32", (8, 32, 2048, 64), False, torch.float32, ["efficient"])


def in_pages(torch: Any, arrays: Sequence[Any], page_size: int) -> tuple[Sequence[Any], Any]:
    """Caches of shuffled pages, and their block table."""
    batch, _, keys, _ = arrays[0].shape
    pages, padding = -(-keys // page_size), (0, 0, 0, -keys % page_size)
    order, padded = torch.randperm(batch * pages, device="cuda"), (torch.nn.functional.pad(x, padding) for x in arrays)
    caches = [x.unflatten(2, (pages, page_size)).transpose(1, 2).flatten(0, 1)[order] for x in padded]
    return caches, order.argsort().int().view(batch, -1)


def in_turn(caches: Sequence[Any]) -> Iterator[Sequence[Any]]:
    copies = -(-_DECODE_BYTES // sum(x.nbytes for x in caches))
    return itertools.cycle([caches, *([x.clone() for x in caches] for _ in range(copies - 1))])


def _decode_case(torch: Any, batch: int, keys: int, page_size: int | None) -> Case:
    heads, key_heads, dim = 32, 8, 128
    nbytes = 2 * batch * key_heads * keys * dim * 2
    (q,) = normal(torch, 1, (batch, heads, 1, dim), torch.bfloat16)
    k, v = normal(torch, 2, (batch, key_heads, keys, dim), torch.bfloat16)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    ours, table = in_pages(torch, (k, v), page_size) if page_size else ((k, v), None)
    our_caches, their_caches = in_turn(ours), in_turn((k, v))
    folded = q.view(batch, key_heads, -1, dim)  # a group's heads as the queries of one head

    def peer(backend: str, queries: Any) -> list[Any]:
        return [_pytorch(torch, backend, queries, *next(their_caches), enable_gqa=queries is q)[0].reshape(q.shape)]

    contenders = {"allsum": lambda: [flash_attention_decode(q, *next(our_caches), lengths, block_table=table)]}  # type: ignore[call-arg]
    for backend, (form, queries) in itertools.product(("cudnn", "flash2"), {"grouped": q, "folded": folded}.items()):
        contenders[f"{backend}/{form}"] = functools.partial(peer, backend, queries)
    labels = labels_of("decode", "paged" if page_size else "contiguous", batch, keys, dim)
    expected = plain(torch, *map(last_head, (q, k, v)))
    return Case(labels, nbytes / 1e12, "TB/s", contenders, last_head, expected, timing="graph")


def decode(torch: Any) -> Iterator[Case]:
    for page_size, (batch, keys) in itertools.product((None, PAGE_SIZE), DECODES):
        yield _decode_case(torch, batch, keys, page_size)


def _plain_numpy(q: Any, k: Any, v: Any) -> list[Any]:
    scores = (q * np.float32(q.shape[-1] ** -0.5)) @ k.mT
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return [(weights / weights.sum(axis=-1, keepdims=True)) @ v]


def cpu() -> Iterator[Case]:
    batch, heads, length, dim = CPU_SHAPE
    q, k, v = np.random.default_rng(0).standard_normal((3, *CPU_SHAPE), np.float32)
    contenders = {"allsum": lambda: [flash_attention(q, k, v)], "numpy": functools.partial(_plain_numpy, q, k, v)}
    work, expected = 1e3 * teraflops(heads, length, dim, False), [reference_attention(q, k, v)]
    yield Case(
        labels_of("cpu", "forward", batch, length, dim), work, "GFLOP/s", contenders, np.asarray, expected, 1e-5, "host"
    )
