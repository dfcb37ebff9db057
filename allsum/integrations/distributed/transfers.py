"""Point-to-point calls on GPU tensors, with the rules of NCCL: in order for each pair of ranks, and no tags."""

import concurrent.futures
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from allsum.collectives.algorithms.exchange import MOST_TRANSFERS
from allsum.errors import AllsumError, MismatchError
from allsum.integrations.distributed.bootstrap import Bootstrap
from allsum.integrations.distributed.failures import Failures, describe
from allsum.integrations.distributed.links import Link
from allsum.integrations.distributed.queues import found_by, wait_for_gpu
from allsum.integrations.distributed.work import Callback, HostWork


class Transfer(HostWork):
    """Its `outcome` is that of its launch. As with NCCL, `wait` then holds up the host only if given `seconds`."""

    def __init__(self, owner: "Transfers", link: Link, tensor: torch.Tensor, sending: bool) -> None:
        self.direction = link.outgoing if sending else link.incoming
        super().__init__(owner.failures, owner.bootstrap.waits, self.direction)
        self._owner, self.link, self.peer, self.sending = owner, link, link.peer, sending
        self.tensor: Any = tensor.detach()  # until the launch
        self.ready = torch.cuda.current_stream(tensor.device).record_event()
        self.serial = 0
        self.ended: Any = None

    def wait(self, seconds: float | None) -> None:
        self._await_launch(seconds)
        self.ended.wait(torch.cuda.current_stream(self.link.gpu))
        if seconds:
            wait_for_gpu(self._waits, self.ended.query, seconds, self.exception)

    def is_completed(self) -> bool:
        self._owner.launch_if_gathered(self)
        return self.outcome.done() and (self.ended is None or self.ended.query())

    def exception(self) -> BaseException | None:
        return super().exception() or found_by(self.direction.check)

    def when_done(self, callback: Callback, for_future: bool) -> None:
        try:
            self._await_launch(None)
        except Exception as error:
            return callback(describe(error))
        with torch.cuda.stream(self.direction.stream):
            callback(None)

    def fail(self, error: BaseException) -> None:
        if self.sending or isinstance(error, MismatchError) or not isinstance(error, AllsumError):
            super().fail(error)
        else:
            self.give_up(error)

    def _await_launch(self, seconds: float | None) -> None:
        self._owner.launch_if_gathered(self)
        if seconds:
            self._waits.limit(self.ends_within, seconds)
        if self.outcome.exception():
            super().wait(None)
        self.direction.note_awaited(self.serial, self.ended)


class Transfers:
    """One group's."""

    def __init__(self, bootstrap: Bootstrap, failures: Failures) -> None:
        self.bootstrap, self.failures = bootstrap, failures
        self._links: dict[int, Link] = {}
        self._gathered: list[Transfer] = []  # those of a batch, and those to itself that have no match yet

    def start(self, tensor: torch.Tensor, peer: int, sending: bool, in_batch: bool) -> Transfer:
        if peer not in self._links:
            self._links[peer] = Link(self.bootstrap, peer, tensor.device.index)
        if tensor.device.index != (link := self._links[peer]).gpu:
            raise ValueError(f"tensor is on {tensor.device}; expected cuda:{link.gpu}, as in the earlier transfers")
        transfer = Transfer(self, link, tensor, sending)
        transfer.direction.refuse_if_ended()
        if in_batch or peer == self.bootstrap.rank:
            self._gathered.append(transfer)
            if not in_batch and 2 * sum(each.sending for each in self._gathered) == len(self._gathered):
                self.launch_gathered()
        elif link.is_open:
            self._launch([transfer])
        else:
            _launch_in_background([transfer], None)
        return transfer

    def launch_if_gathered(self, transfer: Transfer) -> None:
        if transfer in self._gathered:
            self.launch_gathered()

    def launch_gathered(self) -> None:
        transfers, self._gathered = self._gathered, []
        self._launch(transfers)

    def drop_gathered(self, error: BaseException) -> None:
        transfers, self._gathered = self._gathered, []
        _drop(transfers, error)

    def check(self) -> None:
        """Raise what finished transfers have found. The others may rightly be waiting for a later call."""
        for link in list(self._links.values()):
            for direction in link.directions:
                direction.check()

    def finish(self, reason: AllsumError) -> None:
        """Wait for every send, and for the receives that a caller has waited for. Give up the others."""
        self.launch_gathered()
        for link in self._links.values():
            link.outgoing.worker.stop()
            for event in (link.outgoing.latest, link.incoming.awaited):
                if event is not None:
                    event.synchronize()
        for link in self._links.values():
            link.incoming.give_up_unawaited(reason)
            link.incoming.worker.stop()

    def abort(self, reason: AllsumError) -> None:
        self.drop_gathered(reason)
        for link in self._links.values():
            link.end(self.bootstrap.job.cause or reason)

    @staticmethod
    def _launch(transfers: Sequence[Transfer]) -> None:
        """Every rank takes the links and directions in the same order. So no cycle of waits can form, even where the
        GPU runs the streams one after another."""
        now, later = [], []
        try:
            # Opening a link or loading a kernel waits for every running kernel, so all of that precedes any launch.
            for link in sorted({each.link for each in transfers if not each.link.is_open}, key=lambda each: each.peer):
                link.open()
            in_order = sorted(transfers, key=lambda each: each.direction.ends)
            for direction, own in itertools.groupby(in_order, lambda each: each.direction):
                while some := list(itertools.islice(own, MOST_TRANSFERS)):
                    if some[0].link.launches_wait and not torch.cuda.is_current_stream_capturing():
                        later.append(some)
                    else:
                        direction.worker.jobs.join()
                        now.append((some, _prepare(some)))
            for some, launch in now:
                launch()
                for transfer in some:
                    transfer.outcome.set_result(None)
        except BaseException as error:
            _drop([each for each in transfers if not each.outcome.done()], error)
            raise
        for before, some in zip([None, *later], later, strict=False):
            _launch_in_background(some, before and before[0])


def _prepare(transfers: Sequence[Transfer]) -> Callable[[], None]:
    """Returns what launches these, which go in one direction."""
    direction = transfers[0].direction
    exchange = direction.prepare(*([x.tensor for x in transfers if x.sending is kind] for kind in (True, False)))

    def launch() -> None:
        for transfer in transfers:
            direction.stream.wait_event(transfer.ready)
        serial, ended = exchange()
        for transfer in transfers:
            transfer.tensor, transfer.serial, transfer.ended = None, serial, ended

    return launch


def _launch_in_background(transfers: Sequence[Transfer], after: Any) -> None:
    first, *others = transfers

    def launch() -> None:
        try:
            if after:
                concurrent.futures.wait([after.outcome])
            first.link.open()
            _prepare(transfers)()
        except BaseException as error:
            _drop(others, error)
            first.direction.end(error)
            raise
        for transfer in others:
            transfer.outcome.set_result(None)

    first.direction.worker.submit(launch, first)


def _drop(transfers: Sequence[Transfer], error: BaseException) -> None:
    for transfer in transfers:
        transfer.direction.end(error)
        transfer.give_up(error)
