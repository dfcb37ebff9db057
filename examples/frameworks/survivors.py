"""DistributedDataParallel that outlives a rank.

    allsum run -n 3 --keep-going examples/frameworks/survivors.py 1    # rank 1 kills itself halfway

Each step ends in a barrier, which raises what the GPU has found, so no update uses the gradients of a failed step.
"""

import os
import signal
import sys

import torch
import torch.distributed as dist

import allsum

STEPS = 40

gpus, job_rank = torch.cuda.device_count(), int(os.environ["RANK"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else None
dist.init_process_group("allsum", device_id=device)  # PyTorch gives a shrunken group only this kind of device

torch.manual_seed(0)
layer, data = torch.nn.Linear(4, 4).to(device), torch.randn(512, 4).to(device)
layer.register_buffer("step", torch.tensor(0, device=device))
optimizer = torch.optim.SGD(layer.parameters(), 0.2)

while layer.step < STEPS:
    try:
        model = torch.nn.parallel.DistributedDataParallel(layer)  # which gives every rank the state of the first
        while layer.step < STEPS:
            if layer.step == STEPS // 2 and str(job_rank) in sys.argv[1:]:
                os.kill(os.getpid(), signal.SIGKILL)
            x = data.tensor_split(dist.get_world_size())[dist.get_rank()]
            optimizer.zero_grad()
            (torch.dist(model(x), x) ** 2 / len(x)).backward()
            dist.barrier()
            optimizer.step()
            layer.step += 1
    except RuntimeError:  # DDP keeps only the text of an error, so ask the group again
        try:
            dist.barrier()
        except (allsum.RankLostError, allsum.RankTimeoutError) as error:
            dist.shrink_group(error.ranks, shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        else:
            raise

print(f"{dist.get_world_size()} ranks: loss {torch.dist(layer(data), data) ** 2 / len(data):.6g}")
dist.destroy_process_group()
