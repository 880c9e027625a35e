"""Run this, kill it whenever you like, and run it again: `python train.py [URL]`."""

import sys

import torch

import wdcp

url = sys.argv[1] if len(sys.argv) > 1 else "runs/example"

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(512, 1)
)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
with wdcp.Checkpointer(url, state, keep_best=("loss", "min", 1)) as checkpoints:
    print(f"starting at step {checkpoints.resume()}")
    for step in checkpoints.steps(300):
        inputs = torch.randn(256, 64)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :4].sin().sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if (step + 1) % 50 == 0:
            checkpoints.report(loss=loss.item())
            print(f"step {step + 1}: loss {loss.item():.6f}")
