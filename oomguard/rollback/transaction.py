"""Save all that the attempts at one batch may change, so that any of them can be rolled back."""

from __future__ import annotations

from collections.abc import Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from oomguard.batches import Batch
from oomguard.caveats import Caveat
from oomguard.errors import CannotRecover
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.writes import count_pending_writes
from oomguard.memory.metrics import ListStates
from oomguard.rollback.attributes import Attributes
from oomguard.rollback.buffers import Buffers
from oomguard.rollback.gradients import Gradients
from oomguard.rollback.outside import MOVED_TWICE, LearningRates, MetricState, Outside, RandomState
from oomguard.rollback.plain_data import PlainData


class Transaction:
    """The state from before one batch. It is built before the first attempt, and ends with `close`.

    After a failure, `release` frees memory and allocates none. `restore`, which may allocate, then restores
    the rest. `caveats` lists what it could not restore. `buffers` is None if several threads run the model.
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
        self._random = RandomState(devices)
        self._generators = [(handle, handle.get()) for handle in outside.generators]
        self._metrics = list(map(MetricState, outside.metrics))
        self._lazy = list(filter(_is_waiting, model_index.lazy))  # A lazy layer keeps all that it sets up.
        left_out = set(map(id, self._lazy + model_index.metrics))
        self.attributes = Attributes(model_index, plain_data, left_out, outside.owner, needed)
        self.learning_rates = LearningRates(model_index.optimizers)
        self._restores_plain_values = True
        self._is_shared = self.step_is_running = False
        self._left_on_purpose: set[str] = set()
        self._left_to_threads: set[str] = set()
        self.save_buffers()

    def metrics_lists(self) -> ListStates:
        return ListStates(pair for metric in self._metrics for pair in metric.lists())

    def save_buffers(self) -> None:
        if self.buffers is not None:
            self.buffers.save()

    def step_begins(self) -> None:
        self.step_is_running = True

    def step_has_returned(self) -> None:
        """This is not called if the step raises an error, which may leave its flags set and its hooks on."""
        self.step_is_running = False

    def release(self) -> None:
        """Drop the attempt's gradients, and the tensors that it has put into the user's batch."""
        self.gradients.drop()
        self._batch.drop_additions()

    def refuse_changed_batch(self) -> None:
        """Raise if the step has changed its batch, since there is no copy to restore it from."""
        if (changed := self._batch.changed_field()) is not None:
            raise CannotRecover(
                f"The step changed {changed} of its batch in place, so a retry would see other data. "
                "Work on a copy (`x = x / 255`, not `x /= 255`), or set `micro_batch_size`."
            )

    def restore(self) -> None:
        """Restore the `training` flags, attributes, metrics, buffers and RNG states from before the batch."""
        count_pending_writes()
        attributes = self.attributes
        attributes.restore_modes()
        if self._is_shared:
            self._left_to_threads |= attributes.changed() - attributes.numbers_on_the_model()
        else:
            if not self._restores_plain_values:
                self._left_on_purpose |= attributes.changed_plain_values()
            attributes.restore(self.step_is_running, self.buffers, self._restores_plain_values)
        self.step_is_running = False
        for metric in self._metrics:
            metric.restore()
        if self.buffers is not None:
            self.buffers.restore()
        if not all(map(_is_waiting, self._lazy)):
            # A lazy layer keeps its new parameters, so later draws must follow those that initialised them.
            self._lazy = list(filter(_is_waiting, self._lazy))
            self._random = RandomState(self._random.devices)
        self._random.restore()
        for handle, state in self._generators:
            handle.set(state)

    def share_with_threads(self, training: bool) -> None:
        """Call when another thread has been in `run`: its draws and attributes must not be rolled back."""
        self._random.forget(torchs_too=not training)
        self._generators, self._is_shared = [], not training

    def restore_plain_values(self, restores: bool) -> None:
        """With False, numbers and flags stay as the failed attempts have changed them."""
        self._restores_plain_values = restores

    def random_state(self) -> RandomState:
        """The present state of every generator that `restore` sets."""
        own = [handle for handle, _ in (*self._generators, *self.attributes.generators)]
        return RandomState(self._random.devices, own)

    def changed(self) -> set[str]:
        """The names of the attributes and buffers that are seen to differ, without waiting for a GPU.

        Pending writes are not counted, since a backward pass may yet need the versions that it has saved.
        """
        return self.attributes.changed() | (self.buffers.changed() if self.buffers else set())

    def watching_flags(self) -> AbstractContextManager[None]:
        """A context manager for an attempt that follows a `restore`."""
        flags = self.attributes.flags
        return flags.watching() if flags is not None and flags.may_be_temporary else nullcontext()

    def close(self, batch_has_run: bool) -> None:
        if self.attributes.flags is not None:
            self.attributes.flags.set_again(batch_has_run)

    def caveats(self) -> list[Caveat]:
        """One caveat for each thing that `restore` has left changed."""
        unrestored = self.attributes.unrestored | (self.buffers.unrestored if self.buffers else set())
        caveats = [MOVED_TWICE] if self.learning_rates.have_moved_twice() else []
        caveats += map(_was_not_restored, sorted(unrestored))
        if not self._restores_plain_values:
            caveats += map(_was_left_on_purpose, sorted(self._left_on_purpose))
        return [*caveats, *map(_was_left_to_threads, sorted(self._left_to_threads))]


def state_was_lost(attribute: str) -> Caveat:
    return Caveat(
        "state_not_restored",
        f"The failed attempt overwrote the state in `{attribute}`, which was too large to back up, so a "
        "batch started from the wrong state.",
        "It is backed up from now on.",
    )


def _was_not_restored(name: str) -> Caveat:
    return Caveat(
        "injection_state_left",
        f"`{name}` could not be restored when an attempt was rolled back.",
        "If the step adds to it or draws from it, the batch has done so twice. Keep such state in a small "
        "tensor or a buffer, and take data from the batch alone.",
    )


def _was_left_on_purpose(name: str) -> Caveat:
    return Caveat(
        "injection_state_left",
        f"Every retry failed while `{name}` was restored, so it was left as the failed attempts changed it.",
        "To inject a fault, count the calls on the model itself or in a local variable.",
    )


def _was_left_to_threads(name: str) -> Caveat:
    return Caveat(
        "threads_share_state",
        f"`{name}` was not restored for a repeated call, since another thread was in `run` too.",
        "It may count some samples twice. Return such values from the step instead.",
    )


def _is_waiting(module: Any) -> bool:
    """Whether a lazy layer has yet to make its parameters. Once it has, it changes its class."""
    return isinstance(module, LazyModuleMixin) and bool(module.has_uninitialized_params())  # type: ignore[misc]
