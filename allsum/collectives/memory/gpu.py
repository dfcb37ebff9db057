"""GPU memory that other processes can map. It is the communicator's own, so no framework's allocator matters."""

import ctypes
import os
import weakref
from typing import Any

from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.memory.gpu_mapping import GpuMapping, release_put_off
from allsum.collectives.memory.segments import Mapping, PeerAccessError
from allsum.errors import AllsumError
from allsum.runtime.arrays import Array
from allsum.runtime.devices import Gpu, OutOfMemoryError, call, driver, gpu_attribute
from allsum.runtime.libraries import import_cupy
from allsum.runtime.ordering import new_stream

# Thread ranks use each other's allocations where they are. A second mapping would only crowd the TLB.
_of_this_process: "weakref.WeakValueDictionary[int, Mapping]" = weakref.WeakValueDictionary()


def supports_descriptors(gpu: Gpu) -> bool:
    needed = ("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED")
    return all(gpu_attribute(gpu.index, name) for name in needed)


def pinned_page(gpu: Gpu, nbytes: int) -> Mapping:
    """Zeroed host memory that kernels can address."""
    with gpu.current():
        address = int(call("cuMemHostAlloc", nbytes, driver().CU_MEMHOSTALLOC_DEVICEMAP))
    ctypes.memset(address, 0, nbytes)
    return GpuMapping(gpu, address, nbytes, ("cuMemFreeHost", address))


