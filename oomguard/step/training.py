"""A training batch: run it whole or in parts, and keep its gradients apart until it has succeeded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import detached, tensors
from oomguard.check.checker import Checker
from oomguard.check.passes import CheckedStep
from oomguard.context import RunContext
from oomguard.errors import Restart
from oomguard.introspection.compiled import uncompiled
from oomguard.introspection.tensors import without_subclass
from oomguard.loss.graph import NO_LOSS, LossSummary
from oomguard.loss.labels import UnevenPadding
from oomguard.loss.outputs import graph_of, joined_with_loss, loss_of
from oomguard.loss.recording import Recording
from oomguard.loss.weights import MicroBatchWeights
from oomguard.memory.device import drop_failed_backward
from oomguard.optimizer import GuardedUpdates
from oomguard.remedies import Plan
from oomguard.rollback.buffers import Buffers
from oomguard.rollback.gradients import GradientHooks, Gradients, Inputs, has_own_optimizer
from oomguard.rollback.side_effects import SideEffects, hooks_took_gradients
from oomguard.step.batch_run import Work
from oomguard.step.concurrency import CallSlot
from oomguard.step.interface import Backward, Outcome, Step
from oomguard.step.profile import StepProfile

# Batches for which the window's earlier gradients stay on the host, once that has made one fit.
_PARKED_BATCHES = 256


class Training(Work):
    training = True

    def __init__(
        self,
        context: RunContext,
        step: Step,
        data: Any,
        profile: StepProfile,
        buffers: Buffers,
        slot: CallSlot,
        backward: Backward,
        updates: GuardedUpdates,
    ) -> None:
        super().__init__(context, step, data, profile, buffers, slot)
        self._backward, self._updates = backward, updates
        self._hooks: GradientHooks | None = None
        self._side_effects: SideEffects | None = None
        self._parks = profile.batches_to_park > 0
        self._hooks_have_run = False
        self._checker = Checker(profile.weigher)
        # What the parts have changed, once this attempt has had its loss checked or counted.
        self._changed: set[str] | None = None
        self._is_checked = False
        self._padding: UnevenPadding | None = None

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self.batch.tensors())

    @cached_property
    def _gradients(self) -> Gradients:
        # Not in `__init__`: FSDP2 swaps the parameters as the batch begins.
        return Gradients(self.context.model_index.trained_parameters() + self._inputs.trained)

    @cached_property
    def _weighing(self) -> MicroBatchWeights:
        return MicroBatchWeights(
            self.context, self.profile.weigher, self.batch, self._backward.scaler is not None
        )

    def attempt(self, plan: Plan) -> Outcome:
        _ = self._gradients  # Before the forward pass, during which FSDP2 shows other parameters.
        with torch.enable_grad():
            return super().attempt(plan)

    def abandon(self) -> None:
        self._gradients.drop()
        if self.phase == "backward":
            drop_failed_backward(self.devices)
        if (scaler := self._backward.scaler) is not None and getattr(scaler, "_growth_tracker", True) is None:
            scaler._scale = None  # It makes these two on first use, and only asks whether it has this one.
        if self._hooks_have_run and self._gradients.are_used_in_backward():
            raise hooks_took_gradients(torn=True)
        self._hooks_have_run = False
        self._inputs.restore()
        super().abandon()

    def make_room(self) -> bool:
        if self._parks or not self.context.ranks.any(bool(self._gradients.parkable())):
            return False
        self._parks = True
        self._gradients.park()
        return True

    def finish(self) -> None:
        if self._parks:
            self.profile.batches_to_park = (self.profile.batches_to_park or _PARKED_BATCHES) - 1
        self._merge()
        if self._hooks is not None and self._hooks.after:
            self._updates.run(self._hooks.call_after_accumulation)
        with self._hooks.muted() if self._hooks else nullcontext():
            super().finish()

    def skip(self) -> None:
        self.take_back()
        self._after_first_forward()  # Or the last window's gradients would be applied again.
        with GradientHooks(self._gradients.parameters).muted():
            self.context.ranks.finish(skipped=True)

    def leave(self) -> None:
        # A loop that catches the error and goes on still has the window's earlier gradients.
        self._gradients.drop()
        self._merge()

    def take_back(self) -> None:
        self.leave()
        super().take_back()
        if self._side_effects is not None:
            self._side_effects.compare_samples()

    def read_parts(self) -> list[LossSummary]:
        assert self._snapshot is not None
        summaries = []
        with uncompiled():
            for span in self._spans():
                with Recording() as recording:
                    output = self._forward_rows(*span)
                part = partial(self.batch.cut, *span)
                summaries.append(graph_of(output, span[1] - span[0], part, recording).summary)
                del output
        self._changed = self._snapshot.changed()
        self._snapshot.restore()
        return summaries

    def require_check(self, lead: LossSummary, parts: Sequence[LossSummary]) -> None:
        if not self._is_checked:
            self._is_checked = True
            assert self._padding is not None
            self.profile.findings.uneven_padding = self._padding.so_far()
            self._checker.require(self._checked_step(), list(self._spans()), lead, parts)

    def differs(self, reason: str) -> None:
        if self.profile.findings.coupling is None:
            self.profile.findings.differs(reason)
            raise Restart  # That may call for another remedy.

    def _run_whole(self) -> Outcome:
        with self._care():
            output = self._forward(self._whole())
            self.rejected_cuts.whole_has_run = True
            loss = loss_of(output)
            self._after_first_forward()
            if loss is not None:
                self._with_whole_loss(loss)
                self._hooks_have_run = not self._careful
                self._backpropagate(loss, self._backward.run)
        self._end_passes()
        return Outcome(detached(output), [self.batch.rows or 1])

    def _run_parts(self) -> Outcome:
        self._changed, self._is_checked = None, False
        self._padding = self._padding or UnevenPadding(
            self.batch.tensors(), self.profile.findings.uneven_padding
        )
        weighing, spans = self._weighing, list(self._spans())
        with self._care():
            weighing.prepare(spans, self)
            with uncompiled() if weighing.needs_terms else nullcontext():
                outputs = [self._train_on(*span, weighing) for span in spans]
            self._gradients.scale(weighing.correction)
        self._end_passes()
        return Outcome(
            joined_with_loss(outputs, weighing.loss, self._join),
            self._sizes(),
            [summary.loss for summary in weighing.summaries],
            [any(weights) for weights in weighing.weights.of_parts],
            weighing.loss,
        )

    def _train_on(self, start: int, stop: int, weighing: MicroBatchWeights) -> Any:
        output = self._forward_rows(start, stop)
        kept = detached(output)
        if isinstance(kept, Mapping):
            self._scalars.prefetch(tensors(kept))  # Joining reads them. They arrive with the loss.
        graph = graph_of(output, stop - start, lambda: self.batch.cut(start, stop))
        self._after_first_forward()
        weights = weighing.weigh(graph.summary, self)
        if stop == self.batch.rows:
            weighing.conclude(self)
            if any(summary.signature != NO_LOSS for summary in weighing.summaries):
                self._with_whole_loss(torch.full_like(graph.top, weighing.loss))
        # A loss without a graph is an error in `backward`, unless it only says that there are no targets.
        if graph.top.requires_grad or graph.summary.loss != 0:
            with graph.weighted(weights) as top:
                self._backpropagate(top, self._backward.run)
        return kept

    def _needs_care(self) -> bool:
        # A voluntary trial must never be what ends the run, as it would once such hooks had acted.
        return super()._needs_care() or (self._plan.trial and self._gradients.are_used_in_backward())

    def _may_copy(self) -> bool:
        return not self._inputs.need_gradients  # A copy would cut them off.

    def _is_checking(self) -> bool:
        return self._checker.is_running

    def _run_check(self) -> None:
        with self._care():
            self._checker.run_phase(self._checked_step())

    def _check_failed(self, error: Exception) -> None:
        self._checker.failed(error)

    def _checked_step(self) -> CheckedStep:
        snapshot, changed = self._snapshot, self._changed
        assert snapshot is not None
        return CheckedStep(
            context=self.context,
            batch=self.batch,
            findings=self.profile.findings,
            snapshot=snapshot,
            gradients=self._gradients,
            device=self.device,
            caveat=self.split_caveat,
            changed=lambda: snapshot.changed() if changed is None else changed,
            forward=lambda data: self._forward(self._copy_of(data)),
            backward=lambda loss: self._backpropagate(loss, Tensor.backward),
            given_weights=self._weighing.given_weights,
        )

    def _care(self) -> AbstractContextManager[None]:
        """On any attempt but a plain first one, watch the step and hold back its gradient hooks."""
        if not self._careful:
            return nullcontext()
        if self._hooks is None or self._side_effects is None:
            parameters = self._gradients.parameters
            if self._thorough and any(map(has_own_optimizer, parameters)):
                raise hooks_took_gradients(torn=False)
            self._side_effects = SideEffects(
                self.context.model_index, parameters, self.profile.rewritten_weights
            )
            self._hooks = GradientHooks(parameters)
        self._side_effects.thorough = self._thorough
        return self._hooks.muted()

    def _forward(self, data: Any) -> Any:
        with self._side_effects.forward() if self._side_effects else nullcontext():
            return super()._forward(data)

    def _backpropagate(self, loss: Tensor, run: Callable[[Tensor], object]) -> None:
        self.phase = "backward"
        if self._careful or not self.context.ranks.reduces_during_backward:
            self._gradients.set_aside()
            # On a plain first attempt, a hook that reads `.grad` must find the window's sum there.
            if not self._careful and self._gradients.has_earlier and self._gradients.are_used_in_backward():
                self._gradients.merge()
            if self._parks:
                self._gradients.park()
        with self._side_effects.backward(loss) if self._side_effects else nullcontext():
            # A subclass turns its own behaviour off during its `backward`, where blocks are recomputed.
            run(without_subclass(loss) if self._careful or self._plan.blocks else loss)

    def _end_passes(self) -> None:
        if self._side_effects is not None:
            self._side_effects.compare_samples()
        if self._hooks is not None and self._gradients.are_aside:  # Or `.grad` is the earlier batches'.
            self._hooks.call_before_accumulation()

    def _merge(self) -> None:
        if self._gradients.merging_allocates:
            self._updates.run(self._gradients.merge, self.context.model_index.optimizers)
        else:
            self._gradients.merge()

    def _after_first_forward(self) -> None:
        if self._backward.after_first_forward is not None:
            self._gradients.merge()  # A check may have set aside the gradients that this clears.
            self._backward.after_first_forward()
            self._backward.after_first_forward = None

    def _with_whole_loss(self, loss: Tensor) -> None:
        if self._backward.with_whole_loss is not None:
            self._backward.with_whole_loss(loss)
            self._backward.with_whole_loss = None
