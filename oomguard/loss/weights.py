"""Weight the micro-batches of one batch, with as few extra forward passes as its loss allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NoReturn, Protocol

from oomguard.batches import Batch
from oomguard.context import RunContext
from oomguard.errors import CannotRecover, Restart
from oomguard.loss.graph import NO_LOSS, LossSummary
from oomguard.loss.rules import COUNT_TOLERANCE, shares
from oomguard.loss.terms import WeightingRules, Weights
from oomguard.memory.readback import Scalars

# Ways of building its loss that one step may have. The oldest is forgotten, and learned again.
MAX_RECIPES = 64
# After its terms have needed different weights, a loss is counted first for this many batches.
_COUNTED_BATCHES = 50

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


class LossProfile:
    """The recipes of one step function's losses, and whether its parts must be counted before they train."""

    def __init__(self) -> None:
        self._known_rules: dict[tuple[str, ...], WeightingRules] = {}
        self._batches_to_count = 0

    def rules_for(self, summary: LossSummary) -> WeightingRules | None:
        return self._known_rules.get(summary.signature) or self._known_rules.get(())

    def learn(self, loss_rules: WeightingRules) -> WeightingRules:
        self._known_rules[loss_rules.signature] = loss_rules
        if len(self._known_rules) > MAX_RECIPES:
            del self._known_rules[next(iter(self._known_rules))]
        return loss_rules

    @property
    def counts_first(self) -> bool:
        return self._batches_to_count > 0

    def count_first(self) -> None:
        self._batches_to_count = _COUNTED_BATCHES

    def counted_needlessly(self) -> None:
        self._batches_to_count -= 1


class RunningWeights:
    """Weights a part before the later ones have been counted, which saves a counting pass.

    Each part gets its count over an estimate of the total, and `correction` mends the estimate at the
    end. Weighting by the raw count instead would overflow fp16.
    """

    def __init__(self, loss_rules: WeightingRules, rows: int) -> None:
        self.loss_rules = loss_rules
        self._rows = rows
        self._estimate = 0.0
        self._used: list[float] = []

    def next(self, summary: LossSummary) -> float:
        if self.loss_rules.is_sum:
            weight = float(self.loss_rules.signature in ((), summary.signature))
        else:
            count = self.loss_rules.count(summary)
            self._estimate = self._estimate or count * self._rows / summary.rows
            weight = count / self._estimate if count else 0.0
        self._used.append(weight)
        return weight

    def correction(self, final: Weights) -> float | None:
        """The factor from the weights that were used to the right ones, if there is such a factor."""
        right = [weights[0] for weights in final.of_parts]
        factor = sum(right) / sum(self._used) if sum(self._used) else 1.0
        pairs = zip(self._used, right, strict=True)
        if final.uniform and all(math.isclose(a * factor, b, rel_tol=COUNT_TOLERANCE) for a, b in pairs):
            return 1.0 if math.isclose(factor, 1, rel_tol=1e-14) else factor
        return None


def whole_loss(parts: Sequence[LossSummary], weights: Weights) -> float:
    if weights.loss is not None:
        return weights.loss
    weighted = [w[0] * part.loss for w, part in zip(weights.of_parts, parts, strict=True) if w[0]]
    # With no targets at all, the whole batch gives what each part gave: NaN, or 0 if it is clamped.
    return sum(weighted) if weighted else parts[0].loss


Spans = Sequence[tuple[int, int]]

# Under a loss scale, gradients that were further than this from their final size may have overflowed.
_SCALED_CORRECTIONS = (0.5, 16.0)
_CLAMPED = (
    "the loss clamps a mean over the batch, or takes its absolute value, and the micro-batches of one batch "
    "fell on different sides. Clamp each sample's value instead."
)


class SplitAttempt(Protocol):
    """What the weights need from the attempt that they are for. Each of these may raise `Restart`."""

    def read_parts(self) -> list[LossSummary]:
        """Run the forward pass of each part, and roll them back."""

    def require_check(self, lead: LossSummary, parts: Sequence[LossSummary]) -> None:
        """Have a loss like that of the part `lead` checked, unless it has been."""

    def differs(self, reason: str) -> None:
        """Note that the result will not be exact."""


