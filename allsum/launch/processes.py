"""The process tree, as /proc shows it."""

import os
from collections.abc import Iterator
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    start_ticks: int  # with the pid, this names one process for as long as the machine is up
    is_stopped: bool = False  # by a signal or a debugger

    def environment(self) -> dict[str, str] | None:
        """The variables that the process was started with, or `None` if they cannot be read."""
        try:
            with open(f"/proc/{self.pid}/environ", "rb") as file:
                entries = os.fsdecode(file.read()).split("\0")
        except OSError:
            return None
        return {name: value for name, _, value in (entry.partition("=") for entry in entries)}

    def command(self) -> list[str]:
        """The program and its arguments, or nothing if they cannot be read."""
        try:
            with open(f"/proc/{self.pid}/cmdline", "rb") as file:
                return os.fsdecode(file.read()).split("\0")[:-1]
        except OSError:
            return []


def find_process(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # The command name comes first and may itself hold spaces and parentheses.
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return Process(pid, parent=int(fields[1]), start_ticks=int(fields[19]), is_stopped=fields[0] in b"Tt")


def ancestors() -> Iterator[Process]:
    """This process's parent, then its parent, and so on."""
    pid = os.getppid()
    while process := find_process(pid):
        yield process
        pid = process.parent


def children() -> list[int]:
    processes = (find_process(int(name)) for name in os.listdir("/proc") if name.isdecimal())
    return [process.pid for process in processes if process and process.parent == os.getpid()]
