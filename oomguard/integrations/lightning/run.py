"""One call of `fit`, `validate`, `test` or `predict`: route the Trainer's steps through the core."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomguard.batches import detached
from oomguard.core import Core
from oomguard.errors import Diagnosis, OutOfRemedies
from oomguard.integrations.lightning.internals import Internals, StepFunction, is_overridden
from oomguard.integrations.lightning.logs import HeldLogs
from oomguard.integrations.lightning.transfer import Transfer
from oomguard.integrations.runs import BaseRun, GuardOfRuns
from oomguard.integrations.unsupported import refuse_unsupported_strategy
from oomguard.loss.outputs import loss_of
from oomguard.patching import patched, routed
from oomguard.step.interface import Backward, Outcome, Step

_EVALUATION_STEPS = ("validation_step", "test_step", "predict_step")


class Run(BaseRun):
    """Patches the Trainer's own objects, and never the module, so that it can be pickled and copied."""

    def __init__(self, trainer: Any, guard: GuardOfRuns[Run]) -> None:
        _refuse_unsupported(trainer)
        self.trainer, self.internals = trainer, Internals(trainer)
        super().__init__(guard)
        self.on_stop: Callable[[OutOfRemedies, str | None], None] = lambda error, obstacle: None
        self._logs = {name: HeldLogs(self._journal.note) for name in ("training_step", *_EVALUATION_STEPS)}
        self._transfer = Transfer(trainer, self.core)
        self._patch()

    def core(self) -> Core:
        core = super().core()
        core.model_index.optimizers = list(self.trainer.optimizers)  # Callbacks may replace them.
        return core

    def train(
        self,
        step: Step,
        batch: Any,
        optimizer: Optimizer | None = None,
        zero_grad: Callable[[], None] | None = None,
        window: int = 1,
    ) -> Any:
        """One batch's forward and backward passes, with each of Lightning's hooks called once."""
        module, plugin, core = self.trainer.lightning_module, self.trainer.precision_plugin, self.core()
        backward = Backward(
            run=lambda loss: self.internals.backward_without_hooks(loss / window, optimizer),
            scaler=getattr(plugin, "scaler", None),
            after_first_forward=zero_grad,
        )
        if self._has_hook("on_before_backward"):
            backward.with_whole_loss = lambda loss: plugin.pre_backward(loss / window, module)
        outcome = self._logged("training_step", step, lambda held: core.train(held, batch, backward))
        if outcome is None:
            # The other ranks will step, and so must this one, which a loss of None would prevent.
            alone = core.ranks.count > 1 and not core.ranks.in_lockstep
            with core.bookkeeping():
                return torch.zeros((), device=module.device) if alone else None
        if outcome.output is not None and self._has_hook("on_after_backward"):
            core.in_place(lambda: plugin.post_backward(loss_of(outcome.output), module))
        return outcome.output

    def evaluate(self, name: str, step: Step, batch: Any) -> Any:
        outcome = self._logged(name, step, lambda held: self.core().evaluate(held, batch))
        return None if outcome is None else outcome.output

    @torch.no_grad()
    def infer(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        outcome = self.core().evaluate(Step(fn), batch)
        return None if outcome is None else outcome.output

    def _build_core(self) -> Core:
        trainer = self.trainer
        core = Core(
            trainer.strategy.model, [], self._options, self._journal, "mixed" in str(trainer.precision)
        )
        core.step_number = lambda: int(trainer.global_step)
        core.stopper.on_stop = self.on_stop
        return core

    def _patch(self) -> None:
        strategy, plugin = self.trainer.strategy, self.trainer.precision_plugin
        enter = self._patches.enter_context
        enter(self.internals.replacing_closure(self._closure, self._bookkeeping))
        enter(self.internals.wrapping_clipping(self._before_optimizer_step))
        enter(patched(strategy, "batch_to_device", self._transfer))
        enter(routed(plugin, "optimizer_step", self._optimizer_step))
        if plugin.clip_grad_by_norm.__qualname__.startswith("Precision."):
            enter(patched(plugin, "clip_grad_by_norm", self._clip_by_norm))
        for name in _EVALUATION_STEPS:
            enter(routed(strategy, name, self._evaluation_step, name))

    def _closure(
        self,
        training_step: StepFunction,
        batch: Any,
        optimizer: Optimizer,
        zero_grad: Callable[[], None] | None,
    ) -> Any:
        trainer = self.trainer
        step = Step(training_step, trainer.lightning_module.training_step, self._transfer.placement(batch))
        if self.internals.skips_backward:
            step.forward = lambda micro_batch: detached(training_step(micro_batch))
            return self.evaluate("training_step", step, batch)
        return self.train(step, batch, optimizer, zero_grad, trainer.accumulate_grad_batches)

    def _evaluation_step(self, name: str, original: Callable[..., Any], batch: Any, *others: Any) -> Any:
        own = getattr(self.trainer.lightning_module, name)
        step = Step(lambda micro_batch: original(micro_batch, *others), own, self._transfer.placement(batch))
        return self.evaluate(name, step, batch)

    def _logged(self, name: str, step: Step, execute: Callable[[Step], Outcome | None]) -> Outcome | None:
        logs, results = self._logs[name], self.internals.results

        def forward(micro_batch: Any) -> Any:
            with logs.holding(results):
                return step.forward(micro_batch)

        logs.begin_batch()
        outcome = execute(Step(forward, step.origin or step.forward, step.place, logged=logs.latest))
        with self._bookkeeping():
            if outcome is not None:
                logs.release(results, outcome)
                return outcome
            others_wait = results is not None and self.core().ranks.count > 1 and not logs.stand_in(results)
        if others_wait:
            reason = (
                f"rank {self.core().ranks.rank} cannot skip this batch in `{name}`, because it cannot tell "
                "which `self.log(sync_dist=True)` calls the other ranks are waiting for: it is the first "
                "batch, or those calls differ from batch to batch."
            )
            raise self.core().stopper.stop([reason], Diagnosis(), None)
        return None

    def _optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        with self.core().stepping(optimizer, getattr(self.trainer.precision_plugin, "scaler", None)):
            return original(optimizer, *args, **kwargs)

    def _before_optimizer_step(self, hooks_and_clipping: Callable[[], None]) -> None:
        trainer = self.trainer
        by_norm = trainer.gradient_clip_algorithm != "value"
        stock = "clip_grad_by_norm" in vars(trainer.precision_plugin)  # As `_patch` has found.
        custom = is_overridden(trainer.lightning_module, "configure_gradient_clipping")
        if by_norm and stock and not custom and not self._has_hook("on_before_optimizer_step"):
            hooks_and_clipping()  # `_clip_by_norm` protects all that there is, at less cost.
        else:
            self.core().in_place(hooks_and_clipping)

    def _clip_by_norm(self, optimizer: Optimizer, max_norm: float) -> None:
        parameters: list[Tensor] = list(self.trainer.precision_plugin.main_params(optimizer))
        self.core().clip_grad_norm_(parameters, max_norm, 2.0)

    def _has_hook(self, hook: str) -> bool:
        return any(
            is_overridden(owner, hook) for owner in (self.trainer.lightning_module, *self.trainer.callbacks)
        )


def _refuse_unsupported(trainer: Any) -> None:
    refuse_unsupported_strategy(trainer.strategy)
    for name in ("training_step", *_EVALUATION_STEPS):
        if "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, name)).parameters:
            raise ValueError(
                f"oomguard cannot retry `{name}(dataloader_iter)`, which fetches its own batches. Let it "
                "take a batch, or remove the guard."
            )
