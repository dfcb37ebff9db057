"""The host's side of gate.cuh: its launches, and the error once a GPU has found that ranks differ."""

import collections
import ctypes
import struct
from collections.abc import Iterator, Sequence

from allsum.collectives.control import plain_data
from allsum.collectives.health.waits import Stopwatch, Wait
from allsum.collectives.memory.gpu import pinned_page
from allsum.collectives.network import staging
from allsum.collectives.network.actions import Tally, Vote
from allsum.collectives.network.claims import Claim, difference
from allsum.collectives.network.control import NetworkControl
from allsum.collectives.network.engines.base import Pending, Tag
from allsum.collectives.network.topology import RADIX
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.errors import RankLostError
from allsum.runtime.devices import Gpu

GATE_BYTES = 128
VOTE, TALLY = staging.source("vote", "gate.cuh"), staging.source("tally", "gate.cuh")

_MOST_ENQUEUED = 2048  # more calls than the driver lets a host enqueue ahead of its GPU
_MOST_CAPTURED = 1 << 16
_HOP_SECONDS = 0.02  # how long the watchdog waits for a hop before it attends to other things


class _Dispute(ctypes.Structure):
    _fields_ = (("call", ctypes.c_uint64), ("digest", ctypes.c_uint8 * 16), ("is_released", ctypes.c_uint64))


class Gate:
    def __init__(self, control: NetworkControl, gpu: Gpu, address: int, local: PeerMemoryTransport | None) -> None:
        """`address` is that of `GATE_BYTES` of zeros on the GPU."""
        self._control, self._state, self._address = control, control.state, address
        self._page = pinned_page(gpu, ctypes.sizeof(_Dispute) + ctypes.sizeof(totals := ctypes.c_uint64 * control.size))
        waited_us = totals.from_address(self._page.address + ctypes.sizeof(_Dispute))
        self._state.wait_counters.append(lambda: {rank: us / 1e6 for rank, us in enumerate(waited_us[:]) if us})
        self._dispute = _Dispute.from_address(self._page.address)
        self._channels = 0, 0, 0
        if local:
            geometry = local.target.geometry
            self._channels = local.workspaces[local.control.rank].address, geometry.channel_bytes, geometry.channels
        self._calls = 0
        self._enqueued = collections.deque[tuple[Claim, int]](maxlen=_MOST_ENQUEUED)  # each with its serial
        self._captured: dict[Claim, int] = {}
        self._hops: Iterator[Pending] | None = None
        self._pending: Pending | None = None
        self._stopwatch = Stopwatch()

    def vote(self, action: Vote, bases: Sequence[int], claim: Claim) -> staging.Task:
        area, offset, nbytes = action.target
        rank = self._control.rank
        parameters = struct.pack("PPQ16sQQ", self._address, bases[area] + offset, nbytes, *claim.summary(rank), rank)
        return staging.Task(VOTE, parameters, 1)

    def tally(self, action: Tally, bases: Sequence[int]) -> staging.Task:
        target, *ballots = (bases[area] + offset for area, offset, _ in (action.target, *action.ballots))
        fields = self._address, self._page.address, *self._channels, target, len(ballots), action.final
        return staging.Task(
            TALLY, struct.pack(f"PPPQQPII{RADIX}P", *fields, *ballots, *[0] * (RADIX - len(ballots))), 1
        )

    def note(self, claim: Claim, is_captured: bool) -> None:
        """Before each call. A kernel can give only its digest."""
        if not is_captured:
            self._enqueued.append((claim, self._state.serial()))
            self._calls += 1
        elif len(self._captured) < _MOST_CAPTURED:
            self._captured[claim] = self._state.serial()
            self._page.keep_until_exit()  # a graph may outlive its communicator

    def settle(self) -> Wait | None:
        """Runs on the watchdog's thread. Every rank's GPU finds a difference, so all watchdogs trade their claims."""
        if not self._dispute.call:
            return None
        if not self._hops:
            self._hops, self._stopwatch = self._trade_claims(), Stopwatch()
        while not self._pending or self._pending.wait(_HOP_SECONDS):
            self._pending = next(self._hops, None)
            if not self._pending:
                return None
        return Wait(frozenset(self._control.group.among(self._pending.awaited())), self._stopwatch.read())

    def release(self) -> None:
        self._dispute.is_released = 1

    def close(self) -> None:
        self._dispute = _Dispute()
        del self._page

    def _trade_claims(self) -> Iterator[Pending]:
        state, (claim, serial) = self._state, self._disputed()
        entry, payloads = None if self._captured else state.entry_for(serial), list[bytes]()
        yield from self._control.gather(plain_data.encode(claim), payloads, Tag.DISPUTE)
        where = f"call {entry.number}" if entry else "a call or a replay on the GPU"
        error = difference(state.members, self._control.read(payloads, Claim), where)
        state.set_error(error or RankLostError(f"a message of {where} arrived damaged"), serial)

    def _disputed(self) -> tuple[Claim, int]:
        """Without replays, the GPU counts calls as the host does."""
        digest, enqueued = bytes(self._dispute.digest), list(self._enqueued)
        later = 0 if self._captured else self._calls - self._dispute.call
        for claim, serial in (*reversed(enqueued[: len(enqueued) - later]), *list(self._captured.items())):
            if claim.summary(self._control.rank)[0] == digest:
                return claim, serial
        return Claim(f"a call with digest {digest.hex()}"), 0
