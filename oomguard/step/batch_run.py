"""One batch, through all the attempts at it: its plan, its transaction, and calling the user's step on it."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import nn

from oomguard.backoff import Backoff
from oomguard.batches import Batch, Hints, cloned, join
from oomguard.batches.layout import unknown_fields
from oomguard.caveats import Caveat
from oomguard.check.cuts import RejectedCuts
from oomguard.check.findings import Findings, split_changes_result
from oomguard.check.output_check import OutputFindings
from oomguard.check.watchers import SINGLE_SAMPLE, BatchNormWatch, counts_its_calls, describe_batch_norm
from oomguard.context import RunContext, Span
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.devices import CPU
from oomguard.introspection.model_index import ModelIndex
from oomguard.loss.weights import LossProfile
from oomguard.memory.metrics import protect_compute
from oomguard.memory.readback import Scalars
from oomguard.optimizer import HostState
from oomguard.remedies import BatchSize, Plan, Request, SplitLimits, remedy_class
from oomguard.remedies.ladder import even_sizes
from oomguard.reporting.failure import Failure, drop_tracebacks
from oomguard.rollback.gradients import Gradients, are_used_in_backward
from oomguard.rollback.outside import OutsideSearch
from oomguard.rollback.side_effects import SideEffects
from oomguard.rollback.transaction import Transaction, state_was_lost
from oomguard.step.concurrency import CallSlot
from oomguard.step.interface import Step
from oomguard.step.placement import HostInputs, LengthsOnHost, Placement, is_placed


@dataclass
class StepProfile:
    """What the guard has learned about one step function. Training and evaluation each have one."""

    uses_cuda_graphs: bool = False
    loss: LossProfile = field(default_factory=LossProfile)
    findings: Findings = field(default_factory=Findings)
    outputs: OutputFindings = field(default_factory=OutputFindings)
    outside: OutsideSearch = field(default_factory=OutsideSearch)
    host_inputs: HostInputs = field(default_factory=HostInputs)
    # When a split batch that has not failed is next watched as closely as a retry is.
    thorough: Backoff = field(default_factory=Backoff)
    # The step writes into its batch, so it gets copies. Presumed until a micro-batch comes through unchanged.
    changes_batch: bool = True
    # For so many more batches, training offloads the window's earlier gradients, or evaluation its outputs.
    batches_to_offload: int = 0
    # The ids of the parameters that the step writes to.
    written_parameters: set[int] = field(default_factory=set)
    # The attributes whose lost tensors have been watched once, to see whether the step reads them.
    watched_attributes: set[str] = field(default_factory=set)
    # The fields of the output whose values `join` has compared once.
    compared_outputs: set[str] = field(default_factory=set)


class SplitIsForbidden(CannotRecover):
    """Only splitting is left, and `strict` forbids it."""


def hints_for(model_index: ModelIndex, is_paired: bool, is_sharded: bool) -> Hints:
    configs = (vars(module).get("config") for module in model_index.modules)
    config = next((one for one in configs if hasattr(one, "image_token_id")), None)
    return Hints(is_paired, config, is_sharded)


class BatchRun:
    """The state of one batch. `Training` or `Evaluation` runs its passes.

    Attributes:
        batch, size: The batch as it arrived, and its size. `choose_plan` sets them.
        transaction: `begin_transaction` sets it, after which `has_begun` is true.
        is_native: This attempt is the first, on the whole batch, and runs as it would without a guard.
        is_thorough: Every pass is watched for side effects: after an OOM, and now and then in a split batch.
        phase: What the attempt is doing, for messages.
        failures: The OOMs so far.
        failed_plans: The plans that did not fit.
    """

    batch: Batch
    transaction: Transaction
    size: BatchSize | None = None
    plan = Plan((1,))
    has_begun = is_thorough = _has_looked_closer = False
    is_native = True
    phase = "forward"
    side_effects: SideEffects | None = None
    placement: Placement | None = None

    def __init__(
        self,
        context: RunContext,
        step: Step,
        data: Any,
        profile: StepProfile,
        slot: CallSlot,
        number: int,
        host_state: HostState,
    ) -> None:
        self.context, self.step, self.profile, self.slot = context, step, profile, slot
        self.step_number, self.host_state = number, host_state
        self._data, self._model_devices = data, context.model_index.devices()
        self.devices = self._model_devices or [CPU]
        self.device = self.devices[0]
        self._levels_on: Mapping[str, int] = {}
        self._kept_errors: list[Exception] = []
        self.failures: list[Failure] = []
        self.failed_plans: list[Plan] = []
        self.attempt_began = time.perf_counter()

    @cached_property
    def rejected_cuts(self) -> RejectedCuts:
        return RejectedCuts(self.context, self.profile.findings, self.batch)

    # Planning.

    def choose_plan(self) -> None:
        context, options = self.context, self.context.options
        if self.size is None:
            self.batch = Batch(self._data, options.batch_dim, options.split)
            if options.micro_batch_size is None and not context.planner.has_failed:
                self.size = context.ranks.agree_on(BatchSize(self.batch.rows, self.batch.elements))
            else:
                self.look_closer()
            if isinstance(options.batch_dim, Mapping):
                for name in unknown_fields(self._data, options.batch_dim):
                    context.journal.warn_once(f"`batch_dim` names {name}.")
        with context.lock:
            self.plan = context.planner.plan(self.request())
        if options.micro_batch_size is not None and self.batch.refusal is not None:
            raise CannotRecover(f"micro_batch_size={options.micro_batch_size} is set. {self.batch.refusal}")
        if len(self.plan.sizes) > 1:
            limits = self._split_limits()
            if len(self.plan.sizes) in limits.refused:
                self.rejected_cuts.raise_own_error(whole_was_tried=False)
                raise CannotRecover(str(self.rejected_cuts.explain()))
            if limits.is_forbidden:
                forbids = f"The batch must be split, and strict={options.strict!r} forbids that."
                raise SplitIsForbidden(f"{forbids} {self.split_caveat()}")

    def look_closer(self) -> None:
        """Find the samples of a stock layout, once. A batch that will run whole is spared that wait."""
        if self._has_looked_closer:
            return
        context, batch = self.context, self.batch
        batch.look_closer(hints_for(context.model_index, self.step.is_paired, context.ranks.in_lockstep))
        self.size = context.ranks.agree_on(BatchSize(batch.rows, batch.elements, tuple(batch.loads())))
        self.plan, self._has_looked_closer = replace(self.plan, sizes=(self.size.rows or 1,)), True

    def request(self) -> Request:
        assert self.size is not None
        return Request(self.size, self.device, self._split_limits)

    def smallest_micro_batch(self) -> int:
        return max(self._split_limits().smallest, self.context.options.min_micro_batch_size)

    def split_caveat(self) -> Caveat | None:
        """Why splitting this batch would or might change the result."""
        if norms := self.batch_norms_in_use():
            return split_changes_result(describe_batch_norm(norms[0], self.context.model_index))
        if self.step.coupling is not None:
            return split_changes_result(self.step.coupling)
        return self.profile.findings.caveat()

    def batch_norms_in_use(self) -> list[nn.Module]:
        """The BatchNorm layers in training mode that the step runs. If in doubt, a layer counts as run."""
        norms, seen = self.context.model_index.training_batch_norms(), self.profile.findings.batch_norms
        if self.context.ranks.in_lockstep:
            return norms  # Or the ranks might disagree about which layers run.
        return [norm for norm in norms if norm in seen or not counts_its_calls(norm)]

    def sizes(self) -> Sequence[int]:
        """The sizes of this rank's micro-batches. Ranks in lockstep agree only on how many there are."""
        rows, count = self.batch.rows, len(self.plan.sizes)
        if rows is None or rows < count:
            raise CannotRecover(
                f"Every rank must run {count} micro-batches, and this one cannot. "
                + (self.batch.refusal or f"Its batch has only {rows} samples; use `drop_last=True`.")
            )
        return even_sizes(rows, count)

    def spans(self) -> list[Span]:
        return list(pairwise(accumulate(self.sizes(), initial=0)))

    # Attempts.

    def prepare_attempt(self, is_first: bool) -> None:
        """Decide how closely the next attempt is watched."""
        self.phase, self.attempt_began = "forward", time.perf_counter()
        self.is_native = is_first and len(self.plan.sizes) == 1
        if self.is_native and self.plan.is_probe and self.context.training:
            # Hooks that use gradients during backward cannot be undone, so a probe holds them back.
            self.is_native = not are_used_in_backward(self.context.model_index.trained_parameters())
        if not self.is_native and not self.is_thorough:
            self.is_thorough = bool(self.failures) or self.profile.thorough.due()

    def begin_transaction(self) -> None:
        """Save what an attempt may change. Not sooner, since FSDP2 swaps parameters as the batch begins."""
        context, profile, model_index = self.context, self.profile, self.context.model_index
        trained = (model_index.trained_parameters(), self.batch.tensors()) if context.training else ([], [])
        outside = profile.outside.run(self.step.origin or self.step.forward, model_index.metrics)
        if outside.metrics:
            protect_compute(outside.metrics, context.results)
        self.transaction = Transaction(
            model_index,
            context.plain_data.up_to_date(),
            None if self.slot.had_company and not context.training else context.buffers,
            Gradients(*trained),
            self.batch,
            outside,
            self.devices,
            profile.findings.carried,
        )
        self.has_begun = True

    def save_buffers(self) -> None:
        if self.has_begun:
            self.transaction.save_buffers()

    def restore(self) -> None:
        """Put the model back as it was before the batch."""
        if self.slot.was_shared:
            self.transaction.share_with_threads(self.context.training)
        self.transaction.restore()

    def restore_plain_values(self, restores: bool) -> None:
        if self.has_begun:
            self.transaction.restore_plain_values(restores)

    @contextmanager
    def remedies_on(self, levels: Mapping[str, int]) -> Iterator[None]:
        """Enter these remedies' `around_attempt`, and meanwhile their `around_forward` for each call."""
        before, self._levels_on = self._levels_on, {**self._levels_on, **levels}
        try:
            with self.context.planner.around_attempt(levels):
                yield
        finally:
            self._levels_on = before

    def watch_side_effects(self) -> SideEffects:
        """From now on, raise if the step does what no retry can undo."""
        if self.side_effects is None:
            parameters, written = self.transaction.gradients.parameters, self.profile.written_parameters
            self.side_effects = SideEffects(self.context.model_index, parameters, written)
        return self.side_effects

    def caveats(self) -> list[Caveat]:
        """The caveats of the attempt that has just succeeded."""
        split = self.split_caveat() if len(self.plan.sizes) > 1 else None
        others = [remedy_class(name).caveat for name in self.plan.levels]
        return [*self.lasting_caveats(), *filter(None, [split, *others, self.context.ranks.caveat()])]

    def lasting_caveats(self) -> list[Caveat]:
        """The caveats that hold even if this batch is rolled back."""
        findings, found = self.profile.findings, list[Caveat]()
        if self.has_begun and not self.is_native:
            found += self.transaction.caveats()
            found += map(state_was_lost, sorted(self.transaction.attributes.lost & findings.carried))
        if self.plan.levels:
            found += self.context.planner.found_caveats(self.plan)
        if findings.affects_earlier_batches and findings.inexact_reason is not None:
            found.append(split_changes_result(findings.inexact_reason))
        return found

    def keep(self, error: Exception) -> None:
        """Keep an error of the step that may yet be raised, without the activations that its frames hold."""
        traceback.clear_frames(error.__traceback__)
        self._kept_errors.append(error)

    def close(self, has_run: bool) -> None:
        """Clean up after the batch, whether it succeeded or not."""
        for error in self._kept_errors:
            if error is not sys.exc_info()[1]:  # Its frames would hold this batch in a reference cycle.
                drop_tracebacks(error)
        if self.placement is not None:
            self.placement.finish()
        if self.has_begun:
            self.transaction.close(has_run)

    # Calling the step.

    def call_on_whole(self) -> Any:
        if self.plan.is_probe and self._copies_inputs():  # A probe must never be what ends the run.
            return self.call(cloned(self.batch.whole()))
        return self.call(self.batch.data if self.is_native else self.batch.whole())

    def call_on_rows(self, start: int, stop: int) -> Any:
        """Raises `Restart` when BatchNorm is first seen to run, since that may call for another remedy."""
        self.phase = "forward"
        unseen = [] if self.batch_norms_in_use() else self.context.model_index.training_batch_norms()
        watch, data = BatchNormWatch(unseen), self.batch.cut(start, stop)
        copy = Batch(cloned(data), self.context.options.batch_dim) if self._copies_inputs() else None
        try:
            output = self.call(data if copy is None else copy.data)
            if copy is not None:
                self.profile.changes_batch = copy.changed_field() is not None
        except Exception as error:
            if not watch.have_run() or SINGLE_SAMPLE not in str(error):
                raise
        if have_run := watch.have_run():
            self.profile.findings.batch_norms.update(have_run)
            raise Restart("the step runs BatchNorm in training mode")
        return output

    def call_on_copy(self, data: Any) -> Any:
        """For a pass that will be rolled back, which must leave the batch as it is."""
        return self.call(data if self.transaction.gradients.reach_the_inputs else cloned(data))

    def call(self, data: Any) -> Any:
        """Move `data` to the device, and call the user's step on it."""
        self.phase, host_inputs = "transfer", self.profile.host_inputs
        if self.step.place is not None:
            data = self.step.place(data)
        elif self.placement is not None or not is_placed(self.batch.tensors(), self._model_devices):
            self.placement = self.placement or Placement(self.batch.tensors(), self.devices, host_inputs)
            data = self.placement.place(data)
        self.phase = "forward"
        if self.is_native and not self._levels_on and not host_inputs.lengths:
            return self._call_step(data)
        with ExitStack() as stack:
            if self.side_effects is not None:
                stack.enter_context(self.side_effects.forward(self.is_thorough))
            if self._levels_on:
                stack.enter_context(self.context.planner.around_forward(self._levels_on, self.device))
            if host_inputs.lengths:
                stack.enter_context(LengthsOnHost())
            self.transaction.learning_rates.observe()
            return self._call_step(data)

    def join(
        self, outputs: Sequence[Any], scalars: Scalars, whole_values: Mapping[str, float] | None = None
    ) -> Any:
        batch_dim, note = self.context.options.batch_dim, self.context.journal.note
        known = scalars, self.profile.compared_outputs, whole_values, self.batch.joiner(self.spans())
        return join(outputs, self.sizes(), batch_dim, note, *known, self.step.may_be_unread)

    def _call_step(self, data: Any) -> Any:
        self.transaction.step_begins()
        with self.context.ranks.forward():
            output = self.step.forward(data)
        self.transaction.step_has_returned()
        return output

    def _copies_inputs(self) -> bool:
        """Whether the step gets a copy of its batch. Not if that would cut off the inputs' gradients."""
        return self.profile.changes_batch and not self.transaction.gradients.reach_the_inputs

    def _split_limits(self) -> SplitLimits:
        if self.context.ranks.obstacle_to_splitting() and self.context.options.micro_batch_size is None:
            return SplitLimits(is_exact=False, smallest=self.batch.rows or 1)
        if (caveat := self.split_caveat()) is None:
            is_exact = not self.profile.outputs.postponed
            return SplitLimits(is_exact, refused=self.rejected_cuts.refused())
        needs_two = any(isinstance(norm, nn.BatchNorm1d) for norm in self.batch_norms_in_use())
        is_forbidden = caveat.is_forbidden_by(self.context.options.strict)
        return SplitLimits(False, is_forbidden, 1 + needs_two, self.rejected_cuts.refused())
