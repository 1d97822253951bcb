"""The check: run the same rows together and apart, and compare all that can be seen of them.

This module chooses the rows and the cuts, within what fits. `comparison` runs and judges each choice.
A number that NumPy computes, and that is a plain mean on all compared rows but not on others, is missed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from oomguard.diagnostics.recognise import is_oom
from oomguard.errors import describe_error
from oomguard.split.calls import Span, union
from oomguard.split.comparison import (
    Attempter,
    CheckRequest,
    Comparator,
    Comparison,
    MemorySaver,
    OrderEffect,
    Subject,
)
from oomguard.split.findings import AGREES, MIXES_ROWS, ON_ANOTHER_RANK, Finding
from oomguard.split.observers import activations_dropped
from oomguard.split.rules import Rules
from oomguard.split.stand_ins import QUANTILES, StandIns

# Where in the batch each set of rows is taken, while those so far may have agreed by chance. It starts in the
# middle, where two kinds of row meet if the batch holds one after the other.
_POSITIONS = (0.5, 0.125, 0.875, 0.0, 0.75, 0.25, 1.0, 0.5625)
_NO_ROOM = "two micro-batches of the smallest size did not fit together"
_MISSING_TERM = "it could not compare every term of the loss"
_ONLY_SOME_CUTS = "an uneven cut changed the gradients, and half precision may hide that in the real one"
_FINER_THAN_THE_CUT = "the step takes its rows in groups, and two micro-batches did not fit together"


class _Try(NamedTuple):
    """One way to compare: on so many rows, or on two real micro-batches for None, and with what remedies."""

    rows: int | None
    saver: MemorySaver = nullcontext
    is_even: bool = False  # The rows are cut in half, and not into three uneven pieces.


class Check:
    """Compares in up to three phases, and teaches the `rules` meanwhile. Each try may not fit.

    1. The values of the whole batch against those of the real micro-batches, with no activations kept.
    2. Values and gradients on the rows of one micro-batch, cut unevenly, which vouches for any cut. If the
       step rejects that cut or differs on it, it may take its rows in groups, so the real cut decides.
    3. After a difference, whether shuffling the rows changes the result.

    Attributes:
        rows_are_ordered: Phase 3 has found that the position of a row matters.
        error: The last error of a try.
    """

    def __init__(self, subject: Subject, request: CheckRequest, rules: Rules, attempt: Attempter) -> None:
        self._subject, self._request, self._rules, self._attempt = subject, request, rules, attempt
        self._any, self._rows = request.on_any_rank, request.spans[-1][1]
        self._size = request.least(request.spans[0][1])  # Of a real micro-batch.
        self._values: Comparison | None = None  # The result of phase 1.
        self._has_agreed = self._mixes_rows = False
        self.rows_are_ordered = False
        self.error: Exception | None = None

    def run(self) -> Finding:
        if self._request.compares_all_rows:
            self._values = self._compare_most_rows()
        if self._request.only_learns:
            if self._values is None:
                self._first_that_runs(self._fewer_rows(), self._rows // 2, gradients=False)
            return AGREES
        values = AGREES if self._values is None else self._values.finding
        finding = self._compare_sets_of_rows()
        if values.result == "differs" or (values.result == "unclear" and finding.result != "differs"):
            finding = replace(values, size=finding.size if finding.reason == values.reason else values.size)
        if self._any(finding.result == "not run") and finding.result == "agrees":
            finding = ON_ANOTHER_RANK["not run"]
        if self._any(self._mixes_rows) and finding.result in ("agrees", "not run"):
            finding = replace(MIXES_ROWS, for_any_cut=finding.for_any_cut)
        return replace(finding, for_any_cut=not self._any(not finding.for_any_cut))

    # Phase 1.

    def _compare_most_rows(self) -> Comparison | None:
        """Take the whole batch, and a quarter as many rows each time that does not fit."""
        request = self._request
        rows, spans = request.least(self._rows), request.spans
        while rows > self._size:
            if request.has_room(rows / self._size, 0):
                result = self._attempt(partial(self._compare, spans, gradients=False))
                if isinstance(result, Comparison):
                    may_part_groups = spans is not request.spans and request.may_take_groups
                    return None if may_part_groups and result.finding != AGREES else result
                if not is_oom(result):
                    if self._allow_autocast():
                        continue
                    return None
            rows //= 4
            if rows < 2 * request.smallest:
                break
            spans = self._pieces(_Try(rows), self._rows // 2)
        return None

    # Phase 2.

    def _compare_sets_of_rows(self) -> Finding:
        """Go on until every term of the loss has had a gradient, and the agreement is no longer chance."""
        request, values, tries = self._request, self._values, self._fewer_rows()
        needed, compared = set[int]().union(*values.terms) if values else set[int](), set[int]()
        has_seen_all_rows = values is not None and values.spans is request.spans
        has_gradients, may_be_chance, is_incomplete = False, False, True
        for turn in range(len(_POSITIONS)):
            row = self._next_row(turn, needed - compared)
            # Against chance alone, the values of further rows will do, without their gradients.
            gradients = request.trains and is_incomplete
            quantile = QUANTILES[turn if turn < len(QUANTILES) else 0]
            result = self._first_that_runs(tries, row, gradients, quantile)
            if result is None and not is_incomplete:
                break
            if result is None or result.finding.result == "differs":
                is_too_large = result is None and (self.error is None or is_oom(self.error))
                if is_too_large or not request.may_take_groups:
                    return result.finding if result else self._without_gradients(row)
                result, tries = self._compare_real_cut(result, row, quantile)
            if result.finding != AGREES:
                return result.finding
            sizes = [stop - start for start, stop in result.spans]
            if values is not None and result.totals != values.totals:
                needed.clear()  # A loop over the samples has passed for several terms.
            compared, has_gradients = compared.union(*result.terms), has_gradients or result.has_gradients
            may_be_chance |= result.follows_its_data or self._mixes_rows or self._rules.may_fit_by_chance
            may_be_chance |= self._rules.draws.have_varied  # A few rows may happen to keep their own noise.
            has_drawn = self._rules.draws_uniformly or self._rules.draws.have_varied
            is_incomplete = self._any(
                (request.trains and not (needed <= compared and has_gradients))
                or (turn + 1 < len(QUANTILES) and has_drawn)  # Another outcome may switch on more.
                or (turn < len(QUANTILES) and bool(self._rules.draws.shared))  # So may the batch's own.
                or not request.is_settled()
            )
            has_other_rows = not has_seen_all_rows and turn < self._rows - 2
            if not is_incomplete and not self._any(may_be_chance and has_other_rows):
                break
        if self._any(request.trains and not needed <= compared and not (has_gradients and len(needed) == 1)):
            return Finding("not run", _MISSING_TERM)
        return replace(AGREES, for_any_cut=math.gcd(*sizes) == 1)

    def _fewer_rows(self) -> list[_Try]:
        """One micro-batch, then ever fewer rows, and at last two of the smallest with every remedy."""
        least = 2 * self._request.smallest
        powers = (2**power for power in reversed(range(self._size.bit_length())))
        sizes = [rows for rows in dict.fromkeys([self._size, *powers]) if least < rows <= self._size]
        return [*map(_Try, sizes), _Try(least), *(_Try(least, saver) for saver in self._request.savers)]

    def _next_row(self, turn: int, missing: set[int]) -> int:
        """The row to cut out next: the odd one, one where terms have their values, or else any other."""
        if (aim := self._request.aim) is not None and turn < len(_POSITIONS) // 2:
            return min(aim[0] + int((aim[1] - aim[0]) * _POSITIONS[turn]), self._rows - 1)
        if turn == 0 and self._request.odd_rows is not None:
            return self._request.odd_rows[0]
        if missing and self._values is not None:
            pairs = zip(self._values.terms, self._values.spans, strict=True)
            _, (start, stop) = max(pairs, key=lambda pair: len(pair[0] & missing))
            return (start + stop - 1) // 2 if turn % 2 == 0 else stop - 1
        return min(int(self._rows * _POSITIONS[turn]), self._rows - 1)

    def _pieces(self, choice: _Try, row: int) -> list[Span]:
        """Cut the chosen rows around `row`, which gets a piece of its own if there are enough."""
        real, smallest, odd_rows = self._request.spans, self._request.smallest, self._request.odd_rows
        if (rows := choice.rows) is None:
            first = min(sum(stop <= row for _, stop in real), len(real) - 2)
            return list(real[first : first + 2])
        if choice.is_even or rows < 3 * smallest:
            row = min(odd_rows) + 1 if odd_rows and row in odd_rows else row
            start, sizes = min(max(row - rows // 2, 0), self._rows - rows), [rows - rows // 2, rows // 2]
            start -= start % rows if choice.is_even else 0
        else:
            start = min(max(row - (rows - smallest) // 2, 0), self._rows - rows)
            before = min(max(row - start, smallest), rows - 2 * smallest)
            sizes = [before, smallest, rows - before - smallest]
        return list(pairwise(accumulate(sizes, initial=start)))

    def _first_that_runs(
        self, tries: list[_Try], row: int, gradients: bool, quantile: float = QUANTILES[0]
    ) -> Comparison | None:
        """Remove the tries that do not fit. None if none is left, or if the step raises an error."""
        request, every = self._request, list(tries)
        while tries:
            spans = self._pieces(tries[0], row)
            if tries[0].rows is None and not request.has_room(0, (spans[-1][1] - spans[0][0]) / self._size):
                del tries[0]
                continue
            result = self._attempt(partial(self._compare, spans, gradients, tries[0].saver, quantile))
            if isinstance(result, Comparison):
                return result
            self.error = result
            if is_oom(result):
                del tries[0]
            if (not tries or not is_oom(result)) and self._allow_autocast():
                tries[:] = every
            elif not is_oom(result):
                return None
        return None

    def _compare_real_cut(
        self, uneven: Comparison | None, row: int, quantile: float
    ) -> tuple[Comparison, list[_Try]]:
        """The uneven cut has differed or raised an error, perhaps only because it parted a group of rows."""
        request, error = self._request, self.error
        why_not = f"the step raised an error on a few rows ({describe_error(error)})" if error else _NO_ROOM
        values_differ = self._values is not None and self._values.finding.result == "differs"
        real, tries = None, list[_Try]()
        if not self._any(uneven is not None and (request.odd_rows is not None or values_differ)):
            tries = [_Try(None, request.savers[0] if request.savers else nullcontext)]
            tries += [
                one._replace(is_even=True) for one in self._fewer_rows() if one.rows and one.rows % 2 == 0
            ]
        while tries and (real := self._first_that_runs(tries, row, request.trains, quantile)) is None:
            del tries[:1]  # The step has rejected these pieces too, and may take others.
        saver = tries[0].saver if tries else nullcontext
        if real is not None and real.finding == AGREES:
            if uneven is not None and self._effect_of_order(uneven, saver).matters is False:
                return uneven, tries  # It has no groups, so these other rows have agreed by chance.
            if uneven is not None and self._any(real.is_half_precision):
                real.finding = Finding("unclear", _ONLY_SOME_CUTS, for_any_cut=False)
            real.spans = [(0, 0)]  # It vouches for no other cut, whatever the sizes of its pieces.
            return real, tries
        result = real or uneven or Comparison([], Finding("not run", why_not, for_any_cut=False))
        if result.finding.result != "unclear" and (result.are_unrelated or not result.spans):
            result.finding = self._test_order(result, saver, real is not None and tries[0].rows is None)
        return result, tries

    def _without_gradients(self, row: int) -> Finding:
        """The values alone may still show a difference, and the rules need them."""
        if self._request.trains and self._values is None:
            result = self._first_that_runs([_Try(2 * self._request.smallest)], row, gradients=False)
            if result is not None and result.finding.result == "differs":
                return result.finding
        return Finding("not run", _NO_ROOM)

    # Phase 3.

    def _test_order(self, result: Comparison, saver: MemorySaver, was_real_cut: bool) -> Finding:
        """The comparison's finding, unless shuffling the rows shows that the real cut may be sound."""
        order = self._effect_of_order(result, saver)
        # If the loss depends on the order, and yet adds up over the real cut, that cut keeps the order.
        cut_keeps_it = order.changes_numbers and self._values is not None and self._values.finding == AGREES
        self.rows_are_ordered = order.decides_result and not cut_keeps_it
        if order.decides_result and cut_keeps_it and not was_real_cut:
            return Finding("not run", _FINER_THAN_THE_CUT, for_any_cut=False)
        return result.finding

    def _effect_of_order(self, result: Comparison, saver: MemorySaver) -> OrderEffect:
        request, shuffles = self._request, self._request.shuffles
        span = union(result.spans) if result.spans else request.spans[0]
        if shuffles is None or span[1] - span[0] < 2:
            return OrderEffect()

        def run_shuffled() -> OrderEffect:
            with request.precision.repeatable(StandIns(self._rules.draws, varies=False)) as mode, saver():
                comparator = Comparator(self._subject, request, self._rules, mode, is_first=False)
                return comparator.compare_orders(span, shuffles(span))

        found = self._attempt(run_shuffled)
        return found if isinstance(found, OrderEffect) else OrderEffect()

    # One comparison.

    def _allow_autocast(self) -> bool:
        """Some kernels take only half precision, which also needs less room. False if nothing changes."""
        precision = self._request.precision
        is_change = not precision.allows_autocast and self._any(precision.step_wants_autocast)
        precision.allows_autocast |= is_change
        return is_change

    def _compare(
        self,
        spans: Sequence[Span],
        gradients: bool,
        saver: MemorySaver = nullcontext,
        quantile: float = QUANTILES[0],
    ) -> Comparison:
        """If any rank finds "differs" or "unclear", all do. The rules learn only from rows that agree."""
        request, rules, is_first = self._request, self._rules.copy(), not self._has_agreed
        if request.trains and not gradients:
            saver = activations_dropped
        with request.precision.repeatable(StandIns(rules.draws, quantile)) as mode, saver():
            result = Comparator(self._subject, request, rules, mode, is_first).compare(spans, gradients)
        own = result.finding.result
        # A rare outcome of `rand` must not take away the shortcut that the usual one has.
        is_usual = quantile == QUANTILES[0] or self._rules.shortcut is None
        if (is_usual and own != "differs") or spans is request.spans or is_first or request.only_learns:
            vars(self._rules).update(vars(rules))
        self._has_agreed |= own != "differs"
        self._mixes_rows |= result.mixes_rows
        for outcome in ("differs", "unclear"):
            if self._any(own == outcome):
                result.finding = result.finding if own == outcome else ON_ANOTHER_RANK[outcome]
                break
        return result
