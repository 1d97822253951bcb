"""What is known to fit and to fail, and what follows from it for batches of other shapes."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, replace
from typing import NamedTuple

from oomguard.remedies.plans import Ladder

REMEMBERED = 64  # Of each kind. A run with lengths of all sorts keeps about one for each size of part.
# Memory is taken to grow at least in step with the width, until a run shows a fixed cost for each sample.
POWERS = (1, 0.5, 0)


class MicroBatchSize(NamedTuple):
    """What one part asks of memory: `width` is the elements in each of its rows."""

    rows: int
    width: int
    blocks: int

    def covers(self, other: MicroBatchSize, power: float) -> bool:
        """Whether this needs at least as much, if memory grows as width**`power`, its square, or between."""
        stretch = self.width / other.width
        per_row = stretch**power if stretch > 1 else stretch * stretch
        return self.rows * per_row >= other.rows and self.blocks <= other.blocks


@dataclass(frozen=True)
class Bounds:
    """The largest demands that fitted and the smallest that failed. Newer facts displace older ones."""

    fits: tuple[MicroBatchSize, ...] = ()
    fails: tuple[MicroBatchSize, ...] = ()
    power: float = POWERS[0]

    def will_fit(self, demand: MicroBatchSize) -> bool:
        return any(fit.covers(demand, self.power) for fit in self.fits)

    def will_fail(self, demand: MicroBatchSize) -> bool:
        return any(demand.covers(fail, self.power) for fail in self.fails)

    def allowing(self, demand: MicroBatchSize, fitted: bool) -> Bounds | None:
        """These bounds, with the highest power that explains the outcome. `None` if memory has changed."""
        for power in POWERS[POWERS.index(self.power) :]:
            bounds = self if power == self.power else replace(self, power=power)
            if not (bounds.will_fail(demand) if fitted else bounds.will_fit(demand)):
                return bounds
        return None

    def with_fit(self, demand: MicroBatchSize) -> Bounds:
        if self.will_fit(demand):
            return self
        fits = (*(fit for fit in self.fits if not demand.covers(fit, self.power)), demand)
        fails = tuple(fail for fail in self.fails if not demand.covers(fail, self.power))
        return Bounds(fits[-REMEMBERED:], fails, self.power)

    def with_failure(self, demand: MicroBatchSize) -> Bounds:
        if self.will_fail(demand):
            return self
        fits = tuple(fit for fit in self.fits if not fit.covers(demand, self.power))
        fails = (*(fail for fail in self.fails if not fail.covers(demand, self.power)), demand)
        return Bounds(fits, fails[-REMEMBERED:], self.power)

    def first_open(self, ladder: Ladder, width: int) -> int:
        """The first rung that is not known to fail, or the ladder's length."""
        return bisect.bisect(
            ladder, False, key=lambda r: not self.will_fail(MicroBatchSize(r.size, width, r.blocks))
        )

    def first_safe(self, ladder: Ladder, width: int) -> int:
        """The first rung that is known to fit, or the ladder's length."""
        return bisect.bisect(
            ladder, False, key=lambda r: self.will_fit(MicroBatchSize(r.size, width, r.blocks))
        )

    def first_likely(self, ladder: Ladder, width: int) -> int:
        """The first rung with no more elements than one that fitted, or the ladder's length."""

        def is_likely(size: int, blocks: int) -> bool:
            return any(fit.rows * fit.width >= size * width and fit.blocks <= blocks for fit in self.fits)

        return bisect.bisect(ladder, False, key=lambda rung: is_likely(rung.size, rung.blocks))
