"""Everything but gradients that a forward pass may change, as it was before the batch."""

from __future__ import annotations

from collections.abc import Sequence, Set
from operator import attrgetter
from typing import Any

from torch.nn.modules.lazy import LazyModuleMixin

from oomguard.step.inventory import Inventory
from oomguard.step.undo.attributes import Attributes
from oomguard.step.undo.buffers import Buffers
from oomguard.step.undo.metrics import MetricState
from oomguard.step.undo.random_state import RandomState


class Snapshot:
    """Attributes:
    step_is_running: Set around each call of the step, and left set by one that raises.
    stale_flags: The flags that the last `restore` left set beside a buffer that it restored.
    """

    def __init__(
        self,
        inventory: Inventory,
        buffers: Buffers | None,
        metrics: Sequence[Any],
        random: RandomState,
        carried: Set[str],
    ) -> None:
        self._modules = inventory.modules
        self._modes = list(map(attrgetter("training"), self._modules))
        self.random = random
        self._lazy = [module for module in inventory.lazy if _is_waiting(module)]
        self._metrics = [MetricState(metric) for metric in metrics]
        # Layers are left alone while other threads run them, and a lazy one keeps all that it sets up.
        modules = inventory.custom_modules if buffers is not None else [inventory.model]
        modules = [module for module in modules if module not in self._lazy] if self._lazy else modules
        self.attributes = Attributes(inventory, modules, buffers, carried)
        self.buffers = buffers
        self.step_is_running = False
        self.stale_flags: list[str] = []
        self.save_buffers()

    def save_buffers(self) -> None:
        if self.buffers is not None:
            self.buffers.save()

    def restore(self) -> None:
        self.stale_flags = self.attributes.restore(cut_short=self.step_is_running)
        self.step_is_running = False
        for module, training in zip(self._modules, self._modes, strict=True):
            if module.training != training:
                module.training = training
        for metric in self._metrics:
            metric.restore()
        if self.buffers is not None:
            self.buffers.restore()
        if not all(map(_is_waiting, self._lazy)):
            # The weights that a lazy layer has drawn stay, so the next layer's draws must follow them.
            self._lazy = list(filter(_is_waiting, self._lazy))
            self.random = RandomState(self.random.devices)
        self.random.restore()


def _is_waiting(module: Any) -> bool:
    """A lazy layer changes its class once it has its weights."""
    return isinstance(module, LazyModuleMixin) and bool(module.has_uninitialized_params())  # type: ignore[misc]
