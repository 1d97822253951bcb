"""Learn the rule of each value from some rows together and apart, and measure how well it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from oomguard.batches import libraries
from oomguard.batches.tree import Branch, Path, build
from oomguard.objects import is_array
from oomguard.split.calls import LOSS, OUTPUT, STATE, StepCall, taken_by_only_some
from oomguard.split.differences import gap_between
from oomguard.split.formula import SAME, CallValue, Formula, Reduction, Total, Undetermined, errors_of, fit
from oomguard.split.join import (
    LONG_LIST,
    Field,
    Joiner,
    as_floats,
    by_layout,
    find_read,
    is_constant,
    is_empty,
    is_numeric,
    with_rows,
)
from oomguard.split.rules import Concatenated, NumberRule, OutputLayout, Rule, Rules
from oomguard.split.weights import loss_parts

Gaps = dict[tuple[Path, int], float]  # Relative differences, by a value's path and a position within it.

_MAX_RULES = 4096


class RuleLearner(Joiner):
    """Measures how far the joined values of `pieces` are from those of `whole`, a call on all their rows.

    It walks the values as a `Joiner` does, with the whole's as the first of each `Field`. If it `learns`, it
    first fits each value's rule to these calls, and `relearns` where an old one fails.
    """

    def __init__(
        self,
        rules: Rules,
        whole: StepCall,
        pieces: Sequence[StepCall],
        layout: OutputLayout,
        learns: bool,
        relearns: bool,
    ) -> None:
        super().__init__(rules, [whole, *pieces], layout, loss=0.0)
        self._learns, self._relearns = learns, relearns
        self._had_value: dict[Path, bool] = {}
        self._gaps: Gaps = {}

    def compare(self) -> Gaps:
        """A formula has a gap for each of its totals, and any other value has one."""
        rules, losses = self._rules, loss_parts(self._calls)
        if (LOSS,) in self._numbers:
            if self._learns and not rules.loss_is_given:
                rules.loss = self._fit(losses, rules.loss, rules.tolerance.loss)
            self._note_gaps((LOSS,), _errors(rules.loss, losses))
        self.join()
        rules.began_empty -= self._had_value.keys()
        rules.began_empty |= {path for path, had_value in self._had_value.items() if not had_value}
        return self._gaps | {(path, 0): math.inf for path in self.failures}

    # Comparing.

    def _aligned(self, outputs: Sequence[Any]) -> Sequence[Any]:
        return [outputs[0], *super()._aligned(outputs[1:])]

    def _apply(self, rule: Rule, field: Field) -> None:
        whole, *pieces = field.values
        if rule == "members":
            super()._apply(rule, field)
        elif isinstance(rule, NumberRule) and all(map(is_numeric, field.values)):
            self._compare_numbers(rule, field)
        else:
            apart = field._replace(calls=field.calls[1:], values=pieces)
            joined = build(pieces[0]) if len(pieces) == 1 else super()._apply(rule, apart)
            self._note_gaps(field.rule_path, [gap_between(build(whole), joined, self._rules.tolerance)])

    def _compare_numbers(self, rule: NumberRule, field: Field) -> None:
        own = as_floats(field.numbers())
        if self._total_if_same(rule.same_as, own) is None:
            parts = field.numbers(rule.read)
            is_chance = field.path[0] == STATE and _counts_a_branch(parts[0], parts[1:])
            self._note_gaps(field.rule_path, _errors(None if is_chance else rule.formula, parts))
            self._remember(field, own, 0.0)

    def _note_gaps(self, path: Path, gaps: Sequence[float]) -> None:
        self._gaps |= {(path, at): max(gap, self._gaps.get((path, at), 0.0)) for at, gap in enumerate(gaps)}

    # Learning.

    def _rule_for(self, field: Field) -> Rule:
        if not self._learns:
            return self._rules.by_path.get(field.rule_path, "constant")
        rule = self._learn(field)
        if field.path[0] == STATE and rule != "members":
            self._had_value[field.rule_path] = self._had_value.get(field.rule_path) or field.had_value
        if len(self._rules.by_path) < _MAX_RULES and not (rule == "constant" and is_empty(field.values[0])):
            self._rules.by_path[field.rule_path] = rule
        return rule

    def _learn(self, field: Field) -> Rule:
        whole, *pieces = field.values
        if all(isinstance(value, Branch) for value in field.values):
            if is_constant(field.values, empty_only=len(whole.children) <= LONG_LIST):
                return "constant"
            if sum(len(piece.children) for piece in pieces) != len(whole.children):
                return "members"
            if whole.is_sequence:
                return "chained"
            # Counts for each class may fall to different pieces on a few rows, and to several on more.
            are_counts = field.path[0] == STATE and all(type(one) is int for one in whole.children)
            is_shared_out = whole.type is dict and sum(bool(piece.children) for piece in pieces) > 1
            return "merged" if is_shared_out and not are_counts else "members"
        if all(map(is_array, field.values)) and any(piece.shape != whole.shape for piece in pieces):
            return self._learn_dimension(whole, pieces)
        if all(map(is_numeric, field.values)):
            return self._learn_number(field)
        return "constant" if libraries.of(whole) is None else "library"

    def _learn_dimension(self, whole: Any, pieces: Sequence[Any]) -> Concatenated:
        laid_out = by_layout(pieces, self._layout)
        if laid_out is not None and laid_out.shape == whole.shape:
            return Concatenated(None, whole.ndim)
        for dim in range(whole.ndim):
            rule = Concatenated(dim, whole.ndim)
            with suppress(Undetermined):
                if sum(one.shape[dim] for one in with_rows(rule, pieces)) == whole.shape[dim]:
                    return rule
        return Concatenated(0, whole.ndim)

    def _learn_number(self, field: Field) -> NumberRule:
        tolerance, earlier = self._rules.tolerance.value, self._rules.by_path.get(field.rule_path)
        earlier = earlier if isinstance(earlier, NumberRule) else NumberRule(None)
        plain = field.numbers()
        if plain[0].node.shape and is_constant(field.values) and bool((field.values[0] != 0).any()):
            return NumberRule(Total((Reduction(SAME),), is_certain=True))
        if (same_as := self._find_same(field.path, as_floats(plain), earlier.same_as)) == (LOSS,):
            return NumberRule(None, same_as)
        may_forget = (field.rule_path, 0) not in self._gaps  # An earlier item of its table must fit too.
        fitted: list[tuple[float, NumberRule]] = []
        for read in dict.fromkeys([find_read(plain), None]):
            parts = field.numbers(read)
            formula = self._fit(
                parts, earlier.formula if earlier.read == read else None, tolerance, may_forget
            )
            if (error := max(_errors(formula, parts), default=0.0)) <= tolerance:
                return NumberRule(formula, same_as, read)
            fitted.append((error, NumberRule(formula, None, read)))
        return min(fitted, key=lambda pair: pair[0])[1] if same_as is None else NumberRule(None, same_as)

    def _find_same(self, path: Path, own: Sequence[float], known: Path | None) -> Path | None:
        """The earlier number that has had these same values. Two constants are equal only by chance."""
        same = [earlier for earlier in self._numbers if self._total_if_same(earlier, own) is not None]
        if known in same:
            return known
        is_telling = path in ((OUTPUT,), (OUTPUT, "loss")) or len(set(own)) > 1
        return same[0] if same and is_telling else None

    def _fit(
        self, parts: Sequence[CallValue], earlier: Formula | None, tolerance: float, may_forget: bool = True
    ) -> Formula:
        formula, error = fit(parts[0], parts[1:], earlier, tolerance)
        if error > tolerance and earlier is not None and may_forget and (self._relearns or error == math.inf):
            return fit(parts[0], parts[1:], None, tolerance)[0]
        return formula


def _errors(formula: Formula | None, parts: Sequence[CallValue]) -> list[float]:
    return [math.inf] if formula is None else errors_of(formula, parts[0], parts[1:])


def _counts_a_branch(whole: CallValue, parts: Sequence[CallValue]) -> bool:
    """Whether Python has computed this state in calls of which some went a way that the whole did not.

    A count of the batches with a high loss then adds up only by chance.
    """
    if not whole.node.is_from_python or whole.node.op or whole.node.kind or whole.node.shape:
        return False
    counts_calls = whole.before is not None and whole.node.number - float(whole.before) in (0, 1)
    if not counts_calls or len({part.node.number for part in parts}) == 1:
        return False
    return bool(taken_by_only_some([part.call for part in parts]) - whole.call.branches)
