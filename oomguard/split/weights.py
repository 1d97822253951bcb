"""Weight the micro-batches' backward passes, so that their gradients add up to the whole batch's.

In general that takes two passes: one that only counts, and gives the loss's totals, and one that trains. The
usual loss has one denominator, and a `Shortcut` then weights each micro-batch as it goes by, with no trace.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from oomguard.split.calls import ROWS, StepCall, source_of
from oomguard.split.formula import (
    COUNT,
    MEAN,
    PER_ROW,
    SAME,
    SUM,
    CallValue,
    Formula,
    Total,
    Undetermined,
    evaluate,
    operands_at,
    require_constants,
    share_of,
    totals_of,
    values_by_total,
)
from oomguard.split.trace import FLOORS, Node
from oomguard.tensors import without_subclass

_COUNT_TOLERANCE = 1e-6  # Counts may have been summed in float32.
_LINEAR = ("add", "sub", "rsub", "neg", "sum", "mean", "stack")


class WeightedTerms(NamedTuple):
    """Numbers of one call, each with the derivative of the whole batch's loss by it."""

    terms: list[tuple[Node, float | Tensor]]

    @staticmethod
    def of_loss(call: StepCall, weight: float) -> WeightedTerms:
        """The call's whole loss as the only term, if it has a gradient."""
        return WeightedTerms([(call.loss, weight)] if call.loss is not None and call.loss.needs_grad else [])

    def loss(self, like: Tensor) -> Tensor | None:
        """What to call backward on."""
        products = [_times(without_subclass(node.source), weight) for node, weight in self.terms]
        return sum((one.to(like) for one in products[1:]), products[0].to(like)) if products else None

    def empty(self) -> list[Tensor]:
        """The terms with a weight of 0, which may be a mean over no targets."""
        return [node.source for node, weight in self.terms if isinstance(weight, float) and not weight]

    def is_close_to(self, other: WeightedTerms) -> bool:
        pairs = zip(self.terms, other.terms, strict=False)
        return len(self.terms) == len(other.terms) and all(
            a is b and torch.allclose(_as_tensor(own), _as_tensor(other), rtol=1e-11, atol=0, equal_nan=True)
            for (a, own), (b, other) in pairs
        )


class LossDerivatives:
    """The derivative of the whole batch's loss by each of its totals, from calls that cover all the rows."""

    def __init__(self, formula: Formula, counted: Sequence[StepCall], tolerance: float | None) -> None:
        parts = loss_parts(counted)
        self._formula, self._counted = formula, dict(values_by_total(formula, parts))
        if tolerance is not None:
            require_constants(self._counted)
        totals = totals_of(formula, parts, tolerance)
        totals = {total: value.detach().requires_grad_() for total, value in totals.items()}
        with torch.enable_grad():
            loss = evaluate(formula, parts, totals)
        self.loss, self._rows = float(loss.detach()), sum(call.rows for call in counted)
        derivatives = (
            torch.autograd.grad(loss, [*totals.values()], allow_unused=True) if loss.requires_grad else ()
        )
        self._derivatives = {
            total: one for total, one in zip(totals, derivatives, strict=False) if one is not None
        }

    def weigh(self, call: StepCall) -> WeightedTerms:
        call.read()
        terms: list[tuple[Node, float | Tensor]] = []
        for total, (part,) in values_by_total(self._formula, loss_parts([call])):
            if total in self._derivatives and part.node.needs_grad:
                share, derivative = share_of(total, part, self._counted[total]), self._derivatives[total]
                weight = derivative * share if derivative.ndim else float(derivative) * share
                terms.append((part.node, weight if share else 0.0))  # The derivative may be NaN.
        if not terms and call.loss is not None and call.loss.needs_grad:  # It has returned early.
            terms = [(call.loss, 0.0 if self._derivatives else call.rows / self._rows)]
        return WeightedTerms(terms)


