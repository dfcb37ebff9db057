import ctypes
import os
import subprocess
import sys

import pytest

from allsum import AllsumError
from allsum.runtime import cache
from allsum.runtime.compiler import KernelSource, compile_for_gpu, compile_for_host


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ALLSUM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_key_covers_headers_that_headers_include(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "SOURCE_ROOT", tmp_path)
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"')
    digests = set()
    for text in ("int a;", "int b;"):
        (tmp_path / "inner.cuh").write_text(text)
        cache._header_digest.cache_clear()
        digests.add(cache.source_digest('#include "outer.cuh"'))
    assert len(digests) == 2


def test_each_target_has_its_own_binary_and_subnormals_are_kept():
    source = KernelSource("runtime/numeric.cuh", "twice", "__global__ void twice(float* x) { x[0] *= x[1]; }")
    older, newer = (compile_for_gpu(source, arch, "ptx").code for arch in ("sm_80", "sm_90"))
    assert (b".target sm_80" in older, b".target sm_90" in newer, b"mul.f32" in newer) == (True, True, True)


def test_a_failed_build_raises_its_log_and_is_not_cached():
    for _ in range(2):
        with pytest.raises(AllsumError, match="no_such_name"):
            compile_for_gpu(
                KernelSource("runtime/numeric.cuh", "f", "__global__ void f() { no_such_name(); }"), "sm_90"
            )
        with pytest.raises(AllsumError, match="no_such_name"):
            compile_for_host("int f() { return no_such_name; }")
    assert ctypes.CDLL(compile_for_host('extern "C" int f() { return 7; }')).f() == 7


def test_a_cache_that_cannot_be_written_names_the_setting(folder):
    folder.write_text("a file")
    with pytest.raises(AllsumError, match="set ALLSUM_CACHE_DIR"):
        compile_for_host("int a;")


def test_a_truncated_library_is_rebuilt_and_runs():
    source = 'extern "C" int f() { return 7; }'
    os.truncate(compile_for_host(source), 5000)
    code = f"from allsum.runtime.compiler import *; import ctypes; exit(ctypes.CDLL(compile_for_host({source!r})).f())"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 7


def test_a_cubin_with_one_wrong_bit_is_rebuilt(folder):
    source = KernelSource("runtime/numeric.cuh", "twice", "__global__ void twice(float* x) { x[0] *= 2; }")
    code = compile_for_gpu(source, "sm_90").code
    (path,) = folder.iterdir()
    stored = bytearray(path.read_bytes())
    stored[stored.index(code) + len(code) // 2] ^= 1
    path.write_bytes(stored)
    assert compile_for_gpu(source, "sm_90").code == code
