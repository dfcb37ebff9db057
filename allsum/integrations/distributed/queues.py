"""Where a group's collectives run, in the order of the calls: a thread for host tensors, a stream for a GPU's.

A blocking call runs in the caller's own thread and stream, so only `async_op` pays for the detour.

A call that fails in the background, or after a part of it was made, ends its queue on every rank. Otherwise this
rank's next call would pair with the one that its peers are still in.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch

from allsum.collectives.communicator import Communicator
from allsum.integrations.distributed import tensors
from allsum.integrations.distributed.failures import BackgroundThread, Failures, in_background, refusal_after
from allsum.integrations.distributed.waits import Waits
from allsum.integrations.distributed.work import GpuWork, HostWork

Call = Callable[[Communicator], object]
Tensors = Sequence[torch.Tensor]


class Worker:
    """A thread that does jobs in order. It starts with the first one."""

    def __init__(self, name: str) -> None:
        self.jobs: queue.Queue[tuple[Callable[[], object], HostWork] | None] = queue.Queue()
        self._thread = BackgroundThread(target=self._serve, name=name, daemon=True)

    def submit(self, job: Callable[[], object], work: HostWork) -> None:
        self.jobs.put((job, work))
        if self._thread.ident is None:
            self._thread.start()

    def stop(self, seconds: float | None = None) -> None:
        """Return once the jobs so far have ended, or after `seconds`."""
        if self._thread.is_alive():
            self.jobs.put(None)
            self._thread.join(seconds)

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
        work.fail(error)
    else:
        work.outcome.set_result(None)


class Queue:
    def __init__(self, comm: Communicator, failures: Failures, waits: Waits) -> None:
        self._comm, self._failures, self._waits = comm, failures, waits
        self._error: BaseException | None = None  # what ended it

    def ready(self) -> Communicator:
        """The communicator, for a call that must follow all earlier ones. It orders those on a GPU by itself."""
        if self._error is not None:
            self._refuse(self._error)
        return self._comm

    def run(self, calls: Sequence[Call]) -> None:
        """Make the calls that one of PyTorch's stands for."""
        comm, begun = self.ready(), False
        try:
            # This mode may write any tensor, whether it needs a gradient or was itself made for inference.
            with torch.inference_mode():
                for call in calls:
                    call(comm)
                    begun = True
        except BaseException as error:
            if begun or in_background():
                self._end(error)
            raise

    def all_reduce(self, x: torch.Tensor, op: str) -> bool:
        """Blocking. This is the call whose host time shows, so it goes straight through. False leaves `x` to `run`."""
        special = x.layout is not torch.strided or x.is_nested or x.is_quantized or x.is_neg() or x.is_conj()
        if special or x.requires_grad or not x.data_ptr() or not x.numel():  # a ZeroTensor has no memory
            return False
        comm = self.ready()
        try:
            comm.all_reduce(x := tensors.squeezed(x) if 1 in x.shape else x, op, out=x)
        except BaseException as error:
            if in_background():
                self._end(error)
            raise
        return True

    def _end(self, error: BaseException) -> None:
        self._error = error
        self._comm.abort(error)
        self._failures.record(self, error)
        if not in_background():
            self._failures.mark_seen(self)

    def _refuse(self, cause: BaseException) -> NoReturn:
        if not in_background():
            self._failures.mark_seen(self)
        raise refusal_after(cause, "this group's collectives") from cause


class HostQueue(Queue):
    """A future's callbacks run on the thread, and may make calls and wait for them, as DDP's PowerSGD hook does.

    Those calls run at once. So on every rank they directly follow the call that led to them, whatever else is queued.
    """

    def __init__(self, comm: Communicator, failures: Failures, waits: Waits) -> None:
        super().__init__(comm, failures, waits)
        self._worker = Worker("allsum-collectives")
        self.stop = self._worker.stop

    def ready(self) -> Communicator:
        if self._worker.jobs.unfinished_tasks and not self._worker.is_current():
            self._worker.jobs.join()
        if self._error is not None:
            self._refuse(self._error)
        return self._comm

    def submit(self, calls: Sequence[Call], results: Tensors, inputs: Tensors) -> HostWork:
        work = HostWork(results, self._failures, self._waits, self)
        (_settle if self._worker.is_current() else self._worker.submit)(lambda: self.run(calls), work)
        return work


class GpuQueue(Queue):
    def __init__(self, comm: Communicator, failures: Failures, waits: Waits) -> None:
        super().__init__(comm, failures, waits)
        # With priority, its few blocks need not queue behind the whole grid of a kernel that it should overlap.
        self.stream = torch.cuda.Stream(comm.device, priority=-1)
        self._called = torch.cuda.Event()

    def submit(self, calls: Sequence[Call], results: Tensors, inputs: Tensors) -> GpuWork:
        self._called.record(torch.cuda.current_stream(self.stream.device_index))
        self._called.wait(self.stream)
        with self.stream:
            self.run(calls)
        for tensor in (*results, *inputs):
            if not tensor.is_sparse:
                tensor.record_stream(self.stream)
        work = GpuWork(results, self._waits)
        work.mark(self.stream, self._comm.check)
        return work
