"""A real recovery with no framework to import. `test_packaging.py` runs it against an installed copy."""

import copy
import sys

FRAMEWORKS = ["lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "accelerate"]
FRAMEWORKS += ["transformers", "hydra", "omegaconf", "ray", "matplotlib"]
sys.modules.update(dict.fromkeys(FRAMEWORKS))  # Importing one now raises ModuleNotFoundError.

import torch  # noqa: E402
from torch import nn  # noqa: E402

import oomguard  # noqa: E402

model = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 1)).double()
expected, batch = copy.deepcopy(model), torch.randn(32, 512, 4, dtype=torch.float64)
expected(batch).square().mean().backward()
torch.optim.AdamW(expected.parameters()).step()

guard = oomguard.Guard(model, torch.optim.AdamW(model.parameters()))
with oomguard.testing.memory_limit("64MiB", "cpu"):
    guard.backward(lambda part: model(part).square().mean(), batch)
    guard.step()

assert guard.stats.ooms > 0
torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)
print(f"recovered with {oomguard.__file__}")
