"""The launches of checksums.cuh."""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES, OperandType
from allsum.collectives.algorithms.selection import THREADS, host_function, kernel_source
from allsum.collectives.health.gpu_words import WORD_BYTES, WORDS, GpuWords
from allsum.runtime.arrays import View
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, call, driver
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.layout import Layout
from allsum.runtime.ordering import StreamOrder

_WINDOW_BYTES = 4 * THREADS * VECTOR_BYTES  # what a block takes at a time
_HEAD = struct.Struct("PQP")  # of `ChecksumCall`, up to the array's address

_spare_pages: list[int] = []  # of pinned memory. Like `GpuWords`, they are never freed


def _source(instance: str) -> KernelSource:
    return dataclasses.replace(kernel_source(instance), header="collectives/health/checksums.cuh")


DELIVER = _source("deliver_sums")


def checksum_source(operand: OperandType) -> KernelSource:
    return _source(f"checksum<ChecksumCall<{operand.cpp}>>")


@functools.lru_cache(4096)
def _operand(layout: Layout, misalignment: int) -> tuple[KernelSource, bytes]:
    """The kernel, and the parameters that follow the array's address."""
    operand = OperandType.fitting([(misalignment, layout)], ())
    return checksum_source(operand), operand.pack(0, layout)[WORD_BYTES:]


@functools.cache
def _on_host(source: KernelSource) -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(host_function(source))


def host_checksum(pointer: int, layout: Layout) -> int:
    total, (source, axes) = ctypes.c_uint64(), _operand(layout, pointer % VECTOR_BYTES)
    _on_host(source)(_HEAD.pack(ctypes.addressof(total), layout.nbytes, pointer) + axes)
    return total.value


@functools.cache
def _on_gpu(source: KernelSource, gpu: Gpu) -> tuple[Launch, int]:
    kernel = load_kernel(source, gpu)
    return Launch(kernel, f"{kernel.parameter_bytes}s", 1, THREADS), kernel.resident_blocks(THREADS)


class GpuChecksums:
    """For one thread at a time."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._sums, self._order = gpu, GpuWords(gpu), StreamOrder(gpu)
        self._deliver = Launch(load_kernel(DELIVER, gpu), "PPQ", 1, THREADS)
        try:
            self._page = _spare_pages.pop()
        except IndexError:
            flags = driver().CU_MEMHOSTALLOC_DEVICEMAP | driver().CU_MEMHOSTALLOC_PORTABLE
            with gpu.current():
                self._page = int(call("cuMemHostAlloc", WORDS * WORD_BYTES, flags))
        self._on_host = (ctypes.c_uint64 * WORDS).from_address(self._page)

    def of(self, views: Sequence[View], stream: int) -> list[int]:
        """Once the work that is on `stream` has ended."""
        sums: list[int] = []
        for first in range(0, len(views), WORDS):
            batch = views[first : first + WORDS]
            self._order.run(stream, functools.partial(self._enqueue, batch))
            self._order.wait()
            sums += self._on_host[: len(batch)]
        return sums

    def close(self) -> None:
        self._sums.close()
        self._order.close()
        _spare_pages.append(self._page)

    def _enqueue(self, views: Sequence[View], stream: int) -> None:
        try:
            for index, (pointer, layout) in enumerate(views):
                source, axes = _operand(layout, pointer % VECTOR_BYTES)
                launch, most_blocks = _on_gpu(source, self._gpu)
                parameters = _HEAD.pack(self._sums.address + index * WORD_BYTES, layout.nbytes, pointer) + axes
                launch.packed(min(layout.nbytes // _WINDOW_BYTES + 1, most_blocks), parameters, stream)
        finally:
            self._deliver(stream, self._sums.address, self._page, len(views))
