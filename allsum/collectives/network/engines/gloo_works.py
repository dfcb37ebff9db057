"""Gloo's transfers. One cannot be polled, and a wait that times out closes every connection. So they are awaited on
other threads with no deadline, and closing aborts those waits."""

import collections
import contextlib
import datetime
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from allsum.collectives.network.engines import gloo_abort
from allsum.collectives.network.engines.base import Buffer, keep_result

FOREVER = datetime.timedelta(days=3650)
ANY_RANK = -1


class Waiters:
    """Threads that await transfers. One stays when idle, since starting it costs more than a small hop."""

    def __init__(self) -> None:
        self.threads = weakref.WeakSet[threading.Thread]()
        self._tasks = queue.SimpleQueue[Callable[[], object] | None]()
        self._idle = collections.deque[None]()

    def submit(self, task: Callable[[], object]) -> None:
        try:
            self._idle.pop()
        except IndexError:
            self.threads.add(thread := threading.Thread(target=self._serve, name="allsum-gloo", daemon=True))
            thread.start()
        self._tasks.put(task)

    def close(self) -> None:
        """Each thread ends once no task is left for it."""
        self._tasks.put(None)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task
            if self._idle:
                return
            self._idle.append(None)
        self._tasks.put(None)


class Connections:
    """A process group, with the transfers that it has yet to finish."""

    def __init__(self, torch: Any, group: Any, note_failure: Callable[[int], None]) -> None:
        """`note_failure` takes the peer of a transfer."""
        self.torch, self.group, self.note_failure = torch, group, note_failure
        self.unfinished: set[Works] = set()
        self.waiters = Waiters()

    def close(self, seconds: float) -> None:
        for works in list(self.unfinished):
            works.abort()
        self.waiters.close()
        deadline = time.monotonic() + seconds
        for thread in list(self.waiters.threads):
            if thread.is_alive():  # a thread that left C++ while Python exits would abort the process
                thread.join(max(deadline - time.monotonic(), 0))
        self.unfinished.clear()  # an interrupt may have kept some from any thread, and they would keep the sockets open
        del self.group


class Works:
    """Transfers that Gloo has been given. Each is kept here until it ends, since dropping one breaks its connection."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._works: list[tuple[int, bool, list[Any]]] = []  # the last is empty if the transfer could not start
        self._awaited: set[int] = set()
        self._succeeded, self._unfinished = False, threading.Lock()
        self._unfinished.acquire()
        connections.unfinished.add(self)

    def add(self, is_send: bool, peer: int, tag: int, buffer: Buffer) -> bool:
        """Whether Gloo has taken it."""
        work: list[Any] = []
        self._works.append((peer, is_send, work))
        group, tensors = self._connections.group, [self._connections.torch.from_numpy(buffer)]
        with contextlib.suppress(RuntimeError):
            if peer == ANY_RANK:
                keep_result(work, group.recv_anysource, tensors, tag)
            else:
                keep_result(work, group.send if is_send else group.recv, tensors, peer, tag)
        return bool(work)

    def start(self) -> "Works":
        self._connections.waiters.submit(self.await_all)
        return self

    def wait(self, seconds: float) -> bool:
        return self._succeeded or self._unfinished.acquire(timeout=seconds)

    def awaited(self) -> set[int]:
        return self._awaited

    def abort(self) -> None:
        for _, is_send, work in list(self._works):
            if work:
                gloo_abort.abort(work[0], is_send)

    def await_all(self) -> bool:
        failed: set[int] = set()
        for peer, _, work in self._works:
            self._awaited = {*failed, peer}
            with contextlib.suppress(RuntimeError):
                if work and work[0].wait(FOREVER):
                    continue
            failed.add(peer)
            self._connections.note_failure(peer)
        self._awaited = failed
        self._works.clear()
        self._connections.unfinished.discard(self)
        if not failed:
            self._succeeded = True
            self._unfinished.release()
        return self._succeeded
