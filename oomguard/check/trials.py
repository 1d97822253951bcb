"""Which rows a check compares, from the most telling to the fewest that may fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from oomguard.context import RunContext
from oomguard.memory.recognise import is_oom

Span = tuple[int, int]

NO_ROOM = "two micro-batches of the smallest size did not fit together"


class Trial(NamedTuple):
    """With `rows=None`, those of two real parts."""

    rows: int | None
    checkpointed: bool


class Trials:
    """Two real parts, then one, then ever fewer rows. The first of `left` is the current one.

    Attributes:
        start: The row at which the next trial should begin.
        is_uneven: It cuts a small third piece, which shows that other cuts need no check of their own.
    """

    def __init__(self, context: RunContext, spans: Sequence[Span], skips_two_parts: bool) -> None:
        self._context, self._spans = context, spans
        remedies = context.remedies
        sizes = trial_sizes(context.ranks.least(spans[0][1]), remedies.smallest)
        trials = [Trial(rows, checkpointed) for rows in (None, *sizes) for checkpointed in (False, True)]
        if skips_two_parts and sizes:
            del trials[:2]
        elif remedies.has_failed and remedies.can_checkpoint:
            del trials[0]  # Two parts would hardly fit as they are.
        self.left = [trial for trial in trials if remedies.can_checkpoint or not trial.checkpointed]
        self.start = 0
        self.is_uneven = True

    def drop(self) -> None:
        self.left, self.is_uneven = self.left[1:], True

    def pieces(self) -> list[Span]:
        """Those of the current trial. Turns `is_uneven` off if a third piece is needless or impossible."""
        rows, smallest, ranks = self.left[0].rows, self._context.remedies.smallest, self._context.ranks
        if rows is None:
            first = min(sum(stop <= self.start for _, stop in self._spans), len(self._spans) - 2)
            start, sizes = self._spans[first][0], [b - a for a, b in self._spans[first : first + 2]]
        else:
            start, sizes = min(self.start, self._spans[-1][1] - rows), [rows - rows // 2, rows // 2]
        small = smallest + (math.gcd(smallest, *sizes) > 1)
        self.is_uneven = (
            self.is_uneven and ranks.any(math.gcd(*sizes) > 1) and not ranks.any(sizes[1] - small < smallest)
        )
        if self.is_uneven:
            sizes = [sizes[0], small, sizes[1] - small]
        return list(pairwise(accumulate(sizes, initial=start)))


def trial_sizes(part: int, smallest: int) -> list[int]:
    """Ever fewer rows that can be cut in two. Powers of two keep most groups of rows whole."""
    sizes = [part, *(2**power for power in reversed(range(part.bit_length()))), 2 * smallest]
    return [rows for rows in dict.fromkeys(sizes) if 2 * smallest <= rows <= part]


def obstacle_of(error: Exception) -> str:
    """Why a trial that raised this could not be made."""
    return NO_ROOM if is_oom(error) else f"the step raised an error on a few rows ({describe_error(error)})"


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
