"""Agreement on each call, and the collectives on Python objects, over an engine on the host."""

import hashlib
import itertools
import json
import pickle
import struct
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from allsum.collectives.control.base import Control, Message
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import mismatch
from allsum.collectives.network.engines.base import Buffer, EngineGroup, Pending
from allsum.collectives.network.recorder import EngineRecorder
from allsum.collectives.signature import IN_HANDLER

# After each round of an agreement, a rank has heard of this many times more ranks. More means fewer, longer rounds.
RADIX = 8

_BALLOT = struct.Struct("16s??")  # a hash of the call; whether any rank differs; whether any has a payload
_POLL_SECONDS = 0.01


class NetworkControl(Control):
    transport = "host"

    def __init__(self, name: str, state: State, group: EngineGroup, has_gpu: bool) -> None:
        super().__init__(name, state)
        self.group, self.has_gpu = group, has_gpu
        self.unchecked_digest = 0  # of the calls that started with no agreement. Each agreement compares it
        self._ballot = np.zeros(_BALLOT.size, np.uint8)
        self._rounds = []
        reach = 1
        while reach < self.size:
            distances = range(reach, min(reach * RADIX, self.size), reach)
            ballots = np.zeros((len(distances), _BALLOT.size), np.uint8)
            sends = [group.send((self.rank + distance) % self.size, self._ballot) for distance in distances]
            recvs = [group.receive((self.rank - d) % self.size, row) for d, row in zip(distances, ballots, strict=True)]
            self._rounds.append((sends, recvs, ballots))
            reach *= RADIX
        state.connect(EngineRecorder(group))

    def agree(self, call: str, has_payload: bool = False, parts: Sequence[str] = ()) -> bool:
        """Return once every rank has entered this same call, and say whether any has a payload.

        `call` may hold a checksum of some `parts`. An error then shows the first of those that differs.
        """
        state, call = self.state, call + IN_HANDLER * self.state.in_handler()
        position = state.count(), self.unchecked_digest
        own, differs = hashlib.blake2b(f"{position}{call}".encode(), digest_size=16).digest(), False
        for sends, recvs, ballots in self._rounds:
            _BALLOT.pack_into(self._ballot.data, 0, own, differs, has_payload)
            self.wait(self.group.engine.start(sends, recvs))
            for theirs, any_differs, any_payload in _BALLOT.iter_unpack(ballots.data):
                differs, has_payload = differs or any_differs or theirs != own, has_payload or any_payload
        if differs:
            calls, positions = zip(*map(pickle.loads, self.gather(pickle.dumps((call, position)))), strict=True)
            if len(set(positions)) == 1:
                calls = self._first_difference(calls, parts)
                state.fail(mismatch(dict(zip(state.members, calls, strict=True)), f"call {state.count()}"))
            texts = [f"{count - 1} calls, the native ones with checksum {digest:08x}" for count, digest in positions]
            state.fail(mismatch(dict(zip(state.members, texts, strict=True)), f"the calls before this {call}"))
        return has_payload

    def _first_difference(self, calls: tuple[str, ...], parts: Sequence[str]) -> tuple[str, ...]:
        everyones = list(map(json.loads, self.gather(json.dumps(parts).encode())))
        for texts in itertools.zip_longest(*everyones) if all(everyones) else ():
            if len(set(texts)) > 1:
                return tuple(text or call for text, call in zip(texts, calls, strict=True))
        return calls

    def exchange(self, call: str, payload: bytes = b"") -> list[Message]:
        self.state.check()
        try:
            payloads = self.gather(payload) if self.agree(call, bool(payload)) else [payload] * self.size
        except BaseException as error:
            self.state.interrupted(error)
        return [Message(call, each) for each in payloads]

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
                    if pending.wait(_POLL_SECONDS if len(waiting) == 1 else _POLL_SECONDS / 100):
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

    def gather(self, payload: bytes) -> list[bytes]:
        """Every rank's payload, within a call that all have agreed on."""
        peers, lengths = sorted(self.group.peers), np.zeros((self.size, 1), np.uint64)
        lengths[self.rank] = len(payload)
        self._swap(peers, lengths[self.rank].view(np.uint8), lengths.view(np.uint8))
        buffers = [np.empty(length, np.uint8) for length in lengths[:, 0]]
        buffers[self.rank].data[:] = payload
        self._swap(peers, buffers[self.rank], buffers)
        return [buffer.tobytes() for buffer in buffers]

    def _swap(self, peers: Iterable[int], own: Buffer, theirs: Buffer | list[Buffer]) -> None:
        sends = [self.group.send(peer, own) for peer in peers if own.size]
        recvs = [self.group.receive(peer, theirs[peer]) for peer in peers if theirs[peer].size]
        self.wait(self.group.engine.start(sends, recvs))
