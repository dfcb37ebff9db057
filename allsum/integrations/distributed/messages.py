"""Point-to-point calls on host tensors, with the rules of Gloo: tags, any source, and progress in the background.

Each ordered pair of ranks has a communicator of two, opened at its first message, and a thread at each end. A message
is an envelope and then the data. One that no receive matches yet is held, so that it does not block those behind it.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch

from allsum.collectives.communicator import Communicator
from allsum.errors import AllsumError, MismatchError, RankLostError, RankTimeoutError
from allsum.integrations.distributed.bootstrap import Bootstrap, blaming, pauses
from allsum.integrations.distributed.failures import BackgroundThread, Failures
from allsum.integrations.distributed.queues import Worker
from allsum.integrations.distributed.work import HostWork

_SENDER, _RECEIVER = 0, 1


class _Envelope(NamedTuple):
    tag: int
    elements: int
    dtype: torch.dtype


class Message(HostWork):
    """A send or a receive. Its time limit starts with `wait`, since a receive may be posted long before its send."""

    def __init__(self, post: "Post", tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        super().__init__([tensor], post.failures, peer)
        self.peer, self.envelope, self._post = peer, _Envelope(tag, tensor.numel(), tensor.dtype), post

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._post.bootstrap.timeout_seconds
        if not self.finish_within(seconds):
            ranks = self._post.others if self.peer is None else [self.peer]
            whom = "no rank answered" if self.peer is None else f"rank {self.peer} did not answer"
            self._post.close(error := RankTimeoutError(f"{whom} a point-to-point call within {seconds:g} s", ranks))
            raise error
        return True

    def fail(self, error: BaseException) -> None:
        if self._post.closed is None:
            super().fail(error)
        else:  # this rank gave it up, and knows why
            self.outcome.set_exception(error)

    def _source_rank(self) -> int | None:
        return self.peer

    source_rank = _source_rank

    def accepts(self, source: int, envelope: _Envelope) -> bool:
        return self.peer in (None, source) and self.envelope.tag == envelope.tag


class Post:
    def __init__(self, bootstrap: Bootstrap, failures: Failures, has_left: Callable[[int], bool]) -> None:
        self.bootstrap, self.failures, self._has_left = bootstrap, failures, has_left
        self.others = [rank for rank in range(bootstrap.size) if rank != bootstrap.rank]
        self._changed = threading.Condition()  # guards the rest
        self._senders: dict[int, Worker] = {}
        self._receivers: dict[int, threading.Thread] = {}
        self._links: dict[tuple[int, int], Communicator] = {}
        self._posted: list[Message] = []
        self._held: list[tuple[int, _Envelope, torch.Tensor]] = []
        self._ended: dict[int, Exception] = {}  # why no more will come from a rank
        self.closed: AllsumError | None = None

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Message:
        message = Message(self, tensor, peer, tag)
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
        message = Message(self, tensor, peer, tag)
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
                last = Message(self, torch.empty(0), peer, 0)
                sender.submit(lambda: None, last)
                last.wait()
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
            for ends, link in self._links.items():
                if not (orderly and ends in sent):
                    link.abort(reason)
            self._fail_hopeless()
            self._changed.notify_all()
        for sender in self._senders.values():
            sender.stop()
        for receiver in self._receivers.values():
            receiver.join()

    def _refuse_if_closed(self) -> None:
        if self.closed is not None:
            raise self.closed

    def _link(self, source: int, destination: int) -> Communicator:
        """Joining cannot be interrupted, so each end first waits in the store until the other is coming too."""
        ends, store = (source, destination), self.bootstrap.store
        if ends in self._links:
            return self._links[ends]
        peer = source + destination - self.bootstrap.rank
        store.set(f"{ends}/{self.bootstrap.rank}", "")
        for _ in pauses():
            self._refuse_if_closed()
            if self._has_left(peer):
                raise RankLostError(f"rank {peer} left the group before a point-to-point call with it", [peer])
            if store.check([f"{ends}/{peer}"]):
                break
        with blaming(ends):
            link = self.bootstrap.join("messages", ends, timed=False)
        with self._changed:
            self._refuse_if_closed()
            self._links[ends] = link
        return link

    def _send(self, peer: int, message: Message) -> None:
        link = self._link(self.bootstrap.rank, peer)
        with blaming((self.bootstrap.rank, peer)):
            try:
                link.broadcast_object(message.envelope, root=_SENDER)
                link.send(message.tensors[0], _RECEIVER)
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
            with blaming((source, self.bootstrap.rank)):
                envelope = link.broadcast_object(None, root=_SENDER)
                with self._changed:
                    message = self._claim(source, envelope)
                fits = message is not None and message.envelope == envelope
                target = (
                    message.tensors[0] if message and fits else torch.empty(envelope.elements, dtype=envelope.dtype)
                )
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
        message.peer, wanted, rank = source, message.envelope, self.bootstrap.rank
        if wanted != sent:
            text = f"rank {source} sends {sent.elements} × {sent.dtype} to rank {rank}, which expects "
            error = MismatchError(f"{text}{wanted.elements} × {wanted.dtype}", {source, rank})
            message.source = error  # the link is sound, so other errors are apart from this one
            return message.fail(error)
        if data is not None:
            with torch.inference_mode():
                message.tensors[0].copy_(data.view(message.tensors[0].shape))
        message.outcome.set_result(None)

    def _fail_hopeless(self) -> None:
        """A receive that nobody answers loses no data, so it is an error only to a caller that awaits it."""
        for message in list(self._posted):
            sources = self.others if message.peer is None else [message.peer]
            ended = [self._ended[source] for source in sources if source in self._ended]
            if error := self.closed or (ended[0] if ended and len(ended) == len(sources) else None):
                self._posted.remove(message)
                message.outcome.set_exception(error)
