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
from oomguard.check.cuts import can_shuffle, shuffles
from oomguard.check.findings import repeats
from oomguard.check.room import NO_ROOM, obstacle_of, sizes_to_compare
from oomguard.check.whole_values import Comparison, StepCall, WholeValues
from oomguard.comparing.differences import HALF, distance, percent, sampled_values
from oomguard.comparing.repeatable import CheckPrecision, Repeatable
from oomguard.context import Attempter, RunContext, Span
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense
from oomguard.loss.labels import UnevenPadding
from oomguard.memory.recognise import is_oom
from oomguard.reporting.journal import MAX_CAVEATS, Journal
from oomguard.rollback.transaction import Transaction

# After so many kinds of output, a step whose outputs keep changing is checked only on the usual schedule.
_MAX_CASES = 16
_MAX_NAMED = 64  # Values that one note lists.
_MAX_ROW_SETS = 4  # Sets of rows in one check.
# A label that was picked by `argmax` may change with rounding, but only now and then.
_SHARE_OF_FLIPPED_LABELS = 0.1
_DIFFERS = (
    "In a split evaluation batch, {} is not what the whole batch gives: on a few rows, {}. It depends on the "
    "other samples of the batch, or has a denominator that the guard cannot see. Use a batch that fits, or "
    "return a value for each sample and reduce it afterwards."
)


@dataclass
class OutputFindings:
    """Keeps what the checks have found out about the outputs of one step function."""

    whole_values: WholeValues = field(default_factory=WholeValues)
    has_numbers: bool = False  # It returns or logs single numbers, whose formulas are then traced.
    has_compared: bool = False  # Some check has run to its end.
    # See `UnevenPadding.so_far`. It is watched only once some number may add up by mere chance.
    uneven_padding: frozenset[tuple[int, int]] | None = None
    state_is_checked: bool = False  # A split batch has been watched for a state carried between calls.
    # How values differ in a split batch, by name, while the remedies that keep it whole are tried instead.
    postponed: dict[str, str] = field(default_factory=dict)
    _has_split_anyway: bool = False
    _named: set[str] = field(default_factory=set)
    _cases: set[Hashable] = field(default_factory=set)
    _repeats: Backoff = field(default_factory=repeats)

    def check_is_due(self, first: StepCall, cut: Hashable) -> bool:
        """Ask once for each split batch. A step that returns and logs nothing is never checked."""
        if first.numbers() and not self.has_numbers:  # This call ran without a trace, and shows no formula.
            self.has_numbers = True
            return True
        is_new = self.note_case(first, cut)
        return bool(first.values) and (is_new or self._repeats.due())

    def note_padding_of(self, batch: Batch) -> None:
        if self.uneven_padding is not None:
            self.uneven_padding = UnevenPadding(batch.tensors(), self.uneven_padding).so_far()

    def record(self, verdict: OutputResult, numbers: Sequence[str], journal: Journal) -> None:
        if verdict.obstacle and numbers and not self.has_compared:
            journal.note(note_on_obstacle(numbers, verdict.obstacle))
        self.has_compared |= verdict.obstacle is None
        self.postponed |= verdict.differences
        if self._has_split_anyway:
            self.note_differences(journal)

    def note_differences(self, journal: Journal) -> None:
        """Call when a batch is split although its values differ. Splitting then comes first again."""
        for name, difference in self.postponed.items():
            self.note_once(name, _DIFFERS.format(name, difference), journal)
        self.postponed, self._has_split_anyway = {}, True

    def note_once(self, name: str, note: str, journal: Journal) -> None:
        """Add one note for each name. The items of a list share a note."""
        if without_indices(name) not in self._named and len(self._named) < MAX_CAVEATS:
            self._named.add(without_indices(name))
            journal.note(note)

    def note_case(self, call: StepCall, cut: Hashable) -> bool:
        """Returns whether these names and formulas are new. A `cut` makes each cut a case of its own."""
        names = frozenset(map(without_indices, call.values))
        formulas = (call.trace.formula_of(value) for value in call.numbers().values() if call.trace)
        case = (names, frozenset(one.signature for one in formulas if one), cut, self.uneven_padding)
        if case in self._cases or (cut is None and len(self._cases) >= _MAX_CASES):
            return False
        self._cases.add(case)
        return True


