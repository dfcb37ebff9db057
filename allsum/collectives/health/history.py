"""A rank's recent calls, as the call path noted them, and where the user made each."""

import os
import signal
import sys
import traceback
from types import CodeType
from typing import Any, NamedTuple

from allsum.collectives.signature import Signature
from allsum.runtime import call_path
from allsum.runtime.cache import SOURCE_ROOT

LENGTH = 16  # of the history that a rank reports

Site = tuple[CodeType, int]  # and the offset of the instruction


class Entry(NamedTuple):
    number: int  # 0 for a point-to-point call, since ranks make different numbers of those
    transport: str
    text: str

    @property
    def is_on_gpu(self) -> bool:
        return self.transport in ("ipc", "host", "nccl")

    def __str__(self) -> str:
        return f"call {self.number}, {self.text}" if self.number else self.text


def entry_of(calls: call_path.Calls, serial: int) -> Entry | None:
    if not (found := calls.entry(serial)):
        return None
    number, transport, description, _ = found
    return Entry(number, transport, str(Signature.decode(*description) if type(description) is tuple else description))


def recent(calls: call_path.Calls) -> tuple[Entry, ...]:
    """One entry for each of the user's calls."""
    latest = calls.serial()
    before, *entries = (entry_of(calls, max(serial, 0)) for serial in range(latest - LENGTH, latest + 1))
    pairs = zip([before, *entries], entries, strict=False)
    return tuple(entry for last, entry in pairs if entry and not (last and last.number == entry.number != 0))


def site_of(calls: call_path.Calls, serial: int) -> str:
    """Of that call, or else of the latest."""
    found = calls.entry(serial) or calls.entry(calls.serial())
    return file_and_line(found[3]) if found and found[3] else ""


def is_users(code: CodeType) -> bool:
    """Whether `code` makes calls, and does not only pass them on. The call path asks once for each function."""
    folders = [
        SOURCE_ROOT / "collectives",
        SOURCE_ROOT / "integrations",
        *getattr(sys.modules.get("torch"), "__path__", ()),
    ]
    return not code.co_filename.startswith(tuple(f"{folder}{os.sep}" for folder in folders))


def is_in_signal_handler() -> bool:
    """Python passes a handler the frame that it interrupted. A plain call of the same function would not."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    functions: list[Any] = [getattr(handler, "func", handler) for handler in handlers]  # of a partial too
    codes = {getattr(each, "__code__", None) or getattr(each.__call__, "__code__", None) for each in functions}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code in codes:
            values = (
                each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])
            )
            if any(value is frame.f_back for value in values):
                return True
    return False


def place_of(site: Site | None) -> str:
    """The last line of an error."""
    return f"\nThis rank's call is at {file_and_line(site)}" if site else ""


def file_and_line(site: Site) -> str:
    code, offset = site
    line = next((line for start, stop, line in code.co_lines() if start <= offset < stop), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"
