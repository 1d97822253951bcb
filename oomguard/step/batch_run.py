"""One batch's work, in the form that the retry loop drives: attempt it, abandon an attempt, finish."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

from torch import nn

from oomguard.batches import Batch, cloned, join
from oomguard.caveats import BF16, Caveat
from oomguard.check.batch_norm import BatchNormWatch, counts_its_calls
from oomguard.check.carried import CarriedState
from oomguard.check.findings import split_changes_result
from oomguard.check.rejected_cut import SINGLE_SAMPLE_IN_BATCH_NORM, RejectedCuts
from oomguard.context import RunContext
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.devices import CPU
from oomguard.introspection.writes import counting_writes
from oomguard.memory.readback import Scalars
from oomguard.memory.recognise import classify
from oomguard.remedies import Plan
from oomguard.rollback.buffers import Buffers
from oomguard.rollback.random_state import RandomState
from oomguard.rollback.transaction import Snapshot, state_was_lost
from oomguard.step.concurrency import CallSlot
from oomguard.step.hazards import cannot_repeat_cuda_graphs, graphs_may_have_run
from oomguard.step.interface import Outcome, Step
from oomguard.step.placement import LengthsOnHost, Placement
from oomguard.step.profile import StepProfile

# Attempts at a check that may fail for one batch. After that, an error is taken for the step's own.
MAX_FAILED_CHECKS = 256


class Work(ABC):
    training: bool

    def __init__(
        self,
        context: RunContext,
        step: Step,
        data: Any,
        profile: StepProfile,
        buffers: Buffers | None,
        slot: CallSlot,
    ) -> None:
        self._slot = slot
        self.context, self.step, self.profile = context, step, profile
        self._model_devices = context.model_index.devices()
        self.devices = self._model_devices or [CPU]
        self.device = self.devices[0]
        self.phase = "forward"
        self.failures = 0
        self._data, self._buffers = data, buffers
        self._batch: Batch | None = None
        self._placement: Placement | None = None
        self._snapshot: Snapshot | None = None
        self._plan = Plan((1,))
        self._scalars = Scalars()
        self.rejected_cuts = RejectedCuts(context, profile.findings)
        self._failed_checks = 0
        self._has_run = False
        self._dirty = False
        self._careful = False
        self._thorough = False

    @property
    def batch(self) -> Batch:
        if self._batch is None:
            options = self.context.options
            self._batch = Batch(self._data, options.batch_dim, options.split)
        return self._batch

    def split_caveat(self) -> Caveat | None:
        """Why splitting this batch would or might change the result."""
        if norms := self._batch_norms_in_use():
            return split_changes_result(self.context.model_index.describe_batch_norm(norms[0]))
        return self.profile.findings.caveat()

    def needs_two_samples(self) -> bool:
        return any(isinstance(norm, nn.BatchNorm1d) for norm in self._batch_norms_in_use())

    def caveats(self) -> list[Caveat]:
        """Those of the attempt that has just succeeded."""
        found = [
            self.split_caveat() if len(self._plan.sizes) > 1 else None,
            BF16 if self._plan.bf16 else None,
        ]
        return [*self.lasting_caveats(), *filter(None, found)]

    def lasting_caveats(self) -> list[Caveat]:
        """Those that hold even if this batch is taken back."""
        findings, found = self.profile.findings, list[Caveat]()
        if self._snapshot is not None:
            found += self._snapshot.caveats()
            found += map(state_was_lost, sorted(self._snapshot.attributes.lost & findings.carried))
        if findings.affects_earlier_batches and findings.coupling is not None:
            found.append(split_changes_result(findings.coupling))
        return found

    def attempt(self, plan: Plan) -> Outcome:
        self._plan = plan
        self._careful = self._needs_care()
        if self._careful and not self._thorough:
            self._thorough = self.failures > 0 or self.profile.thorough_check.due()
        with self.context.ranks.attempt(native=not self._careful, thorough=self._thorough):
            self.phase = "forward"
            snapshot = self._rewind()
            with counting_writes(self.device), snapshot.watching_flags():
                if self.rejected_cuts.has_suspect:
                    self._examine_cut()
                    raise Restart
                if self._is_checking():
                    self._run_check()
                    raise Restart  # What it has found may call for another remedy.
                with self.context.remedies.applied(plan):
                    return self._run_whole_watched() if len(plan.sizes) == 1 else self._run_parts()

    def abandon(self) -> None:
        """Let go of what a failed attempt holds. Allocates nothing."""
        self._scalars = Scalars()
        if self._batch is not None:
            self._batch.drop_additions()
        self.context.ranks.after_failure()
        if self.failures and self.profile.uses_cuda_graphs and graphs_may_have_run(self.device):
            raise cannot_repeat_cuda_graphs()

    def avoid_own_error(self, error: Exception) -> bool:
        """If the error is of the guard's own making, avoid it in the next attempt and return True."""
        if self._placement is not None and self._placement.learn_from(error):
            return True
        if self._is_checking() and self._failed_checks < MAX_FAILED_CHECKS:
            self._failed_checks += 1
            self._check_failed(error)
            return True
        in_a_part = (
            len(self._plan.sizes) > 1 and self._snapshot is not None and self._snapshot.step_is_running
        )
        return in_a_part and classify(error) is None and self.rejected_cuts.suspect(error)

    def make_room(self) -> bool:
        """Give up memory that the guard itself holds, if there is any."""
        return False

    def leave_plain_values(self, leave: bool) -> bool:
        """Have retries leave the step's own counters alone, or not. Returns whether that changes anything."""
        snapshot = self._snapshot
        if snapshot is None or snapshot.restores_plain_values != leave:
            return False
        if leave and not self.context.ranks.any(bool(snapshot.attributes.changed_plain_values())):
            return False
        snapshot.restores_plain_values = not leave
        return True

    def finish(self) -> None:
        self._has_run = True
        if len(self._plan.sizes) > 1:
            self.profile.findings.note_split_batch()
        if self._dirty:
            self.rejected_cuts.confirm(self.batch.rows)
        self.context.ranks.finish(skipped=False)

    def skip(self) -> None:
        self.take_back()
        self.context.ranks.finish(skipped=True)

    def leave(self) -> None:  # noqa: B027
        """An error that is not the guard's business is passing through."""

    def close(self) -> None:
        """The batch goes back to the user, however it has ended."""
        if self._placement is not None:
            self._placement.finish()
        if self._snapshot is not None:
            self._snapshot.close(self._has_run)

    def take_back(self) -> None:
        """Leave everything as it was before the batch."""
        if self._snapshot is not None:
            self._restore(self._snapshot)

    def save_buffers(self) -> None:
        if self._snapshot is not None:
            self._snapshot.save_buffers()

    @abstractmethod
    def _run_whole(self) -> Outcome: ...

    @abstractmethod
    def _run_parts(self) -> Outcome: ...

    @abstractmethod
    def _is_checking(self) -> bool:
        """Whether a check has begun, which takes the next attempts until it is done."""

    @abstractmethod
    def _run_check(self) -> None: ...

    @abstractmethod
    def _check_failed(self, error: Exception) -> None: ...

    def _examine_cut(self) -> None:
        def run(span: tuple[int, int]) -> None:
            self.take_back()
            self._forward(self._copy_of(self.batch.cut(*span)))

        self.rejected_cuts.examine(list(self._spans()), run, self.device)

    def _batch_norms_in_use(self) -> list[nn.Module]:
        """A layer is presumed to run where that cannot be seen, or the ranks might see it differently."""
        norms = self.context.model_index.training_batch_norms()
        if not norms or self.context.ranks.in_lockstep:
            return norms
        seen = self.profile.findings.batch_norms
        return [norm for norm in norms if norm in seen or not counts_its_calls(norm)]

    def _run_whole_watched(self) -> Outcome:
        """Where an attribute could not go back, see once whether the step reads it."""
        assert self._snapshot is not None
        attributes, profile = self._snapshot.attributes, self.profile
        if attributes.lost <= profile.watched_attributes:
            return self._run_whole()
        watch = CarriedState(attributes, None)
        with watch.watching():
            outcome = self._run_whole()
        profile.findings.carried |= watch.found(None) & attributes.lost
        profile.watched_attributes |= attributes.lost
        return outcome

    def _rewind(self) -> Snapshot:
        if self._snapshot is None:
            self._snapshot = self._take_snapshot()
        elif (changed := self.batch.changed_field()) is not None:
            raise CannotRecover(
                f"The step changed {changed} of its batch in place, so a retry would see other data. "
                "Work on a copy (`x = x / 255`, not `x /= 255`), or set `micro_batch_size`."
            )
        else:
            self._restore(self._snapshot)
            self.context.journal.counted_twice(sorted(self._snapshot.attributes.numbers_on_the_model()))
        self._dirty = True
        return self._snapshot

    def _restore(self, snapshot: Snapshot) -> None:
        if self._slot.was_shared:
            snapshot.share(self.training)
        snapshot.restore()

    def _take_snapshot(self) -> Snapshot:
        profile, model_index = self.profile, self.context.model_index
        outside = profile.outside.run(self.step.origin or self.step.forward, model_index.metrics)
        return Snapshot(
            model_index, self._buffers, outside, RandomState(self.devices), profile.findings.carried
        )

    def _needs_care(self) -> bool:
        """False for a plain first attempt, which runs as it would without a guard."""
        return self._dirty or self.failures > 0 or len(self._plan.sizes) > 1

    def _may_copy(self) -> bool:
        return True

    def _copies_parts(self) -> bool:
        return self.profile.changes_batch and self._may_copy()

    def _copy_of(self, data: Any) -> Any:
        """For a pass that will be rolled back, which must leave the batch as it is."""
        return cloned(data) if self._may_copy() else data

    def _whole(self) -> Any:
        if self._plan.trial and self._copies_parts():
            return cloned(self.batch.whole())  # A voluntary trial must never be what ends the run.
        return self.batch.whole() if self._careful else self.batch.data

    def _sizes(self) -> list[int]:
        rows, parts = self.batch.rows, len(self._plan.sizes)
        # Only under a plan that was agreed with other ranks.
        if rows is None or rows < parts:
            raise CannotRecover(
                f"Every rank must run {parts} micro-batches, and this one cannot. "
                + (self.batch.refusal or f"Its batch has only {rows} samples; use `drop_last=True`.")
            )
        return [rows // parts + (index < rows % parts) for index in range(parts)]

    def _spans(self) -> Iterator[tuple[int, int]]:
        sizes = self._sizes()
        return ((stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True))

    def _forward_rows(self, start: int, stop: int) -> Any:
        """Raises `Restart` when BatchNorm is first seen to run, since that may call for another remedy."""
        norms = [] if self._batch_norms_in_use() else self.context.model_index.training_batch_norms()
        watch = BatchNormWatch(norms)
        try:
            output = self._forward_part(start, stop)
        except Exception as error:
            if not watch.have_run() or SINGLE_SAMPLE_IN_BATCH_NORM not in str(error):
                raise
        if have_run := watch.have_run():
            self.profile.findings.batch_norms.update(have_run)
            raise Restart
        return output

    def _forward_part(self, start: int, stop: int) -> Any:
        self.phase = "forward"
        part = self.batch.cut(start, stop)
        if not self._copies_parts():
            return self._forward(part)
        copy = Batch(cloned(part), self.context.options.batch_dim)
        output = self._forward(copy.data)
        self.profile.changes_batch = copy.changed_field() is not None
        return output

    def _forward(self, data: Any) -> Any:
        self.phase = "transfer"
        data = self._place(data)
        self.phase = "forward"
        assert self._snapshot is not None
        self._snapshot.step_is_running = True
        if self._careful:
            self._snapshot.learning_rates.observe()
        lengths = LengthsOnHost() if self.profile.needs.lengths_on_host else nullcontext()
        with self.context.ranks.forward(), self.context.remedies.autocast(self._plan), lengths:
            output = self.step.forward(data)
        self._snapshot.step_is_running = False
        return output

    def _place(self, data: Any) -> Any:
        if self.step.place is not None:
            return self.step.place(data)
        if self._placement is None:
            self._placement = Placement(self.batch.tensors(), self._model_devices, self.profile.needs)
        return self._placement.place(data)

    def _join(self, outputs: Sequence[Any], whole_values: Mapping[str, float] | None = None) -> Any:
        return join(
            outputs,
            self._sizes(),
            self.context.options.batch_dim,
            self.context.journal.note,
            self._scalars,
            self.profile.compared_outputs,
            whole_values,
        )
