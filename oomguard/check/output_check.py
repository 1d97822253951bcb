"""Check that the joined outputs of an evaluation batch are what its rows give together."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.backoff import Backoff
from oomguard.batches import Batch, CannotSplit
from oomguard.batches.leaves import is_number
from oomguard.check.comparison import HALF, distance, percent, samples_of
from oomguard.check.cuts import can_shuffle, shuffles
from oomguard.check.findings import repeats
from oomguard.check.repeatable import QUANTILES, Repeatable, repeatable
from oomguard.check.room import NO_ROOM, obstacle_of, sizes_to_compare
from oomguard.check.whole_values import Comparison, StepCall, WholeValues
from oomguard.context import Attempter, RunContext
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense
from oomguard.loss.labels import UnevenPadding
from oomguard.memory.recognise import is_oom
from oomguard.reporting.journal import MAX_CAVEATS, Journal
from oomguard.rollback.transaction import Transaction

# After so many, a step whose outputs keep changing is checked only at the usual gaps.
_MAX_CASES = 16
_MAX_NAMED = 64
_MAX_ROW_SETS = 4  # Sets of rows in one check.
# A label that was picked by `argmax` may change with rounding, but only now and then.
_SHARE_OF_TIPPED_LABELS = 0.1


@dataclass
class OutputFindings:
    """What the checks have found out about the outputs of one step function.

    Attributes:
        has_numbers: Whether it returns or logs single numbers, whose formulas are then traced.
        has_compared: Whether any check has run to its end.
        uneven_padding: The fields that have had it. None while no number may add up only by chance.
        state_is_checked: Whether a split batch has been watched for a state carried between calls.
    """

    whole_values: WholeValues = field(default_factory=WholeValues)
    has_numbers: bool = False
    has_compared: bool = False
    uneven_padding: frozenset[tuple[int, int]] | None = None
    state_is_checked: bool = False
    _named: set[str] = field(default_factory=set)
    _cases: set[Hashable] = field(default_factory=set)
    _repeats: Backoff = field(default_factory=repeats)

    def check_is_due(self, first: StepCall, cut: Hashable) -> bool:
        """Ask once for each split batch. A step that returns and logs nothing is never checked."""
        if first.numbers() and not self.has_numbers:  # This part ran without a trace, and shows no formula.
            self.has_numbers = True
            return True
        is_new = self.note_case(first, cut)
        return bool(first.values) and (is_new or self._repeats.due())

    def note_padding_of(self, batch: Batch) -> None:
        if self.uneven_padding is not None:
            self.uneven_padding = UnevenPadding(batch.tensors(), self.uneven_padding).so_far()

    def record(self, verdict: OutputVerdict, numbers: Sequence[str], journal: Journal) -> None:
        if verdict.obstacle and numbers and not self.has_compared:
            journal.note(note_on_obstacle(numbers, verdict.obstacle))
        self.has_compared |= verdict.obstacle is None
        for name, difference in verdict.differences.items():
            self.note_once(name, _note_on_difference(name, difference), journal)

    def note_once(self, name: str, note: str, journal: Journal) -> None:
        """A list has a name for each item, and gets one note for them all."""
        if without_indices(name) not in self._named and len(self._named) < MAX_CAVEATS:
            self._named.add(without_indices(name))
            journal.note(note)

    def note_case(self, call: StepCall, cut: Hashable) -> bool:
        """Returns whether these names and formulas are new. With a `cut`, each cut is checked."""
        names = frozenset(map(without_indices, call.values))
        formulas = (call.trace.formula_of(value) for value in call.numbers().values() if call.trace)
        case = (names, frozenset(one.signature for one in formulas if one), cut, self.uneven_padding)
        if case in self._cases or (cut is None and len(self._cases) >= _MAX_CASES):
            return False
        self._cases.add(case)
        return True


class EvaluatedStep(NamedTuple):
    """What the output check borrows from the batch that it interrupts.

    Attributes:
        smallest: The fewest samples that a micro-batch may have.
        call: Calls the step on a copy of so many rows.
        join: Joins the outputs of some calls with no rule for their numbers, and names their values.
    """

    context: RunContext
    batch: Batch
    transaction: Transaction
    device: torch.device
    smallest: int
    call: Callable[[Any, int], StepCall]
    join: Callable[[Sequence[StepCall]], Mapping[str, Any]]


@dataclass
class OutputVerdict:
    """What an output check has found.

    Attributes:
        differences: By name, how each value that does not add up differs.
        arrays_differ: Some of those are arrays of the right shape, with other values.
        obstacle: Why nothing could be compared.
        loss_follows_order: A loss differs, and also changes when the rows are shuffled.
    """

    differences: dict[str, str] = field(default_factory=dict)
    arrays_differ: bool = False
    obstacle: str | None = None
    loss_follows_order: bool = False


class OutputCheck:
    """Runs the `rows` of one micro-batch together and in two halves, or fewer rows while that does not fit.

    `numbers` are the names of the single numbers that the step gives.
    """

    def __init__(
        self, step: EvaluatedStep, findings: OutputFindings, numbers: Sequence[str], rows: int
    ) -> None:
        self._step, self._findings, self._numbers, self._rows = step, findings, numbers, rows
        self._verdict = OutputVerdict()
        self._own_precision = self._autocast_was_off = False

    def run(self, attempt: Attempter) -> OutputVerdict:
        step, verdict = self._step, self._verdict
        rows = step.context.ranks.least(self._rows)
        sizes = sizes_to_compare(rows - rows % 2, step.smallest) or [2 * step.smallest]
        while sizes and (error := attempt(partial(self._repeatably, self._compare, sizes[0]))) is not None:
            if not is_oom(error) or verdict.obstacle is None:
                verdict.obstacle = obstacle_of(error)
            if not self._own_precision and step.context.ranks.any(self._autocast_was_off):
                self._own_precision = True
            else:
                del sizes[0]
        verdict.obstacle = None if sizes else verdict.obstacle
        is_rejected = verdict.obstacle not in (None, NO_ROOM)
        losses = [
            name for name in self._numbers if "loss" in name and (is_rejected or name in verdict.differences)
        ]
        if losses and can_shuffle(step.context):
            attempt(partial(self._repeatably, self._test_order, losses[0]))
        return verdict

    def _repeatably(self, action: Callable[[EvaluatedStep, Any, Repeatable], None], argument: object) -> None:
        step = self._step
        with repeatable(step.context.model_index, step.device, QUANTILES[0], self._own_precision) as mode:
            try:
                action(step, argument, mode)
            finally:
                self._autocast_was_off = mode.autocast_was_off

    def _compare(self, step: EvaluatedStep, rows: int, mode: Repeatable) -> None:
        """Goes on to other rows while some number may add up only by chance."""
        comparisons: list[Comparison] = []
        middle, last = _middle_rows(step, rows)[0], (step.batch.rows or rows) - rows
        for row_set in range(_MAX_ROW_SETS):
            start = (middle + row_set * (rows + 1)) % (last + 1)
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
                self._verdict.differences[name] = _gap_of_mean(name, comparisons)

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
                self._verdict.differences[name] = difference
                self._verdict.arrays_differ |= difference.endswith("%")
        whole, *pieces = (replace(call, output=None, values=call.numbers()) for call in (whole, *pieces))
        return Comparison(whole, pieces, joined_rightly if joined is not None else set(numbers))

    def _test_order(self, step: EvaluatedStep, name: str, mode: Repeatable) -> None:
        rows = self._rows
        orders = shuffles(step.batch, step.context, _middle_rows(step, rows))
        first, *others = (float(_run(step, [(data, rows)])[0].values[name]) for data in orders)
        self._verdict.loss_follows_order = all(distance([first], [other]) > _limit(mode) for other in others)


def without_indices(name: str) -> str:
    return re.sub(r"\[\d+\]", "", name)


def _note_on_difference(name: str, difference: str) -> str:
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


def _run(step: EvaluatedStep, pieces: Sequence[tuple[Any, int]]) -> list[StepCall]:
    step.transaction.restore()
    random_state, calls = step.transaction.random_state(), []
    for data, rows in pieces:
        random_state.restore()
        calls.append(step.call(data, rows))
    return calls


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
        if all(name in call.values for call in (one.whole, *one.pieces))
    ]
    return f"it differed by {percent(max(gaps))}" if gaps else "only the rows together gave it"
