"""Old drivers, new GPUs, MIG slices and machines of several GPUs, on stand_in_driver.cpp."""

import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from allsum import settings
from allsum.runtime.compiler import nvrtc_version

LOAD = """
    from allsum.runtime.compiler import KernelSource
    from allsum.runtime.devices import get_gpu
    from allsum.runtime.launch import load_kernel

    prelude = "struct Call { float* x; int counts[3]; }; template <int N> __global__ void f(Call call) { *call.x = N; }"
    print(load_kernel(KernelSource("runtime/numeric.cuh", "f<3>", prelude), get_gpu(1)).parameter_bytes)
"""
INFO = "import allsum.cli, sys; sys.argv[1:] = ['info', '--device', 'cuda']; allsum.cli.main()"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = [
        *shlex.split(settings.host_compiler()),
        "-shared",
        "-fPIC",
        Path(__file__).with_name("stand_in_driver.cpp"),
    ]
    subprocess.run([*command, "-o", folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1"], check=True, timeout=120)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    (folder / "cupy.py").touch()  # `allsum info` only looks for it

    def run(code, links=".N N.", **machine):
        environment = {f"STAND_IN_{name.upper()}": str(value) for name, value in {"links": links, **machine}.items()}
        for name in ("LD_LIBRARY_PATH", "PYTHONPATH"):
            environment[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
        command = [sys.executable, "-c", textwrap.dedent(code)]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
        return " ".join((result.stdout + result.stderr).split())

    return run


def test_a_kernel_loads_on_an_old_driver_and_opens_only_its_own_gpu(run):
    assert run(LOAD) == "context 1 cubin on 1 24"


def test_kernels_are_launched_together_in_their_order(run):
    code = """
    from allsum.runtime import call_path
    from allsum.runtime.launch import Launch

    launch = Launch(load_kernel(KernelSource("runtime/numeric.cuh", "f<3>", prelude), get_gpu(1)), "24s", 1, 1)
    call_path.launch_together(((launch, 2, b"a", 0), (launch, 3, b"b", 0)))
    """
    assert run(LOAD + code).endswith("blocks 2 with 97 blocks 3 with 98")


def test_a_driver_that_is_too_old_is_named(run):
    assert run(LOAD, version=11080).endswith("the driver is for CUDA 11.8, and allsum needs 12.1")


def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(run):
    assert run(LOAD, sm=99) == "context 1 ptx 90 24"


def test_volta_is_told_which_extra_serves_it(run):
    expected = "Install allsum[cu12] in place of [cu13]" if nvrtc_version() >= (13, 0) else "cubin on 1 24"
    assert run(LOAD, sm=70).endswith(expected)


def test_a_thread_with_no_context_is_left_with_none(run):
    code = """
        from allsum.runtime.devices import call, driver, on_gpu
        with on_gpu(1):
            print(int(call("cuCtxGetDevice")))
        print(driver().cuCtxGetDevice()[0].name)
    """
    assert run(code) == "context 1 1 CUDA_ERROR_INVALID_CONTEXT"


@pytest.mark.parametrize(
    ("machine", "facts"),
    [
        ({"links": ".NNN N.NN NN.N NNN."}, ["link 2 - 3 NVLink", "(transport ipc) slowest link NVLink islands none"]),
        (
            {"links": ".NSS N.SS SS.N SSN."},
            ["link 0 - 1 NVLink link 0 - 2 PCIe within a socket", "islands 2 of 2 ranks blocks at most 16"],
        ),
        ({"links": ".PXX P.XX XX.P XXP."}, ["link 0 - 1 a PCIe switch", "slowest link PCIe across sockets"]),
        ({"links": ".- -."}, ["link 0 - 1 no peer access", "2 × Stand-in, through pinned host memory"]),
        ({"links": ".S -."}, ["link 0 - 1 no peer access"]),
        ({"mig": 1}, ["link 0 - 1 no peer access", "2 × Stand-in, through pinned host memory"]),
    ],
)
def test_info_shows_the_links_and_what_follows_from_them(run, machine, facts):
    text = run(INFO, **machine)
    assert "context" not in text
    assert [fact for fact in facts if fact not in text] == [], text


@pytest.mark.parametrize(
    ("machine", "link"), [({}, "NVLINK"), ({"links": ".- -."}, "NONE"), ({"cgroup": 1}, "UNKNOWN")]
)
def test_the_link_to_a_hidden_gpu(run, machine, link):
    code = """
        from allsum.runtime.devices import get_gpu
        from allsum.runtime.links import link_to
        print(link_to(get_gpu(0), "GPU-other", "0000:01:00.0").name)
    """
    assert run(code, visible=1, **machine) == link
