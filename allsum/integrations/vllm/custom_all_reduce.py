"""allsum's collectives behind the interface of vLLM's `CustomAllreduce`. It needs PyTorch, and not vLLM."""

import contextlib
import logging
import os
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

logger = logging.getLogger("allsum")

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class CustomAllreduce:
    """Every rank of `group` makes one together. The group serves only the bootstrap, so Gloo will do.

    Where allsum cannot serve the group, `disabled` is true on every rank, and the caller falls back on its own
    collectives. The arguments for multicast (MNNVL) and symmetric memory divide sizes among kernels that only vLLM has,
    and change nothing here.
    """

    # Models read these before they go around the class with kernels of their own.
    fully_connected, mnnvl_lamport_ag_multicast_ptr = False, 0

    def __init__(
        self,
        group: Any,
        device: int | str | torch.device,
        max_size: float = 8 << 20,
        max_all_gather_size: float = 2 << 20,
        max_mnnvl_all_gather_size: int | None = None,
        max_reduce_scatter_size: float = 16 << 20,
        max_mnnvl_reduce_scatter_size: int = 16 << 20,
        max_mnnvl_multimem_reduce_scatter_size: int = 64 << 20,
        symm_mem_enabled: bool = False,
        *,
        register_graph_buffers: bool = True,
    ) -> None:
        self.group, self.max_size, self.disabled = group, max_size, True
        self.max_all_gather_size, self.max_reduce_scatter_size = max_all_gather_size, max_reduce_scatter_size
        self._registers = register_graph_buffers
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self.device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if self.device.type not in ("cuda", "cpu"):
            raise ValueError(f"device is {device!r}; expected a CUDA GPU or the CPU")
        if self.device.type == "cuda" and self.device.index is None and torch.cuda.is_available():
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.communicator: Communicator | None = None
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
        job, members = Job.named("PyTorch", dist.get_rank()), tuple(dist.get_process_group_ranks(self.group))
        if any(obstacles):
            logger.warning(
                "allsum leaves the collectives of ranks %s to vLLM: %s", list(members), next(filter(None, obstacles))
            )
            return
        with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
            self.communicator = start(Group(names[0], job, members, gpu, resolve_timeout(None), resolve_transport()[1]))
        self.disabled = False

    def should_custom_ar(self, inp: Tensor) -> bool:
        """Whether `custom_all_reduce` takes this tensor. Any strides and length will do."""
        return self._takes(inp) and inp.nbytes < self.max_size

    def custom_all_reduce(self, input: Tensor) -> Tensor | None:
        """The sum over the ranks, as a new tensor, or None for one that `should_custom_ar` declines."""
        return self.all_reduce(input) if self.should_custom_ar(input) else None

    def all_reduce(self, inp: Tensor, *, out: Tensor | None = None, registered: bool = False) -> Tensor:
        """The sum over the ranks, at any size. Any tensor will do, so `registered` changes nothing."""
        return self._open().all_reduce(inp, out=torch.empty_like(inp) if out is None else out)

    def should_custom_all_gather(self, inp: Tensor) -> bool:
        return self._takes(inp) and inp.nbytes <= self.max_all_gather_size

    def custom_all_gather(self, inp: Tensor) -> Tensor | None:
        """Every rank's rows, or None for a tensor that `should_custom_all_gather` declines."""
        return self._open().all_gather(inp) if self.should_custom_all_gather(inp) else None

    def should_custom_reduce_scatter(self, inp: Tensor) -> bool:
        return self._takes(inp) and inp.nbytes <= self.max_reduce_scatter_size and len(inp) % self.world_size == 0

    def should_mnnvl_multimem_reduce_scatter(self, inp: Tensor) -> bool:
        return False

    def custom_reduce_scatter(self, inp: Tensor) -> Tensor | None:
        """This rank's rows of the sum, or None for a tensor that `should_custom_reduce_scatter` declines."""
        return self._open().reduce_scatter(inp) if self.should_custom_reduce_scatter(inp) else None

    def capture(self) -> contextlib.AbstractContextManager[None]:
        """Collective. Peers read the inputs of the calls captured inside where they lie. Others are copied first."""
        return self.communicator.capture() if self.communicator and self._registers else contextlib.nullcontext()

    def close(self) -> None:
        comm, self.communicator, self.disabled = self.communicator, None, True
        if comm is not None:
            comm.close()

    def _takes(self, inp: Tensor) -> bool:
        return not self.disabled and inp.dtype in _DTYPES and inp.device == self.device

    def _open(self) -> Communicator:
        if self.communicator is None:
            raise RuntimeError("this CustomAllreduce is disabled or closed")
        return self.communicator
