"""Hostfiles and host lists in the forms of Open MPI and MPICH, and how ranks are dealt out to them."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from allsum.launch.launchers import require_within_limits

# Names reach ssh's command line, so nothing that a shell or ssh would interpret is allowed in them.
_NAME = r"\w[\w.-]*"
_HOST = re.compile(rf"(?:(?P<user>{_NAME})@)?(?P<name>{_NAME})(?::(?P<slots>\d+))?", re.ASCII)
_COMMENT = re.compile(r"#.*|//.*|/\*(?s:.*?)\*/")
_KEYS = {
    **dict.fromkeys(("slots", "count", "cpu"), "slots"),
    **dict.fromkeys(("max_slots", "slots_max", "max_count", "count_max", "max_cpu", "cpu_max"), "max_slots"),
    **dict.fromkeys(("user", "username", "user_name"), "user"),
}


class Host(NamedTuple):
    name: str
    slots: int | None = None  # None: named once, with no count
    max_slots: int | None = None  # a limit that even --oversubscribe keeps
    user: str | None = None

    @property
    def is_local(self) -> bool:
        own = os.uname().nodename.lower()
        return self.name.lower() in ("localhost", "127.0.0.1", own, own.partition(".")[0])

    @property
    def key(self) -> str:
        """Equal for two spellings of one host."""
        return "localhost" if self.is_local else self.name.lower()


def read_hostfile(path: str) -> list[Host]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n") or " ", file.read())
    hosts, excluded = [], set()
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        try:
            if "\N{REPLACEMENT CHARACTER}" in line or "\0" in line:
                raise ValueError("this is not UTF-8 text; save the file as UTF-8")
            if line.startswith("^"):
                excluded.add(_parse_host(line[1:]).key)
            elif line:
                hosts.append(_parse_line(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not (hosts := [host for host in _merge(hosts) if host.key not in excluded]):
        raise ValueError(f"{path} names no host")
    return hosts


def parse_host_lists(lists: Iterable[str]) -> list[Host]:
    """The hosts of one or more `-H a:2,b` flags."""
    try:
        return _merge(_parse_host(entry.strip()) for text in lists for entry in text.rstrip(",").split(","))
    except ValueError as error:
        raise ValueError(f"-H: {error}") from None


def select_hosts(hostfile: Sequence[Host], wanted: Sequence[Host]) -> list[Host]:
    """Beside a hostfile, -H picks from it."""
    known = {host.key: host for host in hostfile}
    if unknown := [host.name for host in wanted if host.key not in known]:
        raise ValueError(f"-H names {', '.join(unknown)}, which the hostfile does not")
    return [known[host.key] if host.slots is None else known[host.key]._replace(slots=host.slots) for host in wanted]


def deal_ranks(
    hosts: Sequence[Host], ranks: int | None, per_host: int | None, oversubscribe: bool, by_node: bool = False
) -> list[int]:
    """How many ranks each host gets.

    Slots fill in order, or with `by_node` one of each host in turn. The rest go round the hosts that can take more.
    """

    def limit(host: Host) -> float:
        if host.slots is not None and not oversubscribe:
            return host.slots
        return math.inf if host.max_slots is None else host.max_slots

    def refuse(wanted: str, slots: float, where: str) -> ValueError:
        advice = "max_slots allows no more" if oversubscribe else "add slots, or pass --oversubscribe"
        return ValueError(f"{wanted}, but {where} only {slots} slot{'' if slots == 1 else 's'}; {advice}")

    if per_host is None:
        shares = [1 if host.slots is None else host.slots for host in hosts]
    else:
        shares = [per_host if limit(host) else 0 for host in hosts]
        if small := next((host for host in hosts if 0 < limit(host) < per_host), None):
            raise refuse(f"{per_host} ranks were asked for on each host", limit(small), f"{small.name} has")
        if ranks is not None and ranks > sum(shares):
            raise ValueError(f"-n is {ranks}, but {per_host} on each machine makes only {sum(shares)}")
    left = ranks or sum(shares) or 1
    require_within_limits(left, len(hosts))
    if left > (slots := sum(map(limit, hosts))):
        raise refuse(f"{left} ranks were asked for", slots, "the hosts have")
    counts = []
    for share in shares:
        counts.append(0 if by_node else min(share, left))
        left -= counts[-1]
    for limits in (shares, list(map(limit, hosts))):
        while left and (open_hosts := [index for index, most in enumerate(limits) if counts[index] < most][:left]):
            for index in open_hosts:
                counts[index] += 1
            left -= len(open_hosts)
    require_within_limits(max(counts), machines=1)
    return counts


def _parse_host(text: str) -> Host:
    if not (match := _HOST.fullmatch(text)):
        raise ValueError(f"{text!r} is not a host; expected HOST, HOST:SLOTS or USER@HOST")
    return Host(match["name"], slots=int(match["slots"]) if match["slots"] else None, user=match["user"])


def _parse_line(line: str) -> Host:
    first, *settings = re.sub(r"\s*([=:])\s*", r"\1", line).split()
    host = _parse_host(first)
    for setting in settings:
        key, _, value = setting.partition("=")
        field = _KEYS.get(key.lower().replace("-", "_"))
        if field is None:
            raise ValueError(f"{setting!r} is not supported after a host; expected slots=N, max_slots=N or user=NAME")
        if getattr(host, field) is not None:
            raise ValueError(f"{field} is given twice")
        if not re.fullmatch(_NAME if field == "user" else r"\d+", value, re.ASCII):
            raise ValueError(f"{key} is {value!r}; expected {'a user name' if field == 'user' else 'a whole number'}")
        host = host._replace(**{field: value if field == "user" else int(value)})  # type: ignore[arg-type]
    if host.slots is None:
        return host._replace(slots=host.max_slots)
    if host.max_slots is not None and host.max_slots < host.slots:
        raise ValueError(f"max_slots is {host.max_slots}, which is less than the {host.slots} slots")
    return host


def _merge(hosts: Iterable[Host]) -> list[Host]:
    """A host that is named again gains slots, and keeps its first position."""
    merged: dict[str, Host] = {}
    for host in hosts:
        if earlier := merged.get(host.key):
            slots = sum(1 if entry.slots is None else entry.slots for entry in (earlier, host))
            limits = [entry.max_slots for entry in (earlier, host) if entry.max_slots is not None]
            host = Host(earlier.name, slots, max(slots, sum(limits)) if limits else None, earlier.user or host.user)
        merged[host.key] = host
    return list(merged.values())
