"""How each value of a step is joined. The check learns that from the same rows together and apart.

It sees which dimension follows the rows, whether a list holds samples or fields, and a number's formula. No
name is ever consulted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from oomguard.batches.tree import Path, field_name
from oomguard.split.calls import (
    GIVEN,
    LOSS,
    OUTPUT,
    ROWS,
    STATE,
    Jump,
    StepCall,
    source_of,
    taken_by_any,
    taken_by_only_some,
)
from oomguard.split.differences import SINGLE, Tolerance
from oomguard.split.draws import Draws
from oomguard.split.formula import MEAN, OWN, PER_ROW, SAME, SUM, Formula, Reduction, Total, totals_in
from oomguard.split.weights import Shortcut


class Read(NamedTuple):
    """One of a call's `reads`, by which a number went to Python, and whether it was added to a state."""

    position: int
    is_added: bool


class NumberRule(NamedTuple):
    """The rule of a number, or of an array that has the same shape for any rows.

    Attributes:
        same_as: The path of an earlier number that it has equalled in every call, such as the loss.
        read: Where its formula is found, if it has passed through Python.
    """

    formula: Formula | None
    same_as: Path | None = None
    read: Read | None = None

    @property
    def needs_trace(self) -> bool:
        if self.same_as is not None or self.formula is None:
            return False
        if self.read is not None or not isinstance(self.formula, Total):
            return True
        reductions = self.formula.reductions
        return reductions[0].name != SAME and any(
            one.count_key == OWN or source_of(one.count_key) == "trace" for one in reductions
        )


class Concatenated(NamedTuple):
    """The rule of an array with a part for each sample. A `dim` of None leaves it to the batch's layout."""

    dim: int | None
    ndim: int


# Lists of samples are chained, dicts with keys of each sample's own are merged, and others go item by item.
Rule = NumberRule | Concatenated | Literal["chained", "merged", "members", "constant", "library"]


@dataclass
class Rules:
    """What the checks have learned about joining the values of one step.

    Attributes:
        loss_graphs: The `top` of the graph of each loss that was compared.
        branches, mixed_branches: Those that compared calls have taken, and that only some pieces have.
        wrong: By path, how each value differs for which no rule holds.
        began_empty: The values in the state that were 0, None or empty in the last check, which hides how
            they grow.
        draws_uniformly: The step calls `rand`, whose outcome may switch code on or off.
        shares_python_rng: The step draws from Python's generators once for each call, not for each sample.
        draws: The same for torch's. A copy shares them, since they hold whatever its comparison finds.
    """

    by_path: dict[Path, Rule] = field(default_factory=dict)
    loss: Formula | None = None
    loss_is_given: bool = False  # By the `weighting` option.
    loss_graphs: frozenset[frozenset[str]] = frozenset()
    branches: frozenset[Jump] = frozenset()
    mixed_branches: frozenset[Jump] = frozenset()
    draws_uniformly: bool = False
    shortcut: Shortcut | None = None
    tolerance: Tolerance = SINGLE
    wrong: dict[Path, str] = field(default_factory=dict)
    began_empty: set[Path] = field(default_factory=set)
    shares_python_rng: bool = False
    draws: Draws = field(default_factory=Draws)

    @staticmethod
    def for_weighting(weighting: object) -> Rules:
        """The rules before any check. The `weighting` option may give that of the loss."""
        if weighting == "auto":
            return Rules()
        mean = Reduction(MEAN, ROWS if weighting == "samples" else GIVEN)
        loss = Total((Reduction(SUM) if weighting == "sum" else mean,), is_certain=True)
        return Rules(loss=loss, loss_is_given=True)

    @property
    def needs_trace(self) -> bool:
        rules = (rule for path, rule in self.by_path.items() if path not in self.wrong)
        return any(isinstance(rule, NumberRule) and rule.needs_trace for rule in rules)

    @property
    def may_fit_by_chance(self) -> bool:
        """Whether some number has no traced formula, so that only the compared rows vouch for its rule."""
        numbers = (rule.formula for rule in self.by_path.values() if isinstance(rule, NumberRule))
        totals = (total for one in (*numbers, self.loss) if one is not None for total in totals_in(one))
        return any(not one.is_certain and one.reductions[0].name not in (SAME, PER_ROW) for one in totals)

    @property
    def has_count_of_its_own(self) -> bool:
        """Whether a mean is weighted by a count that was given or searched for, and not by its operator's."""
        numbers = (rule.formula for rule in self.by_path.values() if isinstance(rule, NumberRule))
        formulas = numbers if self.loss is None else [self.loss]
        totals = (total for one in formulas if one is not None for total in totals_in(one))
        return self.loss_is_given or any(
            not one.is_certain and one.reductions[0].name == MEAN for one in totals
        )

    @property
    def has_state(self) -> bool:
        return any(path[0] == STATE and path[1:] for path in self.by_path)

    def have_seen_loss_of(self, call: StepCall) -> bool:
        """A formula notices another kind of loss by itself, but a single total does not."""
        if call.loss is None or call.graph is None or call.loss.is_empty or not isinstance(self.loss, Total):
            return True
        return call.graph.top in self.loss_graphs

    def unseen_branches(self, calls: Sequence[StepCall]) -> tuple[frozenset[Jump], frozenset[Jump]]:
        """Those of these calls that no comparison has taken, and has had in only some of its pieces."""
        return taken_by_any(calls) - self.branches, taken_by_only_some(calls) - self.mixed_branches

    def note_compared(self, whole: StepCall, pieces: Sequence[StepCall]) -> None:
        self.loss_graphs |= {call.graph.top for call in (whole, *pieces) if call.graph is not None}
        self.branches |= taken_by_any([whole, *pieces])
        self.mixed_branches |= taken_by_only_some(pieces)
        self.draws.note_compared(whole.drawn, [call.drawn for call in pieces])

    def forget_differences(self, but_for: Callable[[Path], bool]) -> None:
        self.wrong = {path: how for path, how in self.wrong.items() if but_for(path)}

    def copy(self) -> Rules:
        empty = set(self.began_empty)
        return replace(self, by_path=dict(self.by_path), wrong=dict(self.wrong), began_empty=empty)


class OutputLayout(NamedTuple):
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
