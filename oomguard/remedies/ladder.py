"""The ways to run a batch, as a ladder from the fastest to the one that needs the least memory.

Paging comes after all other exact remedies, and starts from the whole batch again: each micro-batch or chunk
would fetch the weights anew. The rungs below that one are for when the host is full too.
"""

from __future__ import annotations

import functools
from collections.abc import Set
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
