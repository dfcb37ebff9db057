"""Give back memory that kernels use. That waits for all of them, even for one that only the watchdog can end."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from allsum.collectives.health.watchdog import watchdog
from allsum.collectives.memory.segments import Mapping
from allsum.errors import AllsumError
from allsum.runtime.devices import Gpu, call

DriverCall = tuple[Any, ...]  # a function's name and its arguments

# With the owner of each, which must last until then.
_put_off = collections.deque[tuple[Gpu, Sequence[DriverCall], object]]()


class GpuMapping(Mapping):
    def __init__(self, gpu: Gpu, address: int, nbytes: int, *undo: DriverCall, owner: object = None) -> None:
        self.undo = list(undo)
        super().__init__(address, nbytes, functools.partial(_dropped, gpu, self.undo, owner))


def release_put_off() -> None:
    """What was dropped where the watchdog would have had to wait. The next allocation or release takes it along."""
    with contextlib.suppress(IndexError):
        while True:
            gpu, undo, _owner = _put_off.popleft()
            _release(gpu, undo)


def _dropped(gpu: Gpu, undo: Sequence[DriverCall], owner: object) -> None:
    if watchdog.needs_this_thread():
        _put_off.append((gpu, undo, owner))
    else:
        _release(gpu, undo)
        release_put_off()


def _release(gpu: Gpu, undo: Sequence[DriverCall]) -> None:
    # Unmapping does not wait for the kernels that use the memory. A broken context has reported itself already.
    with contextlib.suppress(AllsumError), gpu.current():
        for function, *arguments in (("cuCtxSynchronize",), *undo):
            with contextlib.suppress(AllsumError):
                call(function, *arguments)
