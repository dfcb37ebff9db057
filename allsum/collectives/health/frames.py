"""Bytes in a memory file that one process writes while others read, with no lock that a frozen writer could hold."""

import os
import struct
import time
import zlib

_HEADER = struct.Struct("II")  # length, checksum
_READ_ATTEMPTS = 20


def framed(payload: bytes) -> bytes:
    return _HEADER.pack(len(payload), zlib.crc32(payload)) + payload


def read_frame(descriptor: int, offset: int, most_bytes: int) -> bytes:
    """Empty if nothing has been written there, or nothing whole."""
    for _ in range(_READ_ATTEMPTS):
        length, checksum = _HEADER.unpack(os.pread(descriptor, _HEADER.size, offset).ljust(_HEADER.size, b"\0"))
        payload = os.pread(descriptor, min(length, most_bytes), offset + _HEADER.size)
        if zlib.crc32(payload) == checksum:
            return payload
        time.sleep(0.001)  # its rank is writing it
    return b""
