"""How each value of a step is joined. The check learns that from the same rows together and apart.

It sees which dimension follows the rows, whether a list holds samples or fields, and a number's formula. No
name is ever consulted.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

from torch import Tensor, nn

from oomguard.backoff import Backoff
from oomguard.batches.tree import Path, field_name
from oomguard.caveats import Caveat
from oomguard.split import formula as formulas
from oomguard.split.calls import LOSS, OUTPUT, STATE, Call, Turn, in_any, in_only_some
from oomguard.split.differences import SINGLE, Tolerance
from oomguard.split.formula import SAME, Formula, Total
from oomguard.split.weights import Shortcut


class Number(NamedTuple):
    """The rule of a number, or of an array that has the same shape for any rows.

    Attributes:
        twin: The path of an earlier number that it has equalled in every call, such as the loss.
        read: Which of the call's `reads` it is, if it has passed through Python, and whether it was added to
            the earlier value.
    """

    formula: Formula | None
    twin: Path | None = None
    read: tuple[int, bool] | None = None

    @property
    def needs_trace(self) -> bool:
        if self.twin is not None or self.formula is None:
            return False
        if self.read is not None or not isinstance(self.formula, Total):
            return True
        keys = [] if self.formula.ways[0].name == SAME else [way.count_key for way in self.formula.ways]
        return any(key == formulas.OWN or (isinstance(key, tuple) and key[0] == "trace") for key in keys)


class Concatenated(NamedTuple):
    """The rule of an array with a part for each sample. A `dim` of None leaves it to the batch's layout."""

    dim: int | None
    ndim: int


# Lists of samples are chained, dicts with keys of each sample's own are merged, and others go item by item.
Rule = Number | Concatenated | Literal["chained", "merged", "members", "constant", "library"]


@dataclass
class Rules:
    """What the checks have learned about joining the values of one step.

    Attributes:
        loss_graphs: The `top` of the graph of each loss that was compared.
        branches, mixed_branches: Those that compared calls have taken, and that only some pieces have.
        wrong: By path, how each value differs for which no rule holds.
        began_empty: The values in the state that were 0, None or empty in the last check, which hides how
            they grow.
        shares_python_rng: The step draws from Python's generators once for each call, not for each sample.
    """

    by_path: dict[Path, Rule] = field(default_factory=dict)
    loss: Formula | None = None
    loss_is_given: bool = False  # By the `weighting` option.
    loss_graphs: frozenset[frozenset[str]] = frozenset()
    branches: frozenset[Turn] = frozenset()
    mixed_branches: frozenset[Turn] = frozenset()
    draws_uniformly: bool = False
    shortcut: Shortcut | None = None
    tolerance: Tolerance = SINGLE
    wrong: dict[Path, str] = field(default_factory=dict)
    began_empty: set[Path] = field(default_factory=set)
    shares_python_rng: bool = False

    @property
    def needs_trace(self) -> bool:
        rules = self.by_path.items()
        return any(
            isinstance(rule, Number) and rule.needs_trace and path not in self.wrong for path, rule in rules
        )

    @property
    def has_state(self) -> bool:
        return any(path[0] == STATE and path[1:] for path in self.by_path)

    def have_seen_loss_of(self, call: Call) -> bool:
        """A formula notices another kind of loss by itself, but a single total does not."""
        if call.loss is None or call.graph is None or call.loss.is_empty or not isinstance(self.loss, Total):
            return True
        return call.graph.top in self.loss_graphs

    def unseen_branches(self, calls: Sequence[Call]) -> tuple[frozenset[Turn], frozenset[Turn]]:
        """Those of these calls that no comparison has taken, and has had in only some of its pieces."""
        taken = [call.branches for call in calls]
        return in_any(taken) - self.branches, in_only_some(taken) - self.mixed_branches

    def copy(self) -> Rules:
        empty = set(self.began_empty)
        return replace(self, by_path=dict(self.by_path), wrong=dict(self.wrong), began_empty=empty)


class Layout(NamedTuple):
    """What the batch says about its outputs.

    Attributes:
        dims: The dimensions that hold the samples in the batch's fields.
        join: Joins the tensors that follow its stock layout, and returns None for others.
        align: Pads the micro-batches' outputs to one shape, where a framework knows how.
    """

    dims: Sequence[int] = (0,)
    join: Callable[[Sequence[Tensor]], Tensor | None] | None = None
    align: Callable[[Sequence[Any]], Sequence[Any]] | None = None


def name_of(path: Path) -> str:
    """A value's name in messages."""
    if path[0] == LOSS:
        return "the loss"
    if path[0] == OUTPUT:
        return f"the returned `{field_name(path[1:], root='output')}`"
    if path[0] == STATE:
        return f"`{path[1]}{''.join(f'[{key!r}]' for key in path[2:] if isinstance(key, str))}`"
    return f"the logged {path[1][0]!r}"


# What the checks have found out about splitting the batches of one step function.

# The most cases, and refused cuts, that are kept. The oldest is forgotten, and checked again.
MAX_REMEMBERED = 64

Cut = tuple[int, int]  # The rows of a batch, and the number of its micro-batches.


@dataclass(frozen=True)
class Finding:
    """The result of a check. "differs" makes a split inexact, and "unclear" or "not run" unchecked."""

    result: Literal["agrees", "differs", "unclear", "not run"]  # "not run" leaves an earlier pass standing.
    reason: str = ""  # The end of a sentence, after "because".
    size: str = ""  # The difference that was measured, which takes the place of "{}" in the reason.
    for_any_cut: bool = True  # False if the step may take its rows in groups, which another cut may break up.

    def __str__(self) -> str:
        return self.reason.replace("{}", f" ({self.size})" if self.size else "", 1)


AGREES = Finding("agrees")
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
            forget_oldest(self.by_cut)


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
        padded, below_loss: See `Shapes`, and `LossGraph`.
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
        forget_oldest(self.cases)
        if (finding := case.finding_for(cut)) is not None:
            self.doubt = None if finding.result == "agrees" else finding.reason

    def repeat_is_due(self, earlier: Finding) -> bool:
        """Ask once for each split batch. A loss may change, and a check that did not fit may fit now."""
        return self._repeats[earlier.result == "agrees"].due()

    def refuse(self, cut: Cut, reason: str) -> None:
        self._refused[cut] = reason
        forget_oldest(self._refused)

    def refused(self, rows: int | None) -> dict[int, str]:
        """The numbers of micro-batches that a batch of so many rows is not cut into, with the reasons."""
        return {count: reason for (own, count), reason in self._refused.items() if own == rows}


def forget_oldest(table: dict[Any, Any]) -> None:
    if len(table) > MAX_REMEMBERED:
        del table[next(iter(table))]
