"""Weight the micro-batches of one batch, with as few extra forward passes as its loss allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from oomguard.batches import Batch
from oomguard.context import Span
from oomguard.errors import CannotRecover
from oomguard.loss.graph import NO_LOSS, LossSummary
from oomguard.loss.rules import COUNT_TOLERANCE, shares
from oomguard.loss.terms import WeightingRules, Weights
from oomguard.memory.readback import Scalars

# The most differently built losses that are kept for one step. The oldest is forgotten, and learned again.
MAX_LOSSES = 64
# After its terms have needed different weights, a loss is counted first for this many batches.
_COUNTED_BATCHES = 50
# Under a loss scale, gradients that need a correction outside this range may have overflowed or underflowed.
_SCALED_CORRECTIONS = (0.5, 16.0)

# The braces are for the size of a difference that a check has measured.
BUILT_DIFFERENTLY = (
    "the step builds its loss differently for different micro-batches of one batch (a term under an `if`, "
    "or None for some of them), so their denominators cannot be matched up{}. Compute the same terms for "
    "every batch, and mask them instead."
)
CANNOT_TELL = (
    "the guard could not tell what the whole batch's loss is divided by, and had to guess{}. Set "
    '`weighting` to "samples", "sum", or a function that returns the denominator.'
)
_CLAMPED = (
    "the loss clamps a mean over the batch, or takes its absolute value, and the micro-batches of one batch "
    "fell on different sides. Clamp each sample's value instead."
)


class LossProfile:
    """Keeps how the terms of one step function's losses add up, and whether its batches are counted first.

    To count is to run each micro-batch's forward pass beforehand, only to read its denominators.
    """

    def __init__(self) -> None:
        self._rules: dict[tuple[str, ...], WeightingRules] = {}
        self._batches_to_count = 0

    @property
    def counts_first(self) -> bool:
        return self._batches_to_count > 0

    def count_for_a_while(self) -> None:
        self._batches_to_count = _COUNTED_BATCHES

    def rules_for(self, summary: LossSummary) -> WeightingRules | None:
        return self._rules.get(summary.signature) or self._rules.get(())

    def known_or_presumed_rules(self, summary: LossSummary) -> WeightingRules:
        return self.rules_for(summary) or self.learn(WeightingRules.presumed(summary))

    def learn(self, rules: WeightingRules) -> WeightingRules:
        self._rules[rules.signature] = rules
        if len(self._rules) > MAX_LOSSES:
            del self._rules[next(iter(self._rules))]
        return rules

    def counted_weights(
        self, example: LossSummary, summaries: Sequence[LossSummary], on_any_rank: Callable[[bool], bool]
    ) -> tuple[Weights, str | None]:
        """The weights of micro-batches that have been counted, and why they change the result if they do."""
        rules = self.known_or_presumed_rules(example)
        difference = _difference(rules, summaries, on_any_rank)
        if not all(map(rules.covers, summaries)):
            by_samples = shares([summary.rows for summary in summaries])
            return Weights.plain([1.0] * len(summaries) if rules.is_sum else by_samples), difference
        weights = rules.weights(summaries)
        if not weights.uniform or not rules.may_be_uniform or any(map(rules.needs_results, summaries)):
            self.count_for_a_while()
        elif self.counts_first:
            self._batches_to_count -= 1
        return weights, difference


class MicroBatchWeights:
    """Weights the micro-batches of one attempt. Call `add` for each in turn, and `conclude` after the last.

    Unless they are `known`, each micro-batch gets its count over an estimate of the total, which saves a
    counting pass. Weighting by the raw count instead would overflow fp16.

    `known` are the user's own weights, or those of a counting pass if `are_counted`. `rows` are the whole
    batch's, and `is_scaled` says that a `GradScaler` scales the loss.
    """

    def __init__(
        self, profile: LossProfile, rows: int, known: Weights | None, are_counted: bool, is_scaled: bool
    ) -> None:
        self._profile, self._rows, self._known = profile, rows, known
        self._are_counted, self._is_scaled = are_counted, is_scaled
        self._rules: WeightingRules | None = None
        self._estimate, self._used = 0.0, list[float]()
        self.summaries: list[LossSummary] = []
        # `conclude` sets the right weights, the factor that corrects the gradients, and the batch's loss.
        self.final, self.correction, self.loss = Weights([]), 1.0, 0.0
        self.difference: str | None = None  # Why the result is not the whole batch's, if that is known.

    @property
    def differ_by_term(self) -> bool:
        return self._known is not None and not self._known.uniform

    def awaits_check(self, summary: LossSummary) -> bool:
        """Whether this micro-batch's loss must be checked before it is added."""
        if self._are_counted or self._rules is not None or summary.signature == NO_LOSS:
            return False
        if self._known is not None:
            return True  # The user's weights come with no rules, which would notice a loss built differently.
        return not (self._shows_too_little(summary) or self._always_counts(summary))

    def add(self, summary: LossSummary) -> Sequence[float] | None:
        """This micro-batch's weights, for each term or for all. None if the batch must be counted first."""
        self.summaries.append(summary)
        if self._known is not None:
            return self._known.of_micro_batches[len(self.summaries) - 1]
        if self._rules is None:
            if summary.signature == NO_LOSS:
                return [0.0]
            if self._always_counts(summary):
                self._profile.count_for_a_while()
                return None
            if self._shows_too_little(summary):
                return None
            self._rules = self._profile.known_or_presumed_rules(summary)
        if not self._rules.may_be_uniform or self._rules.needs_results(summary):
            self._profile.count_for_a_while()
            return None
        if not self._rules.covers(summary) or self._mixes_none():
            return None
        self._used.append(self._estimated_weight(self._rules, summary))
        return self._used[-1:]

    def conclude(self) -> bool:
        """Returns False if no single factor corrects the estimate, so the batch must be counted first."""
        rules, summaries = self._rules, self.summaries
        if rules is None:
            self.final = self._known or Weights.plain([0.0] * len(summaries))
            self.difference = BUILT_DIFFERENTLY.format("") if self._mixes_none() else None
        else:
            self.final = rules.weights(summaries)
            if (correction := self._correction()) is None:
                self._profile.count_for_a_while()
                return False
            if self._is_scaled and not _SCALED_CORRECTIONS[0] <= correction <= _SCALED_CORRECTIONS[1]:
                return False
            self.correction, self.difference = correction, _difference(rules, summaries, bool)
        self.loss = whole_loss(summaries, self.final)
        return True

    def _always_counts(self, summary: LossSummary) -> bool:
        known = self._profile.rules_for(summary)
        return summary.compiled or (known is not None and known.needs_results(summary))

    def _shows_too_little(self, summary: LossSummary) -> bool:
        """Nothing can be learned from a micro-batch without targets. Counting finds one that has some."""
        known = self._profile.rules_for(summary)
        return not summary.terms or (summary.is_empty and (known is None or bool(known.unchecked)))

    def _mixes_none(self) -> bool:
        return len({summary.signature == NO_LOSS for summary in self.summaries}) > 1

    def _estimated_weight(self, rules: WeightingRules, summary: LossSummary) -> float:
        if rules.is_sum:
            return float(rules.signature in ((), summary.signature))
        count = rules.count(summary)
        self._estimate = self._estimate or count * self._rows / summary.rows
        return count / self._estimate if count else 0.0

    def _correction(self) -> float | None:
        right = [weights[0] for weights in self.final.of_micro_batches]
        factor = sum(right) / sum(self._used) if sum(self._used) else 1.0
        pairs = zip(self._used, right, strict=True)
        if self.final.uniform and all(math.isclose(a * factor, b, rel_tol=COUNT_TOLERANCE) for a, b in pairs):
            return 1.0 if math.isclose(factor, 1, rel_tol=1e-14) else factor
        return None


