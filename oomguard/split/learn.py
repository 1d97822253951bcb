"""Learn the rule of each value from some rows together and apart, and measure how well it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from oomguard.batches import libraries
from oomguard.batches.tree import Branch, Path, build, tree_of
from oomguard.objects import is_array
from oomguard.snapshot.containers import ABSENT
from oomguard.split import formula as formulas
from oomguard.split.calls import LOSS, OUTPUT, STATE, StepCall, taken_by_only_some
from oomguard.split.differences import gap_between
from oomguard.split.formula import SAME, CallValue, Formula, Reduction, Total, Undetermined
from oomguard.split.join import (
    LONG_LIST,
    Field,
    Joiner,
    are_same_numbers,
    by_layout,
    find_read,
    is_constant,
    is_empty,
    is_numeric,
    part_of,
    with_rows,
)
from oomguard.split.rules import Concatenated, NumberRule, OutputLayout, Rule, Rules
from oomguard.split.weights import loss_parts

MAX_RULES = 4096


class RuleLearner(Joiner):
    """Measures how far the joined values of `calls` are from those of `whole`, a call on all their rows.

    If it `learns`, it first fits each value's rule to these calls, and `relearns` where an old one fails.

    Attributes:
        gaps: The relative difference of each value, and of each leaf of a formula, by its path and position.
    """

    def __init__(
        self,
        rules: Rules,
        whole: StepCall,
        calls: Sequence[StepCall],
        layout: OutputLayout,
        learns: bool,
        relearns: bool = False,
    ) -> None:
        self._whole, self._learns, self._relearns = whole, learns, relearns
        super().__init__(rules, calls, layout, loss=0.0)
        self._had_value: dict[Path, bool] = {}
        self.gaps: dict[tuple[Path, int], float] = {}

    def compare(self) -> dict[tuple[Path, int], float]:
        rules, (whole, *parts) = self._rules, loss_parts(self._everyone())
        if (LOSS,) in self._numbers:
            if self._learns and not rules.loss_is_given:
                rules.loss = self._fit(whole, parts, rules.loss, rules.tolerance.loss)
            self._note_errors((LOSS,), rules.loss, whole, parts)
        self.join()
        rules.began_empty -= self._had_value.keys()
        rules.began_empty |= {path for path, had_value in self._had_value.items() if not had_value}
        return self.gaps | {(path, 0): math.inf for path in self.failures}

    def _everyone(self) -> Sequence[StepCall]:
        return [self._whole, *self._calls]

    def _whole_of(self, key: str, name: Any = None, unchanged: Any = ABSENT) -> Any:
        return tree_of(
            self._whole.values[key] if name is None else self._whole.values[key].get(name, unchanged)
        )

    def _rule_for(self, field: Field) -> Rule:
        if not self._learns:
            return self._rules.by_path.get(field.rule_path, "constant")
        rule = self._learn(field)
        if field.path[0] == STATE and rule != "members":
            self._had_value[field.rule_path] = self._had_value.get(field.rule_path) or field.had_value
        if len(self._rules.by_path) < MAX_RULES and not (rule == "constant" and is_empty(field.whole)):
            self._rules.by_path[field.rule_path] = rule
        return rule

    def _apply(self, rule: Rule, field: Field) -> Any:
        if isinstance(rule, NumberRule) and all(map(is_numeric, (field.whole, *field.values))):
            return self._compare_numbers(rule, field)
        joined = (
            build(field.values[0])
            if len(field.values) == 1 and rule != "members"
            else super()._apply(rule, field)
        )
        if rule != "members":
            self._note_gaps(field.rule_path, [gap_between(build(field.whole), joined, self._rules.tolerance)])
        return None

    def _compare_numbers(self, rule: NumberRule, field: Field) -> None:
        whole, *parts = self._all_parts(field, None)
        own = [] if whole.node.shape else [part.node.number for part in (whole, *parts)]
        if not are_same_numbers(own, self._numbers.get(rule.same_as or (), ([], None))[0]):
            whole, *parts = self._all_parts(field, rule.read)
            self._note_errors(field.rule_path, rule.formula, whole, parts)
            self._note_number(field, own, 0.0)

    def _note_errors(
        self, path: Path, formula: Formula | None, whole: CallValue, parts: Sequence[CallValue]
    ) -> None:
        if path[0] == STATE and self._has_branched_on_the_batch(whole, parts):
            formula = None
        errors = [math.inf] if formula is None else formulas.errors_of(formula, whole, parts)
        self._note_gaps(path, errors)

    def _note_gaps(self, path: Path, gaps: Sequence[float]) -> None:
        self.gaps |= {(path, at): max(gap, self.gaps.get((path, at), 0.0)) for at, gap in enumerate(gaps)}

    def _has_branched_on_the_batch(self, whole: CallValue, parts: Sequence[CallValue]) -> bool:
        """Whether Python has computed this state in calls of which some went a way that the whole did not.

        A count of the batches with a high loss then adds up only by chance.
        """
        if not whole.node.is_from_python or whole.node.op or whole.node.kind or whole.node.shape:
            return False
        counts_calls = whole.before is not None and whole.node.number - float(whole.before) in (0, 1)
        if not counts_calls or len({part.node.number for part in parts}) == 1:
            return False
        return bool(taken_by_only_some(self._calls) - whole.call.branches)

    def _all_parts(self, field: Field, read: tuple[int, bool] | None) -> list[CallValue]:
        return [part_of(self._whole, field, field.whole, read), *self._parts(field, read)]

    def _learn(self, field: Field) -> Rule:
        whole, values = field.whole, field.values
        if all(isinstance(value, Branch) for value in (whole, *values)):
            is_long = len(whole.children) > LONG_LIST
            if is_constant([whole, *values], empty_only=not is_long):
                return "constant"
            if sum(len(value.children) for value in values) != len(whole.children):
                return "members"
            if whole.is_sequence:
                return "chained"
            # Counts for each class may fall to different pieces on a few rows, and to several on more.
            are_counts = field.path[0] == STATE and all(type(one) is int for one in whole.children)
            is_shared_out = whole.type is dict and sum(bool(one.children) for one in values) > 1
            return "merged" if is_shared_out and not are_counts else "members"
        if all(map(is_array, (whole, *values))) and any(value.shape != whole.shape for value in values):
            laid_out = None if self._layout.join is None else by_layout(values, self._layout)
            if laid_out is not None and laid_out.shape == whole.shape:
                return Concatenated(None, whole.ndim)
            for dim in range(whole.ndim):
                with suppress(Undetermined):
                    if (
                        sum(one.shape[dim] for one in with_rows(Concatenated(dim, whole.ndim), values))
                        == whole.shape[dim]
                    ):
                        return Concatenated(dim, whole.ndim)
            return Concatenated(0, whole.ndim)
        if all(map(is_numeric, (whole, *values))):
            return self._learn_number(field)
        return "constant" if libraries.of(whole) is None else "library"

    def _learn_number(self, field: Field) -> NumberRule:
        rules, earlier = self._rules, self._rules.by_path.get(field.rule_path)
        earlier = earlier if isinstance(earlier, NumberRule) else NumberRule(None)
        plain = self._all_parts(field, None)
        if (
            plain[0].node.shape
            and is_constant([field.whole, *field.values])
            and bool((field.whole != 0).any())
        ):
            return NumberRule(Total((Reduction(SAME),), is_certain=True))
        own = [] if plain[0].node.shape else [part.node.number for part in plain]
        is_loss = field.path in ((OUTPUT,), (OUTPUT, "loss"))
        equals = [path for path, (numbers, _) in self._numbers.items() if are_same_numbers(own, numbers)]
        is_telling = is_loss or len(set(own)) > 1
        same_as = (
            earlier.same_as if earlier.same_as in equals else equals[0] if equals and is_telling else None
        )
        if same_as == (LOSS,):
            return NumberRule(None, same_as)
        best: tuple[float, NumberRule] | None = None
        for read in dict.fromkeys(
            [find_read(list(zip(plain, (field.whole, *field.values), strict=True)), field), None]
        ):
            whole, *parts = self._all_parts(field, read)
            known = earlier.formula if earlier.read == read else None
            is_shared = (field.rule_path, 0) in self.gaps  # An earlier item of its table must fit too.
            formula = self._fit(whole, parts, known, rules.tolerance.value, not is_shared)
            error = max(formulas.errors_of(formula, whole, parts), default=0.0)
            if best is None or (best[0] > rules.tolerance.value and error < best[0]):
                best = error, NumberRule(formula, same_as, read)
        assert best is not None
        return best[1] if same_as is None or best[0] <= rules.tolerance.value else NumberRule(None, same_as)

    def _fit(
        self,
        whole: CallValue,
        parts: Sequence[CallValue],
        earlier: Formula | None,
        tolerance: float,
        may_forget: bool = True,
    ) -> Formula:
        formula, error = formulas.fit(whole, parts, earlier, tolerance)
        if error > tolerance and earlier is not None and may_forget and (self._relearns or error == math.inf):
            return formulas.fit(whole, parts, None, tolerance)[0]
        return formula
