"""Checks the arrays of a call against each other and against its options, and describes it as a `Problem`."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from allsum.kernels.attention.config import MOST_TOKENS, FlashAttentionConfig
from allsum.kernels.attention.problem import MOST_HEAD_DIM, MOST_SPLITS, Problem
from allsum.kernels.operands import (
    FLOATS,
    INTEGERS,
    NOT_NEGATIVE,
    VECTOR_BYTES,
    Operand,
    Range,
    Result,
    has_aligned_rows,
    require_dtype,
)
from allsum.runtime.arrays import Array
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, NUMBERS, UINT64, DType
from allsum.runtime.libraries import Shape

FLOAT8S = (NUMBERS["float8_e4m3fn"], NUMBERS["float8_e5m2"])
INT8 = NUMBERS["int8"]
SCALES = ("q_scale", "k_scale", "v_scale")

_DATA_TYPES = {FLOAT16: "fp16", BFLOAT16: "bf16", FLOAT32: "fp32", **dict.fromkeys(FLOAT8S, "fp8")}
_ROW_ARRAYS = ("q", "k", "v", "output", "grad_out", "dq", "dk", "dv")
_WITH_SEQ_AXIS = (*_ROW_ARRAYS, "k_new", "v_new")
_TYPICAL_MULTIPROCESSORS = 128  # for a problem that names an architecture and no GPU

_SEED = Range("an integer of 64 bits, or a 0-d array of one", lambda seed: -(2**63) <= seed < 2**64, whole=True)
_SPLITS = Range(f"an integer from 1 to {MOST_SPLITS}, or None", lambda count: 1 <= count <= MOST_SPLITS, whole=True)


class Request(NamedTuple):
    """All of a call but its arrays, and the numbers that may change from call to call."""

    family: str
    config: FlashAttentionConfig
    return_lse: bool = False
    has_seed: bool = False
    has_descale: bool = False
    deterministic: bool = False
    num_splits: int | None = None
    variant: str = ""  # "edge", "quantum" or "neuromorphic"
    return_dsinks: bool = False
    seq_first: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        if self.family == "bwd":
            return ("dq", "dk", "dv", "dsinks")[: 3 + self.return_dsinks]
        return ("output", "lse")[: 1 + self.return_lse]


class Numbers(NamedTuple):
    seed: int = 0
    qk_descale: float = 1.0
    v_descale: float = 1.0


_NO_NUMBERS = Numbers()


def split_numbers(seed: Any, descale: Any, arrays: dict[str, Array]) -> Numbers:
    """Return the parts of `seed` and `descale` that are numbers, and add those that are arrays to `arrays`."""
    if seed is None and descale is None:
        return _NO_NUMBERS
    arrays["seed"], seed = (None, 0) if seed is None else _SEED.array_or_number(seed, "seed")
    factors = [1.0] * 3
    if descale is not None:
        if not isinstance(descale, tuple | list) or len(descale) != 3:
            raise ValueError(f"descale is {descale!r}; expected three scales, for q, k and v")
        for index, name in enumerate(SCALES):
            arrays[name], factor = NOT_NEGATIVE.array_or_number(descale[index], f"descale[{index}]")
            factors[index] = factor if arrays[name] is None else 1.0
    return Numbers(seed % 2**64, factors[0] * factors[1], factors[2])


def check_splits(num_splits: Any) -> int | None:
    return None if num_splits is None else _SPLITS.number(num_splits, "num_splits")


class CacheUnit(NamedTuple):
    """The most bytes that divide the strides of a cache's pages and rows, and those strides and its span in them."""

    nbytes: int
    page_stride: int
    row_stride: int
    span: int


