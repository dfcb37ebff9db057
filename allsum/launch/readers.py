"""The values of flags.

A reader turns a flag's text into its value, or raises a ValueError that says what it expected. One that sets several
fields of `Options` returns them as `Fields`.
"""

import math
import os
import re
import signal
from collections.abc import Callable
from typing import Any

from allsum.launch.binding import BINDINGS, EXCLUSIVE, UNITS
from allsum.launch.launchers import MOST_RANKS, MOST_RANKS_ON_A_MACHINE
from allsum.launch.logs import EVERY_RANK
from allsum.launch.options import MpirunFlag

Fields = dict[str, Any]

NUMA_BINDINGS = {"node": "numa", "socket": "socket", "exclusive": EXCLUSIVE, "core-complex": "l3cache"}
_MAPPING_MODIFIERS: dict[str, Fields] = {
    "oversubscribe": {"oversubscribe": True},
    "nooversubscribe": {"oversubscribe": False},
    "nolocal": {"no_local": True},
    "hwtcpus": {"use_hwthreads": True},
    "corecpus": {"use_hwthreads": False},
    "inherit": {},  # these two are about jobs that ranks spawn
    "noinherit": {},
}
_TRUTHS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"\s*\d{1,18}\s*", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least}" + (f" to {most}" if most < math.inf else " up"))
        return int(text)

    return read


count = whole_number(1, MOST_RANKS)
local_count = whole_number(1, MOST_RANKS_ON_A_MACHINE)
index = whole_number(0)
port = whole_number(0, 65535)


