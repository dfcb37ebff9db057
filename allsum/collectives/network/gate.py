"""The host's side of gate.cuh: its launches, and the error once a GPU has found that ranks differ."""

import collections
import ctypes
import hashlib
import struct
from collections.abc import Iterator, Sequence

from allsum.collectives.control import plain_data
from allsum.collectives.health.waits import Stopwatch, Wait
from allsum.collectives.health.wording import bad_expert, pair_mismatch
from allsum.collectives.memory.gpu import pinned_page
from allsum.collectives.network import staging
from allsum.collectives.network.actions import Tally, Vote
from allsum.collectives.network.claims import Claim, difference
from allsum.collectives.network.control import NetworkControl
from allsum.collectives.network.engines.base import Chain, Pending, Tag
from allsum.collectives.network.messages import Parcel
from allsum.collectives.network.topology import RADIX
from allsum.collectives.signature import Signature
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.errors import RankLostError
from allsum.runtime.devices import Gpu

GATE_BYTES = 128
VOTE, TALLY, SEAL, CHECK = (staging.source(name, "gate.cuh") for name in ("vote", "tally", "seal", "check"))

_MESSAGE = 2**64 - 1
_ENVELOPES_IN_A_LAUNCH = 16
_MOST_ENQUEUED = 2048  # more calls than the driver lets a host enqueue ahead of its GPU
_MOST_CAPTURED, _MOST_GRAPHS = 1 << 16, 4096
_HOP_SECONDS = 0.02  # how long the watchdog waits for a hop before it attends to other things

_Digest = ctypes.c_uint64 * 2


class _Ballot(ctypes.Structure):
    _fields_ = (
        ("digest", _Digest),
        *((name, ctypes.c_uint64) for name in ("position", "balance", "differs", "has_payload", "least_time")),
    )

    def describe(self) -> str:
        return Signature.decode(*self.digest).data if self.position == _MESSAGE else "a collective"


class _Dispute(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("call", "is_released", "sender")),
        *((name, _Ballot) for name in ("own", "arrived")),
    )


class _StrayId(ctypes.Structure):
    """As in padded_experts.cuh."""

    _fields_ = ("experts", ctypes.c_uint64), ("rank", ctypes.c_uint64), ("id", ctypes.c_int64)


class _NativeGraph:
    """The native calls of a caller's graph. They share one opening, which takes longer than a small call."""

    def __init__(self, digest_address: int, serial: int) -> None:
        self.digest_address, self.serial = digest_address, serial
        self._calls: list[Claim] = []
        self._checksum = hashlib.blake2b(digest_size=8)

    def add(self, claim: Claim) -> None:
        self._calls.append(claim)
        self._checksum.update(claim.call.encode())
        digest = Claim(self._text()).summary(0)[0]
        ctypes.memmove(self.digest_address, digest, len(digest))

    def claim(self) -> Claim:
        return Claim(self._text(), tuple(each.call for each in self._calls))

    def _text(self) -> str:
        if len(self._calls) == 1:
            return self._calls[0].call
        return f"a graph of {len(self._calls)} native calls with checksum {self._checksum.hexdigest()}"


