"""Builds the compiled call path. pyproject.toml has everything else."""

import os
import shlex
import shutil
import sysconfig
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError


class BuildWithClearErrors(build_ext):
    def run(self):
        compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")[0]
        if not shutil.which(compiler):
            raise PlatformError(
                f"installing allsum from source needs a C++ compiler, and {compiler!r} was not found. "
                "Install the package g++ (Debian, Ubuntu) or gcc-c++ (Fedora, RHEL), or set CXX"
            )
        if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
            raise PlatformError(
                f"installing allsum from source needs Python's headers, and {header} was not found. "
                "Install the package python3-dev (Debian, Ubuntu) or python3-devel (Fedora, RHEL)"
            )
        super().run()


setup(
    ext_modules=[
        Extension(
            "allsum.runtime.call_path",
            ["allsum/runtime/csrc/call_path.cpp"],
            depends=sorted(str(path) for kind in ("hpp", "cuh") for path in Path("allsum").rglob(f"*.{kind}")),
            include_dirs=["allsum", numpy.get_include()],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fno-plt", "-fvisibility=hidden", "-fno-strict-aliasing"],
        )
    ],
    cmdclass={"build_ext": BuildWithClearErrors},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
