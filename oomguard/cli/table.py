"""What `oomguard check` has found, and how it is printed."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field

RESULT_FILE, NEEDS_COMMAND_FILE = "result.json", "needs-command"
_HEADER = ["", "result", "memory", "time", "how it runs"]
_WIDTH = 110


@dataclass
class Result:
    """The script's process writes this as JSON, and the command reads it.

    Attributes:
        tables: By their titles. Each row has the cells of `_HEADER`.
        notes: Why something stops, is slow or is not exact.
        unchecked: What could not be rehearsed.
        dangers: What an OOM would end the job in.
        needs_command: The protection is not the script's own.
        is_final: The script has come to its first training batch, and must not go on.
    """

    tables: dict[str, list[list[str]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    dangers: list[str] = field(default_factory=list)
    needs_command: bool = False
    is_final: bool = False

    @property
    def is_protected(self) -> bool:
        return not self.dangers

    def script_has_ended(self, status: int | None) -> None:
        if status:
            self.dangers.append(f"the script ended with status {status} before its first training batch")
        elif not self.tables:
            self.dangers.append("the script ended without a batch that a guard could rehearse")
        else:
            self.unchecked.append("training, since the script has none")

    def __str__(self) -> str:
        rows = [_HEADER, *(row for table in self.tables.values() for row in table)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for title, table in self.tables.items():
            lines += [title, *(_aligned(row, widths) for row in (_HEADER, *table)), ""]
        lines += [
            textwrap.fill(note, _WIDTH, subsequent_indent="  ", break_long_words=False) for note in self.notes
        ]
        if self.unchecked:
            lines.append(
                textwrap.fill(f"Not checked: {'; '.join(self.unchecked)}.", _WIDTH, subsequent_indent="  ")
            )
        verdict = "protected" + ", if you start it with `oomguard run`" * self.needs_command
        if not self.is_protected:
            verdict = f"NOT protected: {'; '.join(self.dangers)}"
        return "\n".join([*lines, f"oomguard: this job is {verdict}."])


def _aligned(row: list[str], widths: list[int]) -> str:
    ways = (str.ljust, str.ljust, str.rjust, str.rjust, str.ljust)
    cells = (align(cell, width) for align, cell, width in zip(ways, row, widths, strict=True))
    return f"  {'  '.join(cells)}".rstrip()
