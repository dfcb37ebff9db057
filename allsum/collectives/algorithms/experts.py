"""The launches of dispatch.cuh and combine.cuh, and how they cut tokens to fit the workspace."""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.algorithms.device.workspace import Path, round_up
from allsum.collectives.algorithms.selection import KernelLaunch, Sizing, Target, kernel_source
from allsum.collectives.signature import ROUTE_BITS, Signature
from allsum.runtime import call_path
from allsum.runtime.layout import Layout

# Shared memory has tables of these sizes. They are as in tokens.cuh and dispatch.cuh.
MOST_EXPERTS, MOST_K = 2048, 128
MOST_GPU_PLACES = 4096  # ranks, times the most experts that one has
_WINDOW_ENTRIES, _GPU_STEP_ENTRIES = 512, 2048

HEAD_WORDS = 2  # of a route, before the tokens of each rank
_PIECE_BYTES = 4096  # of a row, that a warp copies at once
_HEADER_BYTES, _COUNT_BYTES, _ENTRY_BYTES = 16, 4, 8


class Operand(NamedTuple):
    position: int  # among the call's arrays
    pointer: int = 0
    layout: Layout | None = None  # of one or two axes

    @property
    def row_bytes(self) -> int:
        return math.prod(self.layout.shape[1:]) * self.layout.dtype.itemsize if self.layout else 0

    def pack(self, on_gpu: bool) -> bytes:
        """As a `Matrix`."""
        if not self.layout:
            return bytes(40)
        itemsize, (row_stride, *rest) = self.layout.dtype.itemsize, self.layout.byte_strides
        column_stride = rest[0] if self.row_bytes > itemsize else itemsize
        grain = (
            math.gcd(self.pointer, row_stride * (self.layout.shape[0] > 1), VECTOR_BYTES) if on_gpu else VECTOR_BYTES
        )
        has_vectors = column_stride == itemsize and math.gcd(grain, self.row_bytes) == VECTOR_BYTES
        has_elements = math.gcd(grain, column_stride) % itemsize == 0
        sizes = self.row_bytes, itemsize.bit_length() - 1, has_vectors, has_elements
        return struct.pack("Pqq4I", self.pointer, row_stride, column_stride, *sizes)


class _Pointer(Operand):
    def pack(self, on_gpu: bool) -> bytes:
        return struct.pack("P", self.pointer)


