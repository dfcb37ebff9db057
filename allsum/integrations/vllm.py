"""allsum's all-reduce behind the interface of vLLM's `CustomAllreduce`. It needs PyTorch, and not vLLM."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allsum.collectives.algorithms.device.workspace import MOST_GPU_RANKS
from allsum.collectives.bootstrap.membership import Group
from allsum.collectives.communicator import Communicator, resolve_timeout
from allsum.collectives.control.mesh import machine_identity
from allsum.collectives.health.job import Job
from allsum.collectives.startup import resolve_transport, start
from allsum.errors import CudaNotAvailableError
from allsum.runtime.devices import get_gpu

__all__ = ["CustomAllreduce"]

logger = logging.getLogger("allsum")

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class CustomAllreduce:
    """Every rank of `group` makes one together. The group serves only the bootstrap, so Gloo will do.

    Where allsum cannot serve the group, `disabled` is true on every rank, and the caller falls back on its own
    all-reduce. `symm_mem_enabled` tells vLLM's class to leave more sizes to another; here only `max_size` decides.
    """

    def __init__(
        self, group: Any, device: int | str | torch.device, max_size: int = 8192 * 1024, symm_mem_enabled: bool = False
    ) -> None:
        self.group, self.max_size, self.disabled = group, max_size, True
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self.device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if self.device.type not in ("cuda", "cpu"):
            raise ValueError(f"device is {device!r}; expected a CUDA GPU or the CPU")
        if self.device.type == "cuda" and self.device.index is None and torch.cuda.is_available():
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._comm: Communicator | None = None
        if self.world_size > 1:
            self._bootstrap()

    def _bootstrap(self) -> None:
        gpu, obstacle = None, None
        if self.device.type == "cuda":
            try:
                gpu = get_gpu(self.device.index or 0).index
            except CudaNotAvailableError as error:
                obstacle = str(error)
        answers: list[Any] = [None] * self.world_size
        with torch.inference_mode(False):  # Gloo's threads may not write tensors that were made in that mode
            dist.all_gather_object(answers, (os.urandom(16).hex(), machine_identity(), obstacle), self.group)
        names, machines, obstacles = zip(*answers, strict=True)
        if len(set(machines)) > 1:
            obstacles += ("its group spans several machines",)
        if self.world_size > MOST_GPU_RANKS:
            obstacles += (f"its group has {self.world_size} ranks, and the limit is {MOST_GPU_RANKS}",)
        if any(obstacles):
            logger.warning("CustomAllreduce is disabled: %s", next(filter(None, obstacles)))
            return
        with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
            job, members = Job.named("PyTorch", dist.get_rank()), tuple(dist.get_process_group_ranks(self.group))
            self._comm = start(Group(names[0], job, members, gpu, resolve_timeout(None), resolve_transport()[1]))
        self.disabled = False

    def should_custom_ar(self, inp: Tensor) -> bool:
        """Whether `custom_all_reduce` takes this tensor. Any strides and length will do."""
        return not self.disabled and inp.nbytes < self.max_size and inp.dtype in _DTYPES and inp.device == self.device

    def custom_all_reduce(self, input: Tensor) -> Tensor | None:
        """The sum over the ranks, as a new tensor, or None for one that `should_custom_ar` declines."""
        return self.all_reduce(input) if self.should_custom_ar(input) else None

    def all_reduce(self, inp: Tensor, *, out: Tensor | None = None, registered: bool = False) -> Tensor:
        """The sum over the ranks, at any size. No tensor needs registering, so `registered` changes nothing."""
        if self._comm is None:
            raise RuntimeError("this CustomAllreduce is disabled or closed")
        return self._comm.all_reduce(inp, out=torch.empty_like(inp) if out is None else out)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Calls can be captured in a CUDA graph inside this or outside it, as they have no addresses to exchange."""
        yield

    def close(self) -> None:
        comm, self._comm, self.disabled = self._comm, None, True
        if comm is not None:
            comm.close()
