"""Search the ladder for the fastest rung that fits, knowing only which attempts fitted and which failed."""

from __future__ import annotations

from bisect import bisect
from dataclasses import dataclass, replace
from typing import NamedTuple

from oomguard.remedies.ladder import PAGED, Ladder, Rung, end_of_stage, stride_from

REMEMBERED = 64  # Fits, and failures. With mixed sequence lengths, there is about one for each size.
# Memory is assumed to grow at least as width**1, and as a lower power once the run contradicts that.
POWERS = (1, 0.5, 0)
# The gap between probes, counted in the forward passes that a shortage adds. It widens with each
# failed probe: a shortage that has lasted long is likely to last.
FIRST_GAP = 10
GAP_GROWTH = 0.75
WIDEST_GAP = 128
SHORT_LIVED = 8  # Memory that is gone again within this many batches had not really come back.


class MicroBatchSize(NamedTuple):
    """What decides the memory of one micro-batch: its samples, the elements in each, and a `Rung`'s depth."""

    rows: float
    width: int
    depth: int

    def covers(self, other: MicroBatchSize, power: float) -> bool:
        """Whether this needs at least as much memory, if that grows between width**`power` and width**2."""
        stretch = self.width / other.width
        per_row = stretch**power if stretch > 1 else stretch * stretch
        # What fits without paging would fit with it, in any number of rows.
        rows = min(self.rows, other.rows) if self.depth < PAGED <= other.depth else other.rows
        return self.rows * per_row >= rows and self.depth <= other.depth


@dataclass(frozen=True)
class Bounds:
    """The largest sizes that fitted and the smallest that failed. Newer facts displace older ones."""

    fits: tuple[MicroBatchSize, ...] = ()
    fails: tuple[MicroBatchSize, ...] = ()
    power: float = POWERS[0]

    def will_fit(self, size: MicroBatchSize) -> bool:
        return size in self.fits or any(fit.covers(size, self.power) for fit in self.fits)

    def will_fail(self, size: MicroBatchSize) -> bool:
        return any(size.covers(fail, self.power) for fail in self.fails)

    def allowing(self, size: MicroBatchSize, fitted: bool) -> Bounds | None:
        """These bounds, with the highest power that explains the outcome. `None` if memory has changed."""
        for power in POWERS[POWERS.index(self.power) :]:
            bounds = self if power == self.power else replace(self, power=power)
            if not (bounds.will_fail(size) if fitted else bounds.will_fit(size)):
                return bounds
        return None

    def with_fit(self, size: MicroBatchSize) -> Bounds:
        if self.will_fit(size):
            return self
        fits = (*(fit for fit in self.fits if not size.covers(fit, self.power)), size)
        fails = tuple(fail for fail in self.fails if not size.covers(fail, self.power))
        return Bounds(fits[-REMEMBERED:], fails, self.power)

    def with_failure(self, size: MicroBatchSize) -> Bounds:
        if self.will_fail(size):
            return self
        fits = tuple(fit for fit in self.fits if not fit.covers(size, self.power))
        fails = (*(fail for fail in self.fails if not fail.covers(size, self.power)), size)
        return Bounds(fits, fails[-REMEMBERED:], self.power)

    def first_open(self, ladder: Ladder, width: int) -> int:
        """The first rung that is not known to fail, or the ladder's length."""
        return bisect(ladder, False, key=lambda r: not self.will_fail(MicroBatchSize(r.size, width, r.depth)))

    def first_safe(self, ladder: Ladder, width: int) -> int:
        """The first rung that is known to fit, or the ladder's length."""
        return bisect(ladder, False, key=lambda r: self.will_fit(MicroBatchSize(r.size, width, r.depth)))

    def first_likely(self, ladder: Ladder, width: int) -> int:
        """The first rung with no more elements than one that fitted, or the ladder's length."""

        def is_likely(rung: Rung) -> bool:
            return any(f.rows * f.width >= rung.size * width and f.depth <= rung.depth for f in self.fits)

        return bisect(ladder, False, key=is_likely)


@dataclass
class Search:
    """Picks rungs: it halves until one fits, bisects over the next batches, and then probes now and then.

    Every field is immutable, so a shallow copy keeps the present state.
    """

    grow: bool
    bounds: Bounds = Bounds()
    last_shortage: Bounds = Bounds()
    gap: float = FIRST_GAP
    waited: int = 0
    since_growth: int = SHORT_LIVED
    growing: bool = False

    @property
    def probe_is_due(self) -> bool:
        return self.grow and self.waited >= self.gap

    def first_choice(self, ladder: Ladder, width: int) -> tuple[int, bool]:
        """The rung for a batch's first attempt, and whether it is a probe."""
        low, last = self.bounds.first_open(ladder, width), len(ladder) - 1
        if low == 0 or last == 0:
            return 0, self.growing
        if low > last:
            return last, False
        end = end_of_stage(ladder, low)  # The next remedy is never turned on for a mere guess.
        likely = min(self.bounds.first_likely(ladder, width), end)
        if not self.grow:
            return max(low, likely), False
        safe = self.bounds.first_safe(ladder, width)
        if safe == low:
            return (low - 1, True) if self.probe_is_due else (low, False)
        if safe > last:
            return low, False
        middle = (low + min(safe - 1, end)) // 2
        return max(middle, likely) if likely < min(safe, end) else middle, True

    def next_choice(self, ladder: Ladder, width: int, failures: int) -> int:
        """The rung after a failure. It takes a short step only once, so the search ends soon."""
        low = self.bounds.first_open(ladder, width)
        if low in (0, len(ladder)):
            return max(low - 1, 0)
        stride = stride_from(ladder, low - 1)
        return min(stride, self.bounds.first_safe(ladder, width)) if failures == 1 else stride

    def fitted(self, size: MicroBatchSize, extra_passes: int) -> None:
        self.waited += extra_passes
        self.since_growth += 1
        if self.grow and self.bounds.fails:
            if explained := self.bounds.allowing(size, fitted=True):
                self.bounds = explained
            else:
                self.start_over(remember=self.bounds)
        self.bounds = self.bounds.with_fit(size)
        self.growing = self.growing and extra_passes > 0

    def failed(self, size: MicroBatchSize) -> None:
        if self.bounds.will_fail(size):  # A probe.
            self.gap, self.waited = min(self.gap + GAP_GROWTH, WIDEST_GAP), 0
        elif explained := self.bounds.allowing(size, fitted=False):
            self.bounds = explained
        else:
            self._memory_shrank(size)
        self.bounds = self.bounds.with_failure(size)
        self.growing = False

    def start_over(self, remember: Bounds) -> None:
        """Begin with the whole batch again, since an unknown amount of memory has come free."""
        self.bounds, self.last_shortage = Bounds(self.bounds.fits), remember
        self.waited = self.since_growth = 0
        self.growing = True

    def _memory_shrank(self, size: MicroBatchSize) -> None:
        self.gap = min(2 * self.gap, WIDEST_GAP) if self.since_growth < SHORT_LIVED else FIRST_GAP
        self.waited = 0
        if self.last_shortage.will_fail(size):  # Most likely the same other process as last time.
            self.bounds, self.last_shortage = self.last_shortage, Bounds()
