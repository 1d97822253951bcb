"""A schedule for checks that are too dear for every batch."""

from __future__ import annotations


class Occasionally:
    """Is due on call number `first`, then at intervals that grow by `growth` up to `LONGEST_GAP` calls."""

    LONGEST_GAP = 256

    def __init__(self, first: int = 1, growth: int = 4) -> None:
        self._left = self._gap = first
        self._growth = growth

    def due(self) -> bool:
        self._left -= 1
        if self._left > 0:
            return False
        self._left, self._gap = self._gap, min(self._growth * self._gap, self.LONGEST_GAP)
        return True
