"""Point-to-point calls on GPU tensors, with the rules of NCCL: in order for each pair of ranks, and no tags.

PyTorch does not tell a Python backend where a `batch_isend_irecv` ends. Launched one by one, two ranks' sends would
each wait for a receive that is queued behind them. So transfers gather until one is awaited or a collective is called,
and then start together: one kernel for each peer, on a communicator and a stream of that pair's own. They follow the
work that was on the stream when they were called, so they still overlap what was enqueued since.
"""

import itertools
import threading
from typing import Any, NamedTuple

import torch

from allsum.collectives.algorithms.exchange import MOST_TRANSFERS
from allsum.collectives.communicator import Communicator
from allsum.integrations.distributed.bootstrap import Bootstrap
from allsum.integrations.distributed.failures import refusal_after
from allsum.integrations.distributed.waits import Waits
from allsum.integrations.distributed.work import GpuWork


class _Link(NamedTuple):
    members: list[int]
    comm: Communicator
    stream: Any
    waits: Waits

    def check(self) -> None:
        with self.waits.blaming():
            self.comm.check()


class _Transfer(NamedTuple):
    links: "Links"
    peer: int
    sending: bool
    tensor: torch.Tensor
    ready: Any  # an event
    work: GpuWork


# Of all groups, since what one group waits for may depend on a send in another.
waiting: list[_Transfer] = []
_launching = threading.RLock()


class Links:
    """One group's."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self._links: dict[int, _Link] = {}
        self._ended: dict[int, BaseException] = {}

    def transfer(self, tensor: torch.Tensor, peer: int, sending: bool) -> GpuWork:
        if cause := self._ended.get(peer):
            raise refusal_after(
                cause, f"this group's GPU transfers with rank {self._bootstrap.world_ranks[peer]}"
            ) from cause
        work = GpuWork([tensor], self._bootstrap.waits, launch_waiting)
        ready = torch.cuda.current_stream(tensor.device).record_event()
        with _launching:
            waiting.append(_Transfer(self, peer, sending, tensor.detach(), ready, work))
            if len(waiting) == MOST_TRANSFERS:
                launch_waiting()
        return work

    def check(self) -> None:
        """Raise what finished transfers have found. The others may rightly be waiting for a later call."""
        for link in self._links.values():
            link.check()

    def end(self, peer: int, cause: BaseException) -> None:
        """Transfers with `peer` were dropped, so later ones would pair with the wrong ones of the peer."""
        self._ended[peer] = cause
        if peer in self._links:
            self._links[peer].comm.abort(cause)

    def discard_waiting(self) -> None:
        with _launching:
            waiting[:] = [transfer for transfer in waiting if transfer.links is not self]

    def pair(self, peer: int) -> tuple[str, list[int]]:
        """The same on both ranks. Taking pairs in this order everywhere rules out a cycle of waits."""
        return self._bootstrap.name, sorted({self._bootstrap.rank, peer})

    def link(self, peer: int, gpu: int) -> _Link:
        if peer not in self._links:
            _, members = self.pair(peer)
            comm = self._bootstrap.join("GPU transfers", members, gpu)
            self._links[peer] = _Link(members, comm, torch.cuda.Stream(gpu, priority=-1), self._bootstrap.waits)
        return self._links[peer]


def _pair_of(transfer: _Transfer) -> tuple[str, list[int]]:
    return transfer.links.pair(transfer.peer)


def launch_waiting() -> None:
    with _launching:
        batches = [list(batch) for _, batch in itertools.groupby(sorted(waiting, key=_pair_of), _pair_of)]
        waiting.clear()
        launched = 0
        try:
            # Opening a link or loading a kernel waits for every running kernel, so all of that precedes any launch.
            for batch, (link, exchange) in [(batch, _prepare(batch)) for batch in batches]:
                _launch(batch, link, exchange)
                launched += 1
        except BaseException as error:
            for first, *_ in batches[launched:]:
                first.links.end(first.peer, error)
            raise


def _launch(batch: list[_Transfer], link: _Link, exchange: Any) -> None:
    for transfer in batch:
        link.stream.wait_event(transfer.ready)
        transfer.tensor.record_stream(link.stream)
    with link.waits.blaming():
        exchange(stream=link.stream)
    for transfer in batch:
        transfer.work.mark(link.stream, link.check)


def _prepare(batch: list[_Transfer]) -> tuple[_Link, Any]:
    first = batch[0]
    link = first.links.link(first.peer, first.tensor.device.index)
    peer = link.members.index(first.peer)
    sends, recvs = ([(each.tensor, peer) for each in batch if each.sending is sending] for sending in (True, False))
    with link.waits.blaming():
        return link, link.comm.plan("exchange", sends, recvs)
