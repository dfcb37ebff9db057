"""Where the Gloo ranks of one machine meet: a store in a memory file, which opens no port and leaves no file."""

import datetime
import os

import torch.distributed as dist


class MemoryStore(dist.Store):  # type: ignore[misc]
    """A `FileStore` that ends at `close`, however long Gloo holds on to this one.

    A `FileStore` opens its path for each operation, and writes once more as it is destroyed. The path here is a
    descriptor's number, which after `close` may name any other file.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._file = dist.FileStore(f"/proc/self/fd/{descriptor}", -1)

    def set(self, key: str, value: bytes) -> None:
        self._file.set(key, value)

    def get(self, key: str) -> bytes:
        return self._file.get(key)

    def add(self, key: str, amount: int) -> int:
        return self._file.add(key, amount)

    def check(self, keys: list[str]) -> bool:
        return self._file.check(keys)

    def wait(self, keys: list[str], *timeout: datetime.timedelta) -> None:
        self._file.wait(keys, *timeout)

    def close(self) -> None:
        del self._file
        os.close(self._descriptor)
