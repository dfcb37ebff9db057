"""What every family of GPU kernels needs to launch: a call's arrays, its options in C++, and the `Call` struct."""

import dataclasses
import math
import struct
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from allsum.kernels.attention.config import band, drop_threshold
from allsum.kernels.attention.invocation import FLOAT8S, SCALES, Invocation
from allsum.kernels.attention.tiling import columns, rows_per_key_head, short_queries
from allsum.kernels.operands import divide_up
from allsum.kernels.tiles.program import Piece, Placed, Program, Step, Varying, integers, source_with_options, tensor
from allsum.runtime.compiler import KernelSource
from allsum.runtime.dtypes import BOOL, FLOAT16, INT32

_TENSORS = (
    *("q", "k", "v", "output", "lse", "bias", "alibi_slopes", "sinks", *SCALES),
    *("grad_out", "dq", "dk", "dv", "statistics", "dq_sum", "dsinks_parts", "k_new", "v_new", "parts"),
)
_INTEGERS = ("cu_seqlens_q", "cu_seqlens_k", "cache_lengths", "cache_starts", "block_table", "seed")
_NUMBERS = Varying("Qff", lambda pointers, numbers: numbers)
_WARP = 32
_BOUNDARY_WORDS = 4  # `Boundary` in call.cuh
_SECTION_BYTES = 16 << 20  # of L2, for what the blocks of a section all read; each half of an H100's holds a copy


Takes: TypeAlias = Literal["all", "short_sequences", "long_sequences"]  # as in call.cuh


def kernel_source(header: str, kernel: str, options: Mapping[str, object]) -> KernelSource:
    source = source_with_options("attention", header, kernel, options)
    return dataclasses.replace(source, contracts=not options.get("kInvariant"))


class Schedule(NamedTuple):
    tiles: int
    heads: int
    sequences: int
    splits: int
    section: int
    pairs: int = 0
    spared: int = 0
    sparing: int = 0
    yielding: int = 0

    @property
    def blocks(self) -> int:
        return self.tiles * self.heads * self.sequences * self.splits