def _divisor(value: int) -> bytes:
    shift = (max(value, 1) - 1).bit_length()
    return struct.pack("3I", value, -(-(1 << 31 + shift) // max(value, 1)), shift)


class RouteTable(NamedTuple):
    operand: Operand
    most_tokens: int
    k: int

    @property
    def fields(self) -> tuple[Operand, bytes]:
        return _Pointer(*self.operand), struct.pack("I", self.most_tokens) + _divisor(self.k)


class _Cut(NamedTuple):
    token_shares: int
    column_shares: int
    window_tokens: int
    strips: int
    strip_bytes: int

    def pack(self) -> bytes:
        return b"".join(map(_divisor, self[:-1])) + struct.pack("I", self.strip_bytes)


def _pool_bytes(target: Target) -> int:
    """As `Group::pool` has."""
    geometry = target.geometry
    is_pair_of_cores = not target.on_gpu and geometry.path is Path.MEMORY and geometry.ranks == 2
    return geometry.stage_bytes * (1 if is_pair_of_cores else geometry.ranks)


def _cut(target: Target, route: RouteTable, row_bytes: int, room_bytes: int, copies: int, extra_bytes: int) -> _Cut:
    """A token takes `copies` of a strip in `room_bytes`, and `extra_bytes`. Few tokens are shared by their columns."""
    channels, step_bytes = target.geometry.channels, target.windows(0).step_bytes
    token_shares = min(max(route.most_tokens, 1), channels)
    column_shares = max(min(channels // token_shares, -(-row_bytes // _PIECE_BYTES)), 1) if route.most_tokens else 1
    widest = (room_bytes - extra_bytes) // copies // step_bytes * step_bytes
    strips = max(-(-row_bytes // (column_shares * widest)), 1)
    strip_bytes = round_up(max(-(-row_bytes // (column_shares * strips)), 1), step_bytes)
    entries = min(_WINDOW_ENTRIES, _GPU_STEP_ENTRIES // target.geometry.ranks if target.on_gpu else _WINDOW_ENTRIES)
    fitting = room_bytes // (copies * strip_bytes + extra_bytes), entries // max(route.k, 1)
    window_tokens = max(min(*fitting, -(-route.most_tokens // token_shares)), 1)
    return _Cut(token_shares, column_shares, window_tokens, strips, strip_bytes)


def _launch(
    target: Target, cpp: str, header: str, signature: Signature, cut: _Cut, fields: Sequence[Operand | bytes]
) -> KernelLaunch:
    """`fields` follow the membership."""
    _, extent, _ = call_path.pack_extent(
        Sizing((), (), 0, 0, False, target.windows(VECTOR_BYTES), None), 0, signature.encode()
    )
    parameters, addresses = target.place + extent, []
    for field in fields:
        if isinstance(field, Operand):
            addresses += [(len(parameters), field.position)] * bool(field.layout)
        parameters += field.pack(target.on_gpu) if isinstance(field, Operand) else field
    blocks = cut.token_shares * cut.column_shares
    return KernelLaunch(
        "staged", kernel_source(cpp, header), blocks, parameters, tuple(addresses), 0, len(target.place)
    )


def dispatch_launch(
    target: Target,
    signature: Signature,
    matrices: Sequence[Operand],
    offsets: Operand,
    route: RouteTable,
    owners: Sequence[int],
) -> KernelLaunch:
    """`matrices` are the values, the scales, their two outputs and the ids. `owners` has each expert's rank."""
    geometry, (values, scales, output, _, ids) = target.geometry, matrices
    counts = [owners.count(rank) for rank in range(geometry.ranks)]
    pushes, step_bytes = geometry.path is Path.PEER, target.windows(0).step_bytes
    entries_at = round_up(_HEADER_BYTES + _COUNT_BYTES * (max(counts) if pushes else len(owners)), _ENTRY_BYTES)
    room_bytes = (geometry.stage_bytes if pushes else _pool_bytes(target)) - entries_at - step_bytes
    row_bytes = round_up(values.row_bytes, VECTOR_BYTES) + scales.row_bytes
    cut = _cut(target, route, row_bytes, room_bytes, 1, _ENTRY_BYTES * route.k)
    data_at = round_up(entries_at + _ENTRY_BYTES * route.k * cut.window_tokens, step_bytes)

    by_rank = sorted(range(len(owners)), key=owners.__getitem__)
    is_placed = by_rank != sorted(by_rank)
    places = sorted(range(len(owners)), key=by_rank.__getitem__) if is_placed else []
    assert ids.layout
    numbers = ids.layout.shape[0], len(owners), output.layout.shape[0] if output.layout else 0, entries_at, data_at
    rest = cut.pack() + struct.pack(f"5I{geometry.ranks + 1}I", *numbers, *itertools.accumulate(counts, initial=0))
    rest += struct.pack(f"{len(places)}H", *places).ljust(2 * (MOST_EXPERTS if is_placed else 2), b"\0")
    cpp = f"collective<Dispatch, DispatchCall<{geometry.cpp}, {str(is_placed).lower()}>>"
    return _launch(target, cpp, "dispatch.cuh", signature, cut, [*matrices, _Pointer(*offsets), *route.fields, rest])


def combine_launch(
    target: Target, signature: Signature, matrices: Sequence[Operand], route: RouteTable
) -> KernelLaunch:
    """`matrices` are the experts' outputs, the weights and the output. The signature's route is number 0."""
    outputs = matrices[0]
    cut = _cut(target, route, outputs.row_bytes, _pool_bytes(target), max(route.k, 1), 0)
    high, low = signature.encode()
    number_at = (high << 64 | low).bit_length() - 1 - ROUTE_BITS
    assert outputs.layout
    cpp = f"collective<Combine<{outputs.layout.dtype}>, CombineCall<{target.geometry.cpp}>>"
    rest = cut.pack() + struct.pack("I", number_at)
    return _launch(target, cpp, "combine.cuh", signature, cut, [*matrices, *route.fields, rest])
