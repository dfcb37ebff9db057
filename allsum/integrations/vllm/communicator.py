"""vLLM's device communicator, with its reductions and gathers on allsum. Transfers and experts stay vLLM's."""

import math
from typing import Any

from torch import Tensor
from vllm.logger import init_logger
from vllm.utils.import_utils import resolve_obj_by_qualname

from allsum.integrations.vllm.custom_all_reduce import CustomAllreduce
from allsum.integrations.vllm.platform import VllmPlatform
from allsum.integrations.vllm.plugin import require_overrides

logger = init_logger("vllm.allsum")

_VllmCommunicator: Any = resolve_obj_by_qualname(VllmPlatform.get_device_communicator_cls())

Sizes = list[int] | None


class AllsumCommunicator(_VllmCommunicator):
    """A group that allsum cannot serve stays with vLLM's own, after a warning from `CustomAllreduce`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        ours = CustomAllreduce(self.cpu_group, self.device, math.inf, math.inf, None, math.inf)
        self._comm: Any = ours.communicator
        if self._comm is not None:
            if theirs := getattr(self, "ca_comm", None):
                theirs.close()
            self.ca_comm = ours  # vLLM captures its graphs inside `ca_comm.capture()`
            logger.info_once("allsum serves all-reduce, all-gather and reduce-scatter, in place of the backends above")

    def all_reduce(self, input_: Tensor) -> Tensor:
        return super().all_reduce(input_) if self._comm is None else self._comm.all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return super().all_gather(input_, dim) if self._comm is None else self._comm.all_gather(input_, axis=dim)

    def all_gatherv(self, input_: Tensor | list[Tensor], dim: int = 0, sizes: Sizes = None) -> Any:
        if self._comm is None:
            return super().all_gatherv(input_, dim, sizes)
        if isinstance(input_, Tensor):
            return self._comm.all_gather(input_, axis=dim, counts=sizes)
        return [self._comm.all_gather(x, axis=dim, counts=sizes) for x in input_]

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        return super().gather(input_, dst, dim) if self._comm is None else self._comm.gather(input_, root=dst, axis=dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return (
            super().reduce_scatter(input_, dim) if self._comm is None else self._comm.reduce_scatter(input_, axis=dim)
        )

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: Sizes = None) -> Tensor:
        if self._comm is None:
            return super().reduce_scatterv(input_, dim, sizes)
        return self._comm.reduce_scatter(input_, axis=dim, counts=sizes)

    def reduce_scatterv_into_output(self, input_: Tensor, output: Tensor, dim: int = -1, sizes: Sizes = None) -> Tensor:
        if self._comm is None:
            return super().reduce_scatterv_into_output(input_, output, dim, sizes)
        return self._comm.reduce_scatter(input_, axis=dim, counts=sizes, out=output)

    def destroy(self) -> None:
        try:
            if self._comm is not None:
                self._comm = None
                self.ca_comm.close()
        finally:
            super().destroy()


require_overrides(AllsumCommunicator, *(name for name in vars(AllsumCommunicator) if not name.startswith("_")))
