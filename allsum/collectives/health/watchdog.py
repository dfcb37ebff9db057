"""The one thread of a process that looks after all of its communicators. It runs while there are any."""

import os
import select
import threading
from typing import Any, Protocol


class Watched(Protocol):
    lock: Any  # reentrant. `tick` takes it

    def tick(self) -> tuple[float, list[int]]:
        """Returns how soon to call it again, and the sockets whose hanging up should make that sooner."""


class _Watchdog:
    def __init__(self) -> None:
        self._watched: list[Watched] = []
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._alarm = -1

    def watch(self, watched: Watched) -> None:
        with self._lock:
            if watched not in self._watched:
                self._watched = [*self._watched, watched]
            if self._thread is None:
                self._alarm = os.eventfd(0, os.EFD_NONBLOCK)
                self._thread = threading.Thread(
                    target=self._run, args=[self._alarm], name="allsum-watchdog", daemon=True
                )
                self._thread.start()

    def forget(self, watched: Watched) -> None:
        with self._lock:
            self._watched = [each for each in self._watched if each is not watched]
            if self._watched or not (thread := self._thread):
                return self.wake()
            self._thread, alarm = None, self._alarm
        os.eventfd_write(alarm, 1)  # no sooner, or it could go back to sleep
        thread.join()
        os.close(alarm)

    def wake(self) -> None:
        with self._lock:
            if self._thread:
                os.eventfd_write(self._alarm, 1)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def needs_this_thread(self) -> bool:
        """Then it must not wait for a kernel, which only the watchdog might end. A finalizer can run anywhere."""
        return self.is_current() or any(watched.lock._is_owned() for watched in self._watched)

    def _run(self, alarm: int) -> None:
        while self.is_current():
            events, pause_seconds = select.poll(), 1.0
            events.register(alarm, select.POLLIN)
            for seconds, descriptors in [watched.tick() for watched in self._watched]:
                pause_seconds = min(pause_seconds, seconds)
                for descriptor in descriptors:
                    events.register(descriptor, select.POLLRDHUP)
            if self.is_current() and (alarm, select.POLLIN) in events.poll(1000 * pause_seconds):
                os.eventfd_read(alarm)


watchdog = _Watchdog()
os.register_at_fork(after_in_child=watchdog.__init__)  # type: ignore[misc]
