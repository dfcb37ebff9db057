"""Common machines, as their ranks would survey them, and communicators that believe they are on one."""

import contextlib
import dataclasses
import os

import pytest

from allsum.collectives.algorithms.device.workspace import Geometry
from allsum.collectives.interconnect import GpuSeat, Interconnect
from allsum.collectives.memory.gpu import GpuMemory
from allsum.collectives.memory.segments import PeerAccessError
from allsum.collectives.transports import link_test
from allsum.runtime.links import Link


def described(name, gpus, link_between, multiprocessors=132):
    """`gpus` lists each rank's, and `link_between` takes two different ones."""
    seats = [GpuSeat(f"GPU-{gpu}", f"0000:{gpu:02X}:00.0", name, multiprocessors, None) for gpu in gpus]
    return Interconnect(seats, [[Link.SAME_GPU if a == b else link_between(a, b) for b in gpus] for a in gpus])


def nested(*levels):
    """Each level is a link, and how many neighbouring GPUs it joins."""
    return lambda a, b: next(link for link, gpus in levels if a // gpus == b // gpus)


def one_gpu(ranks):
    return described("H100", [0] * ranks, None)


def without_peer_access(ranks):
    return described("RTX 4090", range(ranks), lambda a, b: Link.NONE, 128)


NVSWITCH = described("H100", range(8), nested((Link.NVLINK, 8)))
BRIDGED_PAIRS = described("A100", range(8), nested((Link.NVLINK, 2), (Link.SOCKET, 4), (Link.SOCKETS, 8)), 108)
TWO_SOCKETS = described("L40S", range(8), nested((Link.SOCKET, 4), (Link.SOCKETS, 8)), 142)
GEFORCE_PAIR = without_peer_access(2)


def ranks_on(machine, gpus):
    """A job whose rank `i` is on `gpus[i]` of the machine."""
    return Interconnect([machine.seats[gpu] for gpu in gpus], [[machine.links[a][b] for b in gpus] for a in gpus])


def with_any_ranks(machine):
    return [ranks_on(machine, [rank % len(machine.seats) for rank in range(ranks)]) for ranks in range(1, 17)]


@contextlib.contextmanager
def patching_each_process(comm):
    """Gives a `MonkeyPatch` to one rank of each process, and None to the others."""
    is_first = comm.all_gather_object(os.getpid()).index(os.getpid()) == comm.rank
    with pytest.MonkeyPatch.context() as patch:
        yield patch if is_first else None
        comm.barrier()


def as_if_on(parent, machine):
    """A communicator with the machine's path and islands, on whatever the ranks really have."""
    with patching_each_process(parent) as patch:
        if patch and parent.device == "cpu":
            shape = {"path": machine.path, "islands": machine.islands, "stage_bytes": 4096}
            geometry = dataclasses.replace(Geometry.for_cpu(parent.size), **shape)
            patch.setattr(Geometry, "for_cpu", lambda ranks: geometry)
        elif patch:
            patch.setattr(Interconnect, "survey", lambda gpu, all_gather: machine)
        parent.barrier()
        return parent.split(0)


def break_links(patch, comm, fault):
    """For process ranks, which then take each other for separate GPUs. Rank 1 has the fault."""
    patch.setattr("allsum.collectives.interconnect.link_to", lambda gpu, uuid, bus_id: Link.SOCKET)
    patch.setattr(link_test, "_DEADLINE_SECONDS", 2)
    attach, write = GpuMemory.attach, GpuMemory.write

    def refuse(*_):
        raise PeerAccessError("cuMemSetAccess failed with CUDA_ERROR_INVALID_DEVICE")

    faults = {
        "cannot map": ("attach", refuse),
        "no flag came": ("attach", lambda self, *peer: self.private(attach(self, *peer).nbytes)),  # its stores are lost
        "arrived damaged": ("write", lambda self, address, data: write(self, address, b"?" * 8 + data[8:])),
    }
    if comm.rank == 1:
        patch.setattr(GpuMemory, *faults[fault])
