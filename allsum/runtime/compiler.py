"""Compile C++ templates at first use: with NVRTC for a GPU, with the system's compiler for the CPU."""

import dataclasses
import functools
import json
import platform
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from allsum import settings
from allsum.errors import AllsumError, CudaNotAvailableError
from allsum.runtime.cache import SOURCE_ROOT, cached_entry, source_digest
from allsum.runtime.devices import missing_package

# Contraction into fused multiply-adds would make the bits depend on the processor. Keeping the exception flags
# exact, which changes no value, would stop the conversions of small floats from becoming vector instructions.
HOST_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fno-strict-aliasing", "-fno-exceptions")

# Without the last, NVRTC takes some generic lambdas for host code.
_NVRTC_FLAGS = ("--std=c++17", "--ftz=false", "--ptxas-options=-v", "--device-as-default-execution-space")
# The name of this variable tells the size of a kernel's parameter, which only drivers from 550 on can be asked for.
_SIZE_PROBE = """
template <class Kernel> constexpr unsigned allsum_parameter_bytes = 0;
template <class First, class... Rest> constexpr unsigned allsum_parameter_bytes<void(First, Rest...)> = sizeof(First);
template <unsigned> __device__ char allsum_probe;
"""


@dataclass(frozen=True)
class KernelSource:
    """One `__global__` function, such as `KernelSource("kernels/rows.cuh", "allsum::softmax<allsum::float16, 4>")`."""

    header: str  # relative to the package
    expression: str
    prelude: str = ""  # C++ that follows the header, for aliases or a struct of options that `expression` names
    macros: tuple[str, ...] = ()  # definitions that precede the header, such as "ALLSUM_THREADS 320"
    contracts: bool = True  # whether the compiler may fuse a product and a sum, which two kernels might do differently

    @property
    def flags(self) -> tuple[str, ...]:
        return _NVRTC_FLAGS if self.contracts else (*_NVRTC_FLAGS, "--fmad=false")

    @property
    def text(self) -> str:
        definitions = "".join(f"#define {macro}\n" for macro in self.macros)
        return f'{definitions}#include "{self.header}"\n{self.prelude}\n'


@dataclass(frozen=True)
class Binary:
    code: bytes
    symbol: str
    parameter_bytes: int
    log: str  # what NVRTC and ptxas said, with the use of registers

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise missing_package("NVRTC") from None
    return major, minor


def compile_for_capability(source: KernelSource, capability: tuple[int, int]) -> Binary:
    """For a GPU that is newer than NVRTC, this is PTX, which the driver compiles."""
    version = ".".join(map(str, nvrtc_version()))
    from cuda.bindings import nvrtc

    wanted = 10 * capability[0] + capability[1]
    if not (usable := [arch for arch in nvrtc.nvrtcGetSupportedArchs()[1] if arch <= wanted]):
        raise CudaNotAvailableError(
            f"CUDA not available: NVRTC {version} cannot compile for sm_{wanted}. "
            "Install allsum[cu12] in place of [cu13]"
        )
    return compile_for_gpu(source, f"sm_{max(usable)}", "cubin" if wanted in usable else "ptx")


def compile_for_gpu(source: KernelSource, arch: str, target: str = "cubin") -> Binary:
    """Compile to "cubin" or "ptx" for an architecture such as "sm_90" or "sm_90a". It needs no GPU."""

    def build(path: Path) -> None:
        binary = _run_nvrtc(source, arch, target)
        path.write_bytes(json.dumps(dataclasses.asdict(binary) | {"code": None}).encode() + b"\n" + binary.code)

    key = (source_digest(source.text), source.expression, arch, source.flags, _SIZE_PROBE, target, nvrtc_version())
    description, _, code = cached_entry(key, ".kernel", build).content.partition(b"\n")
    return Binary(**json.loads(description) | {"code": code})


def _run_nvrtc(source: KernelSource, arch: str, target: str) -> Binary:
    """Through the bare bindings: cuda.core takes over a second to import, and gives no PTX without a driver."""
    from cuda.bindings import nvrtc

    def fetch(part: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return bytes(buffer)

    flags = [flag.encode() for flag in (*source.flags, f"--gpu-architecture={arch}", f"--include-path={SOURCE_ROOT}")]
    expression = source.expression.encode()
    probe = b"&allsum_probe<allsum_parameter_bytes<decltype(%b)>>" % expression
    _, program = nvrtc.nvrtcCreateProgram((source.text + _SIZE_PROBE).encode(), b"kernel.cu", 0, [], [])
    try:
        nvrtc.nvrtcAddNameExpression(program, expression)
        nvrtc.nvrtcAddNameExpression(program, probe)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise AllsumError(f"{source.expression} does not compile for {arch} ({status.name}):\n{log}")
        symbol, size = (nvrtc.nvrtcGetLoweredName(program, name)[1].decode() for name in (expression, probe))
        return Binary(fetch(target.upper()), symbol, int(re.findall(r"ILj(\d+)E", size)[0]), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _run_host_compiler(*arguments: str, source: str = "") -> str:
    command = settings.host_compiler()
    try:
        result = subprocess.run([*shlex.split(command), *arguments], input=source, capture_output=True, text=True)
    except FileNotFoundError:
        raise AllsumError(
            f"allsum's kernels for the CPU need a C++ compiler, and {command!r} was not found. "
            "Install the package g++ (Debian, Ubuntu) or gcc-c++ (Fedora, RHEL), or set CXX"
        ) from None
    except OSError as error:
        raise AllsumError(f"cannot run the C++ compiler {command!r}: {error.strerror}. Check CXX") from None
    if result.returncode:
        raise AllsumError(f"{command} failed with status {result.returncode}:\n{result.stderr}")
    return result.stdout


@functools.cache
def _host_target(command: str) -> tuple[str, ...]:
    """The compiler and the processor's features: machines that share a cache folder may differ in both."""
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return command, _run_host_compiler("--version"), platform.machine(), features[0] if features else ""


def compile_for_host(source: str, flags: tuple[str, ...] = ("-march=native", "-shared", "-fPIC")) -> Path:
    """Compile C++ text for this machine, by default to a shared library."""

    def build(path: Path) -> None:
        _run_host_compiler(*HOST_FLAGS, *flags, f"-I{SOURCE_ROOT}", "-o", str(path), "-xc++", "-", source=source)

    key = (source_digest(source), HOST_FLAGS, flags, _host_target(settings.host_compiler()))
    return cached_entry(key, ".so", build).path
