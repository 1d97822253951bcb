"""What protects an attempt beyond the snapshot: the pager, and copies of what the step overwrites.

Some steps cannot simply run again: they write into their batch, or update a momentum encoder. An attempt
that may well fail, such as the first, is watched so that those writes can be undone. In a steady run, the
pager stands by for such a step while memory is tight. An ordinary step pays only for its first batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from oomguard.diagnostics.journal import PAGED_STEP
from oomguard.engine.context import RunContext
from oomguard.errors import CannotRecover
from oomguard.paging.offloader import Caution
from oomguard.paging.pager import Pager
from oomguard.remedies import BatchSize, Plan
from oomguard.snapshot.tensors import Originals


@dataclass
class Writes:
    """What one step function is known to overwrite.

    Attributes:
        are_known: It has written to its batch or to weights.
        weights: The name of a weight that it changes with each call, so that it must be called only once.
        proved: The last plan that has fitted.
    """

    are_known: bool = False
    weights: str | None = None
    proved: Plan | None = None
    caution: Caution = field(default_factory=Caution)


class Precautions:
    """Those of one batch.

    Attributes:
        originals: Surrounds each call of the step, if they are watched.
        pager: The one that the attempt runs under, if any.
        has_unwatched_call: The step has run without being watched, so no write can be undone for sure.
    """

    originals: Originals | None = None
    pager: Pager | None = None
    has_unwatched_call = is_watching = _is_new = False

    def __init__(self, context: RunContext, writes: Writes) -> None:
        self._context, self._writes = context, writes

    @property
    def can_undo_writes(self) -> bool:
        return self.originals is not None and self.originals.is_complete and not self.has_unwatched_call

    @property
    def has_called(self) -> bool:
        return self.has_unwatched_call or self.originals is not None

    @cached_property
    def _scope(self) -> ExitStack:
        return ExitStack()

    def before_attempt(self, plan: Plan, size: BatchSize, device: torch.device, may_fail: bool) -> None:
        writes, offloader = self._writes, self._context.offloader
        self.end_paging()
        self._is_new = self._is_new or writes.caution.is_new(size.elements, size.width)
        self.is_watching = self.is_watching or self._is_new
        if plan.is_paged:
            self.pager = self._scope.enter_context(offloader.paging(PAGED_STEP, at_once=True))
        if not writes.are_known or self.is_watching:
            return
        can_page = offloader.can_page(device, runs_test=False)
        is_proved = writes.proved is not None and writes.proved.is_same_as(plan) and len(plan.sizes) == 1
        if may_fail or plan.is_probe or not (is_proved and can_page):
            self.is_watching = True
        elif not plan.is_paged and (writes.caution.is_tight(device) or plan.levels):
            self.pager = self._scope.enter_context(
                offloader.paging("the step", stays_compiled=not plan.levels)
            )

    def watcher(
        self, weights: Callable[[], Iterable[Tensor]], inputs: Callable[[], Iterable[Tensor]]
    ) -> Originals | None:
        """Call this for each call of the step. FSDP2 writes to its weights by itself."""
        if not self.is_watching:
            self.has_unwatched_call = True
            return None
        if self.originals is None:
            has_weights = self._context.training and not self._context.ranks.in_lockstep
            tables = self._context.model_index.parameter_tables if has_weights else []
            self.originals = Originals(weights() if has_weights else (), tables, inputs())
        return self.originals

    def undo_writes(self, for_good: bool = False) -> None:
        """Weights are left as they are while it is not known whether writing them again changes anything."""
        if self.originals is not None:
            self._writes.are_known |= self.originals.shows_writes()
        if self.originals is not None and self.can_undo_writes:
            self.originals.restore_inputs()
            if for_good or self._writes.weights is not None:
                self.originals.restore_weights()

    def confirm(self) -> None:
        """Call this once an attempt has succeeded."""
        if self.originals is not None and self.originals.has_lost_a_write():
            raise CannotRecover(
                f"The step changes the weights of {self._writes.weights}, and did not do so again when it "
                "was repeated. Make that change outside the step.",
                torn=True,
            )

    def succeeded(self, plan: Plan, size: BatchSize) -> None:
        writes = self._writes
        writes.proved = plan
        if self.originals is not None:
            writes.are_known |= self.originals.shows_writes()
            writes.caution.note(size.elements, size.width)

    def end_paging(self) -> None:
        if self.pager is not None:
            self.pager = None
            self._scope.close()
