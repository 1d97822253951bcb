"""Find the weights for one split batch, with as few extra forward passes as its loss allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

from oomguard.batches import Batch
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.compiled import uncompiled
from oomguard.memory.readback import Scalars
from oomguard.memory.recognise import is_oom
from oomguard.step.loss.graph import NO_LOSS, Reading
from oomguard.step.loss.player import Stage
from oomguard.step.loss.recipe import Recipe, Weights
from oomguard.step.loss.rehearsal import Rehearsal
from oomguard.step.loss.rules import shares
from oomguard.step.loss.weigher import RunningWeights, Weigher, whole_loss
from oomguard.step.setting import Setting

Spans = Sequence[tuple[int, int]]

# Under a loss scale, gradients that were further than this from their final size may have overflowed.
_SCALED_CORRECTIONS = (0.5, 16.0)
_BUILT_DIFFERENTLY = (
    "the step builds its loss differently for different micro-batches of one batch (a term under an `if`, "
    "or None for some of them), so their denominators cannot be matched up. Compute the same terms for "
    "every batch, and mask them instead."
)
_NO_PARTNER = (
    "the step pairs each sample with a random other, as mixup does, and a micro-batch of one has no other. "
    "Set `min_micro_batch_size`, or mix the samples in the loader."
)
_CANNOT_TELL = (
    "the guard could not tell what the whole batch's loss is divided by, and had to guess. Set "
    '`weighting` to "samples", "sum", or a function that returns the denominator.'
)


class Weighing:
    """Lives through all attempts at one batch.

    The usual loss is weighted as the parts go by. Whatever that cannot handle raises `Restart`, and
    the next attempt begins with a rehearsal or with a pass that only counts.
    """

    def __init__(self, setting: Setting, weigher: Weigher, batch: Batch, scaled: bool) -> None:
        self._setting, self._weigher, self._batch, self._scaled = setting, weigher, batch, scaled
        self._spans: Spans = ()
        self._rehearsal: Rehearsal | None = None
        self._may_rehearse = True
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

    def prepare(self, spans: Spans, stage: Callable[[], Stage]) -> None:
        self._spans, self.readings, self._running = spans, [], None
        self._rehearse(stage)
        has_a_single_row = spans[-1][1] - spans[-1][0] == 1
        if self._setting.ranks.any(self._weigher.pairs_rows and has_a_single_row):
            self._give_up_on_exactness(_NO_PARTNER)
        self._known = self.given_weights(spans)
        # The correction at the end would be wrong once the ranks have mixed their gradients.
        count_first = self._count_first or self._weigher.counts_first or self._setting.ranks.in_lockstep
        if self._known is None and count_first:
            self._known = self._count(stage())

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

    def weigh(self, reading: Reading, start: int) -> Sequence[float]:
        """The weights for the next part."""
        self.readings.append(reading)
        if self._known is not None:
            if self._setting.options.weighting != "auto" and reading.signature != NO_LOSS:
                self._consider_rehearsing(None, start, unknown=not self._weigher.rehearsed)
            return self._known.of_parts[len(self.readings) - 1]
        if self._running is None and reading.signature == NO_LOSS:
            return [0.0]
        if self._running is None:
            self._running = self._start_running(reading, start)
        recipe = self._running.recipe
        if recipe.needs_results(reading):
            self._weigher.count_first()
        if not recipe.covers(reading) or recipe.needs_results(reading) or self._mixes_none():
            self._restart_counting()
        return [self._running.next(reading)]

    def conclude(self) -> None:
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
                self._give_up_on_exactness(_CANNOT_TELL)
        if self._mixes_none():
            self._give_up_on_exactness(_BUILT_DIFFERENTLY)
        self.loss = whole_loss(self.readings, self.weights)

    def scale_down_rehearsal(self, error: Exception) -> bool:
        """After an error: whether a rehearsal had it. The next attempt then tries a smaller one."""
        if self._rehearsal is None or not self._rehearsal.possible:
            return False
        self._rehearsal.scale_down()
        if not is_oom(error):
            self._weigher.check_error = f"{type(error).__name__}: {error}".splitlines()[0]
        return True

    def _rehearse(self, stage: Callable[[], Stage]) -> None:
        if self._rehearsal is None:
            return
        if self._rehearsal.possible:
            with uncompiled():
                self._rehearsal.run(stage(), self._weigher)
            if self._rehearsal.goes_on:
                raise Restart
            if self._setting.ranks.any(self._weigher.coupling is not None):
                self._weigher.coupling = self._weigher.coupling or "it does so on another rank."
        self._weigher.verified = not self._setting.ranks.any(not self._weigher.verified)  # They plan alike.
        self._rehearsal = None
        self._weigher.rehearsed = True
        raise Restart  # What was learned may call for another remedy.

    def _consider_rehearsing(self, recipe: Recipe | None, start: int, unknown: bool) -> None:
        """Only ever after a part's forward pass has fitted, so that a hopeless batch costs no rehearsal."""
        if not self._may_rehearse:
            return
        ranks, remedies = self._setting.ranks, self._setting.remedies
        coupled = self._setting.inventory.training_batch_norm() is not None
        again = not unknown and not coupled and self._weigher.wants_second_look(recipe)
        wanted = ranks.any(unknown or again)
        self._may_rehearse = False  # Only now: ranks in lockstep must have all come this far.
        if wanted:
            smallest = max(remedies.smallest_part, self._setting.options.min_micro_batch_size)
            rows, part_size = ranks.least(self._spans[-1][1]), ranks.least(self._spans[0][1])
            self._rehearsal = Rehearsal(rows, start, part_size, smallest)
            raise Restart

    def _start_running(self, reading: Reading, start: int) -> RunningWeights:
        if reading.compiled:
            self._weigher.count_first()
        # Nothing can be learned from an empty part. Counting finds one that is not.
        if (
            reading.compiled
            or not reading.terms
            or (reading.is_empty and not self._weigher.recipe_for(reading))
        ):
            self._restart_counting()
        recipe = self._recipe(reading, start)
        if not recipe.may_be_uniform:
            self._weigher.count_first()
            self._restart_counting()
        return RunningWeights(recipe, self._spans[-1][1])

    def _recipe(self, reading: Reading, start: int) -> Recipe:
        recipe = self._weigher.recipe_for(reading)
        self._consider_rehearsing(recipe, start, unknown=recipe is None and bool(reading.terms))
        return recipe or self._weigher.learn(Recipe.presumed(reading))

    def _count(self, stage: Stage) -> Weights:
        with uncompiled():
            readings = [stage.read(*span).reading for span in self._spans]
        stage.snapshot.restore()
        lead = next((index for index, reading in enumerate(readings) if not reading.is_empty), 0)
        recipe = self._recipe(readings[lead], self._spans[lead][0])
        matched = all(recipe.covers(reading) for reading in readings)
        if self._setting.ranks.any(not matched):
            self._give_up_on_exactness(_BUILT_DIFFERENTLY)
        if self._setting.ranks.any(recipe.is_a_guess(readings)):
            self._give_up_on_exactness(_CANNOT_TELL)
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

    def _give_up_on_exactness(self, why: str) -> None:
        if self._weigher.coupling is None:
            self._weigher.coupling = why
            raise Restart
