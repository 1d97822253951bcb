"""A plain loop on CUDA, with the settings that people vary."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

import oomguard
from tests import runs


def tagger(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(runs.FEATURES, 8), nn.Tanh(), nn.Linear(8, runs.CLASSES)).to(dtype)


def host_batches(count, dtype=torch.float64, rows=8):
    torch.manual_seed(1)
    return [(inputs.to(dtype), labels) for inputs, labels in runs.padded_batches(count, rows, positions=6)]


@dataclass
class Loop:
    optimizer: object = torch.optim.AdamW
    autocast: torch.dtype | None = None
    window: int = 1
    steps: int = 2
    on_host: bool = False
    options: dict = field(default_factory=dict)

    def __call__(self, guarded, limit=None):
        """Returns the weights and the loss scale, and the guard."""
        dtype = torch.float32 if self.autocast else torch.float64
        model, batches = tagger(dtype).cuda(), host_batches(self.steps * self.window, dtype)
        batches = batches if self.on_host and guarded else runs.on_device(batches)
        optimizer = self.optimizer(model.parameters())
        scaled = self.autocast is torch.float16
        scaler = torch.amp.GradScaler("cuda", init_scale=256, growth_interval=1, enabled=scaled)
        guard = oomguard.Guard(model, optimizer, scaler, wait=0, **self.options) if guarded else None

        def loss(batch):
            with torch.autocast("cuda", self.autocast, enabled=self.autocast is not None):
                return runs.token_loss(model, batch)

        with limit or nullcontext():
            for index, batch in enumerate(batches, 1):
                guard.backward(loss, batch) if guarded else scaler.scale(loss(batch)).backward()
                if index % self.window == 0:
                    _guarded_update(guard) if guarded else _plain_update(model, optimizer, scaler)
                    optimizer.zero_grad()
        return [model.state_dict(), scaler.get_scale()], guard


def _guarded_update(guard):
    guard.clip_grad_norm_(0.3)
    guard.step()


def _plain_update(model, optimizer, scaler):
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    scaler.step(optimizer)
    scaler.update()
