"""Restore the torchmetrics objects that a failed attempt updated."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from oomguard.introspection.optional import is_metric
from oomguard.introspection.sources import within_reach_of

# Bounds on the search for metrics outside the model. Larger containers hold data.
_MAX_DEPTH = 5
_MAX_ITEMS = 200
_MAX_OBJECTS = 2000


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


def metrics_used_by(function: object) -> list[Any]:
    """The metrics that a step can reach through its closure, its globals and its `self`."""
    if "torchmetrics" not in sys.modules:
        return []
    found, level = [], [function]
    seen: set[int] = set()
    for _ in range(_MAX_DEPTH):
        deeper: list[object] = []
        for thing in level:
            if id(thing) not in seen and len(seen) < _MAX_OBJECTS:
                seen.add(id(thing))
                deeper.extend(_referents(thing))
                if is_metric(thing):
                    found.append(thing)
        level = deeper
    return found


def _referents(thing: object) -> Iterable[object]:
    if isinstance(thing, FunctionType | MethodType | functools.partial):
        return within_reach_of(thing)
    if isinstance(thing, list | tuple | dict):
        items = thing.values() if isinstance(thing, dict) else thing
        return list(items) if len(items) <= _MAX_ITEMS else ()
    package = type(thing).__module__.partition(".")[0]
    if isinstance(thing, nn.Module):
        own = (value for name, value in vars(thing).items() if not name.startswith("_"))
        return *filter(is_metric, thing.modules()), *(() if package == "torch" else own)
    if package in ("builtins", "torch", "oomguard") or isinstance(thing, type):
        return ()
    return list(getattr(thing, "__dict__", {}).values())[:_MAX_ITEMS]
