"""What holds a device's memory, and what training has still to allocate there."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.introspection.parameters import parameters_of
from oomguard.memory.device import in_use
from oomguard.memory.sizes import storages

# Copies of each parameter that torch's optimizers keep, before their options add more.
_STATE_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SparseAdam", "Adadelta", "Rprop"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD", "Muon"), 1),
}
_OPTIONS_WITH_A_COPY = {
    "Adam": ["amsgrad"],
    "AdamW": ["amsgrad"],
    "SGD": ["momentum"],
    "RMSprop": ["momentum", "centered"],
}


@dataclass(frozen=True)
class Holdings:
    """Bytes on one device. Gradients and state count at their full size, allocated yet or not."""

    weights: int
    gradients: int
    state: int
    still_needed: int  # The part of `gradients` and `state` that does not exist now.
    others: int  # The other tensors that Python holds.
    internal: int  # What torch holds by itself: cuBLAS's workspaces, autograd's graphs, DDP's buckets.
    optimizer_names: str

    @classmethod
    def take(
        cls, model: nn.Module, optimizers: Sequence[Optimizer], device: torch.device, training: bool
    ) -> Holdings:
        optimizers = [_unwrapped(optimizer) for optimizer in optimizers]
        parameters = list({id(p): p for p in (*model.parameters(), *parameters_of(*optimizers))}.values())
        weights = _size([*parameters, *model.buffers()], device)
        gradients = _size((p.grad for p in parameters if p.is_leaf), device)
        state = sum(_size(_state_of(optimizer), device) for optimizer in optimizers)
        all_gradients, all_state = gradients, state
        if training:
            all_gradients = max(gradients, _size((p for p in parameters if p.requires_grad), device))
            all_state = max(state, sum(_expected_state(optimizer, device) for optimizer in optimizers))
        visible = max(_size(gc.get_objects(), device), weights + gradients + state)
        return cls(
            weights=weights,
            gradients=all_gradients,
            state=all_state,
            still_needed=all_gradients + all_state - gradients - state,
            others=visible - weights - gradients - state,
            internal=0 if device.type == "cpu" else max(0, in_use(device) - visible),  # A CPU keeps no count.
            optimizer_names=" and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in optimizers)),
        )

    @property
    def model(self) -> int:
        return self.weights + self.gradients + self.state

    @property
    def live(self) -> int:
        return self.model - self.still_needed + self.others + self.internal


def steps_taken(optimizers: Sequence[Optimizer]) -> int | None:
    """The most updates that any parameter has had, if the optimizers count them."""
    states = (state for optimizer in optimizers for state in _unwrapped(optimizer).state.values())
    return max(
        (int(state["step"]) for state in states if isinstance(state, dict) and "step" in state), default=None
    )


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate, Lightning and Fabric each wrap the optimizer whose name the user knows."""
    return getattr(optimizer, "optimizer", optimizer)


def _state_of(optimizer: Optimizer) -> list[object]:
    return [
        value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()
    ]


def _expected_state(optimizer: Optimizer, device: torch.device) -> int:
    name, size = type(optimizer).__name__, 0
    if not type(optimizer).__module__.startswith("torch."):
        return 0  # Another library's AdamW may keep 8 bits a value.
    for group in optimizer.param_groups:
        copies = _STATE_COPIES.get(name, 0) + sum(
            bool(group[key]) for key in _OPTIONS_WITH_A_COPY.get(name, ())
        )
        size += copies * _size((p for p in group["params"] if p.requires_grad), device)
    return size


def _size(values: Iterable[Any], device: torch.device) -> int:
    tensors = (value for value in values if issubclass(type(value), Tensor))
    return sum(dict(storage for tensor in tensors for storage in storages(tensor, device)).values())
