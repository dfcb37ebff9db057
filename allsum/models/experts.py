"""A feed-forward block that is a mixture of experts. Each rank holds whole experts, and routes some of the tokens."""

import numpy as np

from allsum import kernels
from allsum.collectives.communicator import Communicator
from allsum.collectives.ops.experts import default_placement
from allsum.models.checkpoint import Checkpoint
from allsum.models.config import Mixture, divide
from allsum.runtime.arrays import Array


class Experts:
    """The bits depend neither on the ranks nor on the other tokens."""

    def __init__(self, comm: Communicator, checkpoint: Checkpoint, mixture: Mixture, layer: str, dtype: str) -> None:
        self._comm, self._mixture, hidden = comm, mixture, checkpoint.config.hidden
        own = [expert for expert, rank in enumerate(default_placement(mixture.experts, comm.size)) if rank == comm.rank]
        self._router = checkpoint.read(f"{layer}.{mixture.block}.gate.weight", dtype)
        self._gate_up = np.empty((len(own), 2 * mixture.inner, hidden), dtype)
        self._down = np.empty((len(own), hidden, mixture.inner), dtype)
        for expert, gate_up, down in zip(own, self._gate_up, self._down, strict=True):
            for name, weight in zip(mixture.names_of(expert), (*np.split(gate_up, 2), down), strict=True):
                weight[...] = checkpoint.read(f"{layer}.{name}.weight", dtype)

    def __call__(self, x: Array) -> Array:
        """Every rank has all of `x`, and gets the whole result."""
        comm, shares = self._comm, divide(len(x), self._comm.size)
        x = x[shares[comm.rank].start : shares[comm.rank].stop]
        ids, weights = self._route(x)
        rows, route = comm.dispatch(x, ids, self._mixture.experts)
        gate, up = np.split(kernels.grouped_linear(rows, self._gate_up, route.offsets), 2, axis=1)
        outputs = kernels.grouped_linear(kernels.swiglu(gate, up), self._down, route.offsets)
        return comm.all_gather(comm.combine(outputs, route, weights), counts=list(map(len, shares)))

    def _route(self, x: Array) -> tuple[Array, Array]:
        chances = kernels.softmax(kernels.linear(x, self._router, segments=1).astype("float32"))
        ids = np.argsort(-chances, axis=1, kind="stable")[:, : self._mixture.chosen]
        weights = np.take_along_axis(chances, ids, axis=1)
        return ids, weights / weights.sum(axis=1, keepdims=True) if self._mixture.normalizes else weights
