"""A batch that does not fit on the device stays on the host, and is moved one micro-batch at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from oomguard.batches import Batch
from oomguard.core import Core
from oomguard.errors import Diagnosis
from oomguard.integrations.lightning.internals.steps import is_overridden
from oomguard.memory.recognise import is_oom
from oomguard.reporting.failure import Failure
from oomguard.snapshot.random import RandomState

_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")


class Transfer:
    """This callable replaces the strategy's `batch_to_device`, and catches its OOMs."""

    def __init__(self, trainer: Any, core: Callable[[], Core], paged: Callable[..., Any]) -> None:
        self._trainer, self._module, self._core = trainer, trainer.lightning_module, core
        self._paged = paged
        self._move = trainer.strategy.batch_to_device
        owners = [owner for owner in (self._module, trainer.datamodule) if owner is not None]
        self._runs_user_code = any(is_overridden(owner, hook) for owner in owners for hook in _HOOKS)
        self._left_on_host: tuple[Any, Callable[[Any], Any]] | None = None

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._left_on_host = None
        if not self._module.automatic_optimization and trainer.training:
            with self._paged("transfer", batch):  # Its step runs only once, and needs the batch there.
                return self._move(batch, *args, **kwargs)
        before = (Batch(batch), RandomState([trainer.strategy.root_device])) if self._runs_user_code else None
        try:
            return self._move(batch, *args, **kwargs)
        except Exception as error:
            if not is_oom(error):
                raise
            failure = Failure.of(error, trainer.global_step, "transfer", trainer.training)
        self._core().journal.oom(failure)
        if before is not None:
            batch = self._roll_back(*before, failure)
        self._left_on_host = (batch, partial(self._move_micro_batch, args, kwargs))
        return batch

    def placement(self, batch: Any) -> Callable[[Any], Any]:
        """Return the function that moves a micro-batch of this batch to the device."""
        left, self._left_on_host = self._left_on_host, None
        return left[1] if left is not None and left[0] is batch else _in_place

    def _move_micro_batch(self, args: Any, kwargs: Any, micro_batch: Any) -> Any:
        return self._move(micro_batch, *args, **kwargs)

    def _roll_back(self, batch: Batch, random_state: RandomState, failure: Failure) -> Any:
        if (changed := batch.changed_field()) is not None:
            reason = f"A transfer hook changed {changed} in place, so it cannot run again. Work on a copy."
            error = self._core().stopper.stop([f"{failure.describe()}.", reason], Diagnosis(), None)
            raise error from failure.error
        random_state.restore()
        return batch.whole()


def _in_place(micro_batch: Any) -> Any:
    return micro_batch
