"""What carries the GPU transfers between this rank and one peer.

Each direction has a communicator of two and a stream, so a send never queues behind a receive. It also has a thread for
what would hold up the caller: opening waits for the peer, and through NCCL so does every launch.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from allsum.collectives.communicator import Communicator
from allsum.errors import AllsumError, MismatchError
from allsum.integrations.distributed.bootstrap import Bootstrap
from allsum.integrations.distributed.failures import refusal_after
from allsum.integrations.distributed.queues import Worker
from allsum.runtime.streams import is_capturing


class Direction:
    def __init__(self, bootstrap: Bootstrap, sender: int, receiver: int, gpu: int) -> None:
        self._bootstrap, self.ends, self.gpu = bootstrap, (sender, receiver), gpu
        self._members, self._peer = list(dict.fromkeys(self.ends)), sender + receiver - bootstrap.rank
        self.stream, self.worker = torch.cuda.Stream(gpu, priority=-1), Worker(f"allsum-link-{self.ends}")
        self._comm: Communicator | None = None
        self._error: BaseException | None = None  # what ended it
        self.latest: Any = None  # the event that ends its latest launch
        self.awaited: Any = None  # and that of the latest one that a caller has waited for
        self._awaited_serial = 0

    def open(self, check: Callable[[], None]) -> bool:
        """Returns whether its launches wait for the peer. `check` may raise to end the wait."""
        self._comm = self._bootstrap.join("GPU transfers", self._members, self.gpu, check)
        if len(self._members) == 1:
            return False
        probe, sending = torch.empty(1, device=self.gpu), self.ends[1] == self._peer
        exchange = self._plan([probe] * sending, [probe] * (not sending))
        if exchange.transport != "nccl":
            return False
        with self._bootstrap.waits.blaming():  # NCCL connects at the first transfer, and may then wait for any kernel
            exchange(stream=self.stream)
            self._comm.synchronize()
        return True

    def prepare(self, sends: Sequence[torch.Tensor], recvs: Sequence[torch.Tensor]) -> Callable[[], tuple[int, Any]]:
        """Returns what launches these. That returns the launch's serial, and an event that follows it."""
        self.refuse_if_ended()
        exchange = self._plan(sends, recvs)

        def launch() -> tuple[int, Any]:
            assert self._comm is not None
            for tensor in (*sends, *recvs):
                tensor.record_stream(self.stream)
            with self._bootstrap.waits.blaming():
                exchange(stream=self.stream)
            ended = self.stream.record_event()
            if is_capturing(self.stream.cuda_stream):  # the host cannot wait for an event of a graph
                return 0, ended
            self.latest = ended
            return self._bootstrap.communicators[self._comm].serial(), ended

        return launch

    def note_awaited(self, serial: int, ended: Any) -> None:
        if serial > self._awaited_serial:
            self._awaited_serial, self.awaited = serial, ended

    def give_up_unawaited(self, reason: AllsumError) -> None:
        """A receive that nobody awaits or answers loses no data, so it is no error, even if the peer has left first."""
        if self._comm is None:
            return self.end(reason)
        is_pending = self.worker.jobs.unfinished_tasks or (self.latest is not None and not self.latest.query())
        (state := self._bootstrap.communicators[self._comm]).diagnose_kernels()
        is_harmless = state.failed_serial > self._awaited_serial and not isinstance(state.error, MismatchError)
        if is_harmless if state.error else is_pending:
            self.end(reason)

    def end(self, cause: BaseException) -> None:
        """A transfer was dropped, so later ones would pair with the wrong ones of the peer."""
        self._error = self._error or cause
        if self._comm is not None:
            self._comm.abort(cause)

    def refuse_if_ended(self) -> None:
        if self._error is not None:
            ended = f"this group's GPU transfers with rank {self._bootstrap.world_ranks[self._peer]}"
            raise refusal_after(self._error, ended) from self._error

    def check(self) -> None:
        if self._comm is not None:
            with self._bootstrap.waits.blaming():
                self._comm.check()

    def _plan(self, sends: Sequence[torch.Tensor], recvs: Sequence[torch.Tensor]) -> Any:
        assert self._comm is not None
        peer = self._members.index(self._peer)
        with self._bootstrap.waits.blaming():
            return self._comm.plan("exchange", [(x, peer) for x in sends], [(x, peer) for x in recvs])


class Link:
    """Both directions open at once, since opening may wait for a running kernel of the other."""

    def __init__(self, bootstrap: Bootstrap, peer: int, gpu: int) -> None:
        self.peer, self.gpu, rank = peer, gpu, bootstrap.rank
        self.outgoing = Direction(bootstrap, rank, peer, gpu)
        self.incoming = self.outgoing if peer == rank else Direction(bootstrap, peer, rank, gpu)
        self.directions = sorted({self.outgoing, self.incoming}, key=lambda each: each.ends)
        self.is_open = self.launches_wait = False
        self._opening = threading.Lock()

    def open(self) -> None:
        with self._opening:
            try:
                for direction in () if self.is_open else self.directions:
                    self._refuse_if_ended()
                    self.launches_wait = direction.open(self._refuse_if_ended)
            except BaseException as error:
                self.end(error)
                raise
            self.is_open = True

    def end(self, cause: BaseException) -> None:
        for direction in self.directions:
            direction.end(cause)

    def _refuse_if_ended(self) -> None:
        for direction in self.directions:
            direction.refuse_if_ended()
