"""Names and restores the gradients that a record holds where its window cannot be repeated."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.introspection.objects import is_instance
from oomguard.introspection.tensors import parameters_of


def trained(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """Return the model's parameters by name, and any others that the optimizers train by their index."""
    named: dict[int, tuple[str, Tensor]] = {id(p): (name, p) for name, p in model.named_parameters()}
    for which, optimizer in enumerate(optimizers):
        for index, parameter in enumerate(parameters_of(optimizer)):
            named.setdefault(id(parameter), (f"optimizers.{which}.{index}", parameter))
    return dict(named.values())


def restore_gradients(parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.grad = None
        if name in gradients:
            parameter.grad = _placed_like(parameter, gradients[name])


def whole(value: Any) -> Any:
    """Return `value` with every sharded tensor in it gathered on the host. All ranks must call this."""
    if isinstance(value, dict):
        return type(value)((key, whole(item)) for key, item in value.items())
    return value.full_tensor().cpu() if _is_sharded(value) else value


def _is_sharded(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def _placed_like(parameter: Any, gradient: Tensor) -> Any:
    if _is_sharded(parameter):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute(gradient, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return gradient.to(parameter.device)
