"""Find what a step uses beside the model: the object that owns it, metrics, and random generators."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from oomguard.backoff import Backoff
from oomguard.introspection.generators import Handle, handle_of
from oomguard.introspection.objects import PLAIN_TYPES, is_metric
from oomguard.introspection.sources import within_reach_of
from oomguard.rollback.helpers import is_helper

# Bounds on the search. Larger containers hold data.
_MAX_DEPTH = 5
_MAX_ITEMS = 200
_MAX_OBJECTS = 2000


class Outside(NamedTuple):
    owner: object
    metrics: list[Any]
    generators: list[Handle]


class OutsideSearch:
    """For one step function. The search is dear, so while it finds nothing it is made only now and then."""

    def __init__(self) -> None:
        self._schedule = Backoff()
        self._has_found = False

    def run(self, function: object, metrics_in_model: list[Any]) -> Outside:
        if not self._schedule.due() and not self._has_found:
            return Outside(owner_of(function), metrics_in_model, [])
        found = filter(is_metric, _reached_from(function, _may_hold_a_metric))
        metrics = {id(metric): metric for metric in (*metrics_in_model, *found)}
        generators = [*filter(None, map(handle_of, _reached_from(function, _may_hold_a_generator)))]
        self._has_found = bool(generators) or len(metrics) > len(metrics_in_model)
        return Outside(owner_of(function), [*metrics.values()], generators)


def owner_of(function: Any) -> object:
    """The `self` of a method, or of a lambda inside a method. A callable object is its own."""
    if isinstance(function, functools.partial):
        return owner_of(function.func)
    if isinstance(function, FunctionType):
        names = function.__code__.co_freevars
        with suppress(ValueError):  # There is no such variable, or it has no value yet.
            return (function.__closure__ or ())[names.index("self")].cell_contents
        return None
    owner = getattr(function, "__self__", None) if inspect.isroutine(function) else function
    return None if isinstance(owner, type) or inspect.ismodule(owner) else owner


def _reached_from(function: object, enters: Callable[[Any], bool]) -> list[object]:
    """Through its closure, its globals and its `self`."""
    level, seen = [function], dict[int, object]()
    for _ in range(_MAX_DEPTH):
        new = {id(thing): thing for thing in level[: _MAX_OBJECTS - len(seen)] if id(thing) not in seen}
        seen |= new
        level = [inner for thing in new.values() for inner in _referents(thing, enters)]
        level = [thing for thing in level if type(thing) not in PLAIN_TYPES]
    return [*seen.values()]


def _referents(thing: object, enters: Callable[[Any], bool]) -> Iterable[object]:
    if isinstance(thing, FunctionType | MethodType | functools.partial):
        return within_reach_of(thing)
    if isinstance(thing, list | tuple | dict):
        items = thing.values() if isinstance(thing, dict) else thing
        return list(items) if len(items) <= _MAX_ITEMS else ()
    if not enters(type(thing)):
        return ()
    if isinstance(thing, nn.Module):
        own = (value for name, value in list(vars(thing).items()) if not name.startswith("_"))
        return *filter(is_metric, thing.modules()), *own
    return list(getattr(thing, "__dict__", {}).values())[:_MAX_ITEMS]


def _may_hold_a_metric(kind: type) -> bool:
    is_closed = kind.__module__.partition(".")[0] in ("builtins", "torch", "oomguard") or issubclass(
        kind, type
    )
    return "torchmetrics" in sys.modules and (issubclass(kind, nn.Module) or not is_closed)


def _may_hold_a_generator(kind: type) -> bool:
    """A loader's generator must not go back, and the model's are saved with its attributes."""
    return is_helper(kind)
