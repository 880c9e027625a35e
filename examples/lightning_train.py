"""Run this, kill it whenever you like, and run it again: `python lightning_train.py [URL]`."""

import sys
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from wdcp.integrations.lightning import WdcpCheckpoint


class Regressor(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 1)
        )

    def loss(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self.layers(inputs), targets)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


def rows(count: int) -> TensorDataset:
    inputs = torch.randn(count, 64)
    return TensorDataset(inputs, inputs[:, :4].sin().sum(1, keepdim=True))


if __name__ == "__main__":
    url = sys.argv[1] if len(sys.argv) > 1 else "runs/lightning-example"
    lightning.seed_everything(0)
    training = DataLoader(rows(1280), batch_size=64, shuffle=True)
    validation = DataLoader(rows(256), batch_size=256)

    model = Regressor()
    trainer = lightning.Trainer(
        callbacks=[WdcpCheckpoint(url, keep_best=("val_loss", "min", 1))],
        enable_checkpointing=False,
        logger=False,
        max_epochs=5,
        accumulate_grad_batches=2,
    )
    trainer.fit(model, training, validation)
    print(f"step {trainer.global_step}: val_loss {trainer.callback_metrics['val_loss']:.6f}")
