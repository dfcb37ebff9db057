"""The tiles of the GPU's products. They change only speed. The figures were measured on an H100."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from allsum.kernels.operands import divide_up
from allsum.kernels.tiles.architectures import shared_limit
from allsum.kernels.tiles.hopper.tensor_map import GROUP_ROWS, PANEL_BYTES

_PANEL_DEPTH = PANEL_BYTES // 2
_SWIZZLE_ROWS = 8
_SPARE_BYTES = GROUP_ROWS * PANEL_BYTES  # for the barriers, and for a group to read past a tile of few rows
_MOST_STAGES = 8
_COLUMNS = (16, 32, 48, 64, 96, 128, 192, 256)
_WIDEST_WITH_LEVELS = 128  # so that the two that are used most fit in registers
_WIDEST_FOR_FEW = 64  # rows. Narrow stages are deep, and memory is fastest in long stretches of a row
_PREFETCH_BYTES = 48 << 10  # of each block
_SUM_REGISTERS = 192  # of a thread, for its sums and the levels of their tree


class Shape(NamedTuple):
    rows: int  # of each group
    columns: int
    run_depth: int
    segments: int
    groups: int = 0  # 0 where all rows have one weight

    @property
    def levels(self) -> int:
        return (self.segments - 1).bit_length()

    def held_levels(self, sums_per_thread: int, registers: int) -> int:
        return min(self.levels, max(registers // sums_per_thread - 1, 0))


@dataclass(frozen=True)
class PortableTiles:
    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int = 4
    held_levels: int = 0

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across

    def shared_bytes(self, itemsize: int) -> int:
        return self.stages * (self.rows + self.columns) * (_PANEL_DEPTH * itemsize + 16)


def portable_tiles(shape: Shape, itemsize: int, arch: str, multiprocessors: int) -> PortableTiles:
    large = divide_up(shape.rows, 128) * divide_up(shape.columns, 128) * max(shape.groups, 1)
    if shape.rows <= 16:
        tiles = PortableTiles(16, 32, 1, 2)
    elif itemsize == 2 and shape.rows > 64 and large >= multiprocessors:
        tiles = PortableTiles(128, 128, 2, 4, 3)
    else:
        tiles = PortableTiles(64, 64, 2, 2, 3)
    while tiles.shared_bytes(itemsize) > shared_limit(arch):
        tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
    sums = tiles.rows * tiles.columns // (32 * tiles.warps)
    return dataclasses.replace(tiles, held_levels=shape.held_levels(sums, 128 if itemsize == 2 else 96))


@dataclass(frozen=True)
class HopperTiles:
    rows: int
    columns: int
    loaded_rows: int
    depth: int  # of a stage
    stages: int
    held_levels: int = 0
    shared_levels: int = 0
    cluster_rows: int = 1
    cluster_columns: int = 1
    prefetched_depth: int = 0  # of the weight, while the kernel before still runs
    reads_once: bool = False  # the weight, which then leaves L2 first

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns

    @property
    def shared_bytes(self) -> int:
        spare = _SPARE_BYTES if self.loaded_rows < GROUP_ROWS else 1024
        levels = self.shared_levels * self.rows * self.columns * 4
        return levels + self.stages * (self.loaded_rows + self.columns) * self.depth * 2 + spare

    def count(self, shape: Shape) -> int:
        """Of blocks that have a tile, with those that only fill a cluster."""
        down = divide_up(shape.rows, self.rows * self.cluster_rows) * max(shape.groups, 1)
        return down * divide_up(shape.columns, self.columns * self.cluster_columns) * self.cluster


def hopper_candidates(shape: Shape, arch: str, multiprocessors: int) -> Iterator[HopperTiles]:
    is_few = shape.rows <= GROUP_ROWS
    widest = _WIDEST_FOR_FEW if is_few else _WIDEST_WITH_LEVELS if shape.levels else _COLUMNS[-1]
    for rows in (GROUP_ROWS,) if is_few else (2 * GROUP_ROWS, GROUP_ROWS):
        loaded = rows if shape.groups else min(rows, max(1 << (shape.rows - 1).bit_length(), _SWIZZLE_ROWS))
        for columns in (each for each in _COLUMNS if each <= widest):
            depth = _PANEL_DEPTH * (4 if loaded + columns <= 96 else 2 if loaded + columns <= 192 else 1)
            held = shape.held_levels(columns // 2, _SUM_REGISTERS)
            tiles = HopperTiles(rows, columns, loaded, depth, _MOST_STAGES, held, int(held < shape.levels))
            while tiles.shared_bytes > shared_limit(arch):
                tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
            if shape.groups:
                yield tiles
            elif shape.rows <= rows:
                yield dataclasses.replace(tiles, prefetched_depth=_PREFETCH_BYTES // (2 * columns), reads_once=True)
            elif columns <= rows and tiles.count(shape) > multiprocessors:
                yield dataclasses.replace(tiles, cluster_columns=2)
            else:
                yield dataclasses.replace(tiles, cluster_rows=2)


def hopper_tiles(shape: Shape, arch: str, multiprocessors: int) -> HopperTiles:
    def cycles(tiles: HopperTiles) -> float:
        """For each 16 of the depth. A multiprocessor is bound by its tensor cores, or by the bytes it takes in."""
        each = max(tiles.rows * tiles.columns / 112, (tiles.loaded_rows + tiles.columns) * 32 / 48)
        return divide_up(tiles.count(shape), multiprocessors) * each

    return min(hopper_candidates(shape, arch, multiprocessors), key=cycles)
