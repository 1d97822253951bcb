"""Check that one cut of a training batch gives the gradients of the whole batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from oomguard.check.cuts import can_shuffle, shuffles
from oomguard.check.findings import AGREES, ON_ANOTHER_RANK, CheckFacts, Finding
from oomguard.check.passes import CheckedStep, Passes, PassResult
from oomguard.check.room import NO_ROOM, HostMeter, RowChoices, activations_dropped, obstacle_of
from oomguard.comparing.differences import HALF
from oomguard.comparing.repeatable import QUANTILES, CheckPrecision
from oomguard.context import Attempter, Span
from oomguard.loss.graph import LossSummary
from oomguard.loss.terms import WeightingRules, Weights
from oomguard.loss.weights import given_weights, whole_loss
from oomguard.remedies import RemedyFailed

_MAX_ROW_SETS = 4  # How many sets of rows to compare, while some term of the loss is 0 on them.

SILENT_TERM = "it could not compare every term of the loss"
_NOT_FINITE = "the loss was not finite on a few rows"
_ONLY_SOME_CUTS = "an uneven cut changed the gradients ({}), and half precision may hide that in the real one"
_RANKS_ITS_ROWS = "the loss sorts its samples, so that one batch may agree by chance and the next one differ"
_FINER_THAN_THE_CUT = "the step takes its rows in groups, and two micro-batches did not fit together"


class CheckTask(NamedTuple):
    """The cut and the loss that a split check is asked to examine."""

    spans: Sequence[Span]  # The rows of each micro-batch.
    example: LossSummary  # The loss of a real micro-batch, as it ran in training.
    rules: WeightingRules | None  # How its terms add up, if an earlier check has found that out.
    required: frozenset[int]  # Terms that must be compared, even if constant random numbers make them 0.
    is_repeat: bool  # The same case has passed before, so it is enough if the terms agree.
    only_learns: bool  # Splitting is known to change the result, and only the rules are needed.


class CheckResult(NamedTuple):
    """All that a split check has found."""

    finding: Finding
    rules: WeightingRules | None
    rows_are_ordered: bool
    carried: set[str]  # The attributes in which one call of the step leaves a state for the next.
    facts: CheckFacts


class _Comparison(NamedTuple):
    """The results of running some rows together and apart, in the pieces `spans`."""

    spans: Sequence[Span]
    together: PassResult
    apart: PassResult
    weights: Weights
    finding: Finding
    is_half_precision: bool


class SplitCheck:
    """Runs the same rows together and apart, in up to three phases. Each try is an attempt, and may not fit.

    1. Terms: the whole batch, with its activations dropped, against the real micro-batches. Two tries.
    2. Gradients: two real micro-batches, or the most rows that fit. Each try ends the phase, uses up one of
       the `RowChoices` or `_MAX_ROW_SETS`, or allows autocast, which happens once.
    3. Order: whether shuffling the rows changes the gradients, if phase 2 suggests that. One try.

    Under FSDP2 all ranks must run the same passes, so they vote on whatever decides the next pass.
    """

    def __init__(self, step: CheckedStep, task: CheckTask, facts: CheckFacts, attempt: Attempter) -> None:
        self._step, self._task, self._attempt, self._on_any_rank = step, task, attempt, step.context.ranks.any
        self._rules, self._facts = task.rules, replace(facts)
        self._choices = RowChoices(step, task.spans, task.is_repeat and not facts.two_micro_batches_fit)
        self._precision = CheckPrecision(step.context.model_index, step.request.device, self._on_any_rank)
        self._host: HostMeter | None = None
        self._carried: set[str] = set()
        self._terms: _Comparison | None = None  # The result of phase 1.
        self._terms_compared: set[int] = set()  # The terms whose gradients have agreed.
        self._row_sets, self._rows_are_ordered = 0, False
        self._can_shuffle = can_shuffle(step.context, step.batch)

    def run(self) -> CheckResult:
        is_settled = (not self._task.is_repeat or self._facts.whole_batch_runs) and self._compare_terms()
        finding = self._conclude(AGREES if is_settled else self._compare_gradients())
        return CheckResult(finding, self._rules, self._rows_are_ordered, self._carried, self._facts)

    # Phase 1: terms.

    def _compare_terms(self) -> bool:
        """Returns whether that is enough, so that the gradients need no comparison."""
        result = self._attempt(self._run_whole_batch)
        self._facts.whole_batch_runs = isinstance(result, _Comparison)
        if not isinstance(result, _Comparison):
            is_error = result is not None and obstacle_of(result) != NO_ROOM
            return is_error and self._allow_autocast() and self._compare_terms()
        self._terms = result
        if self._needs_autocast(result):
            return self._compare_terms()
        # In half precision, a wrong weight hardly shows in the loss.
        is_enough = self._task.is_repeat and not self._on_any_rank(result.is_half_precision)
        return self._task.only_learns or (is_enough and result.finding.result in ("agrees", "not run"))

    def _run_whole_batch(self) -> _Comparison | None:
        spans = self._task.spans
        return self._compare(spans, gradients=False) if self._host_has_room(peaks=len(spans)) else None

    # Phase 2: gradients.

    def _compare_gradients(self) -> Finding:
        start, obstacle, uneven_gap = self._busiest_row(), NO_ROOM, ""
        while self._choices.left:
            result = self._attempt(partial(self._run_chosen_rows, start))
            if result is None:
                self._choices.drop()
            elif isinstance(result, Exception):
                obstacle = self._go_on_after(obstacle_of(result)) or obstacle
            elif self._needs_autocast(result):
                continue
            elif (finding := result.finding).result == "differs":
                if self._small_pieces_gave_nan(result):
                    obstacle = self._go_on_after(_NOT_FINITE) or obstacle
                elif self._choices.is_uneven and not finding.has_done_harm:
                    self._choices.cut_evenly()  # The third piece may have cut a pair that the real cut keeps.
                    uneven_gap = finding.size or "on another rank"
                else:
                    return self._explain_difference(result)
            elif finding.result == "unclear":
                return finding
            elif uneven_gap and self._on_any_rank(result.is_half_precision):
                return Finding("unclear", _ONLY_SOME_CUTS.format(uneven_gap), for_any_cut=False)
            elif self._has_compared_every_term(result):
                return replace(finding, for_any_cut=math.gcd(*(b - a for a, b in result.spans)) == 1)
            elif self._row_sets == _MAX_ROW_SETS:
                return Finding("not run", finding.reason or SILENT_TERM)
            else:
                start = result.spans[-1][1] % self._task.spans[-1][1]
        return self._explain_obstacle(obstacle)

    def _busiest_row(self) -> int:
        """The first row of the two neighbouring micro-batches that give the most terms a value."""
        pairs = pairwise(self._terms.apart.summaries if self._terms else [])
        terms = [len(a.terms_with_values() | b.terms_with_values()) for a, b in pairs]
        return self._task.spans[terms.index(max(terms))][0] if terms else 0

    def _run_chosen_rows(self, start: int) -> _Comparison | None:
        choice = self._choices.left[0]
        if choice.rows is None and not self._host_has_room(totals=2):
            return None
        comparison = self._compare(self._choices.pieces(start), levels=choice.levels)
        self._facts.two_micro_batches_fit = choice.rows is None
        return comparison

    def _small_pieces_gave_nan(self, result: _Comparison) -> bool:
        """A mean over the pairs of one row is NaN, say, which proves nothing about larger micro-batches."""
        are_smaller = self._choices.is_uneven or self._choices.left[0].rows is not None
        loss = whole_loss(result.apart.summaries, result.weights)
        return are_smaller and self._on_any_rank(not math.isfinite(loss))

    def _go_on_after(self, obstacle: str) -> str | None:
        """Choose the next try. Returns the obstacle, unless it was only a lack of memory."""
        is_error = obstacle != NO_ROOM
        if is_error and self._choices.is_uneven:
            self._choices.cut_evenly()
        elif not ((is_error or len(self._choices.left) == 1) and self._allow_autocast()):
            self._choices.drop()
        return obstacle if is_error else None

    def _has_compared_every_term(self, result: _Comparison) -> bool:
        """Count one more set of rows. Its agreement holds only for the terms that it has given a value."""
        summary = result.apart.comparable(result.together)
        values = [abs(value) for gradient in result.together.gradients for value in gradient]
        if result.finding.result == "agrees" and all(map(math.isfinite, values)):
            # A loss can be 0 and have a gradient, as a policy's does on its first pass.
            is_single = len(summary.terms) == 1 and any(values)
            self._terms_compared |= {0} if is_single else summary.terms_with_values()
        if self._terms is not None and summary.signature:
            needed = self._terms.apart.comparable(self._terms.together).terms_with_values()
        else:
            needed = {index for index, term in enumerate(summary.terms) if term.coefficient} or {0}
        self._row_sets += 1
        # A batch may only seem to have no targets, under these random numbers.
        has_any = bool(self._terms_compared) or self._row_sets > 1
        is_complete = has_any and needed | self._task.required <= self._terms_compared
        return not self._on_any_rank(not is_complete) or self._task.only_learns

    # Phase 3: order.

    def _explain_difference(self, result: _Comparison) -> Finding:
        """Gradients that are nothing alike may come from a cut between rows that belong together."""
        may_be_order = not (result.finding.has_done_harm or self._carried) and self._can_shuffle
        if may_be_order and result.together.is_unrelated_to(result.apart):
            return self._test_order(_union(result.spans), self._choices.left[0].levels, result.finding)
        return result.finding

    def _explain_obstacle(self, obstacle: str) -> Finding:
        """A step that rejects small pieces may take its rows in groups, which the real cut may break up."""
        finding, first = Finding("not run", obstacle, for_any_cut=obstacle == NO_ROOM), self._task.spans[0]
        if obstacle != NO_ROOM and self._can_shuffle and first[1] > 1:
            aids = self._choices.aids if self._step.context.planner.has_failed else []
            return self._test_order(first, next(iter(aids), {}), finding)
        return finding

    def _test_order(self, span: Span, levels: Mapping[str, int], finding: Finding) -> Finding:
        """Returns `finding`, unless shuffling the rows shows that the real cut may be sound."""

        def run_shuffled() -> tuple[bool, bool]:
            with self._passes(levels=levels) as passes:
                return passes.effects_of_order(shuffles(self._step.batch, self._step.context, span), span)

        if isinstance(result := self._attempt(run_shuffled), Exception):
            return finding
        gradients_follow, loss_follows = result
        # If the loss depends on the order, and yet adds up over the real cut, that cut keeps the order.
        cut_keeps_it = loss_follows and self._terms is not None and self._terms.finding == AGREES
        self._rows_are_ordered = gradients_follow and not cut_keeps_it
        if gradients_follow and cut_keeps_it and not self._facts.two_micro_batches_fit:
            return Finding("not run", _FINER_THAN_THE_CUT, for_any_cut=False)
        return finding

    # All phases.

    def _conclude(self, finding: Finding) -> Finding:
        """Combine the finding on the gradients with that on the terms, and with those of the other ranks."""
        terms = self._terms.finding if self._terms else AGREES
        if terms.result == "differs":  # The real cut shows the cause best.
            has_done_harm = finding.has_done_harm or terms.has_done_harm
            finding = replace(terms, size=finding.size or terms.size, has_done_harm=has_done_harm)
        elif terms.result == "unclear" and finding.result != "differs":
            finding = terms
        if self._rules and self._rules.signature and self._row_sets and finding.result == "agrees":
            silent = frozenset(range(len(self._rules.rules))) - self._terms_compared
            self._rules = replace(self._rules, unchecked=frozenset() if self._task.only_learns else silent)
        if self._on_any_rank(finding.result == "not run") and finding.result == "agrees":
            finding = ON_ANOTHER_RANK["not run"]
        return replace(finding, for_any_cut=not self._on_any_rank(not finding.for_any_cut))

    def _compare(
        self, spans: Sequence[Span], gradients: bool = True, levels: Mapping[str, int] | None = None
    ) -> _Comparison:
        """Run these rows together and apart. If any rank finds "differs" or "unclear", all do."""
        span = _union(spans)
        with self._passes(gradients, levels) as passes:
            together = passes.run([span])
            if not gradients or self._terms is None:
                self._carried |= passes.look_for_carried_state(span)
            apart, weights = self._run_apart(passes, spans, together.summaries[0])
            self._facts.pairs_rows |= passes.mode.permuted >= {b - a for a, b in (span, *spans)}
            finding = AGREES if self._task.only_learns else passes.judge(span, together, apart, weights)
            if finding.result == "agrees" and not self._task.only_learns and passes.ranks_its_rows():
                finding = Finding("unclear", _RANKS_ITS_ROWS)
        for result in ("differs", "unclear"):
            if self._on_any_rank(finding.result == result):
                finding = finding if finding.result == result else ON_ANOTHER_RANK[result]
                break
        return _Comparison(spans, together, apart, weights, finding, passes.mode.tolerance is HALF)

    def _run_apart(
        self, passes: Passes, spans: Sequence[Span], whole: LossSummary
    ) -> tuple[PassResult, Weights]:
        """Run the pieces in turn, and learn their weights. They run again if they were weighted wrongly."""
        step, known = self._step, self._rules
        weights = given_weights(step.context.options.weighting, step.batch, spans)
        if weights is None:
            guess = known if known and known.covers(whole) else WeightingRules.presumed(whole)
            apart = passes.run(spans, lambda _, piece: guess.shares(piece, whole))
            rules = WeightingRules.inferred(whole, apart.summaries, passes.mode.tolerance.loss, known)
            if known is None or rules.covers(self._task.example):
                self._rules = rules
            weights = rules.weights(apart.summaries)
            used = (guess.shares(piece, whole) for piece in apart.summaries)
            if not passes.with_gradients or not self._on_any_rank(not weights.are_close_to(used)):
                return apart, weights
        return passes.run(spans, lambda index, _: weights.of_micro_batches[index]), weights

    @contextmanager
    def _passes(self, gradients: bool = True, levels: Mapping[str, int] | None = None) -> Iterator[Passes]:
        """`levels` turns exact remedies on. Without `gradients`, no activations are kept."""
        step = self._step
        with self._precision.repeatable(QUANTILES[self._row_sets % len(QUANTILES)]) as mode:
            try:
                with self._step.remedies_on(levels or {}) if gradients else activations_dropped():
                    yield Passes(step, mode, gradients)
            except RemedyFailed as failure:
                if failure.torn:
                    raise
                raise RuntimeError(failure.reason) from None  # It only means that this comparison cannot run.

    def _allow_autocast(self) -> bool:
        """Begin the choices of rows again with autocast. False if that would change nothing."""
        if is_change := self._precision.allow_autocast():
            self._choices = RowChoices(self._step, self._task.spans, False)
        return is_change

    def _needs_autocast(self, result: _Comparison) -> bool:
        """Without autocast, a step may build another loss than the one that it trains on."""
        is_alike = self._rules is None or self._rules.covers(self._task.example)
        is_empty = result.together.summaries[0].is_empty
        if self._on_any_rank(not is_alike and not is_empty) and self._allow_autocast():
            self._rules = None
            return True
        return False

    def _host_has_room(self, peaks: int = 0, totals: int = 0) -> bool:
        """Whether a CPU has room for so many times the peak or the total memory of one micro-batch."""
        if self._step.request.device.type != "cpu":
            return True
        if self._on_any_rank(self._host is None):
            self._host = HostMeter()
            with self._passes(gradients=False) as passes, self._host:
                passes.run(self._task.spans[:1])
        assert self._host is not None
        return not self._on_any_rank(not self._host.has_room(self._step.context.options, peaks, totals))


def _union(spans: Sequence[Span]) -> Span:
    return spans[0][0], spans[-1][1]
