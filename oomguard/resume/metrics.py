"""Finds a run's torchmetrics objects, and saves and restores their states, which checkpoints leave out."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from oomguard.introspection.objects import TORCHS_ATTRIBUTES, is_metric, is_users
from oomguard.memory.sizes import locals_of
from oomguard.resume.copies import Allocator, Copies, Layout
from oomguard.resume.randomness import is_loadable

_MAX_NESTING = 3
_MAX_ITEMS = 256  # A longer container holds data, and not metrics.


def find_metrics(owners: Mapping[str, object]) -> dict[str, Any]:
    """The metrics in these objects, each under a name that it has in every start of the job."""
    found: dict[int, tuple[str, Any]] = {}
    for name, owner in owners.items() if "torchmetrics" in sys.modules else ():
        with suppress(Exception):  # These are the user's objects, which must not end a healthy run.
            for path, metric in _metrics_in(name, owner, _MAX_NESTING, is_owner=True):
                found.setdefault(id(metric), (path, metric))
    return dict(found.values())


def users_variables() -> dict[str, object]:
    """The variables of the user's functions that are running, and of their modules."""
    variables: dict[str, object] = {}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            variables |= frame.f_globals | locals_of(frame)  # The outermost one counts.
    return {f"`{name}`": variables[name] for name in sorted(variables) if not name.startswith("_")}


def _metrics_in(path: str, value: Any, nesting: int, is_owner: bool = False) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    held: Any = ()
    if issubclass(kind, nn.Module):
        yield from (named for named in value.named_modules(prefix=path) if is_metric(named[1]))
        held = [(name, vars(value)[name]) for name in sorted(vars(value).keys() - TORCHS_ATTRIBUTES)]
    elif issubclass(kind, dict | list | tuple):
        held = (
            () if len(value) > _MAX_ITEMS else value.items() if isinstance(value, dict) else enumerate(value)
        )
    elif is_owner and not issubclass(kind, type | type(sys)):
        held = getattr(value, "__dict__", {}).items()
    for name, item in list(held) if nesting else ():
        yield from _metrics_in(f"{path}.{name}", item, nesting - 1)


class MetricStates:
    """The states that the metrics have now. A list only grows, so its length is enough."""

    def __init__(self, metrics: Mapping[str, Any], spare: MetricStates | None, allocate: Allocator) -> None:
        self._metrics = {name: metric for name, metric in metrics.items() if metric._update_count}
        self._counts = [metric._update_count for metric in self._metrics.values()]
        self._lengths: dict[tuple[str, str], int] = {}
        tensors = {}
        for name, metric in self._metrics.items():
            for key in metric._defaults:
                if isinstance(state := getattr(metric, key), Tensor):
                    tensors[name, key] = state
                else:
                    self._lengths[name, key] = len(state)
        self._keys, values = list(tensors), list(tensors.values())
        self.copies: Copies = Copies(values, Layout(values), spare.copies if spare else None, allocate)

    def as_data(self, left_out: Any = ()) -> dict[str, Any]:
        """`left_out` holds the ids of metrics that are about to be reset."""
        states: dict[tuple[str, str], Any] = dict(zip(self._keys, self.copies.values(), strict=True))
        for (name, key), length in self._lengths.items():
            items = getattr(self._metrics[name], key)[:length]
            if all(type(item) is Tensor for item in items) or is_loadable(items):
                states[name, key] = items
        return {
            name: {"updates": count, "states": {key: states[name, key] for key in metric._defaults}}
            for (name, metric), count in zip(self._metrics.items(), self._counts, strict=True)
            if id(metric) not in left_out and all((name, key) in states for key in metric._defaults)
        }


def restore_metrics(metrics: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """A metric that is not saved had had no update. One that has other states now is another metric."""
    for name, metric in metrics.items():
        metric.reset()
        states = saved[name]["states"] if name in saved else {}
        if states.keys() == metric._defaults.keys() and name in saved:
            in_lists = "cpu" if metric.compute_on_cpu else metric.device
            for key, state in states.items():
                is_list = isinstance(state, list)
                setattr(
                    metric,
                    key,
                    [_on(in_lists, one) for one in state] if is_list else _on(metric.device, state),
                )
            metric._update_count = saved[name]["updates"]


def _on(device: Any, value: Any) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
