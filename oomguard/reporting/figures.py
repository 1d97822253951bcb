"""What a run's loggers and its progress bar are told, from the first OOM on or while a remedy is on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from oomguard.memory.device import peak
from oomguard.memory.pooled import pooled
from oomguard.options import REMEDIES
from oomguard.remedies import remedy_class
from oomguard.reporting.journal import PAGING, Journal

# A loop that logs nothing gets a row at each change, and at this interval so that its curves go on.
_REPEATED_EVERY = 50
_MIB = 2**20


def next_row(journal: Journal) -> dict[str, float]:
    """Each size and level is the most drastic since the last row, so that a rare large batch shows too."""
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
    """A few words on the remedies that are on, such as "split to 8, checkpointed". Empty if none is."""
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
        """Empty unless one is due. The first step has none, since the loop may be about to log it."""
        journal = self._journal
        if self.loop_logs or not step or not (journal.stats.ooms or journal.levels):
            return {}
        before, self._shown = (
            self._shown,
            (journal.stats.ooms, journal.stats.micro_batch_size, journal.levels),
        )
        return next_row(journal) if self._shown != before or step % _REPEATED_EVERY == 0 else {}
