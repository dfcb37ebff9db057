"""Every family of kernels compiles for each generation of GPU, which needs none. The tuned ones do not spill."""

import pytest

from allsum.kernels import matvec, norm, optimizer, probabilities, rotary, sampling
from allsum.kernels.rows import MOST_CLUSTER_BLOCKS, REGISTERS_PER_BLOCK
from allsum.kernels.walk import Walk
from allsum.runtime.compiler import compile_for_gpu
from allsum.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32

HALF = "allsum::bfloat16"
ARCHES = ["sm_80", "sm_90", "sm_100"]
ROW_KERNELS = [
    pytest.param(kernel, arguments, id=kernel.name)
    for kernel, arguments in [
        (probabilities.SOFTMAX, [HALF]),
        (probabilities.SOFTMAX_BACKWARD, [HALF]),
        (probabilities.CROSS_ENTROPY, [HALF, "false"]),
        (probabilities.CROSS_ENTROPY_BACKWARD, [HALF]),
        (norm.RMS_NORM, [HALF, HALF]),
        (norm.ADD_RMS_NORM, [HALF, HALF]),
        (norm.RMS_NORM_BACKWARD, [HALF, HALF]),
        (sampling.ARGMAX, [HALF]),
        (sampling.SAMPLE, [HALF]),
    ]
]


@pytest.mark.parametrize(("arch", "width"), [("sm_80", 131072), ("sm_90", 4096), ("sm_90", 131072), ("sm_100", 131072)])
@pytest.mark.parametrize(("kernel", "arguments"), ROW_KERNELS)
def test_row_kernels_compile(kernel, arguments, arch, width):
    tile = kernel.tile(width, BFLOAT16, clusters=arch != "sm_80")
    binary = compile_for_gpu(kernel.source(arguments, tile, "Finish" if tile.scope == "Summarize" else None), arch)
    assert binary.code
    assert arch != "sm_90" or binary.spilled_bytes == 0


@pytest.mark.parametrize(("kernel", "arguments"), ROW_KERNELS)
def test_row_kernels_compile_for_ragged_rows(kernel, arguments):
    binary = compile_for_gpu(kernel.source(arguments, kernel.tile(50257, BFLOAT16, clusters=True)), "sm_90")
    assert "warning" not in binary.log, binary.log


def other_sources():
    halves = Walk.over((64, 4096), [(16384, 2)] * 5, 2)
    return [
        halves.source("elementwise", ["allsum::SwigluBackward", HALF, 8, 3], 16),
        Walk.over((64, 64, 2), [(2, 128, 1), (128, 2, 1)], 1).source("copy", [2], 2),
        optimizer.adamw_source(BFLOAT16, FLOAT32, True, optimizer.CAPACITIES[-1]),
        norm.sum_shares_source(HALF),
        rotary.rotary_source(BFLOAT16),
        matvec.matvec_source(BFLOAT16),
        sampling.ARGMAX.source(["allsum::float16"], sampling.ARGMAX.tile(255, FLOAT16, clusters=False)),
    ]


@pytest.mark.parametrize("arch", [*ARCHES, "sm_75"])
def test_the_other_kernels_compile_without_spills(arch):
    assert {compile_for_gpu(source, arch).spilled_bytes for source in other_sources()} == {0}


@pytest.mark.parametrize("clusters", [False, True])
@pytest.mark.parametrize(("kernel", "arguments"), ROW_KERNELS)
def test_every_width_gets_a_tile_that_covers_it_and_can_launch(kernel, arguments, clusters):
    for width in {(step << shift) + nudge for step in (1, 3, 5, 7) for shift in range(28) for nudge in (0, 1, 8)}:
        tile = kernel.tile(width, BFLOAT16, clusters)
        assert tile.threads <= min(1024, REGISTERS_PER_BLOCK // tile.registers)
        assert tile.scope != "Cluster" or (clusters and 1 < tile.parts <= MOST_CLUSTER_BLOCKS)
        if kernel is not sampling.SAMPLE:
            assert (tile.lanes if tile.scope == "Lanes" else tile.threads * tile.parts) * tile.vectors * 8 >= width
            assert tile.parts == 1 or tile.warps.bit_count() == 1
