"""One batch, through all the attempts at it: its plan, its snapshot, and calling the user's step on it."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor, nn

from oomguard.backoff import Backoff
from oomguard.batches import Batch, Hints, cloned
from oomguard.batches.layout import unknown_fields
from oomguard.caveats import Caveat
from oomguard.diagnostics.diagnosis import Failure, drop_tracebacks
from oomguard.engine.concurrency import CallSlot
from oomguard.engine.context import RunContext, Step
from oomguard.engine.cuts import RejectedCuts, is_asked_for
from oomguard.engine.injection import InjectionProfile, InjectionState
from oomguard.engine.placement import HostInputs, LengthsOnHost, Placement, is_placed
from oomguard.engine.precautions import Precautions, Writes
from oomguard.errors import CannotRecover, Restart
from oomguard.model_index import CPU, ModelIndex
from oomguard.paging.offloader import protect_compute
from oomguard.remedies import BatchSize, Plan, Request, SplitLimits, remedy_class
from oomguard.remedies.search import even_sizes
from oomguard.snapshot.files import FileWatch
from oomguard.snapshot.gradients import Gradients, are_used_in_backward
from oomguard.snapshot.side_effects import SideEffects, WeightsChanged
from oomguard.snapshot.snapshot import RevertedFlags, Snapshot
from oomguard.snapshot.walk import Reach
from oomguard.split.calls import Span
from oomguard.split.findings import (
    SINGLE_SAMPLE,
    BatchNormWatch,
    Findings,
    counts_its_calls,
    describe_batch_norm,
    split_changes_result,
    split_unchecked,
)
from oomguard.split.observers import HostMeter

SIGN_OF_LIFE_SECONDS = 10.0  # How often a recovery that takes long says so.

Around = Callable[[Any], AbstractContextManager[object]]  # Surrounds a call of the step, given its batch.


@dataclass
class StepProfile:
    """What the guard has learned about one step function. Training and evaluation each have one."""

    uses_cuda_graphs: bool = False
    findings: Findings = field(default_factory=Findings)
    reach: Reach = field(default_factory=Reach)
    injection: InjectionProfile = field(default_factory=InjectionProfile)
    host: HostMeter = field(default_factory=HostMeter)  # What one micro-batch needs on a CPU.
    # For so many more batches, the micro-batches run forward once more beforehand, to total the loss.
    batches_to_count: int = 0
    host_inputs: HostInputs = field(default_factory=HostInputs)
    # When a split batch that has not failed is next watched as closely as a retry is.
    thorough: Backoff = field(default_factory=Backoff)
    # The step writes into its batch, so it gets copies. Presumed until a micro-batch comes through unchanged.
    changes_batch: bool = True
    # For so many more batches, training offloads the window's earlier gradients, or evaluation its outputs.
    batches_to_offload: int = 0
    # The ids of the parameters that the step writes to.
    written_parameters: set[int] = field(default_factory=set)
    writes: Writes = field(default_factory=Writes)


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
        snapshot, gradients, files: What a rollback needs. `begin` sets them, after which `has_begun` is true.
        is_checking: The last call was the check's, and not one on a real micro-batch.
        was_injected: The step has provoked the last OOM on purpose.
        difference: Why a split would change this batch's result, though it may not that of others.
        doubt: Why a split of this batch is unchecked, though that of others may not be.
        notes: The values that the last attempt has left out.
        is_native: This attempt is the first, on the whole batch, and runs as it would without a guard.
        is_thorough: Every pass is watched for side effects: after an OOM, and now and then in a split batch.
        phase: What the attempt is doing, for messages.
        failures: The OOMs so far.
        failed_plans: The plans that did not fit.
    """

    batch: Batch
    snapshot: Snapshot
    gradients: Gradients
    files: FileWatch
    size: BatchSize | None = None
    plan = Plan((1,))
    has_begun = is_thorough = _has_looked_closer = False
    step_is_running = is_checking = was_injected = False
    difference: str | None = None
    doubt: str | None = None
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
    ) -> None:
        self.context, self.step, self.profile, self.slot = context, step, profile, slot
        self.step_number, self.precautions = number, Precautions(context, profile.writes)
        self._data, self._model_devices = data, context.model_index.devices()
        self.devices = self._model_devices or [CPU]
        self.device = self.devices[0]
        self._levels_on: Mapping[str, int] = {}
        self._kept_errors: list[Exception] = []
        self.failures: list[Failure] = []
        self.failed_plans: list[Plan] = []
        self.notes: list[Caveat] = []
        self.injection = InjectionState(profile.injection)
        self.began = self.attempt_began = self._sign_of_life = time.perf_counter()

    @cached_property
    def flags(self) -> RevertedFlags:
        return RevertedFlags()

    @property
    def shares_state(self) -> bool:
        """Another thread is evaluating too, so what changes may not be this call's doing."""
        return self.slot.was_shared and not self.context.training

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
            if not self.plan.is_paged and not context.offloader.bring_back_weights():
                self.look_closer()
                self.plan = context.planner.plan_paged(self.request()) or context.planner.plan(self.request())
        if options.micro_batch_size is not None and self.batch.refusal is not None:
            raise CannotRecover(f"micro_batch_size={options.micro_batch_size} is set. {self.batch.refusal}")
        if len(self.plan.sizes) > 1:
            limits = self._split_limits()
            if len(self.plan.sizes) in limits.refused:
                self.rejected_cuts.raise_own_error(whole_was_tried=False)
                raise CannotRecover(str(self.rejected_cuts.explain()))
            caveat = self._caveat_of_plan() if limits.is_forbidden else None
            if caveat is not None and caveat.is_forbidden_by(options.strict):
                raise SplitIsForbidden(self._explain_forbidden(caveat))

    def look_closer(self) -> None:
        """Find the samples of a stock layout, once. A batch that will run whole is spared that wait."""
        if self._has_looked_closer:
            return
        context, batch = self.context, self.batch
        batch.detect_layout(hints_for(context.model_index, self.step.is_paired, context.ranks.in_lockstep))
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
        if self.difference is not None and self.profile.findings.inexact_reason is None:
            return split_changes_result(self.difference)
        return self.profile.findings.caveat() or (None if self.doubt is None else split_unchecked(self.doubt))

    def obstacle_to_splitting(self) -> str | None:
        """Why this batch must stay whole whatever `strict` says, as sentences."""
        if (file := self.profile.findings.written_file) is not None:
            return (
                f"The step writes a file ({file}), and each micro-batch would write it again, so it is never "
                "split. Return the values and write them outside the step, as a `BasePredictionWriter` does."
            )
        if (weights := self.profile.writes.weights) is not None:
            return f"The step changes the weights of {weights} with each call, so it is never split."
        has_fixed_size = self.context.options.micro_batch_size is not None
        return None if has_fixed_size else self.context.ranks.why_cannot_split()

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
        self.phase, self.notes = "forward", []
        self.attempt_began = self.began if is_first else time.perf_counter()
        self.is_native = is_first and len(self.plan.sizes) == 1
        if self.is_native and self.plan.is_probe and self.context.training:
            # Hooks that use gradients during backward cannot be undone, so a probe holds them back.
            self.is_native = not are_used_in_backward(self.context.model_index.trained_parameters())
        if not self.is_native and not self.is_thorough:
            self.is_thorough = (
                bool(self.failures) or self.profile.writes.are_known or self.profile.thorough.due()
            )
        assert self.size is not None
        may_fail = not is_first or self.context.offloader.is_probing
        self.precautions.before_attempt(self.plan, self.size, self.device, may_fail)

    def begin(self) -> None:
        """Save what an attempt may change. Not sooner, since FSDP2 swaps parameters as the batch begins."""
        context, step = self.context, self.step
        trained = (
            (context.model_index.trained_parameters(), self.batch.tensors()) if context.training else ([], [])
        )
        self.gradients = Gradients(*trained)
        origin = step.origin or step.forward
        self.snapshot = Snapshot(context.model_cache, origin, step.state, self.profile.reach, self.devices)
        self.snapshot.left_alone, self.files = self.injection, FileWatch(self.snapshot.open_files)
        if self.snapshot.metrics:
            protect_compute(self.snapshot.metrics, context.offloader)
        self.has_begun = True

    def save_buffers(self) -> None:
        if self.has_begun:
            self.snapshot.save_buffers()

    def release(self) -> None:
        """Drop the attempt's gradients, and the tensors that it has put into the user's batch."""
        self._note_written_file()
        self.precautions.end_paging()
        self.gradients.drop()
        self.batch.drop_additions()

    def refuse_to_repeat(self) -> None:
        """Raise if the step has done what no snapshot holds a copy for."""
        writes = self.profile.writes
        self.precautions.undo_writes()
        if (
            writes.weights is not None
            and self.precautions.has_called
            and not self.precautions.can_undo_writes
        ):
            raise WeightsChanged(writes.weights)
        if (changed := self.batch.changed_field()) is not None:
            writes.are_known = True
            raise CannotRecover(
                f"The step changed {changed} of its batch in place, so a retry would see other data. "
                "Work on a copy (`x = x / 255`, not `x /= 255`), or set `micro_batch_size`."
            )
        if self.files.written and (file := self.files.appended) is not None:
            raise CannotRecover(
                f"The failed attempt has already appended to a file ({file}), so a retry would write those "
                "rows twice. Write them outside the step, or after all else in it."
            )

    def restore(self) -> None:
        """Put everything back as it was before the batch, the RNG states too."""
        self.restore_state()
        if self.slot.was_shared:  # Another thread's draws must not be repeated.
            self.snapshot.random.forget(torchs_too=not self.context.training)
        self.snapshot.random.restore()

    def restore_state(self, kept: Collection[str] = ()) -> None:
        was_interrupted, self.step_is_running = self.step_is_running, False
        if self.shares_state:
            self.context.journal.add(*map(_left_to_threads, sorted(self.snapshot.changes())))
        else:
            self.flags.note(self.snapshot.restore(kept, was_interrupted), self.is_checking, was_interrupted)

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
            parameters, written = self.gradients.parameters, self.profile.written_parameters
            weights = self._weights() if self.profile.writes.weights is None else []
            self.side_effects = SideEffects(self.context.model_index, parameters, weights, written)
        return self.side_effects

    def call_only_once(self, weights: str) -> None:
        """The step changes these weights, which is right as long as each attempt calls it once."""
        self.profile.writes.weights, self.side_effects = weights, None

    def _weights(self) -> list[Tensor]:
        return [*self.gradients.parameters, *self.snapshot.other_weights()]

    def caveats(self) -> list[Caveat]:
        """The caveats of the attempt that has just succeeded."""
        if not self.is_native and not self.shares_state:
            self.snapshot.confirm()
            self.precautions.confirm()
        others = [self._caveat_of_plan(), *(remedy_class(name).caveat for name in self.plan.levels)]
        found = [*self.lasting_caveats(), *filter(None, [*others, self.context.ranks.caveat()])]
        return [*found, *self.notes, *self.injection.caveats()]

    def lasting_caveats(self) -> list[Caveat]:
        """The caveats that hold even if this batch is rolled back."""
        findings = self.profile.findings
        found = self.context.planner.found_caveats(self.plan) if self.plan.levels else []
        if findings.affects_earlier_batches and findings.inexact_reason is not None:
            options = self.context.options
            is_chosen = options.micro_batch_size is not None and options.strict == "auto"
            found.append(replace(split_changes_result(findings.inexact_reason), is_chosen=is_chosen))
        return found

    def keep(self, error: Exception) -> None:
        """Keep an error of the step that may yet be raised, without the activations that its frames hold."""
        traceback.clear_frames(error.__traceback__)
        self._kept_errors.append(error)

    def close(self) -> None:
        """Clean up after the batch, whether it succeeded or not."""
        for error in self._kept_errors:
            if error is not sys.exc_info()[1]:  # Its frames would hold this batch in a reference cycle.
                drop_tracebacks(error)
        if self.placement is not None:
            self.placement.finish()
        try:
            if self.has_begun:
                self._note_written_file()
                self.snapshot.close()
                if "flags" in vars(self):
                    self.flags.set_again()
        finally:
            self.precautions.end_paging()

    # Calling the step.

    def call_on_whole(self, around: Around | None = None) -> Any:
        self.is_checking, rows = False, self.batch.rows or 1
        # A probe must never be what ends the run.
        if self.plan.is_probe and not self.precautions.is_watching and self._copies_inputs():
            return self._call(cloned(self.batch.whole()), rows, True, around)
        return self._call(self.batch.data if self.is_native else self.batch.whole(), rows, True, around)

    def call_on_rows(self, start: int, stop: int, around: Around | None = None) -> Any:
        """Raises `Restart` when BatchNorm is first seen to run, since that may call for another remedy."""
        self.phase, self.is_checking = "forward", False
        unseen = [] if self.batch_norms_in_use() else self.context.model_index.training_batch_norms()
        watch, data = BatchNormWatch(unseen), self.batch.cut(start, stop)
        copy = Batch(cloned(data), self.context.options.batch_dim) if self._copies_inputs() else None
        try:
            output = self._call(data if copy is None else copy.data, stop - start, around=around)
            if copy is not None:
                self.profile.changes_batch = copy.changed_field() is not None
        except Exception as error:
            if not watch.have_run() or SINGLE_SAMPLE not in str(error):
                raise
        if have_run := watch.have_run():
            self.profile.findings.batch_norms.update(have_run)
            raise Restart("the step runs BatchNorm in training mode")
        return output

    def call_on_copy(self, data: Any, rows: int, around: Around | None = None) -> Any:
        """For a pass that will be rolled back, which must leave the batch as it is."""
        self.is_checking = True
        return self._call(data if self.gradients.reach_the_inputs else cloned(data), rows, around=around)

    def _call(self, data: Any, rows: int, may_write: bool = False, around: Around | None = None) -> Any:
        """Move `data` to the device, and call the user's step on it."""
        if self.attempt_began > self.began:
            self._show_life()
        self.phase, host_inputs = "transfer", self.profile.host_inputs
        if self.step.place is not None:
            data = self.step.place(data)
        elif self.placement is not None or not is_placed(self.batch.tensors(), self._model_devices):
            self.placement = self.placement or Placement(self.batch.tensors(), self.devices, host_inputs)
            data = self.placement.place(data)
        self.phase = "forward"
        self.injection.calls.append(rows)
        watcher = (
            None
            if self.profile.uses_cuda_graphs
            else self.precautions.watcher(self._weights, self.batch.tensors)
        )
        if self.is_native and not (self._levels_on or host_inputs.lengths or watcher or around):
            return self._call_step(data, may_write)
        with ExitStack() as stack:
            if self.side_effects is not None:
                stack.enter_context(self.side_effects.forward(self.is_thorough))
            if self._levels_on:
                stack.enter_context(self.context.planner.around_forward(self._levels_on, self.device))
            if host_inputs.lengths:
                stack.enter_context(LengthsOnHost())
            if watcher is not None:
                stack.enter_context(watcher)
            if around is not None:
                stack.enter_context(around(data))
            output = self._call_step(data, may_write)
        if watcher and self.side_effects and (parameter := watcher.replaced_parameter()) is not None:
            raise WeightsChanged(self.context.model_index.name_of(parameter))
        return output

    def _show_life(self) -> None:
        if (now := time.perf_counter()) - self._sign_of_life >= SIGN_OF_LIFE_SECONDS:
            doing = (
                "checking that a split gives the same result"
                if self.is_checking
                else f"trying it {self.plan.describe()}"
            )
            self.context.journal.still_working(self.step_number, now - self.began, doing)
            self._sign_of_life = now

    def _call_step(self, data: Any, may_write: bool) -> Any:
        self.step_is_running = True  # It stays so after an error, which may leave the step's hooks on.
        with (
            self.context.ranks.forward(),
            self.files.watching(may_write, self.is_checking or self.is_thorough),
        ):
            output = self.step.forward(data)
        self.step_is_running = False
        return output

    def _note_written_file(self) -> None:
        self.profile.findings.written_file = self.profile.findings.written_file or self.files.written

    def _copies_inputs(self) -> bool:
        """Whether the step gets a copy of its batch. Not if that would cut off the inputs' gradients."""
        return self.profile.changes_batch and not self.gradients.reach_the_inputs

    def _split_limits(self) -> SplitLimits:
        if self.obstacle_to_splitting():
            return SplitLimits(is_exact=False, smallest=self.batch.rows or 1)
        if (caveat := self.split_caveat()) is None:
            return SplitLimits(refused=self.rejected_cuts.refused())
        needs_two = any(isinstance(norm, nn.BatchNorm1d) for norm in self.batch_norms_in_use())
        is_forbidden = caveat.is_forbidden_by(self.context.options.strict)
        return SplitLimits(False, is_forbidden, 1 + needs_two, self.rejected_cuts.refused())

    def _caveat_of_plan(self) -> Caveat | None:
        """That of its split. `micro_batch_size` accepts it for that size, and for no finer split."""
        if len(self.plan.sizes) == 1 or (caveat := self.split_caveat()) is None:
            return None
        options, cut = self.context.options, (sum(self.plan.sizes), len(self.plan.sizes))
        return replace(caveat, is_chosen=options.strict == "auto" and is_asked_for(options, cut))

    def _explain_forbidden(self, caveat: Caveat) -> str:
        strict = self.context.options.strict
        if strict != "auto":
            return f"The batch must be split, and strict={strict!r} forbids that. {caveat}"
        return (
            f"Only a split could make the batch fit. {caveat} To accept that, set strict=False, or choose "
            "the split yourself with `micro_batch_size`."
        )


def _left_to_threads(name: str) -> Caveat:
    return Caveat(
        "threads_share_state",
        f"`{name}` was not restored for a repeated call, since another thread was in `run` too.",
        "It may count some samples twice. Return such values from the step instead.",
    )
