"""Check one cut of a training batch, in phases. Each takes an attempt of its own, since it may not fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import pairwise

from oomguard.check.comparison import HALF, distance
from oomguard.check.findings import ON_ANOTHER_RANK, Finding
from oomguard.check.order import can_shuffle, shuffles
from oomguard.check.passes import CheckedStep, Passes, Run
from oomguard.check.repeatable import QUANTILES, repeatable
from oomguard.check.room import HostMeter, activations_dropped, host_has_room
from oomguard.check.trials import NO_ROOM, Span, Trial, Trials, obstacle_of
from oomguard.loss.graph import LossSummary
from oomguard.loss.terms import WeightingRules, Weights
from oomguard.remedies import CannotCheckpoint

# How many sets of rows to compare, while some term of the loss is 0 on them.
_MAX_TAKES = 4

SILENT_TERM = "it could not compare every term of the loss"
_NOT_FINITE = "the loss was not finite on a few rows"
_ONLY_SOME_CUTS = "an uneven cut changed the gradients ({}), and half precision may hide that in the real one"
_FINER_THAN_THE_CUT = "the step takes its rows in groups, and two micro-batches did not fit together"


class SplitCheck:
    """Call `run_phase` until there is a `finding`, and `failed` whenever a phase raises an error.

    1. Terms: the whole batch, with its activations dropped, against the real parts.
    2. Gradients: two real parts, or the most rows that fit, together against apart.
    3. Order: whether the rows can be shuffled, if those gradients were unrelated or the pieces rejected.

    Ranks in lockstep must run the same passes, so whatever decides on a pass goes through a vote.

    Args:
        spans: The rows of each part.
        lead: The loss of a real part, as it ran in training.
        required: Terms that must be compared, even if they are 0 under constant random numbers.
        is_repeat: This situation has passed before, so that agreeing terms are enough.
        only_learns: Splitting is known to change the result, and only the recipe is needed.

    Attributes:
        recipe: How the terms of the loss add up, unless the user has given a `weighting`.
        rows_are_ordered: The result of the third phase.
    """

    def __init__(
        self,
        step: CheckedStep,
        spans: Sequence[Span],
        lead: LossSummary,
        loss_rules: WeightingRules | None,
        required: frozenset[int],
        is_repeat: bool,
        only_learns: bool,
    ) -> None:
        self.finding: Finding | None = None
        self.loss_rules, self.only_learns, self.rows_are_ordered = loss_rules, only_learns, False
        self._spans, self._lead, self._required, self._is_repeat = spans, lead, required, is_repeat
        # A repeat does not try again what did not fit. Not a bound method, which would make a cycle.
        self._phase: Callable[[SplitCheck, CheckedStep], None] = SplitCheck._compare_terms
        if is_repeat and not step.findings.whole_batch_runs:
            self._phase = SplitCheck._compare_gradients
        self._trials = Trials(step.context, spans, is_repeat and not step.findings.two_parts_fit)
        self._failures: list[str] = []  # The obstacles that are not yet acted on.
        self._obstacle = NO_ROOM
        self._autocast_was_off = self._own_precision = False
        self._host: HostMeter | None = None
        # What the phases have found so far.
        self._terms: Finding | None = None
        self._gradients: Finding | None = None
        self._uneven_gap = ""
        self._terms_in_batch: set[int] | None = None  # Those that are not 0.
        self._terms_compared: set[int] = set()
        self._takes = 0
        self._last_rows: Span = spans[0]

    def run_phase(self, step: CheckedStep) -> None:
        while self._failures and self.finding is None:  # Not in `failed`, where the ranks cannot vote.
            self._go_on_after(self._failures[0], step)
            del self._failures[0]
        if self.finding is None:
            self._phase(self, step)

    def failed(self, error: Exception) -> None:
        self._failures.append(obstacle_of(error))

    def _compare_terms(self, step: CheckedStep) -> None:
        step.findings.whole_batch_runs = False
        everything = (0, self._spans[-1][1])
        if not self._host_has_room(step, lambda part: part.peak * len(self._spans)):
            self._phase = SplitCheck._compare_gradients
            return
        with self._passes(step, with_gradients=False) as passes:
            whole = passes.together(everything)
            passes.look_for_carried_state(everything)
            parts = passes.apart(self._spans)
            weights = self._learn(step, passes, self._spans, whole, parts)
            self._terms = self._judge(step, passes, everything, whole, parts, weights)
        step.findings.whole_batch_runs = True
        self._terms_in_batch = parts.comparable(whole).terms_with_values()
        if self._must_try_own_precision(step, whole):
            return
        self._phase = SplitCheck._compare_gradients
        # In half precision, a wrong weight hardly shows in the loss.
        is_enough = self._is_repeat and not step.context.ranks.any(passes.mode.tolerance is HALF)
        if self.only_learns or (is_enough and self._terms.result in ("agrees", "not run")):
            self._finish(step, Finding("agrees"))
        else:
            pairs = [len(a.terms_with_values() | b.terms_with_values()) for a, b in pairwise(parts.summaries)]
            self._trials.start = self._spans[pairs.index(max(pairs))][0]

    def _compare_gradients(self, step: CheckedStep) -> None:
        trials = self._trials
        while (
            trials.left
            and trials.left[0].rows is None
            and not self._host_has_room(step, lambda part: 2 * part.total)
        ):
            trials.drop()
        if not trials.left:
            self._run_out_of_trials(step)
            return
        spans = trials.pieces()
        self._last_rows = rows = (spans[0][0], spans[-1][1])
        with self._passes(step, with_gradients=True) as passes:
            whole = passes.together(rows)
            if self._terms is None:
                passes.look_for_carried_state(rows)
            pieces, weights = self._run_pieces(step, passes, spans, whole)
            finding = self._judge(step, passes, rows, whole, pieces, weights)
        step.findings.two_parts_fit = trials.left[0].rows is None
        if self._must_try_own_precision(step, whole):
            return
        if finding.result == "differs":
            self._after_difference(step, finding, whole, pieces, weights)
        elif finding.result == "unclear":
            self._finish(step, finding)
        elif self._uneven_gap and step.context.ranks.any(passes.mode.tolerance is HALF):
            self._finish(
                step, Finding("unclear", _ONLY_SOME_CUTS.format(self._uneven_gap), for_any_cut=False)
            )
        else:
            for_any_cut = math.gcd(*(stop - start for start, stop in spans)) == 1
            self._after_agreement(step, replace(finding, for_any_cut=for_any_cut), whole, pieces)

    def _test_order(self, step: CheckedStep) -> None:
        rows, snapshot = self._last_rows[1] - self._last_rows[0], step.snapshot
        with self._passes(step, with_gradients=True) as passes:
            before = snapshot.random_state()
            orders = shuffles(step.batch, step.context, self._last_rows)
            first, *others = (passes.run([(data, rows)]) for data in orders)
        # These would change the gradients too.
        varies = (
            passes.mode.still_random or before.host_has_drawn() or snapshot.attributes.numbers_on_the_model()
        )
        is_ordered = not varies and all(map(first.is_unrelated_to, others))
        # A loss that follows the order, and yet adds up over the real parts, shows that the cut keeps it.
        gap = min(distance([first.summaries[0].loss], [other.summaries[0].loss]) for other in others)
        if is_ordered and self._terms == Finding("agrees") and gap > 100 * passes.mode.tolerance.loss:
            is_ordered = False
            if not step.findings.two_parts_fit:
                self._gradients = Finding("not run", _FINER_THAN_THE_CUT, for_any_cut=False)
        self.rows_are_ordered = is_ordered
        self._finish(step, self._gradients)

    def _run_out_of_trials(self, step: CheckedStep) -> None:
        """A step that rejects smaller pieces may well take its rows in groups, which the cut may part."""
        self._gradients = Finding("not run", self._obstacle, for_any_cut=self._obstacle == NO_ROOM)
        self._last_rows, remedies = self._spans[0], step.context.remedies
        if self._obstacle != NO_ROOM and can_shuffle(step.context) and self._last_rows[1] > 1:
            self._trials.left = [Trial(self._last_rows[1], remedies.can_checkpoint and remedies.has_failed)]
            self._phase = SplitCheck._test_order
        else:
            self._finish(step, self._gradients)

    def _after_difference(
        self, step: CheckedStep, finding: Finding, whole: Run, pieces: Run, weights: Weights
    ) -> None:
        is_finer_than_the_cut = self._trials.is_uneven or self._trials.left[0].rows is not None
        if is_finer_than_the_cut and step.context.ranks.any(not math.isfinite(pieces.totals(weights).loss)):
            self._failures.append(_NOT_FINITE)  # As a mean over the pairs of a single row is.
        elif finding.has_done_harm:
            self._finish(step, finding)
        elif self._trials.is_uneven:  # That may have parted a pair, which the real cut keeps together.
            self._trials.is_uneven, self._uneven_gap = False, finding.size or "on another rank"
        elif can_shuffle(step.context) and not step.findings.coupling and whole.is_unrelated_to(pieces):
            self._gradients, self._phase = finding, SplitCheck._test_order
        else:
            self._finish(step, finding)

    def _after_agreement(self, step: CheckedStep, finding: Finding, whole: Run, pieces: Run) -> None:
        """Agreement counts only for the terms that these rows have given a value. Other rows may do more."""
        summary, values = pieces.comparable(whole), [abs(value) for one in whole.gradients for value in one]
        if finding.result == "agrees" and all(map(math.isfinite, values)):
            # A loss can be 0 and have a gradient, as a policy's does on its first pass.
            self._terms_compared |= (
                {0} if len(summary.terms) == 1 and any(values) else summary.terms_with_values()
            )
        needed = self._terms_in_batch
        if needed is None or not summary.signature:
            needed = {index for index, term in enumerate(summary.terms) if term.coefficient} or {0}
        needed, self._takes = needed | self._required, self._takes + 1
        # A batch may only seem to have no targets, under these random numbers.
        is_complete = needed <= self._terms_compared and (bool(self._terms_compared) or self._takes > 1)
        if not step.context.ranks.any(not is_complete) or self.only_learns:
            self._finish(step, finding)
        elif self._takes < _MAX_TAKES:
            self._trials.start = self._last_rows[1] % self._spans[-1][1]
        else:
            self._finish(step, Finding("not run", finding.reason or SILENT_TERM))

    def _go_on_after(self, obstacle: str, step: CheckedStep) -> None:
        """Choose what to try after a phase has failed."""
        is_error, is_trial = obstacle != NO_ROOM, self._phase is SplitCheck._compare_gradients
        if is_error and is_trial:
            self._obstacle = obstacle
        if self._phase is SplitCheck._test_order:
            self._finish(step, self._gradients)
        elif is_error and is_trial and self._trials.is_uneven:
            self._trials.is_uneven = False
        elif (is_error or (is_trial and len(self._trials.left) == 1)) and self._can_lower_precision(step):
            self._own_precision = True  # Some kernels take only half precision, which also needs less room.
            self._trials = Trials(step.context, self._spans, skips_two_parts=False)
        elif is_trial:
            self._trials.drop()
        else:
            self._phase = SplitCheck._compare_gradients

    def _finish(self, step: CheckedStep, gradients: Finding | None) -> None:
        assert gradients is not None
        finding, terms, ranks = gradients, self._terms, step.context.ranks
        if terms is not None and terms.result == "differs":  # The real cut shows the cause best.
            finding = replace(
                terms,
                size=finding.size or terms.size,
                has_done_harm=finding.has_done_harm or terms.has_done_harm,
            )
        elif terms is not None and terms.result == "unclear" and finding.result != "differs":
            finding = terms
        if self.loss_rules and self.loss_rules.signature and self._takes and finding.result == "agrees":
            silent = frozenset(range(len(self.loss_rules.rules))) - self._terms_compared
            self.loss_rules = replace(self.loss_rules, unchecked=frozenset() if self.only_learns else silent)
        if ranks.any(finding.result == "not run") and finding.result == "agrees":
            finding = ON_ANOTHER_RANK["not run"]
        self.finding = replace(finding, for_any_cut=not ranks.any(not finding.for_any_cut))

    def _judge(
        self, step: CheckedStep, passes: Passes, span: Span, whole: Run, pieces: Run, weights: Weights
    ) -> Finding:
        """The same result on all ranks, if it is that something differs or is unclear."""
        step.findings.pairs_rows |= passes.mode.permuted >= {
            one.rows for one in (*whole.summaries, *pieces.summaries)
        }
        finding = Finding("agrees") if self.only_learns else passes.judge(span, whole, pieces, weights)
        for result in ("differs", "unclear"):
            if step.context.ranks.any(finding.result == result):
                return finding if finding.result == result else ON_ANOTHER_RANK[result]
        return finding

    def _run_pieces(
        self, step: CheckedStep, passes: Passes, spans: Sequence[Span], whole: Run
    ) -> tuple[Run, Weights]:
        """One after the other, as in training. They run again if their expected weights prove wrong."""
        weights = step.given_weights(spans)
        if weights is None:
            (summary,) = whole.summaries
            known = (
                self.loss_rules
                if self.loss_rules and self.loss_rules.covers(summary)
                else WeightingRules.presumed(summary)
            )
            pieces = passes.apart(spans, lambda _, piece: known.shares(piece, summary))
            weights = self._learn(step, passes, spans, whole, pieces)
            expected = [known.shares(piece, summary) for piece in pieces.summaries]
            if not step.context.ranks.any(not weights.are_close_to(expected)):
                return pieces, weights
        of_parts = weights.of_parts
        return passes.apart(spans, lambda index, _: of_parts[index]), weights

    def _learn(
        self, step: CheckedStep, passes: Passes, spans: Sequence[Span], whole: Run, pieces: Run
    ) -> Weights:
        """Learn how the terms add up, and return the weights of these pieces."""
        if (given := step.given_weights(spans)) is not None:
            return given
        loss_rules = WeightingRules.inferred(
            whole.summaries[0], pieces.summaries, passes.mode.tolerance.loss, self.loss_rules
        )
        if self.loss_rules is None or loss_rules.covers(self._lead):
            self.loss_rules = loss_rules
        return loss_rules.weights(pieces.summaries)

    @contextmanager
    def _passes(self, step: CheckedStep, with_gradients: bool) -> Iterator[Passes]:
        saving: AbstractContextManager[object] = nullcontext()
        if not with_gradients:
            saving = activations_dropped()
        elif self._trials.left[0].checkpointed:
            saving = step.context.remedies.checkpointing_everything()
        quantile = QUANTILES[self._takes % len(QUANTILES)]
        with repeatable(step.context.model_index, step.device, quantile, self._own_precision) as mode:
            try:
                with saving:
                    yield Passes(step, mode, with_gradients)
            except CannotCheckpoint as refusal:
                if refusal.torn:
                    raise
                raise RuntimeError(refusal.reason) from None  # It only means that this trial cannot run.
            finally:
                self._autocast_was_off |= mode.autocast_was_off

    def _can_lower_precision(self, step: CheckedStep) -> bool:
        return not self._own_precision and step.context.ranks.any(self._autocast_was_off)

    def _must_try_own_precision(self, step: CheckedStep, whole: Run) -> bool:
        """Without autocast, a step may build another loss than the one that it trains on."""
        is_covered = (
            whole.summaries[0].is_empty or self.loss_rules is None or self.loss_rules.covers(self._lead)
        )
        if step.context.ranks.any(not is_covered) and self._can_lower_precision(step):
            self._own_precision, self.loss_rules = True, None
            return True
        return False

    def _host_has_room(self, step: CheckedStep, estimate: Callable[[HostMeter], float]) -> bool:
        """For a pass on more rows than a part has. `estimate` gets what one part has taken."""
        if step.device.type != "cpu":
            return True
        if step.context.ranks.any(self._host is None):
            self._host = HostMeter()
            with self._passes(step, with_gradients=False) as passes, self._host:
                passes.together(self._spans[0])
        assert self._host is not None
        return not step.context.ranks.any(not host_has_room(estimate(self._host), step.context.options))
