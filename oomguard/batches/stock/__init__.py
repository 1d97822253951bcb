"""The layouts of stock collators, in which the samples are not simply the rows of every field.

Finding them reads values from the device, so it waits until a batch may have to be cut.
"""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from oomguard.batches.containers import Branch
from oomguard.batches.stock import packed, pairs, vision
from oomguard.batches.stock.base import Hints, Rows, StockLayout

__all__ = ["Hints", "StockLayout", "find"]


def find(tree: Any, hints: Hints) -> StockLayout | None:
    """Return the layout of this batch's tree, or None if it has no special one. May raise `CannotSplit`.

    Each layout cuts its own fields and leaves the others to the one inside it, so that they combine.
    """
    if not (isinstance(tree, Branch) and issubclass(tree.type, MutableMapping)):
        return None
    fields = dict(zip(tree.keys, tree.children, strict=True))
    media, of_pairs = vision.names_in(fields), pairs.names_in(fields)
    plain = Rows(tree, media | of_pairs)
    texts = {name: value for name, value in fields.items() if name not in media}
    layout: StockLayout = packed.find(tree, texts) or plain
    layout = vision.find(fields, layout, hints) or layout
    layout = pairs.find(fields, layout, hints) or layout
    return None if layout is plain else layout