def loss_parts(calls: Sequence[StepCall]) -> list[CallValue]:
    """A step that returns None for some micro-batches is taken to have found no targets in them."""
    return [CallValue(call.loss or Node(0.0), call) for call in calls]


@dataclass(frozen=True)
class Shortcut:
    """A loss that is a plain sum over the micro-batches, or their mean by one count.

    Attributes:
        counts: The keys of all the counts that its terms may be divided by. It holds while they are in
            proportion. There are none for a sum.
        epsilon: What the step adds to the first of them.
        constants: The positions of the graph's factors that must be the same in every micro-batch.
    """

    top: frozenset[str]
    counts: tuple[Hashable, ...]
    epsilon: float
    constants: tuple[int, ...]

    def count(self, call: StepCall) -> float | None:
        """The call's own denominator, or 1 for a sum. None if only a trace can tell what that stands for."""
        if call.graph is None or call.graph.top != self.top:
            return None
        if not self.counts:
            return 1.0
        is_its_row = ROWS in self.counts and call.rows == 1
        for key in self.counts:
            if not (count := call.count(key)) >= 0:
                return None
            if count <= 1 and _is_divisor(call, key) and not is_its_row:
                return None  # It may have been clamped.
        return call.count(self.counts[0])

    def weights(self, calls: Sequence[StepCall]) -> list[float] | None:
        """The factor on each call's loss. None if the shortcut does not hold for these calls."""
        counts = [count for call in calls if (count := self.count(call)) is not None]
        constants = [[call.factors[at : at + 1] for at in self.constants] for call in calls]
        if len(counts) < len(calls) or any(own != constants[0] for own in constants):
            return None
        if not self.counts:
            return counts
        others = ([call.count(key) for call in calls] for key in self.counts[1:])
        if not sum(counts) or not all(_are_proportional(counts, other) for other in others):
            return None
        total = sum(counts) - self.epsilon * (len(counts) - 1)
        return [count / total for count in counts]


def shortcut_for(formula: Formula, whole: StepCall, calls: Sequence[StepCall]) -> Shortcut | None:
    """The shortcut that gives the same as the formula for any values, if there is one."""
    everyone = [whole, *calls]
    if whole.graph is None or any(call.graph is None or call.graph.top != whole.graph.top for call in calls):
        return None
    try:
        form = _form_of(formula, loss_parts(everyone))
        empty = [
            total.was_empty
            for total, own in values_by_total(formula, loss_parts([whole]))
            if own[0].node.needs_grad
        ]
    except Undetermined:
        return None
    if form is None or (any(empty) and len(empty) > 1):  # A term without values may have any denominator.
        return None

    def values_of(key: Hashable) -> list[float]:
        return [call.count(key) for call in everyone]

    keys = [key for key in whole.count_keys() if source_of(key) != "trace"]
    counts: list[Hashable] = []
    for denominators, key in form.denominators:
        # Only what the graph or the batch shows can stand for a denominator in a call with no trace.
        from_graph = (one for one in keys if source_of(one) == "graph")
        found = [key] if key in keys else []
        found += [one for one in from_graph if _are_close(values_of(one), denominators)]
        if not found:
            return None
        counts += found
    has_divisor = any(_is_divisor(whole, key) for key in counts)
    if has_divisor and not form.epsilon and _are_proportional(values_of(counts[0]), values_of(ROWS)):
        counts.append(ROWS)
    factors = range(min(len(call.factors) for call in everyone))
    constants = tuple(
        at
        for at in factors
        if len({call.factors[at] for call in everyone}) == 1 and ("graph", at) not in counts
    )
    return Shortcut(whole.graph.top, tuple(dict.fromkeys(counts)), form.epsilon, constants)


class _Form(NamedTuple):
    """What a formula amounts to. A mean has, for each denominator, its value in each call and its key."""

    kind: Literal["zero", "constant", "sum", "mean"]
    denominators: tuple[tuple[Sequence[float], Hashable], ...] = ()
    epsilon: float = 0.0


