"""Restore the torchmetrics objects that a failed attempt updated."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class MetricState:
    def __init__(self, metric: Any) -> None:
        self._metric = metric
        # A failure inside `Metric.forward` leaves its flags switched and its state reset.
        self._attributes = dict(vars(metric))
        self._states = {name: _copy(getattr(metric, name)) for name in metric._defaults}

    def restore(self) -> None:
        vars(self._metric).update(self._attributes)
        # In place, because the metrics of a collection share their states.
        for name, saved in self._states.items():
            state = self._attributes[name]
            if isinstance(state, list):
                state[:] = saved
            elif state.shape == saved.shape:
                with torch.inference_mode(state.is_inference()), torch.no_grad():
                    state.copy_(saved)
            else:
                setattr(self._metric, name, saved.clone())


def _copy(state: Tensor | list[Any]) -> Any:
    return state.detach().clone() if isinstance(state, Tensor) else list(state)
