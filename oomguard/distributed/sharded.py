"""Lets a checkpoint treat FSDP2's sharded tensors like any others."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from oomguard.objects import is_instance


def stable_parameters(parameters: Sequence[Tensor], trained: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return those that can be watched. FSDP2 swaps a module's parameters in and out, and frees them."""
    return trained if any(map(_is_sharded, (*trained, *parameters))) else parameters


def whole(value: Any) -> Any:
    """Return `value` with every sharded tensor in it gathered on the host. All ranks must call this."""
    if isinstance(value, dict):
        return type(value)((key, whole(item)) for key, item in value.items())
    return value.full_tensor().cpu() if _is_sharded(value) else value


def placed_like(parameter: Any, gradient: Tensor) -> Any:
    """Return a whole gradient on the parameter's device, and sharded as it is."""
    if _is_sharded(parameter):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute(gradient, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return gradient.to(parameter.device)


def _is_sharded(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")
