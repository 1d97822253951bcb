"""A run resumes from one kind of point: the start of the open accumulation window.

The weights have not changed since then, so a later checkpoint needs only the little that was recorded there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from itertools import chain, compress
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.distributed.saving import StepEvent
from oomguard.distributed.sharded import stable_parameters
from oomguard.errors import CannotRecover
from oomguard.host_copies import has_same_values
from oomguard.model_index import ModelIndex
from oomguard.objects import are_same
from oomguard.patching import patched
from oomguard.resume.buffers import Checksums, Copies, TensorGroups
from oomguard.resume.counters import Counters, Freezing
from oomguard.resume.metrics import MetricStates
from oomguard.resume.swaps import History, TrainedWeights, Undone
from oomguard.resume.weights import WeightsMark
from oomguard.snapshot.tensors import SMALL_BYTES
from oomguard.snapshot.values import OnOOM
from oomguard.tensors import parameters_of

# Other ranks may be a few steps ahead on their GPUs, and Lightning records five in a row at an epoch's end.
_KEPT_FOR_OTHER_RANKS = 7
_values = methodcaller("values")

NOT_BEGUN = "training had not begun"
_HALF_UPDATED = "the weights had been changed by a batch or a hook that did not finish"
_GRADIENTS = "the gradients that had been collected before the open window began are not saved."
_STALE = "a large buffer or metric state holds batches already that run again."
_HOOKS_AGAIN = "A resumed run calls the hooks again that had swapped other weights in for the evaluation."


class EpochEnd(IntEnum):
    """This is a place in the code at an epoch's end, in a loop that can run that code only as a whole."""

    BEGINS = 0  # It is about to reset the metrics.
    GOES_ON = 1  # A run that stops here resumes from the beginning.
    IS_SAVED = 2  # The loop's own checkpoint resumes from here, but no later one does.


class Weights(Enum):
    """This says whether the model has its trained weights at a position, and what may happen to them next."""

    TRAINED = auto()
    STEPPED = auto()  # What the user does after every step, such as a clamp, is still to come.
    BEFORE_SWAP = auto()  # An evaluation follows, for which the user may swap others in.
    MAY_BE_SWAPPED = auto()


@dataclass(slots=True)
class Position:
    """This is a framework's description of a place between two batches.

    Attributes:
        tick: Grows as the run goes on, and is the same on all ranks.
        steps: How many optimizers have stepped since the last backward pass.
        describe: Returns what the framework needs to return here. It is called later, on any thread.
        spent_metrics: The ids of the metrics that the framework is about to reset.
        caveat: Why resuming from here is not exact.
    """

    tick: tuple[int, ...]
    steps: int
    describe: Callable[[], dict[str, Any]]
    spent_metrics: Collection[int] = ()
    caveat: str | None = None
    epoch_end: EpochEnd | None = None
    weights: Weights = Weights.TRAINED

    @property
    def is_evaluating(self) -> bool:
        return self.weights in (Weights.BEFORE_SWAP, Weights.MAY_BE_SWAPPED)


@dataclass(slots=True)
class Point:
    """This is a position, with the state that the next batches will change."""

    position: Position
    has_gradients: bool  # Whether any were waiting for an optimizer's step.
    weights: WeightsMark
    buffer_names: list[str]
    buffers: Copies | None
    metrics: MetricStates | None
    counters: Counters
    freezing: dict[str, bool]
    computed: StepEvent
    metrics_before_reset: dict[str, Any] | None = None  # A reset empties the lists that `metrics` refers to.

    def is_stale(self, has_trained: bool) -> bool:
        """Whether a tensor of which there is no copy has changed. `has_trained` is since this point."""
        copies = self.buffers, self.metrics and self.metrics.copies
        return any(one.is_stale(has_trained) for one in copies if one)

    def as_data(self, model: nn.Module | None) -> dict[str, Any]:
        """Return this rank's part of the record, without the buffers that `model` still has."""
        now = {} if model is None else dict(model.named_buffers(remove_duplicate=False))
        with self.computed.side_stream():
            values = self.buffers.values() if self.buffers else {}
            pairs = ((self.buffer_names[index], then) for index, then in values.items())
            metrics = self.metrics_before_reset or (
                self.metrics.as_data(self.position.spent_metrics) if self.metrics else {}
            )
            return self.position.describe() | {
                "buffers": {name: then for name, then in pairs if not _is_same(now.get(name), then)},
                "metrics": metrics,
                "counters": self.counters.since_changed(),
                "freezing": self.freezing,
            }


class Choice(NamedTuple):
    """This is the point from which a checkpoint resumes."""

    point: Point
    caveat: str | None = None  # Why that is not exact.
    needs_gradients: bool = False


