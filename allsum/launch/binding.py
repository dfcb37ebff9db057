"""Which GPU and which CPUs each rank of a machine gets."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from allsum.launch.gpus import Gpu

UNITS = ("hwthread", "core", "l1cache", "l2cache", "l3cache", "numa", "socket", "package")
BINDINGS = ("none", *UNITS)
EXCLUSIVE = "exclusive"  # torchrun's binding to an equal share of the cores near the GPU

Cpus = frozenset[int]


class Seat(NamedTuple):
    gpu: Gpu | None
    cpus: Cpus
    threads: int


class CpuMap(NamedTuple):
    """Ranks with no GPU to be near go round the units of one kind, `ranks_per_unit` at a time."""

    unit: str | None = None
    ranks_per_unit: int = 1
    width: int = 1  # how many units of the binding each rank gets


class Topology(NamedTuple):
    """The CPUs that this process may use, and how Linux groups them."""

    allowed: Cpus
    root: str = "/sys"

    def units(self, kind: str, cpus: Cpus) -> list[Cpus]:
        """Split `cpus` into cores, sockets or another kind of unit. A CPU that Linux says nothing about is its own."""
        units: list[Cpus] = []
        left = set(cpus)
        while left:
            cpu = min(left)
            units.append((parse_cpu_list(self._siblings(kind, cpu)) | {cpu}) & left)
            left -= units[-1]
        return units

    def quota(self) -> int:
        """How many CPUs' worth of time a container may use, which can be far fewer than it sees."""
        limit, _, period = self._read("fs/cgroup/cpu.max").partition(" ")
        return -(-int(limit) // int(period)) if limit.isdecimal() else len(self.allowed)

    def _siblings(self, kind: str, cpu: int) -> str:
        folder = f"devices/system/cpu/cpu{cpu}"
        match kind:
            case "core" | "l1cache":
                return self._read(f"{folder}/topology/thread_siblings_list")
            case "l2cache":
                return self._read(f"{folder}/cache/index2/shared_cpu_list") or self._siblings("core", cpu)
            case "l3cache":
                return self._read(f"{folder}/cache/index3/shared_cpu_list") or self._siblings("socket", cpu)
            case "numa":
                nodes = parse_cpu_list(self._read("devices/system/node/online"))
                lists = (self._read(f"{folder}/node{node}/cpulist") for node in nodes)
                return next(filter(None, lists), None) or self._siblings("socket", cpu)
            case "socket" | "package":
                return self._read(f"{folder}/topology/core_siblings_list")
        return ""

    def _read(self, path: str) -> str:
        try:
            with open(f"{self.root}/{path}") as file:
                return file.read().strip()
        except OSError:
            return ""


def this_machine() -> Topology:
    return Topology(frozenset(os.sched_getaffinity(0)))


def seat_ranks(
    ranks: int, gpus: Sequence[Gpu], bind_to: str | None, topology: Topology, cpu_map: CpuMap | None = None
) -> list[Seat]:
    """A seat for each local rank.

    By default a rank may use every CPU near its GPU, which leaves room for its data loaders. `bind_to` narrows that
    to one unit; ranks take units in turn, and share them when they run out.
    """
    # The same choice as `init(device="auto")`.
    own_gpus = [gpus[rank % len(gpus)] if gpus else None for rank in range(ranks)]
    near = [topology.allowed & gpu.near_cpus if gpu and bind_to != "none" else frozenset() for gpu in own_gpus]
    cpu_map = cpu_map or CpuMap()
    homes = topology.units(cpu_map.unit, topology.allowed) if cpu_map.unit and bind_to != "none" else [topology.allowed]
    masks = [cpus or homes[rank // cpu_map.ranks_per_unit % len(homes)] for rank, cpus in enumerate(near)]
    if bind_to not in (None, "none"):
        masks = _narrow(masks, topology, bind_to, cpu_map.width)
    quota = topology.quota() // ranks
    threads = {mask: min(len(topology.units("core", mask)) // masks.count(mask), quota) for mask in set(masks)}
    return [Seat(gpu, mask, max(1, threads[mask])) for gpu, mask in zip(own_gpus, masks, strict=True)]


def _narrow(masks: list[Cpus], topology: Topology, bind_to: str, width: int) -> list[Cpus]:
    """For each mask in turn, the least used of the units that it touches."""
    users = dict.fromkeys(topology.units("core" if bind_to == EXCLUSIVE else bind_to, topology.allowed), 0)
    narrowed = []
    for mask in masks:
        units = sorted((unit for unit in users if unit & mask), key=users.__getitem__)
        taken = units[: max(1, len(units) // masks.count(mask)) if bind_to == EXCLUSIVE else width]
        for unit in taken:
            users[unit] += 1
        narrowed.append(frozenset().union(*taken))
    return narrowed


def parse_cpu_list(text: str) -> Cpus:
    """`0-2,8` as a set."""
    spans = (span.split("-") for span in text.split(",") if span)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def format_cpu_list(cpus: Cpus) -> str:
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
