"""Tell whether the position of a row matters, as it does where all chosen answers precede all rejected."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oomguard.batches import Batch, join
from oomguard.context import RunContext

ROWS_ARE_ORDERED = (
    "its result depends on the order of the rows, so that a cut would part rows that belong together (as "
    "where all the chosen answers come before all the rejected ones)"
)


def can_shuffle(context: RunContext) -> bool:
    """The user's own splitter has no inverse, and ranks in lockstep could not act on the result."""
    return context.options.split is None and not context.ranks.in_lockstep


def may_refuse(context: RunContext, cut: tuple[int, int]) -> bool:
    """The cut that `micro_batch_size` asks for is made anyway, with a caveat. So is any cut in lockstep."""
    (rows, count), largest = cut, context.options.micro_batch_size
    is_asked_for = largest is not None and count <= -(-rows // largest)
    return not is_asked_for and not context.ranks.in_lockstep


def shuffles(batch: Batch, context: RunContext, span: tuple[int, int]) -> Iterator[Any]:
    """These rows as they are, reversed, and rotated. The order matters if both change the result.

    A step that only pairs each sample with some other, by `flip` or `roll`, is blind to one of the two.
    """
    rows = list(range(*span))
    for order in (rows, rows[::-1], rows[1:] + rows[:1]):
        yield join([batch.cut(row, row + 1) for row in order], [1] * len(rows), context.options.batch_dim)