class Points:
    """These are one rank's latest point, and the starts of its last windows.

    Args:
        is_alone: Whether this is the only rank.
        on_oom: Is told if a copy did not fit on the device. That copy is on the host.
    """

    def __init__(self, model: nn.Module, is_alone: bool, on_oom: OnOOM) -> None:
        self._index, self._is_alone, self._on_oom = ModelIndex(model), is_alone, on_oom
        self._starts: deque[Point] = deque(maxlen=1 if is_alone else _KEPT_FOR_OTHER_RANKS)
        self.latest: Point | None = None
        self._is_latest_saved = self.is_evaluating = False
        self._trained: TrainedWeights | None = None
        self._trained_start: Point | None = None  # The start of its window, unless a step has closed that.
        self._stepped: WeightsMark | None = None
        self._history = History()
        # The lists below are made again only when the model's tensors or the optimizers' change.
        self._device: torch.device | None = None
        self._held: list[Any] = []
        self._parameters: Sequence[Tensor] = []
        self._marked: Sequence[Tensor] = []
        self._sampled: Sequence[Tensor] = []
        self._buffer_kinds: list[type] = []
        self._is_saved: list[bool] = []
        self._buffer_names: list[str] = []
        self._buffers, self._checksums = TensorGroups([]), Checksums()
        self._few_buffers = self._buffers

    def add(
        self,
        position: Position,
        optimizers: Sequence[Optimizer],
        metrics: Mapping[str, Any],
        owners: Mapping[str, object],
        freezing: Freezing | None,
    ) -> None:
        has_new_layers = self._index.refresh()
        self._list_parameters(optimizers)
        self._list_buffers(has_new_layers)
        may_wait = position.steps < max(len(optimizers), 1)
        has_gradients = may_wait and any(one.grad is not None for one in self._parameters)
        is_closed = bool(position.steps or not has_gradients)
        is_start = (is_closed and position.epoch_end in (None, EpochEnd.BEGINS)) or not self._starts
        self._is_latest_saved = is_closed and position.epoch_end is EpochEnd.IS_SAVED
        self.latest = None  # The new point takes the memory of those that it makes needless.
        batch_start = self._batch_start()
        if has_trained_weights := position.weights is not Weights.MAY_BE_SWAPPED:
            self._trained = self._trained_start = None
        if is_start and len(self._starts) == self._starts.maxlen:
            self._starts.popleft()
        self.latest = point = Point(
            position,
            has_gradients,
            self._mark(),
            self._buffer_names,
            Copies(self._buffers, self._on_oom) if self._buffer_names else None,
            MetricStates(metrics, self._on_oom) if metrics else None,
            Counters(owners),
            freezing.changes() if freezing else {},
            StepEvent(None if self._is_alone else self._index.device()),
        )
        if is_start:
            self._starts.append(point)
        start = self._starts[-1]
        if position.epoch_end is EpochEnd.BEGINS and start.metrics and start.metrics_before_reset is None:
            start.metrics_before_reset = start.metrics.as_data()
        self.is_evaluating = position.is_evaluating
        if has_trained_weights:
            self._add_to_history(batch_start, point.weights)
            self._stepped = point.weights if position.weights is Weights.STEPPED else None
            self._trained = TrainedWeights(point.weights, point.buffers, self._history)
            self._trained_start = start

    def has_stepped(self) -> None:
        """Mark the weights after a step, in a loop that has no place there at which it could resume."""
        mark = self._mark()
        if batch_start := self._batch_start():
            self._history = self._history._replace(in_a_batch=(batch_start, mark))
        self._stepped, self._trained_start, self.is_evaluating = mark, None, False
        few = Copies(self._few_buffers, self._on_oom) if self._few_buffers.small else None
        self._trained = TrainedWeights(mark, few, self._history)

    def _batch_start(self) -> WeightsMark | None:
        """Return the last mark, if only training has come after it."""
        return self._trained.mark if self._trained and not (self._stepped or self.is_evaluating) else None

    def _add_to_history(self, batch_start: WeightsMark | None, now: WeightsMark) -> None:
        self._history = History(
            (batch_start, now) if batch_start else self._history.in_a_batch,
            (self._stepped, now) if self._stepped else self._history.after_a_step,
        )

    def let_go_of_buffers(self) -> None:
        """Call this where training may end, so that a model that is moved to the CPU leaves nothing."""
        for point in (*self._starts, self.latest, self._trained_start) if self._buffers.quiet else ():
            if point is not None and point.buffers is not None:
                point.buffers.let_go()

    @property
    def start(self) -> Point | None:
        """This is the start of the open window."""
        return self._starts[-1] if self._starts else None

    def start_at(self, tick: str) -> Point | None:
        """Another thread may call this."""
        return next((one for one in reversed(list(self._starts)) if repr(one.position.tick) == tick), None)

    def choose(self, has_latest_gradients: bool) -> Choice:
        """Choose the start of the open window. Raises `CannotRecover` if no point will do.

        Where the window cannot be repeated, as after a momentum encoder's update, it is the latest point,
        with its gradients. That needs a single rank, and `.grad` as it was there.
        """
        start, latest = self.latest if self._is_latest_saved else self.start, self.latest
        if start is None or latest is None:
            raise CannotRecover(NOT_BEGUN)
        has_moved = start.weights.has_changed()
        is_stale = start.is_stale(has_trained=start is not latest or not has_latest_gradients)
        if not (has_moved or start.has_gradients or is_stale):
            return Choice(start, start.position.caveat)
        if self._is_alone and has_latest_gradients and not latest.weights.has_changed():
            caveat = _STALE if latest.is_stale(has_trained=False) else latest.position.caveat
            return Choice(latest, caveat, latest.has_gradients)
        if has_moved:
            raise CannotRecover(_HALF_UPDATED)
        return Choice(start, _STALE if is_stale else _GRADIENTS)

    def undo_swap(self, undo: ExitStack, sees_steps: bool, was_cut_short: bool) -> Undone:
        """Give the model its trained weights until `undo` closes, if it has others for an evaluation.

        Args:
            sees_steps: If not, the marked weights may be older than the optimizer's state.
            was_cut_short: Whether the stop is inside the user's code, whose writes may be half made.
        """
        trained, latest, model = self._trained, self.latest, self._index.model
        if trained is None or latest is None or not self.is_evaluating:
            return Undone()
        start, earlier = self._starts[-1], self._trained_start
        may_be_half_made = was_cut_short or latest.position.weights is Weights.BEFORE_SWAP
        is_whole = not (may_be_half_made and latest.weights.has_changed())
        undone = trained.put_back(model, self._index.optimizers, undo, sees_steps)
        is_rounded, is_exchanged = undone.is_rounded, undone.is_exchanged
        if is_exchanged and earlier is not None:
            # Whatever has overwritten them runs again, and that point has all the buffers.
            undone = undone._replace(doubt=None, other_weights={})
        now = self._mark()
        if latest.weights.are_back(model, is_rounded):
            stand_in = replace(latest, weights=now)
        elif not is_whole:
            undo.close()  # `choose` refuses these weights.
            return Undone()
        elif is_exchanged and earlier is not None and earlier is not start:
            # The hooks that have swapped them are past, and the evaluation would run without the swap.
            start, stand_in = latest, replace(earlier, weights=now)
            undone = undone._replace(doubt=_HOOKS_AGAIN)
        else:
            stand_in = replace(latest, weights=now, buffers=None)  # Its copies are of the swapped buffers.
        if start is latest:
            start = stand_in
        elif start is earlier and not any(start.weights.writes_until(trained.mark)):
            start = replace(start, weights=now) if trained.mark.are_back(model, is_rounded) else start
        undo.enter_context(patched(self, "latest", stand_in))
        undo.enter_context(patched(self, "_starts", deque([*self._starts, start])))
        return undone

    def _mark(self) -> WeightsMark:
        return WeightsMark(self._index.layers, self._marked, self._sampled, self._on_oom)

    def _list_parameters(self, optimizers: Sequence[Optimizer]) -> None:
        trained, device = parameters_of(*optimizers), self._sampled[0].device if self._sampled else None
        held = self._index.held_parameters() + trained
        if not are_same(held, self._held) or device != self._device:
            self._index.optimizers, self._held, self._device = list(optimizers), held, device
            self._parameters = self._index.parameters()
            self._history = History()  # Its marks would keep replaced parameters alive.
            stable = stable_parameters(self._parameters, trained)
            self._marked = [one for one in stable if not nn.parameter.is_lazy(one) and not one.is_inference()]
            self._sampled = WeightsMark.worth_sampling(self._marked)
            if any(map(nn.parameter.is_lazy, stable)):  # It will be the same object once it can be watched.
                self._held = []

    def _list_buffers(self, has_new_layers: bool) -> None:
        """List those that a `state_dict` holds."""
        index = self._index
        buffers = list(chain.from_iterable(map(_values, filter(None, index.buffer_tables))))
        # A buffer that is None, or lazy, may have become a tensor.
        kinds = list(map(type, buffers))
        is_alike = not has_new_layers and kinds == self._buffer_kinds
        tensors = list(compress(buffers, self._is_saved))
        if not (is_same := is_alike and self._buffers.are_of(tensors)):
            tensors = self._name_buffers()
        names, checksums = self._buffer_names, self._checksums
        if checksums.review_if_due(names, tensors, self._on_oom) or not is_same:
            quiet = {at: checksums.quiet[name] for at, name in enumerate(names) if name in checksums.quiet}
            changing = [at for at, name in enumerate(names) if name in checksums.changing]
            self._buffer_kinds, self._buffers = kinds, TensorGroups(tensors, quiet, changing)
            small = [one for _, group in self._buffers.small for one in group if one.is_floating_point()]
            self._few_buffers = TensorGroups([one for one in small if one.nbytes <= SMALL_BYTES][-2:])

    def _name_buffers(self) -> list[Tensor]:
        index = self._index
        slots = [(module, name, one) for module in index.modules for name, one in module._buffers.items()]
        self._is_saved = [
            type(one) is Tensor and name not in module._non_persistent_buffers_set
            for module, name, one in slots
        ]
        saved = list(compress(slots, self._is_saved))
        self._buffer_names = [f"{index.path_of(owner)}.{name}".removeprefix(".") for owner, name, _ in saved]
        return [one for _, _, one in saved]


def _is_same(now: Tensor | None, then: Tensor) -> bool:
    return now is then or (now is not None and now.dtype == then.dtype and has_same_values(now, then))
