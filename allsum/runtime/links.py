"""What joins two GPUs of a machine. It needs no CUDA context."""

import enum
import functools
from typing import Any

from allsum.runtime.devices import Gpu, call, driver

# Of NVML: what one GPU may do to another, and the nearest part of the PCIe tree that two share.
_READS, _WRITES, _USES_NVLINK, _IS_ABLE = 0, 1, 2, 0
_PCIE_SWITCHES, _NUMA_NODE = 20, 40


class Link(enum.Enum):
    """From the fastest to the slowest. Tuning tables store the values."""

    SAME_GPU = "one GPU"
    NVLINK = "NVLink"
    SWITCH = "a PCIe switch"
    SOCKET = "PCIe within a socket"
    SOCKETS = "PCIe across sockets"
    UNKNOWN = "a link of unknown kind"
    NONE = "no peer access"

    def __lt__(self, other: "Link") -> bool:
        return list(Link).index(self) < list(Link).index(other)


def visible_index(bus_id: str) -> int | None:
    """The number of the GPU at this PCI address, unless it is hidden from this process."""
    status, index = driver().cuDeviceGetByPCIBusId(bus_id.encode())
    return None if status else int(index)


def link_to(gpu: Gpu, uuid: str, bus_id: str) -> Link:
    """From one of this process's GPUs to any of the machine's."""
    if uuid == gpu.uuid:
        return Link.SAME_GPU
    if bus_id == gpu.bus_id:  # MIG slices cannot address each other
        return Link.NONE
    index = visible_index(bus_id)
    if index is not None and not call("cuDeviceCanAccessPeer", gpu.index, index):
        return Link.NONE
    return _ask_nvml(gpu.bus_id, bus_id, is_accessible=index is not None)


def _ask_nvml(*bus_ids: str, is_accessible: bool) -> Link:
    import pynvml

    try:
        pair = [_started(pynvml).nvmlDeviceGetHandleByPciBusId(bus_id) for bus_id in bus_ids]
        reads, writes, uses_nvlink = (
            pynvml.nvmlDeviceGetP2PStatus(*pair, ability) == _IS_ABLE for ability in (_READS, _WRITES, _USES_NVLINK)
        )
        level = pynvml.nvmlDeviceGetTopologyCommonAncestor(*pair)
    except pynvml.NVMLError:  # as where a cgroup hides the other GPU
        return Link.UNKNOWN
    if not (is_accessible or (reads and writes)):
        return Link.NONE
    if uses_nvlink:
        return Link.NVLINK
    return Link.SWITCH if level <= _PCIE_SWITCHES else Link.SOCKET if level <= _NUMA_NODE else Link.SOCKETS


@functools.cache
def _started(pynvml: Any) -> Any:
    pynvml.nvmlInit()
    return pynvml
