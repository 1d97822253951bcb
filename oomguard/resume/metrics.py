"""This module finds a run's torchmetrics objects, and saves and restores their states."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor, nn

from oomguard.objects import TORCHS_ATTRIBUTES, is_instance, is_metric, is_users, locals_of
from oomguard.resume.buffers import Copies, TensorGroups
from oomguard.resume.counters import placed_on
from oomguard.resume.formats import is_loadable
from oomguard.snapshot.values import OnOOM

_MAX_NESTING = 3  # Of the containers in which metrics are looked for.
_MAX_ITEMS = 256  # A longer container holds data, and not metrics.
_NUMBERS = (int, float, bool)


def find_metrics(owners: Mapping[str, object]) -> dict[str, Any]:
    """Return the metrics and trackers in these objects, under names that are the same in every start."""
    found: dict[int, tuple[str, Any]] = {}
    for name, owner in owners.items() if "torchmetrics" in sys.modules else ():
        with suppress(Exception):  # These are the user's objects, which must not end a healthy run.
            for path, metric in _metrics_in(name, owner):
                found.setdefault(id(metric), (path, metric))
    return dict(found.values())


def users_variables() -> dict[str, object]:
    """Return the variables of the user's functions that are running, and of their modules."""
    variables: dict[str, object] = {}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            variables |= frame.f_globals | locals_of(frame)  # The outermost one counts.
    return {f"`{name}`": variables[name] for name in sorted(variables) if not name.startswith("_")}


def _metrics_in(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    held: Any = ()
    if issubclass(kind, nn.Module):
        yield from _metrics_among(path, value)
        held = [(name, vars(value)[name]) for name in sorted(vars(value).keys() - TORCHS_ATTRIBUTES)]
    elif issubclass(kind, dict | list | tuple):
        if len(value) <= _MAX_ITEMS:
            held = value.items() if isinstance(value, dict) else enumerate(value)
    elif depth == 0 and not issubclass(kind, type | type(sys)):
        held = getattr(value, "__dict__", {}).items()
    for name, item in list(held) if depth < _MAX_NESTING else ():
        yield from _metrics_in(f"{path}.{name}", item, depth + 1)


def _metrics_among(path: str, module: nn.Module) -> list[tuple[str, Any]]:
    modules = module.named_modules(prefix=path)
    return [(name, one) for name, one in modules if is_metric(one) or _is_tracker(one)]


def _is_tracker(value: object) -> bool:
    """A tracker is no metric itself, but a list that gains a copy of one at each `increment`."""
    return is_instance(value, "torchmetrics", "MetricTracker")


def _with_tracked(metrics: Mapping[str, Any]) -> dict[str, Any]:
    trackers = ((name, one) for name, one in metrics.items() if _is_tracker(one))
    return {**metrics, **{path: one for named in trackers for path, one in _metrics_among(*named)}}


@cache
def _option_names(kind: type) -> frozenset[str]:
    """Return the attributes that every metric has, and those that are named after its arguments."""
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in kind.__mro__)
    names = [name for code in filter(None, codes) for name in inspect.getargs(code).args]
    return frozenset({*vars(sys.modules["torchmetrics"].CatMetric()), *names, *(f"_{one}" for one in names)})


def _undeclared(metric: Any) -> dict[str, Any]:
    """Return the numbers and tensors beside its declared states, such as `MinMaxMetric`'s extremes."""
    kind: type = type(metric)
    held = vars(metric)
    keys = held.keys() - _option_names(kind) - getattr(metric, "_defaults", {}).keys()
    return {key: held[key] for key in sorted(keys) if type(held[key]) in (*_NUMBERS, Tensor)}


class MetricStates:
    """These are the states that some metrics have now. A list only grows, so its length is enough.

    A framework's checkpoint leaves them out, so that an epoch's metrics would begin anew.
    """

    def __init__(self, metrics: Mapping[str, Any], on_oom: OnOOM) -> None:
        self._metrics = _with_tracked(metrics)
        self._counts: dict[str, int] = {}
        self._lengths: dict[tuple[str, str], int] = {}
        self._numbers: dict[tuple[str, str], Any] = {}
        tensors = {}
        for name, metric in self._metrics.items():
            held = _undeclared(metric)
            is_wrapper = is_instance(metric, "torchmetrics.wrappers.abstract", "WrapperMetric")
            if _is_tracker(metric):
                self._counts[name] = metric.n_steps
            elif metric._update_count or is_wrapper:  # A wrapper does not count its updates.
                self._counts[name] = metric._update_count
                held |= {key: getattr(metric, key) for key in metric._defaults}
            for key, state in held.items():
                if isinstance(state, Tensor):
                    tensors[name, key] = state
                elif type(state) in _NUMBERS:
                    self._numbers[name, key] = state
                else:
                    self._lengths[name, key] = len(state)
        self._keys, self.copies = list(tensors), Copies(TensorGroups(list(tensors.values())), on_oom)

    def as_data(self, spent: Collection[int] = ()) -> dict[str, Any]:
        """`spent` holds the ids of metrics that are about to be reset."""
        values = self._numbers | {
            self._keys[index]: one for index, one in sorted(self.copies.values().items())
        }
        for (name, key), length in self._lengths.items():
            items = getattr(self._metrics[name], key)[:length]
            if all(type(item) is Tensor for item in items) or is_loadable(items):
                values[name, key] = items
        data: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            own = {key: value for (owner, key), value in values.items() if owner == name}
            declared, is_spent = getattr(metric, "_defaults", ()), id(metric) in spent
            if own or is_spent:
                data[name] = {
                    "updates": self._counts.get(name, 0),
                    "states": {key: own[key] for key in own if key in declared and not is_spent},
                    "others": {key: own[key] for key in own if key not in declared},
                    "is_spent": is_spent,
                }
        return data


def restore_metrics(metrics: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """A metric that is not saved had had no update. One that has other states now is another metric."""
    for name in filter(saved.__contains__, metrics):
        if _is_tracker(tracker := metrics[name]):
            while tracker.n_steps < saved[name]["updates"]:
                tracker.increment()
            while tracker.n_steps > saved[name]["updates"]:
                delattr(tracker, str(tracker.n_steps))  # `del` would rename the metric that it copies.
    metrics = _with_tracked(metrics)
    for metric in filter(is_metric, metrics.values()):  # First, since a wrapper resets what it wraps.
        metric.reset()
    known = [(metric, saved[name]) for name, metric in metrics.items() if name in saved]
    for metric, own in known:
        if own["states"]:
            if own["states"].keys() != getattr(metric, "_defaults", {}).keys():
                continue
            _set_states(metric, own["states"])
            metric._update_count = own["updates"]
        for key, value in own.get("others", {}).items():
            like = now if isinstance(now := vars(metric).get(key), Tensor) else metric
            setattr(metric, key, placed_on(getattr(like, "device", "cpu"), value))
    for metric, own in known:
        if own.get("is_spent"):  # What it wraps is reset with it, and some of its own outlasts that.
            metric.reset()


def _set_states(metric: Any, states: Mapping[str, Any]) -> None:
    in_lists = "cpu" if metric.compute_on_cpu else metric.device
    for key, state in states.items():
        is_list = isinstance(state, list)
        setattr(
            metric,
            key,
            [placed_on(in_lists, one) for one in state] if is_list else placed_on(metric.device, state),
        )
