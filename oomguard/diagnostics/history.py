"""Record a run's memory, micro-batch sizes and events in bounded space, and plot them."""

from __future__ import annotations

import io
import os
import time
from collections import deque
from itertools import cycle
from typing import Any, NamedTuple

import torch

from oomguard.diagnostics.device import in_use
from oomguard.model_index import CPU
from oomguard.options import REMEDIES
from oomguard.remedies.base import remedy_class

MAX_EVENTS = 1000
# When there are this many, every second point is dropped and points are taken half as often.
MAX_POINTS = 1024
# Reading the memory in use would cost quick steps about 1%, so it is done at most this often.
_READING_SECONDS = 0.25
_COLOURS = ("tab:green", "tab:purple", "tab:orange", "tab:cyan", "tab:brown", "tab:pink")
_MARKERS = "vsD^P*"


class Event(NamedTuple):
    """Something that the plot marks at a step."""

    step: int
    kind: str  # "oom", "skipped", or the name of a remedy that came into use.


class Point(NamedTuple):
    """The bytes in use after one batch, and that batch's micro-batch size."""

    step: int
    memory: int
    micro_batch_size: int


class History:
    """The latest events of a run, and points from all over it."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.points: list[Point] = []
        self.batches, self._stride = 0, 1
        self._memory, self._next_reading = 0, 0.0
        self.device, self.highest = CPU, 0  # The last batch's device, and the highest reading.

    def mark(self, step: int, kind: str) -> None:
        self.events.append(Event(step, kind))

    def add_batch(self, step: int, micro_batch_size: int, device: torch.device) -> None:
        if self.batches % self._stride == 0:
            if time.monotonic() >= self._next_reading:
                self._memory, self._next_reading = in_use(device), time.monotonic() + _READING_SECONDS
                self.device, self.highest = device, max(self.highest, self._memory)
            self.points.append(Point(step, self._memory, micro_batch_size))
            if len(self.points) >= MAX_POINTS:
                self.points, self._stride = self.points[::2], 2 * self._stride
        self.batches += 1


def plot(history: History, path: str | os.PathLike[str] | None) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: install it, or oomguard's `plot` extra.") from error

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:
            """A notebook shows a plain `Figure` only once pyplot has been used."""
            self.savefig(image := io.BytesIO(), format="png")
            return image.getvalue()

    figure = NotebookFigure(figsize=(8, 4.5), layout="constrained")
    memory, size = figure.subplots(2, sharex=True)
    steps = [point.step for point in history.points]
    memory.plot(steps, [point.memory / 2**20 for point in history.points])
    memory.set(ylabel="MiB between batches")
    size.step(steps, [point.micro_batch_size for point in history.points], where="post")
    size.set(xlabel="step", ylabel="micro-batch size")
    for axes in (memory, size):
        axes.set_ylim(0, 1.15 * max(axes.dataLim.ymax, 1))
    marks = {"oom": ("out of memory", "tab:red", "x")}
    for name, colour, marker in zip(REMEDIES, cycle(_COLOURS), cycle(_MARKERS)):
        marks[name] = (f"{remedy_class(name).title} on", colour, marker)
    marks["skipped"] = ("batch skipped", "black", "o")
    for row, (kind, (label, colour, marker)) in enumerate(marks.items()):
        if marked := sorted({event.step for event in history.events if event.kind == kind}):
            heights = [0.06 + 0.08 * row] * len(marked)
            along_the_bottom = size.get_xaxis_transform()
            size.scatter(marked, heights, c=colour, marker=marker, label=label, transform=along_the_bottom)
    if history.events:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure if path is None else figure.savefig(path)
