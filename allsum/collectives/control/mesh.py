"""A Unix socket between every two ranks of a machine. They carry objects and descriptors, and close when a rank dies.

Their names are abstract, so a killed job leaves no file. Anyone may connect to one, so both ends check the user.
"""

import contextlib
import errno
import hashlib
import os
import pickle
import resource
import select
import socket
import struct
import weakref
from collections.abc import Collection, Iterable
from pathlib import Path

from allsum.collectives.control.base import Message
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import claimed_twice
from allsum.errors import AllsumError

LABEL_BYTES = 255

_HELLO = struct.Struct("II")  # rank, size
_FRAME = struct.Struct(f"Q{LABEL_BYTES + 1}p")  # the payload's length, and the label
_ERROR = "error"  # the label of a rank's last message, when it fails during start-up
_POLL_MILLISECONDS = 20
_HELLO_SECONDS = 10.0  # a caller says who it is straight away, unless it is frozen

_meshes: "weakref.WeakSet[Mesh]" = weakref.WeakSet()


def _forget_in_child() -> None:
    """A forked child that held the sockets would hide its parent's death."""
    for mesh in list(_meshes):
        mesh.close()


os.register_at_fork(after_in_child=_forget_in_child)


class Mesh:
    def __init__(self, name: str, state: State) -> None:
        self.name, self.rank, self.size, self._state = name, state.rank, state.size, state
        self.sockets: dict[int, socket.socket] = {}
        self._listener: socket.socket | None = None  # its address is this rank's claim, for as long as the job runs
        _meshes.add(self)

    def connect(self) -> None:
        """Call every lower rank, and answer every higher one."""
        _allow_descriptors(4 * self.size**2)
        listener = self._listener = self._listen()
        pause_milliseconds = 1
        with self._state.waiting() as wait:
            while True:
                for peer in set(range(self.rank)) - set(self.sockets):
                    self._call(peer)
                while self._answer(listener):
                    pass
                if not (missing := self._state.peers - set(self.sockets)):
                    return
                events = self.poller()
                events.register(listener, select.POLLIN)
                lost = self.peers_of(descriptor for descriptor, _ in events.poll(pause_milliseconds))
                for peer in lost:
                    _Reader(self.sockets[peer], self._state).read_to_end()
                wait.poll(missing, lost, needs_all=True)
                pause_milliseconds = min(pause_milliseconds + 1, _POLL_MILLISECONDS)

    def exchange(self, message: Message) -> dict[int, Message]:
        """Send every peer `message` and receive one from each, all at once, so that no size deadlocks."""
        writers = {peer: _Writer(connection, message) for peer, connection in self.sockets.items()}
        readers = {peer: _Reader(connection, self._state) for peer, connection in self.sockets.items()}
        with self._state.waiting() as wait, contextlib.ExitStack() as leftovers:
            for reader in readers.values():
                leftovers.callback(reader.discard)
            absent: set[int] = set()
            while True:
                writers = {peer: writer for peer, writer in writers.items() if not writer.advance()}
                unread = {peer for peer, reader in readers.items() if not reader.advance()}
                last, absent = absent, {peer for peer in unread if not readers[peer].started}
                if last and not absent:
                    wait.arrived(last)
                if not writers and not unread:
                    return {peer: reader.take() for peer, reader in readers.items()}
                events = select.poll()
                for peer in unread | set(writers):
                    mask = select.POLLIN * (peer in unread) | select.POLLOUT * (peer in writers)
                    events.register(self.sockets[peer], mask)
                lost = {peer for peer in unread if readers[peer].hung_up}
                if lost or not events.poll(_POLL_MILLISECONDS):
                    wait.poll(unread | set(writers), lost, bool(absent))

    def poller(self, without: Collection[int] = ()) -> "select.poll":
        """Reports the sockets whose peer has hung up, whatever is still unread in them."""
        events = select.poll()
        for peer, connection in self.sockets.items():
            if peer not in without:
                events.register(connection, select.POLLRDHUP)
        return events

    def peers_of(self, descriptors: Iterable[int]) -> set[int]:
        wanted = set(descriptors)
        return {peer for peer, connection in self.sockets.items() if connection.fileno() in wanted}

    def abandon(self) -> None:
        """Leave during start-up. Peers raise the same error, and so blame its cause and not this rank."""
        if error := self._state.error:
            for connection in self.sockets.values():
                _Writer(connection, Message(_ERROR, pickle.dumps(error))).advance()
        self.close()

    def hang_up(self) -> None:
        for connection in self.sockets.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        while self.sockets:
            self.sockets.popitem()[1].close()

    def _address(self, rank: int) -> str:
        return f"\0allsum-{os.geteuid()}-{hashlib.sha256(self.name.encode()).hexdigest()[:32]}-{rank}"

    def _listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(self._address(self.rank))
        except OSError as error:
            listener.close()
            if error.errno != errno.EADDRINUSE:
                raise
            self._call(self.rank)  # if the other is still starting, nothing says which of the two is right
            self._state.fail(claimed_twice([self._state.job.rank]))
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        return listener

    def _call(self, peer: int) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(self._address(peer))
            if (user := _user_of(connection)) != os.geteuid():
                connection.close()
                raise AllsumError(f"the socket of rank {peer} belongs to user {user}, and this job to {os.geteuid()}")
            connection.send(_HELLO.pack(self.rank, self.size), socket.MSG_NOSIGNAL)
        except (ConnectionError, BlockingIOError):
            connection.close()
        else:
            self.sockets[peer] = connection

    def _answer(self, listener: socket.socket) -> bool:
        """Take one caller, if there is one."""
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            return False
        hello = b""
        if _user_of(connection) == os.geteuid():
            connection.settimeout(_HELLO_SECONDS)
            with contextlib.suppress(OSError):
                hello = connection.recv(_HELLO.size)
        if len(hello) != _HELLO.size:
            connection.close()
            return True
        peer, size = _HELLO.unpack(hello)
        if peer == self.rank or peer in self.sockets:
            connection.close()
            self._state.fail(claimed_twice([self._state.members[peer]]))
        if size != self.size:
            connection.close()
            raise AllsumError(f"rank {self.rank} of {self.size} was called by an unexpected rank {peer} of {size}")
        connection.setblocking(False)
        self.sockets[peer] = connection
        return True


