"""Decide whether one batch may be split, into how many micro-batches, and with what caveat.

A cut is a number of micro-batches for a number of rows. One is refused if the step raises an error on it, or
if it separates rows that belong together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from oomguard.batches import Batch
from oomguard.caveats import Caveat, Verdict, verdict_of
from oomguard.diagnostics.recognise import is_oom
from oomguard.engine.context import RunContext, StepProfile
from oomguard.errors import CannotRecover, StepExited, describe_error
from oomguard.model_index import ModelIndex
from oomguard.operators import Observer, watching
from oomguard.remedies import Plan, SplitLimits
from oomguard.split.calls import Span
from oomguard.split.comparison import Attempter
from oomguard.split.findings import Cut, Findings, split_changes_result, split_unchecked
from oomguard.split.observers import HostMeter, activations_dropped, check_indices

SINGLE_SAMPLE = "Expected more than 1 value per channel"  # From BatchNorm's error on a micro-batch of one.


class SplitIsForbidden(CannotRecover):
    """Only splitting is left, and `strict` forbids it."""


class SplitPolicy:
    """What is known about splitting one batch. `coupling` is as in `Step`.

    Attributes:
        difference: Why a split would change this batch's result, though it may not that of others.
        doubt: Why a split of this batch is unchecked, though that of others may not be.
    """

    difference: str | None = None
    doubt: str | None = None

    def __init__(self, context: RunContext, profile: StepProfile, batch: Batch, coupling: str | None) -> None:
        self._options, self._model_index, self._ranks = context.options, context.model_index, context.ranks
        self._profile, self._findings = profile, profile.findings
        self._batch, self._coupling = batch, coupling
        self.rejected_cuts = RejectedCuts(context, profile.findings, batch)

    def limits(self) -> SplitLimits:
        """What the planner needs to know."""
        if self.why_impossible():
            return SplitLimits(is_exact=False, smallest=self._batch.rows or 1)
        if (caveat := self.caveat()) is None:
            return SplitLimits(refused=self.rejected_cuts.refused())
        # BatchNorm1d raises an error on a micro-batch of one sample.
        needs_two = any(isinstance(norm, nn.BatchNorm1d) for norm in self.batch_norms_in_use())
        is_forbidden = caveat.is_forbidden_by(self._options.strict)
        return SplitLimits(False, is_forbidden, 1 + needs_two, self.rejected_cuts.refused())

    def smallest_micro_batch(self) -> int:
        return max(self.limits().smallest, self._options.min_micro_batch_size)

    def why_impossible(self) -> str | None:
        """Why this batch must stay whole whatever `strict` says, as sentences."""
        if (file := self._findings.written_file) is not None:
            return (
                f"The step writes a file ({file}), and each micro-batch would write it again, so it is never "
                "split. Return the values and write them outside the step, as a `BasePredictionWriter` does."
            )
        if (weight := self._profile.updated_weight) is not None:
            return f"The step changes the weights of {weight} with each call, so it is never split."
        return None if self._options.micro_batch_size is not None else self._ranks.why_cannot_split()

    def caveat(self) -> Caveat | None:
        """Why splitting this batch would or might change the result."""
        if norms := self.batch_norms_in_use():
            return split_changes_result(_describe_batch_norm(norms[0], self._model_index))
        if self._coupling is not None:
            return split_changes_result(self._coupling)
        if self.difference is not None and self._findings.inexact_reason is None:
            return split_changes_result(self.difference)
        return self._findings.caveat() or (None if self.doubt is None else split_unchecked(self.doubt))

    def verdict(self) -> Verdict:
        return "exact" if (caveat := self.caveat()) is None else verdict_of([caveat.level])

    def caveat_of(self, plan: Plan) -> Caveat | None:
        """That of its split. `micro_batch_size` accepts it for that size, and for no finer split."""
        if len(plan.sizes) == 1 or (caveat := self.caveat()) is None:
            return None
        options, cut = self._options, (sum(plan.sizes), len(plan.sizes))
        return replace(caveat, is_chosen=options.strict == "auto" and self._is_asked_for(cut))

    def batch_norms_in_use(self) -> list[nn.Module]:
        """The BatchNorm layers in training mode that the step runs. If in doubt, a layer counts as run."""
        norms, seen = self._model_index.training_batch_norms(), self._findings.batch_norms
        if not self._ranks.decides_alone:
            return norms  # Or the ranks might disagree about which layers run.
        return [norm for norm in norms if norm in seen or not _counts_its_calls(norm)]

    def raise_unless_allowed(self, plan: Plan) -> None:
        """The planner offers a refused or forbidden split only when it has nothing else."""
        limits, strict = self.limits(), self._options.strict
        if len(plan.sizes) in limits.refused:
            self.rejected_cuts.raise_own_error(whole_was_tried=False)
            raise CannotRecover(str(self.rejected_cuts.explain()))
        caveat = self.caveat_of(plan) if limits.is_forbidden else None
        if caveat is None or not caveat.is_forbidden_by(strict):
            return
        if strict != "auto":
            raise SplitIsForbidden(f"The batch must be split, and strict={strict!r} forbids that. {caveat}")
        raise SplitIsForbidden(
            f"Only a split could make the batch fit. {caveat} To accept that, set strict=False, or choose "
            "the split yourself with `micro_batch_size`."
        )

    def may_refuse(self, cut: Cut) -> bool:
        """The cut that `micro_batch_size` asks for is made anyway, with a caveat. So is any under FSDP2."""
        return not self._is_asked_for(cut) and self._ranks.decides_alone

    def _is_asked_for(self, cut: Cut) -> bool:
        """Whether `micro_batch_size` alone leads to this cut."""
        (rows, count), largest = cut, self._options.micro_batch_size
        return largest is not None and count <= -(-rows // largest)


class RejectedCuts:
    """Tells whether an error in a micro-batch of one batch comes from the cut, or would have come anyway.

    The error is raised unchanged if the whole batch has it too, or if it does not happen again.
    """

    def __init__(self, context: RunContext, findings: Findings, batch: Batch) -> None:
        self._context, self._findings, self._batch = context, findings, batch
        self._whole_has_run = self._has_raised = False
        # The refused numbers of micro-batches. Later batches avoid them once this one has run in another way.
        self._for_this_batch: dict[int, Exception] = {}
        self._for_later: dict[int, str] = {}
        self._bad_samples: Exception | None = None

    @property
    def may_hide_an_error(self) -> bool:
        return bool(self._for_this_batch) and not self._whole_has_run

    def refused(self) -> frozenset[int]:
        """The numbers of micro-batches that this batch must not be cut into."""
        return frozenset([*self._findings.refused(self._batch.rows), *self._for_this_batch])

    def note_that_whole_has_run(self) -> None:
        self._whole_has_run = True

    def suspects(self, error: Exception) -> bool:
        """Whether `examine` should look into this error from a micro-batch's forward pass."""
        return self._context.ranks.decides_alone and not (self._has_raised or SINGLE_SAMPLE in str(error))

    def examine(
        self,
        error: Exception,
        spans: Sequence[Span],
        call: Callable[[Any, int], Any],
        device: torch.device,
        attempt: Attempter,
    ) -> None:
        """Refuse the cut if it is to blame, or else raise the error. `call` runs the step on some rows."""

        def run(span: Span, *observers: Observer) -> None:
            with watching(check_indices, *observers), activations_dropped():
                call(self._batch.cut(*span), span[1] - span[0])

        rows, meter = spans[-1][1], HostMeter()
        metered = [meter] * (device.type == "cpu")
        raising = {span for span in spans if type(attempt(partial(run, span, *metered))) is type(error)}
        if not raising:
            self._context.journal.failed_while_split([stop - start for start, stop in spans])
            raise error
        if not self._whole_has_run and meter.has_room(self._context.options.host_limit, peaks=len(spans)):
            on_whole = attempt(partial(run, (0, rows)))
            if on_whole is not None and not is_oom(on_whole) and type(on_whole) is type(error):
                raise on_whole
            self._whole_has_run = on_whole is None
        follows_the_samples = bool(_sizes(raising) & _sizes(set(spans) - raising))
        if follows_the_samples and not self._whole_has_run:
            # A bad sample, or a micro-batch without targets. Smaller ones would help with neither.
            self._bad_samples = error
            self._for_this_batch |= dict.fromkeys(range(len(spans), rows + 1), error)
        elif follows_the_samples or not self._whole_has_run:
            self._for_this_batch[len(spans)] = error
            if not follows_the_samples:
                self._for_later[len(spans)] = _raised(error)
        else:
            self._findings.refuse((rows, len(spans)), _raised(error))

    def confirm(self) -> None:
        """The batch has run in another way, so the cuts were to blame for its errors."""
        for count, reason in self._for_later.items():
            self._findings.refuse((self._batch.rows or 1, count), reason)

    def raise_own_error(self, whole_was_tried: bool) -> None:
        """When nothing else is left, raise the step's error if it may have nothing to do with the cut.

        An exit would say nothing and save nothing, so the run stops instead.
        """
        errors = self._for_this_batch.values() if self.may_hide_an_error and not whole_was_tried else ()
        error = self._bad_samples or next(iter(errors), None)
        if error is not None and not isinstance(error, StepExited):
            self._has_raised = True
            raise error

    def explain(self) -> str | None:
        """Why this batch was not cut in some way, if it was not."""
        rows = self._batch.rows
        own = ((count, _raised(error)) for count, error in self._for_this_batch.items())
        for count, reason in (*self._findings.refused(rows).items(), *own):
            return (
                f"The step cannot run on this batch of {rows} rows in {count} micro-batches, because "
                f"{reason}. Pass `split=` to cut it into valid batches, or use a smaller batch."
            )
        return None


