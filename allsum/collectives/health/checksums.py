"""The launches of checksums.cuh."""

import contextlib
import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES, OperandType
from allsum.collectives.algorithms.selection import THREADS, host_function, kernel_source
from allsum.collectives.health.gpu_words import WORD_BYTES, GpuWords
from allsum.errors import AllsumError
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, call, driver
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.layout import Layout
from allsum.runtime.ordering import StreamOrder, beside_captures, new_stream

_WINDOW_BYTES = 4 * THREADS * VECTOR_BYTES  # what a block takes at a time
_HEAD = struct.Struct("PQQP")  # of `ChecksumCall`, up to the array's address

_spare_pages: list[int] = []  # of pinned memory. Like `GpuWords`, they are never freed


def _source(instance: str) -> KernelSource:
    return dataclasses.replace(kernel_source(instance), header="collectives/health/checksums.cuh")


CLOSE_SUM = _source("close_sum")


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


def host_checksum(pointer: int, layout: Layout, salt: int = 0) -> int:
    total, (source, axes) = ctypes.c_uint64(), _operand(layout, pointer % VECTOR_BYTES)
    _on_host(source)(_HEAD.pack(ctypes.addressof(total), salt, layout.nbytes, pointer) + axes)
    return total.value


@functools.cache
def _on_gpu(source: KernelSource, gpu: Gpu) -> tuple[Launch, int]:
    kernel = load_kernel(source, gpu)
    return Launch(kernel, f"{kernel.parameter_bytes}s", 1, THREADS), kernel.resident_blocks(THREADS)


class HostSum:
    """A sum of checksums. Closing it leaves its total, and the complement of that, at `total_at`.

    `result` is as large, and the host can read it.
    """

    stream: int | None = None

    def __init__(self) -> None:
        self._total, self.result = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 2)()
        self.total_at, self._sum = ctypes.addressof(self._total), 0

    def add(self, pointer: int, layout: Layout, salt: int, stream: int | None) -> None:
        self._sum += host_checksum(pointer, layout, salt)

    def close_sum(self, addend: int) -> None:
        total, self._sum = self._sum + addend, 0
        self._total[:] = [total, ~total]

    def take(self) -> int:
        """Close the sum, and wait for its total."""
        self.close_sum(0)
        return self._total[0]

    def close(self) -> None:
        pass


class GpuSum(HostSum):
    """Its total is on the GPU, once `stream` has come that far."""

    stream: int

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu, self._words, self._order = gpu, GpuWords(gpu), StreamOrder(gpu)
        self._close_sum = Launch(load_kernel(CLOSE_SUM, gpu), "PPQ", 1, 1)
        flags = driver().CU_MEMHOSTALLOC_DEVICEMAP | driver().CU_MEMHOSTALLOC_PORTABLE
        with beside_captures(), gpu.current():
            self.stream = new_stream()
            try:
                page = _spare_pages.pop()
            except IndexError:
                page = int(call("cuMemHostAlloc", VECTOR_BYTES, flags))
        self.total_at, self.result = self._words.address + VECTOR_BYTES, (ctypes.c_uint64 * 2).from_address(page)

    def add(self, pointer: int, layout: Layout, salt: int, stream: int | None) -> None:
        if stream is None:
            return super().add(pointer, layout, salt, stream)
        source, axes = _operand(layout, pointer % VECTOR_BYTES)
        launch, most_blocks = _on_gpu(source, self._gpu)
        parameters = _HEAD.pack(self._words.address, salt, layout.nbytes, pointer) + axes
        blocks = min(layout.nbytes // _WINDOW_BYTES + 1, most_blocks)
        self._order.run(stream, functools.partial(launch.packed, blocks, parameters))

    def close_sum(self, addend: int) -> None:
        self._close_into(self.total_at, addend)

    def take(self) -> int:
        self._close_into(ctypes.addressof(self.result), 0)
        self._order.wait()
        return self.result[0]

    def close(self) -> None:
        with contextlib.suppress(AllsumError):  # a broken context has reported itself already
            self._order.wait()
            self._words.close()
            _spare_pages.append(ctypes.addressof(self.result))
            self._order.close()
            call("cuStreamDestroy", self.stream)

    def _close_into(self, address: int, addend: int) -> None:
        addend, self._sum = (self._sum + addend) % 2**64, 0
        self._order.run(self.stream, lambda stream: self._close_sum(stream, self._words.address, address, addend))
