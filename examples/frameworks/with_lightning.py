"""Lightning on allsum.

allsum run -n 2 examples/frameworks/with_lightning.py
"""

import os

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy


class Copier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return torch.dist(self.layer(x), x) ** 2 / len(x)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.2)


torch.manual_seed(0)
model, data = Copier(), torch.randn(512, 4)
strategy, devices = DDPStrategy(process_group_backend="allsum"), int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(strategy=strategy, devices=devices, max_epochs=1, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(data, 8))
print(f"{dist.get_backend()}: loss {model.training_step(data):.6g}")