def _form_of(formula: Formula, parts: Sequence[CallValue]) -> _Form | None:
    """None unless it is a constant, a sum, or a linear combination of means."""
    node = parts[0].node
    if isinstance(formula, Total):
        name = formula.reductions[0].name
        if name == SAME or node.kind == "random":
            return _Form("zero" if node.is_empty and not node.needs_grad else "constant")
        if name == MEAN:
            keys = [one.count_key for one in formula.reductions if one.name == MEAN]
            return _Form("mean", tuple(([part.count_by(key) for part in parts], key) for key in keys))
        return _Form("sum") if name in (SUM, COUNT, PER_ROW) else None
    if any(part.node.signature != node.signature for part in parts):
        return None
    operands = [operands_at(index, parts) for index in range(len(formula.operands))]
    if formula.op == "div" and not node.operands[1].needs_grad and not node.operands[1].shape:
        epsilon = _epsilon_of_count(formula.operands[1], operands[1])
        if epsilon is not None and _form_of(formula.operands[0], operands[0]) == _Form("sum"):
            return _Form("mean", (([part.node.number for part in operands[1]], None),), epsilon)
    forms = [form for form in map(_form_of, formula.operands, operands) if form is not None]
    varying = [form for form in forms if form.kind in ("sum", "mean")]
    if len(forms) < len(operands):
        return None
    if not varying:
        return _Form("constant")
    if formula.op == "mul" or (formula.op == "div" and forms[1] not in varying):
        return varying[0] if len(varying) == 1 else None
    kinds = {form.kind for form in forms} - {"zero"}
    # With an epsilon the weights do not add up to 1, which suits no other term.
    has_epsilon = any(form.epsilon for form in varying)
    if formula.op not in _LINEAR or ("sum" in kinds and len(kinds) > 1) or (has_epsilon and len(forms) > 1):
        return None
    return varying[0]._replace(denominators=tuple(one for form in varying for one in form.denominators))


def _epsilon_of_count(formula: Formula, parts: Sequence[CallValue]) -> float | None:
    """What has been added to a count, which is 0 if it is plain or clamped. None if it is no count."""
    if _form_of(formula, parts) == _Form("sum"):
        return 0.0
    if isinstance(formula, Total):
        return None
    if _form_of(formula.operands[0], operands_at(0, parts)) != _Form("sum"):
        return None
    node = parts[0].node
    at_zero = float(
        node.compute([torch.zeros((), device="cpu").double(), *(one.value for one in node.operands[1:])])
    )
    others = (_form_of(one, operands_at(at, parts)) for at, one in enumerate(formula.operands) if at)
    if not 0 <= at_zero <= 1 or any(form != _Form("constant") for form in others):
        return None
    return 0.0 if formula.op in FLOORS else at_zero if formula.op == "add" else None


def _is_divisor(call: StepCall, key: Hashable) -> bool:
    """Whether this count, which the call has, is a number that the step itself divides by."""
    return isinstance(key, tuple) and key[0] == "graph" and call.factors[key[1]].kind == "divisor"


def _are_close(one: Sequence[float], other: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=_COUNT_TOLERANCE) for a, b in zip(one, other, strict=True))


def _are_proportional(one: Sequence[float], other: Sequence[float]) -> bool:
    return _are_close([a * sum(other) for a in one], [b * sum(one) for b in other])


def _times(tensor: Tensor, weight: float | Tensor) -> Tensor:
    if isinstance(weight, float):
        return (tensor if tensor.ndim == 0 else tensor.sum()) * weight
    return (tensor.reshape(weight.shape) * weight.to(tensor)).sum()


def _as_tensor(weight: float | Tensor) -> Tensor:
    return torch.as_tensor(weight, dtype=torch.float64, device="cpu")
