"""One take of a rehearsal: the same rows whole and in pieces, and the verdict on their difference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from oomguard.step.inventory import Inventory
from oomguard.step.loss.carried import CarriedState
from oomguard.step.loss.comparison import (
    FEW_KINKS,
    HALF,
    Take,
    Tolerance,
    differences,
    first_unequal,
    samples_of,
    tolerance_for,
)
from oomguard.step.loss.draws import ConstantDraws
from oomguard.step.loss.graph import LossGraph, Reading
from oomguard.step.loss.recipe import Recipe, Weights
from oomguard.step.loss.weigher import Weigher, whole_loss
from oomguard.step.undo.gradients import Gradients
from oomguard.step.undo.random_state import RandomState
from oomguard.step.undo.snapshot import Snapshot

# Keeps small fp16 gradients from vanishing, and a few rows' from overflowing.
_FP16_LOSS_SCALE = 64.0
# A term that is this far off is coupled in any precision.
_GROSS_MISFIT = 0.1

_COUPLED = (
    "the loss of a few samples is not made up of the losses of its pieces ({}). Either it couples the "
    "samples of a batch, as a contrastive loss, a batch-wide Dice score or a statistic over the batch does, "
    "or `weighting` has not matched its denominator. Use a loss that is a sum or a mean over samples or "
    "tokens, or give `weighting` a function that returns the denominator."
)
_UPDATES_BUFFER = (
    "the step updates the buffer {}, which ends up otherwise when each micro-batch updates it in turn. "
    "Update it outside the step."
)
_KEEPS_COUNT = (
    "the step gives another result each time it is called, and changes `{}`, as each micro-batch will anew. "
    "Take such a count from the loop, as `self.global_step` is."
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
    devices: Sequence[torch.device]


class Player:
    def __init__(self, stage: Stage, draws: ConstantDraws, with_backward: bool) -> None:
        self._stage, self._draws, self._with_backward = stage, draws, with_backward
        self._loss_scale: float | None = None
        self._is_coupled = False
        self._misfit = 0.0

    def whole(self, start: int, stop: int, redraw: bool = False) -> tuple[Reading, Take]:
        random_state = RandomState(self._stage.devices)
        self._stage.snapshot.restore()
        if redraw:
            random_state.restore()
        graph = self._stage.read(start, stop)
        return graph.reading, self._take([graph], Weights.plain([1.0]))

    def in_pieces(self, whole: Reading, spans: Sequence[tuple[int, int]]) -> tuple[Recipe | None, Take]:
        self._stage.snapshot.restore()
        random_state, graphs = RandomState(self._stage.devices), []
        for span in spans:
            random_state.restore()  # A number that Python or NumPy draws for the batch is the same in each.
            graphs.append(self._stage.read(*span))
        # Plain from the graph, even where rows that are much alike hide it under rounding.
        self._is_coupled = any(
            term.curved and term.coefficient and term.result != other.result
            for term, other in zip(whole.terms, graphs[0].reading.terms, strict=False)
        )
        if (given := self._stage.given_weights(spans)) is not None:
            return None, self._take(graphs, given)
        readings = [graph.reading for graph in graphs]
        recipe = Recipe.inferred(whole, readings, min(10 * self._tolerance().loss, _GROSS_MISFIT / 5))
        self._misfit = recipe.misfit(whole, readings)
        return recipe, self._take(graphs, recipe.weights(readings))

    def carried_state(self, start: int, stop: int) -> set[str]:
        """Call right after `whole`. The same rows again, since a model may start afresh for other sizes."""
        watch = CarriedState(self._stage.snapshot.attributes, stop - start)
        if self._stage.on_any_rank(bool(watch.suspects)):
            with watch.watching():
                self._stage.read(start, stop)
        return watch.found(stop - start)

    def may_be_rounding(self, whole: Take, pieces: Take) -> bool:
        """Whether only the gradients differ, in half precision.

        A GPU picks its order of summation by the shapes, and on a few rows that can move them this much.
        """
        loss, gradient = differences(whole, pieces)
        is_plain_to_see = self._is_coupled or self._misfit > _GROSS_MISFIT or loss > HALF.loss
        return self._tolerance() is HALF and not is_plain_to_see and self._differs(loss, gradient)

    def judge(self, weigher: Weigher, whole: Take, pieces: Take, again: Callable[[], Take]) -> None:
        tolerance = self._tolerance()
        loss, gradient = differences(whole, pieces)
        telling = math.isfinite(loss + gradient) and (whole.loss != 0 or any(map(any, whole.gradients)))
        unequal = telling and self._differs(loss, gradient)
        buffer = first_unequal(whole.buffers, pieces.buffers, 10 * tolerance.gradient)
        if self._stage.on_any_rank(unequal or buffer is not None):
            # A step that differs from itself as much has randomness of its own, and proves nothing.
            before, repeat = RandomState(self._stage.devices), again()
            random = self._draws.still_random or before.host_has_drawn()
            noise = differences(whole, repeat)
            noisy = self._draws.still_random or noise[0] > loss / 100 or noise[1] > gradient / 100
            kept = sorted(self._stage.snapshot.attributes.numbers_on_the_model())
            if buffer and first_unequal(whole.buffers, repeat.buffers, tolerance.gradient) is None:
                weigher.coupling = _UPDATES_BUFFER.format(buffer)
            elif self._is_coupled or (unequal and not noisy):
                weigher.coupling = weigher.coupling or _COUPLED.format(self._size_of(loss, gradient))
            elif unequal and kept and not random:
                weigher.coupling = _KEEPS_COUNT.format(kept[0])
            telling = telling and not (unequal and noisy)
        weigher.verified |= telling

    def _size_of(self, loss: float, gradient: float) -> str:
        gradients = f", and the gradients by {_percent(gradient)}" if self._with_backward else ""
        return f"the loss differs by {_percent(loss)}{gradients}"

    def _differs(self, loss: float, gradient: float) -> bool:
        tolerance = self._tolerance()
        if self._is_coupled or self._misfit > _GROSS_MISFIT:
            return True
        if not self._with_backward:
            return loss > 10 * tolerance.loss
        no_flip = loss > tolerance.loss or self._draws.kinks < FEW_KINKS
        return gradient > (tolerance.gradient if no_flip else tolerance.gradient_alone)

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
        gradients = samples_of(parameter.grad for parameter in stage.gradients.parameters)
        stage.gradients.drop()
        buffers = stage.snapshot.buffers.current() if stage.snapshot.buffers else []
        names = {id(buffer): f"`{name}`" for name, buffer in stage.inventory.model.named_buffers()}
        loss = whole_loss([graph.reading for graph in graphs], weights)
        named = zip((names.get(id(buffer), "") for buffer in buffers), samples_of(buffers), strict=True)
        return Take(loss, gradients, list(named))

    def _tolerance(self) -> Tolerance:
        return tolerance_for(self._draws, self._stage.devices[0])


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
