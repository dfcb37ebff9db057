"""The kernels also compile with the NVRTC of the cu12 extra, and for sm_70, which only that has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(sys.prefix) / "nvrtc12"
PROGRAM = """
import ctypes

ctypes.CDLL("libnvrtc.so.12")  # or the bindings would find that of CUDA 13 first

from allsum.runtime.compiler import compile_for_gpu, nvrtc_version
from allsum.runtime.dtypes import BFLOAT16
from tests.collectives.test_compiled import FAMILIES
from tests.kernels import test_compile as kernels
from tests.kernels.attention.test_compile import compiled

assert nvrtc_version()[0] == 12
for family in FAMILIES.values():
    assert compile_for_gpu(family().source, "sm_70").parameter_bytes
assert compile_for_gpu(FAMILIES["staged norm"]().source, "sm_90").parameter_bytes
for arch in ("sm_70", "sm_90"):
    for kernel, arguments in (each.values for each in kernels.ROW_KERNELS):
        tile = kernel.tile(4096, BFLOAT16, clusters=arch == "sm_90")
        assert compile_for_gpu(kernel.source(arguments, tile), arch).parameter_bytes
    assert all(compile_for_gpu(source, arch).parameter_bytes for source in kernels.other_sources())
assert compiled("sm_80", dim=64) and compiled("sm_90", dim=64) and compiled("sm_90", dim=64, backward=True)
"""


@pytest.mark.skipif(not FOLDER.exists(), reason=f"needs NVRTC 12: make {FOLDER.parent.name}/{FOLDER.name}")
def test_every_family_compiles(pytestconfig):
    paths = {"PYTHONPATH": FOLDER, "LD_LIBRARY_PATH": FOLDER / "nvidia/cuda_nvrtc/lib"}
    environment = {name: os.pathsep.join([str(path), os.environ.get(name, ".")]) for name, path in paths.items()}
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=os.environ | environment, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stdout + result.stderr
