"""Host arrays, over anonymous shared memory. It takes no room in /dev/shm and leaves no file."""

import ctypes
import functools
import mmap
import os
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

from allsum.collectives.control import Control
from allsum.collectives.program import Program
from allsum.collectives.transports.peer import PeerMemoryTransport, Run
from allsum.collectives.transports.segments import Mapping
from allsum.collectives.tuning import Hardware
from allsum.collectives.workspace import Geometry, Status, round_up
from allsum.runtime.arrays import Array
from allsum.runtime.dtypes import UINT8
from allsum.runtime.layout import Layout, raw_elements
from allsum.runtime.libraries import NUMPY, Library
from allsum.runtime.native import builtin

# Python's mmap would keep a descriptor open for each peer of each array.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mremap.restype = ctypes.c_ssize_t
_libc.mremap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_MREMAP_TO_FIXED_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def _map(nbytes: int, flags: int, descriptor: int | None) -> int:
    return _checked(_libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0), nbytes)


def _checked(address: int, nbytes: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {nbytes} bytes: {os.strerror(ctypes.get_errno())}")
    return address


class HostMemory:
    can_withdraw = True

    def allocate(self, nbytes: int) -> tuple[Mapping, Any, int | None]:
        descriptor = os.memfd_create("allsum")
        try:
            os.ftruncate(descriptor, nbytes)
            return self.attach(nbytes, descriptor), nbytes, descriptor
        except OSError:
            os.close(descriptor)
            raise

    def attach(self, ticket: Any, descriptor: int | None) -> Mapping:
        address = _map(ticket, mmap.MAP_SHARED, descriptor)
        return Mapping(address, ticket, functools.partial(_libc.munmap, address, ticket))

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def withdraw(self, mapping: Mapping, start: int, stop: int) -> None:
        start -= start % mmap.PAGESIZE
        if nbytes := round_up(stop - start, mmap.PAGESIZE):
            pages = _map(nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
            ctypes.memmove(pages, start, nbytes)
            _checked(_libc.mremap(pages, nbytes, nbytes, _MREMAP_TO_FIXED_ADDRESS, start), nbytes)

    def array(self, address: int, nbytes: int, owner: object) -> Array:
        return raw_elements(address, Layout((nbytes,), (1,), UINT8, None, NUMPY), owner).view(np.uint8)


@functools.cache
def _processor() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()


def _can_read_peers(control: Control) -> bool:
    """Collective: whether every rank may use process_vm_readv on every other. Yama and containers can forbid it."""

    def reads(process: int, address: int, expected: bytes) -> bool:
        found = ctypes.create_string_buffer(len(expected))
        ours, theirs = ((ctypes.c_size_t * 2)(start, len(expected)) for start in (ctypes.addressof(found), address))
        one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
        _libc.process_vm_readv(process, ours, one, theirs, one, flags)
        return found.raw == expected

    token = ctypes.create_string_buffer(os.urandom(16))
    tokens = control.all_gather("init", (os.getpid(), ctypes.addressof(token), token.raw))
    return all(control.all_gather("init", all(reads(*each) for each in tokens)))


class SharedMemoryTransport(PeerMemoryTransport):
    name = "shm"

    def __init__(self, control: Control) -> None:
        hardware = Hardware(_processor(), control.size, gpus=0)
        super().__init__(control, HostMemory(), Geometry.for_cpu(control.size), hardware, Status())
        self.programmer.reads_peers = _can_read_peers(control)

    def _bind(self, program: Program, call: object, library: Library, collective: bool = True) -> Run:
        source = (
            f'#include "collectives/transports/shm.cuh"\n{program.source.prelude}\n'
            f"BUILTIN(run) {{ return run_step({program.source.expression}, first); }}\n"
        )
        monitor = self.control.monitor
        enter = functools.partial(monitor.enter, "shm", call, collective)
        withdraw = functools.partial(self._arrays.withdraw, *filter(None, [program.exposed]))
        parts = monitor.is_nested, monitor.refuse_nested, monitor.turn.acquire, enter, withdraw, monitor.check
        return builtin(source, "run", (program.parameters, *parts, monitor.turn.release))
