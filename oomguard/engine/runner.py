"""A `Runner` runs the passes of one batch, whole or in micro-batches: as `Training`, or as `Evaluation`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import NoReturn

import torch
from torch import Tensor

from oomguard.batches import detached, tensors
from oomguard.batches.tree import Path
from oomguard.compiling import room_to_compile
from oomguard.diagnostics.device import drop_failed_backward
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.figures import figures
from oomguard.diagnostics.recognise import is_oom
from oomguard.engine.batch_run import Around, BatchRun
from oomguard.engine.context import Backward, Outcome, RunContext, loss_of
from oomguard.engine.micro_batches import MicroBatches
from oomguard.engine.optimizer_step import GuardedUpdates
from oomguard.errors import RetryBatch
from oomguard.patching import NO_CONTEXT, weakly
from oomguard.snapshot.gradients import (
    ADDED_IN_HALF_PRECISION,
    GradientHooks,
    are_used_in_backward,
    has_own_optimizer,
)
from oomguard.snapshot.side_effects import hooks_took_gradients
from oomguard.split.calls import LOSS, OUTPUT, ROWS, StepCall
from oomguard.split.formula import MEAN, MayBeClamped, Reduction, Total, Undetermined, guess
from oomguard.split.graph import with_graph_of, without_nan
from oomguard.split.observers import NeedsActivations, activations_dropped
from oomguard.split.weights import LossDerivatives, WeightedTerms, loss_parts
from oomguard.tensors import total_bytes, without_subclass

# After a loss's shortcut has failed, its micro-batches are counted first for this many batches.
_COUNTED_BATCHES = 50
# Under a loss scale, gradients that need a correction outside this range may have overflowed or underflowed.
_SCALED_CORRECTIONS = (0.5, 16.0)


class Runner(ABC):
    """Runs the passes of one batch. It calls the user's step through `run`, and never retries."""

    _OFFLOADED_BATCHES: int  # How many batches begin with `offload`, once that has made one fit.

    def __init__(self, context: RunContext, run: BatchRun) -> None:
        self._context, self.run = context, run
        self._offloads = run.profile.batches_to_offload > 0

    def run_plan(self) -> Outcome:
        """Run the batch once, with the remedies of its current plan."""
        plan = self.run.plan
        with self.run.remedies_on(plan.levels) if plan.levels else NO_CONTEXT:
            if len(plan.sizes) == 1:
                return self.run_whole()
            with room_to_compile(plan.sizes):
                return self.run_split()

    @abstractmethod
    def run_whole(self) -> Outcome: ...

    @abstractmethod
    def run_split(self) -> Outcome: ...

    @abstractmethod
    def release(self) -> None:
        """Let go of whatever an unfinished attempt holds beyond its gradients. Allocates nothing."""

    @abstractmethod
    def offload(self) -> bool:
        """From now on, keep what the runner collects in CPU memory. False if that frees nothing."""

    @abstractmethod
    def finish(self, skipped: bool) -> None:
        """The batch has succeeded, or has been rolled back for good."""

    def holds_the_memory(self, failure: Failure) -> bool:
        """Whether what the runner has collected took the memory, so that `offload` is the cure."""
        return False

    def checking(self) -> AbstractContextManager[object]:
        """Surrounds each attempt of a check."""
        return NO_CONTEXT

    def abort(self) -> None:  # noqa: B027
        """Leave the gradients as they were before the batch, for a loop that catches the error."""

    def _keep_offloading(self) -> None:
        """If offloading has made this batch fit, the next ones begin with it too."""
        if self._offloads:
            profile = self.run.profile
            profile.batches_to_offload = (profile.batches_to_offload or self._OFFLOADED_BATCHES) - 1


