"""Infers how one term of a loss adds up over micro-batches, and gives the weights for it.

`whole` is the loss of some rows together, and `pieces` are those of the micro-batches that they are cut into.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oomguard.loss.graph import LossSummary

# Denominators often carry an epsilon. An excess above this share of the count is not one.
_LARGEST_EPSILON = 1e-3
# Counts may have been summed in float32.
COUNT_TOLERANCE = 1e-6
_NEARLY_AS_GOOD = 2  # A rule fits nearly as well as the best if its error is within this factor.


@dataclass(frozen=True)
class Rule:
    """Says how to weight one term of a loss, by its `kind`:

    - "count": a mean over the product of the term's `factors`.
    - "labels": a mean over the term's `label_counts[factors[0]]`.
    - "samples": a mean over samples, or a regulariser; any weights that add up to 1 suit that.
    - "sum": a sum over samples.
    - "undecided": a sum, unless it is the same in every micro-batch.
    """

    kind: Literal["count", "labels", "samples", "sum", "undecided"]
    factors: tuple[int, ...] = ()
    # Divisors that may be a count clamped to 1, as in `mask.sum().clamp(min=1)`.
    clamped: tuple[int, ...] = ()
    # Whether those were seen to be the number of rows, so that 1 is a true count for one row.
    counts_rows: bool = False
    epsilon: float = 0.0
    # Whether the rule comes from the graph alone, and no check has confirmed it.
    presumed: bool = False

    def denominator(self, summary: LossSummary, index: int) -> float:
        """What term `index` was divided by in this micro-batch, or 0 if it had no targets."""
        if self.kind == "labels":
            return summary.terms[index].label_counts[self.factors[0]]
        if self.kind != "count":
            return summary.rows
        if summary.result_of(index) == 0 and self.was_clamped(summary, index):
            return 0.0
        return math.prod(summary.terms[index].factors[position].value for position in self.factors)

    def count(self, summary: LossSummary, index: int) -> float:
        """What this micro-batch adds to the whole batch's denominator."""
        return 0.0 if self.was_clamped(summary, index) else self.denominator(summary, index)

    def may_be_clamped(self, summary: LossSummary, index: int) -> bool:
        if self.counts_rows and summary.rows == 1:
            return False
        return any(summary.terms[index].factors[position].value == 1 for position in self.clamped)

    def was_clamped(self, summary: LossSummary, index: int) -> bool | None:
        """Whether a divisor of 1 stands for a count of 0. None if that is unknown.

        The term need not be 0 then: a detector's loss on the background is divided by its positives.
        """
        if not self.may_be_clamped(summary, index):
            return False
        seen = summary.floored & {0, 1}
        if len(seen) == 1:
            return 0 in seen
        if summary.result_of(index) == 0:
            return True
        return None if seen or 1 in summary.python_divisors else False

    def is_a_guess(self, pieces: Sequence[LossSummary], index: int) -> bool:
        """Whether these summaries leave it open what the whole batch's term is divided by."""
        if any(self.was_clamped(piece, index) is None for piece in pieces):
            return True
        if not self.presumed or not any(piece.terms[index].result != 0 and piece.loss for piece in pieces):
            return False
        if self.kind != "count":
            return self.kind == "samples"
        # A divisor that is the same everywhere may be a count, or a constant that scales a sum.
        counts = {self.count(piece, index) for piece in pieces}
        return bool(self.clamped) and len(counts) == 1 and counts != {1} and counts != {pieces[0].rows}

    def share(self, piece: LossSummary, whole: LossSummary, index: int) -> float:
        """The weight of one micro-batch, given the whole batch's summary but not the others'."""
        is_constant = piece.terms[index].result == whole.terms[index].result
        if self.kind == "sum" or (self.kind == "undecided" and not is_constant):
            return 1.0
        total = self.denominator(whole, index)
        return self.denominator(piece, index) / total if total else 0.0

    def weights(self, pieces: Sequence[LossSummary], index: int) -> list[float]:
        if self.kind == "undecided":
            same = len({piece.terms[index].result for piece in pieces}) == 1
            return Rule("samples" if same else "sum").weights(pieces, index)
        if self.kind == "sum":
            return [1.0] * len(pieces)
        denominators = [self.denominator(piece, index) for piece in pieces]
        counts = [count for piece in pieces if (count := self.count(piece, index))]
        # The whole batch has the epsilon once, and is clamped too if no micro-batch has a target.
        total = sum(counts) - self.epsilon * (len(counts) - 1) if counts else max(denominators)
        return [denominator / total if denominator else 0.0 for denominator in denominators]


def shares(counts: Sequence[float]) -> list[float]:
    total = sum(counts)
    return [count / total if count else 0.0 for count in counts]


def presume(summary: LossSummary, index: int) -> Rule:
    """The rule that the graph alone suggests, for when the split check could not tell."""
    factors = summary.terms[index].factors
    dividing = tuple(i for i, factor in enumerate(factors) if factor.kind != "multiplier")
    if not dividing:
        return Rule("undecided")
    clamped = tuple(i for i in dividing if factors[i].kind == "divisor")
    has_mean = len(clamped) < len(dividing)
    return Rule("count", dividing, () if has_mean else clamped, presumed=True)


