"""From the status files of a machine's ranks to what `allsum status` says of each job."""

import collections
import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from allsum.collectives.control import plain_data
from allsum.collectives.health import status_file
from allsum.collectives.health.status_file import Doing, Found, Snapshot
from allsum.collectives.health.stragglers import find_straggling
from allsum.collectives.health.wording import name_ranks
from allsum.launch.processes import find_process

_FRESH_SECONDS = 1.5  # a watchdog renews its file ten times a second
_HELD_UP_SECONDS = 0.5  # a shorter wait is part of any job


class RankStatus(NamedTuple):
    rank: int
    pid: int | None  # None for a rank that is known only from those that wait for it
    state: str  # "running", "waiting", "failed", "stopped", "not responding" or "absent"
    seconds: float
    text: str
    source: str
    waiting_for: list[int]
    error: str


class JobStatus(NamedTuple):
    command: list[str]
    size: int
    ranks: list[RankStatus]
    holding_up: list[int]
    verdict: str


def read_jobs(files: Iterable[Found]) -> tuple[list[JobStatus], list[int]]:
    """The jobs, and the processes whose files this version of allsum cannot read."""
    jobs, unread = collections.defaultdict[str, list[tuple[int, Snapshot]]](list), []
    for pid, version, payload in files:
        snapshot = None
        with contextlib.suppress(plain_data.DamagedMessage):
            snapshot = plain_data.decode(payload, Snapshot) if version == str(status_file.VERSION) else None
        if snapshot and snapshot.rank in snapshot.chain:
            jobs[snapshot.job].append((pid, snapshot))
        else:
            unread.append(pid)
    return [_job(snapshots) for snapshots in sorted(jobs.values(), key=lambda each: each[0][0])], unread


def _job(snapshots: list[tuple[int, Snapshot]]) -> JobStatus:
    own = (_own_word(pid, snapshot) for pid, snapshot in snapshots)
    # In `heal` a rank has two files, and the one that waits tells more.
    ranks = {each.rank: each for each in sorted(own, key=lambda each: bool(each.waiting_for))}
    for _, snapshot in sorted(snapshots, key=lambda each: -each[1].posted_at):
        for rank, doing in snapshot.chain.items():
            ranks.setdefault(rank, _status(rank, None, "absent" if doing.is_absent else _state(doing), doing))
    for rank in {rank for each in ranks.values() for rank in each.waiting_for} - ranks.keys():
        ranks[rank] = RankStatus(rank, None, "absent", 0.0, "yet to come", "", [], "")
    holding_up, verdict = _verdict(ranks)
    waiting = {snapshot.rank: snapshot.waiting for _, snapshot in snapshots if snapshot.waiting}
    if not verdict and (straggling := find_straggling(waiting)):
        holding_up, verdict = straggling.ranks, str(straggling)
    process, size = find_process(snapshots[0][0]), max(snapshot.size for _, snapshot in snapshots)
    command = process.command() if process else []
    return JobStatus(command, size, sorted(ranks.values()), holding_up, verdict or "no rank holds the job up")


def _own_word(pid: int, snapshot: Snapshot) -> RankStatus:
    doing, age_seconds = snapshot.chain[snapshot.rank], time.monotonic() - snapshot.posted_at
    process = find_process(pid)
    if (is_stopped := bool(process and process.is_stopped)) or age_seconds > _FRESH_SECONDS:
        last = doing._replace(text=f"last seen: {doing.text}", seconds=age_seconds, waiting_for=())
        return _status(snapshot.rank, pid, "stopped" if is_stopped else "not responding", last)
    return _status(snapshot.rank, pid, _state(doing), doing._replace(seconds=doing.seconds + age_seconds))


def _state(doing: Doing) -> str:
    return "waiting" if doing.waiting_for else "failed" if doing.error else "running"


def _status(rank: int, pid: int | None, state: str, doing: Doing) -> RankStatus:
    return RankStatus(rank, pid, state, doing.seconds, doing.text, doing.site, list(doing.waiting_for), doing.error)


def _verdict(ranks: Mapping[int, RankStatus]) -> tuple[list[int], str]:
    """Follow the long waits to their ends."""
    reached = [rank for rank, each in ranks.items() if each.waiting_for and each.seconds > _HELD_UP_SECONDS]
    if not reached:
        if all(each.state == "stopped" for each in ranks.values() if each.pid):
            return [], "the job is suspended"
        if stopped := sorted(rank for rank, each in ranks.items() if each.state == "stopped"):
            return stopped, f"{name_ranks(stopped)} {'is' if len(stopped) == 1 else 'are'} stopped"
        return [], next((f"the job has failed with {each.error}" for each in ranks.values() if each.error), "")
    for rank in reached:
        reached += (peer for peer in ranks[rank].waiting_for if peer not in reached)
    if not (ends := sorted(rank for rank in reached if not ranks[rank].waiting_for)):
        circle = [min(reached)]
        while circle.count(circle[-1]) == 1:
            circle.append(ranks[circle[-1]].waiting_for[0])
        circle = circle[circle.index(circle[-1]) :]
        return sorted(circle[1:]), "deadlock: rank " + " waits for ".join(map(str, circle))
    # A rank that has stopped at an error is not at fault itself.
    ends = [rank for rank in ends if ranks[rank].state != "failed"] or ends
    first, verb = ranks[ends[0]], "holds" if len(ends) == 1 else "hold"
    which = "it" if len(ends) == 1 else f"rank {first.rank}"
    return ends, f"{name_ranks(ends)} {verb} the job up: {which} {_reason(first)}"


def _reason(status: RankStatus) -> str:
    if status.state == "running":
        return status.text + f" at {status.source}, {status.seconds:.0f} s ago" * bool(status.source)
    if status.state == "failed":
        return f"failed with {status.error}"
    return f"is {status.text if status.state == 'absent' else status.state}"
