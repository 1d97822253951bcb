"""Run a few rows whole and in two pieces, to learn how the loss adds up and to check that it does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from oomguard.step.loss.draws import ConstantDraws
from oomguard.step.loss.player import Player, Stage
from oomguard.step.loss.weigher import Weigher

# Random numbers are constant in a rehearsal. One of these makes `rand() < 0.15` pick some targets.
_QUANTILES = (0.5, 0.01)
# How many sets of rows to try, while they have no targets to learn from.
_MAX_TAKES = 4
# The most rows of a second take, for a term that a few rows leave at 0, such as one over pairs.
_MANY_ROWS = 32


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
        shapes = [(least, least + 1), (least, least), (smallest, smallest + 1), (smallest, smallest)]
        possible = [shape for shape in dict.fromkeys(shapes) if sum(shape) <= rows]
        self._scenes = [_Scene(*shape, True) for shape in possible if sum(shape) <= part_size]
        self._scenes += [_Scene(*shape, False) for shape in possible]
        many = min(part_size, _MANY_ROWS)
        self._large = [_Scene(many // 3, many - many // 3, True)] if many // 3 > least else []
        self._rows, self._start = rows, start
        self._takes = 0
        self._asked_again = False
        self.goes_on = False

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
            player = Player(stage, draws, scene.with_backward)
            reading, whole = player.whole(start, stop)
            weigher.carries(player.carried_state(start, stop))
            recipe, pieces = player.in_pieces(reading, [(start, middle), (middle, stop)])
            weigher.pairs_rows = draws.permuted >= {scene.first, scene.second, stop - start}
            if recipe is not None:
                weigher.learn(recipe)
            may_ask_again = not self._asked_again and self._takes + 1 < _MAX_TAKES
            asks_again = may_ask_again and stage.on_any_rank(player.may_be_rounding(whole, pieces))
            self._asked_again |= asks_again  # Other rows will tell.
            # BatchNorm is already known to couple the samples.
            if not asks_again and stage.inventory.training_batch_norm() is None:
                player.judge(weigher, whole, pieces, lambda: player.whole(start, stop, redraw=True)[1])
        presumed = [] if recipe is None else [rule.presumed for rule in recipe.rules]
        weigher.verified &= not any(presumed)
        learned_nothing = reading.is_empty or (any(presumed) and all(presumed))
        # A standard deviation over one row, say. Pieces of another size may do better.
        broke = math.isfinite(whole.loss) and not math.isfinite(pieces.loss)
        if stage.on_any_rank(broke):
            self.scale_down()
            self.goes_on = self.possible
            return
        retry = asks_again or learned_nothing or (any(presumed) and not self._takes)
        self.goes_on = stage.on_any_rank(retry) and self._takes + 1 < _MAX_TAKES
        self._takes, self._start = self._takes + 1, stop % self._rows
        self._scenes, self._large = self._large + self._scenes, []


@contextmanager
def _activations_dropped() -> Iterator[None]:
    def pack(tensor: Tensor) -> Tensor:
        # Counts and targets stay, since the denominators are read from them.
        needed = tensor.numel() <= 1 or not (tensor.is_floating_point() and tensor.ndim > 1)
        return tensor.detach() if needed else tensor.new_empty(0)

    hooks: AbstractContextManager[None] = torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept)
    with hooks:
        yield