def given_weights(
    weighting: str | Callable[[Any], Any], batch: Batch, spans: Sequence[Span]
) -> Weights | None:
    """The weights that the `weighting` option gives these micro-batches. None if it is "auto"."""
    if callable(weighting):
        counts = list(map(float, Scalars().read_all([weighting(batch.cut(*span)) for span in spans])))
        if not all(count >= 0 for count in counts):
            raise CannotRecover(f"`weighting` must return a count of 0 or more, and returned {counts}.")
        return Weights.plain(shares(counts))
    if weighting == "samples":
        return Weights.plain(shares([stop - start for start, stop in spans]))
    return Weights.plain([1.0] * len(spans)) if weighting == "sum" else None


def whole_loss(summaries: Sequence[LossSummary], weights: Weights) -> float:
    if weights.loss is not None:
        return weights.loss
    weighted = [
        w[0] * summary.loss for w, summary in zip(weights.of_micro_batches, summaries, strict=True) if w[0]
    ]
    # With no targets at all, the whole batch gives what each micro-batch gave: NaN, or 0 if it is clamped.
    return sum(weighted) if weighted else summaries[0].loss


def _difference(
    rules: WeightingRules, summaries: Sequence[LossSummary], on_any_rank: Callable[[bool], bool]
) -> str | None:
    """Why weighting these micro-batches changes the result, if their losses show that it does."""
    if on_any_rank(not all(map(rules.covers, summaries))):
        return BUILT_DIFFERENTLY.format("")
    if on_any_rank(rules.is_a_guess(summaries)):
        return CANNOT_TELL.format("")
    return _CLAMPED if on_any_rank(rules.is_clamped_unevenly(summaries)) else None
