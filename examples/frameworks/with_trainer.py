"""transformers' Trainer, and so accelerate, on allsum.

allsum run -n 2 examples/frameworks/with_trainer.py
"""

import tempfile

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

dist.init_process_group("allsum")  # before TrainingArguments or Accelerator, which then use this group

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
counting = [(torch.arange(8) + start) % 16 for start in range(64)]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=30, learning_rate=0.01, use_cpu=not torch.cuda.is_available())
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in counting]).train()

row = counting[0][None].to(model.device)
print(f"{dist.get_backend()}: loss {model.eval()(row, labels=row).loss:.6g}")
dist.destroy_process_group()
