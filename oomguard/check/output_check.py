"""Check that the joined outputs of an evaluation batch are what its rows give together."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from oomguard.backoff import Backoff
from oomguard.batches import Batch, CannotSplit
from oomguard.batches.leaves import is_number
from oomguard.check.comparison import HALF, distance, percent, samples_of
from oomguard.check.findings import repeats
from oomguard.check.order import can_shuffle, shuffles
from oomguard.check.repeatable import QUANTILES, Repeatable, repeatable
from oomguard.check.trials import NO_ROOM, obstacle_of, trial_sizes
from oomguard.check.whole_values import Comparison, Part, WholeValues
from oomguard.context import RunContext
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense
from oomguard.memory.recognise import is_oom
from oomguard.rollback.transaction import Snapshot

# After so many, a step whose outputs keep changing is checked only at the usual gaps.
_MAX_SITUATIONS = 16
_MAX_NAMED = 64
_MAX_TAKES = 4  # Sets of rows in one check.
# A label that was picked by `argmax` may change with rounding, but only now and then.
_SHARE_OF_TIPPED_LABELS = 0.1


@dataclass
class OutputFindings:
    """What the checks have found out about the outputs of one step function.

    Attributes:
        has_numbers: Whether it returns or logs single numbers, whose formulas are then traced.
        has_compared: Whether any check has run to its end.
        uneven_padding: The fields that have had it. None while no number may add up only by chance.
        named: The values that a note has named.
    """

    whole_values: WholeValues = field(default_factory=WholeValues)
    has_numbers: bool = False
    has_compared: bool = False
    uneven_padding: frozenset[tuple[int, int]] | None = None
    named: set[str] = field(default_factory=set)
    _situations: set[Hashable] = field(default_factory=set)
    _repeats: Backoff = field(default_factory=repeats)

    def check_is_due(self, first: Part, cut: Hashable) -> bool:
        """Ask once for each split batch. A step that returns and logs nothing is never checked."""
        if first.numbers() and not self.has_numbers:  # This part ran without a trace, and shows no formula.
            self.has_numbers = True
            return True
        is_new = self.note_situation(first, cut)
        return bool(first.values) and (is_new or self._repeats.due())

    def note_situation(self, part: Part, cut: Hashable) -> bool:
        """Returns whether these names and formulas are new. With a `cut`, each cut is checked."""
        names = frozenset(map(without_indices, part.values))
        formulas = (part.trace.formula_of(value) for value in part.numbers().values() if part.trace)
        situation = (names, frozenset(one.signature for one in formulas if one), cut, self.uneven_padding)
        if situation in self._situations or (cut is None and len(self._situations) >= _MAX_SITUATIONS):
            return False
        self._situations.add(situation)
        return True


@dataclass
class EvaluatedStep:
    """What a check borrows from the batch that it interrupts."""

    context: RunContext
    batch: Batch
    snapshot: Snapshot
    device: torch.device
    run: Callable[[Any, int], Part]
    # Joins the parts' outputs with no rule for their numbers, and returns all that they hold by name.
    join: Callable[[Sequence[Part]], Mapping[str, Any]]


class OutputCheck:
    """Compares the rows of one part, run together and in two halves. Each try takes an attempt of its own.

    Attributes:
        numbers: The names of the single numbers that the step gives.
        differences: By name, how each value that does not add up differs.
        arrays_differ: Some of those are arrays of the right shape, with other values.
        obstacle: Why nothing could be compared.
        loss_follows_order: A loss differs, and also changes when the rows are shuffled.
    """

    def __init__(self, findings: OutputFindings, context: RunContext, first: Part) -> None:
        self.differences: dict[str, str] = {}
        self.arrays_differ = False
        self.obstacle: str | None = None
        self.loss_follows_order = False
        self.numbers = list(first.numbers())
        self._findings, self._part_size = findings, first.rows
        self._has_compared = self._has_shuffled = False
        part_size = context.ranks.least(first.rows)
        smallest = context.remedies.smallest
        self._sizes = trial_sizes(part_size - part_size % 2, smallest) or [2 * smallest]
        self._own_precision = False
        self._autocast_was_off = False
        self._failures = 0  # Not yet acted on, since the ranks cannot vote in `failed`.

    def failed(self, error: Exception) -> None:
        self._failures += 1
        if not is_oom(error) or self.obstacle is None:
            self.obstacle = obstacle_of(error)

    def run(self, step: EvaluatedStep) -> None:
        while self._failures:
            if not self._own_precision and step.context.ranks.any(self._autocast_was_off):
                self._own_precision = True
            else:
                del self._sizes[:1]
            self._failures -= 1
        if self._sizes and not self._has_compared:
            with self._repeatable(step) as mode:
                self._compare(step, self._sizes[0], mode)
            self._has_compared, self.obstacle = True, None
        is_rejected = self.obstacle not in (None, NO_ROOM)
        losses = [
            name for name in self.numbers if "loss" in name and (is_rejected or name in self.differences)
        ]
        if losses and can_shuffle(step.context) and not self._has_shuffled:
            self._has_shuffled = True
            with self._repeatable(step) as mode:
                self._test_order(step, losses[0], mode)

    @contextmanager
    def _repeatable(self, step: EvaluatedStep) -> Iterator[Repeatable]:
        with repeatable(step.context.model_index, step.device, QUANTILES[0], self._own_precision) as mode:
            try:
                yield mode
            finally:
                self._autocast_was_off = mode.autocast_was_off

    def _compare(self, step: EvaluatedStep, rows: int, mode: Repeatable) -> None:
        """Goes on to other rows while some number may add up only by chance."""
        comparisons: list[Comparison] = []
        middle, last = _middle_rows(step, rows)[0], (step.batch.rows or rows) - rows
        for take in range(_MAX_TAKES):
            start = (middle + take * (rows + 1)) % (last + 1)
            comparisons.append(self._compare_rows(step, start, rows, mode))
            first, learn = comparisons[0], self._findings.whole_values.learn
            pieces = [piece.numbers() for piece in first.pieces]
            # The items of a list with one for each sample have other names in the pieces.
            names = [name for name in first.whole.numbers() if all(name in piece for piece in pieces)]
            is_chained = len(first.whole.values) > len(first.pieces[0].values)
            names = [name for name in names if name == without_indices(name) or not is_chained]
            results = {name: learn(name, comparisons, _limit(mode)) for name in names}
            if not step.context.ranks.any(None in results.values()):
                break
            self._findings.uneven_padding = self._findings.uneven_padding or frozenset()
        for name in first.whole.numbers():
            if results.get(name, name in first.joined_rightly) is False:
                self.differences[name] = _gap_of_mean(name, comparisons)

    def _compare_rows(self, step: EvaluatedStep, start: int, rows: int, mode: Repeatable) -> Comparison:
        """Notes the arrays that differ, and lets go of them."""
        middle, stop = start + rows // 2, start + rows
        (whole,) = _run(step, [(step.batch.cut(start, stop), rows)])
        pieces = _run(step, [(step.batch.cut(a, b), b - a) for a, b in ((start, middle), (middle, stop))])
        try:
            joined = step.join(pieces)
        except CannotSplit:
            joined = None  # Joining the real parts will say why, if they are no different.
        numbers, joined_rightly = whole.numbers(), set[str]()
        for name, expected in whole.values.items() if joined is not None else ():
            assert joined is not None
            difference = (
                _difference(expected, joined[name], _limit(mode)) if name in joined else "it had no place"
            )
            if difference is None:
                joined_rightly.add(name)
            elif name not in numbers:
                self.differences[name] = difference
                self.arrays_differ |= difference.endswith("%")
        whole, *pieces = (replace(part, output=None, values=part.numbers()) for part in (whole, *pieces))
        return Comparison(whole, pieces, joined_rightly if joined is not None else set(numbers))

    def _test_order(self, step: EvaluatedStep, name: str, mode: Repeatable) -> None:
        rows = self._part_size
        orders = shuffles(step.batch, step.context, _middle_rows(step, rows))
        first, *others = (float(_run(step, [(data, rows)])[0].values[name]) for data in orders)
        self.loss_follows_order = all(distance([first], [other]) > _limit(mode) for other in others)


def without_indices(name: str) -> str:
    return re.sub(r"\[\d+\]", "", name)


def note_on_difference(name: str, difference: str) -> str:
    return (
        f"In a split evaluation batch, {name} is not what the whole batch gives: on a few rows, "
        f"{difference}. It depends on the other samples of the batch, or has a denominator that the guard "
        "cannot see. Use a batch that fits, or return a value for each sample and reduce it afterwards."
    )


def note_on_obstacle(names: Sequence[str], obstacle: str) -> str:
    listed = ", ".join(names[:_MAX_NAMED]) + " and others" * (len(names) > _MAX_NAMED)
    return (
        f"The guard could not check {listed} of a split evaluation batch, because {obstacle}. "
        "A number that is no mean over samples may differ from the whole batch's."
    )


def _middle_rows(step: EvaluatedStep, rows: int) -> tuple[int, int]:
    """There two kinds of row meet, in a batch that holds one kind after the other."""
    start = ((step.batch.rows or rows) - rows) // 2
    return start, start + rows


def _limit(mode: Repeatable) -> float:
    """The difference in a number that is worth a note."""
    return min(10 * mode.tolerance.loss, HALF.loss)


def _run(step: EvaluatedStep, pieces: Sequence[tuple[Any, int]]) -> list[Part]:
    step.snapshot.restore()
    random_state, parts = step.snapshot.random_state(), []
    for data, rows in pieces:
        random_state.restore()
        parts.append(step.run(data, rows))
    return parts


def _difference(expected: Any, found: Any, limit: float) -> str | None:
    if is_number(expected) and is_number(found):
        gap = distance([complex(expected)], [complex(found)])  # type: ignore[list-item]
        return f"it differed by {percent(gap)}" if gap > limit else None
    if not is_array(found) or expected.shape != found.shape:
        return f"its shape was {tuple(getattr(found, 'shape', ()))} instead of {tuple(expected.shape)}"
    first, second = (samples_of([_as_tensor(array)])[0] for array in (expected, found))
    if all(isinstance(value, int) for value in first):
        gap = sum(a != b for a, b in zip(first, second, strict=True)) / (len(first) or 1)
        limit = (
            _SHARE_OF_TIPPED_LABELS if limit < HALF.loss else 1.0
        )  # In half precision any of them may tip.
    else:
        gap, limit = distance(first, second), 5 * limit
    return f"it differed by {percent(gap)}" if gap > limit else None


def _as_tensor(array: Any) -> Tensor | None:
    if isinstance(array, Tensor):
        return array.contiguous() if is_dense(array) and not (array.is_meta or array.is_quantized) else None
    return (
        torch.tensor(array.flat[:: array.size // 256 | 1].tolist(), device="cpu")
        if array.dtype.kind in "biuf"
        else None
    )


def _gap_of_mean(name: str, comparisons: Sequence[Comparison]) -> str:
    gaps = [
        distance([float(one.whole.values[name])], [fmean(float(piece.values[name]) for piece in one.pieces)])
        for one in comparisons
        if all(name in part.values for part in (one.whole, *one.pieces))
    ]
    return f"it differed by {percent(max(gaps))}" if gaps else "only the rows together gave it"
