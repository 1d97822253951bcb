"""This module lists the ways to run a batch, and searches that list for the fastest one that fits.

The list goes from the fastest candidate to the one that needs the least memory. The search knows only which
attempts have fitted and which have failed, so it works on any device.

A remedy that comes on may leave an earlier one stronger than it need be, so the earlier one starts again. The
list then has a sweep over the new remedy's levels for each level of the earlier one. The search finds the
first sweep whose end fits, and then the first candidate in that sweep.
"""

from __future__ import annotations

import functools
from bisect import bisect
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from statistics import median_low
from typing import NamedTuple

from oomguard.remedies.base import SPLIT, remedy_class

PAGED = 2**20  # Paging counts as this many levels, which is more than all other remedies have together.
REMEMBERED = 64  # Fits, and failures. With mixed sequence lengths, there is about one for each size.
# Memory is assumed to grow at least as width**1, and as a lower power once the run contradicts that.
POWERS = (1, 0.5, 0)
# The gap between probes, counted in the forward passes that a shortage adds. It widens with each
# failed probe: a shortage that has lasted long is likely to last.
FIRST_GAP = 10
GAP_GROWTH = 0.75
WIDEST_GAP = 128
SHORT_LIVED = 8  # Memory that is gone again within this many batches had not really come back.

Levels = tuple[tuple[str, int], ...]  # The name and the level of each remedy that is on.


class Candidate(NamedTuple):
    """A candidate is one way to run a batch. A failing batch skips to the last candidate of a `stage`."""

    micro_batches: int
    rows: float  # The samples in the largest micro-batch. Uneven samples count by their share of the mean.
    levels: Levels = ()
    total_level: int = 0  # How many levels the list has gone through so far, and `PAGED` if it is paged.
    stage: tuple[str, Levels] = ("", ())  # The remedy that was added last, and the next levels to try.
    ends_sweep: bool = False  # Another sweep of its stage follows, whose start may need more memory.


Candidates = tuple[Candidate, ...]


def even_sizes(rows: int, count: int) -> tuple[int, ...]:
    """Cut as 11 + 11 + 10. A steady run then has at most two shapes for `torch.compile`."""
    size, larger = divmod(rows, count)
    return (size + 1,) * larger + (size,) * (count - larger)


