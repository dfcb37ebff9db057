import contextlib
import gc
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import allsum
from allsum.collectives.algorithms.device.workspace import MOST_CPU_RANKS, MOST_GPU_RANKS, Geometry
from allsum.collectives.algorithms.tuning import block_budget
from allsum.collectives.memory import gpu as gpu_memory
from allsum.collectives.memory import gpu_mapping
from tests.collectives.helpers import for_shared_arrays, get, put
from tests.collectives.machines import BRIDGED_PAIRS, NVSWITCH, TWO_SOCKETS, with_any_ranks, without_peer_access


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:allsum") + len(gpu_memory._of_this_process)


def usage():
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = {"descriptors": len(os.listdir("/proc/self/fd")), "threads": threading.active_count()}
    return counts | {"mappings": shared_mappings()}, resident_pages * os.sysconf("SC_PAGE_SIZE")


def test_200_communicators_leave_nothing_behind(processes):
    def check(parent):
        def cycle(count):
            for _ in range(count):
                with parent.split(0) as comm:
                    comm.all_reduce(x)
            return usage()

        x = put(parent, np.ones(4, "float32"))
        (before, resident_before), (after, resident_after) = cycle(5), cycle(200)
        assert after == before
        assert resident_after - resident_before < 4 << 20

    processes.run(check, ranks=2)


def test_dropped_shared_arrays_are_freed(processes):
    def check(comm):
        counts = []
        for _ in range(5):
            comm.empty(1 << 20, "float32")
            counts.append(shared_mappings())
        return counts

    assert all(len(set(counts)) == 1 for counts in processes.run(check))


def test_a_shared_array_serves_after_a_peer_drops_its_own_and_after_close(world):
    def check(comm):
        first, second = comm.empty(1 << 20, "float32"), comm.empty(1 << 20, "float32")
        x = first[:] if comm.rank == 0 else second[:]
        del first, second
        comm.empty(1, "int8")
        x.fill(comm.rank + 1)
        plan = comm.plan("all_reduce", x, out=x)
        plan()
        comm.close()
        return plan.algorithm, np.unique(get(x + 1)).tolist()

    assert world.run(check) == [(for_shared_arrays(world), [7])] * 3


def test_an_array_too_large_fails_on_every_rank_and_the_communicator_lives_on(world):
    def check(comm):
        with pytest.raises(RuntimeError, match="failed on ranks 0, 1, 2"):
            comm.empty(1 << 50, "uint8")
        return comm.all_gather_object(comm.rank)

    assert world.run(check) == [[0, 1, 2]] * 3


def test_no_workspace_exceeds_64_mib():
    geometries = [Geometry.for_cpu(ranks) for ranks in range(1, MOST_CPU_RANKS + 1)]
    for ranks in range(1, MOST_GPU_RANKS + 1):
        geometries += [Geometry.for_gpu(ranks, block_budget(sharing, 132)) for sharing in range(ranks, 17)]
    for machine in (NVSWITCH, BRIDGED_PAIRS, TWO_SOCKETS, without_peer_access(8)):
        geometries += [each.geometry(each.block_budget) for each in with_any_ranks(machine)]
    assert max(geometry.nbytes for geometry in geometries) <= 64 << 20
    assert min(min(each.packet_bytes, each.stage_bytes, each.chunk_bytes) for each in geometries) > 0


def test_gpu_memory_that_is_dropped_under_the_watchdogs_lock_goes_with_the_next_release(monkeypatch):
    calls, gpu = [], SimpleNamespace(current=contextlib.nullcontext)
    monkeypatch.setattr(gpu_mapping, "call", lambda *call: calls.append(call))
    first, second = (gpu_mapping.GpuMapping(gpu, address, 8, ("cuMemAddressFree", address)) for address in (8, 16))
    first.undo.insert(0, ("cuMemUnmap", 8))
    with allsum.init(device="cpu") as comm:
        with comm._state.job.lock:
            del first
        assert not calls
        del second
    wait = ("cuCtxSynchronize",)
    assert calls == [wait, ("cuMemAddressFree", 16), wait, ("cuMemUnmap", 8), ("cuMemAddressFree", 8)]
