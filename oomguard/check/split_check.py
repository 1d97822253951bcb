"""Check that one cut of a training batch gives the gradients of the whole batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from oomguard.check.comparison import HALF, distance
from oomguard.check.cuts import can_shuffle, shuffles
from oomguard.check.findings import ON_ANOTHER_RANK, CheckFacts, Finding
from oomguard.check.passes import CheckedStep, Passes, PassResult
from oomguard.check.repeatable import QUANTILES, repeatable
from oomguard.check.room import (
    NO_ROOM,
    HostMeter,
    RowChoices,
    activations_dropped,
    host_has_room,
    obstacle_of,
)
from oomguard.context import Attempter, Span
from oomguard.loss.graph import LossSummary
from oomguard.loss.terms import WeightingRules, Weights
from oomguard.loss.weights import given_weights
from oomguard.remedies import RemedyFailed

# How many sets of rows to compare, while some term of the loss is 0 on them.
_MAX_ROW_SETS = 4

SILENT_TERM = "it could not compare every term of the loss"
_NOT_FINITE = "the loss was not finite on a few rows"
_ONLY_SOME_CUTS = "an uneven cut changed the gradients ({}), and half precision may hide that in the real one"
_FINER_THAN_THE_CUT = "the step takes its rows in groups, and two micro-batches did not fit together"


class CheckTask(NamedTuple):
    """What is to be checked.

    Attributes:
        spans: The rows of each micro-batch.
        example: The loss of a real micro-batch, as it ran in training.
        rules: How the terms of that loss add up, if an earlier check has found that.
        required: The terms that must be compared, even if they are 0 under constant random numbers.
        is_repeat: The same case has passed before, so that agreeing terms are enough.
        only_learns: Splitting is known to change the result, and only the rules are needed.
    """

    spans: Sequence[Span]
    example: LossSummary
    rules: WeightingRules | None
    required: frozenset[int]
    is_repeat: bool
    only_learns: bool


class CheckVerdict(NamedTuple):
    """What a check has found. `carried` names the attributes in which a call leaves a state for the next."""

    finding: Finding
    rules: WeightingRules | None
    rows_are_ordered: bool
    carried: set[str]
    facts: CheckFacts


class _Comparison(NamedTuple):
    """Some rows together, and the same rows apart."""

    spans: Sequence[Span]
    together: PassResult
    apart: PassResult
    weights: Weights
    finding: Finding
    is_half_precision: bool


class SplitCheck:
    """Runs the same rows together and apart, in up to three phases. Each try is an attempt, and may not fit.

    1. Terms: the whole batch, with its activations dropped, against the real micro-batches. Two tries.
    2. Gradients: two real micro-batches, or the most rows that fit. Each try settles it, uses up one of the
       `RowChoices`, or makes a change that is made only once or `_MAX_ROW_SETS` times.
    3. Order: whether the rows can be shuffled, after unrelated gradients or rejected pieces. One try.

    Ranks in lockstep must run the same passes, so whatever decides on a pass goes through a vote.
    """

    def __init__(self, step: CheckedStep, task: CheckTask, facts: CheckFacts, attempt: Attempter) -> None:
        self._step, self._task, self._attempt, self._on_any_rank = step, task, attempt, step.context.ranks.any
        self._rules, self._facts = task.rules, replace(facts)
        self._choices = RowChoices(step, task.spans, task.is_repeat and not facts.two_micro_batches_fit)
        self._autocast_was_off = self._own_precision = self._rows_are_ordered = False
        self._host: HostMeter | None = None
        self._carried: set[str] = set()
        self._terms: _Comparison | None = None
        self._terms_compared: set[int] = set()  # Those whose gradients have agreed.
        self._row_sets = 0

    def run(self) -> CheckVerdict:
        if not self._task.is_repeat or self._facts.whole_batch_runs:
            self._compare_terms()
        finding = self._conclude(Finding("agrees") if self._terms_are_enough() else self._compare_gradients())
        return CheckVerdict(finding, self._rules, self._rows_are_ordered, self._carried, self._facts)

    # Phase 1.

    def _compare_terms(self) -> None:
        self._facts.whole_batch_runs = False
        while (result := self._attempt(self._run_whole_batch)) is not None:
            if isinstance(result, Exception):
                if obstacle_of(result) == NO_ROOM or not self._turn_to_own_precision():
                    return
            else:
                self._terms, self._facts.whole_batch_runs = result, True
                if not self._needs_own_precision(result):
                    return

    def _run_whole_batch(self) -> _Comparison | None:
        spans = self._task.spans
        if not self._host_has_room(peaks=len(spans)):
            return None
        with self._passes(None) as passes:
            together = passes.together(_union(spans))
            self._carried |= passes.look_for_carried_state(_union(spans))
            apart = passes.apart(spans)
            return self._judge(passes, spans, together, apart, self._learn(passes, spans, together, apart))

    def _terms_are_enough(self) -> bool:
        """In half precision they are not, since a wrong weight hardly shows in the loss."""
        if self._terms is None:
            return False
        is_repeat = self._task.is_repeat and not self._on_any_rank(self._terms.is_half_precision)
        return self._task.only_learns or (is_repeat and self._terms.finding.result in ("agrees", "not run"))

    # Phase 2.

    def _compare_gradients(self) -> Finding:
        start, obstacle, uneven_gap = self._busiest_row(), NO_ROOM, ""
        while self._choices.left:
            choices, result = self._choices, self._attempt(partial(self._run_chosen_rows, start))
            if result is None:
                choices.drop()
            elif isinstance(result, Exception) or self._is_not_finite(result):
                why = obstacle_of(result) if isinstance(result, Exception) else _NOT_FINITE
                obstacle = obstacle if why == NO_ROOM else why
                self._choose_after(why)
            elif self._needs_own_precision(result):
                continue
            elif (
                result.finding.result == "differs" and choices.is_uneven and not result.finding.has_done_harm
            ):
                choices.cut_evenly()  # The third piece may have parted a pair that the real cut keeps.
                uneven_gap = result.finding.size or "on another rank"
            elif result.finding.result in ("differs", "unclear"):
                return self._explain_difference(result)
            elif uneven_gap and self._on_any_rank(result.is_half_precision):
                return Finding("unclear", _ONLY_SOME_CUTS.format(uneven_gap), for_any_cut=False)
            elif self._has_compared_every_term(result):
                return replace(result.finding, for_any_cut=math.gcd(*(b - a for a, b in result.spans)) == 1)
            elif self._row_sets == _MAX_ROW_SETS:
                return Finding("not run", result.finding.reason or SILENT_TERM)
            else:
                start = result.spans[-1][1] % self._task.spans[-1][1]
        return self._explain_obstacle(obstacle)

    def _busiest_row(self) -> int:
        """Where the two micro-batches begin that give the most terms a value."""
        if self._terms is None:
            return 0
        terms = [
            len(a.terms_with_values() | b.terms_with_values())
            for a, b in pairwise(self._terms.apart.summaries)
        ]
        return self._task.spans[terms.index(max(terms))][0]

    def _run_chosen_rows(self, start: int) -> _Comparison | None:
        choice = self._choices.left[0]
        if choice.rows is None and not self._host_has_room(totals=2):
            return None
        spans = self._choices.pieces(start)
        with self._passes(self._levels(choice.saves_memory)) as passes:
            together = passes.together(_union(spans))
            if self._terms is None:
                self._carried |= passes.look_for_carried_state(_union(spans))
            comparison = self._judge(passes, spans, together, *self._run_pieces(passes, spans, together))
        self._facts.two_micro_batches_fit = choice.rows is None
        return comparison

    def _run_pieces(
        self, passes: Passes, spans: Sequence[Span], together: PassResult
    ) -> tuple[PassResult, Weights]:
        """One after the other, as in training. They run again if their expected weights prove wrong."""
        weights = given_weights(self._step.context.options.weighting, self._step.batch, spans)
        if weights is None:
            (whole,) = together.summaries
            known = (
                self._rules if self._rules and self._rules.covers(whole) else WeightingRules.presumed(whole)
            )
            apart = passes.apart(spans, lambda _, piece: known.shares(piece, whole))
            weights = self._learn(passes, spans, together, apart)
            expected = [known.shares(piece, whole) for piece in apart.summaries]
            if not self._on_any_rank(not weights.are_close_to(expected)):
                return apart, weights
        of_parts = weights.of_parts
        return passes.apart(spans, lambda index, _: of_parts[index]), weights

    def _is_not_finite(self, result: _Comparison) -> bool:
        """Pieces smaller than the real ones may give NaN, as a mean over the pairs of one row does."""
        are_smaller = self._choices.is_uneven or self._choices.left[0].rows is not None
        return (
            result.finding.result == "differs"
            and are_smaller
            and self._on_any_rank(not math.isfinite(result.apart.totals(result.weights).loss))
        )

    def _choose_after(self, obstacle: str) -> None:
        is_error = obstacle != NO_ROOM
        if is_error and self._choices.is_uneven:
            self._choices.cut_evenly()
        elif not ((is_error or len(self._choices.left) == 1) and self._turn_to_own_precision()):
            self._choices.drop()

    def _has_compared_every_term(self, result: _Comparison) -> bool:
        """Agreement counts only for the terms that these rows have given a value. Other rows may do more."""
        summary = result.apart.comparable(result.together)
        values = [abs(value) for gradient in result.together.gradients for value in gradient]
        if result.finding.result == "agrees" and all(map(math.isfinite, values)):
            # A loss can be 0 and have a gradient, as a policy's does on its first pass.
            self._terms_compared |= (
                {0} if len(summary.terms) == 1 and any(values) else summary.terms_with_values()
            )
        if self._terms is not None and summary.signature:
            needed = self._terms.apart.comparable(self._terms.together).terms_with_values()
        else:
            needed = {index for index, term in enumerate(summary.terms) if term.coefficient} or {0}
        self._row_sets += 1
        # A batch may only seem to have no targets, under these random numbers.
        has_any = bool(self._terms_compared) or self._row_sets > 1
        is_complete = has_any and needed | self._task.required <= self._terms_compared
        return not self._on_any_rank(not is_complete) or self._task.only_learns

    # Phase 3.

    def _explain_difference(self, result: _Comparison) -> Finding:
        finding = result.finding
        may_be_order = finding.result == "differs" and not finding.has_done_harm and not self._carried
        if may_be_order and can_shuffle(self._step.context) and result.together.is_unrelated_to(result.apart):
            return self._test_order(_union(result.spans), self._choices.left[0].saves_memory, finding)
        return finding

    def _explain_obstacle(self, obstacle: str) -> Finding:
        """A step that rejects smaller pieces may well take its rows in groups, which the cut may part."""
        finding, first = Finding("not run", obstacle, for_any_cut=obstacle == NO_ROOM), self._task.spans[0]
        if obstacle != NO_ROOM and can_shuffle(self._step.context) and first[1] > 1:
            return self._test_order(first, self._step.context.planner.has_failed, finding)
        return finding

    def _test_order(self, span: Span, saves_memory: bool, finding: Finding) -> Finding:
        """Returns `finding`, unless the order of the rows shows that the real cut may be sound."""
        result = self._attempt(partial(self._run_shuffled, span, saves_memory))
        if isinstance(result, Exception):
            return finding
        gradients_follow, loss_follows = result
        # A loss that follows the order, and yet adds up over the real cut, shows that the cut keeps it.
        cut_keeps_it = loss_follows and self._terms is not None and self._terms.finding == Finding("agrees")
        self._rows_are_ordered = gradients_follow and not cut_keeps_it
        if gradients_follow and cut_keeps_it and not self._facts.two_micro_batches_fit:
            return Finding("not run", _FINER_THAN_THE_CUT, for_any_cut=False)
        return finding

    def _run_shuffled(self, span: Span, saves_memory: bool) -> tuple[bool, bool]:
        """Whether the gradients change with the order of these rows, and whether the loss does."""
        step = self._step
        with self._passes(self._levels(saves_memory)) as passes:
            before = step.transaction.random_state()
            orders = shuffles(step.batch, step.context, span)
            first, *others = (passes.run([(data, span[1] - span[0])]) for data in orders)
        # These would change the gradients too.
        is_random = passes.mode.still_random or before.python_has_drawn()
        varies = is_random or step.transaction.attributes.numbers_on_the_model()
        gap = min(distance([first.summaries[0].loss], [other.summaries[0].loss]) for other in others)
        return not varies and all(map(first.is_unrelated_to, others)), gap > 100 * passes.mode.tolerance.loss

    # All phases.

    def _conclude(self, finding: Finding) -> Finding:
        """Combine the finding on the gradients with that on the terms, and with those of the other ranks."""
        terms = self._terms.finding if self._terms else Finding("agrees")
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

    def _judge(
        self, passes: Passes, spans: Sequence[Span], together: PassResult, apart: PassResult, weights: Weights
    ) -> _Comparison:
        """The finding is the same on all ranks, if it is that something differs or is unclear."""
        self._facts.pairs_rows |= passes.mode.permuted >= {
            one.rows for one in (*together.summaries, *apart.summaries)
        }
        finding = (
            Finding("agrees")
            if self._task.only_learns
            else passes.judge(_union(spans), together, apart, weights)
        )
        for result in ("differs", "unclear"):
            if self._on_any_rank(finding.result == result):
                finding = finding if finding.result == result else ON_ANOTHER_RANK[result]
                break
        return _Comparison(spans, together, apart, weights, finding, passes.mode.tolerance is HALF)

    def _learn(
        self, passes: Passes, spans: Sequence[Span], together: PassResult, apart: PassResult
    ) -> Weights:
        """Learn how the terms add up, and return the weights of these pieces."""
        if (
            given := given_weights(self._step.context.options.weighting, self._step.batch, spans)
        ) is not None:
            return given
        rules = WeightingRules.inferred(
            together.summaries[0], apart.summaries, passes.mode.tolerance.loss, self._rules
        )
        if self._rules is None or rules.covers(self._task.example):
            self._rules = rules
        return rules.weights(apart.summaries)

    def _levels(self, saves_memory: bool) -> Mapping[str, int]:
        return self._step.context.planner.highest_exact_levels(self._step.request) if saves_memory else {}

    @contextmanager
    def _passes(self, levels: Mapping[str, int] | None) -> Iterator[Passes]:
        """Passes with gradients and the remedies at these levels. For None, forward passes alone."""
        context, quantile = self._step.context, QUANTILES[self._row_sets % len(QUANTILES)]
        with repeatable(
            context.model_index, self._step.request.device, quantile, self._own_precision
        ) as mode:
            try:
                with activations_dropped() if levels is None else context.planner.around_attempt(levels):
                    yield Passes(self._step, mode, with_gradients=levels is not None)
            except RemedyFailed as failure:
                if failure.torn:
                    raise
                raise RuntimeError(failure.reason) from None  # It only means that this comparison cannot run.
            finally:
                self._autocast_was_off |= mode.autocast_was_off

    def _turn_to_own_precision(self) -> bool:
        """Some kernels take only half precision, which also needs less room. False if it is in use."""
        if self._own_precision or not self._on_any_rank(self._autocast_was_off):
            return False
        self._own_precision, self._choices = True, RowChoices(self._step, self._task.spans, False)
        return True

    def _needs_own_precision(self, result: _Comparison) -> bool:
        """Without autocast, a step may build another loss than the one that it trains on."""
        is_covered = (
            result.together.summaries[0].is_empty
            or self._rules is None
            or self._rules.covers(self._task.example)
        )
        if self._on_any_rank(not is_covered) and self._turn_to_own_precision():
            self._rules = None
            return True
        return False

    def _host_has_room(self, peaks: int = 0, totals: int = 0) -> bool:
        """For a pass on a CPU that needs so many times one micro-batch's peak or total memory."""
        if self._step.request.device.type != "cpu":
            return True
        if self._on_any_rank(self._host is None):
            self._host = HostMeter()
            with self._passes(None) as passes, self._host:
                passes.together(self._task.spans[0])
        assert self._host is not None
        estimate = peaks * self._host.peak + totals * self._host.total
        return not self._on_any_rank(not host_has_room(estimate, self._step.context.options))


def _union(spans: Sequence[Span]) -> Span:
    return spans[0][0], spans[-1][1]
