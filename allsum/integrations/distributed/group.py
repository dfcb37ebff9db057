"""One rank's part in a process group. csrc/backend.cpp calls these methods, and each hands its call to a queue."""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum.collectives.communicator import Communicator, resolve_timeout
from allsum.collectives.health.stats import Stats
from allsum.collectives.requests import World
from allsum.errors import AllsumError, RankTimeoutError
from allsum.integrations.distributed import calls, tensors
from allsum.integrations.distributed.bootstrap import Bootstrap
from allsum.integrations.distributed.failures import Failures
from allsum.integrations.distributed.messages import Post
from allsum.integrations.distributed.queues import GpuQueue, HostQueue, Queue, found_by
from allsum.integrations.distributed.tensors import OP_NAMES
from allsum.integrations.distributed.transfers import Transfers
from allsum.integrations.distributed.work import Batch, HostWork, Pending
from allsum.runtime.arrays import view

_open: "list[Group]" = []


class Group:
    """The communicator for GPU tensors opens at the first such collective, unless `device_id` tells the rank's GPU.

    `seconds` is the timeout of one call, or None for the group's.
    """

    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap, self._world, self._failures = bootstrap, World(bootstrap.rank, bootstrap.size), Failures()
        self.rank, self.size, self.world_ranks = bootstrap.rank, bootstrap.size, bootstrap.world_ranks
        self._host = HostQueue(bootstrap.host, self._failures, bootstrap)
        self.gpu_queue: GpuQueue | None = None
        self._post, self._transfers = Post(bootstrap, self._failures), Transfers(bootstrap, self._failures)
        self._pools: dict[Any, dict[int, Tensor]] = {}  # the segments of each, by address
        self._is_batching = False
        self._refusal: Exception | None = None  # the first in the batch
        self.recorder: Any = None  # PyTorch's flight recorder, while it follows this group
        _open.append(self)

    @classmethod
    def from_options(cls, options: Any) -> Self:
        """PyTorch lists no members for the default group, and numbers those of others as the default group does."""
        rank, seconds, members = options.group_rank, options.timeout.total_seconds(), options.global_ranks_in_group
        if not members:
            return cls(Bootstrap(options.store, rank, range(options.group_size), seconds, options.group_size, True))
        if default := next((each._bootstrap for each in reversed(_open) if each._bootstrap.is_default), None):
            return cls(default.subgroup(options.store, members, seconds))
        return cls(Bootstrap(options.store, rank, members, seconds, torch.distributed.get_world_size()))

    @property
    def timeout_seconds(self) -> float:
        return self._bootstrap.timeout_seconds

    def set_timeout(self, seconds: float) -> None:
        self._bootstrap.set_timeout(resolve_timeout(seconds))

    def connect(self, device: torch.device) -> Queue:
        if device.type == "cpu":
            return self._host
        return self._gpu(torch.cuda.current_device() if device.index is None else device.index)

    def all_reduce(self, x: Tensor, op: int, on_gpu: bool) -> None:
        """Of a dense tensor with no axis of length 1, on this thread."""
        ((self.gpu_queue or self._gpu(x.device.index)) if on_gpu else self._host).all_reduce(x, OP_NAMES[op])

    def collective(
        self, name: str, arguments: tuple[Any, ...], gpu: int | None, background: bool, seconds: float | None
    ) -> Pending | None:
        steps = getattr(calls, name)(self._world, *arguments)
        if background:
            return self._host.submit(steps, seconds)
        (self._host if gpu is None else self._gpu(gpu)).run(steps, seconds)
        return None

    def barrier(self, background: bool, seconds: float | None) -> Pending | None:
        """As with NCCL, it also waits for the group's collectives on the GPU."""

        def wait_for_all(comm: Communicator) -> None:
            try:
                comm.barrier()
            except RankTimeoutError as error:
                raise RankTimeoutError(
                    f"the timeout of a barrier has passed: {error}", error.ranks, error.world_ranks
                ) from None

        if self.gpu_queue is not None:
            self.gpu_queue.ready().synchronize()
        self._transfers.check()
        if background:
            return self._host.submit([wait_for_all], seconds)
        self._host.run([wait_for_all], seconds)
        return None

    def send(self, operands: Sequence[Tensor], dst: int, tag: int) -> Pending:
        return self._transfer(self._send, operands, dst, tag)

    def recv(self, operands: Sequence[Tensor], src: int | None, tag: int) -> Pending:
        return self._transfer(self._recv, operands, src, tag)

    def start_batch(self) -> None:
        self._is_batching, self._refusal = True, None

    def end_batch(self, works: Sequence[Any]) -> Pending:
        if (refusal := self._refusal) is not None:
            self.drop_batch()
            raise refusal
        self._is_batching = False
        self._transfers.launch_gathered()
        return Batch(works)

    def drop_batch(self) -> None:
        self._is_batching, self._refusal = False, None
        self._transfers.drop_gathered(AllsumError("a later call of its batch was refused"))

    def split(self, store: Any, ranks: Sequence[int], seconds: float | None) -> "Group":
        return Group(self._bootstrap.subgroup(store, ranks, seconds or self.timeout_seconds))

    def shrink(self, excluded: Sequence[int], abort: bool, seconds: float | None) -> "Group":
        """Only the other ranks take part. PyTorch then destroys this group."""
        bootstrap = self._bootstrap.without(excluded, seconds or self.timeout_seconds)
        if abort:
            self.abort()
        return Group(bootstrap)

    def register_pool(self, pool: Any) -> None:
        """Collective: let peers read the memory that a `torch.cuda.MemPool` has so far."""
        known = self._pools.get(pool, {})
        new = {each["address"]: _bytes_of(each) for each in pool.snapshot() if each["address"] not in known}
        self.connect(torch.device("cuda")).ready().register(*new.values())
        self._pools[pool] = known | new

    def unregister_pool(self, pool: Any) -> None:
        if pool not in self._pools:
            raise ValueError("this pool is not registered with this group")
        self.connect(torch.device("cuda")).ready().unregister(*self._pools.pop(pool).values())

    def stats(self) -> Stats:
        return self._host.stats() + self.gpu_queue.stats() if self.gpu_queue else self._host.stats()

    def error_type(self) -> Any:
        errors = (found_by(queue.check) for queue in (self._host, self.gpu_queue, self._transfers) if queue)
        if (error := next(filter(None, errors), None)) is None:
            return c10d.ErrorType.SUCCESS
        return c10d.ErrorType.TIMEOUT if isinstance(error, RankTimeoutError) else c10d.ErrorType.COMM_ERROR

    def shutdown(self) -> None:
        """Finish the calls that were made, and raise any error of theirs that no caller has seen."""
        if self not in _open:
            return
        _open.remove(self)
        self.recorder = None
        try:
            self._finish_calls()
            self._failures.raise_unseen(sys.exception())
        finally:
            self._bootstrap.close()
            self._pools.clear()

    def abort(self) -> None:
        """Give up on the calls that were made, and on their errors."""
        reason = AllsumError("the process group was aborted")
        self._failures.ignore_all()
        cause = self._bootstrap.job.cause  # a rank that gives up at an error is not at fault itself
        for comm in list(self._bootstrap.communicators):
            comm.abort(cause)
        self._transfers.abort(reason)
        self._post.close(reason)
        self.shutdown()

    def _gpu(self, index: int) -> GpuQueue:
        if self.gpu_queue is None:
            comm = self._bootstrap.join("GPU collectives", range(self.size), index)
            self.gpu_queue = GpuQueue(comm, self._failures, self._bootstrap)
        return self.gpu_queue

    def _transfer(self, start: Callable[..., Pending], *arguments: Any) -> Pending:
        """A batch raises at its end. After an error inside one, PyTorch would skip the group's later all-reduces."""
        if not self._is_batching:
            return start(*arguments)
        if self._refusal is None:
            try:
                return start(*arguments)
            except Exception as error:
                self._refusal = error
        refused = HostWork(self._failures, self._bootstrap.waits, self._refusal)
        refused.give_up(self._refusal)
        return refused

    def _send(self, operands: Sequence[Tensor], dst: int, tag: int) -> Pending:
        x, peer = calls.only(operands), self._world.peer(dst, "dst")
        view(x, "tensor")
        return self._transfers.start(x, peer, True, self._is_batching) if x.is_cuda else self._post.send(x, peer, tag)

    def _recv(self, operands: Sequence[Tensor], src: int | None, tag: int) -> Pending:
        tensors.require_writable(x := calls.only(operands), "tensor")
        peer = None if src is None else self._world.peer(src, "src")
        if not x.is_cuda:
            return self._post.receive(x, peer, tag)
        if peer is None:
            raise ValueError(f"src is None and the tensor is on {x.device}; a GPU tensor needs the sender's rank")
        return self._transfers.start(x, peer, False, self._is_batching)

    def _finish_calls(self) -> None:
        reason = AllsumError("the process group was destroyed")
        with contextlib.ExitStack() as steps:  # each runs, from the last to the first
            steps.callback(self._post.close, reason, orderly=True)
            steps.callback(self._transfers.finish, reason)  # giving up a receive halts the GPU calls that follow it
            for queue in filter(None, (self.gpu_queue, self._host)):
                steps.callback(queue.finish)
            steps.callback(self._post.finish_sends)


def _bytes_of(segment: dict[str, Any]) -> Tensor:
    device = torch.device("cuda", segment["device"])
    storage = torch._C._construct_storage_from_data_pointer(segment["address"], device, segment["total_size"])
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


@atexit.register
def _stop_at_exit() -> None:
    """End the groups' threads. The communicators then close themselves, and report what their GPU calls found."""
    crash, failed = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None), False
    for group in _open[::-1]:
        try:
            if crash is None:
                group._finish_calls()
            group._failures.raise_unseen(crash)
        except Exception:
            traceback.print_exc()
            failed = True
        if crash is not None:
            group.abort()
    if failed and crash is None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to change the status


os.register_at_fork(after_in_child=_open.clear)
