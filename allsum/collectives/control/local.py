"""The control of ranks on one machine, over their mesh of sockets."""

import hashlib
import os
import time

from allsum.collectives.control.base import Control, Message
from allsum.collectives.control.build import build_mismatch, build_name
from allsum.collectives.control.mesh import LABEL_BYTES, Mesh
from allsum.collectives.health.shared_recorder import SharedRecorder
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import mismatch
from allsum.collectives.signature import IN_HANDLER


class LocalControl(Control):
    transport = "socket"

    def __init__(self, name: str, state: State) -> None:
        super().__init__(name, state)
        self._mesh = Mesh(name, state)
        file = SharedRecorder.create(self.size) if self.rank == 0 else None
        try:
            self._mesh.connect()
            received = self._mesh.exchange(Message("init", build_name().encode(), file))
            file = received[0].descriptor if self.rank else file
            builds = {peer: message.payload.decode() for peer, message in received.items()}
            if different := build_mismatch(
                state.members, [builds.get(peer, build_name()) for peer in range(self.size)]
            ):
                state.fail(different)
        except BaseException:
            if file is not None:
                os.close(file)
            self._mesh.abandon()
            raise
        assert file is not None
        sockets = {peer: connection.fileno() for peer, connection in self._mesh.sockets.items()}
        self._recorder = SharedRecorder(file, self.rank, self.size, sockets)
        state.doubts_calls = True
        state.connect(self._recorder)

    def exchange(self, call: str, payload: bytes = b"", descriptor: int | None = None) -> list[Message]:
        own = Message(_label(call + IN_HANDLER * self.state.in_handler()), payload, descriptor)
        self.state.check()
        try:
            received = self._mesh.exchange(own)
        except BaseException as error:
            self.state.interrupted(error)  # half a message may be left in a socket
        messages = [received.get(rank, Message(own.label, payload)) for rank in range(self.size)]
        if any(message.label != own.label for message in messages):
            for message in received.values():
                if message.descriptor is not None:
                    os.close(message.descriptor)
            calls = {rank: message.label for rank, message in zip(self.state.members, messages, strict=True)}
            self.state.fail(mismatch(calls, f"call {self.state.count()}" if self.state.count() else "start-up"))
        return messages

    def hang_up(self) -> None:
        super().hang_up()
        self._mesh.hang_up()

    def peers_hang_up(self, within_seconds: float) -> bool:
        deadline, done = time.monotonic() + within_seconds, set[int]()
        while len(done) < self.size - 1 and time.monotonic() < deadline:
            done |= self._mesh.peers_of(descriptor for descriptor, _ in self._mesh.poller(without=done).poll(10))
        return len(done) == self.size - 1

    def close(self) -> None:
        self._mesh.close()
        self._recorder.close()


def _label(call: str) -> str:
    """Short enough for a frame, and still different for different calls."""
    if len(text := call.encode()) <= LABEL_BYTES:
        return call
    ending = f"... with checksum {hashlib.blake2b(text, digest_size=8).hexdigest()}"
    return text[: LABEL_BYTES - len(ending)].decode(errors="ignore") + ending
