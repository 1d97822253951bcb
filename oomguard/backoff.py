"""A schedule for checks that are too slow to run on every batch."""

from __future__ import annotations


class Backoff:
    """A check is due after `skipped` calls, then at gaps that grow fourfold up to about `longest_gap`.

    The gaps are odd, so that a loop that alternates between two kinds of batch has both checked.
    """

    def __init__(self, skipped: int = 0, longest_gap: int = 256) -> None:
        self._longest_gap = longest_gap
        self._gap = max(4 * skipped, 1)
        self._left = skipped + 1

    def due(self) -> bool:
        self._left -= 1
        if self._left > 0:
            return False
        self._left, self._gap = self._gap | 1, min(4 * self._gap, self._longest_gap)
        return True
