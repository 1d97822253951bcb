"""Everything but gradients that a forward pass may change, as it was before the batch."""

from __future__ import annotations

from collections.abc import Set
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

from torch.nn.modules.lazy import LazyModuleMixin

from oomguard.caveats import Caveat
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.writes import count_pending_writes
from oomguard.rollback.attributes import Attributes
from oomguard.rollback.buffers import Buffers
from oomguard.rollback.learning_rates import MOVED_TWICE, LearningRates
from oomguard.rollback.metrics import MetricState
from oomguard.rollback.outside import Outside
from oomguard.rollback.random_state import RandomState


class Snapshot:
    """Args:
        outside: What the step uses beside the model.
        needed: The names of attributes whose tensors are to be saved at any size.

    Attributes:
        step_is_running: Set around each call of the step, and left set by one that raises.
        restores_plain_values: False leaves numbers and flags as the failed attempts have changed them.
    """

    def __init__(
        self,
        model_index: ModelIndex,
        buffers: Buffers | None,
        outside: Outside,
        random: RandomState,
        needed: Set[str],
    ) -> None:
        self._modules = modules = model_index.modules
        self._modes = list(map(attrgetter("training"), modules))
        self.random = random
        self._lazy = [module for module in model_index.lazy if _is_waiting(module)]
        self._metrics = [MetricState(metric) for metric in outside.metrics]
        if self._lazy or model_index.metrics:  # A lazy layer keeps all that it sets up.
            left_out = {*self._lazy, *model_index.metrics}
            modules = [module for module in modules if module not in left_out]
        self.attributes = Attributes(model_index, modules, outside.owner, needed)
        self._generators = [(handle, handle.get()) for handle in outside.generators]
        self.buffers = buffers
        self.learning_rates = LearningRates(model_index.optimizers)
        self.step_is_running = False
        self.restores_plain_values = True
        self._is_shared = False
        self._left_on_purpose: set[str] = set()
        self._left_to_threads: set[str] = set()
        self.save_buffers()

    def save_buffers(self) -> None:
        if self.buffers is not None:
            self.buffers.save()

    def share(self, training: bool) -> None:
        """Another thread has been in `run`. What it has drawn and stored must not be taken back."""
        self.random.forget(torchs_too=not training)
        self._generators, self._is_shared = [], not training

    def random_state(self) -> RandomState:
        """The present state of every generator that `restore` sets."""
        own = [handle for handle, _ in (*self._generators, *self.attributes.generators)]
        return RandomState(self.random.devices, own)

    def changed(self) -> set[str]:
        """The names of the attributes and buffers that are seen to differ, without waiting for a GPU.

        Pending writes are not counted, since a backward pass may yet need the versions that it has saved.
        """
        return self.attributes.changed() | (self.buffers.changed() if self.buffers else set())

    def restore(self) -> None:
        count_pending_writes()
        for module, training in zip(self._modules, self._modes, strict=True):
            if module.training != training:
                module.training = training
        self._restore_attributes()
        self.step_is_running = False
        for metric in self._metrics:
            metric.restore()
        if self.buffers is not None:
            self.buffers.restore()
        if not all(map(_is_waiting, self._lazy)):
            # The weights that a lazy layer has drawn stay, so the next layer's draws must follow them.
            self._lazy = list(filter(_is_waiting, self._lazy))
            self.random = RandomState(self.random.devices)
        self.random.restore()
        for handle, state in self._generators:
            handle.set(state)

    def watching_flags(self) -> AbstractContextManager[None]:
        """Surrounds an attempt that follows a `restore`."""
        return nullcontext() if self.attributes.flags is None else self.attributes.flags.watching()

    def close(self, batch_has_run: bool) -> None:
        if self.attributes.flags is not None:
            self.attributes.flags.set_again(batch_has_run)

    def caveats(self) -> list[Caveat]:
        """For what `restore` has not put back."""
        unrestored = self.attributes.unrestored | (self.buffers.unrestored if self.buffers else set())
        moved = [MOVED_TWICE] if self.learning_rates.have_moved_twice() else []
        if not (unrestored or self._left_on_purpose or self._left_to_threads):
            return moved
        return [
            *moved,
            *map(_was_not_restored, sorted(unrestored)),
            *map(
                _was_left_on_purpose, sorted(self._left_on_purpose) if not self.restores_plain_values else ()
            ),
            *map(_was_left_to_threads, sorted(self._left_to_threads)),
        ]

    def _restore_attributes(self) -> None:
        attributes = self.attributes
        if self._is_shared:
            self._left_to_threads |= attributes.changed() - attributes.numbers_on_the_model()
            return
        if not self.restores_plain_values:
            self._left_on_purpose |= attributes.changed_plain_values()
        attributes.restore(self.step_is_running, self.buffers, self.restores_plain_values)


def state_was_lost(attribute: str) -> Caveat:
    return Caveat(
        "inexact",
        f"The failed attempt overwrote the state in `{attribute}`, which was too large to back up, so a "
        "batch started from the wrong state.",
        "It is backed up from now on.",
    )


def _was_not_restored(name: str) -> Caveat:
    return Caveat(
        "unchecked",
        f"An attempt that was rolled back changed `{name}`, which could not be restored.",
        "If the step adds to it or draws from it, the batch has done so twice. Keep such state in a small "
        "tensor or a buffer, and take data from the batch alone.",
    )


def _was_left_on_purpose(name: str) -> Caveat:
    return Caveat(
        "unchecked",
        f"Every retry failed while `{name}` was restored, so it was left as the failed attempts changed it.",
        "To inject a fault, count the calls on the model itself or in a local variable.",
    )


def _was_left_to_threads(name: str) -> Caveat:
    return Caveat(
        "note",
        f"`{name}` was not restored for a repeated call, since another thread was in `run` too.",
        "It may count some samples twice. Return such values from the step instead.",
    )


def _is_waiting(module: Any) -> bool:
    """A lazy layer changes its class once it has its weights."""
    return isinstance(module, LazyModuleMixin) and bool(module.has_uninitialized_params())  # type: ignore[misc]
