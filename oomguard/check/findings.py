"""What the checks have found out about splitting the batches of one step function."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

from torch import nn

from oomguard.backoff import Backoff
from oomguard.caveats import Caveat

# Of situations and of refused cuts. The oldest is forgotten, and checked again.
MAX_REMEMBERED = 64

Cut = tuple[int, int]  # The rows of a batch, and the number of its parts.


class CheckedCase(NamedTuple):
    """What a check holds for: how the loss is built, and whatever else may bring out a difference."""

    loss: Hashable
    circumstances: Hashable


@dataclass(frozen=True)
class Finding:
    """The result of a check.

    Attributes:
        result: "differs" is inexact. "unclear" and "not run" are unchecked, but only "unclear" casts
            doubt on an earlier check.
        reason: The end of a sentence, after "because".
        size: The difference that was measured, which takes the place of "{}" in the reason.
        for_any_cut: False if the step may take its rows in groups, so that another cut may fare otherwise.
        has_done_harm: The loss follows a number on the model itself, which the check's passes have moved.
    """

    result: Literal["agrees", "differs", "unclear", "not run"]
    reason: str = ""
    size: str = ""
    for_any_cut: bool = True
    has_done_harm: bool = False


@dataclass
class CheckFacts:
    """What a split check has noticed along the way. A repeat does not try again what did not fit.

    Attributes:
        whole_batch_runs: It could run the whole batch with its activations dropped.
        two_micro_batches_fit: It could compare the gradients of two real micro-batches.
        pairs_rows: The step shuffles its rows, as mixup does to find each a partner.
    """

    whole_batch_runs: bool = False
    two_micro_batches_fit: bool = False
    pairs_rows: bool = False


ON_ANOTHER_RANK = {
    "differs": Finding("differs", "it does so on another rank."),
    "unclear": Finding("unclear", "that was so on another rank"),
    "not run": Finding("not run", "that was so on another rank"),
}


def repeats() -> Backoff:
    """For a check that has passed: after 4, 16 and 64 more split batches, and then after every 128."""
    return Backoff(skipped=4, longest_gap=128)


def split_changes_result(because: str) -> Caveat:
    return Caveat.of("inexact", f"Splitting the batch changes the result, because {because}")


def split_is_unchecked(because: str) -> Caveat:
    return Caveat(
        "unchecked",
        f"The guard could not check that splitting keeps the result, because {because}.",
        "It does if the loss is a sum or a mean over independent samples.",
    )


class Findings:
    """Decides when a check is needed, and keeps what it has found.

    Attributes:
        coupling: Why splitting changes the result, once that is known.
        affects_earlier_batches: That is also true of batches that were split before it was found.
        carried: The attributes in which one call of the step leaves a state for the next.
        batch_norms: The BatchNorm layers that the step has been seen to run on a batch's statistics.
        last_check: What the last split check noticed along the way.
        rows_are_ordered: The position of a row matters, so only cuts that pass the check are made.
        uneven_padding: The fields in which any split batch has had it.
    """

    def __init__(self) -> None:
        self.coupling: str | None = None
        self.affects_earlier_batches = False
        self.carried: set[str] = set()
        self.batch_norms: WeakSet[nn.Module] = WeakSet()
        self.last_check = CheckFacts()
        self.rows_are_ordered = False
        self.uneven_padding: frozenset[tuple[int, int]] = frozenset()
        self._doubt: str | None = None
        self._checked: dict[tuple[CheckedCase, Cut | None], Finding] = {}
        self._refused: dict[Cut, str] = {}
        self._current: CheckedCase | None = None
        self._trained_in: set[Hashable] = set()  # The losses of the split batches so far.
        self._repeats = {True: repeats(), False: Backoff(1)}  # By whether it has passed.

    def caveat(self) -> Caveat | None:
        if self.coupling is not None:
            return split_changes_result(self.coupling)
        return None if self._doubt is None else split_is_unchecked(self._doubt)

    def enter(self, case: CheckedCase, cut: Cut) -> Finding | None:
        """Make this the situation that `caveat` is about, and return what its last check found."""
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
            self.differs(finding.reason.replace("{}", f" ({finding.size})" if finding.size else "", 1))
            self.affects_earlier_batches |= finding.has_done_harm or self.was_trained_in(case)
        elif earlier is None or earlier.result != "agrees" or finding.result == "unclear":
            self._checked.pop((case, cut), None)
            self._checked[case, None if finding.for_any_cut else cut] = finding
            _forget_oldest(self._checked)
            self.enter(case, cut)

    def has_passed_in_other_cuts(self, case: CheckedCase, cut: Cut) -> bool:
        """Whether the step groups its rows, in pairs say, so that some cuts are exact and others not."""
        passed = {
            key[1] for key, found in self._checked.items() if key[0] == case and found.result == "agrees"
        }
        return bool(passed) and not passed & {None, cut}

    def was_trained_in(self, case: CheckedCase) -> bool:
        return case.loss in self._trained_in

    def note_split_batch(self) -> None:
        if self._current is not None and len(self._trained_in) < 16 * MAX_REMEMBERED:
            self._trained_in.add(self._current.loss)

    def differs(self, reason: str) -> None:
        self.coupling = self.coupling or reason

    def doubts(self, reason: str) -> None:
        self._doubt = reason

    def note_facts(self, facts: CheckFacts) -> None:
        self.last_check = facts

    def note_order(self, rows_are_ordered: bool) -> None:
        self.rows_are_ordered |= rows_are_ordered

    def note_uneven_padding(self, fields: frozenset[tuple[int, int]]) -> None:
        self.uneven_padding = fields

    def note_state_in(self, attributes: set[str]) -> None:
        self.carried |= attributes

    def carries(self, attributes: set[str]) -> None:
        if attributes:
            self.carried |= attributes
            self.coupling = (
                f"each call of the step reads what the last one left in `{min(attributes)}`, such as a "
                "hidden state, and a micro-batch would get another's. Keep that in the batch, with a row for "
                "each sample."
            )

    def refuse(self, cut: Cut, reason: str) -> None:
        self._refused[cut] = reason
        _forget_oldest(self._refused)

    def refused(self, rows: int | None) -> dict[int, str]:
        """The numbers of parts that a batch of so many rows is not cut into, with the reasons."""
        return {parts: reason for (own, parts), reason in self._refused.items() if own == rows}


def _forget_oldest(table: dict[Any, Any]) -> None:
    if len(table) > MAX_REMEMBERED:
        del table[next(iter(table))]
