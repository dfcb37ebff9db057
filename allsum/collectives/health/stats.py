"""A rank's totals in one communicator."""

import re
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """What `Communicator.stats` returns. The calls in a CUDA graph count each time that a replay begins."""

    calls: dict[str, int]  # by collective
    bytes: dict[str, int]  # of this rank's inputs, or of what it receives where it has none
    waited_seconds: list[float]  # for each rank, how long this one waited with that one the last to arrive


def operation_of(description: object) -> str:
    """The name under which a call counts. The call path asks once for each plan."""
    text = str(description)
    return "exchange" if ";" in text else sys.intern(re.split(r"\W", text, maxsplit=1)[0])
