"""Guard a Lightning Trainer: add one callback."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import oomguard


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 2))

    def training_step(self, batch):
        inputs, labels = batch
        loss = F.cross_entropy(self.layers(inputs).flatten(0, 1), labels.flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


inputs = torch.randn(512, 512, 8)
loader = DataLoader(TensorDataset(inputs, (inputs.sum(2) > 0).long()), batch_size=64)

trainer = L.Trainer(max_epochs=1, devices=1, callbacks=[oomguard.OOMGuard()])
with oomguard.testing.memory_limit("128MiB"):  # Only to provoke an OOM. Leave it out of a real run.
    trainer.fit(Tagger(), loader)
