"""The sizes of a rank's workspace, and the status page that its kernels share with the host. See workspace.cuh."""

import ctypes
import enum
from dataclasses import dataclass
from typing import NamedTuple

MOST_CPU_RANKS, MOST_GPU_RANKS = 64, 16

_PAGE_BYTES = 4096
_MAILBOX_BYTES = 512
_CHUNK_SLOTS = 4
_GPU_CHUNK_AREA_BYTES = 28 << 20
_GPU_BATCH_BYTES = 8 << 10  # one vector for each thread of a block
_CPU_STEP_BYTES = 256 << 10  # the same trade as `_SIZES` makes, against a core's L2


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Path(enum.Enum):
    """What lies between a rank and its peers' workspaces."""

    MEMORY = "kMemory"
    PEER = "kPeer"
    HOST = "kHost"


class _Sizes(NamedTuple):
    step_bytes: (
        int  # what a block stages between two barriers. More amortises them; less stays in L2, and starts sooner
    )
    packet_area_bytes: int
    most_packet_bytes: int
    most_chunk_bytes: int  # 28 KiB are four vectors for each thread that moves a chunk


_SIZES = {
    Path.MEMORY: _Sizes(256 << 10, 16 << 20, 64 << 10, 28 << 10),
    Path.PEER: _Sizes(128 << 10, 8 << 20, 64 << 10, 28 << 10),
    Path.HOST: _Sizes(64 << 10, 8 << 20, 8 << 10, 16 << 10),
}


@dataclass(frozen=True)
class Geometry:
    """The sizes count the data that one slot holds. Each channel has slots for every rank."""

    ranks: int
    channels: int
    packet_bytes: int
    stage_bytes: int
    chunk_bytes: int
    path: Path = Path.MEMORY
    islands: int = 1  # of consecutive ranks, a power of two in each

    @classmethod
    def for_gpu(cls, ranks: int, channels: int, path: Path = Path.MEMORY, islands: int = 1) -> "Geometry":
        slots, sizes = channels * ranks, _SIZES[path]
        packet_bytes = sizes.packet_area_bytes // (8 * slots)  # in two sets, for two hops, and half is data
        chunk_bytes = _GPU_CHUNK_AREA_BYTES // (_CHUNK_SLOTS * slots)
        return cls(
            ranks,
            channels,
            min(packet_bytes, sizes.most_packet_bytes) // 512 * 512,
            max(sizes.step_bytes // ranks // _GPU_BATCH_BYTES, 1) * _GPU_BATCH_BYTES,
            min(chunk_bytes, sizes.most_chunk_bytes) // _PAGE_BYTES * _PAGE_BYTES,
            path,
            islands,
        )

    @classmethod
    def for_cpu(cls, ranks: int) -> "Geometry":
        stage_bytes = round_up(max(_CPU_STEP_BYTES // ranks, 32 << 10), _PAGE_BYTES)
        return cls(ranks, channels=1, packet_bytes=4096, stage_bytes=stage_bytes, chunk_bytes=64 << 10)

    @property
    def channel_bytes(self) -> int:
        sets = 2 if self.path is Path.MEMORY else 3
        hops = 1 if self.path is not Path.PEER else 2 if self.islands == 1 else 3
        slots = 8 * self.packet_bytes + sets * hops * self.stage_bytes + _CHUNK_SLOTS * self.chunk_bytes
        return round_up(_MAILBOX_BYTES * self.ranks, _PAGE_BYTES) + round_up(self.ranks * slots, _PAGE_BYTES)

    @property
    def nbytes(self) -> int:
        return self.channels * self.channel_bytes

    @property
    def state_bytes(self) -> int:
        """Of one `ChannelState`."""
        return round_up(24 + 16 * self.ranks, 128)

    @property
    def all_state_bytes(self) -> int:
        return self.channels * self.state_bytes

    @property
    def cpp(self) -> str:
        sizes = f"{self.packet_bytes}, {self.stage_bytes}, {self.chunk_bytes}, {self.channel_bytes}"
        return f"Geometry<Path::{self.path.value}, {self.ranks}, {self.ranks // self.islands}, {sizes}>"


class Failure(enum.IntEnum):
    NONE = 0
    MISMATCH = 1
    PAIR_MISMATCH = 2
    COUNTS_MISMATCH = 3
    TIMEOUT = 4
    LOST = 5
    ABORTED = 6
    INTERRUPTED = 7
    HALTED = 8
    BAD_EXPERT = 9


class Status(ctypes.Structure):
    """`Status` of parameters.cuh."""

    _fields_ = (
        ("clock_ns", ctypes.c_uint64),
        ("timeout_ns", ctypes.c_uint64),
        ("abort", ctypes.c_uint64),
        ("gone", ctypes.c_uint64),
        ("handler_raised", ctypes.c_void_p),
        ("failure", ctypes.c_uint64),
        ("serial", ctypes.c_uint64),
        ("waited_ns", ctypes.c_uint64 * MOST_CPU_RANKS),
        ("signatures", ctypes.c_uint64 * 2 * MOST_CPU_RANKS),
        ("sender", ctypes.c_uint64),
        ("waited_for_ns", ctypes.c_uint64 * MOST_CPU_RANKS),
    )
