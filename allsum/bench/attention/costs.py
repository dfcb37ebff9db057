"""What attention costs beside its own time: memory, a transfer's time, and the compile in a first call."""

import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from allsum.bench.attention.cases import normal
from allsum.bench.collectives.patterns import DELAY
from allsum.bench.report import Row
from allsum.bench.timing import time_on_gpu
from allsum.collectives.ops.steps import SideStream
from allsum.errors import AllsumError
from allsum.kernels import flash_attention, flash_attention_backward
from allsum.runtime.devices import get_gpu
from allsum.runtime.launch import Launch, load_kernel

_TRANSFER_BLOCKS, _TRANSFER_SHARE = 32, 0.8  # it holds so many multiprocessors, for this much of attention's time
_OVERLAP_ROUNDS = 15
_FIRST_CALLS = """
import time, cupy
from allsum.kernels import flash_attention, flash_attention_backward
x = cupy.ones((4, 16, 2048, 128), "float16")
start = time.perf_counter()
output, lse = flash_attention(x, x, x, causal=True, return_lse=True)
middle = time.perf_counter()
flash_attention_backward(x, x, x, x, causal=True, output=output, lse=lse)
print(middle - start, time.perf_counter() - middle)
"""


def _row(case: str, phase: str, length: int, dim: int, value: float, unit: str) -> Row:
    return {"case": case, "pass": phase, "length": length, "dim": dim, "unit": unit, "allsum": value}


def _memory_rows(case: str, x: Any, peak_of: Callable[[Callable[[], Any]], tuple[Any, int]]) -> Iterator[Row]:
    """The most memory in use during each pass, less its results. `lse` counts as extra."""
    (output, lse), peak = peak_of(lambda: flash_attention(x, x, x, causal=True, return_lse=True))
    yield _row(case, "forward", *x.shape[2:], (peak - x.nbytes) / 1e6, "MB")  # type: ignore[call-arg]
    _, peak = peak_of(lambda: flash_attention_backward(x, x, x, x, causal=True, output=output, lse=lse))
    yield _row(case, "backward", *x.shape[2:], (peak - 3 * x.nbytes) / 1e6, "MB")  # type: ignore[call-arg]


def gpu_memory(torch: Any) -> Iterator[Row]:
    def peak_of(function: Callable[[], Any]) -> tuple[Any, int]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return function(), torch.cuda.max_memory_allocated() - before

    for length in (1 << 16, 1 << 17):
        yield from _memory_rows(
            "memory", torch.randn((1, 8, length, 128), dtype=torch.bfloat16, device="cuda"), peak_of
        )


def cpu_memory() -> Iterator[Row]:
    def peak_of(function: Callable[[], Any]) -> tuple[Any, int]:
        tracemalloc.start()
        try:
            return function(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return _memory_rows(
        "cpu-memory", np.random.default_rng(0).standard_normal((1, 1, 1 << 15, 64), np.float32), peak_of
    )


def overlap(torch: Any) -> Iterator[Row]:
    """The share of a transfer's time that attention hides. A kernel that idles stands in for the transfer."""
    gpu, (q, k, v) = get_gpu(0), normal(torch, 3, (1, 16, 16384, 128), torch.bfloat16)
    side, hold = SideStream(gpu), Launch(load_kernel(DELAY, gpu), "q", _TRANSFER_BLOCKS, 1024)

    def seconds(attends: bool, naps: int) -> float:
        def call() -> None:
            side.order(side.handle, 0)
            hold(side.handle, naps)
            if attends:
                flash_attention(q, k, v)
            side.order(0, side.handle)

        return time_on_gpu(call, calls=2, repeats=1)[0]

    seconds(True, 0)
    naps = round(1000 * _TRANSFER_SHARE * seconds(True, 0) / seconds(False, 1000))
    turns = [[seconds(*way) for way in [(True, 0), (False, naps), (True, naps)]] for _ in range(_OVERLAP_ROUNDS)]
    alone, transfer, both = map(statistics.median, zip(*turns, strict=True))
    yield _row("overlap", "forward", *q.shape[2:], 100 * (alone + transfer - both) / transfer, "%")  # type: ignore[call-arg]


def first_calls() -> Iterator[Row]:
    """In a new process, with allsum's cache and the driver's both empty."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"ALLSUM_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        child = subprocess.run([sys.executable, "-c", _FIRST_CALLS], env=environment, capture_output=True, text=True)
    if child.returncode:
        raise AllsumError(f"timing the first calls failed:\n{child.stderr}")
    for phase, seconds in zip(("forward", "backward"), child.stdout.split(), strict=True):
        yield _row("compile", phase, 2048, 128, float(seconds), "s")
