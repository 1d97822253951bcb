"""A `BatchRun` plans each attempt at one batch, and calls the user's step as that plan says."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from oomguard.batches import Batch, Hints, cloned
from oomguard.batches.layout import unknown_fields
from oomguard.caveats import Caveat
from oomguard.diagnostics.failure import Failure, clear_frames, drop_tracebacks
from oomguard.diagnostics.journal import PAGED_STEP
from oomguard.engine.context import Outcome, RunContext, Step, StepProfile
from oomguard.engine.cuts import SINGLE_SAMPLE, BatchNormWatch, SplitPolicy
from oomguard.engine.placement import LengthsOnHost, Placement, is_placed
from oomguard.engine.rollback import Rollback
from oomguard.errors import CannotRecover, RetryBatch, StepExited
from oomguard.model_index import CPU
from oomguard.paging.pager import Pager
from oomguard.remedies import BatchSize, Plan, Request, SplitLimits, remedy_class
from oomguard.remedies.search import even_sizes
from oomguard.snapshot.gradients import are_used_in_backward
from oomguard.split.calls import Span
from oomguard.split.findings import split_changes_result

SIGN_OF_LIFE_SECONDS = 10.0  # How often a recovery that takes long says so.

Around = Callable[[Any], AbstractContextManager[object]]  # Surrounds a call of the step, given its batch.


class Handover(NamedTuple):
    """A healthy batch's attempt that has failed, or that takes more than the usual to commit."""

    results: list[Outcome | BaseException]  # It has one, which is popped: an error holds the activations.
    batch: Batch | None
    phase: str
    placement: Placement | None
    began: float


