"""How point-to-point messages travel through NCCL, which has no tags and needs both ends to know each length.

A message is an envelope and then, unless it fits in there, a body. The receiver's GPU checks the envelope before NCCL
is given the body, so no host waits for another. An envelope is as long as a transfer of the opening, so a message that
meets a collective is found too.

NCCL reads a sender's array where it is. It never writes a receiver's, since its kernels run on after a mismatch.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.algorithms.selection import LINE_BYTES
from allsum.collectives.network.engines.nccl import Transfers
from allsum.collectives.network.opening import BALLOT_BYTES, EXACT_ROOM_BYTES
from allsum.collectives.requests import Transfer

ENVELOPE_BYTES = BALLOT_BYTES + EXACT_ROOM_BYTES


class Parcel(NamedTuple):
    transfer: Transfer
    signature: tuple[int, int]
    envelope: int  # its address
    contents: int | None  # where NCCL finds or leaves the array's bytes. None, if the scratch has no room for them

    @property
    def has_body(self) -> bool:
        return self.transfer.array[1].nbytes > EXACT_ROOM_BYTES

    @property
    def is_copied(self) -> bool:
        return self.contents != self.transfer.array[0]


class Group(NamedTuple):
    """One call of NCCL's."""

    sends: Transfers
    recvs: Transfers
    announced: list[Parcel]  # their envelopes have then arrived
    delivered: list[Parcel]  # and their contents


def place(transfers: Sequence[Transfer], scratch: int, scratch_bytes: int, in_graph: bool) -> Iterator[Parcel]:
    """In a graph NCCL registers what memory it can, and then needs that of both ends. So those use the same kind."""
    free = round_up(len(transfers) * ENVELOPE_BYTES, LINE_BYTES)
    for index, transfer in enumerate(transfers):
        (address, layout), envelope = transfer.array, scratch + index * ENVELOPE_BYTES
        contents = None
        if layout.nbytes <= EXACT_ROOM_BYTES:
            contents = envelope + BALLOT_BYTES
        elif transfer.sending and layout.contiguous and not in_graph:
            contents = address
        elif free + layout.nbytes <= scratch_bytes:
            contents, free = scratch + free, free + round_up(layout.nbytes, LINE_BYTES)
        yield Parcel(transfer, transfer.signature.encode(), envelope, contents)


def groups(parcels: Sequence[Parcel]) -> Iterator[Group]:
    """The nth envelope of each peer and direction goes with the bodies before it. A group ends at one to check."""
    queues: dict[tuple[int, bool], list[Parcel]] = {}
    for parcel in parcels:
        queues.setdefault((parcel.transfer.peer, parcel.transfer.sending), []).append(parcel)
    turns = [list(filter(None, turn)) for turn in itertools.zip_longest(*queues.values())]
    legs: dict[bool, list[tuple[int, int, int]]] = {True: [], False: []}
    for earlier, turn in itertools.pairwise([[], *turns, []]):
        bodies = [parcel for parcel in earlier if parcel.has_body]
        for (array, peer, sending), _, _, contents in bodies:
            assert contents
            legs[sending].append((contents, array[1].nbytes, peer))
        for (_, peer, sending), _, envelope, _ in turn:
            legs[sending].append((envelope, ENVELOPE_BYTES, peer))
        if legs[False] or (legs[True] and not turn):
            announced = [parcel for parcel in turn if not parcel.transfer.sending]
            delivered = [parcel for parcel in bodies if not parcel.transfer.sending]
            yield Group(legs[True], legs[False], announced, delivered + [p for p in announced if not p.has_body])
            legs = {True: [], False: []}