class Training(Runner):
    """The `Runner` of a training batch. It keeps the batch's gradients apart until it has succeeded."""

    _OFFLOADED_BATCHES = 256
    _hooks: GradientHooks | None = None
    _sums_in_float32 = False  # An attempt has added up half-precision gradients that way.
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
        rules = self._parts.rules
        counts_first = (
            self._counts_first
            or self.run.profile.batches_to_count
            or (rules.loss and not rules.shortcut)
            or self._context.ranks.is_sharded  # Its gradients mix as they go, and cannot be corrected later.
        )
        with torch.enable_grad(), self._watching():
            outcome = self._in_two_passes() if counts_first else self._in_one_pass()
        self._end_passes()
        return outcome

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
        has_any = can_move and (bool(self._rollback.gradients.offloadable()) or self._sums_in_float32)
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
            self._keep_offloading()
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

    def _in_one_pass(self) -> Outcome:
        """Weight each micro-batch by its count over an estimate of the total, and correct that at the end.

        Weighting by the raw count instead would overflow fp16.
        """
        parts, used, estimate = self._parts, list[float](), 0.0
        spans, loss, correction = parts.begin_pass(), None, 1.0
        for span in spans:
            call = parts.forward(span)
            self._rollback.call_hooks(self._backward)
            parts.require_check(call)
            if call.loss is None and not used:
                parts.finish(call)
                continue
            shortcut = parts.rules.shortcut
            if shortcut is None or len(used) < len(parts.calls) or (count := shortcut.count(call)) is None:
                self._count_first(for_a_while=shortcut is not None)
            estimate = estimate or (count * spans[-1][1] / call.rows if shortcut.counts else 1.0)
            used.append(count and count / estimate)
            if parts.is_last(call):
                if (weights := shortcut.weights(calls := [*parts.calls, call])) is None:
                    self._count_first(for_a_while=True)
                correction, loss = sum(weights) / sum(used), _weighted_loss(calls, weights)
                is_extreme = not _SCALED_CORRECTIONS[0] <= correction <= _SCALED_CORRECTIONS[1]
                if is_extreme and self._backward.scaler is not None:
                    self._count_first(for_a_while=False)
            self._train_on(call, WeightedTerms.of_loss(call, used[-1]), loss)
        self._rollback.gradients.conclude(1.0 if abs(correction - 1) < 1e-14 else correction)
        return parts.join(loss)

    def _count_first(self, for_a_while: bool) -> NoReturn:
        self._counts_first = True
        self.run.profile.batches_to_count = _COUNTED_BATCHES * for_a_while
        raise RetryBatch("its micro-batches must be counted before they can be weighted")

    def _in_two_passes(self) -> Outcome:
        """Run the micro-batches forward to total the loss, and then again with the same random numbers."""
        profile, parts = self.run.profile, self._parts
        parts.run_forward(traces=True)
        counted = list(parts.calls)
        derivatives = self._derivatives(counted)
        loss = None if derivatives is None else derivatives.loss
        merged = counted if len(counted) < len(parts.calls) else ()
        # Where the shortcut holds, the second pass needs no trace, and compiled code stays compiled.
        shortcut = None if merged else parts.rules.shortcut
        weights = None if shortcut is None else shortcut.weights(counted)
        profile.batches_to_count = max(profile.batches_to_count - 1, 0) if weights else _COUNTED_BATCHES
        self._rollback.restore()
        spans, failures = parts.begin_pass(), dict[Path, str]()
        for index, span in enumerate(spans):
            call = parts.forward(span, traces=not weights)
            self._rollback.call_hooks(self._backward)
            if weights or derivatives is None:
                weighted = WeightedTerms.of_loss(call, weights[index] if weights else 0.0)
            else:
                try:
                    weighted = derivatives.weigh(call)
                except Undetermined as reason:
                    failures[LOSS,] = str(reason)
                    weighted = WeightedTerms.of_loss(call, call.rows / spans[-1][1])
            self._train_on(call, weighted, loss if parts.is_last(call) else None)
        self._rollback.gradients.conclude(1.0)
        parts.resolve(failures)
        return parts.join(loss, merged)

    def _derivatives(self, counted: list[StepCall]) -> LossDerivatives | None:
        """None if the step returns no loss."""
        derivatives, failures = None, dict[Path, str]()
        try:
            if any(call.loss is not None for call in counted):
                derivatives = self._differentiate(counted)
        except Undetermined as reason:
            failures[LOSS,] = str(reason)
        self._parts.resolve(failures)
        if failures:  # The split is known to differ, and goes ahead.
            return LossDerivatives(Total((Reduction(MEAN, ROWS),)), counted, None)
        return derivatives

    def _differentiate(self, counted: list[StepCall]) -> LossDerivatives:
        """Calls whose count is in doubt are merged in `counted`."""
        rules, verdict = self._parts.rules, self._parts.verdict
        if any(call.loss is None for call in counted):
            raise Undetermined("is None for some micro-batches and not for others")
        tolerance = None if verdict == "inexact" else rules.tolerance.loss
        while True:
            if verdict == "exact" and not all(map(rules.have_seen_loss_of, counted)):
                raise Undetermined("is computed in a way that the compared rows did not show")
            try:
                return LossDerivatives(rules.loss or guess(loss_parts(counted)), counted, tolerance)
            except MayBeClamped as doubt:
                if not self._merge(counted, counted.index(doubt.call)):
                    raise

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

    def _train_on(self, call: StepCall, weighted: WeightedTerms, whole_loss: float | None) -> None:
        if whole_loss is not None and call.loss is not None and self._backward.with_whole_loss is not None:
            self._rollback.call_hooks(self._backward, torch.full_like(call.tensor, whole_loss))
        self._backpropagate_call(call, weighted, self._backward.run)
        self._parts.finish(call)
        done, gradients = len(self._parts.calls), self._rollback.gradients
        is_due = self._parts.is_last(call) or done % ADDED_IN_HALF_PRECISION == 0
        if is_due and len(self.run.plan.sizes) > ADDED_IN_HALF_PRECISION:
            self._sums_in_float32 |= gradients.are_aside and gradients.has_half_precision()
            if self._sums_in_float32:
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


