"""Measure what holds a device's memory, and what training has yet to allocate there."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from oomguard.introspection.tensors import parameters_of
from oomguard.memory.device import in_pool, in_use
from oomguard.memory.sizes import SizeEstimator, measure_variables, storages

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


class Holdings:
    """Bytes on one device. Gradients and optimizer state count at their full size, allocated yet or not.

    If the state can live on the host, only what is on the device now counts.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        device: torch.device,
        training: bool,
        state_can_leave: bool = False,
    ) -> None:
        optimizers = list(map(_unwrapped, optimizers))
        self.optimizer_names = " and ".join(dict.fromkeys(type(one).__name__ for one in optimizers))
        parameters = list({id(p): p for p in (*model.parameters(), *parameters_of(*optimizers))}.values())
        self.weights = _size([*parameters, *model.buffers()], device)
        self.gradients = _size((p.grad for p in parameters if p.is_leaf), device)
        self.state = sum(_size(_state_of(optimizer), device) for optimizer in optimizers)
        allocated = self.weights + self.gradients + self.state
        if training:
            self.gradients = max(self.gradients, _size((p for p in parameters if p.requires_grad), device))
        if training and not state_can_leave:
            self.state = max(self.state, sum(_expected_state(optimizer, device) for optimizer in optimizers))
        self.model = self.weights + self.gradients + self.state
        self.still_needed = self.model - allocated
        visible = max(_size(gc.get_objects(), device), allocated)
        self.others = visible - allocated  # The other tensors that Python holds.
        # What torch itself holds: cuBLAS's workspaces, autograd's graphs, DDP's buckets. A CPU has no count.
        self.internal = 0 if device.type == "cpu" else max(0, in_use(device) + in_pool(device) - visible)
        self.live = visible + self.internal
        self._model, self._device = model, device
        states = (value for optimizer in optimizers for value in _state_of(optimizer))
        self._needed = [*parameters, *model.buffers(), *(p.grad for p in parameters if p.is_leaf), *states]

    def variables(self, batch: Sequence[Tensor]) -> dict[str, int]:
        """What each of the user's variables holds besides the model, its optimizers and this batch."""
        estimator = SizeEstimator(self._device)
        for tensor in (*self._needed, *batch):
            if isinstance(tensor, Tensor) and not is_lazy(tensor):
                estimator.measure(tensor.detach())
        return {name: held.bytes for name, held in measure_variables(self._model, estimator).items()}


def steps_taken(optimizers: Sequence[Optimizer]) -> int | None:
    """The most updates that any parameter has had, if the optimizers count them."""
    states = (state for optimizer in optimizers for state in _unwrapped(optimizer).state.values())
    steps = (state["step"] for state in states if isinstance(state, dict) and "step" in state)
    return max(map(int, steps), default=None)


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate, Lightning and Fabric each wrap the optimizer whose name the user knows."""
    return getattr(optimizer, "optimizer", optimizer)


def _state_of(optimizer: Optimizer) -> list[object]:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return [value for state in states for value in state.values()]


def _expected_state(optimizer: Optimizer, device: torch.device) -> int:
    name, size = type(optimizer).__name__, 0
    if not type(optimizer).__module__.startswith("torch."):
        return 0  # Another library's AdamW may keep 8 bits a value.
    for group in optimizer.param_groups:
        options = _OPTIONS_WITH_A_COPY.get(name, ())
        copies = _STATE_COPIES.get(name, 0) + sum(bool(group[option]) for option in options)
        size += copies * _size((p for p in group["params"] if p.requires_grad), device)
    return size


def _size(values: Iterable[Any], device: torch.device) -> int:
    tensors = (value for value in values if issubclass(type(value), Tensor))
    return sum(dict(storage for tensor in tensors for storage in storages(tensor, device)).values())
