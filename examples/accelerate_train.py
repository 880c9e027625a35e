"""Kill it whenever you like, and run it again: `python accelerate_train.py [URL]`."""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import wdcp
from wdcp.integrations.accelerate import checkpointer

url = sys.argv[1] if len(sys.argv) > 1 else "runs/accelerate"

torch.manual_seed(0)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
model = torch.nn.Sequential(
    torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(512, 1)
)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60 * accelerator.num_processes)
inputs = torch.randn(2048, 64)
data = TensorDataset(inputs, inputs[:, :4].sin().sum(1, keepdim=True))
model, optimizer, scheduler, loader = accelerator.prepare(
    model, optimizer, scheduler, DataLoader(data, batch_size=64, shuffle=True)
)

batches = wdcp.Batches(loader)
with checkpointer(accelerator, url, {"batches": batches}) as checkpoints:
    accelerator.print(f"starting at step {checkpoints.resume()}")
    for step in checkpoints.steps(60):
        for inputs, targets in batches:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                break
        if (step + 1) % 20 == 0:
            checkpoints.report(loss=loss.item())
            accelerator.print(f"step {step + 1}: loss {loss.item():.6f}")
