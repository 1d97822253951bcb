"""How ranks stay in step: one process, DDP or FSDP2, behind `Ranks`."""

from __future__ import annotations

from torch import nn

from oomguard.distributed.unsupported import refuse_unsupported
from oomguard.step.ranks import Ranks


def ranks_for(model: nn.Module) -> Ranks:
    refuse_unsupported(model)
    return Ranks()


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, inside the wrappers of `torch.compile` and DDP."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model