def cache_unit(cache: Operand) -> CacheUnit:
    (pages, _, rows, _), (page_bytes, _, row_bytes, _) = cache.shape, cache.layout.byte_strides
    page_bytes, row_bytes = page_bytes * (pages > 1), row_bytes if rows > 1 else VECTOR_BYTES
    unit = math.gcd(page_bytes, row_bytes) or 1
    return CacheUnit(
        unit, page_bytes // unit, row_bytes // unit, ((pages - 1) * page_bytes + rows * row_bytes) // unit + 1
    )


def _has_positive_strides(operand: Operand, is_cache: bool) -> bool:
    axes = zip(operand.shape, operand.layout.byte_strides, strict=True)
    fits = not is_cache or 0 < cache_unit(operand).span < 1 << 31
    return fits and all(stride > 0 for length, stride in axes if length > 1)


def _swapped(axes: Shape) -> Shape:
    """Between `[batch, seq, heads, dim]` and `[batch, heads, seq, dim]`. Packed arrays have only one order."""
    return (axes[0], axes[2], axes[1], axes[3]) if len(axes) == 4 else axes


def _heads_first(operand: Operand) -> Operand:
    old, swapped = operand.layout, copy.copy(operand)
    swapped.layout = dataclasses.replace(old, shape=_swapped(old.shape), byte_strides=_swapped(old.byte_strides))
    return swapped


