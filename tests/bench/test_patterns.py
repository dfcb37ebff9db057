"""The inputs of a benchmark, and its count of wrong elements."""

import numpy as np
import pytest

import allsum
from allsum.bench.collectives import patterns
from allsum.bench.collectives.cases import REDUCED, Case
from allsum.bench.collectives.patterns import PERIOD, GpuPatterns, HostPatterns
from allsum.runtime.compiler import compile_for_gpu
from allsum.runtime.dtypes import NUMBERS
from allsum.validation import rank_input, reference_all_reduce
from tests.bench.helpers import DEVICES

COUNT = 2 * PERIOD + 7


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def memory(device):
    if device == "cpu":
        yield HostPatterns()
        return
    import cupy

    with cupy.cuda.Device(0), cupy.cuda.get_current_stream():
        yield GpuPatterns(0)


def repeated(period, start):
    return np.resize(np.roll(period, -start), COUNT)


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "int64", "complex128"])
def test_inputs_repeat_rank_input_and_every_wrong_element_counts(memory, device, dtype):
    case, start = Case("all_reduce", 3, COUNT, dtype, "sum"), PERIOD + 5
    inputs = [rank_input(rank, PERIOD, dtype) for rank in range(3)]
    array = memory.allocate(case.nbytes)
    memory.fill(array, case, 1, start)
    assert allsum.to_device(array, "cpu").tobytes() == repeated(inputs[1], start).tobytes()

    total = repeated(reference_all_reduce(inputs), start).view(np.uint8)
    for index in (0, PERIOD, COUNT - 1):
        total[index * NUMBERS[dtype].itemsize] ^= 1
    for slack, wrong in ((0, 3), (1, 0)):
        memory.compare(allsum.to_device(total, device), case, REDUCED, start, slack)
        assert memory.take_wrong() == wrong


def test_an_unwritten_output_is_wrong_even_for_a_peer(memory):
    case = Case("all_reduce", 8, COUNT, "float32", "sum")
    array = memory.allocate(case.nbytes)
    memory.fill(array, case, REDUCED, 0)
    memory.poison(array)
    memory.compare(array, case, REDUCED, 0, 16)
    assert memory.take_wrong() == COUNT


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_the_kernels_compile(arch):
    assert all(compile_for_gpu(source, arch).code for source in (patterns.FILL, patterns.COMPARE, patterns.DELAY))
