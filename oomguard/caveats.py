"""The reasons why a result may differ from that of a run without a limit, and the verdict that they give."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["exact", "unchecked", "inexact"]
# A "note" concerns evaluation or a logged value, and leaves the verdict on training alone.
Level = Literal["note", "unchecked", "inexact"]


@dataclass(frozen=True)
class Caveat:
    """One reason.

    Attributes:
        level: "inexact" if something is known to differ, and "unchecked" if that could not be ruled out.
        text: The reason, as a short sentence.
        advice: The way out, for the warning.
        is_chosen: The user has allowed it by an option, so `strict` does not stop for it.
    """

    level: Level
    text: str
    advice: str = ""
    is_chosen: bool = False

    @classmethod
    def of(cls, level: Level, sentences: str) -> Caveat:
        """The first sentence is the reason, and the others are the way out."""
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
