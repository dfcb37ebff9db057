"""The options of attention that are not arrays."""

import dataclasses
import functools
import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from allsum.kernels.operands import AT_LEAST_ONE, Range

MOST_TOKENS = 1 << 29  # a position plus a length plus a window stays within 32 bits

Window: TypeAlias = tuple[int | None, int | None]

BLOCK_SIZE = Range("a power of two from 8 to 256", lambda size: size in (8, 16, 32, 64, 128, 256), whole=True)
_RANGES = {
    "num_heads": AT_LEAST_ONE,
    "head_dim": AT_LEAST_ONE,
    "block_size_q": BLOCK_SIZE,
    "block_size_kv": BLOCK_SIZE,
    "softmax_scale": Range("a finite number", math.isfinite),
    "softcap": Range("a positive finite number, or None for no cap", lambda cap: 0 < cap < math.inf),
}
_PROBABILITY = Range("a probability of at least 0 and below 1", lambda chance: 0 <= chance < 1)
_WINDOW_SIDE = Range("a number of keys of at least 0, or None for an open side", lambda keys: keys >= 0, whole=True)


@dataclass(frozen=True)
class FlashAttentionConfig:
    """Options for the attention functions, whose keywords override its fields.

    `num_heads` and `head_dim` are checked against `q`. Block sizes pick the nearest tile that a kernel has.
    `causal=True` aligns the last query with the last key, and `"top_left"` the first ones. `window=(left, right)`
    keeps that many keys on each side of the aligned one. `softmax_scale` defaults to `dim ** -0.5`.
    `float8_products` lets a GPU multiply float8_e4m3fn inputs as they are, which is faster and less accurate.
    With `invariant`, a query's bits depend only on itself and on the keys and values that it sees, at their positions.
    """

    num_heads: int | None = None
    head_dim: int | None = None
    _: KW_ONLY
    block_size_q: int | None = None
    block_size_kv: int | None = None
    causal: bool | Literal["top_left", "bottom_right"] = False
    softmax_scale: float | None = None
    window: Window | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    float8_products: bool = False
    invariant: bool = False

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        for name, allowed in _RANGES.items():
            if getattr(self, name) is not None:
                store(name, allowed.number(getattr(self, name), name))
        store("dropout_p", _PROBABILITY.number(self.dropout_p, "dropout_p"))
        if self.invariant and self.dropout_p:
            raise ValueError(
                f"invariant is True and dropout_p is {self.dropout_p}; a mask of dropout depends on the batch and heads"
            )
        if self.causal not in (False, True, "top_left", "bottom_right"):
            raise ValueError(f"causal is {self.causal!r}; expected False, True, 'bottom_right' or 'top_left'")
        if self.window is not None:
            if not isinstance(self.window, tuple | list) or len(self.window) != 2:
                raise ValueError(f"window is {self.window!r}; expected a pair (left, right)")
            sides = (None if side is None else _WINDOW_SIDE.number(side, "a side of window") for side in self.window)
            store("window", tuple(sides))


_FIELDS = tuple(field.name for field in dataclasses.fields(FlashAttentionConfig))
_DEFAULT = FlashAttentionConfig()


def resolve_config(config: FlashAttentionConfig | None, options: dict[str, Any]) -> FlashAttentionConfig:
    if config is None:
        config = _DEFAULT
    elif not isinstance(config, FlashAttentionConfig):
        raise TypeError(f"config is {config!r}; expected a FlashAttentionConfig or None")
    if not options:
        return config
    cacheable = all(value is None or isinstance(value, numbers.Number | str | tuple) for value in options.values())
    return (_cached_override if cacheable else _override)(config, **options)


def _override(config: FlashAttentionConfig, /, **options: Any) -> FlashAttentionConfig:
    for name in options:
        if name not in _FIELDS:
            raise TypeError(f"{name} is not an option of this call; the fields of a config are {', '.join(_FIELDS)}")
    return dataclasses.replace(config, **options)


_cached_override = functools.lru_cache(1024, typed=True)(_override)


def band(config: FlashAttentionConfig) -> tuple[int, int]:
    """How many keys a query sees on each side of the aligned one."""
    left, right = (MOST_TOKENS if side is None else min(side, MOST_TOKENS) for side in config.window or (None, None))
    return left, 0 if config.causal else right


def drop_threshold(config: FlashAttentionConfig) -> int:
    """Dropout removes the weights whose 32-bit hash is below this."""
    return int(config.dropout_p * 2**32)
