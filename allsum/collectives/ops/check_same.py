"""`check_same`: an all-reduce of each rank's sum of checksums follows their kernels, so the host waits only once.

Only if the sums differ do the ranks trade each array's own.
"""

import ctypes
import dataclasses
import functools
import hashlib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from allsum.collectives.control import plain_data
from allsum.collectives.control.base import Control
from allsum.collectives.health import history
from allsum.collectives.health.checksums import GpuSum, HostSum
from allsum.collectives.health.wording import for_members, minority, name_ranks, tabulate
from allsum.collectives.ops.basic import Collective
from allsum.collectives.plan import PlanCache
from allsum.collectives.requests import PATTERNS, Access
from allsum.errors import AllsumError, MismatchError, RankError
from allsum.runtime import call_path
from allsum.runtime.arrays import view
from allsum.runtime.devices import Gpu
from allsum.runtime.dtypes import NUMBERS
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import NUMPY
from allsum.runtime.streams import Stream, is_capturing, stream_handle

_CALL = "check_same"
_MOST_NAMED = 8  # arrays, after the first that differs
_DEEPEST = 32  # containers in containers

_Parts = tuple[tuple[str, str], ...]  # the name of each, and what this rank holds there


class _Operand(NamedTuple):
    pointer: int
    layout: Layout
    salt: int
    stream: int | None  # None on the host


class CheckSame:
    def __init__(self, plans: PlanCache, control: Control, gpu: Gpu | None) -> None:
        self._plans, self._control, self._state, self._gpu = plans, control, control.state, gpu
        self._prepared: tuple[HostSum, call_path.FixedPlan] | None = None

    def __call__(self, x: Any, stream: Stream) -> None:
        state, parts = self._state, dict(_parts_of(x, "x"))  # which keeps their memory alive
        arrays = {name: self._operand(part, name, stream) for name, part in parts.items() if not _is_plain(part)}
        with state.turn():
            state.check()
            total, all_reduce = self._prepared = self._prepared or self._prepare()
            state.enter(self._control.transport, _CALL, True, sum(each.layout.nbytes for each in arrays.values()))
            try:
                for operand in arrays.values():
                    total.add(*operand)
                texts = {name: _text(part, arrays.get(name)) for name, part in parts.items()}
                total.close_sum(_hash(repr(sorted(texts.items()))))
            except BaseException as error:
                state.interrupted(error)
            state.continue_call()
        all_reduce.run(total.stream)
        with state.turn():
            if self._gpu:
                self._plans.transport_for(self._layout(), "x").synchronize()
            state.check()
            if total.result[0] + total.result[1] == 2**64 - 1:
                return
            difference = _difference(state.members, self._trade(total, arrays, texts), list(parts))
        raise for_members(difference, state.members, history.place_of(call_path.caller()))

    def close(self) -> None:
        if prepared := self._prepared:
            self._prepared = None
            prepared[0].close()

    def _operand(self, part: Any, name: str, stream: Stream) -> _Operand:
        pointer, layout = view(part, name)
        self._plans.transport_for(layout, name)
        handle = None if layout.gpu is None else stream_handle(stream, layout)
        if handle is not None and is_capturing(handle):
            raise AllsumError("check_same waits for its result, so it cannot be captured in a CUDA graph")
        return _Operand(pointer, layout, _salt(name), handle)

    def _layout(self) -> Layout:
        return Layout((2,), (8,), NUMBERS["uint64"], self._gpu.index if self._gpu else None, NUMPY)

    def _prepare(self) -> tuple[HostSum, call_path.FixedPlan]:
        total, layout = GpuSum(self._gpu) if self._gpu else HostSum(), self._layout()
        request = Collective(self._plans.world, PATTERNS["all_reduce"], "packet", "max").request(layout)
        request = dataclasses.replace(request, signature=request.signature._replace(operation=_CALL))
        x, out = (total.total_at, layout), (ctypes.addressof(total.result), layout)
        plan = self._plans.transport_for(layout, "x").collective(request, x, out, Access.PRIVATE, (0, 1))
        return total, call_path.FixedPlan(self._state, dataclasses.replace(plan, description=_CALL, any_length=None))

    def _trade(self, total: HostSum, arrays: Mapping[str, _Operand], texts: dict[str, str]) -> list[_Parts]:
        try:
            for name, operand in arrays.items():
                total.add(*operand)
                texts[name] += f", checksum {total.take():016x}"
        except BaseException as error:
            self._state.interrupted(error)
        messages = self._control.exchange(_CALL, plain_data.encode(list(texts.items())))
        return self._control.read([message.payload for message in messages], _Parts)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest())


_salt = functools.lru_cache(1 << 14)(_hash)


def _text(part: Any, array: _Operand | None) -> str:
    return f"{array.layout.shape} × {array.layout.dtype}" if array else repr(part)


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
    if not odd:
        return MismatchError("x differed between ranks, and has changed since. Nothing may write it during check_same")
    first, *others = odd
    lines = [f"{first} differs on {name_ranks(odd[first])}", tabulate(tables[first])]
    lines += (f"{name} differs on {name_ranks(odd[name])}" for name in others[:_MOST_NAMED])
    lines += [f"and so do {len(others) - _MOST_NAMED} more"] * (len(others) > _MOST_NAMED)
    return MismatchError("\n".join(lines), set[int]().union(*odd.values()))
