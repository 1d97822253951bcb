"""A run routes the steps of one call of `fit`, `validate`, `test` or `predict` through the core."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomguard.batches import Batch, detached
from oomguard.batches.tree import Path
from oomguard.diagnostics.diagnosis import LIGHTNING
from oomguard.diagnostics.failure import HOOKS_WITHIN, Failure
from oomguard.diagnostics.recognise import is_oom
from oomguard.diagnostics.report import next_row, status
from oomguard.distributed.unsupported import refuse_unsupported_strategy
from oomguard.engine.context import Backward, Outcome, Step, loss_of
from oomguard.engine.core import Core
from oomguard.engine.disabled import PlainCore
from oomguard.engine.stopping import ErrorExplainer
from oomguard.errors import Diagnosis
from oomguard.integrations.lightning.checkpoints import LightningAdapter
from oomguard.integrations.lightning.internals import (
    StepFunction,
    StepInternals,
    hooks_within,
    is_overridden,
    may_allocate,
)
from oomguard.integrations.lightning.logs import HeldLogs, names_for
from oomguard.integrations.runs import BaseRun, GuardOfRuns, size_of
from oomguard.objects import Slots
from oomguard.paging.page_table import bytes_moved
from oomguard.paging.pool import is_anything_offloaded
from oomguard.patching import patched, weakly
from oomguard.snapshot.rng import RandomState
from oomguard.split.calls import LOGGED, OUTPUT

_TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")
_EVALUATION_STEPS = ("validation_step", "test_step", "predict_step")
_WITHIN_A_STEP = frozenset(
    {*HOOKS_WITHIN, *_TRANSFER_HOOKS, "on_before_batch_transfer"}
    | {"optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "lr_scheduler_step"}
)
# Its position among the arguments of `on_..._batch_start` and `on_..._batch_end`.
_BATCH_IN_HOOK = {"start": 0, "end": 1}


class BatchTransfer:
    """This callable replaces the strategy's `batch_to_device`, and catches its OOMs.

    A batch that does not fit on the device stays on the host, and is moved one micro-batch at a time.
    """

    def __init__(self, trainer: Any, core: Callable[[], Core], paged: Callable[..., Any]) -> None:
        self._trainer, self._module, self._core = trainer, trainer.lightning_module, core
        self._paged = paged
        self._move = trainer.strategy.batch_to_device
        owners = [owner for owner in (self._module, trainer.datamodule) if owner is not None]
        self._runs_user_code = any(is_overridden(owner, hook) for owner in owners for hook in _TRANSFER_HOOKS)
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


class LightningRun(BaseRun):
    """This replaces the parts of Lightning's loops that run a step, update the weights or move a batch."""

    _FRAMEWORK = LIGHTNING
    adapter: LightningAdapter  # The callback sets it, since several callbacks share one.

    def __init__(self, trainer: Any, guard: GuardOfRuns[LightningRun]) -> None:
        _refuse_unsupported(trainer)
        self.trainer, self.internals = trainer, StepInternals(trainer)
        super().__init__(guard, trainer.strategy.root_device, "mixed" in str(trainer.precision))
        # Each of these is a chain of properties on the Trainer, and none changes during a run.
        self._module, self._strategy = trainer.lightning_module, trainer.strategy
        self._plugin = trainer.precision_plugin
        self._clips_as_torch = self._plugin.clip_grad_by_norm.__qualname__.startswith("Precision.")
        self._optimizers: list[Optimizer] = []
        self._logs = {name: HeldLogs() for name in ("training_step", *_EVALUATION_STEPS)}
        self._transfer = BatchTransfer(trainer, self.core, weakly(self.paged_if_risky))
        self._module_logs = False
        self._patch()

    def core(self) -> Core:
        core, optimizers = self._core or super().core(), self._strategy.optimizers
        if optimizers != self._optimizers:  # Callbacks may replace them.
            core.model_index.optimizers = self._optimizers = list(optimizers)
        return core

    def train(
        self,
        step: Step,
        batch: Any,
        optimizer: Optimizer | None = None,
        zero_grad: Callable[[], None] | None = None,
        window: int = 1,
    ) -> Any:
        """Run one batch's forward and backward passes, and call each of Lightning's hooks once."""
        module, plugin, core = self._module, self._plugin, self.core()
        backward = Backward(
            run=partial(self.internals.backward_without_hooks, optimizer, window),
            scaler=getattr(plugin, "scaler", None),
            after_first_forward=zero_grad,
        )
        overriders = self.internals.overriders()
        backward.runs_hooks = bool(overriders["on_before_zero_grad"] or overriders["on_before_backward"])
        if overriders["on_before_backward"]:
            backward.with_whole_loss = lambda loss: plugin.pre_backward(loss / window, module)
        outcome = self._logged("training_step", step, core.train, batch, backward)
        if outcome is None:
            with core.bookkeeping():  # A loss of None would prevent the step.
                return torch.zeros((), device=module.device) if core.ranks.steps_after_skipping else None
        if outcome.output is not None and overriders["on_after_backward"]:
            core.in_place(lambda: plugin.post_backward(loss_of(outcome.output), module))
        return outcome.output

    def evaluate(self, name: str, step: Step, batch: Any) -> Any:
        outcome = self._logged(name, step, self.core().evaluate, batch)
        return None if outcome is None else outcome.output

    def _explained(self, original: Callable[..., Any], *args: Any) -> Any:
        """Stop here, so that Lightning and its callbacks clean up as they do after any error."""
        with ErrorExplainer(self.stop_behind):
            return original(*args)

    def _patch(self) -> None:
        strategy, plugin, enter = self._strategy, self._plugin, self._patches.enter_context
        enter(self.internals.running_stage_through(self._explained))
        self._route(strategy, "setup", self._call_paged, "the model's move to the device")
        self._route(strategy, "setup", self._explained)
        if self._device.type == "cuda":
            enter(hooks_within(self.trainer, self._around_hook))
            if not self._module.automatic_optimization:
                self._route(strategy, "training_step", self._manual_step)
        enter(self.internals.replacing_closure(self._closure, self._bookkeeping))
        enter(self.internals.wrapping_clipping(self._before_optimizer_step))
        enter(patched(strategy, "batch_to_device", self._transfer))
        self._route(plugin, "optimizer_step", self._optimizer_step)
        self._route(strategy, "load_optimizer_state_dict", self._call_paged, "the loading of a checkpoint")
        if self._clips_as_torch:
            enter(patched(plugin, "clip_grad_by_norm", self._clip_by_norm))
        for name in _EVALUATION_STEPS:
            self._route(strategy, name, self._evaluation_step, name)
        if self.trainer.loggers:
            enter(self.internals.adding_to_rows(self._figures))
        if (bar := self.trainer.progress_bar_callback) is not None:
            self._route(bar, "get_metrics", self._bar_metrics)

    def _figures(self, is_row_empty: bool) -> dict[str, float]:
        """They get rows of their own only as long as the module has logged nothing."""
        self._module_logs |= not is_row_empty
        return {} if is_row_empty and self._module_logs else next_row(self._journal)

    def _bar_metrics(
        self, original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        metrics = original(*args, **kwargs)
        return {**metrics, "oomguard": words} if (words := status(self._journal)) else metrics

    def _closure(
        self,
        training_step: StepFunction,
        batch: Any,
        optimizer: Optimizer,
        zero_grad: Callable[[], None] | None,
    ) -> Any:
        step = Step(training_step, self._module.training_step, self._transfer.placement(batch))
        if self.internals.skips_backward:
            step.forward = lambda micro_batch: detached(training_step(micro_batch))
            return self.evaluate("training_step", step, batch)
        return self.train(step, batch, optimizer, zero_grad, self.trainer.accumulate_grad_batches)

    def _evaluation_step(self, name: str, original: Callable[..., Any], batch: Any, *others: Any) -> Any:
        own = getattr(self._module, name)
        step = Step(lambda micro_batch: original(micro_batch, *others), own, self._transfer.placement(batch))
        return self.evaluate(name, step, batch)

    def _logged(
        self, name: str, step: Step, execute: Callable[..., Outcome | None], *args: Any
    ) -> Outcome | None:
        """Return `execute(step, *args)`, and hold back the step's `self.log` calls until it succeeds."""
        logs, results = self._logs[name], self.internals.results
        logs.begin_batch()
        forward = partial(logs.call_step, results, step.forward)
        schedulers = [config.scheduler for config in self._strategy.lr_scheduler_configs]
        state = {"lr_schedulers": schedulers, "trainer": Slots(self.trainer, "should_stop")}
        logged = Step(forward, step.origin or step.forward, step.place, state, logged=logs.latest)
        logged.is_optional = partial(self._is_optional, name, step.origin is not None)
        outcome = execute(logged, *args)
        with self._bookkeeping():
            if outcome is not None:
                logs.release(self.trainer, results, outcome)
                return outcome
            others_wait = (
                results is not None and self.core().ranks.has_peers and not logs.repeat_synced(results)
            )
        if others_wait:
            reason = (
                f"{self.core().ranks.name} cannot skip this batch in `{name}`, because it cannot tell "
                "which `self.log(sync_dist=True)` calls the other ranks are waiting for: it is the first "
                "batch, or those calls differ from batch to batch."
            )
            raise self.core().stopper.stop([reason], Diagnosis(), None)
        return None

    def _is_optional(self, name: str, is_step_method: bool, path: Path) -> bool:
        """A split batch may leave out an output that nothing reads, and a value that training only logs."""
        if path[0] == OUTPUT:
            return is_step_method and not self.internals.reads_outputs(name)
        if path[0] != LOGGED or name != "training_step":
            return False
        watchers = (*self.trainer.callbacks, *self._strategy.lr_scheduler_configs)
        monitored = {str(getattr(one, "monitor", None)) for one in watchers}
        is_monitored = not monitored.isdisjoint(names_for(path[1][0]))
        # The other ranks would wait for a synced value.
        return not is_monitored and not (self.core().ranks.has_peers and self._logs[name].is_synced(path[1]))

    def _optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        scaler = getattr(self._plugin, "scaler", None)
        return self.core().step(optimizer, scaler, partial(original, optimizer, *args, **kwargs))

    def _around_hook(
        self, name: str, owners: Sequence[object], args: Sequence[Any]
    ) -> AbstractContextManager[object]:
        """The hooks within a step or an update are repeated with it, and so are left alone."""
        if name in _WITHIN_A_STEP or not any(may_allocate(getattr(owner, name, None)) for owner in owners):
            return nullcontext()
        if (position := _BATCH_IN_HOOK.get(name.rpartition("_batch_")[2])) is not None:
            return self.paged_if_risky(f"`{name}`", args[position : position + 1])
        return self.paged(f"`{name}`")

    def _manual_step(self, original: Callable[..., Any], batch: Any, *others: Any, **kwargs: Any) -> Any:
        core, stats = self.core(), self._journal.stats
        trained, ooms, moved = core.batches_trained, stats.ooms, bytes_moved()
        with self.paged_if_risky("`training_step`", batch):
            output = original(batch, *others, **kwargs)
        if core.batches_trained == trained:  # It has not used the guard.
            elements, _, rows = size_of(batch)
            is_paged = is_anything_offloaded() or bytes_moved() > moved
            core.note_unguarded_step(elements, rows, is_paged, stats.ooms > ooms)
        return output

    def _before_optimizer_step(self, hooks_and_clipping: Callable[[], None]) -> None:
        by_norm = self._clips_as_torch and self.trainer.gradient_clip_algorithm != "value"
        custom = is_overridden(self._module, "configure_gradient_clipping")
        if by_norm and not custom and not self.internals.overriders()["on_before_optimizer_step"]:
            hooks_and_clipping()  # Only the clipping can fail, and `_clip_by_norm` protects it at less cost.
        else:
            self.core().in_place(hooks_and_clipping)

    def _clip_by_norm(self, optimizer: Optimizer, max_norm: float) -> None:
        parameters: list[Tensor] = list(self._plugin.main_params(optimizer))
        self.core().clip_grad_norm_(parameters, max_norm, 2.0)


class PlainRun:
    """This serves the calls of a module with manual optimization, for a guard with `enabled=False`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self._core = trainer, PlainCore(trainer.lightning_module, [])

    def core(self) -> PlainCore:
        return self._core

    def train(self, step: Step, batch: Any) -> Any:
        return self._core.train(step, batch, Backward(self.trainer.lightning_module.manual_backward)).output


def _refuse_unsupported(trainer: Any) -> None:
    refuse_unsupported_strategy(trainer.strategy)
    for name in ("training_step", *_EVALUATION_STEPS):
        step = getattr(trainer.lightning_module, name)  # A module may switch one off with None.
        if step is not None and "dataloader_iter" in inspect.signature(step).parameters:
            raise ValueError(
                f"oomguard cannot retry `{name}(dataloader_iter)`, which fetches its own batches. Let it "
                "take a batch, or remove the guard."
            )
