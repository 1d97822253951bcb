"""Compute the whole batch's value of each single number that the micro-batches gave in evaluation."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oomguard.batches.leaves import is_number
from oomguard.check.trace import Formula, Reduction, ScalarTrace
from oomguard.comparing.differences import distance
from oomguard.memory.readback import Scalars

MAX_RULES = 4096
# For each kind of reduction, the ways in which it may add up. The first is the one to expect.
_WAYS = {
    "mean": ("mean", "mean over rows"),
    "sum": ("sum", "mean over rows"),
    "max": ("max",),
    "min": ("min",),
}
_OTHER_WAYS = ("sum", "mean over rows", "reciprocal of a sum")
# For a number with no formula: `join` gets it right, or the check's rows were too much alike to tell.
_AS_JOINED, _UNDECIDED = "as joined", "undecided"


@dataclass
class StepCall:
    """One call of the step: its output, and by name all that it has returned or logged."""

    rows: int
    output: Any
    values: Mapping[str, Any]
    trace: ScalarTrace | None

    def numbers(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if _is_quantity(value)}


class Comparison(NamedTuple):
    """The single numbers that some rows gave together, and in pieces."""

    whole: StepCall
    pieces: Sequence[StepCall]
    joined_rightly: set[str]  # The values that `join` has got right without any rule.


class _Measure(NamedTuple):
    """The value of one reduction in one call of the step."""

    value: float
    over: float  # How many values it was made of.
    rows: int


Measures = Sequence[_Measure]  # One for each call. In a check, the first is that of the rows together.


class WholeValues:
    """Learns from a check how each number of one step function adds up, and applies it to split batches."""

    def __init__(self) -> None:
        # By name and signature, one way for each reduction. A value with no formula has the signature None.
        self._rules: dict[tuple[str, Hashable], tuple[str, ...]] = {}

    def learn(self, name: str, comparisons: Sequence[Comparison], tolerance: float) -> bool | None:
        """Returns whether this number adds up, or None if it may do so by chance and more rows would help."""
        readers = [_Reader([one.whole, *one.pieces], Scalars()) for one in comparisons]
        readers = [reader for reader in readers if name in reader.names()]
        if not readers:
            return False
        values = [reader.measures(reader.as_plain_numbers(name))[0] for reader in readers]
        is_joined_rightly = all(name in one.joined_rightly for one in comparisons)
        plain = _plain_way(values, is_joined_rightly, tolerance)
        self._set((name, None), [plain])
        found = [(reader, formulas) for reader in readers if (formulas := reader.formulas(name))]
        if found:
            first = found[0][1][0]
            alike = [reader.measures(own) for reader, own in found if own[0].signature == first.signature]
            columns = [*zip(first.reductions(), zip(*alike, strict=True), strict=True)]
            ways = [_way(reduction.kind, measures, tolerance) for reduction, measures in columns]
            self._set((name, first.signature), ways)
            if all(ways):
                pairs = zip(ways, columns, strict=True)
                return all(way == "constant" or _is_over_rows(seen[0]) for way, (_, seen) in pairs) or None
        return None if plain else False

    def of(self, calls: Sequence[StepCall], scalars: Scalars) -> dict[str, float | None]:
        """The whole batch's numbers, with None where no rule fits. Omits those that `join` gets right."""
        named = {name for name, _ in self._rules}
        if not named:
            return {}
        reader, found = _Reader(calls, scalars), dict[str, float | None]()
        for name in named.intersection(reader.names()):
            formulas = reader.formulas(name)
            ways = formulas and self._rules.get((name, formulas[0].signature))
            if not formulas or not ways:
                formulas, ways = reader.as_plain_numbers(name), self._rules.get((name, None), (_UNDECIDED,))
            measures = reader.measures(formulas)
            is_constant = ways == (_UNDECIDED,) and _combined("constant", measures[0]) is not None
            if is_constant or ways == (_AS_JOINED,):
                continue
            values = [_combined(*pair) for pair in zip(ways, measures, strict=True)]
            known = [value for value in values if value is not None]
            found[name] = formulas[0].evaluate(iter(known)).item() if len(known) == len(values) else None
        return found

    def _set(self, key: tuple[str, Hashable], ways: Sequence[str | None]) -> None:
        self._rules.pop(key, None)
        if all(ways) and len(self._rules) < MAX_RULES:
            self._rules[key] = tuple(filter(None, ways))


