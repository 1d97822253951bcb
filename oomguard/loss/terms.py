"""Combines the rules of a loss's terms, and computes the weights of a batch's micro-batches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from oomguard.loss import rules
from oomguard.loss.graph import LossSummary
from oomguard.loss.rules import COUNT_TOLERANCE, Rule


@dataclass(frozen=True)
class Weights:
    """The weights of each micro-batch: one for each term, or a single one if they all agree."""

    of_micro_batches: list[list[float]]
    # The whole batch's loss, where a weighted sum of the micro-batches' losses would not give it.
    loss: float | None = None

    @property
    def uniform(self) -> bool:
        return self.loss is None

    def are_close_to(self, others: Iterable[Sequence[float]]) -> bool:
        """Compare with other weights. Either side may have a single weight for all of the terms."""
        return all(
            math.isclose(own[index % len(own)], other[index % len(other)], rel_tol=1e-11)
            for own, other in zip(self.of_micro_batches, others, strict=True)
            for index in range(max(len(own), len(other)))
        )

    @classmethod
    def plain(cls, weights: Sequence[float]) -> Weights:
        return cls([[weight] for weight in weights])


@dataclass(frozen=True)
class WeightingRules:
    """The rules for all the terms of the losses that have one signature."""

    signature: tuple[str, ...]  # Empty if the loss is taken as one term, however it was built.
    rules: tuple[Rule, ...]
    # The terms that were 0, or switched off, when the gradients were compared.
    unchecked: frozenset[int] = frozenset()

    @classmethod
    def presumed(cls, summary: LossSummary) -> WeightingRules:
        """The rules that the graph alone suggests."""
        presumed = tuple(rules.presume(summary, index) for index in range(len(summary.terms)))
        if summary.signature and len(presumed) == 1 and presumed[0].kind == "undecided":
            # A lone term is not a regulariser. Without a visible sum, a mean is by far the likelier.
            is_sum = summary.signature[-1] == "Sum" or "Loss" in summary.signature[-1]
            presumed = (Rule("sum" if is_sum else "samples", presumed=True),)
        return cls(summary.signature, presumed)

    @classmethod
    def inferred(
        cls, whole: LossSummary, pieces: Sequence[LossSummary], tolerance: float, known: WeightingRules | None
    ) -> WeightingRules:
        if not all(piece.matches(whole.signature) for piece in pieces):
            whole, pieces = whole.undivided(), [piece.undivided() for piece in pieces]
        pieces = [piece for piece in pieces if piece.signature == whole.signature]
        known = known if known is not None and known.signature == whole.signature else None
        fallback = cls.presumed(whole)
        if not whole.terms or len(pieces) < 2:
            return known or fallback
        found = [
            rules.infer(whole, pieces, index, tolerance, known.rules[index] if known else None) or presumed
            for index, presumed in enumerate(fallback.rules)
        ]
        return cls(whole.signature, tuple(found), known.unchecked if known else frozenset())

    @property
    def is_sum(self) -> bool:
        return all(rule.kind == "sum" for rule in self.rules)

    @property
    def may_be_uniform(self) -> bool:
        """Whether one weight for each micro-batch may be enough, which needs no counting pass."""
        return self.is_sum or all(rule.kind in ("count", "labels", "samples") for rule in self.rules)

    def covers(self, summary: LossSummary) -> bool:
        return not self.signature or summary.matches(self.signature)

    def count(self, summary: LossSummary) -> float:
        """What the micro-batch adds to the denominator of the first term."""
        if not self.signature:
            return summary.rows
        return self.rules[0].denominator(summary, 0) if summary.signature == self.signature else 0.0

    def needs_results(self, summary: LossSummary) -> bool:
        """Whether each term's value is needed, as it is to tell no targets from a single target."""
        if summary.loss == 0 or summary.signature != self.signature:
            return False
        if any(summary.terms[index].coefficient for index in self.unchecked):
            return True  # Such a term needs a check as soon as it has a value.
        return any(rule.may_be_clamped(summary, index) for index, rule in enumerate(self.rules))

    def unchecked_with_values(self, pieces: Sequence[LossSummary]) -> frozenset[int]:
        filled = [piece for piece in pieces if piece.signature == self.signature]
        return self.unchecked & {index for piece in filled for index in piece.terms_with_values()}

    def shares(self, piece: LossSummary, whole: LossSummary) -> list[float]:
        """The weights of one micro-batch, given the whole batch's summary."""
        if not self.signature or not piece.matches(whole.signature):
            return [1.0 if self.is_sum else piece.rows / whole.rows]
        if piece.signature != self.signature or whole.signature != self.signature:
            return [0.0]
        return [rule.share(piece, whole, index) for index, rule in enumerate(self.rules)] or [0.0]

    def is_clamped_unevenly(self, pieces: Sequence[LossSummary]) -> bool:
        """Whether a clamp on a mean passes the gradient of only some of the micro-batches."""
        filled = [piece for piece in pieces if self.signature and piece.signature == self.signature]
        slopes = {
            tuple(term.slopes for term in piece.terms) for piece in filled if not math.isnan(piece.loss)
        }
        return len(slopes) > 1

    def is_a_guess(self, pieces: Sequence[LossSummary]) -> bool:
        filled = [piece for piece in pieces if piece.signature == self.signature]
        return any(rule.is_a_guess(filled, index) for index, rule in enumerate(self.rules))

    def weights(self, pieces: Sequence[LossSummary]) -> Weights:
        if not self.signature:
            return Weights.plain(self.rules[0].weights([piece.undivided() for piece in pieces], 0))
        filled = [piece for piece in pieces if piece.signature == self.signature]
        if not filled or not self.rules:
            return Weights.plain([0.0] * len(pieces))
        by_term = [rule.weights(filled, index) for index, rule in enumerate(self.rules)]
        by_piece = iter([list(weights) for weights in zip(*by_term, strict=True)])
        table = [next(by_piece) if piece.signature == self.signature else [0.0] for piece in pieces]
        if all(math.isclose(w, row[0], rel_tol=COUNT_TOLERANCE) for row in table for w in row):
            return Weights.plain([row[0] for row in table])
        return Weights(table, _whole_loss(filled, by_term))


def _whole_loss(pieces: Sequence[LossSummary], by_term: Sequence[Sequence[float]]) -> float:
    columns = ((index, zip(weights, pieces, strict=True)) for index, weights in enumerate(by_term))
    terms = sum(w * piece.terms[index].value for index, pairs in columns for w, piece in pairs if w)
    # Constants, such as the 1 of `1 - dice`, are in the loss but not in the graph.
    rests = [(p.rows, p.loss - sum(term.value for term in p.terms[: len(by_term)])) for p in pieces]
    rests = [(rows, rest) for rows, rest in rests if math.isfinite(rest)]
    return terms + sum(rows * rest for rows, rest in rests) / max(sum(rows for rows, _ in rests), 1)
