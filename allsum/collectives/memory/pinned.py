"""Host memory that the GPUs of several processes can address."""

import contextlib
import os
import resource
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from allsum.collectives.memory.gpu_mapping import GpuMapping
from allsum.collectives.memory.host import HostMemory, require_room
from allsum.collectives.memory.segments import Mapping
from allsum.errors import AllsumError
from allsum.runtime.devices import Gpu, call, driver

_of_this_process: "weakref.WeakValueDictionary[int, Mapping]" = weakref.WeakValueDictionary()


class PinnedMemory:
    """Every one of `ranks` allocates as much, and maps it all. Addresses are the GPU's."""

    def __init__(self, gpu: Gpu, ranks: int, among_threads: bool) -> None:
        self._gpu, self._ranks, self._among_threads = gpu, ranks, among_threads

    def allocate(self, nbytes: int) -> tuple[Mapping, Any, int | None]:
        with self._explained(nbytes):
            require_room(self._ranks * nbytes)
            pages, _, descriptor = HostMemory().allocate(nbytes)
            assert descriptor is not None
            try:
                with _on_cpus_near(self._gpu):  # pages come from the NUMA node of the thread that asks
                    os.posix_fallocate(descriptor, 0, nbytes)
                mapping = self._pin(pages)
            except BaseException:
                os.close(descriptor)
                raise
        _of_this_process[mapping.address] = mapping
        return mapping, mapping.address if self._among_threads else nbytes, descriptor

    def attach(self, ticket: Any, descriptor: int | None) -> Mapping:
        if self._among_threads:
            return _of_this_process[ticket]
        with self._explained(ticket):
            return self._pin(HostMemory().attach(ticket, descriptor))

    def _pin(self, pages: Mapping) -> Mapping:
        with self._gpu.current():
            call("cuMemHostRegister", pages.address, pages.nbytes, driver().CU_MEMHOSTREGISTER_DEVICEMAP)
            address = int(call("cuMemHostGetDevicePointer", pages.address, 0))
        return GpuMapping(self._gpu, address, pages.nbytes, ("cuMemHostUnregister", pages.address), owner=pages)

    @contextlib.contextmanager
    def _explained(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except (AllsumError, OSError) as error:
            limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
            now = "unlimited" if limit == resource.RLIM_INFINITY else f"{limit} bytes"
            raise AllsumError(
                f"transport 'host' needs {self._ranks * nbytes} bytes of pinned host memory ({error}). Raise the job's "
                f"memory or its limit on locked memory (`ulimit -l`, now {now}), or lower ALLSUM_BLOCKS"
            ) from None


def cpus_near(gpu: Gpu) -> set[int]:
    """Empty where Linux does not list the GPU, as under WSL."""
    mask = Path(f"/sys/bus/pci/devices/{gpu.bus_id.lower()}/local_cpus")
    bits = int(mask.read_text().replace(",", ""), 16) if mask.exists() else 0
    return {cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1}


@contextlib.contextmanager
def _on_cpus_near(gpu: Gpu) -> Iterator[None]:
    """For the calling thread, as far as its affinity allows."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed & cpus_near(gpu) or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
