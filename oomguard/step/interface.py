"""What an adapter hands to the core for one batch, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.amp import GradScaler


@dataclass
class Step:
    """The user's code for one batch."""

    forward: Callable[[Any], Any]
    # The user's own function, where `forward` only wraps it.
    origin: object = None
    # Moves a micro-batch to the device, where the framework has its own way to.
    place: Callable[[Any], Any] | None = None
    # For a framework that knows what the outputs of evaluation mean. `join` gets each micro-batch's output,
    # the whole batch's numbers by name, and the usual way to join. `show` names an output's fields.
    join: Callable[[Sequence[Any], Mapping[str, float], Callable[[Sequence[Any]], Any]], Any] | None = None
    show: Callable[[Any], Any] | None = None
    # By name, the numbers that the last call has logged.
    logged: Callable[[], Mapping[str, Any]] = dict
    # Its collator puts all the chosen rows before all the rejected ones.
    is_paired: bool = False
    # Why its loss couples the samples, where a check might not notice. It follows the word "because".
    coupling: str | None = None
    # The framework only hands the output to hooks, so a field that cannot be joined may never be read.
    may_be_unread: bool = False

    @property
    def key(self) -> Hashable:
        """The same for every lambda that one line of a loop makes."""
        function = self.origin or self.forward
        function = getattr(function, "func", function)
        return getattr(function, "__code__", None) or type(function).__qualname__


@dataclass
class Backward:
    """The framework's side of a backward pass."""

    run: Callable[[Tensor], None]
    # The GradScaler that `run` applies, if any.
    scaler: GradScaler | None = None
    # These two are called once a batch, however it is cut and however often it fails.
    after_first_forward: Callable[[], None] | None = None
    with_whole_loss: Callable[[Tensor], None] | None = None


@dataclass
class Outcome:
    """A batch that has run: its output, and the size of each micro-batch."""

    output: Any
    sizes: Sequence[int]
    # For a split training batch: each micro-batch's own loss, and whether it had anything to learn from.
    micro_batch_losses: Sequence[float] = ()
    counted: Sequence[bool] = ()
    loss: float = 0.0  # And the whole batch's.
    # For a split evaluation batch: the whole batch's value of each logged number, where it is known.
    whole_values: Mapping[str, float] = field(default_factory=dict)
