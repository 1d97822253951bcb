"""The ways to run a batch, as a ladder from the fastest to the one that needs the least memory.

Paging comes after all other exact remedies, and starts from the whole batch again: each micro-batch or chunk
would fetch the weights anew. The rungs below that one are for when the host is full too.
"""

from __future__ import annotations

import functools
from bisect import bisect
from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from oomguard.remedies.base import OFFLOAD, SPLIT

PAGED = 2**20  # The depth that paging adds. It is more than all other levels together.


class Rung(NamedTuple):
    """One way to run a batch: a micro-batch size, and how much of the other remedies."""

    micro_batches: int
    size: float  # The samples in the largest micro-batch. Uneven samples count by their share of the mean.
    depth: int = 0  # The levels of the other remedies, added up. Each is at its highest before the next.
    remedy: str = ""  # The remedy that leads to this rung from the one before.
    stage: int = 0  # The level at which this stage of that remedy ends.


Ladder = tuple[Rung, ...]
Order = tuple[tuple[str, tuple[int, ...]], ...]  # Each remedy with its stages, in the order of their use.


def even_sizes(rows: int, count: int) -> tuple[int, ...]:
    size, larger = divmod(rows, count)
    return (size + 1,) * larger + (size,) * (count - larger)


def _fewest_micro_batches(rows: int, smallest: int, largest: int | None, refused: Set[int]) -> int:
    """If no even cut keeps both limits, `smallest` wins, since a smaller micro-batch may not run at all.

    The result is one of the `refused` counts only if there is no other.
    """
    if largest is None:
        return 1
    fewest = max(1, min(-(-rows // largest), rows // smallest))
    return next((count for count in range(fewest, rows // smallest + 1) if count not in refused), fewest)


@functools.lru_cache(maxsize=256)
def ladder_for(
    rows: int, smallest: int, largest: int | None, refused: frozenset[int], order: Order
) -> Ladder:
    count = _fewest_micro_batches(rows, smallest, largest, refused)
    rungs = [Rung(count, -(-rows // count))]
    for remedy, stages in order:
        count, depth = rungs[-1].micro_batches, rungs[-1].depth
        size = -(-rows // count)
        if remedy != SPLIT:
            for begin, end in pairwise((0, *stages)):
                rungs += [Rung(count, size, depth + 1 + level, remedy, end) for level in range(begin, end)]
            continue
        while size > 1 and rows // (count := -(-rows // (size - 1))) >= smallest:
            size = -(-rows // count)
            if count not in refused:
                rungs.append(Rung(count, size, depth, SPLIT))
    return tuple(rungs)


@functools.lru_cache(maxsize=256)
def with_paging(unpaged: Ladder, paged: Ladder, least_depth: int) -> Ladder:
    """`paged` has the remedies to use beside paging, of which `least_depth` levels are always on."""
    first, *others = (rung._replace(depth=PAGED + rung.depth) for rung in paged if rung.depth >= least_depth)
    return *unpaged, first._replace(remedy=OFFLOAD, stage=PAGED), *others


def end_of_stage(ladder: Ladder, index: int) -> int:
    """The last rung of the stage that rung `index` is in. Most remedies have one stage."""
    stage = ladder[index].remedy, ladder[index].stage
    while index + 1 < len(ladder) and (ladder[index + 1].remedy, ladder[index + 1].stage) == stage:
        index += 1
    return index


def stride_from(ladder: Ladder, failed: int) -> int:
    """The rung to try when nothing is known to fit: half the size, or the end of the next stage."""
    end = end_of_stage(ladder, failed + 1)
    half = min(-(-ladder[failed].size // 2), ladder[failed].size - 1)
    return next((index for index in range(failed + 1, end) if ladder[index].size <= half), end)


# Search the ladder for the fastest rung that fits, knowing only which attempts fitted and which failed.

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
