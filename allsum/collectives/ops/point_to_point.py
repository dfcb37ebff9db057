"""`send`, `recv`, `sendrecv` and `exchange`."""

import dataclasses
import itertools
from collections.abc import Iterable

from allsum.collectives.algorithms.exchange import MOST_TRANSFERS
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import Transfer
from allsum.runtime.arrays import Array, require_output, view
from allsum.runtime.layout import overlaps

Pairs = Iterable[tuple[Array, int]]

_SHOWN_TRANSFERS = 4


def plan(
    cache: PlanCache,
    arrays: tuple[Array, ...],
    access: tuple[int, ...],
    destinations: tuple[int, ...],
    sources: tuple[int, ...],
    listed: bool = False,
) -> Plan:
    """The arrays to send come first. `listed` is for `exchange`, which returns nothing."""
    if not arrays:
        cache.state.check()
        return Plan("staged", "shm", collective=False, run=lambda stream: cache.state.check())
    if len(arrays) > MOST_TRANSFERS:
        raise ValueError(f"sends and recvs hold {len(arrays)} arrays; the limit is {MOST_TRANSFERS}")
    names = [(f"sends[{i}]", f"the rank of sends[{i}]") if listed else ("x", "dst") for i in range(len(destinations))]
    names += [(f"recvs[{i}]", f"the rank of recvs[{i}]") if listed else ("out", "src") for i in range(len(sources))]
    transfers: list[Transfer] = []
    for array, peer, (name, rank_name) in zip(arrays, destinations + sources, names, strict=True):
        transfer = Transfer(view(array, name), cache.world.peer(peer, rank_name), len(transfers) < len(destinations))
        if not transfer.sending:
            layout = transfer.array[1]
            require_output(layout, name, layout.shape, layout.dtype, layout.gpu)
        transfers.append(transfer)

    def describe(transfer: Transfer) -> str:
        verb = "send to" if transfer.sending else "recv from"
        return f"{verb} rank {cache.state.members[transfer.peer]}, {transfer.signature.data}"

    for first, second in itertools.combinations(transfers, 2):
        if first.array[1].gpu != second.array[1].gpu:
            raise ValueError(f"arrays are on {first.array[1].device} and {second.array[1].device}; expected one device")
        if not (first.sending and second.sending) and overlaps(*first.array, *second.array):
            both = f"{describe(first)}; {describe(second)}"
            raise ValueError(f"two arrays overlap ({both}); a received array needs memory of its own")

    prepared = cache.transport_for(transfers[0].array[1], names[0][0]).exchange(transfers)
    more = f"; and {len(transfers) - _SHOWN_TRANSFERS} more" if len(transfers) > _SHOWN_TRANSFERS else ""
    # On the host, each peer and direction is a resource of its own, so threads may use different ones side by side.
    own = tuple({1 + 2 * transfer.peer + transfer.sending for transfer in transfers})
    return dataclasses.replace(
        prepared,
        description="; ".join(map(describe, transfers[:_SHOWN_TRANSFERS])) + more,
        resources=prepared.resources if prepared.current_stream else own,
        outputs=() if listed else tuple(range(len(destinations), len(arrays))),
    )


def unzip(pairs: Pairs, name: str) -> tuple[list[Array], tuple[int, ...]]:
    arrays, ranks = [], []
    for index, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name}[{index}] is a {type(pair).__name__}; expected a pair (array, rank)")
        arrays.append(pair[0])
        ranks.append(pair[1])
    return arrays, tuple(ranks)
