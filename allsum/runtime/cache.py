"""The disk cache of compiled code, which any number of ranks may fill at once.

An entry is its content followed by a checksum, which the loader of shared libraries never looks at. An entry that is
damaged, or that another user could have changed, is built again. A folder that another user could change is refused.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from allsum import settings
from allsum.errors import AllsumError
from allsum.runtime.permissions import NotPrivateError, resolve_private

logger = logging.getLogger("allsum")

FORMAT_VERSION = 1  # part of every entry's name, so that releases can share a folder
NOTICE_SECONDS = 60.0  # a wait this long is logged, once
SOURCE_ROOT = Path(__file__).parent.parent  # every #include "..." is relative to the package

_CHECKSUM_BYTES = 32
_POLL_SECONDS = 0.01
_LONGEST_POLL_SECONDS = 0.25  # a poll that took longer was suspended, and counts as this much


class Entry(NamedTuple):
    path: Path
    content: bytes


def _includes(source: str) -> list[str]:
    return re.findall(r'^#include "(.+)"', source, re.MULTILINE)


@functools.cache
def _header_digest(header: str) -> str:
    return source_digest((SOURCE_ROOT / header).read_text(encoding="utf-8"))


def source_digest(source: str) -> str:
    """A hash of `source` and of all that it includes."""
    return hashlib.sha256("\0".join([source, *map(_header_digest, _includes(source))]).encode()).hexdigest()


def make_cache_folder() -> Path:
    """Create the cache folder and any missing parents, for this user alone whatever the umask."""
    folder = settings.cache_folder()
    for step in (*reversed(folder.parents), folder):
        if not step.is_dir():
            step.mkdir(mode=0o700, exist_ok=True)
    return folder


def cached_entry(key: tuple[object, ...], suffix: str, build: Callable[[Path], None]) -> Entry:
    """The entry for `key`. If there is no sound one, one caller runs `build(path)` while the others wait."""
    name = hashlib.sha256(repr((FORMAT_VERSION, key)).encode()).hexdigest()[:40] + suffix
    try:
        path = resolve_private(make_cache_folder()) / name
        if entry := _read(path):
            return entry
        with _lock(path.with_suffix(".lock")):
            return _read(path) or _write(path, build)
    except NotPrivateError as error:
        raise AllsumError(
            f"allsum loads no compiled code from {settings.cache_folder()}, because {error}. "
            "Make that folder yours alone (chown, chmod go-w), or set ALLSUM_CACHE_DIR to one that is"
        ) from None
    except OSError as error:
        folder = settings.cache_folder()
        raise AllsumError(f"cannot write compiled kernels to {folder} ({error}); set ALLSUM_CACHE_DIR") from None


def _checksum(path: Path, content: bytes) -> bytes:
    """It covers the name too, so that one entry cannot pass for another."""
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> Entry | None:
    try:
        file = resolve_private(path)
        stored = file.read_bytes() if file.is_file() else b""
    except (OSError, NotPrivateError):
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return Entry(file, content) if checksum == _checksum(path, content) else None


def _write(path: Path, build: Callable[[Path], None]) -> Entry:
    """Build in a folder that no one else can enter, then rename: processes that run the old file keep it whole."""
    with tempfile.TemporaryDirectory(suffix=".partial", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        build(partial)
        content = partial.read_bytes()
        with partial.open("ab") as file:
            file.write(_checksum(path, content))
        partial.chmod(partial.stat().st_mode & ~(stat.S_IWGRP | stat.S_IWOTH))
        partial.replace(path)
    return Entry(path, content)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """The right to build one entry. The file names its holder, and the kernel releases it if the holder dies."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0) as file:
        _acquire(file.fileno(), path)
        file.truncate(file.write(f"process {os.getpid()} on {os.uname().nodename}".encode()))
        yield
        path.unlink(missing_ok=True)  # only once the entry exists, so a late caller never builds beside us


def _acquire(descriptor: int, path: Path) -> None:
    def holder() -> str:
        who = os.pread(descriptor, 256, 0).decode(errors="replace") or "another process"
        return f"{who}, which is compiling code that this process needs and holds {path}"

    timeout_seconds, waited_seconds, noticed = settings.timeout_seconds(), 0.0, False
    while True:
        started = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        if waited_seconds >= timeout_seconds:
            raise AllsumError(
                f"waited {timeout_seconds:g} s for {holder()}. Resume or end it if it is stuck, or raise ALLSUM_TIMEOUT"
            )
        if waited_seconds >= NOTICE_SECONDS and not noticed:
            noticed = True
            logger.warning("process %d has waited %.0f s for %s", os.getpid(), waited_seconds, holder())
        time.sleep(_POLL_SECONDS)
        waited_seconds += min(time.monotonic() - started, _LONGEST_POLL_SECONDS)
