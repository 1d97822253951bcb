"""Guard an Accelerate loop: hand the forward pass, the clipping and the optimizer's step to the guard."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import oomguard

inputs = torch.randn(512, 512, 8)
labels = (inputs.sum(2) > 0).long()
loader = DataLoader(TensorDataset(inputs, labels), batch_size=64)
model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
guard = oomguard.AccelerateGuard(accelerator, model, optimizer)


def compute_loss(batch):
    """The guard calls this with the whole batch, or with each of its parts."""
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())


with oomguard.testing.memory_limit("128MiB"):  # Only to provoke an OOM. Leave it out of a real run.
    for batch in loader:
        with accelerator.accumulate(model):
            loss = guard.backward(compute_loss, batch)  # Was: the forward pass and accelerator.backward.
            guard.clip_grad_norm_(1.0)  # Acts when the window ends.
            guard.step()  # Was: optimizer.step().
            scheduler.step()
            optimizer.zero_grad()
    predictions = guard.run(model, inputs).argmax(2).cpu()  # All 512 samples in one call.

accelerator.print(f"loss {loss:.3f}, accuracy {(predictions == labels).float().mean():.1%}")