def one_of(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return text

    return read


def only(default: str, advice: str) -> Callable[[str], Fields]:
    """For an option of torchrun's that may only repeat its default, and so ask for nothing."""

    def read(text: str) -> Fields:
        if text != default:
            raise ValueError(f"{default or 'no value'}, as anything else is not supported; {advice}")
        return {}

    return read


def seconds(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d)?", text):
        raise ValueError("a number of seconds")
    return float(text)


def switch(text: str) -> bool:
    if not text.isdecimal():
        raise ValueError("0 or 1")
    return bool(int(text))


def _truth(text: str) -> bool:
    return _TRUTHS[one_of(*_TRUTHS)(text.lower())]


def ranks_per_node(text: str) -> int | str:
    if text in ("gpu", "cpu", "auto"):
        return text
    try:
        return local_count(text)
    except ValueError as expected:
        raise ValueError(f"{expected}, gpu, cpu or auto") from None


def node_count(text: str) -> int:
    least, _, most = text.partition(":")
    if most and most != least:
        raise ValueError("a fixed number of nodes, as elastic ranges are not supported; use torchrun for those")
    return count(least)


def address(text: str) -> str:
    return text.removeprefix("[").removesuffix("]")


def endpoint(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(\[[^]]+\]|[^:\s]+)(?::(\d+))?", text.strip())
    if not match or int(match[2] or 0) > 65535:
        raise ValueError("HOST or HOST:PORT")
    return address(match[1]), None if match[2] is None else int(match[2])


def rendezvous_settings(text: str) -> Fields:
    """Other keys than these tune a meeting that goes on while the job runs, or mean nothing to torchrun either."""
    fields: Fields = {"least_join_seconds": 0}
    for entry in text.split(","):
        key, _, value = map(str.strip, entry.partition("="))
        if not key or not value:
            raise ValueError("KEY=VALUE,...")
        try:
            match key:
                case "join_timeout":
                    fields["join_seconds"] = whole_number(1)(value)
                case "timeout" | "read_timeout":
                    fields["least_join_seconds"] = max(fields["least_join_seconds"], index(value))
                case "is_host":
                    fields["serves_store"] = _truth(value)
                case "store_type":
                    fields["store_type"] = value.lower()
        except ValueError as expected:
            raise ValueError(f"{key} to be {expected}") from None
    return fields


def streams(text: str) -> tuple[tuple[int, int], ...]:
    if re.fullmatch(r"[0-3]", text):
        pairs = {EVERY_RANK: int(text)}
    elif re.fullmatch(r"\d{1,9}:[0-3](,\d{1,9}:[0-3])*", text):
        pairs = {int(entry[:-2]): int(entry[-1]) for entry in text.split(",")}
    else:
        raise ValueError("0, 1 (stdout), 2 (stderr) or 3 (both), or one for each local rank, as in 0:3,1:2")
    return tuple(pair for pair in pairs.items() if pair[1])


def local_ranks(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(index, text.split(",")))
    except ValueError:
        raise ValueError("local ranks, as in 0,1") from None


def stop_signals(text: str) -> tuple[int, ...]:
    read = one_of("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    names = [read(name.strip()) for name in text.split(",")]
    return tuple(int(signal.Signals[name]) for name in names if name.startswith("SIGUSR"))  # the others always do


def export(*texts: str) -> Fields:
    """Each text is NAME=VALUE, NAME or PREFIX*."""
    exports, warnings = [], []
    for text in texts:
        name, has_value, value = text.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*" + ("" if has_value else r"\*?"), name, re.ASCII):
            raise ValueError("NAME or NAME=VALUE")
        if name.endswith("*"):
            exports += [pair for pair in os.environ.items() if pair[0].startswith(name[:-1])]
        elif has_value or name in os.environ:
            exports.append((name, value if has_value else os.environ[name]))
        else:
            warnings.append(f"{name} is not set, so it is not passed on")
    return {"exports": tuple(exports), "warnings": tuple(warnings)}


def binding(text: str) -> Fields:
    # These qualifiers of Open MPI's ask for what always holds here. The count is MPICH's.
    unit, _, width = re.sub(r"[:,](overload-allowed|overload|if-supported|ordered)", "", text.lower()).partition(":")
    if unit not in BINDINGS or (width and not width.isdecimal()):
        raise ValueError(f"one of {', '.join(BINDINGS)}")
    return {"bind_to": unit} | ({"units_per_rank": local_count(width)} if width else {})


def numa_binding(text: str) -> str:
    return NUMA_BINDINGS[one_of(*NUMA_BINDINGS)(text)]


def mapping(text: str) -> Fields:
    policy, *modifiers = re.split(r"[:,]", text.lower())
    fields: Fields = {}
    if policy == "ppr" and len(modifiers) >= 2 and modifiers[1] in ("node", *UNITS):
        ranks, unit, *modifiers = modifiers
        is_node = unit == "node"
        fields = {"ranks_per_node" if is_node else "ranks_per_unit": local_count(ranks)}
        policy = "slot" if is_node else unit
    if policy not in ("", "slot", "node", *UNITS):
        raise ValueError(f"slot, node, ppr:N:node, UNIT or ppr:N:UNIT, where UNIT is one of {', '.join(UNITS)}")
    for modifier in modifiers:
        if modifier.startswith("pe="):
            fields["units_per_rank"] = local_count(modifier.removeprefix("pe="))
        elif modifier in _MAPPING_MODIFIERS:
            fields |= _MAPPING_MODIFIERS[modifier]
        else:
            known = ", ".join(_MAPPING_MODIFIERS).upper()
            raise ValueError(f"PE=N, {known} after the policy, as {modifier.upper()} is not supported")
    return fields | ({"map_by": policy} if policy else {})


def ranking(text: str) -> str:
    return one_of("slot", "node", "fill", *UNITS)(text.lower().removesuffix(":fill"))


def mca_parameter(flag: str) -> Callable[[str, str], Fields]:
    def read(name: str, value: str) -> Fields:
        # These are other spellings of flags that the plan carries out, so mpirun would not act on them.
        match name:
            case "rmaps_base_mapping_policy" | "rmaps_default_mapping_policy":
                return mapping(value)
            case "rmaps_base_ranking_policy" | "rmaps_default_ranking_policy":
                return {"rank_by": ranking(value)}
            case "hwloc_base_binding_policy" | "hwloc_default_binding_policy":
                return binding(value)
            case "rmaps_base_oversubscribe":
                return {"oversubscribe": _truth(value)}
            case "mca_base_env_list":
                return export(*filter(None, value.split(";")))
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise ValueError("NAME VALUE")
        return {"mpirun_flags": (MpirunFlag("Open MPI", (flag, name, value), is_for_remote_hosts=False),)}

    return read
