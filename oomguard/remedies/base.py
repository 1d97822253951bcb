"""`Remedy` is the interface of a way to save memory, and `Plan` says which remedies one attempt gets.

To add a remedy, write the module `oomguard/remedies/<name>.py` with one subclass of `Remedy`, and add the
name to `REMEDIES` in `options.py`. `bf16.py` is a short example.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import ClassVar, NamedTuple

import torch

from oomguard.caveats import CODES, Caveat
from oomguard.errors import CannotRecover
from oomguard.model_index import ModelIndex
from oomguard.options import REMEDIES, Options

# The remedies that the planner knows by name. One changes how often the step is called; one allows paging.
SPLIT, OFFLOAD = "split", "offload"


class RemedyScope(NamedTuple):
    """This is all that a remedy may know about the run."""

    model_index: ModelIndex
    options: Options
    training: bool
    mixed_precision: bool = False  # The framework autocasts.
    is_sharded: bool = False  # The model is under FSDP2.


class Remedy(ABC):
    """A remedy runs a batch in less memory. Training and evaluation each have an instance of every remedy.

    A subclass needs the four phrases, `describe`, and one of `around_attempt` and `around_forward`, which
    turn it on. One that changes the result also needs a `caveat`: without it, the run is called exact.

    A remedy has levels, numbered from 1, each of which needs less memory than the one before. A failing
    batch tries the highest, and the next batches settle on the lowest that fits.
    """

    title: ClassVar[str]  # A noun, as in "The run goes on without activation checkpointing".
    participle: ClassVar[str]  # For the report, as in "3 of 10 batches checkpointed".
    offer: ClassVar[str]  # For a user who has not allowed it: 'Add "x" to `remedies`: <offer>.'
    advice: ClassVar[str]  # After "To avoid it next time:". It may use {smallest_micro_batch}.

    # Why it changes the result, if it does. Its code goes into `CODES` in `caveats.py`. The remedy then comes
    # after the exact ones. Without a caveat, the split check may turn it on even if `remedies` leaves it out.
    caveat: ClassVar[Caveat | None] = None
    # Whether it stays on, at level 1, from the first batch that it makes fit. The stored state keeps that.
    stays_on: ClassVar[bool] = False
    helps_evaluation: ClassVar[bool] = True
    # Whether it is on whenever a batch is paged, since it costs less than the copies that it saves.
    helps_paging: ClassVar[bool] = False
    # Whether its first levels all cost about the same. Once it is needed, they replace earlier remedies.
    # Its higher levels are slow, so it starts again from the first ones when a later remedy comes on.
    has_fixed_cost: ClassVar[bool] = False
    was_idle = False  # Set this if it found nothing to do in the last attempt. No message then names it.

    def __init_subclass__(cls) -> None:
        if cls.caveat is not None:
            if cls.caveat.code not in CODES:
                raise ValueError(
                    f"Add {cls.caveat.code!r} to `CODES` in oomguard/caveats.py, with its level."
                )
            cls.caveat = replace(cls.caveat, is_chosen=True)  # It is on only if the user has listed it.

    def __init__(self, scope: RemedyScope) -> None:
        self.scope = scope

    @classmethod
    @abstractmethod
    def describe(cls, plan: Plan, level: int) -> str:
        """Return the words that follow "Running it whole" in a message, such as "in bf16"."""

    def around_attempt(self, level: int) -> AbstractContextManager[object]:
        """Surround all forward and backward passes of one attempt, and leave the model as it was.

        An OOM while entering or leaving fails the attempt. No remedy is on during the optimizer's step.
        """
        return nullcontext()

    def around_forward(self, level: int, device: torch.device) -> AbstractContextManager[object]:
        """Surround one call of the user's step, inside `around_attempt` and inside the earlier remedies.

        Hooks for saved tensors belong here. torch applies only the innermost pair, so such a remedy takes
        over from an earlier "offload", and should say so in `replaces`.
        """
        return nullcontext()

    def levels_to_try(self) -> Sequence[int]:
        """Return the levels that a failing batch tries in turn. The last is the highest that there is.

        Like `why_unusable`, this may be called for every batch, and so must be quick.
        """
        return (1,)

    def why_unusable(self, device: torch.device) -> str | None:
        """Say why it cannot help on this model and device, as the end of a sentence. None if it can."""
        return None

    @classmethod
    def replaces(cls, level: int) -> Sequence[str]:
        """Name the remedies that would cost memory beside this level. Earlier ones are turned off."""
        return ()

    def shortfall(self) -> str | None:
        """Say why it has freed less memory than it might have, in sentences for the diagnosis."""
        return None

    def found_caveat(self) -> Caveat | None:
        """Say why earlier batches may not have been exact after all, if it has found a reason."""
        return None

    def model_has_changed(self) -> None:  # noqa: B027
        """Forget what is known of the model, since layers have been added or removed."""


class RemedyFailed(CannotRecover):
    """A remedy raises this during an attempt if it would change the result.

    The run goes on without that remedy, unless the error is `partly_updated` and the weights have no copy.
    """

    def __init__(self, name: str, reason: str, way_out: str, *, partly_updated: bool = False) -> None:
        super().__init__(f"{reason[0].upper()}{reason[1:]}. {way_out}", partly_updated=partly_updated)
        self.name, self.reason = name, reason


@functools.cache
def remedy_class(name: str) -> type[Remedy]:
    """Return the subclass of `Remedy` that the module of this name defines."""
    module = import_module(f"{__package__}.{name}")
    own = (kind for kind in vars(module).values() if getattr(kind, "__module__", None) == module.__name__)
    return next(kind for kind in own if isinstance(kind, type) and issubclass(kind, Remedy))


@dataclass(frozen=True)
class Plan:
    """A plan says how to run one attempt: in which micro-batches, and with which other remedies."""

    sizes: tuple[int, ...]  # The samples in each micro-batch, largest first.
    levels: Mapping[str, int] = field(default_factory=dict, hash=False)  # Of each other remedy that is on.
    is_probe: bool = False  # It is bolder than a plan that is known to fit, so its failure is not logged.
    is_paged: bool = False
    total_level: int = field(default=0, compare=False)  # That of the planner's `Candidate`.
    idle: frozenset[str] = frozenset()  # Once it has run: the remedies that found nothing to do.

    @functools.cached_property
    def remedies(self) -> tuple[str, ...]:
        on = levels_in_force(self.levels).keys() - self.idle | ({OFFLOAD} if self.is_paged else set())
        return tuple(name for name in REMEDIES if name in on or (name == SPLIT and self.sizes[1:]))

    def is_same_as(self, other: Plan) -> bool:
        """Tell whether it has the same remedies, and as many micro-batches."""
        has_same_remedies = self.levels == other.levels and self.is_paged == other.is_paged
        return has_same_remedies and len(self.sizes) == len(other.sizes)

    def describe(self) -> str:
        """Return words such as "as 2 x 11 + 10 with activation checkpointing in 3 blocks"."""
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
