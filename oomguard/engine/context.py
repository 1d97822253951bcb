"""These types describe a batch to the engine, and hold what outlives it.

An adapter hands over a `Step` and a `Backward`, and gets an `Outcome` back. A `RunContext` lasts for a run,
and a `StepProfile` for as long as one step function is used.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from oomguard.backoff import Backoff
from oomguard.batches.tree import Path
from oomguard.diagnostics.journal import Journal
from oomguard.distributed.ranks import Ranks
from oomguard.engine.injection import InjectionProfile
from oomguard.engine.placement import HostInputs
from oomguard.model_index import ModelIndex
from oomguard.options import Options
from oomguard.paging.offloader import Caution, Offloader
from oomguard.remedies import Planner
from oomguard.snapshot.walk import ModelCache, Reach
from oomguard.split.findings import Findings
from oomguard.split.observers import HostMeter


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
        function = getattr(function, "func", function)
        if hasattr(function, "__wrapped__"):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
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


@dataclass
class StepProfile:
    """What the guard has learned about one step function. Training and evaluation each have one."""

    uses_cuda_graphs: bool = False
    reach: Reach = field(default_factory=Reach)
    injection: InjectionProfile = field(default_factory=InjectionProfile)
    host_inputs: HostInputs = field(default_factory=HostInputs)
    # By the number of rows, the most elements with which a batch has run as it would without a guard.
    healthy_sizes: dict[int | None, int] = field(default_factory=dict)
    # For so many more batches, training offloads the window's earlier gradients, or evaluation its outputs.
    batches_to_offload: int = 0

    # About splitting.
    findings: Findings = field(default_factory=Findings)
    host: HostMeter = field(default_factory=HostMeter)  # What one micro-batch needs on a CPU.
    # For so many more batches, the micro-batches run forward once more beforehand, to total the loss.
    batches_to_count: int = 0
    # When a split batch that has not failed is next watched for side effects, as a retry always is.
    side_effect_checks: Backoff = field(default_factory=Backoff)

    # About what it writes to in place.
    overwrites: bool = False  # It has been seen to write to its batch or to weights.
    overwritten: set[int] = field(default_factory=set)  # The ids of those weights.
    # It reaches weights that no optimizer trains, such as a teacher's, and may begin to write to those later.
    has_untrained_weights: bool = False
    write_reviews: Backoff = field(default_factory=lambda: Backoff(skipped=16))
    # It gets copies of its micro-batches until one comes through unchanged.
    may_change_batch: bool = True
    written_parameters: set[int] = field(default_factory=set)  # Their ids.
    # The name of one that changes with each call, as a moving average does.
    updated_weight: str | None = None
    caution: Caution = field(default_factory=Caution)


def loss_of(output: Any) -> Tensor | None:
    """A training step returns its loss, a mapping with a "loss" key, or None."""
    if isinstance(output, Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is None or isinstance(loss, Tensor):
        return loss
    raise TypeError(
        f"The step returned a {type(output).__name__} with no loss tensor. Return the loss, a mapping "
        'with a "loss" key, or None to skip the batch.'
    )
