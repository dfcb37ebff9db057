"""The helper that empties the rings of a launcher's ranks into the file of `--trace`."""

import contextlib
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator

from allsum.launch.helper import Helper
from allsum.launch.trace_events import Source, Tracks
from allsum.launch.trace_file import TraceFile
from allsum.launch.trace_rings import ADDRESS_VARIABLE

_POLL_MILLISECONDS = 50
_CREDENTIALS = struct.Struct("iII")  # process, user, group
_LAST_WRITES_SECONDS = 60.0


@contextlib.contextmanager
def writing(path: str, job: str) -> Iterator[dict[str, str]]:
    """For the supervisor. Gives the variables that lead ranks to the helper, and at the end waits for it."""
    address = f"allsum-trace-{os.urandom(16).hex()}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        helper = Helper("trace_writer", path, job, listener.fileno(), descriptors=[listener.fileno()])
    try:
        yield {ADDRESS_VARIABLE: address}
    finally:
        helper.finish(_LAST_WRITES_SECONDS)


class _Writer:
    def __init__(self, file: TraceFile, listener: socket.socket) -> None:
        self._file, self._listener, self._tracks = file, listener, Tracks()
        self._connections: dict[socket.socket, Source | None] = {}
        self._ended: dict[Source, int] = {}  # and when
        self._origin_ns: int | None = None

    def run(self) -> None:
        """Until standard input ends, and all that the ranks have left is written."""
        is_over = False
        while not is_over or self._ended:
            sources = [*filter(None, self._connections.values()), *self._ended]
            events = select.poll()
            for each in (sys.stdin, self._listener, *self._connections):
                events.register(each, select.POLLIN)
            ready = dict(events.poll(0 if any(source.is_behind() for source in sources) else _POLL_MILLISECONDS))
            is_over = sys.stdin.fileno() in ready
            self._accept()
            for connection in list(self._connections):
                if is_over or connection.fileno() in ready:
                    self._hear(connection, is_over)
            self._write()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
                connection.setblocking(False)
                self._connections[connection] = None
            else:
                connection.close()

    def _hear(self, connection: socket.socket, is_over: bool) -> None:
        """A rank sends its memory, and then only hangs up."""
        try:
            data, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        except OSError:
            data, descriptors = b"", []
        if descriptors:
            if self._origin_ns is None:
                self._origin_ns = self._file.origin_unix_ns() - time.time_ns() + time.monotonic_ns()
            self._connections[connection] = Source(descriptors[0], self._tracks, self._origin_ns)
        if is_over or not data:
            if source := self._connections.pop(connection):
                self._ended[source] = time.monotonic_ns()
            connection.close()

    def _write(self) -> None:
        events = self._tracks.events
        for source in (*filter(None, self._connections.values()), *self._ended):
            events += list(source.events())
            if source in self._ended and not source.is_behind():
                events += list(source.last_events(self._ended.pop(source)))
                source.close()
        if events:
            self._file.append(events)
            events.clear()


def main(path: str, job: str, descriptor: str) -> None:
    (listener := socket.socket(fileno=int(descriptor))).setblocking(False)
    try:
        _Writer(TraceFile(path, job), listener).run()
    except OSError as error:
        print(f"allsum run: the trace ends here, since {path} cannot be written: {error.strerror}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
