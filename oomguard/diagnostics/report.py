"""What the guard says about a whole run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from oomguard.diagnostics.device import peak
from oomguard.diagnostics.journal import PAGING, Journal
from oomguard.diagnostics.recognise import pooled
from oomguard.options import REMEDIES
from oomguard.remedies.base import remedy_class

VERDICT_WORDS = {"exact": "exact", "unchecked": "unchecked", "inexact": "not exact"}
_MAX_REPORTED = 10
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
    seconds, has_cost = (
        journal.seconds_lost + journal.seconds_slower,
        journal.ooms_by_phase or journal.batches_by_remedy,
    )
    costs = [f"{seconds:.2f} s in failed attempts, checks and slower steps"] if has_cost else []
    for remedy, count in journal.batches_by_remedy.items():
        costs.append(f"{count} of {journal.history.batches} batches {remedy_class(remedy).participle}")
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
    """The first few caveats of these levels."""
    texts = [text for text, recorded in journal.caveats.items() if recorded.level in levels]
    more = len(texts) - _MAX_REPORTED
    return " ".join(texts[:_MAX_REPORTED]) + (f" `stats.caveats` has {more} more." if more > 0 else "")


def _advice(journal: Journal) -> str:
    settings = journal.advice.settings(journal.batches_by_remedy, journal.history.batches)
    # Splitting an evaluation batch can itself make a run inexact, as in weight averaging's BatchNorm pass.
    if journal.ooms_by_phase["evaluation"] and not settings and journal.stats.verdict != "inexact":
        settings.append("use a smaller evaluation batch")
    return f"To avoid it next time: {'; '.join(settings)}." if settings and journal.stats.ooms else ""


# What a run's loggers and its progress bar are told, from the first OOM on or while a remedy is on.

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
