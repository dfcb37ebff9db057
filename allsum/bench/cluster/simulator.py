"""Run the actions of `collectives.network.schedule` on a model of the links, and time a ring and a tree on it too.

Each GPU has a link to its machine's switch and a network card, which both send and receive at once. Neither the switch
nor the network is ever congested. A transfer leaves after the others of its link, and then takes the link's latency.
A GPU runs its kernels one at a time, and NCCL's beside them.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allsum.collectives.network.actions import Action, Copy, Fold, Hop, Leg, Wait


class Link(NamedTuple):
    bytes_per_second: float
    latency_seconds: float


class Model(NamedTuple):
    """The latencies are those that NCCL's own tuning assumes for a hop of a tree in its LL128 protocol."""

    machine: Link = Link(150e9, 1.25e-6)
    network: Link = Link(40e9, 8.5e-6)
    transfer_seconds: float = 0.5e-6  # for which each transfer holds a network card, beside its bytes
    launch_seconds: float = 2.5e-6  # from one kernel to the next
    memory_bytes_per_second: float = 2.5e12

    def sending_seconds(self, nbytes: float, crosses: bool) -> float:
        if crosses:
            return self.transfer_seconds + nbytes / self.network.bytes_per_second
        return nbytes / self.machine.bytes_per_second


@dataclass
class _Rank:
    actions: Iterator[Action]
    now: float = 0.0  # when its latest kernel ends
    engine_free_at: float = 0.0


class Outcome(NamedTuple):
    seconds: float
    network_bytes: Mapping[int, int]  # out of each rank
    network_transfers: Mapping[int, int]


Observer = Callable[[int, Action], object]


def simulate(
    programs: Mapping[int, Iterable[Action]], machines: Sequence[object], model: Model, observe: Observer | None = None
) -> Outcome:
    """`programs` has the actions of every rank. Or it has one rank's, if all ranks' are alike but for their peers.

    `observe` sees each action, and every rank's nth hop before any action that follows one.
    """
    ranks = {rank: _Rank(iter(actions)) for rank, actions in programs.items()}
    sent_bytes, transfers = collections.Counter[int](), collections.Counter[int]()
    while hops := {rank: hop for rank, each in ranks.items() if (hop := _run_to_hop(rank, each, model, observe))}:
        arrivals: dict[tuple[int, int], float] = {}
        ends: dict[int, float] = {}
        for rank, hop in hops.items():
            start = ranks[rank].now + model.launch_seconds
            free_at = {False: start, True: start}
            for peer, region in _in_turn(hop.sends, rank, len(machines)):
                crosses = machines[peer] != machines[rank]
                free_at[crosses] += model.sending_seconds(region.nbytes, crosses)
                link = model.network if crosses else model.machine
                arrivals[rank, peer] = free_at[crosses] + link.latency_seconds
                sent_bytes[rank] += region.nbytes * crosses
                transfers[rank] += crosses
            ends[rank] = max(*free_at.values(), start + _receiving_seconds(hop.recvs, rank, machines, model))
        for rank, hop in hops.items():
            if hop.sends or hop.recvs:
                awaited = arrivals.values() if len(ranks) == 1 else [arrivals[peer, rank] for peer, _ in hop.recvs]
                end, state = max([ends[rank], *awaited]), ranks[rank]
                if hop.by_engine:
                    state.engine_free_at = end
                else:
                    state.now = end
    return Outcome(max(each.now for each in ranks.values()), sent_bytes, transfers)


def ring_seconds(machines: int, each: int, nbytes: int, model: Model) -> float:
    """One kernel, with a ring through each network card, so that all links are always busy. Its sums cost nothing."""
    size = machines * each
    hops, crossing = 2 * (size - 1), 1 / each
    latency = hops * (crossing * model.network.latency_seconds + (1 - crossing) * model.machine.latency_seconds)
    piece_bytes, shares = nbytes / size, {True: crossing, False: 1 - crossing}
    step = max(model.sending_seconds(piece_bytes * share, crosses) for crosses, share in shares.items())
    lone_piece = sum(share * model.sending_seconds(piece_bytes / each, crosses) for crosses, share in shares.items())
    return model.launch_seconds + max(latency + hops * lone_piece, hops * step)


def tree_seconds(machines: int, each: int, nbytes: int, model: Model) -> float:
    """One kernel, with a chain through the machine and a double binary tree for each network card, as in NCCL.

    The message goes up and down in whichever number of chunks is fastest. Its sums cost nothing.
    """
    depth = math.ceil(math.log2(machines))
    latency = 2 * (depth * model.network.latency_seconds + (each - 1) * model.machine.latency_seconds)
    sends = min(2 * (machines - 1), 4)  # of each card for a chunk: up both trees, and down to two children

    def in_chunks(count: int) -> float:
        chunk_bytes = nbytes / count / (2 * each)
        across, within = (model.sending_seconds(chunk_bytes, crosses) for crosses in (True, False))
        on_the_busiest_link = max(sends * across, 4 * (each - 1) * within)
        return max(2 * (depth * across + (each - 1) * within), on_the_busiest_link) + (count - 1) * on_the_busiest_link

    return model.launch_seconds + latency + min(in_chunks(1 << power) for power in range(16))


def _run_to_hop(rank: int, state: _Rank, model: Model, observe: Observer | None) -> Hop | None:
    for action in state.actions:
        if observe:
            observe(rank, action)
        if isinstance(action, Hop):
            return action
        if isinstance(action, Wait):
            state.now = max(state.now, state.engine_free_at)
        elif not isinstance(action, Copy) or action.pieces:
            state.now += model.launch_seconds + _bytes_touched(action) / model.memory_bytes_per_second
    return None


def _bytes_touched(action: Action) -> int:
    if isinstance(action, Fold):
        return sum(region.nbytes for region in (*action.operands, action.target))
    return 2 * sum(piece.span.nbytes for piece in action.pieces) if isinstance(action, Copy) else 0


def _in_turn(legs: Iterable[Leg], rank: int, size: int) -> list[Leg]:
    """Each rank starts with the next one, as in NCCL, so that not all send to the same at once."""
    return sorted(legs, key=lambda leg: (leg.peer - rank) % size)


def _receiving_seconds(legs: Sequence[Leg], rank: int, machines: Sequence[object], model: Model) -> float:
    seconds = {False: 0.0, True: 0.0}
    for peer, region in legs:
        crosses = machines[peer] != machines[rank]
        seconds[crosses] += model.sending_seconds(region.nbytes, crosses)
    return max(seconds.values())
