"""Tells when code that runs for each batch, and cannot run twice, is worth the cost of the pager."""

from __future__ import annotations

from typing import Literal

import torch

from oomguard.memory.device import usage
from oomguard.paging.card import is_anything_away

_LARGER = 1.05
_TIGHT = 0.8  # Of the memory that this process could take.

Risk = Literal["new", "tight"]


class Caution:
    """Follows the batches of one piece of code."""

    def __init__(self) -> None:
        self._elements = self._width = -1.0
        self._in_use: int | None = None  # Before the last batch.
        self._working = self._peak = 0

    def is_new(self, elements: int, width: int) -> bool:
        """Whether this batch is the first, or larger than any before, in all or for each sample."""
        return elements > self._elements or width > self._width

    def note(self, elements: int, width: int) -> None:
        self._elements, self._width = (
            max(self._elements, elements * _LARGER),
            max(self._width, width * _LARGER),
        )

    def is_tight(self, device: torch.device) -> bool:
        """Whether a batch that needs as much as any before would nearly fill the card."""
        in_use, reserved, capacity, peak = usage(device)
        is_short = is_anything_away()
        if self._in_use is not None:
            # The peak counts only if it is new, and the cache may have been emptied.
            most = peak if peak != self._peak and not is_short else reserved
            self._working = max(self._working, min(most, capacity) - self._in_use)
        self._in_use, self._peak = in_use, peak
        return is_short or in_use + self._working > _TIGHT * capacity

    def risk(self, elements: int, width: int, device: torch.device) -> Risk | None:
        is_tight = self.is_tight(device)
        if self.is_new(elements, width):
            self.note(elements, width)
            return "new"
        return "tight" if is_tight else None
