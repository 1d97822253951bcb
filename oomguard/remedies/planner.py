"""Which remedies each attempt gets, and in what order they are taken up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from oomguard.errors import CannotRecover, append_line
from oomguard.options import Options
from oomguard.remedies import bf16
from oomguard.remedies.checkpointing import Checkpointer
from oomguard.remedies.cuda_hints import CudaHints
from oomguard.remedies.plans import BatchSize, Ladder, Plan, fewest_parts, ladder_for, plan_for
from oomguard.remedies.search import FIRST_GAP, WIDEST_GAP, Bounds, MicroBatchSize, Sizer

_NOTHING = nullcontext()
_OFFERS = {
    "split": "it runs a batch as several micro-batches",
    "checkpointing": "it recomputes activations instead of keeping them, and the result stays the same",
    "bf16": "it about halves the memory of activations, but changes the numbers",
}


@dataclass
class _Setback:
    """A batch that has failed and is not yet done."""

    sizer_before: Sizer
    failures: int = 0
    bf16: bool = False


class Planner:
    """Plans each attempt, and learns from how it went. Training and evaluation have one each.

    Attributes:
        split_is_exact: False once splitting has a caveat; it then comes after checkpointing.
        split_is_forbidden: `strict` stops for that caveat, so splitting comes after every other remedy.
        smallest_part: The fewest samples that the model can take at once.
        refused_parts: The numbers of parts that this batch must not be cut into.
        mixed_precision: The framework autocasts already.
        use_readings: False makes every decision follow from the calls alone, so that ranks agree.
    """

    def __init__(self, model: nn.Module, options: Options, training: bool) -> None:
        self.split_is_exact = True
        self.split_is_forbidden = False
        self.smallest_part = 1
        self.refused_parts: frozenset[int] = frozenset()
        self.mixed_precision = False
        self.use_readings = True
        self.device = torch.device("cpu")
        self._model, self._options, self._training = model, options, training
        self._checkpointer = Checkpointer(model, options.blocks)
        self._sizer = Sizer(options.grow)
        self._readings = CudaHints()
        self._setbacks: dict[BatchSize, _Setback] = {}
        self._bf16 = False
        self._smallest_parts_run_plain = False

    @property
    def smallest(self) -> int:
        """The fewest samples in a part."""
        return max(self.smallest_part, self._options.min_micro_batch_size)

    @property
    def can_checkpoint(self) -> bool:
        return bool(self._checkpointer.blocks)

    @property
    def has_failed(self) -> bool:
        return bool(self._sizer.bounds.fails)

    def checkpointing_everything(self) -> AbstractContextManager[object]:
        """For a check, which leaves no trace and so may use this even if it is no allowed remedy."""
        return self._checkpointer.applied(len(self._checkpointer.blocks))

    def plan(self, load: BatchSize) -> Plan:
        rows = load.rows or 1
        setback = self._setbacks.get(load) if self._setbacks else None
        if setback is None and not self._sizer.bounds.fails:
            return plan_for(rows, self._fewest_parts(rows), 0, self._bf16_is_on(), self._sizer.growing)
        ladder = self._ladder(rows, self._order())
        if setback is None:
            index, trial = self._sizer.first_choice(ladder, _width(load))
        else:
            index, trial = self._sizer.next_choice(ladder, _width(load), setback.failures), False
        with_bf16 = self._bf16_is_on() or (setback is not None and setback.bf16)
        is_plain = self._smallest_parts_run_plain and index == len(ladder) - 1 and _ends_with_split(ladder)
        return plan_for(rows, ladder[index].parts, 0 if is_plain else ladder[index].blocks, with_bf16, trial)

    def succeeded(self, load: BatchSize, plan: Plan) -> None:
        if self._setbacks:
            self._setbacks.pop(load, None)
        extra_passes = len(plan.sizes) - self._fewest_parts(load.rows or 1) + (plan.blocks > 0)
        self._sizer.fitted(_demand(load, plan), extra_passes)
        if plan.bf16 and not self._bf16:
            self._bf16 = True
            if self._options.grow:  # What failed in float32 may fit now.
                self._sizer.start_over(remember=Bounds())
        if self.use_readings and self.device.type == "cuda":
            self._consult_readings(load, plan)

    def failed(self, load: BatchSize, plan: Plan) -> bool:
        """Learn from a failed attempt, and say whether there is something else to try."""
        setback = self._setbacks.setdefault(load, _Setback(copy(self._sizer)))
        setback.failures += 1
        self._readings.note_failure(trial=plan.trial)
        if self._bf16_is_next(load, plan):
            setback.bf16 = True  # The rung is not marked as failed: it gets another attempt.
            return True
        self._sizer.failed(_demand(load, plan))
        following = self.plan(load)
        return (following.sizes, following.blocks) != (plan.sizes, plan.blocks)

    def gave_up(self, load: BatchSize) -> None:
        """Forget what this batch's failures taught."""
        if setback := self._setbacks.pop(load, None):
            self._sizer = setback.sizer_before

    def toggle_checkpointing_of_smallest_parts(self, load: BatchSize) -> bool:
        """For a tiny part, checkpointing can take more memory than it saves. False if that cannot help."""
        ladder = self._ladder(load.rows or 1, self._order())
        can_help = _ends_with_split(ladder) and ladder[-1].blocks > 0
        self._smallest_parts_run_plain ^= can_help
        return can_help

    def model_has_changed(self) -> None:
        self._checkpointer.forget_blocks()

    def drop_checkpointing(self, reason: str) -> None:
        self._checkpointer.drop(reason)

    def applied(self, plan: Plan) -> AbstractContextManager[object]:
        """Surrounds a whole attempt: the forward and backward passes of all its parts."""
        return self._applied(plan) if plan.blocks or plan.bf16 else _NOTHING

    def autocast(self, plan: Plan) -> AbstractContextManager[object]:
        """Surrounds one forward pass."""
        return torch.autocast(self.device.type, torch.bfloat16) if plan.bf16 else _NOTHING

    def untried(self) -> list[str]:
        """Sentences on the remedies that were not allowed, or could not be used."""
        obstacles = {"split": None, "bf16": self._bf16_obstacle()}
        if self._training:
            obstacles["checkpointing"] = self._checkpointer.obstacle()
        sentences = []
        for remedy, obstacle in obstacles.items():
            if remedy not in self._options.remedies and obstacle is None:
                sentences.append(f'Add "{remedy}" to `remedies`: {_OFFERS[remedy]}.')
            elif remedy in self._options.remedies and obstacle is not None:
                sentences.append(f'"{remedy}" could not be used: {obstacle}.')
        if self._options.min_micro_batch_size > self.smallest_part:
            sentences.append(f"Lower min_micro_batch_size, which is {self._options.min_micro_batch_size}.")
        return sentences

    def state_dict(self) -> dict[str, Any]:
        """`fits` and `fails` list [samples in a part, elements in a sample, checkpointed blocks]."""
        bounds = self._sizer.bounds
        return {"bf16": self._bf16, "fits": [*map(list, bounds.fits)], "fails": [*map(list, bounds.fails)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        bounds = Bounds(tuple(MicroBatchSize(*entry) for entry in state["fits"]))
        for failure in (MicroBatchSize(*entry) for entry in state["fails"]):
            bounds = (bounds.allowing(failure, fitted=False) or bounds).with_failure(failure)
        # This may be a larger device, so the first probe comes early.
        self._sizer = Sizer(self._options.grow, bounds, waited=FIRST_GAP // 2)
        self._bf16 = bool(state["bf16"]) and "bf16" in self._options.remedies
        self._setbacks.clear()

    @contextmanager
    def _applied(self, plan: Plan) -> Iterator[None]:
        try:
            with self._checkpointer.applied(plan.blocks) if plan.blocks else _NOTHING:
                yield
        except Exception as error:
            if plan.bf16 and not isinstance(error, torch.OutOfMemoryError | CannotRecover):
                append_line(error, bf16.NOTE)
            raise

    def _order(self) -> tuple[str, ...]:
        """The allowed remedies: those that keep the result exact as listed, then the others."""
        split_rank = 0 if self.split_is_exact else 2 if self.split_is_forbidden else 1
        ranks = {"checkpointing": 0, "split": split_rank, "bf16": 1}
        return tuple(sorted(self._options.remedies, key=ranks.__getitem__))

    def _ladder(self, rows: int, order: tuple[str, ...]) -> Ladder:
        blocks = len(self._checkpointer.blocks) if self._training and "checkpointing" in order else 0
        return ladder_for(
            rows, self.smallest, self._options.micro_batch_size, blocks, order, self.refused_parts
        )

    def _fewest_parts(self, rows: int) -> int:
        return fewest_parts(rows, self.smallest, self._options.micro_batch_size, self.refused_parts)

    def _bf16_obstacle(self) -> str | None:
        return bf16.obstacle(self._model, self.device, self.mixed_precision)

    def _bf16_is_on(self) -> bool:
        """A resumed run may have moved to another device, or to mixed precision."""
        return self._bf16 and bf16.can_autocast(self.device, self.mixed_precision)

    def _bf16_is_next(self, load: BatchSize, plan: Plan) -> bool:
        """Whether this failed plan has used up the remedies that come before bf16."""
        order = self._order()
        if plan.bf16 or "bf16" not in order:
            return False
        last = self._ladder(load.rows or 1, order[: order.index("bf16")])[-1]
        return plan.sizes[0] <= last.size and plan.blocks >= last.blocks and self._bf16_obstacle() is None

    def _consult_readings(self, load: BatchSize, plan: Plan) -> None:
        if self._readings.thrashes(self.device) and self._can_split_further(load, plan):
            self._sizer.failed(_demand(load, plan))
            self._sizer.gap = WIDEST_GAP  # A probe would succeed, and thrash again.
        elif self._sizer.probe_is_due and self._readings.probe_is_pointless(self.device):
            self._sizer.waited = 0

    def _can_split_further(self, load: BatchSize, plan: Plan) -> bool:
        """Speed alone is no reason to change the result."""
        allowed = self.split_is_exact and "split" in self._options.remedies
        return (
            allowed and not plan.blocks and self._ladder(load.rows or 1, ("split",))[-1].size < plan.sizes[0]
        )


def _ends_with_split(ladder: Ladder) -> bool:
    return len(ladder) > 1 and ladder[-1].size < ladder[-2].size


def _width(load: BatchSize) -> int:
    return max(load.elements // (load.rows or 1), 1)


def _demand(load: BatchSize, plan: Plan) -> MicroBatchSize:
    return MicroBatchSize(plan.sizes[0], _width(load), plan.blocks)
