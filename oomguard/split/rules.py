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
from oomguard.split import formula as formulas
from oomguard.split.calls import LOSS, OUTPUT, STATE, Jump, StepCall, in_any, in_only_some
from oomguard.split.differences import SINGLE, Tolerance
from oomguard.split.formula import SAME, Formula, Total
from oomguard.split.weights import Shortcut


class NumberRule(NamedTuple):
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
        shares_python_rng: The step draws from Python's generators once for each call, not for each sample.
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

    @property
    def needs_trace(self) -> bool:
        rules = self.by_path.items()
        return any(
            isinstance(rule, NumberRule) and rule.needs_trace and path not in self.wrong
            for path, rule in rules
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
        taken = [call.branches for call in calls]
        return in_any(taken) - self.branches, in_only_some(taken) - self.mixed_branches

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
