"""The launches of one call and their temporary memory. A `Program` is made without a GPU, and then loaded onto one."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

from allsum.kernels.operands import Operand, Runner, contiguous_layout, has_aligned_rows
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import DType
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import Shape
from allsum.runtime.temporaries import scratch

MOST_BLOCKS = 2**31 - 1
_AXES = "pbhrc"  # part, batch, head, row, column: the strides of a `Tensor` in rows.cuh
_WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Placed:
    """An array as a kernel takes it: which of the call's pointers it has, and which of `_AXES` its own axes are."""

    slot: int
    operand: Operand
    axes: str  # the last ones count, when it is broadcast from fewer

    def stride(self, axis: str) -> int:
        layout = self.operand.layout
        for name, length, stride in zip(self.axes[::-1], layout.shape[::-1], layout.byte_strides[::-1], strict=False):
            if name == axis and length > 1:
                return stride
        return 0

    @property
    def cpp_format(self) -> str:
        operand = self.operand
        return f"Format<{operand.dtype}, {operand.shape[-1]}, {cpp_value(has_aligned_rows(operand))}>"


@dataclass(frozen=True)
class Varying:
    """Fields that `compute(pointers, numbers)` gives at each call."""

    format: str
    compute: Callable[[list[int], Sequence[Any]], Sequence[Any]]


# A kernel's struct, piece by piece: constant bytes, the index of a pointer, or what is computed at each call.
Piece: TypeAlias = bytes | int | Varying


def tensor(placed: Placed | None) -> list[Piece]:
    return [placed.slot, struct.pack("5q", *map(placed.stride, _AXES))] if placed else [bytes(48)]


def integers(placed: Placed | None) -> list[Piece]:
    if not placed:
        return [bytes(32)]
    return [placed.slot, struct.pack("3q", placed.stride("r"), placed.stride("c"), placed.operand.dtype.itemsize)]


def cpp_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def source_with_options(package: str, header: str, kernel: str, options: Mapping[str, object]) -> KernelSource:
    """`kernel<Options>`, of the folder and namespace `package`, which has the `DefaultOptions`.

    An option whose name starts with "k" is a constant, and any other is a type.
    """
    members = "".join(
        f"  static constexpr auto {name} = {cpp_value(value)};\n" if name[0] == "k" else f"  using {name} = {value};\n"
        for name, value in options.items()
    )
    space = f"allsum::{package}"
    prelude = f"namespace {space} {{\nstruct Options : DefaultOptions {{\n{members}}};\n}}"
    return KernelSource(f"kernels/{package}/{header}", f"{space}::{kernel}<{space}::Options>", prelude)


def options_of(tiles: Any) -> dict[str, object]:
    """A constant for each field of a dataclass: `load_registers` becomes `kLoadRegisters`."""
    return {f"k{name.title().replace('_', '')}": value for name, value in asdict(tiles).items()}


@dataclass(frozen=True)
class Step:
    source: KernelSource
    pieces: Sequence[Piece]
    blocks: int
    warps: int
    shared_bytes: int = 0
    overlap: bool = False
    arch: str | None = None  # where it is not the GPU's own
    cluster: int = 1

    def __post_init__(self) -> None:
        if self.blocks > MOST_BLOCKS:
            raise ValueError(f"the call needs {self.blocks} blocks, and the limit is {MOST_BLOCKS}; split the batch")

    def load(self, gpu: int) -> Runner:
        formats: list[str] = []
        template: list[Any] = []
        slots, varying = [], []
        for piece in self.pieces:
            if isinstance(piece, Varying):
                formats.append(piece.format)
                varying.append((len(template), piece.compute))
                template.append(None)
            elif isinstance(piece, int):
                formats.append("P")
                slots.append((len(template), piece))
                template.append(0)
            elif template and isinstance(template[-1], bytes):
                template[-1] += piece
                formats[-1] = f"{len(template[-1])}s"
            else:
                formats.append(f"{len(piece)}s")
                template.append(piece)
        varying.reverse()  # each may stand for several fields, which moves those after it
        kernel = load_kernel(self.source, get_gpu(gpu), self.arch)
        options: dict[str, Any] = {"shared_bytes": self.shared_bytes, "cluster": self.cluster, "overlap": self.overlap}
        launch = Launch(kernel, "".join(formats), self.blocks, 32 * self.warps, **options)

        def run(stream: int, pointers: list[int], numbers: Sequence[Any]) -> None:
            fields = template.copy()
            for position, slot in slots:
                fields[position] = pointers[slot]
            for position, compute in varying:
                fields[position : position + 1] = compute(pointers, numbers)
            launch(stream, *fields)

        return run


@dataclass
class Program:
    like: Layout  # the library and the device of the call
    operand_count: int
    steps: list[Step] = field(default_factory=list)
    workspace_bytes: int = 0
    _offsets: list[int] = field(default_factory=list)

    def workspace(self, shape: Shape, dtype: DType, axes: str) -> Placed:
        """A contiguous array that lives for one call."""
        self._offsets.append(self.workspace_bytes)
        self.workspace_bytes += -(-math.prod(shape) * dtype.itemsize // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
        operand = Operand("workspace", contiguous_layout(self.like, shape, dtype))
        return Placed(self.operand_count + len(self._offsets) - 1, operand, axes)

    def load(self) -> Runner:
        like, offsets, workspace_bytes = self.like, self._offsets, self.workspace_bytes
        assert like.gpu is not None
        runners = [step.load(like.gpu) for step in self.steps if step.blocks]

        def run(stream: int, pointers: list[int], numbers: Sequence[Any]) -> None:
            for runner in runners:
                runner(stream, pointers, numbers)

        def run_with_workspace(stream: int, pointers: list[int], numbers: Sequence[Any]) -> None:
            with scratch(like, workspace_bytes, stream) as base:
                run(stream, pointers + [base + offset for offset in offsets], numbers)

        return run_with_workspace if offsets else runners[0] if len(runners) == 1 else run
