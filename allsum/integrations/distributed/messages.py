"""Point-to-point calls on host tensors, with the rules of Gloo: tags, any source, and progress in the background.

Each ordered pair of ranks has a communicator of two, opened at its first message, and a thread at each end. A message
is an envelope and then the data. One that no receive matches yet is held, so that it does not block those behind it.
"""

import contextlib
import math
import threading
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from allsum.collectives.bootstrap.store import pauses
from allsum.collectives.communicator import Communicator
from allsum.collectives.health.wording import for_members, pair_mismatch
from allsum.errors import AllsumError, RankError
from allsum.integrations.distributed.bootstrap import Bootstrap
from allsum.integrations.distributed.failures import BackgroundThread, Failures
from allsum.integrations.distributed.queues import Worker
from allsum.integrations.distributed.waits import POLL_SECONDS
from allsum.integrations.distributed.work import HostWork

_SENDER, _RECEIVER = 0, 1
_GRACE_SECONDS = 0.4  # a rank that has left may have done its part of opening a link just before
_STORE_SECONDS = 0.5  # for a thread that is in the store, whose server may be frozen or have just died


class _Envelope(NamedTuple):
    tag: int
    elements: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.elements} × {self.dtype}"


class Message(HostWork):
    """A send or a receive. Its time limit starts with `wait`, since a receive may be posted long before its send."""

    def __init__(self, post: "Post", verb: str, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        super().__init__(post.failures, post.waits, peer)
        self._verb, self.tensor = verb, tensor
        self.peer, self.envelope, self._post = peer, _Envelope(tag, tensor.numel(), tensor.dtype), post

    def wait(self, seconds: float | None) -> None:
        if not self.ends_within(POLL_SECONDS):
            try:
                self._await(seconds or self._post.bootstrap.timeout_seconds)
            except RankError as error:
                self._post.close(error)
                raise
        super().wait(None)

    def _await(self, seconds: float) -> None:
        peers = set(self._post.others if self.peer is None else [self.peer])
        whom = "any rank" if self.peer is None else f"rank {self._post.bootstrap.world_ranks[self.peer]}"
        with self._waits.watched(f"{self._verb} {whom}", seconds) as wait:
            while not self.ends_within(POLL_SECONDS):
                wait.poll(peers - self._waits.gone())  # only its link knows if a rank did its part before it left

    def fail(self, error: BaseException) -> None:
        if self._post.closed is None:
            super().fail(error)
        else:  # this rank gave it up, and knows why
            self.give_up(error)

    def accepts(self, source: int, envelope: _Envelope) -> bool:
        return self.peer in (None, source) and self.envelope.tag == envelope.tag


class Post:
    def __init__(self, bootstrap: Bootstrap, failures: Failures) -> None:
        self.bootstrap, self.failures, self.waits = bootstrap, failures, bootstrap.waits
        self.others = [rank for rank in range(bootstrap.size) if rank != bootstrap.rank]
        self._changed = threading.Condition()  # guards the rest
        self._senders: dict[int, Worker] = {}
        self._receivers: dict[int, threading.Thread] = {}
        self._links: dict[tuple[int, int], Communicator] = {}
        self._in_store: set[tuple[int, int]] = set()  # the links whose other end has yet to come
        self._posted: list[Message] = []
        self._held: list[tuple[int, _Envelope, torch.Tensor]] = []
        self._ended: dict[int, Exception] = {}  # why no more will come from a rank
        self.closed: AllsumError | None = None

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Message:
        message = Message(self, "send to", tensor, peer, tag)
        with self._changed:
            self._refuse_if_closed()
            if peer == self.bootstrap.rank:
                self._arrive(peer, message.envelope, tensor.detach().flatten().clone())
                message.outcome.set_result(None)
                return message
            if peer not in self._senders:
                self._senders[peer] = Worker(f"allsum-send-{peer}")
            self._senders[peer].submit(lambda: self._send(peer, message), message)
        return message

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Message:
        message = Message(self, "recv from", tensor, peer, tag)
        with self._changed:
            self._refuse_if_closed()
            for index, (source, envelope, data) in enumerate(self._held):
                if message.accepts(source, envelope):
                    del self._held[index]
                    self._hand_over(message, source, envelope, data)
                    return message
            self._posted.append(message)
            self._fail_hopeless()
            for source in self.others:
                if peer in (None, source) and source not in self._receivers:
                    thread = BackgroundThread(target=self._listen, args=[source], name=f"allsum-recv-{source}")
                    thread.daemon, self._receivers[source] = True, thread
                    thread.start()
            self._changed.notify_all()
        return message

    def finish_sends(self) -> None:
        """Wait for them, within the group's timeout."""
        for peer, sender in list(self._senders.items()):
            if sender.jobs.unfinished_tasks:
                last = Message(self, "send to", torch.empty(0), peer, 0)
                sender.submit(lambda: None, last)
                last.wait(None)
                sender.jobs.join()

    def close(self, reason: AllsumError, *, orderly: bool = False) -> None:
        """Fail whatever is unfinished. Once this returns, no tensor is touched any more.

        A finished send may still be unread. If `orderly`, its link stays sound, so that the receiver gets it.
        """
        with self._changed:
            self.closed = self.closed or reason
            sent = {
                (self.bootstrap.rank, peer) for peer, each in self._senders.items() if not each.jobs.unfinished_tasks
            }
            cause = self.bootstrap.job.cause or reason  # a rank that gives up at an error is not at fault itself
            for ends, link in self._links.items():
                if not (orderly and ends in sent):
                    link.abort(cause)
            self._fail_hopeless()
            self._changed.notify_all()
        rank, deadline = self.bootstrap.rank, time.monotonic() + _STORE_SECONDS

        def patience(ends: tuple[int, int]) -> float | None:
            """A thread in the store has no link, and now gets none."""
            return max(deadline - time.monotonic(), 0) if ends in self._in_store else None

        for peer, sender in self._senders.items():
            sender.stop(patience((rank, peer)))
        for peer, receiver in self._receivers.items():
            receiver.join(patience((peer, rank)))

    def _refuse_if_closed(self) -> None:
        if self.closed is not None:
            raise self.closed

    def _link(self, source: int, destination: int) -> Communicator:
        if (ends := (source, destination)) in self._links:
            return self._links[ends]
        with self._changed:
            self._refuse_if_closed()
            self._in_store.add(ends)
        self._await_peer(ends, peer := source + destination - self.bootstrap.rank)
        with self._changed:
            self._refuse_if_closed()
            self._in_store.remove(ends)

        def guard(_: frozenset[int]) -> None:
            self._refuse_if_closed()
            self._refuse_if_gone({peer}, _GRACE_SECONDS)

        with self.waits.blaming():
            link = self.bootstrap.join_for_messages(ends, guard)
        with self._changed:
            self._refuse_if_closed()
            self._links[ends] = link
        return link

    def _await_peer(self, ends: tuple[int, int], peer: int) -> None:
        """Joining has a deadline, so each end first waits in the store until the other is coming too."""
        store, needed = self.bootstrap.store, {peer}
        try:
            store.set(f"{ends}/{self.bootstrap.rank}", "")
            for _ in pauses():
                self._refuse_if_closed()
                self._refuse_if_gone(needed)
                if store.check([f"{ends}/{peer}"]):
                    return
        except dist.DistError:
            time.sleep(_STORE_SECONDS / 2)  # for the watchdog to see who has left. Rank 0 usually serves the store
            self._refuse_if_gone(needed)
            self._refuse_if_gone({rank for rank in self.others if self.bootstrap.world_ranks[rank] == 0})
            raise

    def _refuse_if_gone(self, ranks: set[int], for_seconds: float = 0.0) -> None:
        if lost := ranks & self.waits.gone(for_seconds):
            with self.waits.watched("a point-to-point call", math.inf) as wait:
                wait.poll(lost, lost)

    def _send(self, peer: int, message: Message) -> None:
        link = self._link(self.bootstrap.rank, peer)
        with self.waits.blaming():
            try:
                link.broadcast_object(message.envelope, root=_SENDER)
                link.send(message.tensor, _RECEIVER)
            except Exception as error:
                link.abort(error)  # or the next message's data would pass for this one's
                raise

    def _listen(self, source: int) -> None:
        try:
            link = self._link(source, self.bootstrap.rank)
            with torch.inference_mode():
                while self._await_demand(source):
                    self._receive_one(link, source)
        except Exception as error:
            with self._changed:
                self._ended[source] = error
                self._fail_hopeless()

    def _await_demand(self, source: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or any(each.peer in (None, source) for each in self._posted))
            return self.closed is None

    def _receive_one(self, link: Communicator, source: int) -> None:
        message = None
        try:
            with self.waits.blaming():
                envelope = link.broadcast_object(None, root=_SENDER)
                with self._changed:
                    message = self._claim(source, envelope)
                fits = message is not None and message.envelope == envelope
                target = message.tensor if message and fits else torch.empty(envelope.elements, dtype=envelope.dtype)
                link.recv(target, _SENDER)
        except Exception as error:
            link.abort(error)
            if message is not None:
                message.source = source
                message.fail(error)
            raise
        if message is None:
            with self._changed:
                self._arrive(source, envelope, target)
        else:
            self._hand_over(message, source, envelope, None if fits else target)

    def _claim(self, source: int, envelope: _Envelope) -> Message | None:
        with contextlib.suppress(StopIteration):
            return self._posted.pop(next(i for i, each in enumerate(self._posted) if each.accepts(source, envelope)))
        return None

    def _arrive(self, source: int, envelope: _Envelope, data: torch.Tensor) -> None:
        if message := self._claim(source, envelope):
            self._hand_over(message, source, envelope, data)
        else:
            self._held.append((source, envelope, data))

    def _hand_over(self, message: Message, source: int, sent: _Envelope, data: torch.Tensor | None) -> None:
        """Finish a receive. `data` is None when it is already in place."""
        message.peer, members = source, self.bootstrap.world_ranks
        if message.envelope != sent:
            sender, receiver = members[source], members[self.bootstrap.rank]
            error = for_members(pair_mismatch(sender, str(sent), receiver, str(message.envelope)), members)
            message.source = error  # the link is sound, so other errors are apart from this one
            return message.fail(error)
        if data is not None:
            with torch.inference_mode():
                message.tensor.copy_(data.view(message.tensor.shape))
        message.outcome.set_result(None)

    def _fail_hopeless(self) -> None:
        """A receive that nobody answers loses no data, so it is an error only to a caller that awaits it."""
        for message in list(self._posted):
            sources = self.others if message.peer is None else [message.peer]
            ended = [self._ended[source] for source in sources if source in self._ended]
            if error := self.closed or (ended[0] if ended and len(ended) == len(sources) else None):
                self._posted.remove(message)
                message.give_up(error)
