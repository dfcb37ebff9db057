"""What a rank waits for, whether on the host, in one of allsum's kernels or in an engine's."""

import ctypes
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from allsum.collectives.algorithms.device.workspace import Failure, Status
from allsum.collectives.health.wording import bad_expert, counts_mismatch, mismatch, pair_mismatch
from allsum.collectives.signature import Signature
from allsum.errors import MismatchError
from allsum.runtime import call_path

_LONGEST_LAP_SECONDS = 0.25  # a waiter looks more often than this, unless it is suspended


class Stopwatch:
    """Counts the time in which its reader was running."""

    def __init__(self) -> None:
        self.seconds, self.read_at = 0.0, time.monotonic()

    def read(self) -> float:
        last, self.read_at = self.read_at, time.monotonic()
        self.seconds += min(self.read_at - last, _LONGEST_LAP_SECONDS)
        return self.seconds


@dataclass
class Wait:
    awaited: frozenset[int]  # as the communicator numbers them
    seconds: float
    collective: bool = True
    serial: int = 0  # of its call, if that may not be the latest
    needs_all: bool = False  # some rank has not come, so none can have finished and left
    by_kernel: bool = False  # allsum's own, which must be told to give up
    trouble: str = ""  # what an engine has to say


class KernelStatus:
    """The page that a transport's kernels share with the host."""

    def __init__(self, page: Status, ranks: Sequence[int]) -> None:
        """`ranks` has the communicator's rank for each of the kernels' own."""
        self.page, self.ranks = page, ranks
        self.has_deadline = True  # or else the watchdog keeps it
        self.gives_up = True  # or else only the owner of the page ends its waits
        call_path.attach_clock(ctypes.addressof(page))

    def close(self) -> None:
        self.page.abort = 1
        call_path.detach_clock(ctypes.addressof(self.page))

    def tell(self, timeout_seconds: float, gone: Collection[int]) -> None:
        self.page.timeout_ns = int(min(timeout_seconds * 1e9, 2**63)) if self.has_deadline else 2**63
        self.page.gone = sum(1 << index for index, rank in enumerate(self.ranks) if rank in gone and self.gives_up)

    def abort(self) -> None:
        if self.gives_up:
            self.page.abort = 1

    def take_wait(self) -> Wait | None:
        """A waiting kernel renews its marks every few milliseconds, so clearing them leaves only current waits."""
        marks = {index: mark for index, mark in enumerate(self.page.waited_ns[: len(self.ranks)]) if mark}
        if not marks:
            return None
        if not self.page.failure:
            for index in marks:
                self.page.waited_ns[index] = 0
        awaited = frozenset(self.ranks[index] for index in marks)
        return Wait(awaited, max(marks.values()) / 1e9, serial=self.serial, by_kernel=True)

    def waited_seconds(self) -> dict[int, float]:
        """In all. Kernels that serve another communicator wait within its calls, which it times itself."""
        totals = zip(self.ranks, self.page.waited_for_ns, strict=False) if self.has_deadline else ()
        return {rank: nanoseconds / 1e9 for rank, nanoseconds in totals if nanoseconds}

    @property
    def serial(self) -> int:
        return self.page.serial if self.has_deadline else 0  # otherwise it counts another communicator's calls

    def mismatch(self, members: Sequence[int], rank: int, where: str) -> MismatchError | None:
        """`members` and `rank` are the job's."""
        page = self.page
        if page.failure == Failure.MISMATCH:
            calls = (Signature.decode(*words) for words in page.signatures[: len(self.ranks)])
            return mismatch({members[peer]: str(call) for peer, call in zip(self.ranks, calls, strict=True)}, where)
        if page.failure == Failure.PAIR_MISMATCH:
            sent, expected = (Signature.decode(*words).data for words in page.signatures[:2])
            return pair_mismatch(members[self.ranks[page.sender]], sent, rank, expected)
        if page.failure == Failure.COUNTS_MISMATCH:
            return counts_mismatch(members[self.ranks[page.sender]], page.signatures[0][0], rank, page.signatures[1][0])
        if page.failure == Failure.BAD_EXPERT:
            expert = ctypes.c_int64(page.signatures[0][0]).value
            return bad_expert(members[self.ranks[page.sender]], expert, page.signatures[1][0])
        return None
