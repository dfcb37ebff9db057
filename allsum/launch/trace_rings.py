"""The memory in which one communicator of a rank notes its calls under `--trace`, and from which they are read.

It is a memory file: a header, the ring of the GPU's timings, the ring of the host's notes, and then lines of JSON. The
first line describes the communicator, and each later one is a label. The rank sends the file over a connection that it
holds for as long as the communicator is open.
"""

import struct
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

ADDRESS_VARIABLE = "ALLSUM_TRACE_ADDRESS"

LENGTH = 1 << 16  # of each ring
CLOCK = struct.Struct("qQ")  # `GpuClock` of stamps.cuh
TIMING, NOTE = struct.Struct("6Q"), struct.Struct("3Q2I6Q")  # of parameters.cuh and tracer.hpp
TIMINGS_AT = 4096
NOTES_AT = TIMINGS_AT + LENGTH * TIMING.size
LINES_AT = NOTES_AT + LENGTH * NOTE.size

_COUNT = struct.Struct("Q")

Record = tuple[int, ...]


class Label(NamedTuple):
    """What the calls of one line have in common."""

    operation: str
    algorithm: str
    transport: str
    source: str


def _has_ended(record: Record) -> bool:
    end_ns, _, _, start_ns, _, _ = record[-6:]
    return end_ns >= start_ns > 0


class Ring:
    """Its writer never waits, so a slow reader loses the oldest records. The last field of each is its number."""

    def __init__(self, memory: mmap, start: int, record: struct.Struct) -> None:
        self._memory, self._start, self._record = memory, start, record
        self._next = 1
        self._unfinished: dict[int, Record] = {}
        self.dropped = 0

    def read(self, number: int) -> Record | None:
        """None if it has yet to be written, or has been overwritten."""
        if self._number_at(number) != number:
            return None
        record = self._record.unpack_from(self._memory, self._start + number % LENGTH * self._record.size)
        return record if self._number_at(number) == number else None

    def take(self, most: int) -> Iterator[Record]:
        """The calls that have ended since this was last called."""
        for number in list(self._unfinished):
            if (record := self.read(number)) is None or _has_ended(record):
                del self._unfinished[number]
                self.dropped += record is None
                yield from filter(None, [record])
        for _ in range(most):
            if record := self.read(self._next):
                self._next += 1
                if _has_ended(record):
                    yield record
                else:
                    self._unfinished[record[-1]] = record
            elif (later := self._number_at(self._next)) > self._next:
                # Far enough ahead of the writer to read a good stretch before it comes round again.
                self.dropped += later - LENGTH // 2 - self._next
                self._next = later - LENGTH // 2
            else:
                return

    def is_behind(self) -> bool:
        return self._number_at(self._next) >= self._next

    def unfinished(self) -> list[Record]:
        return [self.read(number) or record for number, record in self._unfinished.items()]

    def _number_at(self, number: int) -> int:
        return _COUNT.unpack_from(self._memory, self._start + (number % LENGTH + 1) * self._record.size - _COUNT.size)[
            0
        ]
