"""Check one cut of a training batch, in phases. Each takes an attempt of its own, since it may not fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from oomguard.memory.recognise import is_oom
from oomguard.remedies import CannotCheckpoint
from oomguard.step.check.comparison import Difference, distance
from oomguard.step.check.findings import Finding
from oomguard.step.check.order import can_shuffle, shuffles
from oomguard.step.check.passes import CheckedStep, Passes, Run, Span, are_same_weights, expected_weights
from oomguard.step.check.repeatable import QUANTILES, Repeatable, repeatable
from oomguard.step.check.room import HostMeter, activations_dropped, host_has_room
from oomguard.step.loss.graph import Reading
from oomguard.step.loss.recipe import Recipe, Weights

# How many sets of rows to compare, while some term of the loss is 0 on them.
_MAX_TAKES = 4
# Gradients that differ by this much have little to do with each other.
_UNRELATED = 0.2

NO_ROOM = "two micro-batches of the smallest size did not fit together"
SILENT_TERM = "it could not compare every term of the loss"
_ON_ANOTHER_RANK = {"differs": "it does so on another rank.", "unclear": "that was so on another rank"}


class _Trial(NamedTuple):
    """Rows whose gradients are compared. With `rows=None`, those of two real parts."""

    rows: int | None
    checkpointed: bool


class SplitCheck:
    """Call `run_phase` until there is a `finding`, and `failed` whenever a phase raises an error.

    1. Terms: the whole batch, with its activations dropped, against the real parts.
    2. Gradients: two real parts, or the most rows that fit, together against apart.
    3. Order: whether the rows can be shuffled, if those gradients were unrelated or the pieces rejected.

    Ranks in lockstep must run the same passes, so whatever decides on a pass goes through a vote.

    Args:
        spans: The rows of each part.
        first: The loss of a real part, as it ran in training.
        required: Terms that must be compared, even if they are 0 under constant random numbers.
        is_repeat: This situation has passed before, so that agreeing terms are enough.
        only_learns: Splitting is known to change the result, and only the recipe is needed.

    Attributes:
        recipe: How the terms of the loss add up, unless the user has given a `weighting`.
        rows_are_ordered: The result of the third phase.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        first: Reading,
        recipe: Recipe | None,
        required: frozenset[int],
        is_repeat: bool,
        only_learns: bool,
    ) -> None:
        self.finding: Finding | None = None
        self.recipe = recipe
        self.rows_are_ordered = False
        self._spans, self._first, self._required = spans, first, required
        self._is_repeat, self.only_learns = is_repeat, only_learns
        self._phase: Callable[[SplitCheck, CheckedStep], None] = SplitCheck._compare_terms
        self._has_begun = False
        self._failures: list[str] = []  # Not yet acted on: "" for an OOM, or else the error.
        self._error: str | None = None
        self._mode: Repeatable | None = None
        self._own_precision = False
        self._host: HostMeter | None = None
        self._terms: Finding | None = None
        self._terms_in_batch: set[int] | None = None  # Those that are not 0.
        self._terms_compared: set[int] = set()
        self._trials: list[_Trial] = []
        self._uneven = True
        self._takes = 0
        self._start = 0
        self._gradients: Finding | None = None
        self._span: Span = (0, 0)

    def run_phase(self, step: CheckedStep) -> None:
        if not self._has_begun:
            self._begin(step)
        # Not in `failed`, where the ranks cannot vote.
        while self._failures and self.finding is None:
            self._go_on_after(self._failures[0], step)
            del self._failures[0]
        if self.finding is None:
            self._phase(self, step)

    def failed(self, error: Exception) -> None:
        self._failures.append("" if is_oom(error) else describe_error(error))

    def _begin(self, step: CheckedStep) -> None:
        self._plan_trials(step)
        if self._is_repeat and not step.findings.whole_batch_runs:
            self._phase = SplitCheck._compare_gradients
        self._has_begun = True

    def _compare_terms(self, step: CheckedStep) -> None:
        step.findings.whole_batch_runs = False
        everything, self._host = (0, self._spans[-1][1]), HostMeter()
        with self._passes(step, with_gradients=False) as passes, activations_dropped():
            if step.device.type == "cpu":
                with self._host:
                    passes.together(self._spans[0])
            if not self._has_room(step, self._host.peak * len(self._spans)):
                self._phase = SplitCheck._compare_gradients
                return
            whole = passes.together(everything)
            passes.look_for_carried_state(everything)
            parts = passes.apart(self._spans)
            weights = self._learn(step, self._spans, whole, parts)
            self._terms = self._judge(step, passes, everything, whole, parts, weights)
        step.findings.whole_batch_runs = True
        self._terms_in_batch = _comparable(whole, parts).terms_with_values()
        if self._must_try_own_precision(step, whole):
            return
        self._phase = SplitCheck._compare_gradients
        is_settled = self._is_repeat and self._terms.result in ("agrees", "not run")
        if is_settled or self.only_learns:
            self._finish(step, Finding("agrees"))
        else:
            self._start = self._busiest_start(parts)

    def _compare_gradients(self, step: CheckedStep) -> None:
        while self._trials and not self._may_fit(step, self._trials[0]):
            del self._trials[0]
        if not self._trials:
            self._run_out_of_trials(step)
            return
        spans, is_uneven = self._pieces(step)
        self._span = span = (spans[0][0], spans[-1][1])
        with self._passes(step, with_gradients=True) as passes:
            whole = passes.together(span)
            if self._terms is None:
                passes.look_for_carried_state(span)
            pieces, weights = self._run_pieces(step, passes, spans, whole)
            finding = self._judge(step, passes, span, whole, pieces, weights)
        step.findings.two_parts_fit = self._trials[0].rows is None
        if self._must_try_own_precision(step, whole):
            return
        if finding.result == "differs":
            self._after_difference(step, finding, is_uneven, whole, pieces)
        elif finding.result == "unclear":
            self._finish(step, finding)
        else:
            sizes = [stop - start for start, stop in spans]
            self._after_agreement(step, replace(finding, for_any_cut=math.gcd(*sizes) == 1), whole, pieces)

    def _test_order(self, step: CheckedStep) -> None:
        rows = self._span[1] - self._span[0]
        with self._passes(step, with_gradients=True) as passes:
            step.snapshot.restore()
            before = step.snapshot.random_state()
            first, *others = (
                passes.run([(data, rows)]) for data in shuffles(step.batch, step.setting, self._span)
            )
        assert self._mode is not None
        # These would change the gradients too.
        varies = (
            self._mode.still_random
            or before.host_has_drawn()
            or step.snapshot.attributes.numbers_on_the_model()
        )
        # A loss that follows the order, and yet adds up over the real parts, shows that the cut keeps it.
        gaps = (distance([first.readings[0].loss], [other.readings[0].loss]) for other in others)
        is_kept = self._terms == Finding("agrees") and min(gaps) > 100 * self._mode.tolerance.loss
        self.rows_are_ordered = (
            not varies and not is_kept and all(_unrelated(first, other) for other in others)
        )
        self._finish(step, self._gradients)

    def _run_out_of_trials(self, step: CheckedStep) -> None:
        """A step that rejects smaller pieces may well take its rows in groups, which the cut may part."""
        self._gradients = (
            Finding("not run", NO_ROOM)
            if self._error is None
            else Finding("not run", rejected(self._error), for_any_cut=False)
        )
        self._span = self._spans[0]
        if self._error is not None and can_shuffle(step.setting) and self._span[1] > 1:
            remedies = step.setting.remedies
            self._trials = [_Trial(self._span[1], remedies.can_checkpoint and remedies.has_failed)]
            self._phase = SplitCheck._test_order
        else:
            self._finish(step, self._gradients)

    def _after_difference(
        self, step: CheckedStep, finding: Finding, is_uneven: bool, whole: Run, pieces: Run
    ) -> None:
        if is_uneven:  # That may have parted a pair, which the real cut keeps together.
            self._uneven = False
            return
        self._gradients = finding
        if can_shuffle(step.setting) and not step.findings.coupling and _unrelated(whole, pieces):
            self._phase = SplitCheck._test_order
        else:
            self._finish(step, finding)

    def _after_agreement(self, step: CheckedStep, finding: Finding, whole: Run, pieces: Run) -> None:
        """Agreement counts only for the terms that these rows have given a value. Other rows may do more."""
        reading = _comparable(whole, pieces)
        is_finite = all(math.isfinite(abs(value)) for values in whole.gradients for value in values)
        if finding.result == "agrees" and is_finite:
            self._terms_compared |= reading.terms_with_values()
        needed = self._terms_in_batch
        if needed is None or not reading.signature:
            needed = {index for index, term in enumerate(reading.terms) if term.coefficient} or {0}
        needed, self._takes = needed | self._required, self._takes + 1
        # A batch with no targets may only seem so under these random numbers.
        is_complete = needed <= self._terms_compared and (bool(needed) or self._takes > 1)
        if not step.setting.ranks.any(not is_complete) or self.only_learns:
            self._finish(step, finding if finding.result == "agrees" or not needed else None)
        elif self._takes < _MAX_TAKES:
            self._start = self._span[1] % self._spans[-1][1]
        else:
            self._finish(step, Finding("not run", finding.reason or SILENT_TERM))

    def _go_on_after(self, failure: str, step: CheckedStep) -> None:
        """Choose what to try after a phase has failed."""
        self._error = failure or self._error
        is_trial = self._phase is SplitCheck._compare_gradients
        if self._phase is SplitCheck._test_order:
            self._finish(step, self._gradients)
        elif failure and is_trial and self._uneven:
            self._uneven = False
        elif (failure or (is_trial and len(self._trials) == 1)) and self._was_precision_raised(step):
            self._own_precision = True  # Some kernels take only half precision, which also needs less room.
            self._plan_trials(step)
        elif is_trial:
            self._trials, self._uneven = self._trials[1:], True
        else:
            self._phase, self._error = SplitCheck._compare_gradients, None

    def _finish(self, step: CheckedStep, gradients: Finding | None) -> None:
        finding, terms = gradients or Finding("not run", SILENT_TERM), self._terms
        if terms is not None and terms.result == "differs":  # The real cut shows the cause best.
            finding = replace(terms, size=finding.size or terms.size)
        elif terms is not None and terms.result == "unclear" and finding.result != "differs":
            finding = terms
        if self.recipe and self.recipe.signature and self._takes and finding.result == "agrees":
            silent = frozenset(range(len(self.recipe.rules))) - self._terms_compared
            self.recipe = replace(self.recipe, unchecked=frozenset() if self.only_learns else silent)
        ranks = step.setting.ranks
        if ranks.any(finding.result == "not run") and finding.result == "agrees":
            finding = Finding("not run", _ON_ANOTHER_RANK["unclear"])
        self.finding = replace(finding, for_any_cut=not ranks.any(not finding.for_any_cut))

    def _judge(
        self, step: CheckedStep, passes: Passes, span: Span, whole: Run, pieces: Run, weights: Weights
    ) -> Finding:
        """The same result on all ranks, if it is that something differs or is unclear."""
        assert self._mode is not None
        sizes = {reading.rows for reading in (*whole.readings, *pieces.readings)}
        step.findings.pairs_rows |= self._mode.permuted >= sizes
        finding = Finding("agrees") if self.only_learns else passes.judge(span, whole, pieces, weights)
        if step.setting.ranks.any(finding.result == "differs") and finding.result != "differs":
            return Finding("differs", _ON_ANOTHER_RANK["differs"])
        if step.setting.ranks.any(finding.result == "unclear") and finding.result in ("agrees", "not run"):
            return Finding("unclear", _ON_ANOTHER_RANK["unclear"])
        return finding

    def _run_pieces(
        self, step: CheckedStep, passes: Passes, spans: Sequence[Span], whole: Run
    ) -> tuple[Run, Weights]:
        """One after the other, as in training. They run again if their expected weights prove wrong."""
        weights = step.given_weights(spans)
        if weights is None:
            (reading,) = whole.readings
            used: list[Sequence[float]] = [[] for _ in spans]
            known = self.recipe if self.recipe and self.recipe.covers(reading) else Recipe.presumed(reading)
            pieces = passes.apart(spans, expected_weights(known, reading, used))
            weights = self._learn(step, spans, whole, pieces)
            if not step.setting.ranks.any(not are_same_weights(used, weights)):
                return pieces, weights
        of_parts = weights.of_parts
        return passes.apart(spans, lambda index, _: of_parts[index]), weights

    def _learn(self, step: CheckedStep, spans: Sequence[Span], whole: Run, pieces: Run) -> Weights:
        """Learn how the terms add up, and return the weights of these pieces."""
        assert self._mode is not None
        if (given := step.given_weights(spans)) is not None:
            return given
        recipe = Recipe.inferred(whole.readings[0], pieces.readings, self._mode.tolerance.loss, self.recipe)
        if self.recipe is None or recipe.covers(self._first):
            self.recipe = recipe
        return recipe.weights(pieces.readings)

    @contextmanager
    def _passes(self, step: CheckedStep, with_gradients: bool) -> Iterator[Passes]:
        checkpointed = with_gradients and self._trials[0].checkpointed
        quantile = QUANTILES[self._takes % len(QUANTILES)]
        try:
            with (
                repeatable(step.setting.inventory, step.device, quantile, self._own_precision) as self._mode,
                step.setting.remedies.checkpointing_everything() if checkpointed else nullcontext(),
            ):
                yield Passes(step, self._mode, with_gradients)
        except CannotCheckpoint as refusal:
            if refusal.torn:
                raise
            raise RuntimeError(refusal.reason) from None  # It only means that this trial cannot run.

    def _was_precision_raised(self, step: CheckedStep) -> bool:
        was_raised = self._mode is not None and self._mode.autocast_was_off
        return not self._own_precision and step.setting.ranks.any(was_raised)

    def _must_try_own_precision(self, step: CheckedStep, whole: Run) -> bool:
        """Without autocast, a step may build another loss than the one that it trains on."""
        is_other = not whole.readings[0].is_empty and not (
            self.recipe is None or self.recipe.covers(self._first)
        )
        if step.setting.ranks.any(is_other) and self._was_precision_raised(step):
            self._own_precision, self.recipe = True, None
            return True
        return False

    def _plan_trials(self, step: CheckedStep) -> None:
        """Two real parts, then one, then ever fewer rows."""
        remedies = step.setting.remedies
        fitting = trial_sizes(step.setting.ranks.least(self._spans[0][1]), remedies.smallest)
        trials = [_Trial(None, False), _Trial(None, True)]
        trials += [_Trial(rows, checkpointed) for rows in fitting for checkpointed in (False, True)]
        if self._is_repeat and fitting and not step.findings.two_parts_fit:
            del trials[:2]
        elif remedies.has_failed and remedies.can_checkpoint:
            del trials[0]  # Two parts would hardly fit as they are.
        if not remedies.can_checkpoint:
            trials = [trial for trial in trials if not trial.checkpointed]
        self._trials, self._uneven = trials, True

    def _pieces(self, step: CheckedStep) -> tuple[list[Span], bool]:
        """The spans of this trial's pieces, and whether they differ from the cut that they stand for.

        A small third piece shows that any cut is exact, so that other sizes need no check of their own.
        """
        rows, smallest = self._trials[0].rows, step.setting.remedies.smallest
        if rows is None:
            first = min(sum(stop <= self._start for _, stop in self._spans), len(self._spans) - 2)
            start, sizes = self._spans[first][0], [b - a for a, b in self._spans[first : first + 2]]
        else:
            start, sizes = min(self._start, self._spans[-1][1] - rows), [rows - rows // 2, rows // 2]
        small = smallest + (math.gcd(smallest, *sizes) > 1)
        ranks = step.setting.ranks
        is_uneven = (
            self._uneven and ranks.any(math.gcd(*sizes) > 1) and not ranks.any(sizes[1] - small < smallest)
        )
        if is_uneven:
            sizes = [sizes[0], small, sizes[1] - small]
        return list(pairwise(accumulate(sizes, initial=start))), is_uneven

    def _busiest_start(self, parts: Run) -> int:
        """Where the two neighbouring parts begin that have the most terms with a value."""
        pairs = [a.terms_with_values() | b.terms_with_values() for a, b in pairwise(parts.readings)]
        first = pairs.index(max(pairs, key=len))
        return self._spans[first][0]

    def _may_fit(self, step: CheckedStep, trial: _Trial) -> bool:
        if trial.rows is not None:  # No more than a real part.
            return True
        return self._has_room(step, 2 * self._part_bytes(step))

    def _part_bytes(self, step: CheckedStep) -> int:
        """What a part may take on a CPU, with its activations."""
        if step.device.type == "cpu" and step.setting.ranks.any(self._host is None):
            self._host = HostMeter()
            with self._passes(step, with_gradients=False) as passes, self._host:
                passes.together(self._spans[0])
        return self._host.total if self._host else 0

    def _has_room(self, step: CheckedStep, estimate: float) -> bool:
        return not step.setting.ranks.any(not host_has_room(estimate, step.setting.options))


def trial_sizes(part: int, smallest: int) -> list[int]:
    """Ever fewer rows that can be cut in two. Powers of two keep most groups of rows whole."""
    sizes = [part, *(2**power for power in reversed(range(part.bit_length()))), 2 * smallest]
    return [rows for rows in dict.fromkeys(sizes) if 2 * smallest <= rows <= part]


def rejected(error: str) -> str:
    return f"the step raised an error on a few rows ({error})"


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _comparable(whole: Run, pieces: Run) -> Reading:
    """The whole's loss, as one term if its terms are not those of the pieces."""
    (reading,) = whole.readings
    is_alike = all(piece.signature == reading.signature or piece.loss == 0 for piece in pieces.readings)
    return reading if is_alike else reading.undivided()


def _unrelated(first: Run, second: Run) -> bool:
    one, other = (run.totals(Weights.plain([0.0] * len(run.readings))) for run in (first, second))
    differences = sorted(filter(None, Difference.between(one, other, by_term=False).gradients))
    return bool(differences) and differences[len(differences) // 2] > _UNRELATED
