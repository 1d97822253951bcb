"""Decides whether the use of one limit keeps growing, and whether that calls for a warning or a stop.

Only new peaks count. A steady run, however large or noisy, soon stops setting them, and so does one
that fills and empties a buffer every epoch. A leak never does.
"""

from __future__ import annotations

import enum
import math
from collections import deque
from typing import NamedTuple

_NEAR = 0.2  # Of the limit.
_MARGIN = 0.03  # Of the limit, kept free besides the room for a checkpoint.
_LARGEST_MARGIN = 4 * 2**30
_LARGEST_RESERVE = 0.25  # Of the limit.
_RISES_KEPT = 1024
_RECENT = 8
_WARM_UP_RISES = 2  # Any run grows once or twice: the optimizer's state, the loader's first batches.
_LAST_STRIDES = 3  # One until the next reading, one while the ranks agree, and one to spare.
_JUMP = 4  # Times the largest recent rise.


class Verdict(enum.IntEnum):
    """What to do about the use of a limit."""

    FINE = 0
    WARN = 1
    STOP = 2


class _Rise(NamedTuple):
    """The bytes and steps from one peak to the next."""

    size: int
    steps: int


class Peaks:
    """Records the rises from peak to peak in the use of one limit.

    If it `is_cautious`, only growth in or just before the last reserve counts. A cache may level off.
    """

    def __init__(self, limit: int, checkpoint_bytes: int, is_cautious: bool = False) -> None:
        self._limit, self._is_cautious = limit, is_cautious
        margin = min(limit * _MARGIN, _LARGEST_MARGIN)
        self._reserve = min(margin + checkpoint_bytes, limit * _LARGEST_RESERVE)
        self._smallest_rise = margin / 8
        self._rises: deque[_Rise] = deque(maxlen=_RISES_KEPT)
        self._peak: int | None = None
        self._peak_step = 0

    def add(self, step: int, used: int) -> bool:
        """Record a reading. Returns True for the first, for a new peak, and for one past the limit."""
        if self._peak is not None:
            if used < self._peak + self._smallest_rise:
                return used >= self._limit
            self._rises.append(_Rise(used - self._peak, step - self._peak_step))
        self._peak, self._peak_step = used, step
        return True

    def restart_from(self, used: int) -> None:
        """Memory was given back: forget the rises that this undid, and count new ones from here."""
        freed = (self._peak or 0) - used
        while self._rises and self._rises[-1].size <= freed:
            freed -= self._rises.pop().size
        self._peak = used

    def verdict(self, used: int) -> Verdict:
        if used >= self._limit and not self._is_cautious:
            return Verdict.STOP
        stride, spare = self._stride(), self.spare(used)
        # Growth matters when it is large beside the room left: a slight creep at 98% is no emergency.
        grown = stride * (len(self._rises) - _WARM_UP_RISES)
        if grown < (self._limit - used) / 4:
            return Verdict.FINE
        if self._is_cautious:
            room, last = self._limit - used, max(self._reserve, _LAST_STRIDES * stride)
            return Verdict((room <= last) + (room <= 2 * last)) if stride else Verdict.FINE
        if spare <= 2 * stride:
            return Verdict.STOP
        if spare <= grown and spare <= max(self._limit * _NEAR, 4 * stride):
            return Verdict.WARN
        return Verdict.FINE

    def spare(self, used: int) -> float:
        """The bytes that are left besides the reserve for a checkpoint."""
        return self._limit - self._reserve - used

    @property
    def rate(self) -> float:
        """Bytes a step over the recent peaks, or 0 without lasting growth."""
        if len(self._rises) <= _WARM_UP_RISES:
            return 0
        # The first rise is left out: it holds the warm-up, or the steady time before the growth.
        recent = list(self._rises)[1:][-_RECENT:]
        return sum(rise.size for rise in recent) / sum(rise.steps for rise in recent)

    def steps_left(self, used: int) -> int:
        return math.floor(max(self._limit - used, 0) / self.rate)

    def _stride(self) -> float:
        """The size to expect of the next rise."""
        if len(self._rises) <= _WARM_UP_RISES:
            return 0
        *earlier, latest = (rise.size for rise in list(self._rises)[-_RECENT:])
        if latest > _JUMP * max(earlier):  # Such as the first validation. It counts if it happens again.
            return 0
        slowing = min(latest / earlier[-1], 1)
        return min(latest, max(earlier)) * slowing