class _Reader:
    """Reads the numbers of some calls of the step, with one wait for the device."""

    def __init__(self, calls: Sequence[StepCall], scalars: Scalars) -> None:
        self._calls, self._scalars = calls, scalars
        for call in calls:
            for value in call.numbers().values():
                formula = call.trace.formula_of(value) if call.trace else None
                reductions = formula.reductions() if formula else []
                scalars.prefetch([value, *(n for one in reductions for n in (one.value, one.count))])

    def names(self) -> set[str]:
        return set.intersection(*(set(call.numbers()) for call in self._calls))

    def formulas(self, name: str) -> list[Formula] | None:
        """Each call's formula for this value, if all have computed it in the same way."""
        found = [*filter(None, (self._formula(call, call.values[name]) for call in self._calls))]
        is_alike = len(found) == len(self._calls) and len({one.signature for one in found}) == 1
        return found if is_alike else None

    def as_plain_numbers(self, name: str) -> list[Formula]:
        return [Reduction("number", call.values[name]) for call in self._calls]

    def measures(self, formulas: Sequence[Formula]) -> list[Measures]:
        """For each reduction, its measure in each call."""
        read = self._read
        by_call = [
            [_Measure(read(one.value), read(one.count), call.rows) for one in formula.reductions()]
            for formula, call in zip(formulas, self._calls, strict=True)
        ]
        return list(zip(*by_call, strict=True))

    def _formula(self, call: StepCall, value: Any) -> Formula | None:
        if call.trace is None:
            return None
        return call.trace.formula_of(value) or call.trace.formula_of_item(self._read(value))

    def _read(self, value: Any) -> float:
        return float(self._scalars.read_all([value])[0])


def _way(kind: str, seen: Sequence[Measures], tolerance: float) -> str | None:
    """How a reduction adds up. One over the rows need only fit its kind, but any other needs evidence."""
    ways = _WAYS.get(kind, _OTHER_WAYS)
    if kind in _WAYS and all(map(_is_over_rows, seen)) and _fits(ways[0], seen, tolerance):
        return ways[0]
    shown = (way for way in ("constant", *ways) if _fits(way, seen, tolerance) and _is_shown(way, seen))
    return next(shown, None)


def _plain_way(seen: Sequence[Measures], is_joined_rightly: bool, tolerance: float) -> str | None:
    """How a number adds up when its formula is unknown."""
    fitting = [way for way in ("sum", "mean over rows") if _fits(way, seen, tolerance)]
    shown = [way for way in fitting if _is_shown(way, seen)]
    if is_joined_rightly and (shown or not fitting):
        return _AS_JOINED
    return shown[0] if shown else _UNDECIDED if fitting else None


def _is_over_rows(measures: Measures) -> bool:
    whole, *pieces = measures
    return math.isclose(whole.over, sum(piece.over for piece in pieces), rel_tol=1e-2)


def _fits(way: str, seen: Sequence[Measures], tolerance: float) -> bool:
    results = ((whole.value, _combined(way, pieces)) for whole, *pieces in seen)
    return all(found is not None and distance([own], [found]) <= tolerance for own, found in results)


def _is_shown(way: str, seen: Sequence[Measures]) -> bool:
    """Whether a fit is evidence. Anything fits a sum if one piece gives 0, and a mean if both are equal."""
    pieces = [[piece.value for piece in measures[1:]] for measures in seen]
    if way in ("sum", "reciprocal of a sum"):
        return any(map(all, pieces))
    return way == "constant" or any(len(set(values)) > 1 for values in pieces)


def _combined(way: str, measures: Sequence[_Measure]) -> float | None:
    values = [one.value for one in measures]
    if way == "constant":
        return values[0] if len(set(values)) == 1 else None
    if way == "reciprocal of a sum":
        total = sum(1 / value if value else math.inf for value in values)
        return 1 / total if total else None
    if way in ("mean", "mean over rows"):
        weights = [one.over if way == "mean" else one.rows for one in measures]
        weighted = [weight * value for weight, value in zip(weights, values, strict=True) if weight]
        return sum(weighted) / sum(weights) if weighted else values[0]
    return {"sum": sum(values), "max": max(values), "min": min(values)}.get(way)


def _is_quantity(value: Any) -> bool:
    kind = str(getattr(value, "dtype", type(value).__name__))
    return is_number(value) and ("float" in kind or "int" in kind) and not getattr(value, "is_meta", False)
