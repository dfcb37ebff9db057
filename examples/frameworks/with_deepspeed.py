"""DeepSpeed's ZeRO on allsum.

allsum run -n 2 examples/frameworks/with_deepspeed.py
"""

import deepspeed
import torch
import torch.distributed as dist

deepspeed.init_distributed(dist_backend="allsum")

torch.manual_seed(0)
model, data = torch.nn.Linear(4, 4), torch.randn(512, 4)
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.05), config=config)
data = data.to(engine.device)
for x in data.tensor_split(dist.get_world_size())[dist.get_rank()].split(8):
    engine.backward(torch.dist(engine(x), x) ** 2 / len(x))
    engine.step()

print(f"{dist.get_backend()}: loss {torch.dist(engine(data), data) ** 2 / len(data):.6g}")
dist.destroy_process_group()
