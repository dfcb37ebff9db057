"""Anonymous shared memory. It takes no room in /dev/shm and leaves no file."""

import ctypes
import errno
import functools
import mmap
import os
from typing import Any

import numpy as np

from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.memory.segments import Mapping
from allsum.runtime.arrays import Array
from allsum.runtime.dtypes import UINT8
from allsum.runtime.layout import Layout, raw_elements
from allsum.runtime.libraries import NUMPY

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


def require_room(nbytes: int) -> None:
    """Linux may agree to any size, and kill the process once it is filled."""
    if nbytes > (most_bytes := os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE):
        raise OSError(errno.ENOMEM, f"{nbytes} bytes are more than this machine's memory of {most_bytes}")


class HostMemory:
    can_withdraw = True

    def allocate(self, nbytes: int) -> tuple[Mapping, Any, int | None]:
        require_room(nbytes)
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

    def private(self, nbytes: int) -> Mapping:
        address = _map(nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        return Mapping(address, nbytes, functools.partial(_libc.munmap, address, nbytes))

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
