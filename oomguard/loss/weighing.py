"""Find the weights for one split batch, with as few extra forward passes as its loss allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn, Protocol

from oomguard.batches import Batch
from oomguard.context import Setting
from oomguard.errors import CannotRecover, Restart
from oomguard.loss.graph import NO_LOSS, Reading
from oomguard.loss.rules import shares
from oomguard.loss.terms import Recipe, Weights
from oomguard.loss.weigher import BUILT_DIFFERENTLY, CANNOT_TELL, RunningWeights, Weigher, whole_loss
from oomguard.memory.readback import Scalars

Spans = Sequence[tuple[int, int]]

# Under a loss scale, gradients that were further than this from their final size may have overflowed.
_SCALED_CORRECTIONS = (0.5, 16.0)
_CLAMPED = (
    "the loss clamps a mean over the batch, or takes its absolute value, and the micro-batches of one batch "
    "fell on different sides. Clamp each sample's value instead."
)


class SplitAttempt(Protocol):
    """What the weights need from the attempt that they are for. Each of these may raise `Restart`."""

    def read_parts(self) -> list[Reading]:
        """Run the forward pass of each part, and roll them back."""

    def require_check(self, lead: Reading, parts: Sequence[Reading]) -> None:
        """Have a loss like that of the part `lead` checked, unless it has been."""

    def differs(self, reason: str) -> None:
        """Note that the result will not be exact."""


class Weighing:
    """The weights of one batch's parts, through all attempts at it.

    The usual loss is weighted as the parts go by. Whatever that cannot handle raises `Restart`, and
    the next attempt begins with a pass that only counts.
    """

    def __init__(self, setting: Setting, weigher: Weigher, batch: Batch, scaled: bool) -> None:
        self._setting, self._weigher, self._batch, self._scaled = setting, weigher, batch, scaled
        self._spans: Spans = ()
        self._count_first = False
        self._known: Weights | None = None
        self._running: RunningWeights | None = None
        self.readings: list[Reading] = []
        self.weights = Weights([])
        self.correction = 1.0
        self.loss = 0.0

    @property
    def needs_terms(self) -> bool:
        return self._known is not None and not self._known.uniform

    def prepare(self, spans: Spans, attempt: SplitAttempt) -> None:
        self._spans, self.readings, self._running = spans, [], None
        self._known = self.given_weights(spans)
        # The correction at the end would be wrong once the ranks have mixed their gradients.
        count_first = self._count_first or self._weigher.counts_first or self._setting.ranks.in_lockstep
        if self._known is None and count_first:
            self._known = self._count(attempt)

    def given_weights(self, spans: Spans) -> Weights | None:
        weighting = self._setting.options.weighting
        if callable(weighting):
            counts = list(map(float, Scalars().read_all([weighting(self._batch.cut(*s)) for s in spans])))
            if not all(count >= 0 for count in counts):
                raise CannotRecover(f"`weighting` must return a count of 0 or more, and returned {counts}.")
            return Weights.plain(shares(counts))
        if weighting == "samples":
            return Weights.plain(shares([stop - start for start, stop in spans]))
        return Weights.plain([1.0] * len(spans)) if weighting == "sum" else None

    def weigh(self, reading: Reading, attempt: SplitAttempt) -> Sequence[float]:
        """The weights for the next part."""
        self.readings.append(reading)
        if self._known is not None:
            if self._setting.options.weighting != "auto" and reading.signature != NO_LOSS:
                attempt.require_check(reading, [reading])
            return self._known.of_parts[len(self.readings) - 1]
        if self._running is None and reading.signature == NO_LOSS:
            return [0.0]
        if self._running is None:
            self._running = self._start_running(reading, attempt)
        recipe = self._running.recipe
        if recipe.needs_results(reading):
            self._weigher.count_first()
        if not recipe.covers(reading) or recipe.needs_results(reading) or self._mixes_none():
            self._restart_counting()
        return [self._running.next(reading)]

    def conclude(self, attempt: SplitAttempt) -> None:
        """Once every part has been weighed, settle the weights, the correction and the loss."""
        self.correction = 1.0
        if self._running is None:
            self.weights = self._known or Weights.plain([0.0] * len(self.readings))
        else:
            self.weights = self._running.recipe.weights(self.readings)
            correction = self._running.correction(self.weights)
            if correction is None:
                self._weigher.count_first()
            low, high = _SCALED_CORRECTIONS
            if correction is None or (self._scaled and not low <= correction <= high):
                self._restart_counting()
            self.correction = correction
            if self._running.recipe.is_a_guess(self.readings):
                attempt.differs(CANNOT_TELL.format(""))
            if self._running.recipe.is_clamped_unevenly(self.readings):
                attempt.differs(_CLAMPED)
        if self._mixes_none():
            attempt.differs(BUILT_DIFFERENTLY.format(""))
        self.loss = whole_loss(self.readings, self.weights)

    def _start_running(self, reading: Reading, attempt: SplitAttempt) -> RunningWeights:
        if reading.compiled:
            self._weigher.count_first()
        # Nothing can be learned from an empty part. Counting finds one that is not.
        known = self._weigher.recipe_for(reading)
        if reading.compiled or not reading.terms or (reading.is_empty and (known is None or known.unchecked)):
            self._restart_counting()
        if known is not None and known.needs_results(reading):
            self._weigher.count_first()
            self._restart_counting()
        recipe = self._recipe(reading, [reading], attempt)
        if not recipe.may_be_uniform:
            self._weigher.count_first()
            self._restart_counting()
        return RunningWeights(recipe, self._spans[-1][1])

    def _recipe(self, lead: Reading, parts: Sequence[Reading], attempt: SplitAttempt) -> Recipe:
        attempt.require_check(lead, parts)
        return self._weigher.recipe_for(lead) or self._weigher.learn(Recipe.presumed(lead))

    def _count(self, attempt: SplitAttempt) -> Weights:
        readings = attempt.read_parts()
        lead = next((reading for reading in readings if not reading.is_empty), readings[0])
        recipe = self._recipe(lead, readings, attempt)
        matched = all(recipe.covers(reading) for reading in readings)
        if self._setting.ranks.any(not matched):
            attempt.differs(BUILT_DIFFERENTLY.format(""))
        if self._setting.ranks.any(recipe.is_a_guess(readings)):
            attempt.differs(CANNOT_TELL.format(""))
        if self._setting.ranks.any(recipe.is_clamped_unevenly(readings)):
            attempt.differs(_CLAMPED)
        if not matched:
            return Weights.plain(
                [1.0] * len(readings) if recipe.is_sum else shares([r.rows for r in readings])
            )
        weights = recipe.weights(readings)
        if not weights.uniform or not recipe.may_be_uniform or any(map(recipe.needs_results, readings)):
            self._weigher.count_first()
        elif self._weigher.counts_first:
            self._weigher.counted_needlessly()
        return weights

    def _mixes_none(self) -> bool:
        return len({reading.signature == NO_LOSS for reading in self.readings}) > 1

    def _restart_counting(self) -> NoReturn:
        self._count_first = True
        raise Restart
