"""This package keeps the ranks of a DDP or FSDP2 job in step, behind the `Ranks` interface."""

from __future__ import annotations

from collections.abc import Callable

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oomguard.distributed.ranks import Ranks
from oomguard.distributed.unsupported import refuse, refuse_unsupported


def ranks_for(model: nn.Module, on_paged: Callable[[str, BaseException], None] = lambda *_: None) -> Ranks:
    refuse_unsupported(model)
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    # This import is not at the top, because some builds of torch have no `torch.distributed`.
    from oomguard.distributed import ddp, fsdp, internals, job

    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    sharded = internals.sharded_modules(model)
    if internals.is_tensor_parallel(model):
        refuse("tensor parallelism")
    if len(wrappers) + bool(sharded) > 1:
        refuse("several DDP wrappers, or DDP beside FSDP2, under one guard")
    if wrappers:
        return ddp.DDPRanks(wrappers[0], on_paged)
    if sharded:
        return fsdp.FSDPRanks(sharded)
    return job.UnwrappedRanks(model) if dist.get_world_size() > 1 else Ranks()


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the user's own module from inside the wrappers of `torch.compile` and DDP."""
    while True:
        if isinstance(model, DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model