@functools.lru_cache(maxsize=256)
def micro_batch_counts(rows: int, smallest: int, largest: int | None, refused: Set[int]) -> tuple[int, ...]:
    """List the numbers of micro-batches that a batch may be cut into, each with a smaller size.

    If no even cut keeps both limits, `smallest` wins, since a smaller micro-batch may not run at all. A
    `refused` count is left out, unless it is the whole batch or `largest` leaves no other.
    """
    most, count = rows // smallest, 1
    if largest is not None:
        fewest = max(1, min(-(-rows // largest), most))
        count = next((one for one in range(fewest, most + 1) if one not in refused), fewest)
    counts = [count]
    while (size := -(-rows // count)) > 1 and (count := -(-rows // (size - 1))) <= most:
        if count not in refused:
            counts.append(count)
    return tuple(counts)


@functools.lru_cache(maxsize=256)
def list_candidates(
    first: Candidate, rows: int, counts: tuple[int, ...], remedies: tuple[tuple[str, tuple[int, ...]], ...]
) -> Candidates:
    """Add each remedy to `first`, level by level. The `remedies` come with their `levels_to_try`."""
    found = [first]
    earlier = [[first.levels]]  # What the next remedy is added to. Each list gets stages of its own.
    for name, levels_to_try in remedies:
        last = found[-1]
        if name == SPLIT:
            split = last._replace(stage=(name, ()))
            found += [split._replace(micro_batches=n, rows=-(-rows // n)) for n in counts[1:]]
        elif levels_to_try:
            spans = [range(begin + 1, end + 1) for begin, end in pairwise((0, *levels_to_try))]
            stages = [[_adding([one], name, span) for one in group] for span in spans for group in earlier]
            beside_later = [spans[-1][-1:]]
            if remedy_class(name).has_fixed_cost:
                # The earlier remedies were not enough, so they may not be needed at all.
                lower, cheap = spans[0][:-1], spans[0][-1:]
                again = _adding(dict.fromkeys(one.levels for one in found), name, cheap)
                stages[: len(earlier)] = [[_adding([first.levels], name, lower) + again]]
                beside_later = [cheap, *spans[1:]]
            for sweeps in stages:
                found += _stage(found[-1], name, sweeps)
            earlier = [_adding(group, name, span) for group in earlier for span in beside_later]
    return tuple(found)


def _adding(earlier: Iterable[Levels], name: str, span: range) -> list[Levels]:
    return [(*levels, (name, level)) for levels in earlier for level in span]


def _stage(last: Candidate, name: str, sweeps: list[list[Levels]]) -> list[Candidate]:
    """Make the candidates that follow `last`."""
    stage, ends = (name, sweeps[-1][-1]), {sweep[-1] for sweep in sweeps[:-1]}
    return [
        last._replace(levels=levels, total_level=total, stage=stage, ends_sweep=levels in ends)
        for total, levels in enumerate(chain(*sweeps), last.total_level + 1)
    ]


def _end_of_stage(candidates: Candidates, index: int) -> int:
    while index + 1 < len(candidates) and candidates[index + 1].stage == candidates[index].stage:
        index += 1
    return index


class MemoryNeed(NamedTuple):
    """These decide the memory of one micro-batch. The stored state lists them in this order."""

    rows: float
    width: int  # The elements of one sample.
    total_level: int

    def covers(self, other: MemoryNeed, power: float) -> bool:
        """Tell whether this needs at least as much, if memory grows between width**`power` and width**2."""
        stretch = self.width / other.width
        per_row = stretch**power if stretch > 1 else stretch * stretch
        # What fits without paging would fit with it, in any number of rows.
        rows = min(self.rows, other.rows) if self.total_level < PAGED <= other.total_level else other.rows
        return self.rows * per_row >= rows and self.total_level <= other.total_level


@dataclass(frozen=True)
class Bounds:
    """These are the largest needs that fitted and the smallest that failed. Newer facts displace older."""

    fits: tuple[MemoryNeed, ...] = ()
    fails: tuple[MemoryNeed, ...] = ()
    power: float = POWERS[0]

    def will_fit(self, need: MemoryNeed) -> bool:
        return need in self.fits or any(fit.covers(need, self.power) for fit in self.fits)

    def is_likely_to_fit(self, need: MemoryNeed) -> bool:
        """Tell whether a micro-batch with as many elements has fitted, whatever its shape."""
        elements = need.rows * need.width
        return any(f.rows * f.width >= elements and f.total_level <= need.total_level for f in self.fits)

    def will_fail(self, need: MemoryNeed) -> bool:
        return any(need.covers(fail, self.power) for fail in self.fails)

    def may_fit(self, need: MemoryNeed) -> bool:
        return not self.will_fail(need)

    def explaining(self, need: MemoryNeed, fitted: bool) -> Bounds | None:
        """Return these bounds with the highest power that explains an outcome. None if memory has changed."""
        for power in POWERS[POWERS.index(self.power) :]:
            bounds = self if power == self.power else replace(self, power=power)
            if not (bounds.will_fail(need) if fitted else bounds.will_fit(need)):
                return bounds
        return None

    def with_fit(self, need: MemoryNeed) -> Bounds:
        if self.will_fit(need):
            return self
        fits = (*(fit for fit in self.fits if not need.covers(fit, self.power)), need)
        fails = tuple(fail for fail in self.fails if not need.covers(fail, self.power))
        return Bounds(fits[-REMEMBERED:], fails, self.power)

    def with_failure(self, need: MemoryNeed) -> Bounds:
        if self.will_fail(need):
            return self
        fits = tuple(fit for fit in self.fits if not fit.covers(need, self.power))
        fails = (*(fail for fail in self.fails if not fail.covers(need, self.power)), need)
        return Bounds(fits, fails[-REMEMBERED:], self.power)


def _first(test: Callable[[MemoryNeed], bool], candidates: Candidates, width: int) -> int:
    """Return the index of the first candidate that passes, or their number if none does."""
    return bisect(candidates, False, key=lambda one: test(MemoryNeed(one.rows, width, one.total_level)))


@dataclass
class Search:
    """The search halves a failing batch until it fits, and bisects over the next batches.

    After that it probes now and then: it tries a candidate that has failed, in case memory has come free.
    Every field is immutable, so a shallow copy keeps the present state.
    """

    grow: bool  # The option of that name. Without it, nothing that has failed is tried again.
    bounds: Bounds = Bounds()
    last_shortage: Bounds = Bounds()  # The bounds from before memory last came free.
    gap: float = FIRST_GAP
    waited: int = 0  # The extra forward passes since the last probe.
    batches_since_growth: int = SHORT_LIVED
    is_growing: bool = False  # Memory has come free, and the whole batch has yet to be tried.

    @property
    def probe_is_due(self) -> bool:
        return self.grow and self.waited >= self.gap

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing is known to fail, and no shortage has just ended."""
        return not (self.bounds.fails or self.is_growing) and self.batches_since_growth >= SHORT_LIVED

    def first_choice(self, candidates: Candidates, width: int) -> tuple[int, bool]:
        """Return the index for a batch's first attempt, and whether that is a probe."""
        fastest, last = _first(self.bounds.may_fit, candidates, width), len(candidates) - 1
        if fastest == 0 or last == 0:
            return 0, self.is_growing
        if fastest > last:
            return last, False
        end = _end_of_stage(candidates, fastest)  # The next remedy is never turned on for a mere guess.
        likely = min(_first(self.bounds.is_likely_to_fit, candidates, width), end)
        if not self.grow:
            return max(fastest, likely), False
        safe = _first(self.bounds.will_fit, candidates, width)
        if safe == fastest and self.probe_is_due:
            return fastest - 1, True
        if safe == fastest or safe > last:
            return fastest, False
        unknown = range(fastest, min(safe, end + 1))
        # Only a sweep's end says by its failure that all before it fail too.
        middle = median_low([index for index in unknown if candidates[index].ends_sweep] or unknown)
        return max(middle, likely) if likely < min(safe, end) else middle, True

    def next_choice(self, candidates: Candidates, width: int, failures: int) -> int:
        """Return the index to try after a failure: half the rows, or else the end of the next stage."""
        fastest = _first(self.bounds.may_fit, candidates, width)
        if fastest in (0, len(candidates)):
            return max(fastest - 1, 0)
        end, failed_rows = _end_of_stage(candidates, fastest), candidates[fastest - 1].rows
        half = min(-(-failed_rows // 2), failed_rows - 1)
        halved = next((index for index in range(fastest, end) if candidates[index].rows <= half), end)
        # It takes a shorter step, to what has fitted before, only once. So the search ends soon.
        return min(halved, _first(self.bounds.will_fit, candidates, width)) if failures == 1 else halved

    def fitted(self, need: MemoryNeed, extra_passes: int) -> None:
        self.waited += extra_passes
        self.batches_since_growth += 1
        if self.grow and self.bounds.fails:
            if explained := self.bounds.explaining(need, fitted=True):
                self.bounds = explained
            else:
                self.start_over(remember=self.bounds)
        self.bounds = self.bounds.with_fit(need)
        self.is_growing = self.is_growing and extra_passes > 0

    def failed(self, need: MemoryNeed) -> None:
        if self.bounds.will_fail(need):  # It was a probe.
            self.gap, self.waited = min(self.gap + GAP_GROWTH, WIDEST_GAP), 0
        elif explained := self.bounds.explaining(need, fitted=False):
            self.bounds = explained
        else:  # There is less memory than there was.
            was_brief = self.batches_since_growth < SHORT_LIVED
            self.gap, self.waited = min(2 * self.gap, WIDEST_GAP) if was_brief else FIRST_GAP, 0
            if self.last_shortage.will_fail(need):  # Most likely the same other process as last time.
                self.bounds, self.last_shortage = self.last_shortage, Bounds()
        self.bounds = self.bounds.with_failure(need)
        self.is_growing = False

    def start_over(self, remember: Bounds) -> None:
        """Begin with the whole batch again, since an unknown amount of memory has come free."""
        self.bounds, self.last_shortage = Bounds(self.bounds.fits), remember
        self.waited = self.batches_since_growth = 0
        self.is_growing = True
