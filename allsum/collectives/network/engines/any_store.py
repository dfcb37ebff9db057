"""Any store with `set` and `get`, as Gloo wants one."""

import datetime
import time
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.01


class _Adapter(dist.Store):  # type: ignore[misc]
    def __init__(self, store: Any, timeout_seconds: float) -> None:
        super().__init__()
        self._store, self._timeout_seconds = store, timeout_seconds

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, bytes(value))

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + self._timeout_seconds
        while time.monotonic() < deadline:
            try:
                if (value := self._store.get(key)) is not None:
                    return bytes(value)
            except KeyError:
                pass
            time.sleep(_POLL_SECONDS)
        raise TimeoutError(f"the store has no key {key!r}")

    def wait(self, keys: list[str], *timeout: datetime.timedelta) -> None:
        for key in keys:
            self.get(key)


_adapters: list[_Adapter] = []  # PyTorch holds only their C++ side


def for_gloo(store: Any, prefix: str, timeout_seconds: float) -> Any:
    """Gloo waits in it, so one of PyTorch's gets a connection of its own."""
    if isinstance(store, dist.Store):
        return dist.PrefixStore(prefix, store.clone())
    _adapters.append(_Adapter(store, timeout_seconds))
    return dist.PrefixStore(prefix, _adapters[-1])