class Gate:
    def __init__(self, control: NetworkControl, gpu: Gpu, address: int, local: PeerMemoryTransport | None) -> None:
        """`address` is that of `GATE_BYTES` of zeros on the GPU."""
        self._control, self._state, self._address = control, control.state, address
        totals = ctypes.c_uint64 * control.size
        stray_at = ctypes.sizeof(_Dispute) + ctypes.sizeof(totals)
        self._digests_at = stray_at + ctypes.sizeof(_StrayId)
        self._page = pinned_page(gpu, self._digests_at + _MOST_GRAPHS * ctypes.sizeof(_Digest))
        self._waited_us = totals.from_address(self._page.address + ctypes.sizeof(_Dispute))
        self._state.wait_counters.append(lambda: {rank: us / 1e6 for rank, us in enumerate(self._waited_us[:]) if us})
        self._dispute = _Dispute.from_address(self._page.address)
        self.stray_id = _StrayId.from_address(self._page.address + stray_at)
        channels = 0, 0, 0
        if local:
            geometry = local.target.geometry
            channels = local.channel_states, geometry.state_bytes, geometry.channels
        self._brake = struct.pack("PPPQQ", address, self._page.address, *channels)
        self._calls = 0
        self._enqueued = collections.deque[tuple[Claim, int]](maxlen=_MOST_ENQUEUED)  # each with its serial
        self._captured: dict[Claim, int] = {}
        self._graphs: dict[int, _NativeGraph] = {}  # by the id of the capture
        self._trade: Chain | None = None
        self._stopwatch = Stopwatch()

    def vote(self, action: Vote, bases: Sequence[int], claim: Claim, later_digest: int = 0) -> staging.Task:
        (area, offset, nbytes), rank = action.target, self._control.rank
        fields = self._address, bases[area] + offset, nbytes, *claim.summary(rank), rank, later_digest
        return staging.Task(VOTE, struct.pack("PPQ16sQQP", *fields), 1)

    def vote_in_graph(self, action: Vote, bases: Sequence[int], claim: Claim, capture: int) -> staging.Task | None:
        """For a native call that is being captured. None, if an earlier one has opened that graph."""
        self.note(claim, is_captured=True)
        if claim.sent or (capture not in self._graphs and len(self._graphs) == _MOST_GRAPHS):
            return self.vote(action, bases, claim)
        if graph := self._graphs.get(capture):
            graph.add(claim)
            return None
        address = self._page.address + self._digests_at + len(self._graphs) * ctypes.sizeof(_Digest)
        (graph := _NativeGraph(address, self._state.serial())).add(claim)
        self._graphs[capture] = graph
        return self.vote(action, bases, claim, address)

    def tally(self, action: Tally, bases: Sequence[int]) -> staging.Task:
        target, *ballots = (bases[area] + offset for area, offset, _ in (action.target, *action.ballots))
        fields = target, len(ballots), action.final, *ballots, *[0] * (RADIX - len(ballots))
        return staging.Task(TALLY, self._brake + struct.pack(f"PII{RADIX}P", *fields), 1)

    def envelopes(self, parcels: Sequence[Parcel]) -> Iterator[staging.Task]:
        """Seals those of sends, or checks those of receives as part of the current call."""
        for start in range(0, len(parcels), _ENVELOPES_IN_A_LAUNCH):
            some, table = parcels[start : start + _ENVELOPES_IN_A_LAUNCH], b""
            for (_, peer, sending), signature, envelope, _ in some:
                table += struct.pack("PQQQ", envelope, *signature, self._control.rank if sending else peer)
            parameters = struct.pack(f"QQ{32 * _ENVELOPES_IN_A_LAUNCH}s", self._state.serial(), len(some), table)
            yield staging.Task(SEAL if some[0].transfer.sending else CHECK, self._brake + parameters, 1)

    def note(self, claim: Claim, is_captured: bool) -> None:
        """Before each collective. A kernel can give only its digest."""
        if not is_captured:
            self._enqueued.append((claim, self._state.serial()))
            self._calls += 1
        elif len(self._captured) < _MOST_CAPTURED:
            self._captured[claim] = self._state.serial()

    def settle(self) -> Wait | None:
        """Runs on the watchdog's thread. In a collective every rank's GPU finds a difference, so all trade claims."""
        if not self._dispute.call:
            self.report_stray_id()
            return None
        if _MESSAGE in (self._dispute.own.position, self._dispute.arrived.position):
            self._blame_sender()
            return None
        if not self._trade:
            self._trade, self._stopwatch = Chain(self._trade_claims()), Stopwatch()
        if self._trade.wait(_HOP_SECONDS):
            return None
        return Wait(frozenset(self._control.group.among(self._trade.awaited())), self._stopwatch.read())

    def report_stray_id(self) -> None:
        """Every rank's kernel finds it. After another failure, the ids that arrived may be anything."""
        if (stray := self.stray_id).experts and not self._dispute.call:
            self._state.set_error(bad_expert(self._state.members[stray.rank], stray.id, stray.experts))

    def release(self) -> None:
        self._dispute.is_released = 1

    def close(self, has_graphs: bool) -> None:
        if has_graphs:  # they may outlive their communicator
            self._page.keep_until_exit()
        self._dispute, self._waited_us = _Dispute(), type(self._waited_us)(*self._waited_us)
        self.stray_id = _StrayId()
        del self._page

    def _blame_sender(self) -> None:
        state, own, arrived = self._state, self._dispute.own, self._dispute.arrived
        sender = state.members[self._dispute.sender]
        serial = self._dispute.call if own.position == _MESSAGE else self._disputed()[1]
        if arrived.position == _MESSAGE and arrived.differs:
            text = f"rank {sender} sent a message to rank {state.job.rank} after a call that had failed"
            state.set_error(state.heard or RankLostError(text, [sender]), serial)
        else:
            state.set_error(pair_mismatch(sender, arrived.describe(), state.job.rank, own.describe()), serial)

    def _trade_claims(self) -> Iterator[Pending]:
        state, (claim, serial) = self._state, self._disputed()
        entry, payloads = None if self._captured else state.entry_for(serial), list[bytes]()
        yield from self._control.gather(plain_data.encode(claim), payloads, Tag.DISPUTE)
        where = f"call {entry.number}" if entry else "a call or a replay on the GPU"
        error = difference(state.members, self._control.read(payloads, Claim), where)
        state.set_error(error or RankLostError(f"a message of {where} arrived damaged"), serial)

    def _disputed(self) -> tuple[Claim, int]:
        """Without replays, the GPU counts calls as the host does."""
        digest, enqueued = bytes(self._dispute.own.digest), list(self._enqueued)
        later = 0 if self._captured else self._calls - self._dispute.call
        graphs = ((graph.claim(), graph.serial) for graph in list(self._graphs.values()))
        for claim, serial in (*reversed(enqueued[: len(enqueued) - later]), *list(self._captured.items()), *graphs):
            if claim.summary(self._control.rank)[0] == digest:
                return claim, serial
        return Claim(f"a call with digest {digest.hex()}"), 0
