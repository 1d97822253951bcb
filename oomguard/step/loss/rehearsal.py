"""Run a few rows whole and in two pieces, to learn how the loss adds up and to check that it does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from oomguard.step.inventory import Inventory
from oomguard.step.loss.comparison import (
    FEW_KINKS,
    Take,
    Tolerance,
    differences,
    first_unequal,
    sample_of,
    tolerance_for,
)
from oomguard.step.loss.graph import LossGraph, Reading
from oomguard.step.loss.randomness import ConstantDraws
from oomguard.step.loss.recipe import Recipe, Weights
from oomguard.step.loss.weigher import Weigher, whole_loss
from oomguard.step.undo.gradients import Gradients
from oomguard.step.undo.random_state import RandomState
from oomguard.step.undo.snapshot import Snapshot

# Keeps small fp16 gradients from vanishing, and a few rows' from overflowing.
_FP16_LOSS_SCALE = 64.0
# Random numbers are constant in a rehearsal. One of these makes `rand() < 0.15` pick some targets.
_QUANTILES = (0.5, 0.01)
# How many sets of rows to try, while they have no targets to learn from.
_MAX_TAKES = 4

_COUPLED = (
    "the loss of a few samples is not made up of the losses of its pieces. Either it couples the samples "
    "of a batch, as a contrastive loss, a batch-wide Dice score or a statistic over the batch does, or "
    "`weighting` has not matched its denominator. Use a loss that is a sum or a mean over samples or "
    "tokens, or give `weighting` a function that returns the denominator."
)


@dataclass
class Stage:
    """What a rehearsal borrows from the batch that it interrupts."""

    read: Callable[[int, int], LossGraph]
    backward: Callable[[Tensor], None]
    # The weights that the user's own `weighting` gives these spans of rows, or None if it is "auto".
    given_weights: Callable[[Sequence[tuple[int, int]]], Weights | None]
    on_any_rank: Callable[[bool], bool]
    snapshot: Snapshot
    gradients: Gradients
    inventory: Inventory
    device: torch.device


class _Scene(NamedTuple):
    first: int
    second: int
    # Without a backward pass no activations are kept, so more rows fit than training can take.
    with_backward: bool


class Rehearsal:
    """Has a few ever smaller scenes to try, because a rehearsal can run out of memory too."""

    def __init__(self, rows: int, start: int, part_size: int, smallest: int) -> None:
        # Uneven pieces tell a mean of means from a mean.
        least = max(smallest, 2)
        shapes = dict.fromkeys([(least, least + 1), (smallest, smallest + 1), (smallest, smallest)])
        possible = [shape for shape in shapes if sum(shape) <= rows]
        self._scenes = [_Scene(*shape, True) for shape in possible if sum(shape) <= part_size]
        self._scenes += [_Scene(*shape, False) for shape in possible[-2:]]
        self._rows, self._start = rows, start
        self._takes = 0
        self.wants_other_rows = False

    @property
    def possible(self) -> bool:
        return bool(self._scenes)

    def scale_down(self) -> None:
        del self._scenes[0]

    def run(self, stage: Stage, weigher: Weigher) -> None:
        scene = self._scenes[0]
        start = min(self._start, self._rows - scene.first - scene.second)
        middle, stop = start + scene.first, start + scene.first + scene.second
        draws = ConstantDraws(_QUANTILES[self._takes % len(_QUANTILES)])
        with draws, nullcontext() if scene.with_backward else _activations_dropped():
            player = _Player(stage, draws, scene.with_backward)
            reading, whole = player.whole(start, stop)
            recipe, pieces = player.in_pieces(reading, [(start, middle), (middle, stop)])
            if recipe is not None:
                weigher.learn(recipe)
            if not stage.inventory.training_batch_norms():  # Already known to couple the samples.
                player.judge(weigher, whole, pieces, lambda: player.whole(start, stop, redraw=True)[1])
        learned_nothing = reading.is_empty or (recipe is not None and all(r.presumed for r in recipe.rules))
        self.wants_other_rows = stage.on_any_rank(learned_nothing) and self._takes + 1 < _MAX_TAKES
        self._takes, self._start = self._takes + 1, stop % self._rows


class _Player:
    def __init__(self, stage: Stage, draws: ConstantDraws, with_backward: bool) -> None:
        self._stage, self._draws, self._with_backward = stage, draws, with_backward
        self._loss_scale: float | None = None
        self._is_curved = False

    def whole(self, start: int, stop: int, redraw: bool = False) -> tuple[Reading, Take]:
        random_state = RandomState(self._stage.device)
        self._stage.snapshot.restore()
        if redraw:
            random_state.restore()
        graph = self._stage.read(start, stop)
        return graph.reading, self._take([graph], Weights.plain([1.0]))

    def in_pieces(self, whole: Reading, spans: Sequence[tuple[int, int]]) -> tuple[Recipe | None, Take]:
        self._stage.snapshot.restore()
        random_state, graphs = RandomState(self._stage.device), []
        for span in spans:
            random_state.restore()  # A number that Python or NumPy draws for the batch is the same in each.
            graphs.append(self._stage.read(*span))
        self._is_curved = any(
            term.curved and term.coefficient and term.result != other.result
            for term, other in zip(whole.terms, graphs[0].reading.terms, strict=False)
        )
        if (given := self._stage.given_weights(spans)) is not None:
            return None, self._take(graphs, given)
        readings = [graph.reading for graph in graphs]
        recipe = Recipe.inferred(whole, readings, 10 * self._tolerance().loss)
        return recipe, self._take(graphs, recipe.weights(readings))

    def judge(self, weigher: Weigher, whole: Take, pieces: Take, again: Callable[[], Take]) -> None:
        tolerance = self._tolerance()
        loss, gradient = differences(whole, pieces)
        telling = math.isfinite(loss + gradient) and (whole.loss != 0 or any(map(any, whole.gradients)))
        if self._with_backward:
            no_flip = loss > tolerance.loss or self._draws.kinks < FEW_KINKS
            unequal = gradient > (tolerance.gradient if no_flip else tolerance.gradient_alone)
        else:
            unequal = loss > 10 * tolerance.loss
        unequal |= self._is_curved  # Rows that are much alike would hide it under rounding.
        buffer = first_unequal(whole.buffers, pieces.buffers, 10 * tolerance.gradient)
        if self._stage.on_any_rank(buffer is not None or (telling and unequal)):
            # A step that differs from itself as much has randomness of its own, and proves nothing.
            repeat = again()
            noise = differences(whole, repeat)
            noisy = self._draws.still_random or noise[0] > loss / 100 or noise[1] > gradient / 100
            if (
                buffer is not None
                and first_unequal(whole.buffers, repeat.buffers, tolerance.gradient) is None
            ):
                weigher.coupling = (
                    f"the step updates the buffer {buffer}, which ends up otherwise when each micro-batch "
                    "updates it in turn. Update it outside the step."
                )
            elif self._is_curved or (telling and unequal and not noisy):
                weigher.coupling = _COUPLED
            telling = telling and not (unequal and noisy)
        weigher.verified |= telling

    def _take(self, graphs: Sequence[LossGraph], weights: Weights) -> Take:
        stage = self._stage
        if self._loss_scale is None:
            self._loss_scale = _FP16_LOSS_SCALE if torch.float16 in self._draws.dtypes else 1.0
        if self._with_backward:
            with ExitStack() as stack:
                pairs = zip(graphs, weights.of_parts, strict=True)
                tops = [stack.enter_context(g.weighted(w)).sum() for g, w in pairs if g.top.requires_grad]
                if tops:
                    stage.backward(torch.stack(tops).sum() * self._loss_scale)
        gradients = [[] if p.grad is None else sample_of(p.grad) for p in stage.gradients.parameters]
        stage.gradients.drop()
        buffers = stage.snapshot.buffers.current() if stage.snapshot.buffers else []
        names = {id(buffer): f"`{name}`" for name, buffer in stage.inventory.model.named_buffers()}
        loss = whole_loss([graph.reading for graph in graphs], weights)
        return Take(loss, gradients, [(names.get(id(buffer), ""), sample_of(buffer)) for buffer in buffers])

    def _tolerance(self) -> Tolerance:
        return tolerance_for(self._draws.dtypes, self._stage.device)


@contextmanager
def _activations_dropped() -> Iterator[None]:
    def pack(tensor: Tensor) -> Tensor:
        # Counts and targets stay, since the denominators are read from them.
        needed = tensor.numel() <= 1 or not (tensor.is_floating_point() and tensor.ndim > 1)
        return tensor.detach() if needed else tensor.new_empty(0)

    hooks: AbstractContextManager[None] = torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept)
    with hooks:
        yield
