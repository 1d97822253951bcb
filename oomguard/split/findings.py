"""Remember what is known about splitting the batches of one step function.

A check vouches for one `Case`. The engine's `Checker` tells the cases apart.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakSet

from torch import nn

from oomguard.backoff import Backoff
from oomguard.caveats import Caveat
from oomguard.objects import forget_oldest
from oomguard.split.rules import Rules

# The most cases, and refused cuts, that are kept. The oldest is forgotten, and checked again.
_MAX_REMEMBERED = 64

Cut = tuple[int, int]  # The rows of a batch, and the number of its micro-batches.


@dataclass(frozen=True)
class Finding:
    """The result of a check. "differs" makes a split inexact, and "unclear" or "not run" unchecked."""

    result: Literal["agrees", "differs", "unclear", "not run"]  # "not run" leaves an earlier pass standing.
    reason: str = ""  # The end of a sentence, after "because".
    size: str = ""  # The difference that was measured, which takes the place of "{}" in the reason.
    for_any_cut: bool = True  # False if the step may take its rows in groups, which another cut may break up.
    for_any_batch: bool = True  # False if the next batch needs a check of its own.

    def __str__(self) -> str:
        return self.reason.replace("{}", f" ({self.size})" if self.size else "", 1)


AGREES = Finding("agrees")
# Such a step stays whole if it can. If not, each of its batches is checked.
MIXES_ROWS = Finding(
    "unclear",
    "the loss ranks its samples, or applies a statistic of the batch to each, so that one batch may agree by "
    "chance and the next one differ",
    for_any_batch=False,
)
ON_ANOTHER_RANK = {
    "differs": Finding("differs", "it does so on another rank."),
    "unclear": Finding("unclear", "that was so on another rank"),
    "not run": Finding("not run", "that was so on another rank"),
}


def repeats() -> Backoff:
    """A check that has passed is repeated at gaps of about 4, 16 and 64 split batches, and then 128."""
    return Backoff(skipped=4, longest_gap=128)


def split_changes_result(because: str) -> Caveat:
    reason, _, advice = because.partition(". ")
    return Caveat(
        "split_differs", f"Splitting the batch changes the result, because {reason.rstrip('.')}.", advice
    )


def split_unchecked(because: str) -> Caveat:
    text = f"The guard could not check that splitting keeps the result, because {because}."
    return Caveat("split_unchecked", text, "It does if the loss is a sum or a mean over independent samples.")


@dataclass
class Case:
    """What holds for one loss, built by one piece of code, on one kind of shape."""

    rules: Rules = field(default_factory=Rules)
    by_cut: dict[Cut | None, Finding] = field(default_factory=dict)  # None stands for any cut.
    was_trained_in: bool = False

    def finding_for(self, cut: Cut) -> Finding | None:
        return self.by_cut.get(cut) or self.by_cut.get(None)

    def has_passed_in_other_cuts(self, cut: Cut) -> bool:
        """Whether the step groups its rows, in pairs say, so that some cuts are exact and others not."""
        passed = {own for own, finding in self.by_cut.items() if finding.result == "agrees"}
        return bool(passed) and not passed & {None, cut}

    def record(self, finding: Finding, cut: Cut) -> None:
        earlier = self.finding_for(cut)
        if earlier is None or earlier.result != "agrees" or finding.result != "not run":
            self.by_cut.pop(cut, None)
            self.by_cut[None if finding.for_any_cut else cut] = finding
            forget_oldest(self.by_cut, _MAX_REMEMBERED)


class Findings:
    """Keeps the cases of one step function, and knows when to repeat their checks.

    Attributes:
        latest: The case of the last split batch, which the next one is presumed to have.
        inexact_reason: Why splitting changes the result, once that is known.
        affects_earlier_batches: It did so for batches that were split before it was found.
        doubt: Why the latest case is unchecked.
        written_file: A file that the step has written, which keeps it from being split at all.
        batch_norms: Those that were seen to run in training mode.
        rows_are_ordered: The position of a row matters, so only cuts that pass are made.
        padded, below_loss: See the checker's `Shapes`, and `LossGraph.below`.
    """

    def __init__(self) -> None:
        self.cases: dict[Hashable, Case] = {}
        self.latest: Case | None = None
        self.inexact_reason: str | None = None
        self.affects_earlier_batches = self.rows_are_ordered = False
        self.doubt: str | None = None
        self.written_file: str | None = None
        self.batch_norms: WeakSet[nn.Module] = WeakSet()
        self.padded: frozenset[tuple[int, int]] = frozenset()
        self.below_loss: frozenset[str] = frozenset()
        self.checked_shapes: dict[Hashable, None] = {}
        self.rechecks = Backoff()  # For a value that can be left out, and whose rule has failed.
        self._refused: dict[Cut, str] = {}
        self._repeats = {True: repeats(), False: Backoff(1)}  # By whether the last check has passed.

    def caveat(self) -> Caveat | None:
        if self.inexact_reason is not None:
            return split_changes_result(self.inexact_reason)
        return None if self.doubt is None else split_unchecked(self.doubt)

    def enter(self, key: Hashable, case: Case, cut: Cut) -> None:
        """Make this the case that `caveat` is about."""
        self.cases[key] = self.latest = case
        forget_oldest(self.cases, _MAX_REMEMBERED)
        if (finding := case.finding_for(cut)) is not None:
            self.doubt = None if finding.result == "agrees" else finding.reason

    def note_checked(self, form: Hashable) -> None:
        self.checked_shapes[form] = None
        forget_oldest(self.checked_shapes, _MAX_REMEMBERED)

    def repeat_is_due(self, earlier: Finding) -> bool:
        """Ask once for each split batch. A loss may change, and a check that did not fit may fit now."""
        return self._repeats[earlier.result == "agrees"].due()

    def refuse(self, cut: Cut, reason: str) -> None:
        self._refused[cut] = reason
        forget_oldest(self._refused, _MAX_REMEMBERED)

    def refused(self, rows: int | None) -> dict[int, str]:
        """The numbers of micro-batches that a batch of so many rows is not cut into, with the reasons."""
        return {count: reason for (own, count), reason in self._refused.items() if own == rows}
