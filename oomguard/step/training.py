"""The forward and backward passes of a training batch, whole or in weighted micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import detached, tensors
from oomguard.check.checker import Checker
from oomguard.check.passes import CheckedStep
from oomguard.context import Again, Span
from oomguard.introspection.operators import uncompiled
from oomguard.introspection.tensors import without_subclass
from oomguard.loss.graph import NO_LOSS, LossSummary
from oomguard.loss.labels import UnevenPadding
from oomguard.loss.outputs import graph_of, joined_with_loss, loss_of
from oomguard.loss.recording import Recording
from oomguard.loss.weights import MicroBatchWeights, given_weights
from oomguard.memory.device import drop_failed_backward
from oomguard.memory.readback import Scalars
from oomguard.optimizer import GuardedUpdates
from oomguard.reporting.failure import Failure
from oomguard.rollback.gradients import GradientHooks, are_used_in_backward, has_own_optimizer
from oomguard.rollback.side_effects import hooks_took_gradients
from oomguard.step.batch_run import BatchRun
from oomguard.step.interface import Backward, Outcome

# Batches for which the window's earlier gradients stay on the host, once that has made one fit.
_OFFLOADED_BATCHES = 256
_NOTHING = nullcontext()


class Training:
    """The `Runner` of a training batch. It keeps the batch's gradients apart until it has succeeded."""

    _hooks: GradientHooks | None = None
    _checker: Checker | None = None
    _padding: UnevenPadding | None = None
    _hooks_have_run = False
    _counts_first = False  # An earlier attempt could not weight its micro-batches as they went by.

    def __init__(self, run: BatchRun, backward: Backward, updates: GuardedUpdates) -> None:
        self.run, self._backward, self._updates = run, backward, updates
        self._offloads = run.profile.batches_to_offload > 0

    def run_whole(self) -> Outcome:
        run = self.run
        with torch.enable_grad(), self._watching():
            output = run.call_on_whole()
            loss = loss_of(output)
            self._after_first_forward()
            if loss is not None:
                self._with_whole_loss(loss)
                self._hooks_have_run = run.is_native or run.context.ranks.reduces_during_backward
                self._backpropagate(loss, self._backward.run)
        self._end_passes()
        return Outcome(detached(output), [run.batch.rows or 1])

    def run_split(self) -> Outcome | Again:
        run, spans, scalars, outputs = self.run, self.run.spans(), Scalars(), list[Any]()
        known_padding = run.profile.findings.uneven_padding
        self._padding = self._padding or UnevenPadding(run.batch.tensors(), known_padding)
        with torch.enable_grad(), self._watching():
            weights = self._prepare_weights(spans)
            if isinstance(weights, Again):
                return weights
            with uncompiled() if weights.differ_by_term else _NOTHING:
                for span in spans:
                    if again := self._train_on(span, weights, outputs, scalars):
                        return again
            run.transaction.gradients.scale(weights.correction)
        self._end_passes()
        output = joined_with_loss(outputs, weights.loss, lambda each: run.join(each, scalars))
        losses = [summary.loss for summary in weights.summaries]
        counted = list(map(any, weights.final.of_micro_batches))
        return Outcome(output, run.sizes(), losses, counted, weights.loss)

    @contextmanager
    def checking(self) -> Iterator[None]:
        with torch.enable_grad(), self._watching():
            yield

    def release(self) -> None:
        if self.run.phase == "backward":
            drop_failed_backward(self.run.devices)
        if (scaler := self._backward.scaler) is not None and getattr(scaler, "_growth_tracker", True) is None:
            scaler._scale = None  # It creates both together, but only asks whether it has `_scale`.
        if self._hooks_have_run and are_used_in_backward(self.run.transaction.gradients.parameters):
            raise hooks_took_gradients(torn=True)
        self._hooks_have_run = False

    def holds_the_memory(self, failure: Failure) -> bool:
        return False

    def make_room(self) -> bool:
        run = self.run
        has_any = run.has_begun and bool(run.transaction.gradients.offloadable())
        if self._offloads or not run.context.ranks.any(has_any):
            return False
        self._offloads = True
        if has_any:
            run.transaction.gradients.offload(run.host_state.budget)
        return True

    def finish(self, skipped: bool) -> None:
        context, profile, hooks = self.run.context, self.run.profile, self._hooks
        if skipped:
            self._after_first_forward()  # Or the last window's gradients would be applied again.
            hooks = GradientHooks(context.model_index.trained_parameters())
        else:
            if self._offloads:
                profile.batches_to_offload = (profile.batches_to_offload or _OFFLOADED_BATCHES) - 1
            self._merge_gradients()
            if hooks is not None and hooks.after:
                self._updates.run(hooks.call_after_accumulation)
        with _NOTHING if hooks is None else hooks.muted():
            context.ranks.finish(skipped)

    def abort(self) -> None:
        if self.run.has_begun:
            self.run.transaction.gradients.drop()
            self._merge_gradients()

    # Micro-batches.

    def _prepare_weights(self, spans: Sequence[Span]) -> MicroBatchWeights | Again:
        """Most losses are weighted as the micro-batches go by. The others take a pass that only counts."""
        run, context, profile = self.run, self.run.context, self.run.profile.loss
        known = given_weights(context.options.weighting, run.batch, spans)
        # The correction at the end would be wrong once ranks in lockstep have mixed their gradients.
        counts = known is None and (self._counts_first or profile.counts_first or context.ranks.in_lockstep)
        if counts:
            with uncompiled():
                summaries = list(map(self._count, spans))
            changed = run.transaction.changed()
            run.transaction.restore()
            example = next((summary for summary in summaries if not summary.is_empty), summaries[0])
            if again := self._require_check(example, summaries, changed):
                return again
            known, difference = profile.counted_weights(example, summaries, context.ranks.any)
            if again := self._note_difference(difference):
                return again
        return MicroBatchWeights(profile, spans[-1][1], known, counts, self._backward.scaler is not None)

    def _count(self, span: Span) -> LossSummary:
        with Recording() as recording:
            output = self.run.call_on_rows(*span)
        return graph_of(output, span[1] - span[0], partial(self.run.batch.cut, *span), recording).summary

    def _train_on(
        self, span: Span, weights: MicroBatchWeights, outputs: list[Any], scalars: Scalars
    ) -> Again | None:
        """Run one micro-batch forward and backward, and add its output to `outputs`."""
        run = self.run
        output = run.call_on_rows(*span)
        outputs.append(detached(output))
        if isinstance(outputs[-1], Mapping):
            scalars.prefetch(tensors(outputs[-1]))  # Joining reads them. They arrive with the loss.
        graph = graph_of(output, span[1] - span[0], partial(run.batch.cut, *span))
        self._after_first_forward()
        summary = graph.summary
        if weights.awaits_check(summary) and (again := self._require_check(summary, [summary])):
            return again
        own, is_last = weights.add(summary), span[1] == run.batch.rows
        if own is None or (is_last and not weights.conclude()):
            self._counts_first = True
            return Again("its micro-batches must be counted before they can be weighted")
        if is_last:
            if again := self._note_difference(weights.difference):
                return again
            if any(one.signature != NO_LOSS for one in weights.summaries) and self._backward.with_whole_loss:
                self._with_whole_loss(torch.full_like(graph.top, weights.loss))
        # A loss without a graph is an error in `backward`, unless it only says that there are no targets.
        if graph.top.requires_grad or summary.loss != 0:
            with graph.weighted(own) as top:
                self._backpropagate(top, self._backward.run)
        return None

    def _require_check(
        self, example: LossSummary, summaries: Sequence[LossSummary], changed: set[str] | None = None
    ) -> Again | None:
        """Called once a micro-batch has run, so that a batch that cannot fit costs no check."""
        run = self.run
        assert self._padding is not None
        run.profile.findings.note_uneven_padding(self._padding.so_far())
        self._checker = self._checker or Checker(run.profile.findings, run.profile.loss)
        step = CheckedStep(
            run.context,
            run.batch,
            run.transaction,
            run.request(),
            run.smallest_micro_batch(),
            run.remedies_on,
            forward=run.call_on_copy,
            backward=partial(self._backpropagate, backward=Tensor.backward),
        )
        changed = run.transaction.changed() if changed is None else changed
        return self._checker.require(step, run.spans(), example, summaries, changed, run.split_caveat)

    def _note_difference(self, reason: str | None) -> Again | None:
        findings = self.run.profile.findings
        if reason is None or findings.inexact_reason is not None:
            return None
        findings.mark_inexact(reason)
        return Again("splitting has turned out to change the result")

    # Gradients and hooks.

    def _watching(self) -> AbstractContextManager[None]:
        """On any attempt but a native one, watch the step's side effects and hold back its gradient hooks."""
        run = self.run
        if run.is_native:
            return _NOTHING
        if self._hooks is None:
            parameters = run.transaction.gradients.parameters
            if run.is_thorough and any(map(has_own_optimizer, parameters)):
                raise hooks_took_gradients(torn=False)
            run.watch_side_effects()
            self._hooks = GradientHooks(parameters)
        return _NOTHING if run.context.ranks.reduces_during_backward else self._hooks.muted()

    def _backpropagate(self, loss: Tensor, backward: Callable[[Tensor], object]) -> None:
        run, gradients = self.run, self.run.transaction.gradients
        run.phase = "backward"
        if run.context.ranks.reduces_during_backward:
            gradients.merge()  # An earlier attempt may have set them aside.
        else:
            gradients.set_aside()
            # In a native attempt, a hook that reads `.grad` must find the window's sum there.
            if run.is_native and gradients.has_earlier and are_used_in_backward(gradients.parameters):
                gradients.merge()
            if self._offloads:
                gradients.offload(run.host_state.budget)
        with _NOTHING if run.side_effects is None else run.side_effects.backward(loss, run.is_thorough):
            # A Tensor subclass's `backward` disables `__torch_function__`, which recomputed blocks need.
            backward(loss if run.is_native and not run.plan.levels else without_subclass(loss))

    def _end_passes(self) -> None:
        if self.run.side_effects is not None:
            self.run.side_effects.compare_samples()
        # Only while the earlier gradients are set aside does `.grad` hold this batch's alone.
        if self._hooks is not None and self.run.transaction.gradients.are_aside:
            self._hooks.call_before_accumulation()

    def _merge_gradients(self) -> None:
        gradients = self.run.transaction.gradients
        if gradients.has_earlier and gradients.merging_allocates:
            self._updates.run(gradients.merge, self.run.context.model_index.optimizers)
        else:
            gradients.merge()

    def _after_first_forward(self) -> None:
        if self._backward.after_first_forward is not None:
            if self.run.has_begun:
                self.run.transaction.gradients.merge()  # It may zero those that a check has set aside.
            self._backward.after_first_forward()
            self._backward.after_first_forward = None

    def _with_whole_loss(self, loss: Tensor) -> None:
        if self._backward.with_whole_loss is not None:
            self._backward.with_whole_loss(loss)
            self._backward.with_whole_loss = None
