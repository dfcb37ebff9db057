"""Carries the ranks' output to the launcher's own, and to log files."""

import contextlib
import errno
import math
import os
import termios
import time

from allsum.launch.console import PENDING_BYTES, Console, Source
from allsum.launch.logs import STDERR, STDOUT, Route
from allsum.launch.writer import Writer

# Enough for the end of a traceback, with the C++ frames that PyTorch appends.
_TAIL_BYTES = 1 << 15
# The most that a pipe can be made to hold. A rank's last words are read whatever the backlog, but not without end.
_PIPE_BYTES = 1 << 20
_LAUNCHER = -1


class Stream(Source):
    def __init__(self, rank: int, descriptor: int, route: Route, reader: int, log: int | None) -> None:
        super().__init__(rank, descriptor, route.tag)
        self.is_shown = route.is_shown
        self.reader = reader
        self.log = log
        self.tail = b""


class Output:
    def __init__(self) -> None:
        self.writer = Writer()
        self._was_full = False
        self._streams: dict[tuple[int, int], Stream] = {}
        self._consoles = {STDOUT: Console(self.writer.write)}
        shared = os.path.sameopenfile(STDOUT, STDERR)
        self._consoles[STDERR] = self._consoles[STDOUT] if shared else Console(self.writer.write)

    def connect(self, rank: int, descriptor: int, route: Route) -> int:
        """A descriptor for the rank to write to: a terminal if ours is one, so that it buffers and draws the same."""
        log = None
        if earlier := self._streams.get((rank, descriptor)):  # of the process that this one replaces
            log = earlier.log
            if not earlier.ended:
                self._end(earlier)
        elif route.file:
            os.makedirs(os.path.dirname(route.file), exist_ok=True)
            log = os.open(route.file, os.O_WRONLY | os.O_CREAT, 0o666)
        if route.is_shown and os.isatty(descriptor):
            reader, ranks_end = os.openpty()
            modes = termios.tcgetattr(ranks_end)
            modes[1] &= ~termios.OPOST  # the real terminal translates newlines
            termios.tcsetattr(ranks_end, termios.TCSANOW, modes)
            termios.tcsetwinsize(reader, termios.tcgetwinsize(descriptor))
        else:
            reader, ranks_end = os.pipe()
        os.set_blocking(reader, False)
        self._streams[rank, descriptor] = Stream(rank, descriptor, route, reader, log)
        return ranks_end

    def resize_terminals(self) -> None:
        for stream in self._streams.values():
            if not stream.ended:
                with contextlib.suppress(termios.error):
                    termios.tcsetwinsize(stream.reader, termios.tcgetwinsize(stream.descriptor))

    def readable(self) -> dict[int, Stream]:
        """The streams that there is room to read from, by descriptor."""
        self._was_full |= self.writer.is_full
        streams = () if self.writer.is_full else self._streams.values()
        return {stream.reader: stream for stream in streams if not stream.ended and len(stream.pending) < PENDING_BYTES}

    def read(self, stream: Stream) -> int:
        try:
            data = os.read(stream.reader, PENDING_BYTES)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EIO:  # a terminal's way to say that it has ended
                raise
            data = b""
        if not data:
            self._end(stream)
            return 0
        if stream.is_shown:
            self._consoles[stream.descriptor].add(stream, data, time.monotonic())
        if stream.descriptor == STDERR:
            stream.tail = (stream.tail + data)[-_TAIL_BYTES:]
        if stream.log is not None:
            self.writer.write(stream.log, data)
        return len(data)

    def flush(self) -> float:
        """Pass on what has been read, and return the time at which to call again."""
        now = time.monotonic()
        if self._was_full:  # the rank that holds a line could not finish it, and must not lose it for that
            for console in self._consoles.values():
                console.renew_hold(now)
        self._was_full = self.writer.is_full
        if self._was_full:
            return math.inf
        return min(console.flush(now) for console in self._consoles.values())

    def last_words(self, rank: int) -> str:
        """The end of what a rank that has exited wrote to standard error."""
        for descriptor in (STDOUT, STDERR):
            self._drain(self._streams[rank, descriptor])
        return self._streams[rank, STDERR].tail.decode(errors="replace")

    def say(self, message: str) -> None:
        source = Source(_LAUNCHER, STDERR)
        self._consoles[STDERR].add(source, f"allsum run: {message}\n".encode(errors="replace"), time.monotonic())

    def finish(self) -> None:
        """Queue all that is left, once nothing can write any more."""
        for stream in self._streams.values():
            self._drain(stream)
            if not stream.ended:
                self._end(stream)
        for console in self._consoles.values():
            console.flush(time.monotonic())

    def close(self) -> None:
        self.writer.close()
        for stream in self._streams.values():
            if stream.log is not None:
                os.close(stream.log)

    def _drain(self, stream: Stream) -> None:
        left = _PIPE_BYTES
        while left > 0 and not stream.ended and (length := self.read(stream)):
            left -= length

    def _end(self, stream: Stream) -> None:
        stream.ended = True
        os.close(stream.reader)