class MicroBatchWeights:
    """The weights of one batch's parts, through all attempts at it.

    The usual loss is weighted as the parts go by. Whatever that cannot handle raises `Restart`, and
    the next attempt begins with a pass that only counts.
    """

    def __init__(self, context: RunContext, weigher: LossProfile, batch: Batch, scaled: bool) -> None:
        self._context, self._weigher, self._batch, self._scaled = context, weigher, batch, scaled
        self._spans: Spans = ()
        self._count_first = False
        self._known: Weights | None = None
        self._running: RunningWeights | None = None
        self.summaries: list[LossSummary] = []
        self.weights = Weights([])
        self.correction = 1.0
        self.loss = 0.0

    @property
    def needs_terms(self) -> bool:
        return self._known is not None and not self._known.uniform

    def prepare(self, spans: Spans, attempt: SplitAttempt) -> None:
        self._spans, self.summaries, self._running = spans, [], None
        self._known = self.given_weights(spans)
        # The correction at the end would be wrong once the ranks have mixed their gradients.
        count_first = self._count_first or self._weigher.counts_first or self._context.ranks.in_lockstep
        if self._known is None and count_first:
            self._known = self._count(attempt)

    def given_weights(self, spans: Spans) -> Weights | None:
        weighting = self._context.options.weighting
        if callable(weighting):
            counts = list(map(float, Scalars().read_all([weighting(self._batch.cut(*s)) for s in spans])))
            if not all(count >= 0 for count in counts):
                raise CannotRecover(f"`weighting` must return a count of 0 or more, and returned {counts}.")
            return Weights.plain(shares(counts))
        if weighting == "samples":
            return Weights.plain(shares([stop - start for start, stop in spans]))
        return Weights.plain([1.0] * len(spans)) if weighting == "sum" else None

    def weigh(self, summary: LossSummary, attempt: SplitAttempt) -> Sequence[float]:
        """The weights for the next part."""
        self.summaries.append(summary)
        if self._known is not None:
            if self._context.options.weighting != "auto" and summary.signature != NO_LOSS:
                attempt.require_check(summary, [summary])
            return self._known.of_parts[len(self.summaries) - 1]
        if self._running is None and summary.signature == NO_LOSS:
            return [0.0]
        if self._running is None:
            self._running = self._start_running(summary, attempt)
        loss_rules = self._running.loss_rules
        if loss_rules.needs_results(summary):
            self._weigher.count_first()
        if not loss_rules.covers(summary) or loss_rules.needs_results(summary) or self._mixes_none():
            self._restart_counting()
        return [self._running.next(summary)]

    def conclude(self, attempt: SplitAttempt) -> None:
        """Once every part has been weighed, settle the weights, the correction and the loss."""
        self.correction = 1.0
        if self._running is None:
            self.weights = self._known or Weights.plain([0.0] * len(self.summaries))
        else:
            self.weights = self._running.loss_rules.weights(self.summaries)
            correction = self._running.correction(self.weights)
            if correction is None:
                self._weigher.count_first()
            low, high = _SCALED_CORRECTIONS
            if correction is None or (self._scaled and not low <= correction <= high):
                self._restart_counting()
            self.correction = correction
            if self._running.loss_rules.is_a_guess(self.summaries):
                attempt.differs(CANNOT_TELL.format(""))
            if self._running.loss_rules.is_clamped_unevenly(self.summaries):
                attempt.differs(_CLAMPED)
        if self._mixes_none():
            attempt.differs(BUILT_DIFFERENTLY.format(""))
        self.loss = whole_loss(self.summaries, self.weights)

    def _start_running(self, summary: LossSummary, attempt: SplitAttempt) -> RunningWeights:
        if summary.compiled:
            self._weigher.count_first()
        # Nothing can be learned from an empty part. Counting finds one that is not.
        known = self._weigher.rules_for(summary)
        if summary.compiled or not summary.terms or (summary.is_empty and (known is None or known.unchecked)):
            self._restart_counting()
        if known is not None and known.needs_results(summary):
            self._weigher.count_first()
            self._restart_counting()
        loss_rules = self._loss_rules(summary, [summary], attempt)
        if not loss_rules.may_be_uniform:
            self._weigher.count_first()
            self._restart_counting()
        return RunningWeights(loss_rules, self._spans[-1][1])

    def _loss_rules(
        self, lead: LossSummary, parts: Sequence[LossSummary], attempt: SplitAttempt
    ) -> WeightingRules:
        attempt.require_check(lead, parts)
        return self._weigher.rules_for(lead) or self._weigher.learn(WeightingRules.presumed(lead))

    def _count(self, attempt: SplitAttempt) -> Weights:
        summaries = attempt.read_parts()
        lead = next((summary for summary in summaries if not summary.is_empty), summaries[0])
        loss_rules = self._loss_rules(lead, summaries, attempt)
        matched = all(loss_rules.covers(summary) for summary in summaries)
        if self._context.ranks.any(not matched):
            attempt.differs(BUILT_DIFFERENTLY.format(""))
        if self._context.ranks.any(loss_rules.is_a_guess(summaries)):
            attempt.differs(CANNOT_TELL.format(""))
        if self._context.ranks.any(loss_rules.is_clamped_unevenly(summaries)):
            attempt.differs(_CLAMPED)
        if not matched:
            return Weights.plain(
                [1.0] * len(summaries) if loss_rules.is_sum else shares([r.rows for r in summaries])
            )
        weights = loss_rules.weights(summaries)
        if (
            not weights.uniform
            or not loss_rules.may_be_uniform
            or any(map(loss_rules.needs_results, summaries))
        ):
            self._weigher.count_first()
        elif self._weigher.counts_first:
            self._weigher.counted_needlessly()
        return weights

    def _mixes_none(self) -> bool:
        return len({summary.signature == NO_LOSS for summary in self.summaries}) > 1

    def _restart_counting(self) -> NoReturn:
        self._count_first = True
        raise Restart
