"""Turn the micro-batches' values of a number into the whole batch's.

A traced number is a formula, such as a sum divided by a count. Each leaf of it is a `Total`, which is reduced
over the micro-batches, and the formula is then applied once. The check runs some rows together and apart,
which shows the `Reduction` that each total needs.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from oomguard.diagnostics.recognise import is_oom
from oomguard.split.calls import ROWS, StepCall
from oomguard.split.trace import Node

OWN = "own"  # The count of a mean whose operator shows it.
# The names of the reductions.
SUM, MEAN, MAX, MIN = "sum", "mean", "max", "min"
SAME = "same"  # A constant, or a term that depends only on the weights.
PER_ROW = "per row"  # A sum in proportion to the rows, such as `len(x)`.
COUNT = "count"  # A sum that something is divided by, and that may have been clamped to 1.
SUM_OF_CHANGES = "sum of changes"  # A state that each call adds to.
RECIPROCAL = "reciprocal of a sum"  # As in `loss * (1 / count)`.
_NEARLY_AS_GOOD = 3  # A reduction fits as well as the best one if its error is within this factor.


class Undetermined(Exception):
    """The micro-batches' values do not give the whole batch's. The message is the end of a sentence."""


class MayBeClamped(Undetermined):
    """A divisor of 1 from Python may stand for a count of 0, as in `max(1, count)`."""

    def __init__(self, call: StepCall) -> None:
        super().__init__("is divided by a count that may have been clamped to 1")
        self.call = call


class Reduction(NamedTuple):
    """How the micro-batches' values give one total. A mean weights them by the count with this key."""

    name: str
    count_key: Hashable = None


class CallValue(NamedTuple):
    """One call's value of a number. `before` is the value that the step found there, if it is a state."""

    node: Node
    call: StepCall
    before: Tensor | None = None

    def operand(self, index: int) -> CallValue:
        return CallValue(self.node.operands[index], self.call)

    def count_by(self, key: Hashable) -> float:
        if key != OWN:
            return self.call.count(key)
        if self.node.kind:
            return 0.0 if self.node.count is None else self.node.count.number
        return 0.0 if self.node.is_empty else math.nan


@dataclass(eq=False)
class Total:
    """A leaf of a formula.

    Attributes:
        reductions: All that have fitted so far, the likeliest first. They must agree on its value.
        is_certain: The step has reduced it over the rows, so the operator says how it adds up.
        was_empty: It has been 0 or NaN so far, which shows nothing.
    """

    reductions: tuple[Reduction, ...]
    is_certain: bool = False
    was_empty: bool = False


@dataclass(frozen=True, eq=False)
class Expression:
    """An operator that is applied to the totals of its operands."""

    op: str
    operands: tuple[Formula, ...]


Formula = Total | Expression


def operands_at(index: int, parts: Sequence[CallValue]) -> list[CallValue]:
    return [part.operand(index) for part in parts]


# Applying a formula.


def values_by_total(
    formula: Formula, parts: Sequence[CallValue]
) -> Iterator[tuple[Total, Sequence[CallValue]]]:
    """Each leaf of the formula, with the parts that have it."""
    if isinstance(formula, Total):
        yield formula, parts
    elif alike := _alike(formula.op, parts):
        for index, operand in enumerate(formula.operands):
            yield from values_by_total(operand, operands_at(index, alike))


def totals_in(formula: Formula) -> list[Total]:
    if isinstance(formula, Total):
        return [formula]
    return [total for operand in formula.operands for total in totals_in(operand)]


def value_of(formula: Formula, parts: Sequence[CallValue], tolerance: float | None) -> Tensor:
    """The whole batch's value. See `totals_of` for the `tolerance`."""
    return evaluate(formula, parts, totals_of(formula, parts, tolerance))


