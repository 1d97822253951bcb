"""What is known about one step's loss, and the weights for a batch that is being split."""

from __future__ import annotations

import math
from collections.abc import Sequence

from oomguard.loss.graph import LossSummary
from oomguard.loss.rules import COUNT_TOLERANCE
from oomguard.loss.terms import WeightingRules, Weights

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
