"""Remember where the last few accumulation windows began, for a checkpoint that repeats the open one.

When a DDP rank stops, the others are in the middle of a step, and on a GPU may be a few steps ahead. Their
gradients are out of reach, but each can still say where it was when the window began.
"""

from __future__ import annotations

import io
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from oomguard.core import Core
from oomguard.errors import CannotRecover
from oomguard.introspection.objects import class_names
from oomguard.introspection.tensors import parameters_of
from oomguard.patching import weakly
from oomguard.resuming.weights_mark import WeightsMark

_KEPT = 6  # Lightning notes four in a row at the end of an epoch.

STEP_WAS_PENDING = "the gradients of the step that the last stop had left unmade are not saved again."
_STEPPED = "the weights had changed since the start of the open window, whose batches run again."
_GRADIENTS = "the gradients that had been collected before the open window began are not saved."
_BUFFERS = (
    "the model's buffers, such as BatchNorm's running statistics, are those that one rank had at the stop, "
    "and not those that the first rank had at the start of the open window."
)


@dataclass
class ResumePlace:
    """A framework's description of a point between two windows.

    Attributes:
        own: Returns this rank's entry in the record. It is called later, and on another thread.
        shared: What else the framework must know to write a checkpoint of this point.
        follows_a_step: If so, the gradients that a model with one optimizer has here are spent.
    """

    own: Callable[[], dict[str, Any]]
    shared: Mapping[str, Any]
    follows_a_step: bool = True
    caveat: str | None = None


@dataclass
class WindowStart:
    key: str  # The same on all ranks.
    counters: object
    place: ResumePlace
    batches_trained: int
    weights: WeightsMark
    is_computed: torch.cuda.Event | None


class Windows:
    """The starts of one rank's last few windows. Noting one copies no more than the RNG states."""

    def __init__(self, core: Core) -> None:
        self._core = weakref.proxy(core)  # A cycle would keep the model alive until a garbage collection.
        self._starts: deque[WindowStart] = deque(maxlen=_KEPT)
        core.ranks.answer_with(weakly(self._answer))

    @property
    def latest(self) -> WindowStart | None:
        return self._starts[-1] if self._starts else None

    def note(self, counters: object, stage: str, describe: Callable[[], ResumePlace]) -> None:
        key, index = repr((counters, stage)), self._core.model_index
        if self._starts and self._starts[-1].key == key:
            return
        place, parameters, event = describe(), parameters_of(*index.optimizers), None
        may_be_pending = not place.follows_a_step or len(index.optimizers) > 1
        if may_be_pending and any(parameter.grad is not None for parameter in index.parameters()):
            place.caveat = place.caveat or _GRADIENTS
        if (device := index.device()).type == "cuda":
            event = torch.cuda.current_stream(device).record_event()
        weights = WeightsMark(parameters or index.parameters())
        self._starts.append(WindowStart(key, counters, place, self._core.batches_trained, weights, event))

    def wait_for_the_last_step(self) -> None:
        """A rank whose last step still waits for another's gradients must not be the one that saves."""
        if self._starts and (event := self._starts[-1].is_computed) is not None:
            event.synchronize()

    def start_to_repeat(self) -> WindowStart:
        """The latest start, for the rank that saves alone. Raises if it lacks something."""
        if not self._starts:
            raise CannotRecover("training had not begun")
        if any("ZeroRedundancyOptimizer" in class_names(one) for one in self._core.model_index.optimizers):
            raise CannotRecover(
                "the optimizer's state is spread over the ranks, and the others are in a step"
            )
        return self._starts[-1]

    def of_all_ranks(self, start: WindowStart) -> list[Any]:
        files = map(io.BytesIO, self._core.ranks.ask(start.key))
        return [torch.load(file, map_location="cpu", weights_only=True) for file in files]

    def caveat(self, start: WindowStart) -> str | None:
        """Why a run that goes on from `start`, with the model as it is now, will not be exact."""
        core, model = self._core, self._core.model_index.model
        if start.weights.has_changed():
            return _STEPPED
        buffers_are_right = (
            core.batches_trained == start.batches_trained and core.ranks.has_first_ranks_buffers
        )
        if not buffers_are_right and dict(model.named_buffers()).keys() & model.state_dict().keys():
            return start.place.caveat or _BUFFERS
        return start.place.caveat

    def _answer(self, key: str) -> bytes | None:
        start = next((one for one in list(self._starts) if one.key == key), None)
        if start is None:
            return None
        file = io.BytesIO()
        with _beside_the_step(start.is_computed):
            torch.save(start.place.own(), file)
        return file.getvalue()


def _beside_the_step(event: torch.cuda.Event | None) -> AbstractContextManager[object]:
    """A stream that waits for the event alone. The step's own waits in a collective that will not end."""
    if event is None:
        return nullcontext()
    stream = torch.cuda.Stream(event.device)
    stream.wait_event(event)
    return torch.cuda.stream(stream)