class Evaluation(Runner):
    """The `Runner` of an evaluation batch. It joins the micro-batches' outputs as the whole batch's."""

    _OFFLOADED_BATCHES = 32
    # Of the last attempt: the bytes of output that it held on a device, and whether it came to join them.
    _output_bytes = 0
    _is_joining = False

    def run_whole(self) -> Outcome:
        self._output_bytes, self._is_joining = 0, False
        return Outcome(self.run.call_on_whole(), [self.run.batch.rows or 1])

    def run_split(self) -> Outcome:
        self._output_bytes, self._is_joining = 0, False
        self._parts.run_forward(then=self._hold_output)
        self._is_joining = True
        paging = self._context.offloader.paging  # It leaves the joined outputs on the GPU if they fit there.
        try:
            with paging("the joining of outputs", at_once=True) if self._offloads else NO_CONTEXT:
                return self._parts.join()
        except RetryBatch:
            self._is_joining = False
            raise

    def release(self) -> None:
        self._parts.release()

    def holds_the_memory(self, failure: Failure) -> bool:
        if not (is_oom(failure.error) and self._context.ranks.decides_alone):
            return False
        return self._is_joining or self._output_bytes >= (figures(failure.error).asked or math.inf)

    def offload(self) -> bool:
        if self._offloads or not self._context.ranks.any(self._output_bytes > 0):
            return False
        self._offloads = True
        return True

    def finish(self, skipped: bool) -> None:
        if not skipped:
            self._keep_offloading()
        self._context.ranks.finish(skipped)

    # Micro-batches.

    @cached_property
    def _parts(self) -> MicroBatches:
        return MicroBatches(self._context, self.run)

    def _hold_output(self, call: StepCall) -> None:
        if self.run.device.type == "cuda":
            held = [one for one in tensors(call.values[OUTPUT]) if one.is_cuda]
            if self._offloads:
                self._context.offloader.move(held, skip_scan=True)
            else:
                self._output_bytes += total_bytes(held)
