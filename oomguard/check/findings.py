"""What the checks have found out about splitting the batches of one step function."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

from torch import nn

from oomguard.backoff import Backoff
from oomguard.caveats import Caveat

# The most checked cases, and refused cuts, that are kept. The oldest is forgotten, and checked again.
MAX_REMEMBERED = 64

Cut = tuple[int, int]  # The rows of a batch, and the number of its micro-batches.


class CheckedCase(NamedTuple):
    """The conditions under which a check holds. When either of them changes, a new check is needed."""

    loss: Hashable  # How the loss is built.
    circumstances: Hashable  # Whatever else may bring out a difference, such as uneven padding.


@dataclass(frozen=True)
class Finding:
    """The result of a check. "differs" makes a split inexact, and "unclear" or "not run" unchecked."""

    result: Literal["agrees", "differs", "unclear", "not run"]  # "not run" leaves an earlier pass standing.
    reason: str = ""  # The end of a sentence, after "because".
    size: str = ""  # The difference that was measured, which takes the place of "{}" in the reason.
    for_any_cut: bool = True  # False if the step may take its rows in groups, which another cut may break up.
    has_done_harm: bool = False  # The loss depends on a counter that the check has moved and cannot restore.


@dataclass
class CheckFacts:
    """Facts that a split check notices along the way. A repeat does not try again what did not fit."""

    whole_batch_runs: bool = False  # It could run the whole batch with its activations dropped.
    two_micro_batches_fit: bool = False  # It could compare the gradients of two real micro-batches.
    pairs_rows: bool = False  # The step shuffles its rows, as mixup does to find each a partner.


AGREES = Finding("agrees")
ON_ANOTHER_RANK = {
    "differs": Finding("differs", "it does so on another rank."),
    "unclear": Finding("unclear", "that was so on another rank"),
    "not run": Finding("not run", "that was so on another rank"),
}


def repeats() -> Backoff:
    """A check that has passed is repeated after 4, 16 and 64 more split batches, and then every 128."""
    return Backoff(skipped=4, longest_gap=128)


def split_changes_result(because: str) -> Caveat:
    text, _, advice = because.partition(". ")
    text = f"Splitting the batch changes the result, because {text.removesuffix('.')}."
    return Caveat("split_differs", text, advice)


class Findings:
    """Keeps what the split checks of one step function have found, and knows when to repeat them."""

    def __init__(self) -> None:
        self.inexact_reason: str | None = None  # Why splitting changes the result, once that is known.
        self.affects_earlier_batches = False  # It did so for batches that were split before it was found.
        self.carried: set[str] = set()  # The attributes in which a call leaves a state for the next.
        self.batch_norms: WeakSet[nn.Module] = WeakSet()  # Those that were seen to run in training mode.
        self.last_check = CheckFacts()
        self.rows_are_ordered = False  # The position of a row matters, so only cuts that pass are made.
        self.uneven_padding: frozenset[tuple[int, int]] = frozenset()  # See `UnevenPadding.so_far`.
        self._doubt: str | None = None  # Why the current case is unchecked.
        self._checked: dict[tuple[CheckedCase, Cut | None], Finding] = {}  # None stands for any cut.
        self._refused: dict[Cut, str] = {}
        self._current: CheckedCase | None = None
        self._trained_in: set[Hashable] = set()  # The losses of the split batches so far.
        self._repeats = {True: repeats(), False: Backoff(1)}  # By whether the last check has passed.

    def caveat(self) -> Caveat | None:
        if self.inexact_reason is not None:
            return split_changes_result(self.inexact_reason)
        text = f"The guard could not check that splitting keeps the result, because {self._doubt}."
        advice = "It does if the loss is a sum or a mean over independent samples."
        return None if self._doubt is None else Caveat("split_unchecked", text, advice)

    def enter(self, case: CheckedCase, cut: Cut) -> Finding | None:
        """Make this the case that `caveat` is about, and return what its last check found."""
        self._current = case
        finding = self._checked.get((case, cut)) or self._checked.get((case, None))
        if finding is not None:
            self._doubt = None if finding.result == "agrees" else finding.reason
        return finding

    def repeat_is_due(self, earlier: Finding) -> bool:
        """Ask once for each split batch. A loss may change, and a check that did not fit may fit now."""
        return self._repeats[earlier.result == "agrees"].due()

    def record(self, finding: Finding, case: CheckedCase, cut: Cut) -> None:
        earlier = self.enter(case, cut)
        if finding.result == "differs":
            self.mark_inexact(finding.reason.replace("{}", f" ({finding.size})" if finding.size else "", 1))
            self.affects_earlier_batches |= finding.has_done_harm or self.was_trained_in(case)
        elif earlier is None or earlier.result != "agrees" or finding.result == "unclear":
            self._checked.pop((case, cut), None)
            self._checked[case, None if finding.for_any_cut else cut] = finding
            _forget_oldest(self._checked)
            self.enter(case, cut)

    def has_passed_in_other_cuts(self, case: CheckedCase, cut: Cut) -> bool:
        """Whether the step groups its rows, in pairs say, so that some cuts are exact and others not."""
        results = ((key, finding.result) for key, finding in self._checked.items())
        passed = {own_cut for (own, own_cut), result in results if own == case and result == "agrees"}
        return bool(passed) and not passed & {None, cut}

    def was_trained_in(self, case: CheckedCase) -> bool:
        return case.loss in self._trained_in

    def note_split_batch(self) -> None:
        if self._current is not None and len(self._trained_in) < 16 * MAX_REMEMBERED:
            self._trained_in.add(self._current.loss)

    def mark_inexact(self, reason: str) -> None:
        self.inexact_reason = self.inexact_reason or reason

    def mark_unchecked(self, reason: str) -> None:
        self._doubt = reason

    def note_facts(self, facts: CheckFacts) -> None:
        self.last_check = facts

    def note_order(self, rows_are_ordered: bool) -> None:
        self.rows_are_ordered |= rows_are_ordered

    def note_uneven_padding(self, fields: frozenset[tuple[int, int]]) -> None:
        self.uneven_padding = fields

    def note_state_in(self, attributes: set[str]) -> None:
        self.carried |= attributes

    def note_carried_state(self, attributes: set[str]) -> None:
        """Note that these attributes carry a state between calls, which makes a split inexact."""
        if attributes:
            self.carried |= attributes
            self.inexact_reason = (
                f"each call of the step reads what the last one left in `{min(attributes)}`, such as a "
                "hidden state, so a micro-batch would get that of other samples. Keep it in the batch, with "
                "a row for each sample."
            )

    def refuse(self, cut: Cut, reason: str) -> None:
        self._refused[cut] = reason
        _forget_oldest(self._refused)

    def refused(self, rows: int | None) -> dict[int, str]:
        """The numbers of micro-batches that a batch of so many rows is not cut into, with the reasons."""
        return {count: reason for (own, count), reason in self._refused.items() if own == rows}


def _forget_oldest(table: dict[Any, Any]) -> None:
    if len(table) > MAX_REMEMBERED:
        del table[next(iter(table))]
