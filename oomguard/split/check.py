"""The one check: run the same rows together and apart, and compare all that can be seen of them.

Training steps, evaluation steps and the encoders that are chunked are each a `Subject` of it.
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
from oomguard.split.calls import Span, union
from oomguard.split.comparison import (
    Attempter,
    CheckRequest,
    Comparator,
    Comparison,
    MemorySaver,
    Order,
    Subject,
)
from oomguard.split.findings import AGREES, ON_ANOTHER_RANK, Finding
from oomguard.split.formula import PER_ROW, SAME, totals_in
from oomguard.split.observers import QUANTILES, activations_dropped
from oomguard.split.rules import NumberRule, Rules

# Where in the batch each set of rows is taken, while those so far may have agreed by chance.
_SPREAD = (0.5, 0.125, 0.875, 0.0, 0.75, 0.25, 1.0, 0.5625)
NO_ROOM = "two micro-batches of the smallest size did not fit together"
_SILENT_TERM = "it could not compare every term of the loss"
_ONLY_SOME_CUTS = "an uneven cut changed the gradients, and half precision may hide that in the real one"
_FINER_THAN_THE_CUT = "the step takes its rows in groups, and two micro-batches did not fit together"


class _Try(NamedTuple):
    """One way to compare: on so many rows, or on two real micro-batches for None, and with what help."""

    rows: int | None
    aid: MemorySaver = nullcontext
    is_even: bool = False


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

    def __init__(self, subject: Subject, task: CheckRequest, rules: Rules, attempt: Attempter) -> None:
        self._subject, self._task, self._rules, self._attempt = subject, task, rules, attempt
        self._any, self._rows = task.on_any_rank, task.spans[-1][1]
        self._size = task.least(task.spans[0][1])
        self._all_rows: Comparison | None = None
        self._has_agreed = False
        self.rows_are_ordered = False
        self.error: Exception | None = None

    def run(self) -> Finding:
        task = self._task
        if task.compares_all_rows:
            self._all_rows = self._compare_most_rows()
        values = AGREES if self._all_rows is None else self._all_rows.finding
        if task.only_learns:
            if self._all_rows is None:
                self._first_that_runs(self._fewer_rows(), self._rows // 2, gradients=False)
            return AGREES
        finding = self._compare_sets_of_rows()
        if values.result == "differs" or (values.result == "unclear" and finding.result != "differs"):
            finding = replace(values, size=finding.size if finding.reason == values.reason else values.size)
        if self._any(finding.result == "not run") and finding.result == "agrees":
            finding = ON_ANOTHER_RANK["not run"]
        return replace(finding, for_any_cut=not self._any(not finding.for_any_cut))

    # Phase 1.

    def _compare_most_rows(self) -> Comparison | None:
        task, rows = self._task, self._task.least(self._rows)
        spans = task.spans
        while rows > self._size:
            if task.has_room(rows / self._size, 0):
                result = self._attempt(partial(self._compare, spans, gradients=False))
                if isinstance(result, Comparison):
                    # A cut of its own may part rows that the real one keeps together.
                    return (
                        result
                        if spans is task.spans or result.finding == AGREES or not task.may_take_groups
                        else None
                    )
                if not is_oom(result) and not task.precision.allow_autocast():
                    return None
                if not is_oom(result):
                    continue
            rows //= 4
            if rows < 2 * task.smallest:
                break
            spans = self._pieces(_Try(rows), self._rows // 2)
        return None

    # Phase 2.

    def _compare_sets_of_rows(self) -> Finding:
        task, tries, compared = self._task, self._fewer_rows(), set[int]()
        needed = set[int]().union(*self._all_rows.terms) if self._all_rows else set[int]()
        has_gradients, may_be_chance, is_open = False, False, True
        for turn in range(len(_SPREAD)):
            row = self._next_row(turn, needed - compared)
            gradients, quantile = task.trains and is_open, QUANTILES[turn % len(QUANTILES)]
            if (result := self._first_that_runs(tries, row, gradients, quantile)) is None and not is_open:
                break
            if result is None or result.finding.result == "differs":
                is_too_large = result is None and (self.error is None or is_oom(self.error))
                if is_too_large or not task.may_take_groups:
                    return result.finding if result else self._without_gradients(row)
                result, tries = self._compare_real_cut(result, row)
            if result.finding != AGREES:
                return result.finding
            sizes = [stop - start for start, stop in result.spans]
            if self._all_rows is not None and result.leaves != self._all_rows.leaves:
                needed.clear()  # A loop over the samples has passed for several terms.
            compared, has_gradients = compared.union(*result.terms), has_gradients or result.has_gradients
            is_open = task.trains and (not needed <= compared or not has_gradients)
            is_open |= turn == 0 and self._rules.draws_uniformly  # Another outcome may switch on more.
            may_be_chance |= result.follows_its_data or self._may_fit_by_chance()
            has_seen_all = self._all_rows is not None and self._all_rows.spans is task.spans
            is_open = self._any(is_open or not task.is_settled())
            # Against chance alone, the values of further rows will do.
            if not is_open and not self._any(may_be_chance and not has_seen_all and turn < self._rows - 2):
                break
        if self._any(task.trains and not needed <= compared and not (has_gradients and len(needed) == 1)):
            return Finding("not run", _SILENT_TERM)
        return replace(AGREES, for_any_cut=math.gcd(*sizes) == 1)

    def _fewer_rows(self) -> list[_Try]:
        """One micro-batch, then ever fewer rows, and at last two of the smallest with every help."""
        task, least = self._task, 2 * self._task.smallest
        powers = (2**power for power in reversed(range(self._size.bit_length())))
        sizes = [rows for rows in dict.fromkeys([self._size, *powers]) if least < rows <= self._size]
        return [*map(_Try, sizes), _Try(least), *(_Try(least, aid) for aid in task.aids)]

    def _next_row(self, turn: int, missing: set[int]) -> int:
        """The row to cut out next: the odd one, one where terms have their values, or else any other."""
        if (aim := self._task.aim) is not None and turn < len(_SPREAD) // 2:
            return min(aim[0] + int((aim[1] - aim[0]) * _SPREAD[turn]), self._rows - 1)
        if turn == 0 and self._task.odd_rows is not None:
            return self._task.odd_rows[0]
        if missing and self._all_rows is not None:
            pairs = zip(self._all_rows.terms, self._all_rows.spans, strict=True)
            _, (start, stop) = max(pairs, key=lambda pair: len(pair[0] & missing))
            return (start + stop - 1) // 2 if turn % 2 == 0 else stop - 1
        # It starts in the middle, where two kinds of row meet if the batch holds one after the other.
        return min(int(self._rows * _SPREAD[turn]), self._rows - 1)

    def _first_that_runs(
        self, tries: list[_Try], row: int, gradients: bool, quantile: float = QUANTILES[0]
    ) -> Comparison | None:
        """Remove the tries that do not fit. None if none is left, or if the step raises an error."""
        task, every = self._task, list(tries)
        while tries:
            spans = self._pieces(tries[0], row)
            share = (spans[-1][1] - spans[0][0]) / self._size
            if tries[0].rows is None and not task.has_room(0, share):
                del tries[0]
                continue
            result = self._attempt(partial(self._compare, spans, gradients, tries[0].aid, quantile))
            if isinstance(result, Comparison):
                return result
            self.error = result
            if is_oom(result):
                del tries[0]
            # Some kernels take only half precision, which also needs less room.
            if (not tries or not is_oom(result)) and task.precision.allow_autocast():
                tries[:] = every
            elif not is_oom(result):
                return None
        return None

    def _compare_real_cut(self, uneven: Comparison | None, row: int) -> tuple[Comparison, list[_Try]]:
        """The uneven cut has differed or raised an error, perhaps only because it parted a group of rows."""
        task, error = self._task, self.error
        obstacle = f"the step raised an error on a few rows ({describe_error(error)})" if error else NO_ROOM
        is_settled = uneven is not None and (task.odd_rows is not None or self._values_differ())
        tries = [_Try(None, aid) for aid in task.aids[:1] or [nullcontext]]
        tries += [one._replace(is_even=True) for one in self._fewer_rows() if one.rows and one.rows % 2 == 0]
        real, tries = None, [] if self._any(is_settled) else tries
        while tries and (real := self._first_that_runs(tries, row, task.trains)) is None:
            del tries[:1]  # The step has rejected these pieces too, and may take others.
        if real is not None and real.finding == AGREES:
            if uneven is not None and self._order_in(uneven, tries[0].aid).matters is False:
                return uneven, tries  # It has no groups, so these other rows have agreed by chance.
            if uneven is not None and self._any(real.is_half_precision):
                real.finding = Finding("unclear", _ONLY_SOME_CUTS, for_any_cut=False)
            real.spans = [(0, 0)]
            return real, tries
        result = real or uneven or Comparison([], Finding("not run", obstacle, for_any_cut=False))
        if result.finding.result != "unclear" and (result.are_unrelated or not result.spans):
            was_real = real is not None and tries[0].rows is None
            result.finding = self._test_order(result, tries[0].aid if tries else nullcontext, was_real)
        return result, tries

    def _without_gradients(self, row: int) -> Finding:
        """The values alone may still show a difference, and the rules need them."""
        task = self._task
        if task.trains and self._all_rows is None:
            result = self._first_that_runs([_Try(2 * task.smallest)], row, gradients=False)
            if result is not None and result.finding.result == "differs":
                return result.finding
        return Finding("not run", NO_ROOM)

    def _values_differ(self) -> bool:
        return self._all_rows is not None and self._all_rows.finding.result == "differs"

    def _may_fit_by_chance(self) -> bool:
        """Whether some number has no formula, so that only these few rows vouch for its rule."""
        numbers = (rule.formula for rule in self._rules.by_path.values() if isinstance(rule, NumberRule))
        leaves = (leaf for one in (*numbers, self._rules.loss) if one is not None for leaf in totals_in(one))
        return any(not leaf.is_certain and leaf.ways[0].name not in (SAME, PER_ROW) for leaf in leaves)

    def _pieces(self, choice: _Try, row: int) -> list[Span]:
        """Cut the chosen rows around `row`, which gets a piece of its own if there are enough."""
        task, smallest = self._task, self._task.smallest
        if choice.rows is None:
            first = min(sum(stop <= row for _, stop in task.spans), len(task.spans) - 2)
            return list(task.spans[first : first + 2])
        rows = choice.rows
        if choice.is_even or rows < 3 * smallest:
            row = min(task.odd_rows) + 1 if task.odd_rows and row in task.odd_rows else row
            start, sizes = min(max(row - rows // 2, 0), self._rows - rows), [rows - rows // 2, rows // 2]
            start -= start % rows * choice.is_even
        else:
            start = min(max(row - (rows - smallest) // 2, 0), self._rows - rows)
            before = min(max(row - start, smallest), rows - 2 * smallest)
            sizes = [before, smallest, rows - before - smallest]
        return list(pairwise(accumulate(sizes, initial=start)))

    # Phase 3.

    def _test_order(self, result: Comparison, aid: MemorySaver, was_real_cut: bool) -> Finding:
        """The comparison's finding, unless shuffling the rows shows that the real cut may be sound."""
        order = self._order_in(result, aid)
        # If the loss depends on the order, and yet adds up over the real cut, that cut keeps the order.
        adds_up = self._all_rows is not None and self._all_rows.finding == AGREES
        cut_keeps_it = order.changes_numbers and adds_up
        self.rows_are_ordered = order.decides_result and not cut_keeps_it
        if order.decides_result and cut_keeps_it and not was_real_cut:
            return Finding("not run", _FINER_THAN_THE_CUT, for_any_cut=False)
        return result.finding

    def _order_in(self, result: Comparison, aid: MemorySaver) -> Order:
        task, span = self._task, union(result.spans) if result.spans else self._task.spans[0]

        def run_shuffled() -> Order:
            assert task.shuffles is not None
            with task.precision.repeatable() as mode, aid():
                comparator = Comparator(self._subject, task, self._rules, mode, is_first=False)
                return comparator.follows_order(span, task.shuffles(span))

        found = self._attempt(run_shuffled) if task.shuffles is not None and span[1] - span[0] > 1 else None
        return found if isinstance(found, Order) else Order()

    # One comparison.

    def _compare(
        self,
        spans: Sequence[Span],
        gradients: bool,
        aid: MemorySaver = nullcontext,
        quantile: float = QUANTILES[0],
    ) -> Comparison:
        """If any rank finds "differs" or "unclear", all do. The rules learn only from rows that agree."""
        task, rules, is_first = self._task, self._rules.copy(), not self._has_agreed
        help_to_fit = aid if gradients or not task.trains else activations_dropped
        with task.precision.repeatable(quantile) as mode, help_to_fit():
            result = Comparator(self._subject, task, rules, mode, is_first).compare(spans, gradients)
        own, differs = result.finding.result, result.finding.result == "differs"
        is_usual = quantile == QUANTILES[0] or self._rules.shortcut is None
        if (is_usual and not differs) or spans is task.spans or is_first or task.only_learns:
            vars(self._rules).update(vars(rules))
        self._has_agreed |= not differs
        for outcome in ("differs", "unclear"):
            if self._any(own == outcome):
                result.finding = result.finding if own == outcome else ON_ANOTHER_RANK[outcome]
                break
        return result


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
