"""A run goes on from one kind of point: the start of the open accumulation window.

The weights have not changed since then, so a later checkpoint needs only what was noted there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, compress
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.errors import CannotRecover
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.objects import TORCHS_ATTRIBUTES
from oomguard.introspection.tensors import parameters_of
from oomguard.memory.host_tensors import has_same_values
from oomguard.resume.copies import Allocator, Copies, Layout, WeightsMark, worth_sampling
from oomguard.resume.metrics import MetricStates

# Other ranks may be a few steps ahead on their GPUs, and Lightning notes five in a row at an epoch's end.
_KEPT_FOR_OTHER_RANKS = 7
_values = methodcaller("values")
_NUMBERS = frozenset({int, float, bool})

NOT_BEGUN = "training had not begun"
_HALF_UPDATED = "the weights had been changed by a batch or a hook that did not finish"
_GRADIENTS = "the gradients that had been collected before the open window began are not saved."
_STALE = "a large buffer or metric state holds batches already that run again."


class Ending(IntEnum):
    """A place in the code at an epoch's end, in a loop that can run that code only from its beginning."""

    BEGINS = 0  # It is about to reset the metrics.
    GOES_ON = 1  # A run that stops here goes on from the beginning.
    IS_SAVED = 2  # The loop's own checkpoint goes on from here, but no later one does.


@dataclass
class Position:
    """A framework's description of a place between two batches.

    Attributes:
        tick: Grows as the run goes on, and is the same on all ranks.
        steps: How many optimizers have stepped since the last backward pass.
        describe: Returns what the framework needs to return here. It is called later, on any thread.
        spent_metrics: The ids of the metrics that the framework is about to reset.
    """

    tick: tuple[int, ...]
    steps: int
    describe: Callable[[], dict[str, Any]]
    spent_metrics: Collection[int] = ()
    caveat: str | None = None
    ending: Ending | None = None


class Counters:
    """The plain numbers in some objects' attributes, such as a count of batches that drives a schedule."""

    def __init__(self, owners: Mapping[str, object]) -> None:
        self._owners, self._then = owners, _numbers_in(owners)

    def since_changed(self) -> dict[tuple[str, str], Any]:
        now = _numbers_in(self._owners)
        changed = {key: then for key, then in self._then.items() if now.get(key, then) != then}
        return {key: then for key, then in changed.items() if key[1] not in TORCHS_ATTRIBUTES}

    @staticmethod
    def restore(owners: Mapping[str, object], numbers: Mapping[tuple[str, str], Any]) -> None:
        for (owner, name), number in numbers.items():
            if owner in owners:
                vars(owners[owner])[name] = number


def _numbers_in(owners: Mapping[str, object]) -> dict[tuple[str, str], Any]:
    return {
        (key, name): value
        for key, owner in owners.items()
        for name, value in list(getattr(owner, "__dict__", {}).items())
        if type(value) in _NUMBERS
    }


@dataclass
class Point:
    """A position, with the state that the next batches will change."""

    position: Position
    has_gradients: bool  # Whether any were waiting for an optimizer's step.
    weights: WeightsMark
    buffer_names: list[str]
    buffers: Copies
    metrics: MetricStates
    counters: Counters
    is_computed: torch.cuda.Event | None
    metrics_before_reset: dict[str, Any] | None = None  # A reset empties the lists that `metrics` refers to.

    def is_stale(self) -> bool:
        return self.buffers.is_stale() or self.metrics.copies.is_stale()

    def as_data(self, model: nn.Module | None) -> dict[str, Any]:
        """This rank's part of the record. It leaves out the buffers that `model` still has."""
        now = {} if model is None else dict(model.named_buffers(remove_duplicate=False))
        with _beside_the_step(self.is_computed):
            pairs = zip(self.buffer_names, self.buffers.values(), strict=True)
            buffers = {name: then for name, then in pairs if not _is_same(now.get(name), then)}
            metrics = self.metrics_before_reset or self.metrics.as_data(self.position.spent_metrics)
            kept = {"buffers": buffers, "metrics": metrics, "counters": self.counters.since_changed()}
            return self.position.describe() | kept


class Choice(NamedTuple):
    """The point from which a checkpoint goes on."""

    point: Point
    caveat: str | None = None  # Why that is not exact.
    needs_gradients: bool = False


