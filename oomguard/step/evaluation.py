"""A batch that is run for its outputs."""

from __future__ import annotations

from typing import Any

import torch

from oomguard.batches import CannotSplit, join, tensors
from oomguard.errors import Restart
from oomguard.step.loss.comparison import distance, sample_of, tolerance_for
from oomguard.step.loss.draws import ConstantDraws
from oomguard.step.loss.graph import uncompiled
from oomguard.step.loss.weigher import CARRIES_STATE
from oomguard.step.work import Outcome, Work


class Evaluation(Work):
    training = False

    def _run_whole(self) -> Outcome:
        return Outcome(self._forward(self._whole()), [self.batch.rows or 1])

    def _run_parts(self) -> Outcome:
        if self._may_be_time_major():
            self._check_rows_are_samples()
        outputs = []
        for span in self._spans():
            outputs.append(self._forward_rows(*span))
            if not self.habits.weigher.rehearsed:
                self._check_calls_are_independent(*span)
        return Outcome(self._join(outputs), self._sizes())

    def _check_calls_are_independent(self, start: int, stop: int) -> None:
        """After the first part ever. Most of what a step leaves in the model is never read again."""
        assert self._snapshot is not None
        kept = self._snapshot.attributes.replaced_with_rows(stop - start)
        if not self.setting.ranks.any(bool(kept)):
            self.habits.weigher.rehearsed = True
            return
        self.take_back()
        with uncompiled(), ConstantDraws(0.5) as draws:
            first = self._forward_rows(start, stop)
            self._snapshot.random.restore()
            second = self._forward_rows(start, stop)
        if self.setting.ranks.any(not draws.still_random and self._differ(first, second, draws)):
            self.habits.weigher.coupling = CARRIES_STATE.format(kept[0] if kept else "the model")
        self.habits.weigher.rehearsed = True
        raise Restart

    def _differ(self, first: Any, second: Any, draws: ConstantDraws) -> bool:
        tolerance = tolerance_for(draws.dtypes, self.device).gradient
        return any(
            _distance(*pair) > tolerance for pair in zip(tensors(first), tensors(second), strict=False)
        )

    def _may_be_time_major(self) -> bool:
        if self.habits.rows_are_samples or self.setting.options.batch_dim != 0 or self.setting.options.split:
            return False
        if any(vars(module).get("batch_first") is False for module in self.setting.inventory.modules):
            return self.setting.inventory.training_batch_norm() is None
        self.habits.rows_are_samples = True
        return False

    def _check_rows_are_samples(self) -> None:
        """Many such models transpose their input themselves, so only a trial can tell."""
        size = self.setting.ranks.least(self._sizes()[0])
        stop = min(max(size, 2), 4)
        with uncompiled(), ConstantDraws(0.5) as draws:
            whole = self._forward_rows(0, stop)
            pieces = [self._forward_rows(0, stop // 2), self._forward_rows(stop // 2, stop)]
        self.take_back()
        joined = join(pieces, [stop // 2, stop - stop // 2])
        if self._differ(whole, joined, draws):
            raise CannotSplit(
                "The rows of this batch affect each other's outputs, and the model has a layer with "
                "batch_first=False, so the first dimension may be time. Set `batch_dim=1`, or `split=`."
            )
        self.habits.rows_are_samples = True


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.ndim == 0 or first.shape != second.shape or not first.is_floating_point():
        return 0.0  # Scalars are means over a part, and need not add up.
    return distance([sample_of(first.contiguous())], [sample_of(second.contiguous())])
