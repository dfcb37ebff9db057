"""What attention costs beside time: memory at long lengths, and the compile in the first call of a configuration."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from allsum.bench.report import Row
from allsum.errors import AllsumError
from allsum.kernels import flash_attention, flash_attention_backward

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


def first_calls() -> Iterator[Row]:
    """In a new process, with allsum's cache and the driver's both empty."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"ALLSUM_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        child = subprocess.run([sys.executable, "-c", _FIRST_CALLS], env=environment, capture_output=True, text=True)
    if child.returncode:
        raise AllsumError(f"timing the first calls failed:\n{child.stderr}")
    for phase, seconds in zip(("forward", "backward"), child.stdout.split(), strict=True):
        yield _row("compile", phase, 2048, 128, float(seconds), "s")
