"""The message sizes at which one algorithm hands over to the next: the defaults, and the file that replaces them."""

import dataclasses
import hashlib
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from allsum import settings
from allsum.collectives.requests import PATTERNS
from allsum.runtime.cache import make_cache_folder
from allsum.runtime.links import Link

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

THROUGH_HOST = "host"


class _Model(NamedTuple):
    """Of a link between GPUs. These are assumptions, on the cautious side, and not measurements."""

    hop_seconds: float  # a packet's flight, until the receiver has seen it
    phase_seconds: float  # a staged phase beyond its bytes: a copy's latency, a fence and a flag
    bytes_per_second: float  # out of one GPU
    blocks: int  # that are enough to fill it


_MODELS = {
    Link.NVLINK.value: _Model(1.5e-6, 4e-6, 150e9, 32),
    Link.SWITCH.value: _Model(2e-6, 5e-6, 24e9, 16),
    Link.SOCKET.value: _Model(2.5e-6, 6e-6, 16e9, 16),
    Link.SOCKETS.value: _Model(3e-6, 7e-6, 10e9, 16),
    Link.UNKNOWN.value: _Model(2.5e-6, 6e-6, 24e9, 32),
}
_HOST_BLOCKS = 16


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
    link: str | None = None  # the slowest `Link` between two of those, or `THROUGH_HOST`

    def __str__(self) -> str:
        processors = f"{self.gpus} × {self.processor}" if self.gpus else self.processor
        return f"{self.ranks} ranks on {processors}{f', through {self.link}' if self.link else ''}"

    def as_saved(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    @property
    def useful_blocks(self) -> int | None:
        """More would only queue on the link."""
        return _HOST_BLOCKS if self.link == THROUGH_HOST else _MODELS[self.link].blocks if self.link else None


def block_budget(ranks_on_gpu: int, multiprocessors: int) -> int:
    """The most blocks of one rank. All ranks' blocks must be resident together; 32 are enough to fill a link."""
    return max(1, min(32 if ranks_on_gpu == 1 else 64, min(128, multiprocessors) // ranks_on_gpu))


def default_tuning(hardware: Hardware) -> Tuning:
    ranks = hardware.ranks
    if not hardware.gpus:
        return Tuning(one_shot_bytes=1024, direct_bytes=1024, packet_bytes=dict.fromkeys(PATTERNS, 512))
    if hardware.link is None:
        return _shared_gpu_tuning(ranks)
    if hardware.link == THROUGH_HOST:
        return _host_tuning(ranks)
    hop_seconds, phase_seconds, bytes_per_second, _ = _MODELS[hardware.link]
    # Packets double the bytes on the link. A cross-over is where that costs as much as the latency they save.
    hop_bytes = hop_seconds * bytes_per_second
    saved_bytes = (phase_seconds - hop_seconds) * bytes_per_second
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
    return Tuning(one_shot_bytes, min((4 << 20) // ranks**2, 768 << 10), packet_bytes)


def _host_tuning(ranks: int) -> Tuning:
    """Fitted to measurements with 2 and 4 ranks sharing one H100 and its link."""
    one_shot_bytes = 1 << 62 if ranks <= 2 else (96 << 10) // ranks**2
    return Tuning(one_shot_bytes, 1 << 62, dict.fromkeys(PATTERNS, (96 << 10) // ranks))


def tuning_path(hardware: Hardware) -> Path:
    return settings.cache_folder() / f"tuning-{hashlib.sha256(str(hardware).encode()).hexdigest()[:12]}.json"


def save_tuning(hardware: Hardware, tuning: Tuning) -> Path:
    path = tuning_path(hardware)
    content = {
        "version": FORMAT_VERSION,
        "hardware": hardware.as_saved(),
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
    if measured_on := saved_for(hardware):
        path = tuning_path(measured_on)
        try:
            return _parse(json.loads(path.read_bytes()), measured_on, hardware)
        except (OSError, ValueError) as error:
            warnings.warn(f"ignoring the tuning file {path}: {error}. Run `allsum tune` again", stacklevel=2)
    return default_tuning(hardware)


def saved_for(hardware: Hardware) -> Hardware | None:
    """Under which name a table is saved. One that names no link was measured over peer memory, of whatever kind."""
    names = [hardware] if hardware.link == THROUGH_HOST else [hardware, dataclasses.replace(hardware, link=None)]
    return next((name for name in names if os.path.exists(tuning_path(name))), None)


def _parse(content: Any, measured_on: Hardware, hardware: Hardware) -> Tuning:
    if not isinstance(content, dict) or content.get("version") != FORMAT_VERSION:
        raise ValueError(f"it is not a table of version {FORMAT_VERSION}")
    if content.get("hardware") != measured_on.as_saved():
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