class Points:
    """One rank's latest point, and the starts of its last windows."""

    def __init__(self, model: nn.Module, is_alone: bool, allocate: Allocator) -> None:
        self._index, self.is_alone, self._allocate = ModelIndex(model), is_alone, allocate
        self._starts: deque[Point] = deque(maxlen=1 if is_alone else _KEPT_FOR_OTHER_RANKS)
        self.latest: Point | None = None
        self._is_latest_saved = False
        self._needless: list[Point] = []
        self._parameters: Sequence[Tensor] = []
        self._marked: Sequence[Tensor] = []
        self._sampled: Sequence[Tensor] = []
        self._layout, self._is_saved = Layout([]), list[bool]()
        self._all_buffers, self._names = Layout([]), list[str]()

    def note(
        self,
        position: Position,
        optimizers: Sequence[Optimizer],
        metrics: Mapping[str, Any],
        owners: Mapping[str, object],
    ) -> None:
        index = self._index
        index.refresh()
        self._list_parameters(optimizers)
        may_wait = position.steps < max(len(optimizers), 1)
        has_gradients = may_wait and any(one.grad is not None for one in self._parameters)
        buffers = self._saved_buffers()
        is_closed = bool(position.steps or not has_gradients)
        is_start = (is_closed and position.ending in (None, Ending.BEGINS)) or not self._starts
        self._is_latest_saved = is_closed and position.ending is Ending.IS_SAVED
        spare, allocate = self._drop_one(is_start), self._allocate
        self.latest = point = Point(
            position,
            has_gradients,
            WeightsMark(self._marked, self._sampled, spare.weights if spare else None, allocate),
            self._names,
            Copies(buffers, self._layout, spare.buffers if spare else None, allocate),
            MetricStates(metrics, spare.metrics if spare else None, allocate),
            Counters(owners),
            None if self.is_alone else _event_on(index.device()),
        )
        if is_start:
            self._starts.append(point)
        if position.ending is Ending.BEGINS and (start := self._starts[-1]).metrics_before_reset is None:
            start.metrics_before_reset = start.metrics.as_data()

    @property
    def start(self) -> Point | None:
        """That of the open window."""
        return self._starts[-1] if self._starts else None

    def start_at(self, tick: str) -> Point | None:
        return next((one for one in reversed(list(self._starts)) if repr(one.position.tick) == tick), None)

    def wait_for_the_last_step(self) -> None:
        """A rank whose last step still waits for another's gradients must not be the one that saves."""
        if self.start is not None and self.start.is_computed is not None:
            self.start.is_computed.synchronize()

    def choose(self, has_latest_gradients: bool) -> Choice:
        """Choose the start of the open window. Raises `CannotRecover` if no point will do.

        Where the window cannot be repeated, as after a momentum encoder's update, it is the latest point,
        with its gradients. That needs a single rank, and `.grad` as it was there.
        """
        start, latest = self.latest if self._is_latest_saved else self.start, self.latest
        if start is None or latest is None:
            raise CannotRecover(NOT_BEGUN)
        has_moved = start.weights.has_changed()
        if not (has_moved or start.has_gradients or start.is_stale()):
            return Choice(start, start.position.caveat)
        if self.is_alone and has_latest_gradients and not latest.weights.has_changed():
            return Choice(
                latest, _STALE if latest.is_stale() else latest.position.caveat, latest.has_gradients
            )
        if has_moved:
            raise CannotRecover(_HALF_UPDATED)
        return Choice(start, _STALE if start.is_stale() else _GRADIENTS)

    def _drop_one(self, is_start: bool) -> Point | None:
        """Return a point that the next one makes needless, for its memory."""
        if self.latest is not None and self.latest is not self.start:
            self._needless.append(self.latest)
        if is_start and len(self._starts) == self._starts.maxlen:
            self._needless.append(self._starts.popleft())
        for point in self._needless:
            point.position = Position((), 0, dict)  # It may hold a batch.
            point.metrics_before_reset = None
        return self._needless.pop() if self._needless else None

    def _list_parameters(self, optimizers: Sequence[Optimizer]) -> None:
        self._index.optimizers = list(optimizers)
        if (parameters := self._index.trained_parameters()) is not self._parameters:
            trained = parameters_of(*optimizers)
            # FSDP2 swaps a module's parameters back and forth, and frees their memory.
            is_sharded = any(hasattr(one, "device_mesh") for one in (*trained, *parameters))
            marked = trained if is_sharded else parameters
            self._marked = [one for one in marked if not nn.parameter.is_lazy(one) and not one.is_inference()]
            self._parameters, self._sampled = parameters, worth_sampling(self._marked)

    def _saved_buffers(self) -> list[Tensor]:
        """Those that a `state_dict` holds."""
        tables = filter(None, self._index.buffer_tables)
        buffers = [one for one in chain.from_iterable(map(_values, tables)) if type(one) is Tensor]
        if not self._all_buffers.fits(buffers):
            named = [
                (
                    f"{self._index.path_of(module)}.{name}".removeprefix("."),
                    name not in module._non_persistent_buffers_set,
                )
                for module in self._index.modules
                for name, one in module._buffers.items()
                if type(one) is Tensor
            ]
            self._all_buffers, self._is_saved = Layout(buffers), [is_saved for _, is_saved in named]
            self._names = [name for name, is_saved in named if is_saved]
            self._layout = Layout(list(compress(buffers, self._is_saved)))
        return list(compress(buffers, self._is_saved))


def _event_on(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def _is_same(now: Tensor | None, then: Tensor) -> bool:
    return now is then or (now is not None and now.dtype == then.dtype and has_same_values(now, then))


def _beside_the_step(event: torch.cuda.Event | None) -> AbstractContextManager[object]:
    """A stream that waits for the event alone. The step's own may wait in a collective that will not end."""
    if event is None:
        return nullcontext()
    stream = torch.cuda.Stream(event.device)
    stream.wait_event(event)
    return torch.cuda.stream(stream)