class BatchRun:
    """One batch, through all the attempts at it. `Training` or `Evaluation` runs its passes.

    Attributes:
        batch, size: The batch as it arrived, and its size. `choose_plan` sets them.
        is_plain: This attempt is the first, on the whole batch, and runs as it would without a guard.
        checks_every_pass: Each pass is watched for side effects: after an OOM, and now and then in a split.
        phase: What the attempt is doing, for messages.
        pager: That of a paged attempt.
        notes: The values that the last attempt has left out.
        failures: The OOMs so far.
        failed_plans: The plans that did not fit.
    """

    batch: Batch
    size: BatchSize | None = None
    plan = Plan((1,))
    is_plain = True
    checks_every_pass = _knows_layout = False
    phase = "forward"
    placement: Placement | None = None
    pager: Pager | None = None
    _paging: ExitStack | None = None
    _levels_on: Mapping[str, int] = {}

    def __init__(
        self,
        context: RunContext,
        step: Step,
        data: Any,
        profile: StepProfile,
        rollback: Rollback,
        number: int,
    ) -> None:
        self._context, self.step, self.profile, self.turn = context, step, profile, rollback.turn
        self.step_number, self.rollback = number, rollback
        self._data, self._model_devices = data, context.model_index.devices()
        self.devices = self._model_devices or [CPU]
        self.device = self.devices[0]
        self._kept_errors: list[Exception] = []
        self.failures: list[Failure] = []
        self.failed_plans: list[Plan] = []
        self.notes: list[Caveat] = []
        self.began = self.attempt_began = self._sign_of_life = time.perf_counter()

    @cached_property
    def splitting(self) -> SplitPolicy:
        return SplitPolicy(self._context, self.profile, self.batch, self.step.coupling)

    def take_over(self, handover: Handover) -> None:
        """Count a healthy batch's attempt as the first."""
        self.phase, self.placement = handover.phase, handover.placement
        self.began = self.attempt_began = self._sign_of_life = handover.began
        if (batch := handover.batch) is not None:
            self.batch, self.size = batch, BatchSize(batch.rows, batch.elements)
            self.plan = Plan((batch.rows or 1,))

    # Planning.

    def choose_plan(self) -> None:
        context, options = self._context, self._context.options
        if self.size is None:
            self.batch = Batch(self._data, options.batch_dim, options.split)
            if options.micro_batch_size is None and not context.planner.has_failed:
                self.size = context.ranks.agree_on(BatchSize(self.batch.rows, self.batch.elements))
            else:
                self.find_layout()
            if type(options.batch_dim) is not int and isinstance(options.batch_dim, Mapping):
                for name in unknown_fields(self._data, options.batch_dim):
                    context.journal.warn_once(f"`batch_dim` names {name}.")
        with context.lock:
            self.plan = context.planner.plan(self.request())
            if not self.plan.is_paged and not context.offloader.bring_back_weights():
                self.find_layout()
                self.plan = context.planner.plan_paged(self.request()) or context.planner.plan(self.request())
        if options.micro_batch_size is not None and self.batch.refusal is not None:
            raise CannotRecover(f"micro_batch_size={options.micro_batch_size} is set. {self.batch.refusal}")
        if len(self.plan.sizes) > 1:
            self.splitting.raise_unless_allowed(self.plan)

    def find_layout(self) -> None:
        """Find the samples of a packed or paired batch, once. One that runs whole is spared that wait."""
        if self._knows_layout:
            return
        context, batch = self._context, self.batch
        configs = (vars(module).get("config") for module in context.model_index.configured)
        config = next((one for one in configs if hasattr(one, "image_token_id")), None)
        batch.detect_layout(Hints(self.step.is_paired, config, context.ranks.is_sharded))
        self.size = context.ranks.agree_on(BatchSize(batch.rows, batch.elements, tuple(batch.loads())))
        self.plan, self._knows_layout = replace(self.plan, sizes=(self.size.rows or 1,)), True

    def request(self) -> Request:
        assert self.size is not None
        return Request(self.size, self.device, self._split_limits)

    def sizes(self) -> Sequence[int]:
        """The sizes of this process's micro-batches. Those of a sharded model agree only on their number."""
        rows, count = self.batch.rows, len(self.plan.sizes)
        if rows is None or rows < count:
            raise CannotRecover(
                f"Every rank must run {count} micro-batches, and this one cannot. "
                + (self.batch.refusal or f"Its batch has only {rows} samples; use `drop_last=True`.")
            )
        return even_sizes(rows, count)

    def spans(self) -> list[Span]:
        return list(pairwise(accumulate(self.sizes(), initial=0)))

    def _split_limits(self) -> SplitLimits:
        return self.splitting.limits()

    # Attempts.

    def prepare_attempt(self, is_first: bool) -> None:
        """Decide how closely the next attempt is watched, and start the pager if its plan is paged."""
        context, profile, plan = self._context, self.profile, self.plan
        if not is_first:
            self.phase, self.notes, self.attempt_began = "forward", [], time.perf_counter()
            self.end_paging()
        self.is_plain = is_first and len(plan.sizes) == 1
        if self.is_plain and plan.is_probe and context.training:
            # Hooks that use gradients during backward cannot be undone, so a probe holds them back.
            self.is_plain = not are_used_in_backward(context.model_index.trained_parameters())
        if not self.is_plain and not self.checks_every_pass:
            self.checks_every_pass = (
                bool(self.failures) or profile.overwrites or profile.side_effect_checks.due()
            )
        assert self.size is not None
        is_probe = plan.is_probe or context.offloader.is_probing
        may_fail = is_probe or self.failures or profile.caution.is_new(self.size.elements, self.size.width)
        if may_fail or self.rollback.has_suspects or (profile.overwrites and not self.is_plain):
            self.rollback.copies_overwritten = True
        if plan.is_paged:
            self._paging = ExitStack()
            self.pager = self._paging.enter_context(context.offloader.paging(PAGED_STEP, at_once=True))

    def end_paging(self) -> None:
        paging, self._paging, self.pager = self._paging, None, None
        if paging is not None:
            paging.close()

    @contextmanager
    def remedies_on(self, levels: Mapping[str, int]) -> Iterator[None]:
        """Enter these remedies' `around_attempt`, and meanwhile their `around_forward` for each call."""
        before, self._levels_on = self._levels_on, {**self._levels_on, **levels}
        try:
            with self._context.planner.around_attempt(levels):
                yield
        finally:
            self._levels_on = before

    def caveats(self) -> list[Caveat]:
        """The caveats of the attempt that has just succeeded."""
        plan, found = self.plan, self.lasting_caveats()
        if not self.is_plain:
            self.rollback.confirm()
            found += filter(None, [self.splitting.caveat_of(plan)])
        if plan.levels:
            found += filter(None, (remedy_class(name).caveat for name in plan.levels))
        found += filter(None, [self._context.ranks.caveat()])
        return found if self.is_plain else [*found, *self.notes, *self.rollback.injection.caveats()]

    def lasting_caveats(self) -> list[Caveat]:
        """The caveats that hold even if this batch is rolled back."""
        findings = self.profile.findings
        found = self._context.planner.found_caveats(self.plan) if self.plan.levels else []
        if findings.affects_earlier_batches and findings.inexact_reason is not None:
            options = self._context.options
            is_chosen = options.micro_batch_size is not None and options.strict == "auto"
            found.append(replace(split_changes_result(findings.inexact_reason), is_chosen=is_chosen))
        return found

    def keep(self, error: Exception) -> None:
        """Keep an error of the step that may yet be raised, without the activations that its frames hold."""
        clear_frames(error)
        self._kept_errors.append(error)

    def close(self) -> None:
        """Clean up after the batch, whether it succeeded or not."""
        for error in self._kept_errors:
            if error is not sys.exc_info()[1]:  # Its frames would hold this batch in a reference cycle.
                drop_tracebacks(error)
        if self.placement is not None:
            self.placement.finish()
        try:
            self.rollback.close()
        finally:
            self.end_paging()

    # Calling the step.

    def call_on_whole(self, around: Around | None = None) -> Any:
        self.rollback.is_checking, rows = False, self.batch.rows or 1
        # A probe must never be what ends the run, and no mode sees the writes of NumPy or compiled code.
        if self.plan.is_probe and not self.profile.overwrites and self._copies_inputs():
            return self._call(cloned(self.batch.whole()), rows, True, around)
        return self._call(self.batch.data if self.is_plain else self.batch.whole(), rows, True, around)

    def call_on_rows(self, start: int, stop: int, around: Around | None = None) -> Any:
        """Raises `RetryBatch` when BatchNorm is first seen to run, since that may call for another remedy."""
        self.phase, self.rollback.is_checking = "forward", False
        unseen = (
            [] if self.splitting.batch_norms_in_use() else self._context.model_index.training_batch_norms()
        )
        watch, data = BatchNormWatch(unseen), self.batch.cut(start, stop)
        copy = Batch(cloned(data), self._context.options.batch_dim) if self._copies_inputs() else None
        try:
            output = self._call(data if copy is None else copy.data, stop - start, around=around)
            if copy is not None:
                self.profile.may_change_batch = copy.changed_field() is not None
        except Exception as error:
            if not watch.have_run() or SINGLE_SAMPLE not in str(error):
                raise
        if have_run := watch.have_run():
            self.profile.findings.batch_norms.update(have_run)
            raise RetryBatch("the step runs BatchNorm in training mode")
        return output

    def call_on_copy(self, data: Any, rows: int, around: Around | None = None) -> Any:
        """For a pass that will be rolled back, which must leave the batch as it is."""
        self.rollback.is_checking = True
        return self._call(
            data if self.rollback.gradients.reach_the_inputs else cloned(data), rows, around=around
        )

    def _copies_inputs(self) -> bool:
        """Whether the step gets a copy of its batch. Not if that would cut off the inputs' gradients."""
        return self.profile.may_change_batch and not self.rollback.gradients.reach_the_inputs

    def _call(self, data: Any, rows: int, is_whole: bool = False, around: Around | None = None) -> Any:
        """Move `data` to the device, and call the user's step on it. Only the whole may write files."""
        rollback, host_inputs = self.rollback, self.profile.host_inputs
        if self.attempt_began > self.began:
            self._show_life()
        self.phase = "transfer"
        if self.step.place is not None:
            data = self.step.place(data)
        elif self.placement is not None or not is_placed(self.batch.tensors(), self._model_devices):
            self.placement = self.placement or Placement(self.batch.tensors(), self.devices, host_inputs)
            data = self.placement.place(data)
        self.phase = "forward"
        copies = rollback.copies_overwritten and not self.profile.uses_cuda_graphs
        originals = rollback.copying_overwritten() if copies else None
        if originals is None:
            rollback.note_unwatched_call()
        with ExitStack() as stack:
            if rollback.side_effects is not None:
                thorough = self.checks_every_pass or rollback.is_checking
                stack.enter_context(rollback.side_effects.forward(thorough, originals))
            if self._levels_on:
                stack.enter_context(self._context.planner.around_forward(self._levels_on, self.device))
            if host_inputs.lengths:
                stack.enter_context(LengthsOnHost())
            if originals is not None:
                stack.enter_context(originals)
            if around is not None:
                stack.enter_context(around(data))
            try:
                output = rollback.call_step(self.step, data, rows, is_whole, self.checks_every_pass)
            except SystemExit as error:
                if is_whole:
                    raise
                raise StepExited(error).with_traceback(error.__traceback__) from None
        if not self.is_plain:
            rollback.refuse_changed_weights()
        return output

    def _show_life(self) -> None:
        if (now := time.perf_counter()) - self._sign_of_life >= SIGN_OF_LIFE_SECONDS:
            doing = (
                "checking that a split gives the same result"
                if self.rollback.is_checking
                else f"trying it {self.plan.describe()}"
            )
            self._context.journal.still_working(self.step_number, now - self.began, doing)
            self._sign_of_life = now