@dataclass
class Invocation:
    """A checked call. `operands` has the arrays that are present, by the names of the kernels' fields."""

    request: Request
    operands: dict[str, Operand]
    arch: str | None = None

    def __post_init__(self) -> None:
        self.config = self.request.config
        self.swapped = [name for name in _WITH_SEQ_AXIS if name in self.operands] if self.request.seq_first else []
        self._given = self.operands
        self.operands = self._given | {name: _heads_first(self._given[name]) for name in self.swapped}
        self.packed = "cu_seqlens_q" in self.operands or "cu_seqlens_k" in self.operands
        self._check_dtypes()
        self._check_main_shapes()
        self._check_cache()
        self._check_options()
        self._check_saved_results()
        gpu = self.operands["q"].layout.gpu
        self.multiprocessors = _TYPICAL_MULTIPROCESSORS if gpu is None else get_gpu(gpu).multiprocessors
        self.problem = self._describe(self.arch or ("cpu" if gpu is None else get_gpu(gpu).arch))

    @property
    def scale(self) -> float:
        return self.dim**-0.5 if self.config.softmax_scale is None else self.config.softmax_scale

    @property
    def output_result(self) -> Result:
        q = self.operands["q"]
        return (*q.shape[:-1], self.value_dim), BFLOAT16 if q.dtype in FLOAT8S else q.dtype

    @property
    def lse_result(self) -> Result:
        return (self.heads, self.queries) if self.packed else (self.batch, self.heads, self.queries), FLOAT32

    @property
    def results(self) -> list[Result]:
        """As the caller gets them."""
        if self.request.family == "bwd":
            results = [self.operands[name.removeprefix("d")].result for name in self.request.outputs]
        else:
            results = [self.output_result, self.lse_result] if self.request.return_lse else [self.output_result]
        return [(_swapped(shape), dtype) for shape, dtype in results] if self.request.seq_first else results

    def _require(self, condition: object, fault: str, *names: str) -> None:
        if not condition:
            shown = (self._given[name] for name in (*names, "q", "k", "v"))
            raise ValueError(f"{fault}: " + ", ".join(f"{operand.name} has shape {operand.shape}" for operand in shown))

    def _require_array(self, name: str, dtypes: tuple[DType, ...], shape: Shape, *, broadcast: bool = False) -> None:
        if operand := self.operands.get(name):
            require_dtype(operand, dtypes)
            fits = operand.shape == shape
            shape = _swapped(shape) if name in self.swapped else shape
            if broadcast and len(operand.shape) <= len(shape):
                fits = all(given in (1, full) for given, full in zip(operand.shape[::-1], shape[::-1], strict=False))
            self._require(fits, f"{operand.name} must {'broadcast to' if broadcast else 'have shape'} {shape}", name)

    def _require_together(self, first: str, second: str) -> None:
        if (first in self.operands) != (second in self.operands):
            raise ValueError(f"only one of {first} and {second} was given; expected both or neither")

    def _check_dtypes(self) -> None:
        q, request = self.operands["q"], self.request
        require_dtype(q, FLOATS if request.family == "bwd" or request.variant else (*FLOATS, *FLOAT8S))
        k = self.operands["k"]
        self.float8_keys = (
            k.dtype in FLOAT8S and q.dtype.itemsize == 2 and request.family != "bwd" and not request.variant
        )
        for name in "kv":
            if request.variant == "edge" and f"{name}_scale" in self.operands:
                require_dtype(self.operands[name], [INT8])
            else:
                like = k if self.float8_keys else q
                require_dtype(self.operands[name], [like.dtype], f", as {like.name} has")
        if request.has_descale and k.dtype not in FLOAT8S:
            raise TypeError(f"descale was given, and {k.name} has dtype {k.dtype}; expected float8 inputs")

    def _check_main_shapes(self) -> None:
        q, k, v = (self.operands[name].shape for name in "qkv")
        packs_keys = self.packed and self.request.family != "fwd_splitkv"
        middle = "{}, heads" if self.request.seq_first else "heads, {}"
        if packs_keys or not self.packed:
            axes = "[tokens, heads, dim]" if self.packed else f"[batch, {middle.format('seq')}, dim]"
            self._require(len(q) == len(k) == len(v) == (3 if self.packed else 4), f"q, k and v must be {axes}")
        else:
            axes = f"[tokens, heads, dim], and its caches [pages, {middle.format('page_size')}, dim]"
            self._require((len(q), len(k), len(v)) == (3, 4, 4), f"q must be {axes}")
        self.heads, self.key_heads, self.dim, self.value_dim = q[1], k[1], q[-1], v[-1]
        self.batch, self.queries = (0, q[0]) if self.packed else (q[0], q[2])
        self.keys = k[0] if packs_keys else k[2]
        self._require(k[:-1] == v[:-1], "k and v must have the same batch, heads and length")
        self._require(q[-1] == k[-1], "q and k must have the same head dimension")
        self._require(q[1] and k[1] and q[1] % k[1] == 0, "the heads of k and v must divide those of q")
        in_range = min(q[-1], v[-1]) >= 1 and max(q[-1], v[-1]) <= MOST_HEAD_DIM
        self._require(in_range, f"head dimensions must be from 1 to {MOST_HEAD_DIM}")
        for name, actual in (("num_heads", self.heads), ("head_dim", self.dim)):
            stated = getattr(self.config, name)
            self._require(stated in (None, actual), f"{name} is {stated}, which contradicts q")
        if self.packed:
            if packs_keys:
                self._require_together("cu_seqlens_q", "cu_seqlens_k")
            self.batch = max(self.operands["cu_seqlens_q"].layout.size - 1, 0)
            self._require_array("cu_seqlens_q", INTEGERS, (self.batch + 1,))
            self._require_array("cu_seqlens_k", INTEGERS, (self.batch + 1,))
        elif "block_table" not in self.operands:
            self._require(q[0] == k[0], "q, k and v must have the same batch")

    def _check_cache(self) -> None:
        self.page_size = self.new_keys = 0
        self._require_array("cache_lengths", INTEGERS, (self.batch,))
        self._require_array("cache_starts", INTEGERS, (self.batch,))
        if table := self.operands.get("block_table"):
            self._require_array("block_table", INTEGERS, (self.batch, *(table.shape[1:2] or (1,))))
            self._require(self.keys, "a page must hold at least one key")
            self.page_size, self.keys = self.keys, self.keys * table.shape[1]
        self._require(max(self.batch, self.queries, self.keys) <= MOST_TOKENS, f"the longest axis is {MOST_TOKENS}")
        self._require_together("k_new", "v_new")
        if fresh := self.operands.get("k_new"):
            self.new_keys = fresh.shape[2] if len(fresh.shape) == 4 else 1
            for name, dim in (("k", self.dim), ("v", self.value_dim)):
                cache = self.operands[name]
                self._require_array(f"{name}_new", (cache.dtype,), (self.batch, self.key_heads, self.new_keys, dim))
                if not cache.layout.writable or cache.layout.repeats_elements() or cache.original:
                    raise ValueError(f"{cache.name} is read-only, broadcast or misaligned; it cannot take new keys")
            self._require(self.new_keys <= self.keys, f"a sequence has room for {self.keys} keys", "k_new")
            self._require(self.queries or not self.new_keys, "new keys need at least one query", "k_new")

    def _check_options(self) -> None:
        self._require(self.request.has_seed or not self.config.dropout_p, "dropout needs a seed")
        self._require_array("seed", (*INTEGERS, UINT64), ())
        self._require_array("bias", (BOOL, *FLOATS), (*self.lse_result[0], self.keys), broadcast=True)
        self._require_array("alibi_slopes", (FLOAT32,), (self.batch, self.heads), broadcast=True)
        self._require_array("sinks", (FLOAT32,), (self.heads,))
        self._require("sinks" in self.operands or not self.request.return_dsinks, "return_dsinks needs sinks")
        for name in SCALES:
            if self.request.variant == "edge":
                self._require_array(name, (FLOAT32,), (self.batch, self.key_heads, self.keys))
            else:
                self._require_array(name, (FLOAT32,), (self.batch, self.key_heads), broadcast=True)

    def _check_saved_results(self) -> None:
        for name, (shape, dtype) in (("grad_out", self.output_result), ("output", self.output_result)):
            self._require_array(name, (dtype,), shape)
        self._require_array("lse", (FLOAT32,), self.lse_result[0])

    def _describe(self, arch: str) -> Problem:
        request, config, operands = self.request, self.config, self.operands
        sequences = max(self.batch, 1) if self.packed else 1
        v, caches = operands["v"], ("k", "v") if request.family == "fwd_splitkv" else ()
        may_round = config.float8_products and not (config.invariant or caches)
        rows = {name: operands[name] for name in _ROW_ARRAYS if name in operands}
        return Problem(
            family=request.family,
            arch=arch,
            data_type=_DATA_TYPES[operands["q"].dtype],
            batch=self.batch,
            nhead_q=self.heads,
            nhead_k=self.key_heads,
            seqlen_q=-(-self.queries // sequences),
            seqlen_k=self.keys if self.page_size else -(-self.keys // sequences),
            hdim_q=self.dim,
            hdim_v=self.value_dim,
            mask_type="top_left" if config.causal == "top_left" else "bottom_right" if config.causal else "none",
            window=config.window,
            bias_type="elementwise" if "bias" in operands else "alibi" if "alibi_slopes" in operands else "none",
            has_lse=request.return_lse or request.family == "bwd",
            has_dropout=config.dropout_p > 0,
            has_soft_cap=config.softcap is not None,
            has_sinks="sinks" in operands,
            group_mode=self.packed,
            v_rowmajor=v.layout.byte_strides[-1] == v.dtype.itemsize or self.value_dim == 1,
            quant_scale=request.has_descale or request.variant == "edge",
            page_size=self.page_size,
            use_paged_kv=self.page_size > 0,
            num_splits=request.num_splits or 1,
            has_cache_starts="cache_starts" in operands,
            invariant=bool(config.invariant),
            float8_keys=self.float8_keys,
            float8_products=bool(may_round) and operands["q"].dtype is FLOAT8S[0],
            aligned=all(map(has_aligned_rows, rows.values())),
            positive_strides=all(_has_positive_strides(operand, name in caches) for name, operand in rows.items()),
        )
