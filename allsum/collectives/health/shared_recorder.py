"""The flight recorder of ranks on one machine: a memory file, which stays readable when a rank is frozen or dead."""

import os
import pickle
import select
from collections.abc import Callable, Mapping
from typing import Any

from allsum.collectives.health.frames import framed, read_frame
from allsum.collectives.health.recorder import Recorder, Report
from allsum.errors import RankError

_ROW_BYTES = 1 << 20  # the file is sparse
_FRESH_SECONDS = 0.5


class SharedRecorder(Recorder):
    """Each rank has a row, and errors are appended after the rows."""

    def __init__(self, descriptor: int, rank: int, size: int, sockets: Mapping[int, int]) -> None:
        """`sockets` has each peer's descriptor, which hangs up when that peer dies or closes."""
        self._descriptor, self._rank, self._size = descriptor, rank, size
        self._ranks = {socket: peer for peer, socket in sockets.items()}
        self._gone: dict[int, bool] = {}

    @staticmethod
    def create(size: int) -> int:
        descriptor = os.memfd_create("allsum-recorder")
        os.ftruncate(descriptor, size * _ROW_BYTES)
        os.lseek(descriptor, 0, os.SEEK_END)  # all ranks share this position, so their appends are atomic
        return descriptor

    def refresh(self, own: Callable[[], Report]) -> None:
        self.publish(own())
        events = select.poll()
        for descriptor in self._ranks:
            events.register(descriptor, select.POLLRDHUP)
        for descriptor, _ in events.poll(0):
            report = self.read(self._ranks[descriptor])
            self._gone[self._ranks[descriptor]] = bool(report.posted_at) and not report.closed
            del self._ranks[descriptor]

    def descriptors(self) -> list[int]:
        return list(self._ranks)

    def publish(self, report: Report) -> None:
        os.pwrite(self._descriptor, framed(pickle.dumps(report)), self._rank * _ROW_BYTES)

    def read(self, rank: int) -> Report:
        return self._read(rank * _ROW_BYTES) or Report()

    def is_silent(self, rank: int) -> bool:
        return self.read(rank).age_seconds > _FRESH_SECONDS

    def gone(self) -> Mapping[int, bool]:
        return self._gone

    def first_error(self, own: RankError | None = None) -> RankError | None:
        if own:
            os.write(self._descriptor, framed(pickle.dumps(own)))
        return self._read(self._size * _ROW_BYTES)

    def close(self) -> None:
        os.close(self._descriptor)

    def _read(self, offset: int) -> Any:
        payload = read_frame(self._descriptor, offset, _ROW_BYTES)
        return pickle.loads(payload) if payload else None