def evaluate(formula: Formula, parts: Sequence[CallValue], totals: dict[Total, Tensor]) -> Tensor:
    if isinstance(formula, Total):
        return totals[formula]
    if not (alike := _alike(formula.op, parts)):
        return parts[0].node.value
    operands = [
        evaluate(one, operands_at(index, alike), totals) for index, one in enumerate(formula.operands)
    ]
    return alike[0].node.compute(operands)


def totals_of(formula: Formula, parts: Sequence[CallValue], tolerance: float | None) -> dict[Total, Tensor]:
    """With a `tolerance` of None it takes the likeliest reduction, and else insists that all agree."""
    found = dict(values_by_total(formula, parts))
    new = [one for one, own in found.items() if one.was_empty and not all(part.node.is_empty for part in own)]
    if new and tolerance is not None:
        for total in new:
            total.was_empty = False  # One check is all that this asks for.
        raise Undetermined("had no value on the rows that were compared")
    return {total: _total(total, own, tolerance) for total, own in found.items()}


def require_constants(found: Mapping[Total, Sequence[CallValue]]) -> None:
    """Ask once for a check if a number has begun to vary. Any kind of mean has fitted it so far."""
    for total, parts in found.items():
        first, *others = total.reductions
        if first.name == SAME and others and _combined(first, parts) is None:
            total.reductions = tuple(others)
            raise Undetermined("had the same value on all the rows that were compared")


def share_of(total: Total, part: CallValue, everyone: Sequence[CallValue]) -> float:
    """The derivative of the total by one part's value. `everyone` may be another cut of the same rows."""
    name, key = total.reductions[0]
    if name in (SUM, COUNT, PER_ROW, SUM_OF_CHANGES):
        return 1.0
    key = key if name == MEAN else ROWS
    if count := sum(one.count_by(key) for one in everyone):
        return part.count_by(key) / count
    return part.call.rows / sum(one.call.rows for one in everyone)


def _alike(op: str, parts: Sequence[CallValue]) -> list[CallValue]:
    """The parts that apply this operator. One without targets may have returned early, and is left out."""
    alike = [part for part in parts if part.node.op == op]
    is_ragged = len({part.node.signature for part in alike}) > 1
    if is_ragged or any(part.node.op != op and not part.node.is_empty for part in parts):
        raise Undetermined("is computed differently for different micro-batches")
    return alike


def _total(total: Total, parts: Sequence[CallValue], tolerance: float | None) -> Tensor:
    if len({part.node.shape for part in parts}) > 1:
        raise Undetermined("has another shape in each micro-batch")
    if len(parts) == 1:
        return parts[0].node.value
    if tolerance is None:
        tried = (_combined(one, parts) for one in (*total.reductions, Reduction(MEAN, ROWS)))
        return next(value for value in tried if value is not None)
    found = {one: value for one in total.reductions if (value := _combined(one, parts)) is not None}
    if Reduction(SAME) in found and total.reductions[0].name == SAME:
        found.pop(Reduction(COUNT), None)
    doubtful = next(filter(_may_be_clamped, parts), None)
    if doubtful is not None and Reduction(COUNT) in found and Reduction(PER_ROW) not in found:
        raise MayBeClamped(doubtful.call)
    before = parts[0].before
    if before is not None and len({_are_equal(part.node.value, before) for part in parts}) > 1:
        # Only some calls have changed it, as with a best value so far. The others' values say nothing.
        found = {one: value for one, value in found.items() if one.name in (SUM_OF_CHANGES, MAX, MIN)}
    values = list(found.values())
    if not values or any(_misfit(values[0], other, parts) > tolerance for other in values[1:]):
        raise Undetermined("adds up in a way that the compared rows did not show")
    return values[0]


