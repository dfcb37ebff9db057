"""A rank's totals in one communicator."""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

Total = tuple[str, int, int]  # an operation, its calls and their bytes


@dataclass(frozen=True)
class Stats:
    """What `Communicator.stats` returns. Two of them can be added."""

    calls: dict[str, int]  # by collective
    bytes: dict[str, int]  # of this rank's inputs, or of what it receives where it has none
    waited_seconds: list[float]  # for each rank, how long this one waited with that one the last to arrive

    @classmethod
    def of(cls, totals: Iterable[Total], waited_seconds: Iterable[float]) -> "Stats":
        calls, nbytes = Counter[str](), Counter[str]()
        for operation, count, size in totals:
            if count or size:
                calls[operation] += count
                nbytes[operation] += size
        return cls(dict(calls), dict(nbytes), list(waited_seconds))

    def __add__(self, other: "Stats") -> "Stats":
        totals = ((name, each.calls[name], each.bytes[name]) for each in (self, other) for name in each.calls)
        return self.of(totals, map(sum, itertools.zip_longest(self.waited_seconds, other.waited_seconds, fillvalue=0)))


def operation_of(description: object) -> str:
    """The name under which a call counts. The call path asks once for each plan."""
    text = str(description)
    return "exchange" if ";" in text else sys.intern(re.split(r"\W", text, maxsplit=1)[0])