class _Writer:
    def __init__(self, connection: socket.socket, message: Message) -> None:
        self._connection = connection
        self._parts = [
            memoryview(_FRAME.pack(len(message.payload), message.label.encode())),
            memoryview(message.payload),
        ]
        descriptor = message.descriptor
        self._rights = (
            [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
        )

    def advance(self) -> bool:
        """Send what fits, and say whether that was all."""
        try:
            sent = self._connection.sendmsg(self._parts, self._rights, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        except ConnectionError:
            return True  # reading from that peer tells why
        self._rights = []
        header, payload = self._parts
        self._parts = [header[sent:], payload[max(sent - len(header), 0) :]]
        return not any(self._parts)


class _Reader:
    def __init__(self, connection: socket.socket, state: State) -> None:
        self._connection, self._state = connection, state
        self._header = b""
        self._payload = bytearray()
        self._received = 0
        self._descriptors: list[int] = []
        self.hung_up = False

    @property
    def started(self) -> bool:
        return bool(self._header)

    @property
    def label(self) -> str:
        return _FRAME.unpack(self._header)[1].decode()

    def advance(self) -> bool:
        """Receive what has come, and say whether the message is whole. Raises an error that the peer sent."""
        try:
            while len(self._header) < _FRAME.size:
                data, descriptors, _, _ = socket.recv_fds(self._connection, _FRAME.size - len(self._header), 1)
                self._descriptors += descriptors
                if not data:
                    raise ConnectionResetError
                self._header += data
                if len(self._header) == _FRAME.size:
                    self._payload = bytearray(_FRAME.unpack(self._header)[0])
            while self._received < len(self._payload):
                if not (count := self._connection.recv_into(memoryview(self._payload)[self._received :])):
                    raise ConnectionResetError
                self._received += count
        except BlockingIOError:
            return False
        except ConnectionError:
            self.hung_up = True
            return False
        if self.label == _ERROR:
            self._state.fail(pickle.loads(self._payload))
        return True

    def read_to_end(self) -> None:
        """Skip the messages of a peer that has hung up, to raise the error that it may have sent last."""
        reader = self
        while reader.advance():
            reader.discard()
            reader = _Reader(self._connection, self._state)

    def take(self) -> Message:
        return Message(self.label, self._payload, self._descriptors.pop() if self._descriptors else None)

    def discard(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def machine_identity() -> tuple[object, ...]:
    """Equal for processes whose sockets can reach each other, unless their launchers call them different nodes."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, os.stat("/proc/self/ns/net").st_ino, os.uname().nodename, os.environ.get("GROUP_RANK")


def _user_of(connection: socket.socket) -> int:
    credentials = struct.Struct("iII")  # process, user, group
    return credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))[1]


def _allow_descriptors(count: int) -> None:
    """Descriptors in flight between all of a user's ranks count against each one's limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
