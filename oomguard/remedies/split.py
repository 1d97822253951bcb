"""The remedy "split". `ladder.py` chooses the sizes, and the runners in `step/` run the micro-batches."""

from __future__ import annotations

from collections import Counter

from oomguard.remedies.base import Plan, Remedy


class Split(Remedy):
    """Runs a batch as several micro-batches. Whether that changes the result is found out for each step."""

    title = "splitting"
    participle = "split"
    offer = "it runs a batch as several micro-batches"
    advice = "set micro_batch_size={smallest_micro_batch}"

    @classmethod
    def describe(cls, plan: Plan, level: int) -> str:
        counts = Counter(plan.sizes).items()
        return "as " + " + ".join(f"{count} x {size}" if count > 1 else str(size) for size, count in counts)
