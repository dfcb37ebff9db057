"""How errors name ranks and set their calls side by side. All ranks here are the job's."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from allsum.errors import MismatchError, RankError, RankLostError


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(map(str, ordered))}"


def _group(texts: Mapping[int, str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for rank, text in texts.items():
        groups.setdefault(text, []).append(rank)
    return groups


def tabulate(texts: Mapping[int, str]) -> str:
    """One indented line for each distinct text, with the ranks that it belongs to."""
    labelled = {text: name_ranks(ranks) + ":" for text, ranks in _group(texts).items()}
    width = max(map(len, labelled.values()))
    return "\n".join(f"  {label:<{width}} {text}" for text, label in labelled.items())


def minority(texts: Mapping[int, str]) -> set[int]:
    """All but the largest group of ranks that agree. In a tie, the group that comes first is right."""
    majority = max(_group(texts).values(), key=len)
    return set(texts) - set(majority)


def mismatch(
    calls: Mapping[int, str], where: str, remedy: str = "Every rank must make the same calls in the same order."
) -> MismatchError:
    return MismatchError(f"ranks disagree in {where}\n{tabulate(calls)}\n{remedy}", minority(calls))


def claimed_twice(ranks: Collection[int]) -> MismatchError:
    return MismatchError(
        f"two processes claim to be {name_ranks(ranks)} of one job. Give each process a rank of its own, and each job "
        "a MASTER_PORT of its own",
        ranks,
    )


def pair_mismatch(sender: int, sent: str, receiver: int, expected: str) -> MismatchError:
    return MismatchError(f"rank {sender} sends {sent} to rank {receiver}, which expects {expected}", {sender, receiver})


def counts_mismatch(sender: int, sent_bytes: int, receiver: int, expected_bytes: int) -> MismatchError:
    return pair_mismatch(sender, f"{sent_bytes} bytes in all_to_all", receiver, f"{expected_bytes} bytes")


def bad_expert(rank: int, expert: int, experts: int) -> MismatchError:
    expected = f"expected 0 to {experts - 1}, or -1 for no expert"
    return MismatchError(f"expert_ids of rank {rank} holds {expert}; {expected}", [rank])


def damaged(sender: int, receiver: int, reason: object) -> RankLostError:
    return RankLostError(f"a message from rank {sender} to rank {receiver} arrived damaged ({reason})", [sender])


def for_members(error: RankError, members: Sequence[int], addition: str = "") -> RankError:
    """A new error to raise from a communicator of these ranks of the job."""
    at_fault = set(error.world_ranks)
    return type(error)(f"{error}{addition}", (i for i, rank in enumerate(members) if rank in at_fault), at_fault)
