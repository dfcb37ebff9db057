"""The file of `--trace`, which is whole JSON after every write. Several launchers may add to one."""

import contextlib
import errno
import fcntl
import json
import os
import stat
import time
from collections.abc import Iterator, Sequence

VERSION = 1

_HEAD = b'{"traceEvents":['
_TAIL_START = b'\n],"otherData":'
_LONGEST_TAIL_BYTES = 512


class TraceFile:
    def __init__(self, path: str, job: str) -> None:
        """Empty the file, unless it is this job's already."""
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
                raise OSError(errno.EINVAL, "not a regular file", path)
            with self._locked():
                if job.encode() not in self._tail():
                    about = {"format": "allsum", "version": VERSION, "job": job, "origin_unix_ns": time.time_ns()}
                    os.ftruncate(self._descriptor, 0)
                    self._write(_HEAD + _TAIL_START + json.dumps(about).encode() + b"}\n", 0)
        except OSError:
            self.close()
            raise

    def origin_unix_ns(self) -> int:
        """From which times count. Another machine's launcher may empty the file again, until the ranks have met."""
        with self._locked():
            return json.loads(self._own_tail()[len(_TAIL_START) : -2])["origin_unix_ns"]

    def append(self, events: Sequence[str]) -> None:
        with self._locked():
            end = os.fstat(self._descriptor).st_size - len(tail := self._own_tail())
            text = b"," * (end > len(_HEAD)) + b"\n" + ",\n".join(events).encode()
            try:
                self._write(text + tail, end)
            except OSError:
                os.ftruncate(self._descriptor, end + len(tail))
                self._write(tail, end)
                raise

    def close(self) -> None:
        os.close(self._descriptor)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _tail(self) -> bytes:
        start = max(os.fstat(self._descriptor).st_size - _LONGEST_TAIL_BYTES, 0)
        _, found, rest = os.pread(self._descriptor, _LONGEST_TAIL_BYTES, start).rpartition(_TAIL_START)
        return found and found + rest

    def _own_tail(self) -> bytes:
        if not (tail := self._tail()):
            raise OSError(errno.EINVAL, "another program has changed it")
        return tail

    def _write(self, data: bytes, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, memoryview(data)[done:], offset + done)
