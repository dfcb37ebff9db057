"""From a failed wait and the ranks' reports to an error that names the ranks at fault. All ranks are the job's."""

from collections.abc import Collection, Iterator, Mapping

from allsum.collectives.health.history import Entry
from allsum.collectives.health.recorder import Activity, Report
from allsum.collectives.health.wording import mismatch, name_ranks, tabulate
from allsum.errors import MismatchError, RankError, RankLostError, RankTimeoutError

Chain = Mapping[int, Activity]

_WHERE = {"ipc": " on the GPU", "host": " on the GPU", "shm": " on the CPU"}
_MOST_SHOWN = 64  # ranks in the table of a timeout, beside those at fault


def follow(awaited: Collection[int], chain: Chain) -> Iterator[tuple[int, Activity]]:
    """Each rank that a wait depends on, the nearest first."""
    order, seen = sorted(awaited), set(awaited)
    for rank in order:
        yield rank, (activity := chain.get(rank, Activity("")))
        order += sorted(activity.waiting_for - seen)
        seen |= activity.waiting_for


def inherited(cause: RankError, stopped: int, rank: int, call: Entry | None) -> RankError:
    """A rank that has stopped at an error is not at fault itself."""
    text = str(cause)
    if stopped not in cause.world_ranks:
        text += f"\nRank {rank} needed rank {stopped}{_within(call)}, which had stopped at that error."
    return type(cause)(text, cause.world_ranks)


def lost(reports: Mapping[int, Report], rank: int, call: Entry | None) -> RankError:
    """`reports` are the last of the ranks that have gone."""
    causes = {peer: report.chain[peer].cause if peer in report.chain else None for peer, report in reports.items()}
    if not (at_fault := {peer for peer, cause in causes.items() if not cause}):
        stopped, cause = min(causes.items())
        assert cause
        return inherited(cause, stopped, rank, call)
    closed = {peer for peer in at_fault if reports[peer].closed}
    fates = [f"{name_ranks(at_fault - closed)} exited or died"] if at_fault - closed else []
    fates += [f"{name_ranks(closed)} closed the communicator"] if closed else []
    when = f"while rank {rank} waited{_within(call)}" if call else "during start-up"
    return RankLostError(f"{' and '.join(fates)} {when}", at_fault)


def deadlock_with_shrink(awaited: Collection[int], chain: Chain, rank: int, call: Entry | None) -> RankError | None:
    """A rank that waits in `shrink` for this one will not come."""
    for peer, activity in follow(awaited, chain):
        if activity.shrinking and activity.cause and rank in activity.waiting_for:
            return inherited(activity.cause, peer, rank, call)
    return None


def timed_out(awaited: Collection[int], chain: Chain, seconds: float, rank: int, call: Entry | None) -> RankError:
    """Blame the ends of the chain, and not the ranks that only wait themselves."""
    if call is None:
        who = name_ranks(awaited) if awaited else "some ranks, which the engine does not name,"
        return RankTimeoutError(f"{who} did not start within {seconds:g} s", awaited)
    # A rank in `shrink` has stopped at its cause. Those that it waits for have only yet to hear of that.
    stopped = {peer: each._replace(waiting_for=frozenset()) for peer, each in chain.items() if each.shrinking}
    reached = follow(awaited, {**chain, **stopped})
    ends = {peer: activity for peer, activity in reached if not activity.waiting_for and peer != rank}
    known = {peer: activity for peer, activity in ends.items() if peer in chain}
    at_fault = {peer for peer, activity in known.items() if not activity.cause}
    for peer, activity in () if at_fault else known.items():
        assert activity.cause
        return inherited(activity.cause, peer, rank, call)
    at_fault = at_fault or set(ends or awaited)
    shown = sorted({*sorted(chain)[:_MOST_SHOWN], rank, *at_fault} & set(chain))
    table = tabulate({peer: chain[peer].text for peer in shown})
    return RankTimeoutError(f"{name_ranks(at_fault)} did not arrive within {seconds:g} s\n{table}", at_fault)


def disagreement(reports: Mapping[int, Report], quorum: int, leave_to_gpus: bool = False) -> MismatchError | None:
    """The first call that at least `quorum` ranks remember, and not alike.

    No kernel can notice a barrier against an all-reduce, since the two calls share no memory. With `leave_to_gpus`,
    calls that are all on GPUs do not count: their kernels will come to them, and can name the part of a container.
    """
    if not all(report.history_is_exact for report in reports.values()):
        return None
    calls: dict[int, dict[int, Entry]] = {}
    for rank, report in reports.items():
        for entry in report.history:
            if entry.number:
                calls.setdefault(entry.number, {})[rank] = entry
    for number, entries in sorted(calls.items()):
        if len(entries) >= quorum and len(set(entries.values())) > 1:
            if leave_to_gpus and all(entry.is_on_gpu for entry in entries.values()):
                return None
            placed = len({entry.transport for entry in entries.values()}) > 1
            texts = {rank: entry.text + _WHERE.get(entry.transport, "") * placed for rank, entry in entries.items()}
            return mismatch(texts, f"call {number}")
    return None


def absent(report: Report, gone: bool) -> Activity:
    last = f", last seen at {report.history[-1]}" if report.history else ""
    return Activity(("gone" if gone else "not responding") + last, is_absent=True)


def _within(call: Entry | None) -> str:
    return f" in {call}" if call else ""
