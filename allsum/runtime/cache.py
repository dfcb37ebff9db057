"""The disk cache of compiled code, which any number of ranks may fill at once."""

import fcntl
import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from allsum import settings
from allsum.errors import AllsumError

SOURCE_ROOT = Path(__file__).parent.parent  # every #include "..." is relative to the package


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


def cached_file(key: tuple[object, ...], suffix: str, build: Callable[[Path], None]) -> Path:
    """Return the file for `key`. If there is none, one caller runs `build(path)` while the others wait."""
    folder = settings.cache_folder()
    path = folder / (hashlib.sha256(repr(key).encode()).hexdigest()[:40] + suffix)
    if path.exists():
        return path
    lock_path, partial = path.with_suffix(".lock"), path.with_suffix(".partial")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = lock_path.open("w")
    except OSError as error:
        raise AllsumError(f"cannot write compiled kernels to {folder} ({error}); set ALLSUM_CACHE_DIR") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel releases it if the builder dies
        if not path.exists():
            build(partial)
            partial.replace(path)
        lock_path.unlink(missing_ok=True)  # only once the file exists, so a late caller never builds beside us
    return path
