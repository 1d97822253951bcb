"""With `enabled=False`, these stand in for a guard's core and adapter, and only make the plain calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from oomguard.batches import detached, tensors, to_device
from oomguard.engine.context import Backward, Outcome, Step, loss_of
from oomguard.model_index import ModelIndex

T = TypeVar("T")


class PlainCore:
    """Has the methods of `Core` that a loop's calls come down to."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model_index = ModelIndex(model, optimizers)

    @property
    def model_index(self) -> ModelIndex:
        self._model_index.refresh()
        return self._model_index

    def train(self, step: Step, batch: Any, backward: Backward) -> Outcome:
        with torch.enable_grad():
            output = self.evaluate(step, batch).output
            if (loss := loss_of(output)) is not None:
                backward.run(loss)
        return Outcome(detached(output), [])

    def evaluate(self, step: Step, batch: Any) -> Outcome:
        """A loop may count on its guard to move a batch that is wholly on the host."""
        device = self._model_index.device()
        is_left = device.type != "cpu" and all(one.is_cpu for one in tensors(batch))
        return Outcome(step.forward(to_device(batch, device) if is_left else batch), [])

    def step(self, optimizer: Optimizer, scaler: GradScaler | None, action: Callable[[], T]) -> T:
        if optimizer not in (known := self._model_index.optimizers):
            self._model_index.optimizers = [*known, optimizer]
        return action()

    def in_place(self, action: Callable[[], T]) -> T:
        return action()

    def clip_grad_norm_(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def bookkeeping(self) -> AbstractContextManager[object]:
        return nullcontext()


class NoAdapter:
    """Has the methods of `LoopAdapter` that a guard calls. It keeps no position, and never stops a run."""

    in_call = nullcontext()

    def before_training(self, batch: Any) -> None: ...

    def before_evaluation(self, batch: Any) -> None: ...

    def after_backward(self) -> None: ...

    def before_step(self, optimizer: Optimizer) -> None: ...

    def has_stepped(self, optimizer: Optimizer) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None: ...
