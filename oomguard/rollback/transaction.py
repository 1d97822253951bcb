"""All that the attempts at one batch may change, saved so that any of them can be rolled back."""

from __future__ import annotations

from collections.abc import Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from oomguard.batches import Batch
from oomguard.caveats import Caveat
from oomguard.errors import CannotRecover
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.writes import count_pending_writes
from oomguard.rollback.attributes import Attributes
from oomguard.rollback.buffers import Buffers
from oomguard.rollback.gradients import Gradients
from oomguard.rollback.outside import MOVED_TWICE, LearningRates, MetricState, Outside, RandomState
from oomguard.rollback.plain_data import PlainData

_NOTHING = nullcontext()
_mode = attrgetter("training")


class Transaction:
    """Begins when it is built, before the first attempt at a batch, and ends with `close`.

    After a failure, `release` frees memory and allocates none. `restore`, which may allocate, then puts the
    rest back. What it cannot put back, it reports in `caveats`.

    Args:
        buffers: None where several threads run the model, since there is only one copy of its buffers.
        outside: What the step uses beside the model.
        needed: The names of attributes whose tensors are to be copied at any size.
    """

    def __init__(
        self,
        model_index: ModelIndex,
        plain_data: PlainData,
        buffers: Buffers | None,
        gradients: Gradients,
        batch: Batch,
        outside: Outside,
        devices: Sequence[torch.device],
        needed: Set[str],
    ) -> None:
        self.gradients, self.buffers, self._batch = gradients, buffers, batch
        self.random = RandomState(devices)
        self._generators = [(handle, handle.get()) for handle in outside.generators]
        self._modules = model_index.modules
        self._modes = list(map(_mode, self._modules))
        self._metrics = list(map(MetricState, outside.metrics))
        self._lazy = list(filter(_is_waiting, model_index.lazy))  # A lazy layer keeps all that it sets up.
        left_out = {*self._lazy, *model_index.metrics}
        self.attributes = Attributes(model_index, plain_data, left_out, outside.owner, needed)
        self.learning_rates = LearningRates(model_index.optimizers)
        self._restores_plain_values = True
        self._is_shared = False
        self._left_on_purpose: set[str] = set()
        self._left_to_threads: set[str] = set()
        self.step_is_running = False
        self.save_buffers()

    def save_buffers(self) -> None:
        if self.buffers is not None:
            self.buffers.save()

    def step_begins(self) -> None:
        self.step_is_running = True

    def step_has_returned(self) -> None:
        """A step that raises an error instead may have left flags set and hooks on."""
        self.step_is_running = False

    def release(self) -> None:
        """Drop the attempt's gradients, and the tensors that it has put into the user's batch."""
        self.gradients.drop()
        self._batch.drop_additions()

    def refuse_changed_batch(self) -> None:
        """There is no copy of the batch to restore it from."""
        if (changed := self._batch.changed_field()) is not None:
            raise CannotRecover(
                f"The step changed {changed} of its batch in place, so a retry would see other data. "
                "Work on a copy (`x = x / 255`, not `x /= 255`), or set `micro_batch_size`."
            )

    def restore(self) -> None:
        """Put back the modes, attributes, metrics, buffers and RNG states from before the batch."""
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

    def share_with_threads(self, training: bool) -> None:
        """Another thread has been in `run`. What it has drawn and stored must not be rolled back."""
        self.random.forget(torchs_too=not training)
        self._generators, self._is_shared = [], not training

    def restore_plain_values(self, restores: bool) -> None:
        """Without this, numbers and flags stay as the failed attempts have changed them."""
        self._restores_plain_values = restores

    def random_state(self) -> RandomState:
        """The present state of every generator that `restore` sets."""
        own = [handle for handle, _ in (*self._generators, *self.attributes.generators)]
        return RandomState(self.random.devices, own)

    def changed(self) -> set[str]:
        """The names of the attributes and buffers that are seen to differ, without waiting for a GPU.

        Pending writes are not counted, since a backward pass may yet need the versions that it has saved.
        """
        return self.attributes.changed() | (self.buffers.changed() if self.buffers else set())

    def watching_flags(self) -> AbstractContextManager[None]:
        """Surrounds an attempt that follows a `restore`."""
        return _NOTHING if self.attributes.flags is None else self.attributes.flags.watching()

    def close(self, batch_has_run: bool) -> None:
        if self.attributes.flags is not None:
            self.attributes.flags.set_again(batch_has_run)

    def caveats(self) -> list[Caveat]:
        """One for each thing that `restore` has not put back."""
        unrestored = self.attributes.unrestored | (self.buffers.unrestored if self.buffers else set())
        moved = [MOVED_TWICE] if self.learning_rates.have_moved_twice() else []
        if not (unrestored or self._left_on_purpose or self._left_to_threads):
            return moved
        return [
            *moved,
            *map(_was_not_restored, sorted(unrestored)),
            *map(
                _was_left_on_purpose, sorted(self._left_on_purpose) if not self._restores_plain_values else ()
            ),
            *map(_was_left_to_threads, sorted(self._left_to_threads)),
        ]

    def _restore_attributes(self) -> None:
        attributes = self.attributes
        if self._is_shared:
            self._left_to_threads |= attributes.changed() - attributes.numbers_on_the_model()
            return
        if not self._restores_plain_values:
            self._left_on_purpose |= attributes.changed_plain_values()
        attributes.restore(self.step_is_running, self.buffers, self._restores_plain_values)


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
        f"`{name}` could not be restored when an attempt was rolled back.",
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
