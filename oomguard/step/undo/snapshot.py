"""Everything but gradients that a forward pass may change, as it was before the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oomguard.batches import tensors
from oomguard.step.inventory import Inventory
from oomguard.step.undo.buffers import Buffers
from oomguard.step.undo.metrics import MetricState
from oomguard.step.undo.random_state import RandomState

# A dictionary with more entries is a vocabulary or the like, and too dear to search on every step.
_MAX_LISTS = 100


class Snapshot:
    def __init__(
        self, inventory: Inventory, buffers: Buffers | None, metrics: Sequence[Any], device: torch.device
    ) -> None:
        self._modules = inventory.modules
        self._modes = [module.training for module in self._modules]
        self._random = RandomState(device)
        self._metrics = [MetricState(metric) for metric in metrics]
        self._kept = _KeptOutputs(inventory.model)
        self.buffers = buffers
        self.save_buffers()

    def save_buffers(self) -> None:
        if self.buffers is not None:
            self.buffers.save(self._modules)

    def restore(self) -> None:
        self._kept.restore()
        for module, training in zip(self._modules, self._modes, strict=True):
            if module.training != training:
                module.training = training
        for metric in self._metrics:
            metric.restore()
        if self.buffers is not None:
            self.buffers.restore()
        self._random.restore()


class _KeptOutputs:
    """Tensors that a step keeps on the model itself, as in `self.outputs.append(predictions)`."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = vars(model)
        self._replaceable = {n: v for n, v in self._attributes.items() if v is None or isinstance(v, Tensor)}
        self._lengths = {id(items): len(items) for items in self._lists()}

    def restore(self) -> None:
        for name, before in self._replaceable.items():
            if isinstance(self._attributes.get(name), Tensor):
                self._attributes[name] = before
        for items in self._lists():
            length = self._lengths.get(id(items), 0)
            if any(next(tensors(item), None) is not None for item in items[length:]):
                del items[length:]

    def _lists(self) -> Iterator[list[Any]]:
        for value in self._attributes.values():
            if isinstance(value, list):
                yield value
            elif isinstance(value, dict) and 0 < len(value) <= _MAX_LISTS:
                yield from (inner for inner in value.values() if isinstance(inner, list))