def _combined(reduction: Reduction, parts: Sequence[CallValue]) -> Tensor | None:
    """None if the reduction does not apply to these values."""
    values, before = [part.node.value for part in parts], parts[0].before
    if reduction.name == SAME:
        return values[0] if all(map(_are_equal, values[1:], values)) else None
    if reduction.name == PER_ROW:
        each = [value / part.call.rows for value, part in zip(values, parts, strict=True)]
        return _sum(values) if all(map(torch.allclose, each[1:], each)) else None
    if reduction.name == MEAN:
        counts = [part.count_by(reduction.count_key) for part in parts]
        if not sum(counts) > 0:
            return None if math.isnan(sum(counts)) else values[0]
        weighted = [value * count for value, count in zip(values, counts, strict=True) if count]
        return _sum(weighted) / sum(counts)
    if reduction.name == SUM_OF_CHANGES:
        return None if before is None else before + _sum([value - before for value in values])
    if reduction.name == RECIPROCAL:
        return 1 / _sum([1 / value for value in values])
    if reduction.name in (MAX, MIN):
        filled = [value for value in values if not value.isnan().all()] or values
        return torch.stack(filled).amax(0) if reduction.name == MAX else torch.stack(filled).amin(0)
    return _sum(values)


def _may_be_clamped(part: CallValue) -> bool:
    return part.node.kind == "divisor" and part.node.number == 1


def _sum(values: Sequence[Tensor]) -> Tensor:
    return sum(values[1:], values[0])


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


# Learning a formula.


def fit(
    whole: CallValue, parts: Sequence[CallValue], earlier: Formula | None, tolerance: float
) -> tuple[Formula, float]:
    """The formula by which the parts give the whole, and its largest error. `earlier` narrows the choice."""
    if not whole.node.op:
        return _fit_total(whole, parts, earlier, tolerance)
    if isinstance(earlier, Total) or _is_loop(whole.node, parts):
        # On a few rows, a finer formula may fit by chance.
        total, error = _fit_total(whole, parts, earlier, tolerance)
        if error <= tolerance and not total.was_empty:
            return total, error
    alike = [part for part in parts if part.node.signature == whole.node.signature]
    others = [part.node for part in parts if part.node.signature != whole.node.signature]
    if not alike or not all(node.is_empty for node in others):
        return _fit_total(whole, parts, earlier, tolerance)
    known = earlier.operands if isinstance(earlier, Expression) and earlier.op == whole.node.op else ()
    operands, errors, grows = [], [0.0], False
    for index, operand in enumerate(whole.node.operands):
        own = known[index] if len(known) == len(whole.node.operands) else None
        formula, error = fit(whole.operand(index), operands_at(index, alike), own, tolerance)
        operands.append(formula)
        errors.append(error)
        # A loop over the samples leaves a longer formula for more rows, so its result is one reduction.
        grows |= error > tolerance and any(part.node.operands[index].size != operand.size for part in alike)
    error = max(errors) if _can_be_computed(whole.node) else math.inf
    # An empty piece that applies the same operator in another shape would make the formula undetermined.
    is_uneven = any(node.op == whole.node.op for node in others)
    if is_uneven or error == math.inf or (error > tolerance and (grows or whole.node.kind)):
        total, own_error = _fit_total(whole, parts, earlier, tolerance)
        if is_uneven or own_error <= error:
            return total, own_error
    return Expression(whole.node.op, tuple(operands)), error


def errors_of(formula: Formula, whole: CallValue, parts: Sequence[CallValue]) -> list[float]:
    """For each leaf, how far the parts' total is from the whole's value."""
    try:
        apart = dict(values_by_total(formula, parts))
        together = dict(values_by_total(formula, [whole]))
    except Undetermined:
        return [math.inf]
    compared = apart.keys() & set(_in_use(formula, whole.node))
    return [
        _error(one.reductions[0], own[0], apart[one]) if one in compared else 0.0
        for one, own in together.items()
    ]


def _in_use(formula: Formula, node: Node) -> Iterator[Total]:
    """The leaves, but for those of a term that is switched off by a factor of 0."""
    if isinstance(formula, Total):
        yield formula
    elif node.op == formula.op:
        is_off = node.op == "mul" and any(one.is_constant_zero for one in node.operands)
        for operand, own in zip(formula.operands, node.operands, strict=True):
            if not is_off or own.is_constant_zero:
                yield from _in_use(operand, own)