class EvaluatedStep(NamedTuple):
    """The evaluation batch that an output check examines, and the means to run its step."""

    context: RunContext
    batch: Batch
    transaction: Transaction
    device: torch.device
    smallest: int  # The fewest samples that a micro-batch may have.
    call: Callable[[Any, int], StepCall]  # Calls the step on a copy of some data, which has so many rows.
    join: Callable[[Sequence[StepCall], Sequence[Span]], Mapping[str, Any]]  # Without any rule, by name.


@dataclass
class OutputResult:
    """All that an output check has found."""

    differences: dict[str, str] = field(default_factory=dict)  # How each value differs, by its name.
    arrays_differ: bool = False  # Some of those are arrays of the right shape, with other values.
    obstacle: str | None = None  # Why nothing could be compared.
    loss_follows_order: bool = False  # A loss differs, and also changes when the rows are shuffled.


class OutputCheck:
    """Runs the `rows` of one micro-batch together and in two halves, or fewer rows while that does not fit.

    `numbers` are the names of the single numbers that the step gives.
    """

    def __init__(self, step: EvaluatedStep, findings: OutputFindings, numbers: list[str], rows: int) -> None:
        self._step, self._findings, self._numbers, self._rows = step, findings, numbers, rows
        self._verdict = OutputResult()
        self._precision = CheckPrecision(step.context.model_index, step.device, step.context.ranks.any)

    def run(self, attempt: Attempter) -> OutputResult:
        step, verdict = self._step, self._verdict
        rows = step.context.ranks.least(self._rows)
        sizes = sizes_to_compare(rows - rows % 2, step.smallest) or [2 * step.smallest]
        while sizes and (error := attempt(partial(self._compare, sizes[0]))) is not None:
            if not is_oom(error) or verdict.obstacle is None:
                verdict.obstacle = obstacle_of(error)
            if not self._precision.allow_autocast():
                del sizes[0]
        verdict.obstacle = None if sizes else verdict.obstacle
        suspects = verdict.differences if verdict.obstacle in (None, NO_ROOM) else self._numbers
        losses = [name for name in self._numbers if "loss" in name and name in suspects]
        if losses and can_shuffle(step.context, step.batch):
            attempt(partial(self._test_order, losses[0]))
        return verdict

    def _compare(self, rows: int) -> None:
        """Compare so many rows, and go on to others while some number may add up by mere chance."""
        comparisons, learn = list[Comparison](), self._findings.whole_values.learn
        spare = (self._step.batch.rows or rows) - rows
        with self._precision.repeatable() as mode:
            for row_set in range(_MAX_ROW_SETS):
                # Start in the middle, where two kinds of row meet if the batch holds one after the other.
                start = (spare // 2 + row_set * (rows + 1)) % (spare + 1)
                comparisons.append(self._compare_rows(start, rows, mode))
                first = comparisons[0]
                results = {name: learn(name, comparisons, _limit(mode)) for name in _shared_numbers(first)}
                if not self._step.context.ranks.any(None in results.values()):
                    break
                self._findings.uneven_padding = self._findings.uneven_padding or frozenset()
            for name in first.whole.numbers():
                if results.get(name, name in first.joined_rightly) is False:
                    self._verdict.differences[name] = _gap_of_mean(name, comparisons)

    def _compare_rows(self, start: int, rows: int, mode: Repeatable) -> Comparison:
        """Note the arrays that differ, and keep only the single numbers."""
        cut, middle, stop = self._step.batch.cut, start + rows // 2, start + rows
        (whole,) = self._call_on([(cut(start, stop), rows)])
        spans = [(start, middle), (middle, stop)]
        pieces = self._call_on([(cut(a, b), b - a) for a, b in spans])
        numbers, joined_rightly = whole.numbers(), set[str]()
        try:
            joined = self._step.join(pieces, spans)
        except CannotSplit:
            joined_rightly.update(numbers)  # If the real outputs cannot be joined either, that will raise.
        else:
            for name, expected in whole.values.items():
                gap = (
                    _difference(expected, joined[name], _limit(mode)) if name in joined else "it was missing"
                )
                if gap is None:
                    joined_rightly.add(name)
                elif name not in numbers:
                    self._verdict.differences[name] = gap
                    self._verdict.arrays_differ |= gap.endswith("%")
        whole, *pieces = (replace(call, output=None, values=call.numbers()) for call in (whole, *pieces))
        return Comparison(whole, pieces, joined_rightly)

    def _test_order(self, name: str) -> None:
        step, rows = self._step, self._rows
        middle = ((step.batch.rows or rows) - rows) // 2
        with self._precision.repeatable() as mode:
            orders = shuffles(step.batch, step.context, (middle, middle + rows))
            first, *others = (float(self._call_on([(data, rows)])[0].values[name]) for data in orders)
        self._verdict.loss_follows_order = all(distance([first], [other]) > _limit(mode) for other in others)

    def _call_on(self, pieces: Sequence[tuple[Any, int]]) -> list[StepCall]:
        """Roll back, and call the step on each piece with the same RNG states."""
        self._step.transaction.restore()
        random_state, calls = self._step.transaction.random_state(), []
        for data, rows in pieces:
            random_state.restore()
            calls.append(self._step.call(data, rows))
        return calls


def without_indices(name: str) -> str:
    return re.sub(r"\[\d+\]", "", name)


def note_on_obstacle(names: Sequence[str], obstacle: str) -> str:
    listed = ", ".join(names[:_MAX_NAMED]) + " and others" * (len(names) > _MAX_NAMED)
    return (
        f"The guard could not check {listed} of a split evaluation batch, because {obstacle}. "
        "A number that is not a mean over samples may differ from the whole batch's."
    )


def _shared_numbers(comparison: Comparison) -> list[str]:
    """The numbers that every call gave, except a list's items for each sample, whose indices shift."""
    whole, pieces, _ = comparison
    names = [name for name in whole.values if all(name in piece.values for piece in pieces)]
    is_chained = len(whole.values) > len(pieces[0].values)
    return [name for name in names if name == without_indices(name) or not is_chained]


def _limit(mode: Repeatable) -> float:
    """The relative difference in a number above which it is worth a note."""
    return min(10 * mode.tolerance.loss, HALF.loss)


def _difference(expected: Any, found: Any, limit: float) -> str | None:
    if is_number(expected) and is_number(found):
        gap = distance([complex(expected)], [complex(found)])  # type: ignore[list-item]
    elif not is_array(found) or expected.shape != found.shape:
        return f"its shape was {tuple(getattr(found, 'shape', ()))} instead of {tuple(expected.shape)}"
    else:
        first, second = (sampled_values([_as_tensor(array)])[0] for array in (expected, found))
        if all(isinstance(value, int) for value in first):
            gap = sum(a != b for a, b in zip(first, second, strict=True)) / (len(first) or 1)
            limit = _SHARE_OF_FLIPPED_LABELS if limit < HALF.loss else 1.0  # In half precision any may flip.
        else:
            gap, limit = distance(first, second), 5 * limit
    return f"it differed by {percent(gap)}" if gap > limit else None


def _as_tensor(array: Any) -> Tensor | None:
    if isinstance(array, Tensor):
        return array.contiguous() if is_dense(array) and not (array.is_meta or array.is_quantized) else None
    is_real = array.dtype.kind in "biuf"
    return torch.tensor(array.flat[:: array.size // 256 | 1].tolist(), device="cpu") if is_real else None


def _gap_of_mean(name: str, comparisons: Sequence[Comparison]) -> str:
    gaps = [
        distance([float(one.whole.values[name])], [fmean(float(piece.values[name]) for piece in one.pieces)])
        for one in comparisons
        if all(name in call.values for call in (one.whole, *one.pieces))
    ]
    return f"it differed by {percent(max(gaps))}" if gaps else "only the rows together gave it"
