"""A process that works beside the supervisor, so that its imports and its work never delay a signal or a failure."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from allsum.launch.guardian import ENDING_SIGNALS


class Helper:
    """It runs a module of this package, until its input ends. `output` is a descriptor that does not block."""

    def __init__(self, module: str, *arguments: object, descriptors: Sequence[int] = ()) -> None:
        command = [sys.executable, "-P", "-m", f"allsum.launch.{module}", *map(str, arguments)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, pass_fds=descriptors, process_group=0, preexec_fn=_stay
        )
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        self._input, self._output = self._process.stdin, self._process.stdout
        self.output = self._output.fileno()
        os.set_blocking(self.output, False)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # its output has ended too, which tells the reader
            self._input.write(data)

    def finish(self, seconds: float) -> None:
        self._input.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.kill()
        self._process.wait()
        self._output.close()


def _stay() -> None:
    """A scheduler signals every process of a job, and a helper must outlast the ranks."""
    for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
