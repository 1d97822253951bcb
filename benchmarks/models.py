"""The networks and steps that are timed. Their batches make a step of about 20 ms on one CPU core."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.device import DEVICE
from tests import emucuda

CLASSES = 10
# A GPU needs this much more data to be busy with arithmetic, and to have memory worth limiting.
SCALE = 256 if DEVICE.type == "cuda" and not emucuda.active() else 1


def transformer(rows=8, layers=9):
    """110 parameter tensors."""
    blocks = (nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(layers))
    model = nn.Sequential(*blocks, nn.Linear(64, CLASSES))
    return _on_device(model, torch.randn(rows * SCALE, 24, 64), torch.randint(CLASSES, (rows * SCALE, 24)))


def batch_norm_net(rows=8):
    """102 parameter tensors and 75 buffers."""
    blocks = (
        nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(25)
    )
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES))
    return _on_device(model, torch.randn(rows * SCALE, 16, 12, 12), torch.randint(CLASSES, (rows * SCALE,)))


def linear_stack(layers, width, rows):
    """Two parameter tensors a layer."""
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    return _on_device(nn.Sequential(*blocks), torch.randn(rows, width), torch.randint(width, (rows,)))


def _on_device(model, *batch):
    return model.to(DEVICE), tuple(field.to(DEVICE) for field in batch)


def loss_of(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def adamw(model):
    # The weights hardly move, so a step takes as long at the end as at the start.
    return torch.optim.AdamW(model.parameters(), lr=1e-6)


def plain_step(model, optimizer, batch, window=1):
    def step():
        for _ in range(window):
            loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def guarded_step(guard, model, optimizer, batch, window=1):
    def step():
        for _ in range(window):
            guard.backward(lambda part: loss_of(model, part), batch)
        guard.step()
        optimizer.zero_grad()

    return step


def accumulated_step(model, optimizer, batch, parts):
    """Accumulation as one writes it by hand."""

    def step():
        for part in zip(*(field.tensor_split(parts) for field in batch), strict=True):
            (loss_of(model, part) * (len(part[0]) / len(batch[0]))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
