"""Caveats say why a result may differ from that of a run with unlimited memory, and give the verdict."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["exact", "unchecked", "inexact"]
# A "note" leaves the verdict alone, since it says that something is missing and not that it is wrong.
Level = Literal["note", "unchecked", "inexact"]
Strict = bool | Literal["auto", "verified"]

# Each kind of caveat has a code, for programs to test. `docs/reference.md` says what each means.
CODES: dict[str, Level] = {
    "split_differs": "inexact",
    "collective_differs": "inexact",
    "resume_differs": "inexact",
    "training_skipped": "inexact",
    "bf16": "inexact",
    "split_unchecked": "unchecked",
    "chunking_unchecked": "unchecked",
    "injection_state_left": "unchecked",
    "resume_unchecked": "unchecked",
    "worker_missing": "unchecked",
    "value_left_out": "note",
    "evaluation_skipped": "note",
    "threads_share_state": "note",
}
UNCODED = "uncoded"  # The code of a caveat that was stored without one.


@dataclass(frozen=True)
class Caveat:
    """A caveat is one reason why the result is, or may be, different from that with unlimited memory."""

    code: str
    text: str  # The reason, as a short sentence.
    advice: str = ""  # What the user can do about it, for the warning.
    is_chosen: bool = False  # The user has allowed it by an option, so `strict` does not stop for it.

    @property
    def level(self) -> Level:
        return CODES[self.code]

    def __str__(self) -> str:
        return f"{self.text} {self.advice}".strip()

    def is_forbidden_by(self, strict: Strict) -> bool:
        stops_for = ("inexact", "unchecked") if strict == "verified" else ("inexact",) if strict else ()
        return self.level in stops_for and not self.is_chosen


def verdict_of(levels: Iterable[Level]) -> Verdict:
    found = set(levels)
    return "inexact" if "inexact" in found else "unchecked" if "unchecked" in found else "exact"


SKIPPED_TRAINING = Caveat("training_skipped", "Training batches were skipped.", is_chosen=True)
SKIPPED_EVALUATION = Caveat("evaluation_skipped", "Evaluation batches were skipped.")
