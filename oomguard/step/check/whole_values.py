"""Compute the whole batch's value of each single number that the parts of an evaluation batch gave."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oomguard.batches.leaves import is_number
from oomguard.memory.readback import Scalars
from oomguard.step.check.comparison import distance
from oomguard.step.check.trace import Formula, Reduction, ScalarTrace

MAX_RULES = 4096
# For each kind of reduction, the ways in which it may add up. Where several fit, the first is taken.
_WAYS = {
    "mean": ("mean", "constant", "mean over rows"),
    "sum": ("sum", "constant", "mean over rows"),
    "max": ("max",),
    "min": ("min",),
}
_OTHER_WAYS = ("constant", "sum", "mean over rows", "reciprocal of a sum")


@dataclass
class Part:
    """One call of the step: its output, and by name all that it has returned or logged."""

    rows: int
    output: Any
    values: Mapping[str, Any]
    trace: ScalarTrace | None

    def numbers(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if _is_quantity(value)}


class _Measure(NamedTuple):
    """One reduction in one part."""

    value: float
    over: float  # The count of a mean.
    rows: int


class WholeValues:
    """How the numbers of one step function add up, as a check has shown."""

    def __init__(self) -> None:
        # By name and signature, one way for each reduction. A value with no formula has the signature None.
        self._rules: dict[tuple[str, Hashable], tuple[str, ...]] = {}

    def learn_formulas(self, whole: Part, pieces: Sequence[Part], tolerance: float) -> None:
        reader = _Reader([whole, *pieces], Scalars())
        for name in reader.names():
            if (formulas := reader.formulas(name)) is None:
                continue
            columns = zip(formulas[0].reductions(), reader.measures(formulas), strict=True)
            ways = [
                _first_fit(_WAYS.get(one.kind, _OTHER_WAYS), own, others, tolerance)
                for one, (own, *others) in columns
            ]
            self._set((name, formulas[0].signature), ways)

    def learn_from_values(self, name: str, whole: Part, pieces: Sequence[Part], tolerance: float) -> bool:
        """For a number with no formula that adds up. Returns whether it is a sum, or a mean over rows."""
        reader = _Reader([whole, *pieces], Scalars())
        if name not in reader.names():
            return False
        ((own, *others),) = reader.measures(reader.as_plain_numbers(name))
        fitting = [way for way in ("sum", "mean over rows") if _first_fit([way], own, others, tolerance)]
        self._set((name, None), fitting if len(fitting) == 1 else [None])
        return bool(fitting)

    def of(self, parts: Sequence[Part], scalars: Scalars) -> dict[str, float | None]:
        """None for a value that had a formula in the check, and does not follow it here."""
        named = {name for name, _ in self._rules}
        if not named:
            return {}
        reader, found = _Reader(parts, scalars), dict[str, float | None]()
        for name in named.intersection(reader.names()):
            formulas = reader.formulas(name)
            ways = formulas and self._rules.get((name, formulas[0].signature))
            if not formulas or not ways:
                formulas, ways = reader.as_plain_numbers(name), self._rules.get((name, None))
            values = [_combined(*pair) for pair in zip(ways or (), reader.measures(formulas), strict=False)]
            known = [value for value in values if value is not None]
            found[name] = formulas[0].evaluate(iter(known)).item() if ways and known == values else None
        return found

    def _set(self, key: tuple[str, Hashable], ways: Sequence[str | None]) -> None:
        self._rules.pop(key, None)
        if all(ways) and len(self._rules) < MAX_RULES:
            self._rules[key] = tuple(filter(None, ways))


class _Reader:
    """Reads the numbers of some parts, with one wait for the device."""

    def __init__(self, parts: Sequence[Part], scalars: Scalars) -> None:
        self._parts, self._scalars = parts, scalars
        for part in parts:
            for value in part.numbers().values():
                formula = part.trace.formula_of(value) if part.trace else None
                reductions = formula.reductions() if formula else []
                scalars.prefetch([value, *(n for one in reductions for n in (one.value, one.count))])

    def names(self) -> set[str]:
        return set.intersection(*(set(part.numbers()) for part in self._parts))

    def formulas(self, name: str) -> list[Formula] | None:
        """One for each part, if all have computed this value in the same way."""
        found = [*filter(None, (self._formula(part, part.values[name]) for part in self._parts))]
        return (
            found if len(found) == len(self._parts) and len({one.signature for one in found}) == 1 else None
        )

    def as_plain_numbers(self, name: str) -> list[Formula]:
        return [Reduction("number", part.values[name]) for part in self._parts]

    def measures(self, formulas: Sequence[Formula]) -> list[tuple[_Measure, ...]]:
        """For each reduction, its measure in each part."""
        by_part = [
            [
                _Measure(self._read(one.value), self._read(one.count), part.rows)
                for one in formula.reductions()
            ]
            for formula, part in zip(formulas, self._parts, strict=True)
        ]
        return list(zip(*by_part, strict=True))

    def _formula(self, part: Part, value: Any) -> Formula | None:
        if part.trace is None:
            return None
        return part.trace.formula_of(value) or part.trace.formula_of_item(self._read(value))

    def _read(self, value: Any) -> float:
        return float(self._scalars.read_all([value])[0])


def _first_fit(
    ways: Sequence[str], whole: _Measure, pieces: Sequence[_Measure], tolerance: float
) -> str | None:
    results = ((way, _combined(way, pieces)) for way in ways)
    return next(
        (
            way
            for way, value in results
            if value is not None and distance([whole.value], [value]) <= tolerance
        ),
        None,
    )


def _combined(way: str, parts: Sequence[_Measure]) -> float | None:
    values = [part.value for part in parts]
    if way == "constant":
        return values[0] if len(set(values)) == 1 else None
    if way == "reciprocal of a sum":
        total = sum(1 / value if value else math.inf for value in values)
        return 1 / total if total else None
    if way in ("mean", "mean over rows"):
        weights = [part.over if way == "mean" else part.rows for part in parts]
        weighted = [weight * value for weight, value in zip(weights, values, strict=True) if weight]
        return sum(weighted) / sum(weights) if weighted else values[0]
    return sum(values) if way == "sum" else max(values) if way == "max" else min(values)


def _is_quantity(value: Any) -> bool:
    kind = str(getattr(value, "dtype", type(value).__name__))
    return is_number(value) and ("float" in kind or "int" in kind) and not getattr(value, "is_meta", False)
