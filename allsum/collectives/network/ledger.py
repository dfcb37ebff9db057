"""Counts of the messages that a rank has enqueued on its GPU. Its reports carry them, and so show who is late."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from allsum.collectives.requests import Transfer


class Counts(NamedTuple):
    sent: int = 0
    received: int = 0


class Ledger:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.own: dict[int, Counts] = {}  # by peer
        self._theirs: dict[int, Counts] = {}  # with this rank, as each last said

    def note(self, transfers: Iterable[Transfer]) -> None:
        for _, peer, sending in transfers:
            if peer != self._rank:
                sent, received = self.own.get(peer, Counts())
                self.own[peer] = Counts(sent + sending, received + (not sending))

    def hear(self, peer: int, counts: Mapping[int, Counts]) -> None:
        self._theirs[peer] = counts.get(self._rank, Counts())

    def late_receivers(self) -> set[int]:
        return {peer for peer, own in self.own.copy().items() if self._theirs.get(peer, Counts()).received < own.sent}

    def late_senders(self) -> set[int]:
        return {peer for peer, own in self.own.copy().items() if self._theirs.get(peer, Counts()).sent < own.received}
