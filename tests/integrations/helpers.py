import os
import tempfile
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from allsum.integrations.distributed import register
from tests.collectives.worlds import TIMEOUT_SECONDS, Pool


class Place(NamedTuple):
    rank: int
    size: int
    device: str
    comm: object

    def values(self, rank, *shape, dtype=torch.float32):
        """Small whole numbers, whose sums are exact in any order. They differ by rank and by position."""
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(1, 9, shape, generator=generator).to(self.device, dtype)

    def own(self, *shape, **options):
        return self.values(self.rank, *shape, **options)

    def everyones(self, *shape, **options):
        return torch.stack([self.values(rank, *shape, **options) for rank in range(self.size)])

    def poisoned(self, *shape):
        return torch.full(shape, torch.nan, device=self.device)


class Ranks:
    """Processes that outlive a test. `run` calls a function of a `Place` on each, in a new process group."""

    def __init__(self, device, size):
        self.device, self.size, self._pool = device, size, None

    def run(self, function, backend="allsum", size=None, bound=False):
        """With `bound`, the group gets a `device_id`."""
        if self._pool is None or self._pool.busy:
            self.close()
            self._pool = Pool({"cpu": "cpu-processes", "cuda": "gpu-processes"}[self.device], self.size)
        with tempfile.TemporaryDirectory() as folder:
            return self._pool.run(lambda comm: _in_group(comm, function, backend, folder, bound), size or self.size)

    def close(self):
        if self._pool:
            self._pool.close()


def _in_group(comm, function, backend, folder, bound):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    register()  # for a checkout that is not installed
    torch.set_num_threads(1)
    timeout, device_id = timedelta(seconds=TIMEOUT_SECONDS), torch.device(comm.device) if bound else None
    dist.init_process_group(backend, f"file://{folder}/store", timeout, comm.size, comm.rank, device_id=device_id)
    try:
        result = function(Place(comm.rank, comm.size, comm.device, comm))
    except BaseException:
        dist.distributed_c10d._abort_process_group()
        raise
    dist.destroy_process_group()
    return result


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def random(*shape, device="cpu", dtype=torch.float32, seed=0, grad=False):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(grad)


def plain_attention(q, k, v, visible=None, bias=0, softcap=None, scale=None):
    """On `[batch, heads, seq, dim]`, in float64 and with gradients."""
    q, k, v = q.double(), *(x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bias
    if visible is None:
        return scores.softmax(-1) @ v
    return (scores.masked_fill(~visible, -1e30).softmax(-1) * visible) @ v


def band(queries, keys, left=None, right=None, device="cpu"):
    ahead = torch.arange(keys, device=device) - torch.arange(keys - queries, keys, device=device)[:, None]
    return (ahead >= -(keys + queries if left is None else left)) & (
        ahead <= (keys + queries if right is None else right)
    )


def assert_same_with_gradients(actual, expected, inputs, tolerance=2e-5):
    weights = random(*actual.shape, device=actual.device, dtype=actual.dtype, seed=9)
    ours, theirs = (torch.autograd.grad(x, inputs, weights.to(x.dtype)) for x in (actual, expected))
    torch.testing.assert_close((actual, *ours), (expected, *theirs), rtol=tolerance, atol=tolerance, check_dtype=False)
