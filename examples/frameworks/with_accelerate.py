"""accelerate on allsum.

allsum run -n 2 examples/frameworks/with_accelerate.py
"""

import torch
import torch.distributed as dist
from accelerate import Accelerator

dist.init_process_group("allsum")  # first: on the CPU, accelerate takes no name but those of PyTorch's own backends
accelerator = Accelerator(cpu=not torch.cuda.is_available())

torch.manual_seed(0)
model, data = torch.nn.Linear(4, 4), torch.randn(512, 4)
model, optimizer, batches = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.2), torch.utils.data.DataLoader(data, 8)
)
for x in batches:
    optimizer.zero_grad()
    accelerator.backward(torch.dist(model(x), x) ** 2 / len(x))
    optimizer.step()

data = data.to(accelerator.device)
print(f"{dist.get_backend()}: loss {torch.dist(model(data), data) ** 2 / len(data):.6g}")
accelerator.end_training()
