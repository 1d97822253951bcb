"""A run over its steps, in bounded room: what the plot draws."""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

import torch

from oomguard.memory.device import in_use

MAX_EVENTS = 1000
# When there are this many, every second point is dropped and points are taken half as often.
MAX_POINTS = 1024
# Reading the memory in use would cost quick steps about 1%, so it is done at most this often.
_READING_SECONDS = 0.25


class Event(NamedTuple):
    step: int
    kind: str  # "oom", "skipped", or the name of a remedy that came into use.


class Point(NamedTuple):
    step: int
    memory: int
    micro_batch_size: int


class History:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.points: list[Point] = []
        self.batches = 0
        self._stride = 1
        self._memory, self._next_reading = 0, 0.0

    def mark(self, step: int, kind: str) -> None:
        self.events.append(Event(step, kind))

    def add_batch(self, step: int, micro_batch_size: int, device: torch.device) -> None:
        if self.batches % self._stride == 0:
            if time.monotonic() >= self._next_reading:
                self._memory, self._next_reading = in_use(device), time.monotonic() + _READING_SECONDS
            self.points.append(Point(step, self._memory, micro_batch_size))
            if len(self.points) >= MAX_POINTS:
                self.points, self._stride = self.points[::2], 2 * self._stride
        self.batches += 1
