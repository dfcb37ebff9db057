"""allsum's own messages as JSON. The reader names the type that it expects, so a message can build nothing else."""

import collections.abc
import dataclasses
import functools
import json
import types
import typing
from typing import Any

from allsum.errors import AllsumError, MismatchError, RankError, RankLostError, RankTimeoutError

_ERRORS = {kind.__name__: kind for kind in (MismatchError, RankLostError, RankTimeoutError)}


class DamagedMessage(AllsumError):
    """It is not JSON, or not of the expected type."""


def encode(value: object) -> bytes:
    return json.dumps(value, default=_simplified, separators=(",", ":")).encode()


def decode(data: bytes | bytearray, kind: Any) -> Any:
    try:
        return _as(kind, json.loads(data))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DamagedMessage(f"{type(error).__name__}: {str(error)[:100]}") from None


def _simplified(value: Any) -> object:
    if isinstance(value, RankError):
        return type(value).__name__, str(value), value.world_ranks
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise TypeError(f"a {type(value).__name__} is not plain data")


@functools.cache
def _fields_of(record: Any) -> tuple[Any, ...]:
    return tuple(typing.get_type_hints(record).values())


def _as(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is object:  # any JSON
        return value
    if kind in (bool, int, float, str):
        return _exactly(kind, float(value) if kind is float and type(value) is int else value)
    if origin in (types.UnionType, typing.Union):  # only with None
        return None if value is None else _as(arguments[0], value)
    if origin is collections.abc.Mapping:  # only from ranks
        return {int(key): _as(arguments[1], item) for key, item in _exactly(dict, value).items()}
    items = _exactly(list, value)
    if origin is frozenset or (origin is tuple and arguments[-1] is ...):
        return origin(_as(arguments[0], item) for item in items)
    if origin is tuple:
        return tuple(_as(*pair) for pair in zip(arguments, items, strict=True))
    if kind is RankError:
        name, text, ranks = _as(tuple[str, str, frozenset[int]], items)
        return _ERRORS[name](text, ranks)
    return kind(*(_as(*pair) for pair in zip(_fields_of(kind), items, strict=True)))


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} stands in the place of a {kind.__name__}")
    return value
