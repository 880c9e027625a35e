"""Score each step of `train.py` from another process, and pin the best: `python evaluate.py [URL]`.

Start it before, during or after training. It ends when the training has finished.
"""

import math
import sys

import torch

import wdcp

url = sys.argv[1] if len(sys.argv) > 1 else "runs/example"

model = torch.nn.Sequential(
    torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(512, 1)
).eval()
inputs = torch.randn(1024, 64, generator=torch.Generator().manual_seed(1))
targets = inputs[:, :4].sin().sum(1, keepdim=True)

best_loss, best_step = math.inf, None
for record, _ in wdcp.follow(url, into={"model": model}):
    with torch.no_grad():
        loss = torch.nn.functional.mse_loss(model(inputs), targets).item()
    print(f"step {record.step}: held-out loss {loss:.6f}", flush=True)
    if loss < best_loss:
        try:
            wdcp.pin(url, record.step)
        except wdcp.MissingStepError:  # The step left the window while it was being scored.
            continue
        # The new step is pinned first, so a kill in between cannot leave the run with no pin.
        if best_step is not None and best_step != record.step:
            wdcp.unpin(url, best_step)
        best_loss, best_step = loss, record.step

print(f"pinned step {best_step}")