def guess(parts: Sequence[CallValue]) -> Formula:
    """The formula that the parts alone suggest, for when no rows could be run together."""
    first = next((part for part in parts if not part.node.is_empty), parts[0]).node
    alike = [part for part in parts if part.node.signature == first.signature]
    is_over_rows = first.kind in (SUM, MEAN, MAX, MIN) and not (first.op and first.operands[0].op)
    if first.op and not is_over_rows and all(part.node.is_empty or part in alike for part in parts):
        operands = [guess(operands_at(index, alike)) for index in range(len(first.operands))]
        if (
            first.op == "div"
            and isinstance(operands[1], Total)
            and operands[1].reductions == (Reduction(PER_ROW),)
        ):
            # Each sample's term may have its own divisor.
            operands[0] = Total((Reduction(SUM),), is_certain=True)
        return Expression(first.op, tuple(operands))
    is_constant = _combined(Reduction(SAME), parts) is not None
    if not first.shape and not first.needs_grad and all(p.node.number == p.call.rows for p in parts):
        return Total((Reduction(PER_ROW),))
    if is_constant and (first.needs_grad or first.kind not in (SUM, MEAN)):
        return Total((Reduction(SAME), Reduction(MEAN, ROWS)), is_certain=parts[0].before is None)
    return Total((_usual_reduction(first, parts),), is_certain=bool(first.kind))


def _is_loop(whole: Node, parts: Sequence[CallValue]) -> bool:
    """Whether it is a chain of one operator, as `sum` makes, that is longer for more rows."""
    is_chain = any(operand.op == whole.op for operand in whole.operands)
    return is_chain and all(part.node.size < whole.size for part in parts)


def _fit_total(
    whole: CallValue, parts: Sequence[CallValue], earlier: Formula | None, tolerance: float
) -> tuple[Total, float]:
    """Take the number as one total, with the reductions that fit it, and give the smallest error."""
    if any(part.node.shape != whole.node.shape for part in parts):
        return Total((Reduction(MEAN, ROWS),)), math.inf
    known = earlier if isinstance(earlier, Total) else None
    was_empty = all(part.node.is_empty for part in (whole, *parts))
    if known is not None and (was_empty or not known.was_empty):
        errors = {reduction: _error(reduction, whole, parts) for reduction in known.reductions}
        return _best(errors, tolerance, known), min(errors.values())
    usual = _usual_reduction(whole.node, parts)
    if whole.node.kind == "random":
        return Total((Reduction(MEAN, ROWS),), is_certain=True), 0.0
    is_over_rows = whole.node.kind in (SUM, MEAN, MAX, MIN) and _adds_up(OWN, whole, parts)
    if is_over_rows and (error := _error(usual, whole, parts)) <= tolerance:
        return Total((usual,), is_certain=True, was_empty=was_empty), error
    errors = {reduction: _error(reduction, whole, parts) for reduction in _candidates(whole, parts)}
    if min(errors.values()) > tolerance:
        return Total((usual,), is_certain=is_over_rows), _error(usual, whole, parts)
    like = Total((), was_empty=was_empty and whole.node.needs_grad)
    return _best(errors, tolerance, like), min(errors.values())


def _best(errors: dict[Reduction, float], tolerance: float, like: Total) -> Total:
    """A copy of `like` with the reductions that fit best. If none does, it keeps its own."""
    limit = min(tolerance, max(_NEARLY_AS_GOOD * min(errors.values()), tolerance / 100))
    reductions = tuple(reduction for reduction, error in errors.items() if error <= limit)
    return Total(reductions or like.reductions, like.is_certain, like.was_empty)