class GpuMemory:
    """Allocations are passed as descriptors, which keep them alive when their owner dies, or else as IPC handles."""

    def __init__(self, gpu: Gpu, use_descriptors: bool, among_threads: bool) -> None:
        self.gpu, self.use_descriptors, self.among_threads = gpu, use_descriptors, among_threads
        self.can_withdraw = use_descriptors or among_threads
        with gpu.current():
            self.stream = new_stream()

    def allocate(self, nbytes: int) -> tuple[Mapping, Any, int | None]:
        release_put_off()
        with self.gpu.current():
            mapping, ticket, descriptor = self._create(nbytes) if self.use_descriptors else self._create_classic(nbytes)
        _of_this_process[mapping.address] = mapping
        return mapping, mapping.address if self.among_threads else ticket, descriptor

    def attach(self, ticket: Any, descriptor: int | None) -> Mapping:
        if self.among_threads:
            return _of_this_process[ticket]
        try:
            if not self.use_descriptors:
                return self.open_classic(*ticket)
            with self.gpu.current():
                return self._adopt(call("cuMemImportFromShareableHandle", descriptor, self._handle_type), ticket)
        except OutOfMemoryError:
            raise
        except AllsumError as error:
            raise PeerAccessError(str(error)) from None

    def private(self, nbytes: int) -> Mapping:
        """Zeroed memory for this rank alone."""
        with self.gpu.current():
            address = int(call("cuMemAlloc", nbytes))
        self.zero(mapping := GpuMapping(self.gpu, address, nbytes, ("cuMemFree", address)))
        return mapping

    def classic_handle(self, address: int) -> bytes:
        with self.gpu.current():
            handle = call("cuIpcGetMemHandle", address)
        return ctypes.string_at(handle.getPtr(), 64)

    def open_classic(self, raw: bytes, nbytes: int) -> Mapping:
        handle, flags = driver().CUipcMemHandle(), driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        ctypes.memmove(handle.getPtr(), raw, len(raw))
        with self.gpu.current():
            address = int(call("cuIpcOpenMemHandle", handle, flags))
        return GpuMapping(self.gpu, address, nbytes, ("cuIpcCloseMemHandle", address))

    def descriptor_at(self, address: int) -> int:
        """Of an allocation that `cuMemCreate` made."""
        with self.gpu.current():
            handle = call("cuMemRetainAllocationHandle", address)
            try:
                return self._descriptor(handle)
            finally:
                call("cuMemRelease", handle)

    def reserve(self, nbytes: int) -> GpuMapping:
        """Addresses to map allocations to."""
        with self.gpu.current():
            address = int(call("cuMemAddressReserve", nbytes, 0, 0, 0))
        return GpuMapping(self.gpu, address, nbytes, ("cuMemAddressFree", address, nbytes))

    def map_for_reading(self, reservation: GpuMapping, offset: int, nbytes: int, descriptor: int) -> None:
        with self.gpu.current():
            handle = call("cuMemImportFromShareableHandle", descriptor, self._handle_type)
            reservation.undo.insert(0, ("cuMemUnmap", reservation.address + offset, nbytes))
            try:
                self._map_at(reservation.address + offset, nbytes, handle, "READ")
            finally:
                call("cuMemRelease", handle)

    def write(self, address: int, data: bytes) -> None:
        self._now("cuMemcpyHtoDAsync", address, data, len(data))

    def withdraw(self, mapping: Mapping, start: int, stop: int) -> None:
        """An allocation moves whole, while the GPU is idle."""
        with self.gpu.current():
            call("cuCtxSynchronize")
            if self.among_threads:
                # They use our own addresses. But our kernel has now taken its note back, so this outlasts all of
                # theirs that saw it.
                return call("cuCtxSynchronize")
            handle = call("cuMemCreate", mapping.nbytes, self._properties(), 0)
            try:
                pages = self._map(handle, mapping.nbytes)
                self.copy(pages.address, mapping.address, mapping.nbytes)
                call("cuMemUnmap", mapping.address, mapping.nbytes)
                self._map_at(mapping.address, mapping.nbytes, handle)
            finally:
                call("cuMemRelease", handle)

    def read(self, address: int, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        self._now("cuMemcpyDtoHAsync", data, address, nbytes)
        return bytes(data)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._now("cuMemcpyDtoDAsync", target, source, nbytes)

    def zero(self, mapping: Mapping) -> None:
        self._now("cuMemsetD8Async", mapping.address, 0, mapping.nbytes)

    def array(self, address: int, nbytes: int, owner: object) -> Array:
        cupy = import_cupy()
        memory = cupy.cuda.UnownedMemory(address, nbytes, owner, self.gpu.index)
        return cupy.ndarray((nbytes,), "uint8", cupy.cuda.MemoryPointer(memory, 0))

    def close(self) -> None:
        call("cuStreamDestroy", self.stream)

    def _now(self, function: str, *arguments: Any) -> None:
        with self.gpu.current():
            call(function, *arguments, self.stream)
            call("cuStreamSynchronize", self.stream)

    @property
    def _handle_type(self) -> Any:
        return driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

    def _locate(self, description: Any) -> Any:
        description.location.type = driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        description.location.id = self.gpu.index
        return description

    def _properties(self) -> Any:
        properties = self._locate(driver().CUmemAllocationProp())
        properties.type = driver().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._handle_type
        return properties

    def _create(self, nbytes: int) -> tuple[Mapping, Any, int | None]:
        properties = self._properties()
        recommended = driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        nbytes = round_up(nbytes, call("cuMemGetAllocationGranularity", properties, recommended))
        handle = call("cuMemCreate", nbytes, properties, 0)
        if self.among_threads:
            return self._adopt(handle, nbytes), nbytes, None
        descriptor = self._descriptor(handle)
        return self._adopt(handle, nbytes), nbytes, descriptor

    def _descriptor(self, handle: Any) -> int:
        descriptor = int(call("cuMemExportToShareableHandle", handle, self._handle_type, 0))
        os.set_inheritable(descriptor, False)
        return descriptor

    def _adopt(self, handle: Any, nbytes: int) -> Mapping:
        try:
            return self._map(handle, nbytes)
        finally:
            call("cuMemRelease", handle)  # the mapping keeps the memory

    def _map(self, handle: Any, nbytes: int) -> Mapping:
        mapping = self.reserve(nbytes)
        mapping.undo.insert(0, ("cuMemUnmap", mapping.address, nbytes))
        self._map_at(mapping.address, nbytes, handle)
        return mapping

    def _map_at(self, address: int, nbytes: int, handle: Any, rights: str = "READWRITE") -> None:
        call("cuMemMap", address, nbytes, 0, handle, 0)
        access = self._locate(driver().CUmemAccessDesc())
        access.flags = getattr(driver().CUmemAccess_flags, f"CU_MEM_ACCESS_FLAGS_PROT_{rights}")
        call("cuMemSetAccess", address, nbytes, [access], 1)

    def _create_classic(self, nbytes: int) -> tuple[Mapping, Any, int | None]:
        mapping = self.private(round_up(nbytes, 2 << 20))  # a handle exposes the whole page of a smaller allocation
        return mapping, (self.classic_handle(mapping.address), mapping.nbytes), None


class UnsharedGpuMemory(GpuMemory):
    """For GPUs that cannot reach each other's memory."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, use_descriptors=False, among_threads=False)

    def allocate(self, nbytes: int) -> tuple[Mapping, Any, int | None]:
        return self.private(nbytes), None, None

    def attach(self, ticket: Any, descriptor: int | None) -> Mapping:
        return Mapping(0, 0, lambda: None)
