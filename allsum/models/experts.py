"""A feed-forward block that is a mixture of experts. Each rank holds whole experts, and routes some of the tokens."""

from typing import Any

import numpy as np

from allsum import kernels
from allsum.collectives.communicator import Communicator
from allsum.collectives.ops.experts import default_placement
from allsum.models.checkpoint import Checkpoint
from allsum.models.config import Mixture, divide
from allsum.runtime.arrays import Array, to_device


class Experts:
    """The bits depend neither on the ranks nor on the other tokens."""

    def __init__(
        self, comm: Communicator, checkpoint: Checkpoint, mixture: Mixture, layer: str, dtype: str, xp: Any
    ) -> None:
        self._comm, self._mixture, self._xp, hidden = comm, mixture, xp, checkpoint.config.hidden
        own = [expert for expert, rank in enumerate(default_placement(mixture.experts, comm.size)) if rank == comm.rank]
        gate_ups, downs = (
            np.empty((len(own), 2 * mixture.inner, hidden), dtype),
            np.empty((len(own), hidden, mixture.inner), dtype),
        )
        for expert, gate_up, down in zip(own, gate_ups, downs, strict=True):
            for name, weight in zip(mixture.names_of(expert), (*np.split(gate_up, 2), down), strict=True):
                weight[...] = checkpoint.read(f"{layer}.{name}.weight", dtype)
        router = checkpoint.read(f"{layer}.{mixture.block}.gate.weight", dtype)
        self._router, self._gate_up, self._down = (to_device(each, comm.device) for each in (router, gate_ups, downs))

    def __call__(self, x: Array) -> Array:
        """Every rank has all of `x`, and gets the whole result."""
        comm, shares = self._comm, divide(len(x), self._comm.size)
        x, counts = x[shares[comm.rank].start : shares[comm.rank].stop], list(map(len, shares))
        ids, weights = self._route(x)
        rows, route = comm.dispatch(x, ids, self._mixture.experts, max_tokens=None if self._xp is np else max(counts))
        gate, up = self._xp.split(kernels.grouped_linear(rows, self._gate_up, route.offsets), 2, axis=1)
        outputs = kernels.grouped_linear(kernels.swiglu(gate, up), self._down, route.offsets)
        return comm.all_gather(comm.combine(outputs, route, weights), counts=counts)

    def _route(self, x: Array) -> tuple[Array, Array]:
        """The likeliest experts first, and among equals the first."""
        xp, chances = self._xp, kernels.softmax(kernels.linear(x, self._router, segments=1).astype("float32"))
        ids, weights = (xp.empty((self._mixture.chosen, len(x)), dtype) for dtype in ("int32", "float32"))
        tokens = xp.arange(len(x))
        for own, weight in zip(ids, weights, strict=True):
            weight[...] = chances[tokens, kernels.argmax(chances, out=own)]
            chances[tokens, own] = -1
        return ids.T, (weights / sum(weights) if self._mixture.normalizes else weights).T
