"""Caveats, which say why a result may differ from a run with unlimited memory, and their verdict."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["exact", "unchecked", "inexact"]
# A "note" concerns evaluation or a logged value, and leaves the verdict on training alone.
Level = Literal["note", "unchecked", "inexact"]


@dataclass(frozen=True)
class Caveat:
    """One reason why the result is, or may be, different from that of a run with unlimited memory."""

    level: Level  # "inexact" if something is known to differ, "unchecked" if that could not be ruled out.
    text: str  # The reason, as a short sentence.
    advice: str = ""  # What the user can do about it, for the warning.
    is_chosen: bool = False  # The user has allowed it by an option, so `strict` does not stop for it.

    @classmethod
    def of(cls, level: Level, sentences: str) -> Caveat:
        """Build a caveat from a message whose first sentence is the reason, and the rest the advice."""
        text, _, advice = sentences.partition(". ")
        return cls(level, f"{text[0].upper()}{text[1:].removesuffix('.')}.", advice)

    def __str__(self) -> str:
        return f"{self.text} {self.advice}".strip()

    def is_forbidden_by(self, strict: bool | str) -> bool:
        stops_for = ("inexact", "unchecked") if strict == "verified" else ("inexact",) if strict else ()
        return self.level in stops_for and not self.is_chosen


def verdict_of(levels: Iterable[Level]) -> Verdict:
    found = set(levels)
    return "inexact" if "inexact" in found else "unchecked" if "unchecked" in found else "exact"


SKIPPED_TRAINING = Caveat("inexact", "Training batches were skipped.", is_chosen=True)
SKIPPED_EVALUATION = Caveat("note", "Evaluation batches were skipped.")
