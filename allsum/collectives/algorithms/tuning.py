"""The message sizes at which one algorithm hands over to the next: the defaults, and the file that replaces them."""

import dataclasses
import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allsum import settings
from allsum.collectives.requests import PATTERNS
from allsum.runtime.cache import make_cache_folder
from allsum.runtime.devices import processor_name

FORMAT_VERSION = 1
_ONE_SHOT_KEY = "one_hop_bytes"  # as version 1 names it
# Every table has a size for these. Any other collective may be newer than the table, and then keeps its default.
_IN_EVERY_TABLE = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "reduce",
    "broadcast",
    "gather",
    "scatter",
)

# The model for GPUs joined by links. These are assumptions, on the cautious side of NVLink, and not measurements.
_HOP_SECONDS = 1.5e-6  # a packet's flight, until the receiver has seen it
_PHASE_SECONDS = 4e-6  # a staged phase beyond its bytes: a copy's latency, a fence and a flag
_LINK_BYTES_PER_SECOND = 150e9  # out of one GPU


@dataclass(frozen=True)
class Tuning:
    """Sizes are those of the larger of a collective's input and output."""

    one_shot_bytes: int  # a packet all-reduce is one-shot up to here, and two-shot above
    direct_bytes: int  # an all-reduce of shared arrays is direct above this
    packet_bytes: dict[str, int]  # for each collective: packets up to here, staged above


@dataclass(frozen=True)
class Hardware:
    """What a table was measured on."""

    processor: str  # the name of the GPU or CPU
    ranks: int
    gpus: int  # how many distinct ones the ranks use

    @classmethod
    def of(cls, gpus: Sequence[tuple[str, str] | None]) -> "Hardware":
        """From the name and the UUID of each rank's GPU, or None for each rank on the CPU."""
        return cls(gpus[0][0] if gpus[0] else processor_name(), len(gpus), len(set(gpus) - {None}))

    def __str__(self) -> str:
        return f"{self.ranks} ranks on {f'{self.gpus} × ' if self.gpus else ''}{self.processor}"


def block_budget(ranks_on_gpu: int, multiprocessors: int) -> int:
    """The most blocks of one rank. All ranks' blocks must be resident together; 32 are enough to fill a link."""
    return max(1, min(32 if ranks_on_gpu == 1 else 64, min(128, multiprocessors) // ranks_on_gpu))


def default_tuning(hardware: Hardware) -> Tuning:
    ranks = hardware.ranks
    if not hardware.gpus:
        return Tuning(one_shot_bytes=1024, direct_bytes=1024, packet_bytes=dict.fromkeys(PATTERNS, 512))
    if hardware.gpus == 1:
        return _shared_gpu_tuning(ranks)
    # Packets double the bytes on the link. A cross-over is where that costs as much as the latency they save.
    hop_bytes = _HOP_SECONDS * _LINK_BYTES_PER_SECOND
    saved_bytes = (_PHASE_SECONDS - _HOP_SECONDS) * _LINK_BYTES_PER_SECOND
    remote_share = (ranks - 1) / ranks
    packet_bytes = dict.fromkeys(PATTERNS, int(saved_bytes / remote_share))
    packet_bytes["broadcast"] = packet_bytes["reduce"] = int(saved_bytes / (2 * (ranks - 1) - remote_share))
    one_shot_bytes = int(hop_bytes / (2 * remote_share * (ranks - 2))) if ranks > 2 else 1 << 62
    return Tuning(one_shot_bytes, int(saved_bytes / (2 * remote_share)), packet_bytes)


def _shared_gpu_tuning(ranks: int) -> Tuning:
    """Fitted to measurements with 2, 4 and 8 ranks sharing one H200."""
    one_shot_bytes = 1 << 62 if ranks <= 2 else (2 << 20) // ranks**2
    packet_bytes = dict.fromkeys(PATTERNS, 1 << 20)
    packet_bytes["all_reduce"] = 1 << 20 if ranks <= 2 else 768 << 10
    packet_bytes["all_gather"] = 1 << 20 if ranks <= 4 else 768 << 10
    packet_bytes["broadcast"] = packet_bytes["reduce"] = (4 << 20) // ranks**2
    return Tuning(one_shot_bytes, (4 << 20) // ranks**2, packet_bytes)


def tuning_path(hardware: Hardware) -> Path:
    return settings.cache_folder() / f"tuning-{hashlib.sha256(str(hardware).encode()).hexdigest()[:12]}.json"


def save_tuning(hardware: Hardware, tuning: Tuning) -> Path:
    path = tuning_path(hardware)
    content = {
        "version": FORMAT_VERSION,
        "hardware": dataclasses.asdict(hardware),
        _ONE_SHOT_KEY: tuning.one_shot_bytes,
        "direct_bytes": tuning.direct_bytes,
        "packet_bytes": tuning.packet_bytes,
    }
    make_cache_folder()
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    return partial.replace(path)


def load_tuning(hardware: Hardware) -> Tuning:
    """The saved table for this hardware, or else the default one."""
    path = tuning_path(hardware)
    try:
        return _parse(json.loads(path.read_bytes()), hardware)
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        warnings.warn(f"ignoring the tuning file {path}: {error}. Run `allsum tune` again", stacklevel=2)
    return default_tuning(hardware)


def _parse(content: Any, hardware: Hardware) -> Tuning:
    if not isinstance(content, dict) or content.get("version") != FORMAT_VERSION:
        raise ValueError(f"it is not a table of version {FORMAT_VERSION}")
    if content.get("hardware") != dataclasses.asdict(hardware):
        raise ValueError(f"it was measured on {content.get('hardware')}, and this job has {hardware}")

    def size(table: Any, name: str) -> int:
        value = table.get(name) if isinstance(table, dict) else None
        if type(value) is not int or value < 0:
            raise ValueError(f"{name} is {value!r}, not a number of bytes")
        return value

    saved: Any = content.get("packet_bytes")
    packet_bytes = default_tuning(hardware).packet_bytes | {name: size(saved, name) for name in _IN_EVERY_TABLE}
    packet_bytes |= {name: size(saved, name) for name in saved if name in packet_bytes}
    return Tuning(size(content, _ONE_SHOT_KEY), size(content, "direct_bytes"), packet_bytes)
