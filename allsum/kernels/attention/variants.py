"""The edge, quantum and neuromorphic variants, on both devices. The first two only change the forward pass's inputs."""

import dataclasses
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from allsum.kernels.attention.cpu import Host
from allsum.kernels.attention.invocation import INT8
from allsum.kernels.attention.launches import Launches, kernel_source
from allsum.kernels.attention.problem import MOST_HEAD_DIM
from allsum.kernels.operands import FLOATS, Operand, Result, Runner, divide_up, require_dtype
from allsum.kernels.operation import Operation
from allsum.kernels.tiles.program import Piece, Placed, Program, Step, tensor
from allsum.runtime.arrays import Array
from allsum.runtime.dtypes import FLOAT32, INT32
from allsum.runtime.streams import Stream

_WARPS = 4  # kRowWarps
_STEPS = 4  # kSteps
_KEYS_PER_BLOCK = 128  # of count_coincidences


def _row_job(
    source: Placed, values: Placed | None, numbers: Placed, shape: tuple[int, ...], group: int = 1
) -> list[Piece]:
    return [*tensor(source), *tensor(values), *tensor(numbers), struct.pack("4i", *shape, group)]


def _step_over_rows(kernel: str, options: dict[str, object], pieces: list[Piece], shape: tuple[int, ...]) -> Step:
    return Step(kernel_source("variants.cuh", kernel, options), pieces, divide_up(math.prod(shape), _WARPS), _WARPS)


def _quantize_step(source: Placed, values: Placed, scales: Placed) -> Step:
    rows = source.operand.shape[:3]
    return _step_over_rows("quantize", {"Source": source.cpp_format}, _row_job(source, values, scales, rows), rows)


def add_variant_inputs(launches: Launches) -> None:
    variant, arrays, program, problem = (
        launches.invocation.request.variant,
        launches.arrays,
        launches.program,
        launches.problem,
    )
    if variant == "edge":
        for name in "kv":
            if (source := arrays[name]).operand.dtype is not INT8:
                arrays[name] = program.workspace(source.operand.shape, INT8, "bhrc")
                arrays[f"{name}_scale"] = program.workspace(source.operand.shape[:3], FLOAT32, "bhr")
                program.steps.append(_quantize_step(source, arrays[name], arrays[f"{name}_scale"]))
    elif variant == "quantum":
        keys = (problem.batch, problem.nhead_q, problem.seqlen_k)
        bias = program.workspace(keys, FLOAT32, "bhr")
        job = _row_job(arrays["k"], None, bias, keys, problem.nhead_q // problem.nhead_k)
        program.steps.append(_step_over_rows("inverse_norms", {"Source": arrays["k"].cpp_format}, job, keys))
        arrays["bias"] = dataclasses.replace(bias, axes="bhc")
        launches.problem = dataclasses.replace(problem, bias_type="elementwise")


def add_neuromorphic(launches: Launches) -> None:
    arrays, program, problem = launches.arrays, launches.program, launches.problem
    options, heads = launches.formats(K="k", V="v"), problem.batch * problem.nhead_k
    shape = (problem.batch, problem.nhead_k, _STEPS * problem.hdim_q * problem.hdim_v)
    counts = program.workspace(shape, INT32, "bhc")
    job = _row_job(arrays["k"], arrays["v"], counts, arrays["k"].operand.shape[:3])
    chunks = divide_up(problem.seqlen_k, _KEYS_PER_BLOCK)
    for kernel, blocks in (("clear_coincidences", heads), ("count_coincidences", heads * chunks)):
        program.steps.append(Step(kernel_source("variants.cuh", kernel, options), job, blocks, 2 * _WARPS))
    queries = arrays["q"].operand.shape[:3]
    job = _row_job(arrays["q"], arrays["output"], counts, queries, problem.nhead_q // problem.nhead_k)
    program.steps.append(_step_over_rows("firing_rates", options, job, queries))


def _quantized(x: Host) -> tuple[Host, Host]:
    x = x.astype(np.float32)
    scales = np.abs(x).max(axis=-1) / np.float32(127)
    return np.nan_to_num(np.rint(x / scales[..., None])).clip(-127, 127).astype(np.int8), scales


def variant_inputs_on_host(variant: str, arrays: dict[str, Host]) -> None:
    if variant == "edge":
        for name in "kv":
            if f"{name}_scale" not in arrays:
                arrays[name], arrays[f"{name}_scale"] = _quantized(arrays[name])
    elif variant == "quantum":
        norms = np.linalg.vector_norm(arrays["k"].astype(np.float64), axis=-1)
        bias = np.where(norms == 0, -np.inf, -2 * np.log(norms)).astype(np.float32)
        arrays["bias"] = bias.repeat(arrays["q"].shape[1] // bias.shape[1], axis=1)[:, :, None]


def _spikes(inputs: Iterator[Host] | list[Host], threshold: float) -> Iterator[Host]:
    potential: Any = np.float32(0)
    for current in inputs:
        charged = potential + (current - potential) / 2
        fired = charged >= threshold
        potential = np.where(fired, 0, charged)
        yield fired.astype(np.float32)


def neuromorphic_on_host(q: Host, k: Host, v: Host, output: Host) -> None:
    """Sums of spikes are exact up to 2**24, and any sum above 8 has the same effect."""
    for item in range(len(q)):
        grouped = q[item].reshape(k.shape[1], -1, q.shape[-1])
        trains = (_spikes([x.astype(np.float32)] * _STEPS, 1) for x in (grouped, k[item], v[item]))
        drives = (queries @ (keys.mT @ values) * 0.125 for queries, keys, values in zip(*trains, strict=True))
        output[item] = np.reshape(sum(_spikes(drives, 0.5)) / _STEPS, output.shape[1:])


def _check_quantize(x: Operand) -> list[Result]:
    require_dtype(x, FLOATS)
    if len(x.shape) != 4 or not 1 <= x.shape[-1] <= MOST_HEAD_DIM:
        raise ValueError(
            f"x has shape {x.shape}; expected [batch, heads, seq, dim], with dim from 1 to {MOST_HEAD_DIM}"
        )
    return [(x.shape, INT8), (x.shape[:3], FLOAT32)]


def _quantize_on_gpu(x: Operand, values: Operand, scales: Operand) -> Runner:
    step = _quantize_step(Placed(0, x, "bhrc"), Placed(1, values, "bhrc"), Placed(2, scales, "bhr"))
    return Program(x.layout, 3, [step]).load()


@np.errstate(all="ignore")
def _quantize_on_host(x: Host, values: Host, scales: Host) -> None:
    values[...], scales[...] = _quantized(x)


_QUANTIZE = Operation(["x"], _check_quantize, _quantize_on_gpu, _quantize_on_host, outputs=2)


def quantize_rows(x: Array, *, out: tuple[Array, Array] | None = None, stream: Stream = None) -> tuple[Array, Array]:
    """Keys or values as `flash_attention_edge` holds them: int8, and a float32 `max(abs(row)) / 127` for each row."""
    return _QUANTIZE((x,), (), out, stream)
