"""Where a group's collectives run, in the order of the calls: a thread for host tensors, a stream for a GPU's.

A blocking call runs in the caller's own thread and stream, so only `async_op` pays for the detour.
"""

import queue
import threading
from collections.abc import Callable, Sequence

import torch

from allsum.collectives import requests
from allsum.collectives.communicator import Communicator
from allsum.integrations.distributed.work import GpuWork, HostWork

Action = Callable[[Communicator], object]
Tensors = Sequence[torch.Tensor]

_MOST_ALL_REDUCES = 1024


class Worker:
    """A thread that does jobs in order. It starts with the first one."""

    def __init__(self, name: str) -> None:
        self.jobs: queue.Queue[tuple[Callable[[], object], HostWork] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def submit(self, job: Callable[[], object], work: HostWork) -> None:
        self.jobs.put((job, work))
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        """Return once the jobs so far have ended."""
        if self._thread.is_alive():
            self.jobs.put(None)
            self._thread.join()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _serve(self) -> None:
        while item := self.jobs.get():
            _settle(*item)
            del item  # and with it the tensors
            self.jobs.task_done()
        self.jobs.task_done()


def _settle(job: Callable[[], object], work: HostWork) -> None:
    try:
        with torch.inference_mode():
            job()
    except Exception as error:
        work.outcome.set_exception(error)
    else:
        work.outcome.set_result(None)


class Queue:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._all_reduces: dict[tuple[object, ...], Callable[[None], None]] = {}

    def ready(self) -> Communicator:
        """The communicator, for a call that must follow all earlier ones. It orders those on a GPU by itself."""
        return self._comm

    def all_reduce(self, x: torch.Tensor, op: str) -> None:
        """Blocking, on a contiguous tensor. This is the call whose host time shows, so it has a shorter key."""
        comm, key = self.ready(), (x.data_ptr(), x.numel(), x.dtype, op)
        if (run := self._all_reduces.get(key)) is None:
            if len(self._all_reduces) >= _MOST_ALL_REDUCES:
                self._all_reduces.clear()
            flat = x.detach().view(-1)
            step, _ = comm._steps.for_collective((requests.all_reduce, None, op), flat, flat, None)
            run = self._all_reduces[key] = step.run
        run(None)


class HostQueue(Queue):
    """A future's callbacks run on the thread, and may make calls and wait for them, as DDP's PowerSGD hook does.

    Those calls run at once. So on every rank they directly follow the call that led to them, whatever else is queued.
    """

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._worker = Worker("allsum-collectives")
        self.stop = self._worker.stop

    def ready(self) -> Communicator:
        if self._worker.jobs.unfinished_tasks and not self._worker.is_current():
            self._worker.jobs.join()
        return self._comm

    def submit(self, action: Action, results: Tensors, inputs: Tensors) -> HostWork:
        work = HostWork(results)
        (_settle if self._worker.is_current() else self._worker.submit)(lambda: action(self._comm), work)
        return work


class GpuQueue(Queue):
    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        # With priority, its few blocks need not queue behind the whole grid of a kernel that it should overlap.
        self.stream = torch.cuda.Stream(comm.device, priority=-1)
        self._called = torch.cuda.Event()

    def submit(self, action: Action, results: Tensors, inputs: Tensors) -> GpuWork:
        self._called.record(torch.cuda.current_stream(self.stream.device_index))
        self._called.wait(self.stream)
        with self.stream, torch.inference_mode():
            action(self._comm)
        for tensor in (*results, *inputs):
            if not tensor.is_sparse:
                tensor.record_stream(self.stream)
        work = GpuWork(results)
        work.mark(self.stream)
        return work
