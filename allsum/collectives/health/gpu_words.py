"""Small blocks of GPU memory for counters and checksums.

They are handed out again and never freed. Freeing would wait for every kernel of the process, and a graph that outlives
its communicator would write to memory that has become someone else's.
"""

import array
import collections
from typing import Any

from allsum.runtime.devices import Gpu, call
from allsum.runtime.ordering import beside_captures, new_stream

WORDS, WORD_BYTES = 4096, 8

_spare = collections.defaultdict[Gpu, list[int]](list)


class GpuWords:
    """They start at zero. Its methods wait for no other stream, and may run during a capture."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        try:
            self.address = _spare[gpu].pop()
        except IndexError:
            with beside_captures(), gpu.current():
                self.address = int(call("cuMemAlloc", WORDS * WORD_BYTES))
        self.write(bytes(WORDS * WORD_BYTES))

    def write(self, data: bytes) -> None:
        self._copy("cuMemcpyHtoDAsync", self.address, data, len(data))

    def read(self) -> "array.array[int]":
        data = bytearray(WORDS * WORD_BYTES)
        self._copy("cuMemcpyDtoHAsync", data, self.address, len(data))
        return array.array("Q", data)

    def close(self) -> None:
        _spare[self._gpu].append(self.address)

    def _copy(self, function: str, *arguments: Any) -> None:
        with beside_captures(), self._gpu.current():
            stream = new_stream()
            try:
                call(function, *arguments, stream)
                call("cuStreamSynchronize", stream)
            finally:
                call("cuStreamDestroy", stream)