def infer(
    whole: LossSummary, pieces: Sequence[LossSummary], index: int, tolerance: float, known: Rule | None
) -> Rule | None:
    """The rule by which the pieces' terms add up to the whole's, or None if these rows cannot tell.

    If no rule does, this is the closest, and the comparison will show that it is not exact. A rule that is
    `known` from other rows stays while it fits.
    """
    known = None if known is None or known.presumed else known
    if _says_nothing(whole, index):
        return known
    counted = list(filter(None, (_counted(whole, pieces, index, f) for f in _choices(whole, pieces, index))))
    if not counted and any(_may_hide_a_count(piece, index) for piece in pieces):
        return known
    label_counts = range(len(whole.terms[index].label_counts))
    candidates = [*filter(None, [known]), *counted, Rule("samples"), Rule("sum")]
    candidates += [Rule("labels", (position,)) for position in label_counts]
    errors = [_misfit(rule, whole, pieces, index) for rule in candidates]
    if label_counts and not counted:  # The pieces have similar losses, so several counts come close.
        tolerance = min(tolerance, _NEARLY_AS_GOOD * min(errors))
    for rule, error in zip(candidates, errors, strict=True):
        if error <= tolerance:
            return rule
    return counted[0] if counted else candidates[errors.index(min(errors))]


def _says_nothing(summary: LossSummary, index: int) -> bool:
    result = summary.terms[index].result
    return not result or not math.isfinite(result)


def _may_hide_a_count(summary: LossSummary, index: int) -> bool:
    """Whether a divisor that is 1 in every piece may be a clamped count rather than a constant."""
    divisors = (factor.value for factor in summary.terms[index].factors if factor.kind == "divisor")
    return 1 in divisors and (_says_nothing(summary, index) or 0 in summary.floored)


def _has_floor(summary: LossSummary, divisor: float) -> bool:
    candidates = {max(count, 1) for count in summary.floored} | summary.python_divisors
    return any(math.isclose(divisor, candidate, rel_tol=COUNT_TOLERANCE) for candidate in candidates)


def _choices(whole: LossSummary, pieces: Sequence[LossSummary], index: int) -> list[tuple[int, ...]]:
    """The sets of factors that may be the denominator: all divisors together, then each varying one."""
    varying = _varying(whole, pieces, index)
    factors = whole.terms[index].factors
    everything = tuple(i for i, factor in enumerate(factors) if factor.kind != "multiplier" or i in varying)
    return [everything, *((position,) for position in varying)] if varying else []


def _varying(whole: LossSummary, pieces: Sequence[LossSummary], index: int) -> list[int]:
    """The positions of the factors that are not the same in every piece as in the whole."""
    factors = whole.terms[index].factors
    return [i for i, f in enumerate(factors) if any(piece.terms[index].factors[i] != f for piece in pieces)]


def _counted(
    whole: LossSummary, pieces: Sequence[LossSummary], index: int, factors: tuple[int, ...]
) -> Rule | None:
    """A rule that counts these factors, if the pieces' counts add up to the whole's."""
    everyone = [whole, *pieces]
    varying = _varying(whole, pieces, index)
    own = whole.terms[index].factors
    divisors = (i for i in factors if i in varying and own[i].kind != "mean" and own[i].value >= 1)
    clamped = tuple(i for i in divisors if _has_floor(whole, own[i].value))
    counts_rows = all(r.terms[index].factors[i].value == r.rows for r in everyone for i in clamped)
    rule = Rule("count", factors, clamped, counts_rows)
    total, *counts = (rule.count(summary, index) for summary in everyone)
    # Each piece has the epsilon once, and so has the whole.
    excess = (sum(counts) - total) / max(sum(map(bool, counts)) - 1, 1)
    if not abs(excess) <= _LARGEST_EPSILON * abs(total) < math.inf:
        return None
    # Any small misfit could pass for an epsilon. A real one is tiny, or is added to a whole number.
    is_real = excess <= _LARGEST_EPSILON or abs(math.remainder(total - excess, 1)) <= _LARGEST_EPSILON
    return Rule("count", factors, clamped, counts_rows, epsilon=max(excess, 0.0) if is_real else 0.0)


def _misfit(rule: Rule, whole: LossSummary, pieces: Sequence[LossSummary], index: int) -> float:
    """How far the pieces' weighted terms are from the whole's term, relative to their size."""
    terms = [summary.terms[index] for summary in (whole, *pieces)]
    # A term that is switched off for now, as in a warm-up, still shows how it adds up.
    expected, *values = (term.value if terms[0].coefficient else term.result or 0.0 for term in terms)
    weighted = [w * value for w, value in zip(rule.weights(pieces, index), values, strict=True) if w]
    error = abs(sum(weighted) - expected) / (abs(expected) + sum(map(abs, weighted)))
    return error if math.isfinite(error) else math.inf
