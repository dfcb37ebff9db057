"""`check_same`: ranks trade a digest of their arrays' checksums, and the checksums only if the digests differ."""

import collections
import contextlib
import hashlib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from allsum.collectives.control import plain_data
from allsum.collectives.control.base import Control
from allsum.collectives.health import history
from allsum.collectives.health.checksums import GpuChecksums, host_checksum
from allsum.collectives.health.wording import for_members, minority, name_ranks, tabulate
from allsum.collectives.plan import PlanCache
from allsum.errors import AllsumError, MismatchError, RankError
from allsum.runtime import call_path
from allsum.runtime.arrays import View, view
from allsum.runtime.devices import get_gpu
from allsum.runtime.streams import Stream, is_capturing, stream_handle

_CALL = "check_same"
_MOST_NAMED = 8  # arrays, after the first that differs
_DEEPEST = 32  # containers in containers

_Parts = tuple[tuple[str, str], ...]  # the name of each, and what this rank holds there


class CheckSame:
    def __init__(self, plans: PlanCache, control: Control) -> None:
        self._plans, self._control, self._state = plans, control, control.state
        self._on_gpu: GpuChecksums | None = None

    def __call__(self, x: Any, stream: Stream) -> None:
        state, parts = self._state, dict(_parts_of(x, "x"))  # which keeps their memory alive
        texts = {name: repr(part) for name, part in parts.items() if _is_plain(part)}
        views = {name: view(part, name) for name, part in parts.items() if name not in texts}
        by_stream = self._by_stream(views, stream)
        with state.turn():
            state.enter(self._control.transport, _CALL, True, sum(layout.nbytes for _, layout in views.values()))
            try:
                for name, checksum in self._checksums(by_stream):
                    layout = views[name][1]
                    texts[name] = f"{layout.shape} × {layout.dtype}, checksum {checksum:016x}"
            except BaseException as error:
                state.interrupted(error)
            own = sorted(texts.items())
            digest = hashlib.blake2b(repr(own).encode(), digest_size=16).digest()
            if all(message.payload == digest for message in self._control.exchange(_CALL, digest)):
                return
            payloads = [message.payload for message in self._control.exchange(_CALL, plain_data.encode(own))]
            difference = _difference(state.members, self._control.read(payloads, _Parts), list(parts))
        raise for_members(difference, state.members, history.place_of(call_path.caller()))

    def close(self) -> None:
        if self._on_gpu:
            with contextlib.suppress(AllsumError):  # a broken context has reported itself already
                self._on_gpu.close()

    def _by_stream(self, views: Mapping[str, View], stream: Stream) -> dict[int | None, dict[str, View]]:
        """Host arrays have none. Libraries differ in their current ones."""
        groups = collections.defaultdict[int | None, dict[str, View]](dict)
        for name, (pointer, layout) in views.items():
            self._plans.transport_for(layout, name)
            groups[None if layout.gpu is None else stream_handle(stream, layout)][name] = pointer, layout
        if any(handle is not None and is_capturing(handle) for handle in groups):
            raise AllsumError("check_same waits for its result, so it cannot be captured in a CUDA graph")
        return groups

    def _checksums(self, by_stream: Mapping[int | None, Mapping[str, View]]) -> Iterator[tuple[str, int]]:
        for stream, views in by_stream.items():
            if stream is None:
                yield from ((name, host_checksum(*each)) for name, each in views.items())
                continue
            self._on_gpu = self._on_gpu or GpuChecksums(get_gpu(next(iter(views.values()))[1].gpu))
            yield from zip(views, self._on_gpu.of(list(views.values()), stream), strict=True)


def _is_plain(part: Any) -> bool:
    return part is None or isinstance(part, str | numbers.Number)


def _parts_of(x: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > _DEEPEST:
        raise ValueError(f"x has more than {_DEEPEST} containers inside each other, or holds itself")
    if isinstance(x, list | tuple | Mapping):
        parts = {repr(key): part for key, part in (x.items() if isinstance(x, Mapping) else enumerate(x))}
        if len(parts) < len(x):
            raise ValueError(f"two keys of {name} have the same repr, by which ranks pair their arrays")
        for label, part in parts.items():
            yield from _parts_of(part, f"{name}[{label}]", depth + 1)
    else:
        yield name, x.detach() if getattr(x, "requires_grad", False) else x


def _difference(members: Sequence[int], everyones: Sequence[_Parts], order: Sequence[str]) -> RankError:
    held = dict(zip(members, map(dict, everyones), strict=True))
    names = dict.fromkeys([*order, *(name for parts in held.values() for name in parts)])
    tables = {name: {rank: parts.get(name, "nothing") for rank, parts in held.items()} for name in names}
    odd = {name: ranks for name, table in tables.items() if (ranks := minority(table))}
    first, *others = odd
    lines = [f"{first} differs on {name_ranks(odd[first])}", tabulate(tables[first])]
    lines += (f"{name} differs on {name_ranks(odd[name])}" for name in others[:_MOST_NAMED])
    lines += [f"and so do {len(others) - _MOST_NAMED} more"] * (len(others) > _MOST_NAMED)
    return MismatchError("\n".join(lines), set[int]().union(*odd.values()))