def _candidates(whole: CallValue, parts: Sequence[CallValue]) -> Iterator[Reduction]:
    """The likeliest first."""
    yield Reduction(SAME)
    is_plain = not (whole.node.shape or whole.node.needs_grad or whole.node.op)
    if is_plain and whole.before is None:
        yield Reduction(PER_ROW)
    yield Reduction(COUNT if any(part.node.kind == "divisor" for part in (whole, *parts)) else SUM)
    yield Reduction(SUM_OF_CHANGES)
    yield from (Reduction(MEAN, key) for key in whole.call.count_keys() if _adds_up(key, whole, parts))
    # Of two values a median is the smallest, and of a few rows a ratio is often the largest.
    is_count = whole.node.values is not None and type(whole.node.values[0]) is int
    was_read = not whole.node.is_from_python or _is_read_or_unchanged(whole)
    may_be_extreme = (
        is_count or whole.node.kind or whole.node.shape or (whole.before is not None and was_read)
    )
    if not whole.node.needs_grad and may_be_extreme:
        yield from (Reduction(MAX), Reduction(MIN))
    if is_plain:
        yield Reduction(RECIPROCAL)


def _is_read_or_unchanged(part: CallValue) -> bool:
    earlier = [] if part.before is None or part.node.shape else [float(part.before)]
    return not part.node.shape and part.node.number in (*earlier, *(read for read, _ in part.call.reads))


def _usual_reduction(node: Node, parts: Sequence[CallValue]) -> Reduction:
    if node.kind in (SUM, MAX, MIN):
        return Reduction(node.kind)
    if node.kind == "divisor":
        return Reduction(COUNT)
    if parts[0].before is not None and not node.kind:
        return Reduction(SUM_OF_CHANGES)
    return Reduction(MEAN, OWN if node.kind == MEAN else ROWS)


def _adds_up(key: Hashable, whole: CallValue, parts: Sequence[CallValue]) -> bool:
    """Whether the parts' counts by this key add up to the whole's, as a denominator's must."""
    counts = [part.count_by(key) for part in parts]
    return min(counts) >= 0 and math.isclose(whole.count_by(key), sum(counts), rel_tol=1e-4)


def _error(reduction: Reduction, whole: CallValue, parts: Sequence[CallValue]) -> float:
    if any(part.node.shape != whole.node.shape for part in parts):
        return math.inf
    found = parts[0].node.value if len(parts) == 1 else _combined(reduction, parts)
    if found is None:
        return math.inf
    if reduction.name == COUNT:  # Each divisor of 1 may stand for 0.
        found = torch.clamp(whole.node.value, found - sum(map(_may_be_clamped, parts)), found)
    return _misfit(whole.node.value, found, parts, whole.node.epsilon)


def _misfit(expected: Tensor, found: Tensor, parts: Sequence[CallValue], epsilon: float = 0.0) -> float:
    """The difference beyond the rounding of the result, relative to what the step has computed or added."""
    is_known, before = expected.isfinite(), parts[0].before
    origin = 0.0 if before is None else before.nan_to_num(0.0, 0.0, 0.0)

    def size(values: Tensor) -> float:
        return float(torch.where(is_known, values, 0.0).norm())

    difference = size(found - expected) - 4 * max(epsilon, parts[0].node.epsilon) * size(expected)
    if not difference > 0:
        return 0.0 if difference <= 0 else math.inf
    # Values of both signs cancel, and leave their rounding behind.
    typical = sum(size((part.node.value - origin).nan_to_num(0.0, 0.0, 0.0)) for part in parts) / len(parts)
    return difference / (max(size(expected - origin), typical) or difference)


def _can_be_computed(node: Node) -> bool:
    """Whether its operator gives the same in float64 on the host. One that rounds on purpose does not."""
    try:
        computed = node.compute([operand.value for operand in node.operands])
    except (RuntimeError, AttributeError, TypeError) as error:
        if is_oom(error):
            raise
        return False
    margin = max(8 * node.epsilon, 1e-5) * sum(
        float(one.value.abs().nan_to_num(0.0, 0.0).sum()) for one in node.operands
    )
    return torch.allclose(computed, node.value, rtol=max(8 * node.epsilon, 1e-5), atol=margin, equal_nan=True)
