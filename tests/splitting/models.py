"""Models and losses for which a split changes the result, or seems to."""

import torch
import torch.nn.functional as F
from torch import nn

from tests import runs
from tests.runs import (
    network,
)


def contrastive(model, batch):
    left, right = F.normalize(model(batch[0]).mean(1)), F.normalize(model(batch[0].flip(2)).mean(1))
    return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))


def converted(batches, dtype):
    return [(inputs.to(dtype), labels) for inputs, labels in batches]


def deep(normalise=nn.Identity):
    def block():
        return nn.Sequential(
            nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), normalise(runs.POSITIONS), nn.Tanh()
        )

    return nn.Sequential(
        nn.Linear(runs.FEATURES, 8), *(block() for _ in range(8)), nn.Linear(8, runs.CLASSES)
    ).double()


class Averaging(nn.Module):
    """Keeps a moving average in a buffer, as a vector quantiser does."""

    def __init__(self, size):
        super().__init__()
        self.network = network()
        self.register_buffer("average", torch.zeros(size, dtype=torch.float64))

    def forward(self, inputs):
        self.average.data.mul_(0.9).add_(inputs.mean())
        return self.network(inputs)
