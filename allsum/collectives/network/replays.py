"""Graphs for frequent calls, since each call of NCCL's in its non-blocking mode costs the host a thread.

NCCL wants all ranks to launch the same capture, and their plans differ with their arrays. So NCCL's part, which sees
only the scratch, is captured once for a signature. Each plan's graph holds a copy of it.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from allsum.collectives.network.streams import Enqueue, Streams

Key = TypeVar("Key")

EAGER_CALLS = 2  # of a signature, before it is captured

_MOST_COUNTED, _MOST_CAPTURED = 1 << 16, 1024


class Replays:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._counts = collections.Counter[str]()
        self._fragments: dict[str, dict[Any, Enqueue]] = {}

    def of(
        self, signature: str, nccl_calls: Mapping[Key, Enqueue], assemble: Callable[[Mapping[Key, Enqueue]], Enqueue]
    ) -> Callable[[], Enqueue | None]:
        """For one plan: a function that counts a call, and returns its graph if it is to have one."""

        @functools.cache
        def graph() -> Enqueue:
            if signature not in self._fragments:
                self._fragments[signature] = {key: self._streams.capture(each) for key, each in nccl_calls.items()}
            return self._streams.record(assemble(self._fragments[signature]))

        return lambda: graph() if signature in self._fragments or self._is_frequent(signature) else None

    def _is_frequent(self, signature: str) -> bool:
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        self._counts[signature] += 1
        return self._counts[signature] > EAGER_CALLS and len(self._fragments) < _MOST_CAPTURED
