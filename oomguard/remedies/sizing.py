"""Choose a rung of the ladder for each batch, from nothing but what fitted and what failed."""

from __future__ import annotations

from dataclasses import dataclass

from oomguard.remedies.bounds import Bounds, MicroBatchSize
from oomguard.remedies.plans import Ladder, end_of_remedy, stride_from

# The gap between probes, counted in the forward passes that a shortage adds. It widens with each
# failed probe: a shortage that has lasted long is likely to last.
FIRST_GAP = 10
GAP_GROWTH = 0.75
WIDEST_GAP = 128
# Memory that is gone again within this many batches had not really come back.
SHORT_LIVED = 8


@dataclass
class Sizer:
    """Halves until something fits, bisects over the next batches, then probes one rung up now and then.

    Every field is immutable, so a shallow copy is a snapshot.
    """

    grow: bool
    bounds: Bounds = Bounds()  # noqa: RUF009
    last_shortage: Bounds = Bounds()  # noqa: RUF009
    gap: float = FIRST_GAP
    waited: int = 0
    since_growth: int = SHORT_LIVED
    growing: bool = False

    @property
    def probe_is_due(self) -> bool:
        return self.grow and self.waited >= self.gap

    def first_choice(self, ladder: Ladder, width: int) -> tuple[int, bool]:
        """The rung for a batch's first attempt, and whether it is a trial."""
        low, last = self.bounds.first_open(ladder, width), len(ladder) - 1
        if low == 0 or last == 0:
            return 0, self.growing
        if low > last:
            return last, False
        end = end_of_remedy(ladder, low)  # The next remedy is never taken up on a guess.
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

    def fitted(self, demand: MicroBatchSize, extra_passes: int) -> None:
        self.waited += extra_passes
        self.since_growth += 1
        if self.grow and self.bounds.fails:
            if explained := self.bounds.allowing(demand, fitted=True):
                self.bounds = explained
            else:
                self.start_over(remember=self.bounds)
        self.bounds = self.bounds.with_fit(demand)
        self.growing = self.growing and extra_passes > 0

    def failed(self, demand: MicroBatchSize) -> None:
        if self.bounds.will_fail(demand):  # A probe.
            self.gap, self.waited = min(self.gap + GAP_GROWTH, WIDEST_GAP), 0
        elif explained := self.bounds.allowing(demand, fitted=False):
            self.bounds = explained
        else:
            self._memory_shrank(demand)
        self.bounds = self.bounds.with_failure(demand)
        self.growing = False

    def start_over(self, remember: Bounds) -> None:
        """There is more room than there was, and no telling how much: begin with the whole batch again."""
        self.bounds, self.last_shortage = Bounds(self.bounds.fits), remember
        self.waited = self.since_growth = 0
        self.growing = True

    def _memory_shrank(self, demand: MicroBatchSize) -> None:
        self.gap = min(2 * self.gap, WIDEST_GAP) if self.since_growth < SHORT_LIVED else FIRST_GAP
        self.waited = 0
        if self.last_shortage.will_fail(demand):  # The same neighbour, most likely.
            self.bounds, self.last_shortage = self.last_shortage, Bounds()