class Launches:
    """Builds the `Program` of an invocation. `arrays` may gain workspaces, and have its entries replaced by them."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.problem = invocation, invocation.problem
        self.takes: Takes = "all"  # of the kernel that is being added
        operands = invocation.operands
        self.program = Program(operands["q"].layout, len(operands))
        self.row_axes, self.lse_axes = ("rhc", "hr") if invocation.packed else ("bhrc", "bhr")
        axes = {"lse": self.lse_axes, "bias": "bhrc", "alibi_slopes": "bh", "block_table": "rc"}
        if "cache_lengths" in operands:
            axes |= dict.fromkeys("kv", "bhrc")
        axes |= dict.fromkeys(("sinks", "dsinks"), "h")
        axes |= dict.fromkeys(SCALES, "bhr" if invocation.request.variant == "edge" else "bh")
        self.arrays = {
            name: Placed(slot, operand, axes.get(name, "r" if name in _INTEGERS else self.row_axes))
            for slot, (name, operand) in enumerate(operands.items())
        }
        if invocation.packed and "cu_seqlens_k" not in operands:
            # With no axis, every offset of keys is the first one of queries: 0, which passes the kernels' checks.
            self.arrays["cu_seqlens_k"] = dataclasses.replace(self.arrays["cu_seqlens_q"], axes="")

    def add_offset_check(self, tile_queries: int = 0) -> None:
        """More boundaries than a warp has lanes are checked once, ahead of the kernels that search them.

        So are any for a kernel of long sequences, since the check counts its tiles of `tile_queries`.
        """
        count, is_long = self.invocation.batch + 2, self.takes == "long_sequences"
        if self.invocation.packed and (count > _WARP or is_long) and "boundaries" not in self.arrays:
            self.arrays["boundaries"] = self.program.workspace((count, _BOUNDARY_WORDS), INT32, "rc")
            options = {"kTakes": f"Takes::{self.takes}", "kQueries": tile_queries} if is_long else {}
            source = kernel_source("offsets.cuh", "check_offsets", {"kWarps": _WARP} | options)
            self.program.steps.append(Step(source, self.call(self.schedule(0, 0)), 1, _WARP, overlap=True))

    def tile_count(self, tokens: int, size: int) -> int:
        """For each head of each sequence, or of all packed sequences and the padding after them."""
        sequences = self.invocation.batch + 1
        if self.takes == "short_sequences":
            return divide_up(rows_per_key_head(self.problem), size)
        if self.takes == "long_sequences":
            sequences = min(sequences, tokens // (short_queries(self.problem) + 1))
        return tokens // size + sequences if self.invocation.packed else divide_up(tokens, size)

    def schedule(self, tiles: int, heads: int, splits: int = 1, bytes_per_head: int = 0) -> Schedule:
        sequences = 1 if self.invocation.packed else self.invocation.batch
        sequences += self.invocation.batch * (self.takes == "short_sequences")
        section = max(1, min(_SECTION_BYTES // max(bytes_per_head, 1), heads * sequences))
        return Schedule(tiles, heads, sequences, splits, section if bytes_per_head else 1)

    def key_bytes_per_query_head(self) -> int:
        problem = self.problem
        row_bytes = (problem.hdim_q + problem.hdim_v) * self.arrays["k"].operand.dtype.itemsize
        return problem.seqlen_k * row_bytes * problem.nhead_k // problem.nhead_q

    def call(self, schedule: Schedule, **replaced: Placed) -> list[Piece]:
        """The pieces of `Call` in call.cuh."""
        invocation, config, arrays = self.invocation, self.invocation.config, self.arrays | replaced
        geometry = struct.pack(
            "11i2fIf9i",
            *(invocation.batch, invocation.heads, invocation.heads // invocation.key_heads),
            *(invocation.queries, invocation.keys, invocation.new_keys, arrays["k"].operand.shape[0]),
            short_queries(self.problem),
            *(*band(config), config.causal == "top_left"),
            *(invocation.scale, config.softcap or 0, drop_threshold(config), 1 / (1 - config.dropout_p)),
            *schedule,
        )
        return [
            *(piece for name in _TENSORS for piece in tensor(arrays.get(name))),
            *(piece for name in _INTEGERS for piece in integers(arrays.get(name))),
            *(arrays[name].slot if name in arrays else bytes(8) for name in ("boundaries", "tickets")),
            _NUMBERS,
            geometry,
        ]

    def formats(self, **names: str) -> dict[str, object]:
        return {member: self.arrays[name].cpp_format for member, name in names.items()}

    def shape_options(self) -> dict[str, object]:
        dtype = self.arrays["q"].operand.dtype
        return {
            "T": FLOAT16 if dtype in FLOAT8S else dtype,  # which holds every float8 exactly
            "kKeyColumns": columns(self.problem.hdim_q),
            "kValueColumns": columns(self.problem.hdim_v),
            "kPacked": self.problem.group_mode,
        }

    def score_options(self) -> dict[str, object]:
        """Those of `DefaultOptions` that scores.cuh reads."""
        invocation, problem, bias = self.invocation, self.problem, self.arrays.get("bias")
        options: dict[str, object] = {
            "kAlibi": "alibi_slopes" in self.arrays,
            "kSoftcap": problem.has_soft_cap,
            "kFidelity": invocation.request.variant == "quantum",
        }
        # A scale of 0 would turn the -inf of a hidden score into NaN.
        options["kPlainScores"] = not bias and not any(options.values()) and 1e-30 < invocation.scale < math.inf
        options |= {"kDropout": problem.has_dropout, "kDescale": invocation.request.has_descale}
        if bias and bias.operand.dtype is BOOL:
            options["kBias"] = "Bias::boolean"
        elif bias:
            options |= {"kBias": "Bias::additive", "BiasElement": bias.operand.dtype}
        return options
