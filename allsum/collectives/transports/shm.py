"""Host arrays, over shared memory."""

import ctypes
import os

from allsum.collectives.algorithms.device.workspace import Geometry, Status
from allsum.collectives.algorithms.selection import KernelLaunch, host_function
from allsum.collectives.algorithms.tuning import Hardware
from allsum.collectives.control.local import LocalControl
from allsum.collectives.memory.host import HostMemory
from allsum.collectives.plan import Kernel
from allsum.collectives.transports.peer import PeerMemoryTransport, Workspaces
from allsum.runtime.devices import processor_name


def _can_read_peers(control: LocalControl) -> bool:
    """Collective: whether every rank may use process_vm_readv on every other. Yama and containers can forbid it."""

    def reads(process: int, address: int, expected: bytes) -> bool:
        found = ctypes.create_string_buffer(len(expected))
        ours, theirs = ((ctypes.c_size_t * 2)(start, len(expected)) for start in (ctypes.addressof(found), address))
        one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
        ctypes.CDLL(None).process_vm_readv(process, ours, one, theirs, one, flags)
        return found.raw == expected

    token = ctypes.create_string_buffer(os.urandom(16))
    tokens = control.all_gather("init", (os.getpid(), ctypes.addressof(token), token.raw))
    return all(control.all_gather("init", all(reads(*each) for each in tokens)))


class SharedMemoryTransport(PeerMemoryTransport):
    name = "shm"

    def __init__(self, control: LocalControl) -> None:
        workspaces = Workspaces.shared(control, HostMemory(), Geometry.for_cpu(control.size))
        super().__init__(control, HostMemory(), workspaces, Hardware(processor_name(), control.size, 0), Status())
        self.target.reads_peers = _can_read_peers(control)

    def _load(self, launch: KernelLaunch) -> Kernel:
        withdraw = self._arrays.withdraw if launch.peers_write_output else None
        return Kernel(launch, host_function(launch.source), withdraw)
