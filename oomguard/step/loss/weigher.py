"""What is known about one step's loss, and the weights for a batch that is being split."""

from __future__ import annotations

import math
from collections.abc import Sequence

from oomguard.reporting.caveats import Caveat
from oomguard.step.loss.graph import Reading
from oomguard.step.loss.recipe import Recipe, Weights
from oomguard.step.loss.rules import COUNT_TOLERANCE
from oomguard.step.occasionally import Occasionally

# Ways of building its loss that one step may have. The oldest is forgotten, and learned again.
MAX_RECIPES = 64
# After its terms have needed different weights, a loss is counted first for this many batches.
_COUNTED_BATCHES = 50


def split_changes_result(because: str) -> Caveat:
    return Caveat.of("inexact", f"Splitting the batch changes the result, because {because}")


class Weigher:
    """Attributes:
    coupling: Why this loss cannot be split without changing it, once that is known.
    verified: Whether a rehearsal has compared the split loss with the whole one.
    carried: The attributes in which one call leaves a state for the next.
    pairs_rows: Whether the step shuffles its rows, as mixup does to find each a partner.
    check_error: The last error, other than an OOM, that the step raised in a rehearsal.
    has_split: Whether any batch has been run in parts.
    """

    def __init__(self) -> None:
        self.coupling: str | None = None
        self.verified = False
        self.rehearsed = False
        self.carried: set[str] = set()
        self.pairs_rows = False
        self.check_error: str | None = None
        self.has_split = False
        self._recipes: dict[tuple[str, ...], Recipe] = {}
        self._second_look = Occasionally()
        self._batches_to_count = 0

    def caveat(self) -> Caveat | None:
        """What is known against splitting this step's batches."""
        if self.coupling is not None:
            return split_changes_result(self.coupling)
        if self.verified or not self.rehearsed:
            return None
        if self.check_error is None:
            why = "it could not compare every term of the loss"
        else:
            why = f"the step raised an error on a few rows ({self.check_error})"
        return Caveat(
            "unchecked",
            f"The guard could not check that splitting keeps the result, because {why}.",
            "It does if the loss is a sum or a mean over independent samples.",
        )

    def recipe_for(self, reading: Reading) -> Recipe | None:
        return self._recipes.get(reading.signature) or self._recipes.get(())

    def learn(self, recipe: Recipe) -> Recipe:
        self._recipes[recipe.signature] = recipe
        if len(self._recipes) > MAX_RECIPES:
            del self._recipes[next(iter(self._recipes))]
        return recipe

    def carries(self, attributes: set[str]) -> None:
        if attributes:
            self.carried |= attributes
            self.coupling = (
                f"each call of the step reads what the last one left in `{min(attributes)}`, such as a "
                "hidden state, and a micro-batch would get another's. Keep that in the batch, with a row for "
                "each sample."
            )

    def wants_second_look(self, recipe: Recipe | None) -> bool:
        """Ask once a batch. Other rows may show what the rehearsed ones could not.

        A loss that has passed is left alone: once it is small, rounding would pass for coupling.
        """
        settled = self.verified and (recipe is None or recipe.settled)
        return not settled and self.coupling is None and self._second_look.due()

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

    def __init__(self, recipe: Recipe, rows: int) -> None:
        self.recipe = recipe
        self._rows = rows
        self._estimate = 0.0
        self._used: list[float] = []

    def next(self, reading: Reading) -> float:
        if self.recipe.is_sum:
            weight = float(self.recipe.signature in ((), reading.signature))
        else:
            count = self.recipe.count(reading)
            self._estimate = self._estimate or count * self._rows / reading.rows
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


def whole_loss(parts: Sequence[Reading], weights: Weights) -> float:
    if weights.loss is not None:
        return weights.loss
    weighted = [w[0] * part.loss for w, part in zip(weights.of_parts, parts, strict=True) if w[0]]
    # With no targets at all, the whole batch gives what each part gave: NaN, or 0 if it is clamped.
    return sum(weighted) if weighted else parts[0].loss
