"""The remedy "split" has only its words here. The planner chooses the sizes, and `engine/` runs them."""

from __future__ import annotations

from collections import Counter

from oomguard.remedies.base import Plan, Remedy


class Split(Remedy):
    """Splitting runs a batch as several micro-batches. A check finds out whether that is exact."""

    title = "splitting"
    participle = "split"
    offer = "it runs a batch as several micro-batches"
    advice = "set micro_batch_size={smallest_micro_batch}"

    @classmethod
    def describe(cls, plan: Plan, level: int) -> str:
        counts = Counter(plan.sizes).items()
        return "as " + " + ".join(f"{count} x {size}" if count > 1 else str(size) for size, count in counts)
