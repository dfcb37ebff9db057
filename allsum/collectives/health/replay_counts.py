"""How often the calls in CUDA graphs have run, which only the GPU knows."""

import collections
import contextlib
import functools
from collections.abc import Hashable

from allsum.collectives.health.gpu_words import WORD_BYTES, WORDS, GpuWords
from allsum.collectives.health.stats import Total
from allsum.errors import AllsumError
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.ordering import beside_captures, capture_id

COUNT_REPLAY = KernelSource("collectives/health/stamps.cuh", "allsum::collectives::count_replay")

_MOST_GRAPHS = 1 << 14  # nothing tells when a graph has gone, so later ones share words


@functools.cache
def _counter(gpu: Gpu) -> Launch:
    with beside_captures():
        return Launch(load_kernel(COUNT_REPLAY, gpu), "P", 1, 1)


class ReplayCounts:
    """The first call in each graph adds to a word, which stands for all of that graph's calls."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._blocks: list[GpuWords] = []
        self._indices: dict[Hashable, int] = {}
        self._calls: list[collections.Counter[tuple[str, int]]] = []  # that one count of each word stands for
        self._final: list[Total] = []

    def add(self, operation: str, nbytes: int, stream: int, has_kernel: bool) -> int:
        """A call is being captured. Returns the address of the word that its kernel is to add to, or 0."""
        key: Hashable = capture_id(stream)
        if counts_itself := len(self._calls) >= _MOST_GRAPHS and key not in self._indices:
            key = operation, nbytes
        if is_new := key not in self._indices:
            if len(self._calls) == len(self._blocks) * WORDS:
                self._blocks.append(GpuWords(self._gpu))
            self._indices[key] = len(self._calls)
            self._calls.append(collections.Counter())
        block, word = divmod(index := self._indices[key], WORDS)
        address = self._blocks[block].address + word * WORD_BYTES
        self._calls[index][operation, nbytes] += is_new or not counts_itself
        if not (is_new or counts_itself):
            return 0
        if not has_kernel:
            _counter(self._gpu)(stream, address)
        return address

    def totals(self) -> list[Total]:
        words = (word for block in self._blocks for word in block.read())
        return self._final + [
            (operation, replays * count, replays * count * nbytes)
            for calls, replays in zip(self._calls, words, strict=False)
            for (operation, nbytes), count in list(calls.items())
        ]

    def close(self) -> None:
        with contextlib.suppress(AllsumError):  # a broken context has reported itself already
            self._final = self.totals()
        while self._blocks:
            self._blocks.pop().close()
