"""The forward and backward passes of a training batch, whole or in weighted micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from oomguard.batches import detached
from oomguard.batches.tree import Path
from oomguard.diagnostics.device import drop_failed_backward
from oomguard.diagnostics.recognise import is_oom
from oomguard.engine.batch_run import Around, BatchRun
from oomguard.engine.context import Backward, Outcome, RunContext, loss_of
from oomguard.engine.micro_batches import MicroBatches
from oomguard.engine.optimizer_step import GuardedUpdates
from oomguard.engine.runner import Runner
from oomguard.errors import RetryBatch
from oomguard.patching import NO_CONTEXT, weakly
from oomguard.snapshot.gradients import (
    ADDED_IN_HALF_PRECISION,
    GradientHooks,
    are_used_in_backward,
    has_own_optimizer,
)
from oomguard.snapshot.side_effects import hooks_took_gradients
from oomguard.split.calls import LOGGED, LOSS, OUTPUT, ROWS, Span, StepCall
from oomguard.split.formula import MEAN, MayBeClamped, Reduction, Total, Undetermined, guess
from oomguard.split.graph import with_graph_of, without_nan
from oomguard.split.observers import NeedsActivations, activations_dropped
from oomguard.split.weights import LossDerivatives, WeightedTerms, loss_parts
from oomguard.tensors import without_subclass

# After a loss's shortcut has failed, its micro-batches are counted first for this many batches.
_COUNTED_BATCHES = 50
# Under a loss scale, gradients that need a correction outside this range may have overflowed or underflowed.
_SCALED_CORRECTIONS = (0.5, 16.0)
# Batches for which the window's earlier gradients stay on the host, once that has made one fit.
_OFFLOADED_BATCHES = 256


class Training(Runner):
    """The `Runner` of a training batch. It keeps the batch's gradients apart until it has succeeded."""

    _hooks: GradientHooks | None = None
    _carries = False  # The last attempt has kept sums in float32.
    _counts_first = False  # An earlier attempt could not weight its micro-batches as they went by.

    def __init__(
        self,
        context: RunContext,
        run: BatchRun,
        backward: Backward,
        updates: GuardedUpdates,
        measure: Around | None,
    ) -> None:
        super().__init__(context, run)
        self._rollback, self._backward = run.rollback, backward
        self._updates, self._measure = updates, measure
        self._hooks_have_run = run.phase == "backward"  # It has begun as a healthy batch.

    def run_whole(self) -> Outcome:
        run = self.run
        with torch.enable_grad(), self._watching():
            output = run.call_on_whole(self._measure)
            loss = loss_of(output)
            self._rollback.call_hooks(self._backward, loss)
            if loss is not None:
                self._hooks_have_run = run.is_plain or self._context.ranks.reduces_during_backward
                self._backpropagate(loss, self._backward.run)
        self._end_passes()
        return Outcome(detached(output), [run.batch.rows or 1])

    def run_split(self) -> Outcome:
        run, parts = self.run, self._parts
        has_no_shortcut = (
            run.profile.findings.latest is not None and parts.rules.loss and not parts.rules.shortcut
        )
        # Sharded gradients mix as they go, so that no correction is possible at the end.
        counts = (
            self._counts_first
            or run.profile.batches_to_count
            or has_no_shortcut
            or self._context.ranks.is_sharded
        )
        with torch.enable_grad(), self._watching():
            joined = self._in_two_passes(run.spans()) if counts else self._in_one_pass(run.spans())
        self._end_passes()
        return Outcome(joined[OUTPUT], run.sizes(), joined[LOGGED])

    @contextmanager
    def checking(self) -> Iterator[None]:
        with torch.enable_grad(), self._watching():
            yield

    def release(self) -> None:
        self._parts.release()
        if self.run.phase == "backward":
            drop_failed_backward(self.run.devices)
        if (scaler := self._backward.scaler) is not None and getattr(scaler, "_growth_tracker", True) is None:
            scaler._scale = None  # It creates both together, but only asks whether it has `_scale`.
        if self._hooks_have_run and are_used_in_backward(self._rollback.gradients.parameters):
            raise hooks_took_gradients(partly_updated=True)
        self._hooks_have_run = False

    def offload(self) -> bool:
        run = self.run
        can_move = self._rollback.is_saved and run.device.type == "cuda"
        has_any = can_move and (bool(self._rollback.gradients.offloadable()) or self._carries)
        if self._offloads or not self._context.ranks.any(has_any):
            return False
        self._offloads = True
        if has_any:
            self._move_to_host(self._rollback.gradients.offloadable())
        return True

    def finish(self, skipped: bool) -> None:
        context, hooks = self._context, self._hooks
        if skipped:
            # Or the last window's gradients would be applied again.
            self._rollback.call_hooks(self._backward)
            hooks = GradientHooks(context.model_index.trained_parameters())
        else:
            if self._offloads:
                self._keep_offloading(_OFFLOADED_BATCHES)
            self._merge_gradients()
            if hooks is not None and hooks.after:
                self._updates.run(hooks.call_after_accumulation)
        if self.run.failures:
            context.ranks.leave_room(self.run.device, has_just_failed=True)
        with NO_CONTEXT if hooks is None else hooks.muted():
            context.ranks.finish(skipped)

    def abort(self) -> None:
        if self._rollback.is_saved:
            self._rollback.gradients.abandon()

    # Micro-batches.

    @cached_property
    def _parts(self) -> MicroBatches:
        return MicroBatches(self._context, self.run, weakly(self._backpropagate_call))

    def _in_one_pass(self, spans: Sequence[Span]) -> dict[str, Any]:
        """Weight each micro-batch by its count over an estimate of the total, and correct that at the end.

        Weighting by the raw count instead would overflow fp16.
        """
        parts, used, estimate = self._parts, list[float](), 0.0
        loss, correction = None, 1.0
        parts.begin_pass()
        for span in spans:
            call = parts.forward(span, parts.needs_trace)
            self._rollback.call_hooks(self._backward)
            if span is spans[0]:
                parts.require_check(call)
            shortcut, earlier = parts.rules.shortcut, parts.calls[:1]
            if call.loss is None and all(one.loss is None for one in earlier):
                parts.finish(call, span is spans[-1])
                continue
            if shortcut is None or len(used) < len(parts.calls) or (count := shortcut.count(call)) is None:
                self._count_first(for_a_while=shortcut is not None)
            estimate = estimate or (count * spans[-1][1] / call.rows if shortcut.counts else 1.0)
            used.append(count and count / estimate)
            if span is spans[-1]:
                if (weights := shortcut.weights(calls := [*parts.calls, call])) is None:
                    self._count_first(for_a_while=True)
                correction, loss = sum(weights) / sum(used), _weighted_loss(calls, weights)
                is_extreme = not _SCALED_CORRECTIONS[0] <= correction <= _SCALED_CORRECTIONS[1]
                if is_extreme and self._backward.scaler is not None:
                    self._count_first(for_a_while=False)
            self._train_on(call, WeightedTerms.of_loss(call, used[-1]), loss, span is spans[-1])
        self._rollback.gradients.conclude(1.0 if abs(correction - 1) < 1e-14 else correction)
        return parts.join(loss)

    def _in_two_passes(self, spans: Sequence[Span]) -> dict[str, Any]:
        """Run the micro-batches forward to total the loss, and then again with the same random numbers."""
        run, parts = self.run, self._parts
        parts.begin_pass()
        for span in spans:
            call = parts.forward(span, traces=True)
            if span is spans[0]:
                parts.require_check(call)
            parts.finish(call, span is spans[-1])
        counted = list(parts.calls)
        slopes = self._slopes(counted)
        # Where the shortcut holds, the second pass needs no trace, and compiled code stays compiled.
        shortcut = parts.rules.shortcut if len(counted) == len(spans) else None
        weights = shortcut and shortcut.weights(counted)
        run.profile.batches_to_count = (
            max(run.profile.batches_to_count - 1, 0) if weights else _COUNTED_BATCHES
        )
        self._rollback.restore()
        parts.begin_pass()
        failures: dict[Path, str] = {}
        for index, span in enumerate(spans):
            call = parts.forward(span, traces=parts.needs_trace or not weights)
            self._rollback.call_hooks(self._backward)
            try:
                weighted = (
                    slopes.weigh(call)
                    if slopes and not weights
                    else WeightedTerms.of_loss(call, weights[index] if weights else 0.0)
                )
            except Undetermined as reason:
                failures[LOSS,], weighted = str(reason), WeightedTerms.of_loss(call, call.rows / spans[-1][1])
            is_last = span is spans[-1]
            self._train_on(call, weighted, slopes.loss if slopes and is_last else None, is_last)
        self._rollback.gradients.conclude(1.0)
        others = counted if len(counted) < len(spans) else ()
        parts.resolve(failures)
        return parts.join(slopes.loss if slopes else None, others)

    def _count_first(self, for_a_while: bool) -> NoReturn:
        self._counts_first = True
        self.run.profile.batches_to_count = _COUNTED_BATCHES * for_a_while
        raise RetryBatch("its micro-batches must be counted before they can be weighted")

    def _slopes(self, counted: list[StepCall]) -> LossDerivatives | None:
        """None if the step returns no loss. Calls whose count is in doubt are merged in `counted`."""
        parts, failures, slopes = self._parts, dict[Path, str](), None
        has_loss = {call.loss is not None for call in counted}
        while True in has_loss and slopes is None and not failures:
            try:
                if False in has_loss:
                    raise Undetermined("is None for some micro-batches and not for others")
                if parts.verdict == "exact" and not all(map(parts.rules.have_seen_loss_of, counted)):
                    raise Undetermined("is computed in a way that the compared rows did not show")
                formula = parts.rules.loss or guess(loss_parts(counted))
                slopes = LossDerivatives(
                    formula, counted, None if parts.verdict == "inexact" else parts.rules.tolerance.loss
                )
            except Undetermined as reason:
                if not isinstance(reason, MayBeClamped) or not self._merge(
                    counted, counted.index(reason.call)
                ):
                    failures[LOSS,] = str(reason)
        parts.resolve(failures)
        if failures:  # The split is known to differ, and goes ahead.
            return LossDerivatives(Total((Reduction(MEAN, ROWS),)), counted, None)
        return slopes

    def _merge(self, counted: list[StepCall], index: int) -> bool:
        """Count these rows together with their neighbours, which shows a count that was clamped."""
        if not self._context.ranks.decides_alone:
            return False
        first = min(index, len(counted) - 2)
        try:
            with activations_dropped():
                merged = self._parts.recorder.call((counted[first].span[0], counted[first + 1].span[1]), None)
        except Exception as error:
            if not (isinstance(error, NeedsActivations) or is_oom(error)):
                raise
            return False
        counted[first : first + 2] = [merged]
        return True

    def _train_on(
        self, call: StepCall, weighted: WeightedTerms, whole_loss: float | None, is_last: bool
    ) -> None:
        if whole_loss is not None and call.loss is not None and self._backward.with_whole_loss is not None:
            self._rollback.call_hooks(self._backward, torch.full_like(call.tensor, whole_loss))
        self._backpropagate_call(call, weighted, self._backward.run)
        self._parts.finish(call, is_last)
        done, gradients = len(self._parts.calls), self._rollback.gradients
        is_due = is_last or done % ADDED_IN_HALF_PRECISION == 0
        if is_due and len(self.run.plan.sizes) > ADDED_IN_HALF_PRECISION:
            self._carries |= gradients.are_aside and gradients.has_half_precision()
            if self._carries:
                gradients.carry(self._move_to_host if self._offloads else None)

    def _backpropagate_call(
        self, call: StepCall, weighted: WeightedTerms, backward: Callable[[Tensor], object] = Tensor.backward
    ) -> None:
        if call.loss is None:
            return
        call.read()  # The one wait for the device, which the backward pass then keeps busy.
        loss = without_subclass(call.tensor)
        if (top := weighted.loss(loss)) is None:
            # A loss without a graph is an error in `backward`, unless it only says that there are no targets.
            if loss.requires_grad or call.loss.is_empty:
                return
            top = loss
        elif self._context.ranks.is_sharded:
            top = with_graph_of(top, loss)
        with without_nan(weighted.empty()):
            self._backpropagate(top, backward)

    # Gradients and hooks.

    def _watching(self) -> AbstractContextManager[None]:
        """On any attempt but a plain one, watch the step's side effects and hold back its gradient hooks."""
        run = self.run
        if run.is_plain:
            return NO_CONTEXT
        if self._hooks is None:
            parameters = self._rollback.gradients.parameters
            if run.checks_every_pass and any(map(has_own_optimizer, parameters)):
                raise hooks_took_gradients(partly_updated=False)
            self._rollback.watch_side_effects()
            self._hooks = GradientHooks(parameters)
        return NO_CONTEXT if self._context.ranks.reduces_during_backward else self._hooks.muted()

    def _backpropagate(self, loss: Tensor, backward: Callable[[Tensor], object]) -> None:
        run, gradients = self.run, self._rollback.gradients
        run.phase = "backward"
        if self._context.ranks.reduces_during_backward:
            gradients.merge()  # An earlier attempt may have set them aside.
        else:
            gradients.set_aside(hooks_run=run.is_plain)
            if self._offloads:
                self._move_to_host(gradients.offloadable())
        with (
            NO_CONTEXT
            if self._rollback.side_effects is None
            else self._rollback.side_effects.backward(loss, run.checks_every_pass)
        ):
            # A Tensor subclass's `backward` disables `__torch_function__`, which recomputed blocks need.
            backward(loss if run.is_plain and not run.plan.levels else without_subclass(loss))

    def _move_to_host(self, gradients: list[Tensor]) -> None:
        self._context.offloader.move(gradients, skip_scan=True)

    def _end_passes(self) -> None:
        if self._rollback.side_effects is not None:
            self._rollback.side_effects.compare_samples()
        # Only while the earlier gradients are set aside does `.grad` hold this batch's alone.
        if self._hooks is not None and self._rollback.gradients.are_aside:
            self._hooks.call_before_accumulation()

    def _merge_gradients(self) -> None:
        gradients = self._rollback.gradients
        if gradients.merging_allocates:
            self._updates.run(gradients.merge)
        else:
            gradients.merge()


def _weighted_loss(calls: Sequence[StepCall], weights: Sequence[float]) -> float:
    calls[-1].read()
    return sum(
        weight * part.node.number for weight, part in zip(weights, loss_parts(calls), strict=True) if weight
    )
