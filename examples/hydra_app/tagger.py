import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


class Tagger(L.LightningModule):
    def __init__(self, width: int = 512, lr: float = 0.001):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 2))
        self.lr = lr

    def training_step(self, batch):
        inputs, labels = batch
        loss = F.cross_entropy(self.layers(inputs).flatten(0, 1), labels.flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
