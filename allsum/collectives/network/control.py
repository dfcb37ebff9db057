"""The openings of calls on the host, and the collectives on Python objects, over an engine."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from allsum.collectives.control import plain_data
from allsum.collectives.control.base import MOST_OBJECT_BYTES, Control, Message
from allsum.collectives.health.openings import Openings
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import damaged, mismatch
from allsum.collectives.network.actions import Action, Agree, Area, Hop, Leg, Open, Tally, Vote, Wait
from allsum.collectives.network.claims import BALLOT, Claim, difference
from allsum.collectives.network.engines.base import Buffer, Chain, EngineGroup, EngineTransfer, Pending, Tag
from allsum.collectives.network.ledger import Ledger
from allsum.collectives.network.opening import Opening
from allsum.collectives.network.recorder import EngineRecorder
from allsum.errors import RankError, RankLostError

T = TypeVar("T")
Step = Callable[[Any], object]  # a bound action. It takes the stream's handle, or None on the host

# After each hop of a gather, a rank has the payloads of this many times more ranks.
GATHER_RADIX = 8

_LONGEST_TRANSFER_BYTES = 1 << 30  # MPI counts in 31 bits
_POLL_SECONDS, _TURN_SECONDS = 0.01, 0.0001  # the second, where several things are awaited in turn


class _BesideOpening:
    """A wait of a call whose ranks have yet to agree. If they do not, it would never end, and the opening raises."""

    def __init__(self, pending: Pending, opening: Chain) -> None:
        self._pending, self._opening = pending, opening

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._opening.wait(0):
            if (has_ended := self._pending.wait(_TURN_SECONDS)) or time.monotonic() > deadline:
                return has_ended
        return self._pending.wait(seconds)

    def awaited(self) -> set[int]:
        return self._pending.awaited() | self._opening.awaited()


class NetworkControl(Control):
    transport = "network"

    def __init__(self, name: str, state: State, group: EngineGroup, has_gpu: bool) -> None:
        super().__init__(name, state)
        self.group, self.has_gpu = group, has_gpu
        self.ledger = Ledger(self.rank)
        self._pending: list[Pending] = []  # for the next `Wait`
        self._open: Chain | None = None  # an opening that goes on beside its call
        self._late_receives: list[EngineTransfer] = []  # they start once it has ended
        self._claim, self._has_payload = Claim(""), False  # of the call that is being opened
        self._openings = Openings(state)
        self.arrange(block_size=1)
        state.connect(EngineRecorder(group, state.members, self.ledger))

    def arrange(self, block_size: int) -> None:
        """All ranks call this at the same point, once they know how they lie on machines."""
        self.opening = Opening(self.size, self.rank, block_size, self.group.engine.needs_exact_lengths)
        self.memory = np.zeros(self.opening.nbytes, np.uint8)
        vote, *rest = self.opening.actions()
        assert isinstance(vote, Vote)
        areas = {Area.OPENING: self.memory}
        self._vote = vote
        self._opening_steps = [
            action if isinstance(action, Tally) else self._transfers(action, areas)
            for action in rest
            if isinstance(action, Tally) or (isinstance(action, Hop) and (action.sends or action.recvs))
        ]

    def agree(self, claim: Claim, has_payload: bool = False) -> bool:
        """Return once every rank has entered this same call, and say whether any has a payload."""
        self.bind_vote(self._vote, claim, has_payload)(None)
        self.wait(Chain(self._opening_hops()))
        return self._has_payload

    def bind_vote(self, vote: Vote, claim: Claim, has_payload: bool = False) -> Step:
        state, summary, (_, offset, nbytes) = self.state, claim.summary(self.rank), vote.target
        message = self.memory[offset : offset + nbytes]

        def cast(_: None) -> None:
            self._claim = claim.in_handler() if state.in_handler() else claim
            digest, balance = summary if self._claim is claim else self._claim.summary(self.rank)
            message.fill(0)
            BALLOT.pack_into(
                message.data, 0, digest, state.count(), balance, False, has_payload, self._openings.start()
            )

        return cast

    def bind(self, action: Action, areas: Mapping[Area, Buffer]) -> Step | None:
        """For the engine's hops, and the opening after its vote. None, if there is nothing to do.

        The caller's arrays are looked up in `areas` when the step runs, so that no plan keeps them alive.
        """
        if isinstance(action, Tally):
            return functools.partial(self._tally, action)
        if isinstance(action, Wait):
            return self._await_pending
        if isinstance(action, Open | Agree):
            return self._start_opening if isinstance(action, Open) else self._finish_opening
        assert isinstance(action, Hop)
        if not (regions := [leg.region for leg in (*action.sends, *action.recvs)]):
            return None
        fixed = None if any(region.area >= Area.X for region in regions) else self._transfers(action, areas)
        is_safe = (area != Area.OUT and self.group.can_receive_early(nbytes) for _, (area, _, nbytes) in action.recvs)
        receives_late = action.is_early and not all(is_safe)

        def start(_: None) -> None:
            sends, recvs = fixed or self._transfers(action, areas)
            if receives_late:
                self._late_receives, recvs = recvs, []
            self._pending.append(self.group.engine.start(sends, recvs))

        return start

    def in_background(self, start: Callable[..., Pending], *arguments: object) -> Step:
        """A step that starts what the next `Wait` awaits."""
        return lambda _: self._pending.append(start(*arguments))

    def exchange(self, call: str, payload: bytes = b"") -> list[Message]:
        self.state.check()
        try:
            payloads = self._gathered(payload) if self.agree(Claim(call), bool(payload)) else [payload] * self.size
        except BaseException as error:
            self.state.interrupted(error)
        return [Message(call, each) for each in payloads]

    def all_gather(self, call: str, value: T) -> list[T]:
        """For plain data only. Its tuples come back as lists."""
        return self.read([message.payload for message in self.exchange(call, plain_data.encode(value))], object)

    def gather(self, payload: bytes, payloads: list[bytes], tag: Tag = Tag.COLLECTIVE) -> Iterator[Pending]:
        """Within a call that all ranks are in: the hops after which `payloads` holds every rank's."""
        lengths = np.zeros(self.size, np.uint64)
        lengths[0] = len(payload)
        yield from self._circulate(lengths.view(np.uint8), range(0, lengths.nbytes + 1, lengths.itemsize), tag)
        if lengths.max() > MOST_OBJECT_BYTES:
            sender = self.state.members[(self.rank + int(lengths.argmax())) % self.size]
            self.state.fail(damaged(sender, self.state.job.rank, f"it claims {lengths.max()} bytes"))
        edges = list(itertools.accumulate(lengths.tolist(), initial=0))
        data = np.empty(edges[-1], np.uint8)
        data[: len(payload)].data[:] = payload
        yield from self._circulate(data, edges, tag)
        places = ((rank - self.rank) % self.size for rank in range(self.size))
        payloads += (data[edges[place] : edges[place + 1]].tobytes() for place in places)

    def wait(self, pending: Pending, collective: bool = True) -> None:
        if not pending.wait(_POLL_SECONDS):
            self.drive([iter([pending])], collective)

    def drive(self, tasks: Iterable[Iterator[Pending]], collective: bool) -> None:
        """Advance each task whenever what it yielded has succeeded, until all have ended."""
        group, looked_at = self.group, time.monotonic()
        waiting = {task: pending for task in tasks if (pending := next(task, None))}
        with self.state.waiting(collective) as wait:
            while waiting:
                for task, pending in list(waiting.items()):
                    if pending.wait(_POLL_SECONDS if len(waiting) == 1 else _TURN_SECONDS):
                        wait.restart()
                        if not (following := next(task, None)):
                            del waiting[task]
                        else:
                            waiting[task] = following
                if waiting and (now := time.monotonic()) - looked_at > _POLL_SECONDS:
                    looked_at = now
                    awaited = set[int]().union(*(group.among(pending.awaited()) for pending in waiting.values()))
                    wait.poll(awaited, lost=awaited & group.among(group.engine.dead) & self.state.gone.keys())

    def reserve_tag(self) -> int:
        return self.group.engine.reserve_tag()

    def close(self) -> None:
        self.group.close()

    def _await_pending(self, _: None) -> None:
        while self._pending:
            pending = self._pending.pop()  # the engine first, since MPI moves bytes only while it is polled
            self.wait(_BesideOpening(pending, self._open) if self._open else pending)

    def _transfers(self, hop: Hop, areas: Mapping[Area, Buffer]) -> tuple[list[EngineTransfer], list[EngineTransfer]]:
        def ends(end: Callable[..., EngineTransfer], legs: Sequence[Leg]) -> list[EngineTransfer]:
            tag = Tag.EARLY if hop.is_early else Tag.COLLECTIVE
            return [end(peer, areas[Area(area)][at : at + nbytes], tag) for peer, (area, at, nbytes) in legs]

        return ends(self.group.send, hop.sends), ends(self.group.receive, hop.recvs)

    def _opening_hops(self) -> Iterator[Pending]:
        for step in self._opening_steps:
            if isinstance(step, Tally):
                self._tally(step, None)
            else:
                yield self.group.engine.start(*step)

    def _start_opening(self, _: None) -> None:
        self._open = Chain(self._opening_hops())

    def _finish_opening(self, _: None) -> None:
        if self._open:
            self.wait(self._open)
            self._open = None
        if receives := self._late_receives:
            self._late_receives = []
            self._pending.append(self.group.engine.start([], receives))

    def _gathered(self, payload: bytes) -> list[bytes]:
        payloads: list[bytes] = []
        self.drive([self.gather(payload, payloads)], collective=True)
        return payloads

    def _circulate(self, data: Buffer, edges: Sequence[int], tag: Tag) -> Iterator[Pending]:
        """Bruck's all-gather. `data` holds this rank's part, and has room for each following rank's."""

        def transfers(
            end: Callable[..., EngineTransfer], distance: int, first: int, count: int
        ) -> list[EngineTransfer]:
            part, peer = data[edges[first] : edges[first + count]], (self.rank + distance) % self.size
            step = _LONGEST_TRANSFER_BYTES
            return [end(peer, part[start : start + step], tag) for start in range(0, part.size, step)]

        reach = 1
        while reach < self.size:
            sends, recvs = [], []
            for distance in range(reach, min(reach * GATHER_RADIX, self.size), reach):
                count = min(reach, self.size - distance)
                sends += transfers(self.group.send, -distance, 0, count)
                recvs += transfers(self.group.receive, distance, distance, count)
            yield self.group.engine.start(sends, recvs)
            reach *= GATHER_RADIX

    def _tally(self, tally: Tally, _: None) -> None:
        memory = self.memory.data
        ballots = (BALLOT.unpack_from(memory, region.offset) for region in tally.ballots)
        digests, positions, balances, differences, payloads, times = zip(*ballots, strict=True)
        differs = any(differences) or len(set(digests)) > 1 or len(set(positions)) > 1
        balance, self._has_payload = sum(balances) % 2**64, any(payloads)
        merged = digests[0], positions[0], balance, differs, self._has_payload, min(times)
        BALLOT.pack_into(memory, tally.target.offset, *merged)
        if tally.final and (differs or balance):
            self.state.fail(self._explain())
        if tally.final:
            self._openings.finish(min(times))

    def _explain(self) -> RankError:
        """All ranks have found that their ballots differ."""
        state, own = self.state, plain_data.encode((self._claim, self.state.count()))
        claims, positions = zip(*self.read(self._gathered(own), tuple[Claim, int]), strict=True)
        if len(set(positions)) > 1:
            texts = [f"{count - 1} calls" for count in positions]
            return mismatch(dict(zip(state.members, texts, strict=True)), f"the calls before this {self._claim.call}")
        where = f"call {state.count()}"
        return difference(state.members, claims, where) or RankLostError(f"a message of {where} arrived damaged")
