"""Find and save what a step uses outside the model: its owner, metrics, generators and learning rates."""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.backoff import Backoff
from oomguard.caveats import Caveat
from oomguard.introspection.devices import gpus_in_use
from oomguard.introspection.generators import Handle, handle_of, python_generators, torch_generators
from oomguard.introspection.objects import PLAIN_TYPES, is_metric, within_reach_of
from oomguard.rollback.objects import is_helper

# Bounds on the search through a step's closure. A larger container is taken to hold data.
_MAX_DEPTH, _MAX_ITEMS, _MAX_OBJECTS = 5, 200, 2000


class RandomState:
    """The global RNG states at one moment, and those of `others`, which are a step's own generators."""

    def __init__(self, devices: Sequence[torch.device], others: Sequence[Handle] = ()) -> None:
        self.devices = devices
        # The step may also draw on a GPU that holds none of the model's parameters, such as a teacher's.
        self._torch = [(one, one.get()) for one in torch_generators(*devices, *gpus_in_use()).values()]
        self._python = [(one, one.get()) for one in (*python_generators().values(), *others)]

    def python_has_drawn(self) -> bool:
        """Whether a generator of Python's or NumPy's has been used since this state was saved."""
        # Pickled, because NumPy's state holds an array.
        states = ((handle, state) for handle, state in self._python if not isinstance(state, torch.Generator))
        return any(pickle.dumps(state) != pickle.dumps(handle.get()) for handle, state in states)

    def forget(self, torchs_too: bool) -> None:
        """Make `restore` leave every generator alone except torch's global ones, or those too."""
        self._python, self._torch = [], [] if torchs_too else self._torch

    def restore(self) -> None:
        for handle, state in (*self._torch, *self._python):
            handle.set(state)


class MetricState:
    """The state of one torchmetrics object, which a failed attempt may have updated."""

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

    def lists(self) -> list[tuple[Any, list[Any]]]:
        """Each list state and its saved copy, with the metric."""
        names = [name for name, saved in self._states.items() if isinstance(saved, list)]
        return [(self._metric, kept[name]) for name in names for kept in (self._attributes, self._states)]


def _copy(state: Tensor | list[Any]) -> Any:
    return state.detach().clone() if isinstance(state, Tensor) else list(state)


MOVED_TWICE = Caveat(
    "state_not_restored",
    "The step changes the learning rate each time it is called, and has been called again for one batch.",
    "Step the scheduler outside the step, or compute the rate from the loop's own count.",
)


class LearningRates:
    """Notices a step that changes a learning rate each time it is called, which cannot be rolled back."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._rates = self._read()
        self._changes = 0

    def observe(self) -> None:
        """Call between any two calls of the step."""
        before, self._rates = self._rates, self._read()
        self._changes += before != self._rates

    def have_moved_twice(self) -> bool:
        """Setting a rate is harmless, as long as a second call for the same batch sets the same value."""
        if self._changes:
            self.observe()
        return self._changes > 1

    def _read(self) -> list[float]:
        return [rate for group in self._groups if isinstance(rate := group.get("lr"), float)]


class Outside(NamedTuple):
    """The object that owns a step, and the metrics and generators that the step can reach."""

    owner: object
    metrics: list[Any]
    generators: list[Handle]


class OutsideSearch:
    """Searches what one step function can reach. That is slow, so it runs rarely until it finds something."""

    def __init__(self) -> None:
        self._schedule = Backoff()
        self._has_found = False

    def run(self, function: object, metrics_in_model: list[Any]) -> Outside:
        if not self._schedule.due() and not self._has_found:
            return Outside(owner_of(function), metrics_in_model, [])
        found = filter(is_metric, _reached_from(function, _may_hold_a_metric))
        metrics = {id(metric): metric for metric in (*metrics_in_model, *found)}
        # Only in helpers: a loader's generator must not be restored, and the model's are attributes.
        generators = [*filter(None, map(handle_of, _reached_from(function, is_helper)))]
        self._has_found = bool(generators) or len(metrics) > len(metrics_in_model)
        return Outside(owner_of(function), [*metrics.values()], generators)


def owner_of(function: Any) -> object:
    """The `self` of a method, or of a lambda inside a method. A callable object is its own."""
    if isinstance(function, functools.partial):
        return owner_of(function.func)
    if isinstance(function, FunctionType):
        if "self" in (names := function.__code__.co_freevars):
            with suppress(ValueError):  # The variable has no value yet.
                return (function.__closure__ or ())[names.index("self")].cell_contents
        return None
    owner = getattr(function, "__self__", None) if inspect.isroutine(function) else function
    return None if isinstance(owner, type) or inspect.ismodule(owner) else owner


def _reached_from(function: object, enters: Callable[[Any], bool]) -> list[object]:
    """The objects that a function reaches through its closure, its globals and its `self`."""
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
        # Not a subclass's `values`, which in Transformers' registries imports hundreds of modules.
        items = dict.values(thing) if isinstance(thing, dict) else thing
        return list(items) if len(items) <= _MAX_ITEMS else ()
    if not enters(type(thing)):
        return ()
    if isinstance(thing, nn.Module):
        own = (value for name, value in list(vars(thing).items()) if not name.startswith("_"))
        return *filter(is_metric, thing.modules()), *own
    return list(getattr(thing, "__dict__", {}).values())[:_MAX_ITEMS]


def _may_hold_a_metric(kind: type) -> bool:
    is_closed = kind.__module__.partition(".")[0] in ("builtins", "torch", "oomguard")
    is_open = issubclass(kind, nn.Module) or not (is_closed or issubclass(kind, type))
    return is_open and "torchmetrics" in sys.modules
