"""Holds the state that outlives a batch, and the types with which code asks for another attempt."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp import GradScaler

from oomguard.batches.tree import Path
from oomguard.diagnostics.journal import Journal
from oomguard.distributed.ranks import Ranks
from oomguard.model_index import ModelIndex
from oomguard.options import Options
from oomguard.paging.offloader import Offloader
from oomguard.remedies import Planner
from oomguard.snapshot.walk import ModelCache
from oomguard.split.comparison import Attempter


@dataclass
class RunContext:
    """What all the training batches of a run have in common, or all its evaluation batches."""

    training: bool
    options: Options
    model_index: ModelIndex
    ranks: Ranks
    journal: Journal
    model_cache: ModelCache
    offloader: Offloader
    # Held around the planner and the journal, since several threads may evaluate.
    lock: threading.RLock
    planner: Planner  # Each kind has its own.


class Again(NamedTuple):
    """The result of an attempt that has learned something and ended early. The batch starts again.

    Attributes:
        reason: For the debug log.
        check: What the retry loop must run first, if anything.
    """

    reason: str
    check: Callable[[Attempter], None] | None = None


# What an adapter hands to the core for one batch, and what it gets back.


@dataclass
class Step:
    """The user's code for one batch."""

    forward: Callable[[Any], Any]
    # The user's own function, where `forward` only wraps it.
    origin: object = None
    # Moves a micro-batch to the device, where the framework has its own way to.
    place: Callable[[Any], Any] | None = None
    # What the step may change beyond the model and its own variables, by name, such as schedulers.
    state: Mapping[str, Any] = field(default_factory=dict)
    # Pads the micro-batches' outputs to one shape, for a framework that knows how.
    align: Callable[[Sequence[Any]], Sequence[Any]] | None = None
    # What the last call has logged. A key's first item is the name.
    logged: Callable[[], Mapping[tuple[str, int], Any]] = dict
    # Whether the value at this path is only a log, or is never read, so that a split batch may leave it out.
    is_optional: Callable[[Path], bool] = lambda path: False
    # Its collator puts all the chosen rows before all the rejected ones.
    is_paired: bool = False
    # Why its loss couples the samples, where a check might not notice. It follows the word "because".
    coupling: str | None = None

    @property
    def key(self) -> Hashable:
        """The same for every lambda that one line of a loop makes."""
        function = self.origin or self.forward
        function = inspect.unwrap(getattr(function, "func", function))  # type: ignore[arg-type]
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
    # Whether those two run hooks of the user's, whose changes a rollback must keep.
    runs_hooks: bool = False


@dataclass
class Outcome:
    """A batch that has run: its output, and the size of each micro-batch."""

    output: Any
    sizes: Sequence[int]
    # For a split batch: the whole batch's value of all that is logged, or None where it is left out.
    logged: Mapping[tuple[str, int], Any] = field(default_factory=dict)


def loss_of(output: Any) -> Tensor | None:
    """A training step returns its loss, a mapping with a "loss" key, or None."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is None or isinstance(loss, Tensor):
        return loss
    raise TypeError(
        f"The step returned a {type(output).__name__} with no loss tensor. Return the loss, a mapping "
        'with a "loss" key, or None to skip the batch.'
    )
