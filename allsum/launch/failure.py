"""Tells the rank that caused a failure from those that only suffered it, and words the summary."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

_TRACEBACK = "Traceback (most recent call last):"
_EXCERPT_LINES = 12
_LINE_CHARACTERS = 400
# How allsum, Gloo and NCCL report that it is another rank that has gone or is late.
_BLAMES_A_PEER = re.compile(
    r"\bRank(Lost|Timeout)Error:|gloo.*Connection (closed|reset) by peer|ncclRemoteError|remote process exited"
)


class Failure(NamedTuple):
    rank: int
    code: int  # negative for a signal
    stderr: str
    stopped_because: str = ""  # if it was the launcher that stopped it

    @property
    def is_consequence(self) -> bool:
        # Uncaught C++ exceptions abort. Any other signal is this rank's own fault, whatever it printed before.
        return (self.code > 0 or self.code == -signal.SIGABRT) and bool(_BLAMES_A_PEER.search("\n".join(self.error())))

    def headline(self) -> str:
        if self.stopped_because:
            return f"rank {self.rank} was stopped, because {self.stopped_because}"
        if self.code > 0:
            return f"rank {self.rank} exited with code {self.code}"
        hint = ", which is how the kernel ends a process when memory runs out" if self.code == -signal.SIGKILL else ""
        return f"rank {self.rank} was killed by {signal_name(-self.code)}{hint}"

    def last_lines(self) -> list[str]:
        """The last traceback, or all that is known if there is none."""
        text = re.sub(r"(?m)^\[rank\d+\]: ?", "", self.stderr)  # torch.distributed's prefix
        # Of a line that was redrawn, only the last state.
        lines = (line.rstrip().rpartition("\r")[2] for line in text[max(text.rfind(_TRACEBACK), 0) :].split("\n"))
        return [line[:_LINE_CHARACTERS] for line in lines if line]

    def error(self) -> list[str]:
        """The lines from the exception's name on."""
        lines = self.last_lines()
        if lines[:1] != [_TRACEBACK]:
            return lines[-_EXCERPT_LINES:]
        return next((lines[index:] for index in range(1, len(lines)) if not lines[index].startswith(" ")), [])

    def excerpt(self) -> list[str]:
        """The innermost frames and the exception, even if a long message or other output follows it."""
        lines, error = self.last_lines(), self.error()
        if lines[:1] == [_TRACEBACK]:
            lines = lines[: len(lines) - len(error)] + error[: _EXCERPT_LINES // 2]
        return lines[-_EXCERPT_LINES:]


def find_cause(failures: Sequence[Failure]) -> Failure | None:
    """The first failure that does not point at another rank."""
    return next((failure for failure in failures if not failure.is_consequence), None)


def summarize(failures: Sequence[Failure]) -> str:
    if cause := find_cause(failures):
        headline, lines = cause.headline(), cause.excerpt()
        if lines:
            headline += ". Its standard error ended with:"
    else:
        # The rank at fault hangs, left with code 0 or is on another machine. Those that waited for it know which.
        headline, lines = "a rank left early or never arrived. Those that waited for it said:", failures[0].error()
    return "\n".join([headline, *(f"    {line}" for line in lines[:_EXCERPT_LINES])])


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
