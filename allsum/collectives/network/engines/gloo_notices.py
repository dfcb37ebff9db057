"""Notices over Gloo, where only a thread that waits for one peer can learn that it has sent something.

A rank always listens to the nearest ranks. Any other rings first, and has a listener until it says goodbye. Porters
answer the bell from any rank. They take no notices themselves, since a sender that froze half-way would hold one up.
"""

import collections
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from allsum.collectives.network.engines.base import ENGINE_TAG, NOTICE_TAG, Buffer, Engine
from allsum.collectives.network.engines.gloo_works import ANY_RANK, Connections, Works

NEAR_RANKS, PORTERS = 8, 4  # on each side; and one more than may freeze as they ring

_LAST_NOTICES_SECONDS = 0.5
_POLL_SECONDS = 0.002

# A notice travels in frames, since both ends of a transfer must know its length.
_FRAME_TEXT_BYTES = 1020
_FRAME = struct.Struct(f"<HH{_FRAME_TEXT_BYTES}s")  # marks, and the length of the text
_FIRST, _LAST, _GOODBYE = 1, 2, 4


class Notices:
    def __init__(self, engine: Engine, connections: Connections) -> None:
        self._connections = connections
        self._engine, rank, size = engine, engine.rank, engine.size
        self._near = {(rank + step) % size for step in range(-NEAR_RANKS, NEAR_RANKS + 1)} - {rank}
        self._arrived = collections.deque[tuple[int, bytes]]()
        self._rung: dict[int, Works] = {}  # the ranks that have yet to be told goodbye, and what holds the ring
        self._goodbyes: list[Works] = []
        self._lock = threading.Lock()  # for the following
        self._listeners: dict[int, threading.Thread] = {}
        self._visits = collections.Counter[int]()  # rings less goodbyes
        self._is_closing = False

    def open(self) -> None:
        for peer in self._near:
            self._admit(peer)
        for _ in range(PORTERS * (len(self._near) < self._engine.size - 1)):
            self._start_thread(self._answer_the_bell)

    def post(self, notices: Sequence[tuple[int, bytes]]) -> None:
        works = Works(self._connections)
        for peer, notice in notices:
            if peer not in self._near and peer not in self._rung:
                works.add(True, peer, ENGINE_TAG, np.array([self._engine.rank], "<u4").view(np.uint8))
                self._rung[peer] = works
            for start in range(0, len(notice), _FRAME_TEXT_BYTES):
                stop = start + _FRAME_TEXT_BYTES
                _send_frame(works, peer, notice[start:stop], _FIRST * (start == 0) | _LAST * (stop >= len(notice)))
        works.start()

    def collect(self) -> Iterator[tuple[int, bytes]]:
        unfinished = self._connections.unfinished
        self._goodbyes = [works for works in self._goodbyes if works in unfinished]
        if admitted := [peer for peer, works in self._rung.items() if works not in unfinished]:
            self._goodbyes.append(works := Works(self._connections))
            for peer in admitted:
                del self._rung[peer]
                _send_frame(works, peer, b"", _GOODBYE)
            works.start()
        while self._arrived:
            yield self._arrived.popleft()

    def close(self, seconds: float) -> None:
        """A connection that closes can drop what it has not delivered. So wait until each peer has taken one more
        frame, which it does only after it has read all that came before."""
        engine, deadline, farewell = self._engine, time.monotonic() + seconds, Works(self._connections)
        for peer in (self._near | self._rung.keys()) - engine.dead - engine.silent:
            _send_frame(farewell, peer, b"", 0)
        for works in (farewell.start(), *self._goodbyes):
            while works in self._connections.unfinished and time.monotonic() < deadline:
                works.wait(_POLL_SECONDS)
        with self._lock:
            self._is_closing = True

    def note_hang_up(self, peer: int) -> None:
        """Its last notices come first, since they may say why. A listener cannot tell whether its data has come."""
        if peer != ANY_RANK and (listener := self._listeners.get(peer)) is not threading.current_thread():
            if listener:
                listener.join(_LAST_NOTICES_SECONDS)
            self._engine.dead.add(peer)

    def _admit(self, peer: int) -> None:
        with self._lock:
            self._visits[peer] += 1
            if self._visits[peer] == 1 and not self._is_closing:
                self._start_thread(lambda: self._listen(peer), peer)

    def _start_thread(self, task: Callable[[], None], peer: int = ANY_RANK) -> None:
        self._connections.waiters.threads.add(thread := threading.Thread(target=task, name="allsum-gloo", daemon=True))
        thread.start()
        if peer != ANY_RANK:
            self._listeners[peer] = thread

    def _answer_the_bell(self) -> None:
        caller, engine = np.zeros(1, "<u4"), self._engine
        while not self._is_closing and (works := self._expect(ANY_RANK, ENGINE_TAG, caller.view(np.uint8))):
            if works.await_all() and caller[0] < engine.size and caller[0] != engine.rank:
                self._admit(int(caller[0]))
        # Gloo takes no more such receives once a rank has hung up with its ring unanswered.
        for peer in set(range(engine.size)) - {engine.rank}:
            self._admit(peer)

    def _listen(self, peer: int) -> None:
        frame, notice = np.empty(_FRAME.size, np.uint8), b""
        with self._lock:  # until this thread is among the listeners
            pass
        while (works := self._expect(peer, NOTICE_TAG, frame)) and works.await_all():
            marks, length, text = _FRAME.unpack(frame.data)
            notice = (b"" if marks & _FIRST else notice) + text[:length]  # an interrupt may have cut one short
            if marks & _LAST:
                self._arrived.append((peer, notice))
            if marks & _GOODBYE:
                with self._lock:
                    self._visits[peer] -= 1
                    if not self._visits[peer]:
                        del self._visits[peer], self._listeners[peer]
                        return

    def _expect(self, peer: int, tag: int, buffer: Buffer) -> Works | None:
        """None, if Gloo refuses."""
        if not (works := Works(self._connections)).add(False, peer, tag, buffer):
            works.await_all()
            return None
        if self._is_closing:
            works.abort()
        return works


def _send_frame(works: Works, peer: int, text: bytes, marks: int) -> None:
    works.add(True, peer, NOTICE_TAG, np.frombuffer(bytearray(_FRAME.pack(marks, len(text), text)), np.uint8))
