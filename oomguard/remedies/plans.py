"""The ways to run a batch, as a ladder from the fastest to the most frugal."""

from __future__ import annotations

import functools
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class BatchSize:
    """The size of a batch: its samples (`None` if it cannot be cut), and the elements of its tensors."""

    rows: int | None
    elements: int


@dataclass(frozen=True)
class Plan:
    """How to run one attempt.

    Attributes:
        sizes: The samples in each part, largest first.
        blocks: How many blocks are checkpointed.
        bf16: Whether the forward pass runs under bf16 autocast.
        trial: The plan is bolder than one known to fit, so its failure is no news.
    """

    sizes: tuple[int, ...]
    blocks: int = 0
    bf16: bool = False
    trial: bool = False

    @property
    def remedies(self) -> tuple[str, ...]:
        used = (("split", len(self.sizes) > 1), ("checkpointing", self.blocks > 0), ("bf16", self.bf16))
        return tuple(name for name, is_used in used if is_used)


class Rung(NamedTuple):
    """A number of parts, the samples in the largest, and a number of checkpointed blocks."""

    parts: int
    size: int
    blocks: int


Ladder = tuple[Rung, ...]


@functools.lru_cache(maxsize=256)
def plan_for(rows: int, parts: int, blocks: int, bf16: bool, trial: bool) -> Plan:
    size, larger = divmod(rows, parts)
    return Plan((size + 1,) * larger + (size,) * (parts - larger), blocks, bf16, trial)


def fewest_parts(rows: int, smallest: int, largest: int | None, refused: Set[int]) -> int:
    """Where no even cut keeps both limits, `smallest` wins: a part below it may not run at all.

    The result is one of the `refused` numbers of parts only if there is no other.
    """
    if largest is None:
        return 1
    fewest = max(1, min(-(-rows // largest), rows // smallest))
    return next((parts for parts in range(fewest, rows // smallest + 1) if parts not in refused), fewest)


@functools.lru_cache(maxsize=256)
def ladder_for(
    rows: int,
    smallest: int,
    largest: int | None,
    blocks: int,
    order: tuple[str, ...],
    refused: frozenset[int],
) -> Ladder:
    """Each rung needs less memory than the one before. A remedy is used up before the next begins."""
    parts = fewest_parts(rows, smallest, largest, refused)
    rungs = [Rung(parts, -(-rows // parts), 0)]
    for remedy in order:
        if remedy == "checkpointing":
            last = rungs[-1]
            rungs += [last._replace(blocks=count) for count in range(1, blocks + 1)]
        size = rungs[-1].size
        while remedy == "split" and size > 1:
            parts = -(-rows // (size - 1))
            size = -(-rows // parts)
            if rows // parts < smallest:
                break
            if parts not in refused:
                rungs.append(Rung(parts, size, rungs[-1].blocks))
    return tuple(rungs)


def end_of_remedy(ladder: Ladder, index: int) -> int:
    """The last rung of the remedy that leads to rung `index`, which is not the first rung."""
    splits = ladder[index].size < ladder[index - 1].size
    while index + 1 < len(ladder) and (ladder[index + 1].size < ladder[index].size) == splits:
        index += 1
    return index


def stride_from(ladder: Ladder, failed: int) -> int:
    """The rung to try when nothing is known to fit: half the size, or every block."""
    end = end_of_remedy(ladder, failed + 1)
    half = min(-(-ladder[failed].size // 2), ladder[failed].size - 1)
    return next((index for index in range(failed + 1, end) if ladder[index].size <= half), end)
