"""The interface of a remedy. The name "x" in the `remedies` option is the `Remedy` in the module `x` here."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from typing import ClassVar, NamedTuple

import torch

from oomguard.caveats import Caveat
from oomguard.errors import CannotRecover
from oomguard.model_index import ModelIndex
from oomguard.options import REMEDIES, Options

# The remedies that the planner knows by name. One changes how often the step is called; one allows paging.
SPLIT, OFFLOAD = "split", "offload"


class RemedyScope(NamedTuple):
    """What a remedy may know about the run.

    `mixed_precision` is true if the framework autocasts, and `is_sharded` under FSDP2. `can_page` says
    whether a device can be paged. Its second argument asks to try that out, if it is not yet known.
    """

    model_index: ModelIndex
    options: Options
    training: bool
    mixed_precision: bool = False
    is_sharded: bool = False
    can_page: Callable[[torch.device, bool], bool] = lambda device, tries: False


class Remedy(ABC):
    """A way to run a batch in less memory. Training and evaluation each have an instance of every remedy.

    A remedy has levels, numbered from 1, each of which needs less memory than the one before. The planner
    tries the highest first, and over the next batches settles on the lowest that fits.
    """

    title: ClassVar[str]  # A noun, as in "The run goes on without activation checkpointing".
    participle: ClassVar[str]  # For the report, as in "3 of 10 batches checkpointed".
    offer: ClassVar[str]  # For a user who has not allowed it: 'Add "x" to `remedies`: <offer>.'
    advice: ClassVar[str]  # After "To avoid it next time:". A format string; see `split.py`.
    # Why it changes the result, if it does. It then comes after the exact remedies. Without a caveat, the
    # split check may turn it on even where `remedies` does not list it.
    caveat: ClassVar[Caveat | None] = None
    # Whether it stays on, at level 1, from the first batch that it makes fit. The stored state keeps that.
    stays_on: ClassVar[bool] = False
    helps_evaluation: ClassVar[bool] = True
    # Whether it is on whenever a batch is paged, since what it costs is less than what it saves the bus.
    helps_paging: ClassVar[bool] = False
    was_idle = False  # It found nothing to do in the last attempt, so no message says that it was on.

    def __init__(self, scope: RemedyScope) -> None:
        self.scope = scope

    @classmethod
    @abstractmethod
    def describe(cls, plan: Plan, level: int) -> str:
        """The words that follow "Running it" in a message, such as "in bf16"."""

    def levels(self) -> int:
        """How many levels there are. It must be quick, since it may be called for every batch."""
        return 1

    def stages(self) -> Sequence[int]:
        """The levels that a failing batch tries in turn. The last is the highest."""
        return (self.levels(),)

    @classmethod
    def replaces(cls, level: int) -> Sequence[str]:
        """The remedies that would cost memory beside this level. Those that come before it are turned off."""
        return ()

    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot help on this model and device, as the end of a sentence. None if it can."""
        return None

    def shortfall(self) -> str | None:
        """For the diagnosis: sentences on why it has freed less memory than it might have."""
        return None

    def found_caveat(self) -> Caveat | None:
        """Why earlier batches may not have been exact after all, if it has found a reason."""
        return None

    def around_attempt(self, level: int) -> AbstractContextManager[object]:
        """Surrounds all forward and backward passes of one attempt, and must leave no trace.

        An OOM while entering or leaving fails the attempt. No remedy is on during the optimizer's step.
        """
        return nullcontext()

    def around_forward(self, level: int, device: torch.device) -> AbstractContextManager[object]:
        """Surrounds one call of the user's step, inside `around_attempt`."""
        return nullcontext()

    def model_has_changed(self) -> None:  # noqa: B027
        """Called when layers have been added or removed."""


class RemedyFailed(CannotRecover):
    """A remedy found during an attempt that it would change the result.

    Unless the error is `torn`, the run goes on without that remedy.
    """

    def __init__(self, name: str, reason: str, way_out: str, *, torn: bool = False) -> None:
        super().__init__(f"{reason[0].upper()}{reason[1:]}. {way_out}", torn=torn)
        self.name, self.reason = name, reason


@dataclass(frozen=True)
class Plan:
    """How to run one attempt: its micro-batch sizes and its other remedies."""

    sizes: tuple[int, ...]  # The samples in each micro-batch, largest first.
    levels: Mapping[str, int] = field(default_factory=dict, hash=False)  # Of each other remedy that is on.
    is_probe: bool = False  # It is bolder than a plan that is known to fit, so its failure is not logged.
    is_paged: bool = False
    idle: frozenset[str] = frozenset()  # Once it has run: the remedies that found nothing to do.

    @functools.cached_property
    def remedies(self) -> tuple[str, ...]:
        on = levels_in_force(self.levels).keys() - self.idle | ({OFFLOAD} if self.is_paged else set())
        return tuple(name for name in REMEDIES if name in on or (name == SPLIT and self.sizes[1:]))

    def is_same_as(self, other: Plan) -> bool:
        """Whether it has the same remedies, and as many micro-batches."""
        return (len(self.sizes), self.levels, self.is_paged) == (
            len(other.sizes),
            other.levels,
            other.is_paged,
        )

    def describe(self) -> str:
        """For example "as 2 x 11 + 10 with activation checkpointing in 3 blocks"."""
        words = [remedy_class(name).describe(self, self.levels.get(name, 1)) for name in self.remedies]
        text = " ".join(words if SPLIT in self.remedies else ["whole", *words])
        start, found, rest = text.partition(" with ")
        return start + found + rest.replace(" with ", " and ")


def levels_in_force(levels: Mapping[str, int]) -> dict[str, int]:
    """Leave out the remedies that a later one replaces."""
    kept: dict[str, int] = {}
    for name, level in levels.items():
        for replaced in remedy_class(name).replaces(level):
            kept.pop(replaced, None)
        kept[name] = level
    return kept


@functools.cache
def remedy_class(name: str) -> type[Remedy]:
    module = import_module(f"{__package__}.{name}")
    own = (kind for kind in vars(module).values() if getattr(kind, "__module__", None) == module.__name__)
    return next(kind for kind in own if isinstance(kind, type) and issubclass(kind, Remedy))
