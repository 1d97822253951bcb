"""A job that leaks host memory finishes unattended, since torchrun restarts it after each stop.

torchrun --standalone --nproc-per-node 2 --max-restarts 5 examples/torchrun_restarts.py FOLDER
"""

import sys
from pathlib import Path

import lightning.pytorch as L
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import oomguard

SAMPLES, EPOCHS, MIB = 104, 2, 2**20


class Regressor(L.LightningModule):
    def __init__(self, folder, leak=0):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1)).double()
        self.folder, self.leak, self.cache = folder, leak, []

    def training_step(self, batch):
        ids, inputs = batch
        self.cache.append(torch.ones(self.leak, dtype=torch.uint8))  # The bug.
        with (self.folder / f"seen-{self.global_rank}.txt").open("a") as seen:
            print(*ids.tolist(), file=seen)
        return nn.functional.mse_loss(self.network(inputs).squeeze(1), inputs.sum(1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def train(folder, callbacks=(), checkpoint=None, leak=0):
    L.seed_everything(0)
    data = TensorDataset(torch.arange(SAMPLES), torch.randn(SAMPLES, 4).double())
    module = Regressor(folder, leak)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        accumulate_grad_batches=3,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(data, batch_size=4, shuffle=True), ckpt_path=checkpoint)
    if trainer.is_global_zero:
        torch.save(module.state_dict(), folder / "weights.pt")


def main(folder):
    checkpoints = folder / "checkpoints"
    folder.mkdir(parents=True, exist_ok=True)
    # The limit is only to provoke stops. With "auto", the container's or the machine's counts.
    memory = psutil.Process().memory_info()
    limit = memory.rss - memory.shared + 450 * MIB
    guard = oomguard.OOMGuard(host_limit=limit, checkpoint_dir=checkpoints)
    train(folder, [guard], oomguard.last_checkpoint(checkpoints), leak=40 * MIB)
    # Lightning does this only for NCCL. gloo's threads may abort a Python that exits while they still run.
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
