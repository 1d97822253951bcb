"""What is known to fit and to fail, and what follows from it for batches of other shapes."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from oomguard.remedies.plans import Ladder

REMEMBERED = 64  # Of each kind. A run with lengths of all sorts keeps about one for each size of part.


class Demand(NamedTuple):
    """What one part asks of memory: `width` is the elements in each of its rows."""

    rows: int
    width: int
    blocks: int

    def covers(self, other: Demand) -> bool:
        """Whether this needs at least as much, be memory linear in the width, quadratic, or between."""
        mine, theirs = self.rows * self.width, other.rows * other.width
        return mine >= theirs and mine * self.width >= theirs * other.width and self.blocks <= other.blocks


@dataclass(frozen=True)
class Bounds:
    """The largest demands that fitted and the smallest that failed. Newer facts displace older ones."""

    fits: tuple[Demand, ...] = ()
    fails: tuple[Demand, ...] = ()

    def will_fit(self, demand: Demand) -> bool:
        return any(fit.covers(demand) for fit in self.fits)

    def will_fail(self, demand: Demand) -> bool:
        return any(demand.covers(fail) for fail in self.fails)

    def with_fit(self, demand: Demand) -> Bounds:
        if self.will_fit(demand):
            return self
        fits = (*(fit for fit in self.fits if not demand.covers(fit)), demand)
        return Bounds(fits[-REMEMBERED:], tuple(fail for fail in self.fails if not demand.covers(fail)))

    def with_failure(self, demand: Demand) -> Bounds:
        if self.will_fail(demand):
            return self
        fails = (*(fail for fail in self.fails if not fail.covers(demand)), demand)
        return Bounds(tuple(fit for fit in self.fits if not fit.covers(demand)), fails[-REMEMBERED:])

    def first_open(self, ladder: Ladder, width: int) -> int:
        """The first rung that is not known to fail, or the ladder's length."""
        return bisect.bisect(ladder, False, key=lambda r: not self.will_fail(Demand(r.size, width, r.blocks)))

    def first_safe(self, ladder: Ladder, width: int) -> int:
        """The first rung that is known to fit, or the ladder's length."""
        return bisect.bisect(ladder, False, key=lambda r: self.will_fit(Demand(r.size, width, r.blocks)))

    def first_likely(self, ladder: Ladder, width: int) -> int:
        """The first rung with no more elements than one that fitted, or the ladder's length."""

        def is_likely(size: int, blocks: int) -> bool:
            return any(fit.rows * fit.width >= size * width and fit.blocks <= blocks for fit in self.fits)

        return bisect.bisect(ladder, False, key=lambda rung: is_likely(rung.size, rung.blocks))
