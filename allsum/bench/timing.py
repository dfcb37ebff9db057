"""Clocks for every benchmark: the host's, CUDA events, and CUDA graphs. All times are in seconds."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from allsum import settings
from allsum.errors import AllsumError
from allsum.runtime.devices import call, driver

_POLL_SECONDS = 1e-4
_USE_NODE_PRIORITY = 8  # of CUgraphInstantiate_flags, as PyTorch's graphs have it


def time_on_host(function: Callable[[], object], *, calls: int = 1, repeats: int = 5, warmup: int = 1) -> list[float]:
    """The time of one call, for each of `repeats` runs of `calls` calls."""
    for _ in range(warmup):
        function()
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        samples.append((time.perf_counter() - start) / calls)
    return samples


def time_on_gpu(function: Callable[[], object], stream: int = 0, *, calls: int = 10, repeats: int = 5) -> list[float]:
    """The GPU time of one call, for each of `repeats` runs of `calls` calls that `function` puts on `stream`.

    The host must enqueue faster than the GPU works. Where it cannot, time the replay of a graph instead.
    """

    def run() -> None:
        for _ in range(calls):
            function()

    return [seconds / calls for seconds in time_streams(run, [stream], repeats)[0]]


def time_streams(run: Callable[[], object], streams: Sequence[int], repeats: int) -> list[list[float]]:
    """For each stream, how long each of `repeats` runs took. An untimed run before them fills the queues."""
    with ExitStack() as stack:
        marks = [[call("cuEventCreate", 0) for _ in streams] for _ in range(repeats + 1)]
        for event in itertools.chain(*marks):
            stack.callback(call, "cuEventDestroy", event)
        for events in marks:
            run()
            for event, stream in zip(events, streams, strict=True):
                call("cuEventRecord", event, stream)
        wait_for(streams)
        return [
            [call("cuEventElapsedTime", start, end) / 1e3 for start, end in itertools.pairwise(events)]
            for events in zip(*marks, strict=True)
        ]


def wait_for(streams: Sequence[int], *, spin: bool = False) -> None:
    """Wait until the streams are idle. It has a deadline, because another library's kernel may spin forever."""
    deadline = time.monotonic() + 2 * settings.timeout_seconds()  # allsum's own errors come first, and say more
    for stream in streams:
        while driver().cuStreamQuery(stream)[0] == driver().CUresult.CUDA_ERROR_NOT_READY:
            if time.monotonic() > deadline:
                raise AllsumError("the GPU did not finish the timed calls within twice ALLSUM_TIMEOUT")
            if not spin:
                time.sleep(_POLL_SECONDS)
        call("cuStreamSynchronize", stream)


class Graphs:
    """The work that `record()` puts on some streams, as one CUDA graph for each. Stream 0 cannot be captured."""

    def __init__(self, record: Callable[[], object], streams: Sequence[int]) -> None:
        for stream in streams:
            call("cuStreamBeginCapture", stream, driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            record()
        finally:
            graphs = [call("cuStreamEndCapture", stream) for stream in streams]
        self._launches: list[tuple[Any, int]] = []
        for graph, stream in zip(graphs, streams, strict=True):
            executable = call("cuGraphInstantiate", graph, _USE_NODE_PRIORITY)
            call("cuGraphDestroy", graph)
            call("cuGraphUpload", executable, stream)  # a first launch would allocate, while a peer's graph waits
            self._launches.append((executable, stream))
        wait_for(streams)

    def replay(self) -> None:
        for executable, stream in self._launches:
            call("cuGraphLaunch", executable, stream)

    def __enter__(self) -> "Graphs":
        return self

    def __exit__(self, *_: object) -> None:
        for executable, _stream in self._launches:
            call("cuGraphExecDestroy", executable)


def copy_rate(nbytes: int = 1 << 30) -> float:
    """The bytes that a copy on the current GPU reads and writes in a second."""
    memory = int(call("cuMemAlloc", 2 * nbytes))
    try:
        samples = time_on_gpu(lambda: call("cuMemcpyDtoDAsync", memory + nbytes, memory, nbytes, 0), calls=4)
    finally:
        call("cuMemFree", memory)
    return 2 * nbytes / statistics.median(samples)
