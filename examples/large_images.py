"""Train on images so large that a single one does not fit. Splitting cannot help, so blocks are checkpointed.

For larger images still, add "bf16" to `remedies`. It changes the numbers, so it is not there by default.
"""

import torch
import torch.nn.functional as F
from torch import nn

import oomguard


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mix = nn.Sequential(nn.GroupNorm(1, width), nn.SiLU(), nn.Conv2d(width, width, 1))

    def forward(self, features):
        return features + self.mix(self.spatial(features))


def denoiser(width=16, depth=12):
    blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
    return nn.Sequential(nn.Conv2d(3, width, 1), blocks, nn.Conv2d(width, 3, 1))


def main():
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = denoiser().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    guard = oomguard.Guard(model, optimizer, remedies=["split", "checkpointing"])

    def compute_loss(batch):
        return F.mse_loss(model(batch["noisy"]), batch["clean"])

    with oomguard.testing.memory_limit("224MiB"):  # Only to provoke an OOM. Leave it out of a real run.
        for step in range(3):
            clean = F.interpolate(torch.rand(1, 3, 8, 8), size=(320, 320), mode="bilinear")
            batch = {"clean": clean, "noisy": clean + 0.1 * torch.randn_like(clean)}
            loss = guard.backward(compute_loss, batch)  # The guard moves the batch to the model's device.
            guard.step()
            optimizer.zero_grad()
            print(f"step {step}: loss {loss:.4f}, remedies {guard.stats.remedies}")


if __name__ == "__main__":
    main()
