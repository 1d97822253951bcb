"""Presents a run's journal: as the report, as a plot, as rows for loggers and as a progress bar's text."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from itertools import cycle
from typing import Any

from oomguard.diagnostics.device import peak
from oomguard.diagnostics.figures import pooled
from oomguard.diagnostics.journal import PAGING, History, Journal
from oomguard.options import REMEDIES
from oomguard.remedies.base import remedy_class

VERDICT_WORDS = {"exact": "exact", "unchecked": "unchecked", "inexact": "not exact"}
_MAX_REPORTED = 10
_MIB = 2**20
_COLOURS = ("tab:green", "tab:purple", "tab:orange", "tab:cyan", "tab:brown", "tab:pink")
_MARKERS = "vsD^P*"
_REPEATED_EVERY = 50  # Steps. A loop that logs nothing gets a row this often, so that its curves go on.
_NO_RUN = (
    "this guard has guarded no run. If a library has copied its callbacks, ask the copy: "
    "`OOMGuard.of(module).report()`."
)


def report(journal: Journal, other_ranks: Mapping[int, str]) -> str:
    if not (journal.has_run or journal.stats.ooms or journal.caveats):
        return journal.prefix + _NO_RUN
    lines = [journal.prefix + summary(journal)]
    lines += [f"Rank {rank}: {text}" for rank, text in sorted(other_ranks.items())]
    return "\n".join(lines)


def summary(journal: Journal) -> str:
    notes = f"Outputs and logged values: {listed}" if (listed := _listed(journal, "note")) else ""
    lines = [_what_happened(journal), _cost(journal), _result(journal), notes, _advice(journal)]
    return "\n  ".join(filter(None, lines))


def _what_happened(journal: Journal) -> str:
    ooms = journal.stats.ooms
    phases = ", ".join(f"{count} in {phase}" for phase, count in journal.ooms_by_phase.most_common())
    if earlier := ooms - journal.ooms_by_phase.total():
        phases = ", ".join(filter(None, (phases, f"{earlier} before the checkpoint")))
    return f"{ooms} OOM{'s' * (ooms != 1)} caught ({phases})." if ooms else "no OOM was caught."


def _cost(journal: Journal) -> str:
    costs = []
    if journal.ooms_by_phase or journal.batches_by_remedy:
        seconds = journal.seconds_lost + journal.seconds_slower
        costs.append(f"{seconds:.2f} s in failed attempts, checks and slower steps")
    for remedy, count in journal.batches_by_remedy.items():
        costs.append(f"{count} of {journal.batches} batches {remedy_class(remedy).participle}")
    if journal.slowdown:
        costs.append(journal.slowdown)
    if journal.stats.skipped_batches:
        costs.append(f"{journal.stats.skipped_batches} skipped")
    return f"Cost: {'; '.join(costs)}." if costs else ""


def _result(journal: Journal) -> str:
    verdict = f"{VERDICT_WORDS[journal.stats.verdict]}. {_listed(journal, 'inexact', 'unchecked')}".strip()
    if journal.ended_by is None:
        return f"Result: {verdict}"
    return f"Result: the run did not finish ({journal.ended_by}). Its steps until then: {verdict}"


def _listed(journal: Journal, *levels: str) -> str:
    """List the first few caveats of these levels."""
    texts = [text for text, recorded in journal.caveats.items() if recorded.level in levels]
    more = len(texts) - _MAX_REPORTED
    return " ".join(texts[:_MAX_REPORTED]) + (f" `stats.caveats` has {more} more." if more > 0 else "")


def _advice(journal: Journal) -> str:
    settings = journal.advice.settings(journal.batches_by_remedy, journal.batches)
    # Splitting an evaluation batch can itself make a run inexact, as in weight averaging's BatchNorm pass.
    if journal.ooms_by_phase["evaluation"] and not settings and journal.stats.verdict != "inexact":
        settings.append("use a smaller evaluation batch")
    return f"To avoid it next time: {'; '.join(settings)}." if settings and journal.stats.ooms else ""


def plot(history: History, path: str | os.PathLike[str] | None) -> Any:
    """Draw the memory in use and the micro-batch size over the steps, and mark the events."""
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
    steps = [step for step, _, _ in history.points]
    memory.plot(steps, [used / _MIB for _, used, _ in history.points])
    memory.set(ylabel="MiB between batches")
    size.step(steps, [rows for _, _, rows in history.points], where="post")
    size.set(xlabel="step", ylabel="micro-batch size")
    for axes in (memory, size):
        axes.set_ylim(0, 1.15 * max(axes.dataLim.ymax, 1))
    marks = {"oom": ("out of memory", "tab:red", "x")}
    for name, colour, marker in zip(REMEDIES, cycle(_COLOURS), cycle(_MARKERS)):
        marks[name] = (f"{remedy_class(name).title} on", colour, marker)
    marks["skipped"] = ("batch skipped", "black", "o")
    for row, (kind, (label, colour, marker)) in enumerate(marks.items()):
        if marked := sorted({step for step, event in history.events if event == kind}):
            heights = [0.06 + 0.08 * row] * len(marked)
            along_the_bottom = size.get_xaxis_transform()
            size.scatter(marked, heights, c=colour, marker=marker, label=label, transform=along_the_bottom)
    if history.events:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure if path is None else figure.savefig(path)


def next_row(journal: Journal) -> dict[str, float]:
    """Return the figures for a run's loggers, from the first OOM on or while a remedy is on.

    Each size and level is the most drastic since the last row, so that a rare large batch shows too.
    """
    stats, (size, levels) = journal.stats, journal.take_most_drastic()
    if not (stats.ooms or levels):
        return {}  # The logs stay as they would be without a guard.
    named = {
        "ooms": stats.ooms,
        "micro_batch_size": size or stats.micro_batch_size,
        **{name: levels.get(name, 0) for name in (*REMEDIES, PAGING)},
        "peak_memory_mib": round(max(peak(journal.history.device), journal.history.highest) / _MIB, 1),
        "host_memory_mib": round(sum(share.reserved for share in pooled.values()) / _MIB, 1),
        "slowdown": round(journal.slowdown_factor, 2),
    }
    return {f"oomguard/{name}": value for name, value in named.items() if value is not None}


def status(journal: Journal) -> str:
    """Name the remedies that are on, as in "split to 8, checkpointed". It is empty if none is."""
    words = [remedy_class(name).participle for name in journal.stats.remedies]
    text = ", ".join(words).replace("split", f"split to {journal.stats.micro_batch_size or 'fit'}")
    return text.replace("offloaded", "paged") if PAGING in journal.levels else text


class Feed:
    """Adds the figures to the rows that a loop logs. Until it has logged one, they get rows of their own."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self.loop_logs = journal, False
        self._shown: object = None

    def added_to(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        self.loop_logs = True
        return {**values, **row} if (row := next_row(self._journal)) else values

    def own_row(self, step: int) -> dict[str, float]:
        """Return a row if one is due. The first step has none, since the loop may be about to log it."""
        journal = self._journal
        if self.loop_logs or not step or not (journal.stats.ooms or journal.levels):
            return {}
        before = self._shown
        self._shown = journal.stats.ooms, journal.stats.micro_batch_size, journal.levels
        return next_row(journal) if self._shown != before or step % _REPEATED_EVERY == 0 else {}
