"""Name what grows in host memory, Python's own objects included."""

from __future__ import annotations

import torch
from torch import nn

from oomguard.memory.scale import Scale, weigh_holders
from oomguard.memory.trend import Trends


class Growth:
    """The caller chooses when to sample."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._trends = Trends()
        self._step = 0

    def sample(self, step: int) -> None:
        self._step = step
        self._trends.add(weigh_holders(self._model, Scale(torch.device("cpu"), python_objects=True)), step)

    def fastest(self) -> tuple[str, float] | None:
        """The name of what grows fastest, and its bytes a step."""
        rates = [(name, trend.rate) for name, trend in self._trends.steady(self._step).items()]
        return max(rates, key=lambda named: named[1], default=None)
