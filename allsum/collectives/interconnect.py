"""How the GPUs of one machine's ranks are joined, and what follows from that for their kernels."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from allsum import settings
from allsum.collectives.algorithms.device.workspace import Geometry, Path
from allsum.collectives.algorithms.tuning import THROUGH_HOST, Hardware, block_budget
from allsum.runtime.devices import Gpu
from allsum.runtime.links import Link, link_to


class GpuSeat(NamedTuple):
    """What a rank tells the others about its GPU."""

    uuid: str
    bus_id: str
    name: str
    multiprocessors: int
    most_blocks: int | None

    @classmethod
    def of(cls, gpu: Gpu) -> "GpuSeat":
        return cls(gpu.uuid, gpu.bus_id, gpu.name, gpu.multiprocessors, settings.most_blocks())


def links_from(gpu: Gpu, seats: Sequence[GpuSeat]) -> list[Link]:
    return [link_to(gpu, seat.uuid, seat.bus_id) for seat in seats]


@dataclass(frozen=True)
class Interconnect:
    """All ranks hold the same one."""

    seats: Sequence[GpuSeat]
    links: Sequence[Sequence[Link]]  # as each rank sees them
    avoids_peer_memory: bool = False

    @classmethod
    def survey(cls, gpu: Gpu, all_gather: Callable[[Any], list[Any]]) -> "Interconnect":
        seats = all_gather(GpuSeat.of(gpu))
        return cls(seats, all_gather(links_from(gpu, seats)))

    def through_host(self) -> "Interconnect":
        return dataclasses.replace(self, avoids_peer_memory=True)

    def link(self, first: int, second: int) -> Link:
        return max(self.links[first][second], self.links[second][first])

    @property
    def slowest(self) -> Link:
        return max(map(max, self.links))

    @property
    def path(self) -> Path:
        if self.avoids_peer_memory or self.slowest is Link.NONE:
            return Path.HOST
        return Path.MEMORY if self.slowest is Link.SAME_GPU else Path.PEER

    @property
    def islands(self) -> int:
        """How many the ranks form: equal runs, each with a link inside that is faster than any to another.

        A run's length is a power of two, which makes it a subtree of the order of summation. Of several such cuts,
        that with NVLink inside comes first, and then that at the slowest link.
        """
        ranks, cuts = len(self.seats), []
        pairs = list(itertools.combinations(range(ranks), 2))
        for width in (1 << power for power in range(1, ranks.bit_length())):
            if width < ranks and ranks % width == 0 and self.path is Path.PEER and self.slowest is not Link.UNKNOWN:
                inside = max(self.link(a, b) for a, b in pairs if a // width == b // width)
                if inside < min(self.link(a, b) for a, b in pairs if a // width != b // width):
                    cuts.append((inside < Link.SWITCH, width))
        return ranks // max(cuts)[1] if cuts else 1

    @property
    def hardware(self) -> Hardware:
        link = {Path.MEMORY: None, Path.PEER: self.slowest.value, Path.HOST: THROUGH_HOST}[self.path]
        return Hardware(self.seats[0].name, len(self.seats), len({seat.uuid for seat in self.seats}), link)

    @property
    def block_budget(self) -> int:
        sharing = collections.Counter(seat.uuid for seat in self.seats)
        budget = min(block_budget(sharing[seat.uuid], seat.multiprocessors) for seat in self.seats)
        return min(budget, *(seat.most_blocks or budget for seat in self.seats))

    def geometry(self, most_blocks: int) -> Geometry:
        channels = min(most_blocks, self.hardware.useful_blocks or most_blocks)
        return Geometry.for_gpu(len(self.seats), channels, self.path, self.islands)
