"""The sizes of a rank's workspace, and the status page that its kernels share with the host. See workspace.cuh."""

import ctypes
import enum
from dataclasses import dataclass

MOST_CPU_RANKS, MOST_GPU_RANKS = 64, 16

_PAGE_BYTES = 4096
_MAILBOX_BYTES = 512
_GPU_PACKET_AREA_BYTES, _GPU_CHUNK_AREA_BYTES = 16 << 20, 8 << 20
# What a block stages between two barriers. More amortises the barriers; less stays in L2.
_GPU_STEP_BYTES = 256 << 10
_GPU_BATCH_BYTES = 8 << 10  # one vector for each thread of a block
_CPU_STEP_BYTES = 256 << 10  # the same trade, against a core's L2


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class Geometry:
    """The sizes count the data that one slot holds. Each channel has slots for every rank."""

    ranks: int
    channels: int
    packet_bytes: int
    stage_bytes: int
    chunk_bytes: int

    @classmethod
    def for_gpu(cls, ranks: int, channels: int) -> "Geometry":
        slots = 2 * channels * ranks  # in two sets
        return cls(
            ranks,
            channels,
            packet_bytes=min(_GPU_PACKET_AREA_BYTES // (4 * slots), 64 << 10) // 512 * 512,  # two hops; half is data
            stage_bytes=_GPU_STEP_BYTES // ranks // _GPU_BATCH_BYTES * _GPU_BATCH_BYTES,
            chunk_bytes=min(_GPU_CHUNK_AREA_BYTES // slots, _GPU_STEP_BYTES) // _PAGE_BYTES * _PAGE_BYTES,
        )

    @classmethod
    def for_cpu(cls, ranks: int) -> "Geometry":
        stage_bytes = round_up(max(_CPU_STEP_BYTES // ranks, 32 << 10), _PAGE_BYTES)
        return cls(ranks, channels=1, packet_bytes=4096, stage_bytes=stage_bytes, chunk_bytes=128 << 10)

    @property
    def channel_bytes(self) -> int:
        control = round_up(24 + 16 * self.ranks, 128) + _MAILBOX_BYTES * self.ranks
        slots = self.ranks * (8 * self.packet_bytes + 2 * self.stage_bytes + 2 * self.chunk_bytes)
        return round_up(control, _PAGE_BYTES) + slots

    @property
    def nbytes(self) -> int:
        return self.channels * self.channel_bytes

    @property
    def cpp(self) -> str:
        return (
            f"Geometry<{self.ranks}, {self.packet_bytes}, {self.stage_bytes}, {self.chunk_bytes}, {self.channel_bytes}>"
        )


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
