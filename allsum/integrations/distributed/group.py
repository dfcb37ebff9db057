"""The process group: PyTorch's methods, checked and handed to a queue."""

import atexit
import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum.collectives.communicator import Communicator, resolve_timeout
from allsum.collectives.requests import World
from allsum.errors import AllsumError, RankTimeoutError
from allsum.integrations.distributed import NAME, tensors, transfers
from allsum.integrations.distributed.bootstrap import Bootstrap
from allsum.integrations.distributed.failures import Failures
from allsum.integrations.distributed.messages import Post
from allsum.integrations.distributed.queues import Call, GpuQueue, HostQueue
from allsum.integrations.distributed.tensors import OP_NAMES, Op, plain, require_like, require_list, split_counts
from allsum.integrations.distributed.work import JointWork, Work
from allsum.runtime.arrays import view

Tensors = Sequence[Tensor]

_DONE = Work()
_open: "list[AllsumProcessGroup]" = []


def _with_shorthands(options: type) -> Callable[[Callable[..., Work]], Callable[..., Work]]:
    """Let PyTorch expand forms such as `group.broadcast(tensor, 0)`. It then calls the method again, with `options`."""

    def decorate(method: Callable[..., Work]) -> Callable[..., Work]:
        expand = getattr(dist.ProcessGroup, method.__name__)

        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Work:
            complete = type(kwargs.get("opts") if kwargs or not args else args[-1]) is options
            return (method if complete else expand)(self, *args, **kwargs)

        return call

    return decorate


def _only(items: Sequence[Any], *, sparse: bool = False) -> Any:
    if len(items) != 1:
        raise ValueError(f"{len(items)} tensors were given for one rank; expected one")
    return [plain(item) for item in items[0]] if isinstance(items[0], list) else plain(items[0], sparse=sparse)


def _pairs(outputs: Tensors, inputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(outputs)} outputs and {len(inputs)} inputs; expected as many of each")
    return [(plain(output), plain(x)) for output, x in zip(outputs, inputs, strict=True)]


def _each(collective: Callable[..., None], jobs: Sequence[tuple[Any, ...]]) -> list[Call]:
    def call(job: tuple[Any, ...], comm: Communicator) -> None:
        collective(comm, *job)

    return [functools.partial(call, job) for job in jobs]


