"""`compress="int8"` over an engine, with the bits that it has on one machine.

A partial sum cannot be encoded without changing the bits, and a machine's is fewer bytes than the codes of its ranks.
So a call is a reduce-scatter of what the inputs' codes stand for, and an all-gather of the sums' codes.
"""

import ctypes
import dataclasses
import itertools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from allsum import settings
from allsum.collectives.algorithms.compressed import GPU_TILE_BLOCKS
from allsum.collectives.algorithms.device.operands import for_output
from allsum.collectives.algorithms.selection import THREADS, host_function, kernel_source
from allsum.collectives.memory.gpu import UnsharedGpuMemory
from allsum.collectives.memory.host import HostMemory
from allsum.collectives.plan import Plan, PlanCache, Transport
from allsum.collectives.requests import INT8_BLOCK_LENGTH, PATTERNS, Access, Columns, Request, Span, World
from allsum.collectives.signature import Signature
from allsum.runtime.arrays import View
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import FLOAT32, FLOAT64, UINT8, DType
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.layout import Layout
from allsum.runtime.ordering import StreamOrder, beside_captures

Step = Callable[[Any], object]

_ROUND_LENGTH = 4 << 20  # the elements that go through the scratch at a time


class Operands(NamedTuple):
    x: View
    out: View
    kept: Columns | None = None


class _Scratch:
    """One for each transport, in which calls take turns."""

    def __init__(self, ranks: int, gpu: int | None) -> None:
        self.gpu = None if gpu is None else get_gpu(gpu)
        self.tile_length = INT8_BLOCK_LENGTH * (GPU_TILE_BLOCKS if self.gpu else 1)
        self.tiles = max(_ROUND_LENGTH // self.tile_length // ranks, 1) * ranks
        values_bytes = self.tiles * self.tile_length * FLOAT64.itemsize
        nbytes = values_bytes + self.tiles * self.record_bytes(FLOAT64)
        if self.gpu:
            with beside_captures():
                memory = UnsharedGpuMemory(self.gpu)
                self._mapping, self.order = memory.private(nbytes), StreamOrder(self.gpu)
                memory.close()
            weakref.finalize(self, self.order.close).atexit = False
        else:
            self._mapping = HostMemory().private(nbytes)
        self.values, self.records = self._mapping.address, self._mapping.address + values_bytes

    def record_bytes(self, wide: DType) -> int:
        return self.tile_length + self.tile_length // INT8_BLOCK_LENGTH * wide.itemsize


def plan(cache: PlanCache, op: str, comparison: Plan, parts: Sequence[Operands]) -> Plan:
    """`comparison` is a call that moves nothing, under the signature of this one."""
    if not parts:
        return comparison
    like, steps = parts[0].x[1], [comparison.run]
    if (key := (_Scratch, like.gpu)) not in cache.scratches:
        cache.scratches[key] = _Scratch(cache.world.size, like.gpu)
    transport, scratch = cache.transport_for(like, "x"), cache.scratches[key]
    for wide in (FLOAT32, FLOAT64):
        alike = [part for part in parts if (part.x[1].dtype is FLOAT64) == (wide is FLOAT64)]
        steps += _Sum(transport, cache.world, op, scratch, wide, like).steps(alike)

    def in_turn(stream: Any) -> None:
        for step in filter(None, steps):
            step(stream)

    return dataclasses.replace(
        comparison, run=(lambda stream: scratch.order.run(stream, in_turn)) if scratch.gpu else in_turn
    )


@dataclasses.dataclass
class _Sum:
    transport: Transport
    world: World
    op: str
    scratch: _Scratch
    wide: DType
    like: Layout

    def steps(self, parts: Sequence[Operands]) -> Iterator[Step | None]:
        """Each part starts on a tile, and the parts' tiles go in rounds."""
        length = self.scratch.tile_length
        *starts, total = itertools.accumulate((-(-part.x[1].size // length) for part in parts), initial=0)
        for first in range(0, total, self.scratch.tiles):
            last, runs = min(first + self.scratch.tiles, total), []
            for part, start in zip(parts, starts, strict=True):
                low, high = max(first - start, 0) * length, min((last - start) * length, part.x[1].size)
                if low < high:
                    itemsize = part.x[1].dtype.itemsize
                    runs.append((part, Span(low * itemsize, (high - low) * itemsize), max(start - first, 0)))
            yield from (self._transcode("encode", part.x, span, tile) for part, span, tile in runs)
            yield from self._sum_records(-(-(last - first) // self.world.size))
            yield from (self._transcode("decode", part.out, span, tile, part.kept) for part, span, tile in runs)

    def _sum_records(self, tiles_each: int) -> Iterator[Step | None]:
        scratch, (rank, ranks) = self.scratch, self.world
        count, record_bytes = tiles_each * scratch.tile_length, tiles_each * scratch.record_bytes(self.wide)
        values = self._flat(scratch.values, ranks * count, self.wide)
        sums = self._flat(scratch.values + rank * count * self.wide.itemsize, count, self.wide)
        yield self._transcode("decode", values, Span(0, values[1].nbytes), 0)
        yield self._collective("reduce_scatter", values, sums)
        yield self._transcode("encode", sums, Span(0, sums[1].nbytes), rank * tiles_each)
        own = self._flat(scratch.records + rank * record_bytes, record_bytes, UINT8)
        yield self._collective("all_gather", own, self._flat(scratch.records, ranks * record_bytes, UINT8))

    def _flat(self, address: int, count: int, dtype: DType) -> View:
        return address, Layout((count,), (dtype.itemsize,), dtype, self.like.gpu, self.like.library)

    def _collective(self, name: str, x: View, out: View) -> Step | None:
        pattern, nbytes = PATTERNS[name], min(x[1].nbytes, out[1].nbytes)
        pieces = tuple(Span(rank * nbytes, nbytes) for rank in range(self.world.size))
        whole = (Span(0, nbytes),) * self.world.size
        signature = Signature.of(name, x[1].shape, x[1].dtype, op=self.op if pattern.reduces else None)
        spans = (pieces, whole) if pattern.splits else (whole, pieces)
        request = Request(pattern, signature, x[1].dtype, out[1].shape, *spans, len(pieces) * nbytes, nbytes)
        return self.transport.collective(request, x, out, Access.PRIVATE, (0, 1)).run

    def _transcode(self, kernel: str, array: View, span: Span, tile: int, kept: Columns | None = None) -> Step:
        operand, packed = for_output(array, [span], kept)
        records = self.scratch.records + tile * self.scratch.record_bytes(self.wide)
        parameters = packed + struct.pack("QQPP", *span, records, self.transport.stopped)
        source = kernel_source(f"{kernel}<{array[1].dtype}, {operand}>", "transcode.cuh")
        if not (gpu := self.scratch.gpu):
            run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(host_function(source))
            return lambda _: run(parameters)
        block_bytes = THREADS * INT8_BLOCK_LENGTH * array[1].dtype.itemsize
        blocks = min(-(-span.nbytes // block_bytes), settings.most_blocks() or gpu.multiprocessors)
        launch = Launch(load_kernel(source, gpu), f"{len(parameters)}s", blocks, THREADS)
        return lambda stream: launch(stream, parameters)
