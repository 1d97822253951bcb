"""Leave out of the report the advice that is followed already, or that would change the result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

# How Transformers, diffusers, timm and MONAI say that a module checkpoints itself.
_CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing", "use_checkpoint")


def checkpoints_itself(modules: Iterable[nn.Module]) -> bool:
    return any(vars(module).get(flag) is True for module in modules for flag in _CHECKPOINTING_FLAGS)


def for_optimizers(optimizers: Sequence[Optimizer]) -> str:
    """The settings with which these optimizers would need fewer temporaries, if there are any."""
    settings = []
    for group in (group for one in optimizers for group in one.param_groups if not group.get("fused")):
        if "fused" in group:
            settings.append("fused=True")
        chosen = group.get("foreach", False)  # None leaves it to torch, which turns it on for CUDA.
        if chosen or (chosen is None and any(one.is_cuda for one in group["params"])):
            settings.append("foreach=False")
    listed = " or ".join(dict.fromkeys(settings))
    return f"give the optimizer {listed}, for fewer temporaries" if listed else ""