class AllsumProcessGroup(dist.ProcessGroup):
    """The communicator for GPU tensors opens at the first such collective, since only that tells the rank's GPU."""

    # PyTorch asks a group's backend for these.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    _device_types = (torch.device("cpu"), torch.device("cuda"))

    def __init__(self, store: Any, rank: int, world_ranks: Sequence[int], timeout: timedelta) -> None:
        super().__init__(rank, size := len(world_ranks))
        self._store, self._world, self._group_name = store, World(rank, size), ""
        self._bootstrap = Bootstrap(store, rank, world_ranks, timeout.total_seconds())
        self._failures = Failures()
        self._host = HostQueue(self._bootstrap.host, self._failures, self._bootstrap.waits)
        self._gpu: GpuQueue | None = None
        self._post = Post(self._bootstrap, self._failures)
        self._links = transfers.Links(self._bootstrap)
        self._coalesced: list[Work] | None = None
        _open.append(self)

    def allreduce(self, operands: Any, opts: Any = None, *others: Any, **keywords: Any) -> Work:
        if type(opts) is c10d.AllreduceOptions and not opts.asyncOp and len(operands) == 1:
            x, op = operands[0], OP_NAMES.get(hash(opts.reduceOp))  # its hash is its code
            if op and type(x) is Tensor and self._queue(x).all_reduce(x, op):
                return _DONE
        return self._allreduce(operands, *(() if opts is None else (opts,)), *others, **keywords)

    def _allreduce(self, operands: Tensors, *options: Any, **keywords: Any) -> Work:
        if not options or type(options[0]) is not c10d.AllreduceOptions:
            return dist.ProcessGroup.allreduce(self, operands, *options, **keywords)
        return self.allreduce_coalesced([_only(operands, sparse=True)], options[0])

    def allreduce_coalesced(self, operands: Tensors, opts: Any = None) -> Work:
        operands, opts = [plain(x, sparse=True) for x in operands], opts or c10d.AllreduceOptions()
        op = Op.of(opts)
        return self._run(_each(tensors.all_reduce, [(x, op) for x in operands]), operands, (), opts)

    def reduce(self, operands: Tensors, opts: Any) -> Work:
        x, op, root = _only(operands), Op.of(opts), self._root(opts)
        return self._run([lambda comm: tensors.reduce(comm, x, op, root)], [x], (), opts)

    @_with_shorthands(c10d.BroadcastOptions)
    def broadcast(self, operands: Tensors, opts: Any) -> Work:
        x, root = _only(operands), self._root(opts)
        return self._run([lambda comm: tensors.broadcast(comm, x, root)], [x], (), opts)

    @_with_shorthands(c10d.AllgatherOptions)
    def allgather(self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs, x = _only(output_lists), _only(inputs)
        require_list("tensor_list", outputs, self._world.size, x)
        require_like("this rank's tensor of tensor_list", [outputs[self._world.rank]], x, x.numel())
        return self._run([lambda comm: tensors.all_gather(comm, outputs, x)], outputs, [x], opts)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        if any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"a list of output_tensor_lists does not hold {len(inputs)} tensors, one for each input")
        jobs = [([plain(outputs[index]) for outputs in output_lists], plain(x)) for index, x in enumerate(inputs)]
        for outputs, x in jobs:
            require_list("output_tensor_lists", outputs, self._world.size, x, x.numel())
        results = [output for outputs in output_lists for output in outputs]
        return self._run(_each(tensors.all_gather, jobs), results, inputs, opts)

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        jobs = _pairs(outputs, inputs)
        for output, x in jobs:
            require_like("output_tensor", [output], x, x.numel() * self._world.size)
        return self._run(_each(tensors.all_gather_single, jobs), outputs, inputs, opts)

    @_with_shorthands(c10d.ReduceScatterOptions)
    def reduce_scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any) -> Work:
        output, inputs, op = _only(outputs), _only(input_lists), Op.of(opts)
        require_list("input_list", inputs, self._world.size, output)
        require_like("this rank's tensor of input_list", [inputs[self._world.rank]], output, output.numel())
        return self._run([lambda comm: tensors.reduce_scatter(comm, output, inputs, op)], [output], inputs, opts)

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        jobs, opts = _pairs(outputs, inputs), opts or c10d.ReduceScatterOptions()
        op = Op.of(opts)
        for output, x in jobs:
            require_like("input", [x], output, output.numel() * self._world.size)
        return self._run(_each(tensors.reduce_scatter_single, [(*job, op) for job in jobs]), outputs, inputs, opts)

    def gather(self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        x, root, outputs = _only(inputs), self._root(opts), []
        if root == self._world.rank:
            require_list("gather_list", outputs := _only(output_lists), self._world.size, x, x.numel())
        return self._run([lambda comm: tensors.gather(comm, outputs, x, root)], outputs, [x], opts)

    def scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any) -> Work:
        output, root, inputs = _only(outputs), self._root(opts), []
        if root == self._world.rank:
            require_list("scatter_list", inputs := _only(input_lists), self._world.size, output, output.numel())
        return self._run([lambda comm: tensors.scatter(comm, output, inputs, root)], [output], inputs, opts)

    def all_to_all_single(
        self, output: Tensor, x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], opts: Any = None
    ) -> Work:
        output, x, size = plain(output), plain(x), self._world.size
        even = not (output_splits or input_splits)
        require_like("output", [output], x, x.numel() if even else None)
        received, sent = (
            split_counts("output", output, output_splits, size),
            split_counts("input", x, input_splits, size),
        )
        counts = (None, None) if even else (received, sent)
        return self._run([lambda comm: tensors.all_to_all_single(comm, output, x, *counts)], [output], [x], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        outputs, inputs = _only([outputs]), _only([inputs])
        for name, given in (("input_tensor_list", inputs), ("output_tensor_list", outputs)):
            require_list(name, given, self._world.size, inputs[0] if inputs else None)
        return self._run([lambda comm: tensors.all_to_all(comm, outputs, inputs)], outputs, inputs, opts)

    # Their names up to PyTorch 2.12.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @_with_shorthands(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        """As with NCCL, it also waits for the group's collectives on the GPU."""
        seconds = opts.timeout.total_seconds()

        def wait_for_all(comm: Communicator) -> None:
            comm.set_timeout(seconds if seconds > 0 else self._bootstrap.timeout_seconds)
            try:
                comm.barrier()
            except RankTimeoutError as error:
                raise RankTimeoutError(
                    f"the timeout of a barrier has passed: {error}", error.ranks, error.world_ranks
                ) from None
            finally:
                comm.set_timeout(self._bootstrap.timeout_seconds)

        transfers.launch_waiting()
        if self._gpu is not None:
            self._gpu.ready().synchronize()
        self._links.check()
        return self._run([wait_for_all], (), (), opts)

    def send(self, operands: Tensors, dst: int, tag: int = 0) -> Work:
        x, peer = _only(operands), self._world.peer(dst, "dst")
        view(x.detach(), "tensor")
        return self._noted(self._links.transfer(x, peer, True) if x.is_cuda else self._post.send(x, peer, tag))

    def recv(self, operands: Tensors, src: int, tag: int = 0) -> Work:
        x, peer = _receptacle(operands), self._world.peer(src, "src")
        return self._noted(self._links.transfer(x, peer, False) if x.is_cuda else self._post.receive(x, peer, tag))

    def recv_anysource(self, operands: Tensors, tag: int = 0) -> Work:
        if (x := _receptacle(operands)).is_cuda:
            raise ValueError(f"src is None and the tensor is on {x.device}; a GPU tensor needs the sender's rank")
        return self._noted(self._post.receive(x, None, tag))

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        transfers.launch_waiting()
        return JointWork(works)

    def set_timeout(self, timeout: timedelta) -> None:
        self._bootstrap.set_timeout(resolve_timeout(timeout.total_seconds()))

    def shutdown(self) -> None:
        """Finish the calls that were made, and raise any error of theirs that no caller has seen."""
        if self not in _open:
            return
        _open.remove(self)
        try:
            self._finish_calls()
            self._failures.raise_unseen(sys.exception())
        finally:
            self._bootstrap.close()

    def abort(self) -> None:
        """Give up on the calls that were made, and on their errors."""
        reason = AllsumError("the process group was aborted")
        self._failures.ignore_all()
        self._links.discard_waiting()
        cause = self._bootstrap.job.cause  # a rank that gives up at an error is not at fault itself
        for comm in list(self._bootstrap.communicators):
            comm.abort(cause)
        self._post.close(reason)
        self.shutdown()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._group_name

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: torch.device) -> "AllsumProcessGroup":
        return self

    def _finish_calls(self) -> None:
        try:
            transfers.launch_waiting()
            self._post.finish_sends()
        finally:
            self._host.stop()
            self._post.close(AllsumError("the process group was destroyed"), orderly=True)

    def _root(self, opts: Any) -> int:
        return self._world.peer(opts.rootRank, "the root")

    def _queue(self, x: Tensor | None) -> HostQueue | GpuQueue:
        if transfers.waiting:
            transfers.launch_waiting()
        if x is None or not x.is_cuda:
            return self._host
        if self._gpu is None:
            comm = self._bootstrap.join("GPU collectives", range(self._world.size), x.device.index)
            self._gpu = GpuQueue(comm, self._failures, self._bootstrap.waits)
        return self._gpu

    def _run(self, calls: Sequence[Call], results: Tensors, inputs: Tensors, opts: Any) -> Work:
        queue = self._queue(next(iter(results or inputs), None))
        if opts is None or opts.asyncOp:
            results, inputs = ([plain(x, sparse=True) for x in given] for given in (results, inputs))
            return self._noted(queue.submit(calls, results, inputs))
        queue.run(calls)
        return _DONE

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _receptacle(operands: Tensors) -> Tensor:
    x = _only(operands)
    tensors.require_writable(x.detach(), "tensor")
    return x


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
