"""What a rank shows to `allsum status`: a memory file that its watchdog renews, and that others open through /proc."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from allsum.collectives.health.frames import framed, read_frame
from allsum.collectives.health.recorder import Activity
from allsum.collectives.health.stragglers import Waiting

VERSION = 1

_NAME = "allsum-status-"
_MOST_BYTES = 1 << 24


class Doing(NamedTuple):
    """An `Activity` as plain data."""

    text: str
    site: str
    seconds: float
    waiting_for: tuple[int, ...]
    error: str  # the first line of the one that it has stopped at
    is_absent: bool

    @classmethod
    def of(cls, activity: Activity) -> "Doing":
        error = f"{type(activity.cause).__name__}: {activity.cause}".partition("\n")[0] if activity.cause else ""
        seconds, awaited = activity.seconds + activity.age_seconds, tuple(sorted(activity.waiting_for))
        return cls(activity.text, activity.site, seconds, awaited, error, activity.is_absent)


class Snapshot(NamedTuple):
    job: str
    size: int
    rank: int
    posted_at: float  # on the machine's monotonic clock
    chain: Mapping[int, Doing]  # itself, those that it waits for, and so on
    waiting: Waiting | None


class StatusFile:
    def __init__(self) -> None:
        self._descriptor = os.memfd_create(f"{_NAME}{VERSION}")

    def write(self, snapshot: Snapshot) -> None:
        os.pwrite(self._descriptor, framed(json.dumps(snapshot).encode()), 0)

    def close(self) -> None:
        os.close(self._descriptor)


class Found(NamedTuple):
    pid: int
    version: str
    payload: bytes


def find_status_files() -> Iterator[Found]:
    """Those of this user's processes. Root could read everyone's, so the owner is checked."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # processes and their descriptors come and go
            for link in (process / "fd").iterdir() if process.stat().st_uid == os.geteuid() else ():
                with contextlib.suppress(OSError):
                    if (target := os.readlink(link)).startswith(f"/memfd:{_NAME}") and (payload := _read(link)):
                        yield Found(int(process.name), target.partition(_NAME)[2].partition(" ")[0], payload)


def _read(link: Path) -> bytes:
    descriptor = os.open(link, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # the number may be another file's by now
    try:
        return read_frame(descriptor, 0, _MOST_BYTES) if os.fstat(descriptor).st_uid == os.geteuid() else b""
    finally:
        os.close(descriptor)
