"""Visit arrays of one shape together, whatever their strides. The device side is walk.cuh."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from allsum.kernels.operands import Runner
from allsum.kernels.runner import KernelRunner
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import get_gpu
from allsum.runtime.launch import load_kernel
from allsum.runtime.libraries import Shape

THREADS = 128
BYTES_PER_THREAD = 32  # of each array: enough loads in flight to fill the memory system, in few registers


def _steps_per_thread(step_bytes: int) -> int:
    return min(8, BYTES_PER_THREAD // step_bytes)


@dataclass(frozen=True)
class Walk:
    """The fewest axes that cover every array, the last array's densest axis first."""

    lengths: Shape
    byte_strides: tuple[Shape, ...]  # for each axis, one for each array
    itemsize: int

    @classmethod
    def over(cls, shape: Shape, byte_strides: Sequence[Shape], itemsize: int) -> "Walk":
        axes = [(length, tuple(strides)) for length, *strides in zip(shape, *byte_strides, strict=True) if length > 1]
        merged: list[tuple[int, Shape]] = []
        for length, strides in sorted(axes, key=lambda axis: abs(axis[1][-1])):
            if merged and strides == tuple(merged[-1][0] * stride for stride in merged[-1][1]):
                merged[-1] = (merged[-1][0] * length, merged[-1][1])
            else:
                merged.append((length, strides))
        lengths, strides_by_axis = zip(*merged or [(1, (itemsize,) * len(byte_strides))], strict=True)
        return cls(lengths, strides_by_axis, itemsize)

    @property
    def dense(self) -> bool:
        """Whether elements are neighbours along the first axis in every array."""
        return set(self.byte_strides[0]) == {self.itemsize}

    @property
    def flat(self) -> bool:
        return self.dense and len(self.lengths) == 1

    @property
    def granule_bytes(self) -> int:
        """The largest step that never straddles a gap, and keeps the alignment of the pointers."""
        outer = math.gcd(*(stride for strides in self.byte_strides[1:] for stride in strides))
        return math.gcd(outer, self.lengths[0] * self.itemsize) if self.dense else self.itemsize

    def source(self, kernel: str, arguments: Sequence[object], step_bytes: int) -> KernelSource:
        narrow = math.prod(self.lengths) * self.itemsize // step_bytes < 1 << 31  # 32-bit division is far cheaper
        sizes = f"{len(self.byte_strides[0])}, {len(self.lengths)}, {_steps_per_thread(step_bytes)}"
        walk = f"allsum::Walk<{sizes}, allsum::uint{32 if narrow else 64}>"
        return KernelSource(f"kernels/{kernel}.cuh", f"allsum::{kernel}<{', '.join(map(str, [*arguments, walk]))}>")

    def runner(self, kernel: str, arguments: Sequence[object], gpu: Any, step_bytes: int, extra: str = "") -> Runner:
        """Launch the kernel in steps of `step_bytes`. Its struct is a `Walk`, then fields of format `extra`."""
        step = step_bytes // self.itemsize
        lengths = (self.lengths[0] // step, *self.lengths[1:])
        strides = [stride * step for stride in self.byte_strides[0]] + [*sum(self.byte_strides[1:], ())]
        steps, leftover = math.prod(lengths), self.lengths[0] % step
        geometry = struct.pack(f"{2 + len(lengths) + len(strides)}q", steps, leftover, *lengths, *strides)
        return KernelRunner(
            load_kernel(self.source(kernel, arguments, step_bytes), get_gpu(gpu)),
            [geometry, "P" * len(self.byte_strides[0]), extra],
            grid=max(1, -(-steps // (THREADS * _steps_per_thread(step_bytes)))),
            block=THREADS,
            overlap=True,
        )
