"""Draw a run's memory and micro-batch size over its steps."""

from __future__ import annotations

import os
from itertools import cycle

from oomguard.options import REMEDIES
from oomguard.remedies import remedy_class
from oomguard.reporting.history import History

_COLOURS = ("tab:green", "tab:purple", "tab:orange", "tab:cyan", "tab:brown", "tab:pink")
_MARKERS = "vsD^P*"


def plot(history: History, path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: install it, or oomguard's `plot` extra.") from error

    figure = Figure(figsize=(8, 4.5), layout="constrained")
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
    figure.savefig(path)