def _sizes(spans: set[Span]) -> set[int]:
    return {stop - start for start, stop in spans}


def _raised(error: Exception) -> str:
    return f"it raised an error ({describe_error(error)})"


class BatchNormWatch:
    """Tells which BatchNorm layers have run since it was built. Each counts its calls, even when compiled.

    In training mode such a layer is known to couple the samples, which needs no check. One that keeps no
    running statistics has no count, and is presumed to run.
    """

    def __init__(self, norms: Sequence[nn.Module]) -> None:
        self._before = {norm: _mark(norm) for norm in norms}

    def have_run(self) -> list[nn.Module]:
        return [norm for norm, before in self._before.items() if _mark(norm) != before]


def _describe_batch_norm(norm: nn.Module, model_index: ModelIndex) -> str:
    way_out = "Put it in eval mode, or use GroupNorm or LayerNorm."
    if norm.momentum is None:  # Weight averaging's last pass, whose whole purpose is those statistics.
        way_out = "Collect its statistics on a device with room for the whole batch."
    return (
        f"BatchNorm (the {type(norm).__name__} layer {model_index.path_of(norm)!r}) is in training mode, "
        f"and takes its statistics from each micro-batch instead of the whole batch. {way_out}"
    )


def _counts_its_calls(norm: nn.Module) -> bool:
    counter = norm._buffers.get("num_batches_tracked")
    is_counting = norm.training and bool(norm.track_running_stats)
    return is_counting and counter is not None and not counter.is_inference()


def _mark(norm: nn.Module) -> tuple[int, int]:
    counter = norm._buffers["num_batches_tracked"]
    assert counter is not None
    return id(counter), counter._version
