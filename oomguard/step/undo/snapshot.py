"""Everything but gradients that a forward pass may change, as it was before the batch."""

from __future__ import annotations

from collections.abc import Sequence, Set
from operator import attrgetter
from typing import Any

from torch.nn.modules.lazy import LazyModuleMixin

from oomguard.introspection.writes import count_pending_writes
from oomguard.reporting.caveats import Caveat
from oomguard.step.inventory import Inventory
from oomguard.step.undo.attributes import Attributes
from oomguard.step.undo.buffers import Buffers
from oomguard.step.undo.metrics import MetricState
from oomguard.step.undo.random_state import RandomState


class Snapshot:
    """Attributes:
    step_is_running: Set around each call of the step, and left set by one that raises.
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
        self._stale_flags: list[str] = []  # Those that `restore` left set beside a buffer that it restored.
        self.save_buffers()

    def save_buffers(self) -> None:
        if self.buffers is not None:
            self.buffers.save()

    def restore(self) -> None:
        count_pending_writes()
        self._stale_flags = self.attributes.restore(cut_short=self.step_is_running)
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

    def left_behind(self) -> list[Caveat]:
        """After `restore`, what it could not put back. The guard cannot tell whether the step reads it."""
        written = (
            f"The failed attempt wrote into `{name}`, which could not be restored. If the step adds to it, "
            "the batch now counts twice there: register it as a buffer."
            for name in self.attributes.left_written()
        )
        flags = (
            f"The failed attempt set the model's `{flag}`, which stays set, and changed a buffer, which is "
            "restored. If the flag says that the buffer is initialised, keep the flag in a buffer too."
            for flag in self._stale_flags
        )
        counters = (
            f"The failed attempt changed `{name}`, which stays changed. If the layer's output depends on it, "
            "keep it in a buffer."
            for name in self.attributes.numbers_left_in_layers()
        )
        return [Caveat.of("unchecked", sentences) for sentences in (*written, *flags, *counters)]


def state_was_lost(attribute: str) -> Caveat:
    return Caveat.of(
        "inexact",
        f"The failed attempt overwrote the state in `{attribute}`, which was too large to back up, so a "
        "batch started from the wrong state. It is backed up from now on.",
    )


def _is_waiting(module: Any) -> bool:
    """A lazy layer changes its class once it has its weights."""
    return isinstance(module, LazyModuleMixin) and bool(module.has_uninitialized_params())  # type: ignore[misc]
