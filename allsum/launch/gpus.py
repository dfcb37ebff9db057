"""The GPUs that ranks will see, asked of NVML so that the launcher never starts CUDA."""

import ctypes
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

_MASK_WORD_BITS = 64


class Gpu(NamedTuple):
    label: str  # as CUDA_VISIBLE_DEVICES names it
    near_cpus: frozenset[int]  # empty where the topology is not known


def visible_gpus(environment: Mapping[str, str]) -> list[Gpu]:
    """The GPUs of a process with these variables, in the order of their CUDA device numbers."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible == "" or not _has_driver():
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        found = list(filter(None, (_describe(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount()))))
    except pynvml.NVMLError as error:
        raise OSError(f"NVML cannot list the GPUs: {error}") from None
    finally:
        pynvml.nvmlShutdown()

    uuids, models, near_cpus = ([each[field] for each in found] for field in range(3))
    # NVML counts in PCI order. CUDA puts faster models first unless told otherwise.
    same_order = len(set(models)) == 1 or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    labels = map(str, range(len(uuids))) if visible is None else map(str.strip, visible.split(","))
    gpus = []
    for label in labels:
        matches = [index for index, uuid in enumerate(uuids) if label.startswith("GPU-") and uuid.startswith(label)]
        if label.isdecimal() and int(label) < len(uuids):
            gpus.append(Gpu(label, near_cpus[int(label)] if same_order else frozenset()))
        elif len(matches) == 1:
            gpus.append(Gpu(label, near_cpus[matches[0]]))
        elif label.startswith("MIG-"):
            gpus.append(Gpu(label, frozenset()))
        else:
            break  # CUDA, too, keeps only the entries before the first bad one
    return gpus


def _has_driver() -> bool:
    """Importing pynvml to find out would add a third to the launcher's time on a machine without GPUs."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _describe(pynvml: Any, index: int) -> tuple[Any, ...] | None:
    """The UUID, the model and the near CPUs. None for a GPU that is forbidden or lost, which CUDA does not count."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), _near_cpus(pynvml, handle)
    except pynvml.NVMLError:
        return None


def _near_cpus(pynvml: Any, handle: Any) -> frozenset[int]:
    try:
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, os.sysconf("SC_NPROCESSORS_CONF") // _MASK_WORD_BITS + 1)
    except pynvml.NVMLError:
        return frozenset()
    return frozenset(
        index * _MASK_WORD_BITS + bit
        for index, word in enumerate(words)
        for bit in range(_MASK_WORD_BITS)
        if word >> bit & 1
    )
