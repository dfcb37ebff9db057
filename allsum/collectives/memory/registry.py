"""The arrays that a rank has registered, and those of its captured graphs."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from allsum.collectives.algorithms.device.workspace import MOST_GPU_RANKS
from allsum.collectives.control.base import Control
from allsum.collectives.memory.lending import Lender, Region, is_intact
from allsum.collectives.memory.segments import Mapping, Segment
from allsum.collectives.requests import Access
from allsum.runtime.arrays import Array, View
from allsum.runtime.ordering import beside_captures

_TABLE_BYTES, _PAGE_BYTES = 8 * MOST_GPU_RANKS, 64 << 10


class _Entry(NamedTuple):
    array: Array
    bounds: tuple[int, int]
    region: Region


class _Start(NamedTuple):
    """An address that has a table."""

    low: int
    region: Region


class Registry:
    """Kernels read the tables when they run, so a graph follows later changes. None may run during a change."""

    def __init__(self, control: Control, lender: Lender | None) -> None:
        """Without a `lender`, peers can read nothing."""
        self._control, self._lender = control, lender
        self._entries: list[_Entry] = []
        self._captured: set[_Start] = set()
        self._tables: dict[_Start, int] = {}
        self._filled: set[_Start] = set()
        self._pages: list[Mapping] = []
        self._free_tables: list[int] = []

    @property
    def shares(self) -> bool:
        return self._lender is not None

    def with_added(self, arrays: Sequence[Array], views: Sequence[View]) -> list[_Entry]:
        entries = self._entries.copy()
        for array, view in zip(arrays, views, strict=True):
            region = self._lender.region_of(*_bounds(view)) if self._lender and view[1].gpu is not None else ()
            entries = [entry for entry in entries if entry.array is not array]
            entries.append(_Entry(array, _bounds(view), region))
        return entries

    def with_removed(self, arrays: Sequence[Array], views: Sequence[View]) -> list[_Entry]:
        removed = set()
        for index, (array, view) in enumerate(zip(arrays, views, strict=True)):
            found = {id(entry) for entry in self._entries if entry.array is array or entry.bounds == _bounds(view)}
            if not found:
                raise ValueError(f"arrays[{index}] is not registered")
            removed |= found
        return [entry for entry in self._entries if id(entry) not in removed]

    def table_for_capture(self, low: int, high: int) -> int:
        """It holds zeros until the next `update`, unless that memory is shared already."""
        assert self._lender
        with beside_captures():
            if not (region := self._lender.region_of(low, high)):
                return 0
            self._captured.add(start := _Start(low, region))
            return self._table(start)

    def update(self, call: str, entries: list[_Entry]) -> None:
        """Collective: share what `entries` and the graphs hold, and nothing else."""
        if not self._lender:
            self._control.exchange(call)
            self._entries = entries
            return
        wanted = self._captured | {_Start(entry.bounds[0], entry.region) for entry in entries if entry.region}
        wanted = {start for start in wanted if is_intact(start.region)}
        self._lender.lend(call, {start.region for start in wanted})
        shared = {start for start in wanted if start.region in self._lender.lent}
        for start in shared ^ self._filled:
            offset = start.low - start.region[0].low
            addresses = [base + offset for base in self._lender.lent[start.region]] if start in shared else []
            table = struct.pack(f"{len(addresses)}P", *addresses).ljust(_TABLE_BYTES, b"\0")
            self._lender.memory.write(self._table(start), table)
        self._entries, self._filled, self._captured = entries, shared, self._captured & wanted
        for start in self._tables.keys() - wanted:
            if not (self._control.state.has_captured() and is_intact(start.region)):  # or a graph may still read it
                self._free_tables.append(self._tables.pop(start))

    def segments(self) -> tuple[Segment, ...]:
        starts = ((entry, _Start(entry.bounds[0], entry.region)) for entry in self._entries)
        return tuple(
            Segment(*entry.bounds, self._tables[start], Access.READABLE, entry.region)
            for entry, start in starts
            if start in self._filled
        )

    def close(self) -> None:
        self._entries, self._pages, self._lender = [], [], None

    def _table(self, start: _Start) -> int:
        assert self._lender
        if start not in self._tables:
            if not self._free_tables:
                self._pages.append(page := self._lender.memory.private(_PAGE_BYTES))
                self._free_tables += range(page.address, page.address + _PAGE_BYTES, _TABLE_BYTES)
            self._tables[start] = self._free_tables.pop()
        return self._tables[start]


def _bounds(view: View) -> tuple[int, int]:
    pointer, layout = view
    return pointer + layout.low, pointer + layout.high
