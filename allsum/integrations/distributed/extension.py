"""Build csrc/ at first use. PyTorch's C++ interface changes with each release, so no wheel can hold it."""

import functools
import importlib.util
import shlex
import shutil
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from allsum import settings
from allsum.errors import AllsumError
from allsum.runtime.compiler import compile_for_host

_NAME = "allsum_backend"


@functools.cache
def load_extension() -> ModuleType:
    python, pytorch = Path(sysconfig.get_path("include")), Path(torch.__file__).parent
    if not shutil.which(compiler := shlex.split(settings.host_compiler())[0]):
        raise AllsumError(
            f"the backend 'allsum' needs a C++ compiler, and {compiler!r} was not found. "
            "Install the package g++ (Debian, Ubuntu) or gcc-c++ (Fedora, RHEL), or set CXX"
        )
    if not (header := python / "Python.h").exists():
        raise AllsumError(
            f"the backend 'allsum' needs Python's headers, and {header} was not found. "
            "Install the package python3-dev (Debian, Ubuntu) or python3-devel (Fedora, RHEL)"
        )
    builds = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")  # for the cache's key
    flags = (
        *("-std=c++20", "-O1", "-fexceptions", "-fvisibility=hidden", "-shared", "-fPIC"),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *(f"-isystem{python}", f"-isystem{pytorch / 'include'}", f"-L{pytorch / 'lib'}"),
        *("-Wl,--no-as-needed", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    )
    path = compile_for_host(f'// {builds}\n#include "integrations/distributed/csrc/backend.cpp"\n', flags)
    spec = importlib.util.spec_from_file_location(_NAME, path)
    assert spec
    assert spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
