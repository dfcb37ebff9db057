"""Graphs in the place of NCCL's calls, each of which costs the host a thread in the non-blocking mode.

NCCL wants all ranks to launch the same capture, and their plans differ with their arrays. So only NCCL's part is
captured, which sees only the scratch: once for the opening, and once for each frequent signature. The graph of a plan
holds copies of those.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping

from allsum.collectives.network.streams import Enqueue, Streams
from allsum.runtime.streams import is_capturing

Calls = Mapping[Hashable, Enqueue]

EAGER_CALLS = 2  # of a signature, before it is captured

_MOST_COUNTED, _MOST_CAPTURED = 1 << 16, 1024


class Replays:
    def __init__(self, streams: Streams, opening: Calls, is_allowed: bool) -> None:
        """`opening` has the calls that every collective makes."""
        self._streams, self._opening, self._is_allowed = streams, opening, is_allowed
        self.opening: Calls = {key: functools.partial(self._open, key) for key in opening}
        self._is_connected = False
        self._opening_fragments: Calls = {}
        self._opening_graphs: Calls = {}
        self._counts = collections.Counter[str]()
        self._fragments: dict[str, Calls] = {}

    def of(
        self, signature: str | None, nccl_calls: Calls, assemble: Callable[[Calls], Enqueue]
    ) -> Callable[[], Enqueue | None]:
        """For one plan: a function that counts an eager call, and returns its graph if it is to have one.

        `nccl_calls` follow the opening. `signature` is None where it does not decide them.
        """

        @functools.cache
        def graph() -> Enqueue:
            assert signature
            if signature not in self._fragments:
                self._fragments[signature] = self._capture(nccl_calls)
            return self._streams.record(assemble({**self._opening_fragments, **self._fragments[signature]}))

        def count() -> Enqueue | None:
            if not self._is_allowed:
                return None
            if self._is_connected and self._opening and not self._opening_graphs:
                self._opening_fragments = self._capture(self._opening)
                self._opening_graphs = {key: self._streams.record(f) for key, f in self._opening_fragments.items()}
            self._is_connected = True
            return graph() if signature and (signature in self._fragments or self._is_frequent(signature)) else None

        return count

    def _open(self, key: Hashable, stream: int) -> None:
        """A caller's graph gets no copy of ours: NCCL could not order its own later calls there behind it."""
        (self._opening_graphs if self._opening_graphs and not is_capturing(stream) else self._opening)[key](stream)

    def _capture(self, nccl_calls: Calls) -> Calls:
        return {key: self._streams.capture(each) for key, each in nccl_calls.items()}

    def _is_frequent(self, signature: str) -> bool:
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        self._counts[signature] += 1
        return self._counts[signature] > EAGER_CALLS and len(self._fragments) < _MOST_CAPTURED
