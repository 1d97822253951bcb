"""Drive a loop's `GradScaler` for any number of optimizers, which the guard meets one at a time."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from oomguard.core import Core
from oomguard.introspection.weights import gradients_of, weights_of


class _EarlyUpdate(NamedTuple):
    """An update of the scale that left gradients behind, which another optimizer may yet step with."""

    state_before: dict[str, Any]
    gradients: list[weakref.ref[Tensor]]

    def still_there(self) -> list[Tensor]:
        return [gradient for reference in self.gradients if (gradient := reference()) is not None]

    def left_those_of(self, optimizer: Optimizer) -> bool:
        return set(map(id, self.still_there())).issuperset(map(id, gradients_of(weights_of(optimizer))))


class LossScale:
    """The scale is updated once for all the optimizers that step with the gradients of one backward pass."""

    def __init__(self, core: Core, scaler: GradScaler) -> None:
        self.scaler, self._core = scaler, core
        self._owed_by: Optimizer | None = None
        self._early: _EarlyUpdate | None = None
        self._after_overflow: dict[str, Any] | None = None

    def before_backward(self) -> None:
        early, self._early = self._early, None
        if early is not None and early.state_before["scale"] and (left := early.still_there()):
            # They are about to be added to, at the new scale.
            self._multiply(left, self.scaler.get_scale() / early.state_before["scale"])
        if (optimizer := self._owed_by) is not None:
            with self._core.stepping(optimizer, self.scaler):
                self._update()

    def clip_grad_norm_(
        self, parameters: Sequence[Tensor], optimizers: Sequence[Optimizer], max_norm: float, norm_type: float
    ) -> Tensor:
        for optimizer in optimizers:
            if gradients_of(weights_of(optimizer)):
                self._take_back_update(optimizer)
                with self._core.stepping(optimizer, self.scaler):
                    self.scaler.unscale_(optimizer)
        # Those of an optimizer that has yet to be met, unless the loop has unscaled that itself.
        by_the_loop = self._unscaled() - set(map(id, self._core.inventory.optimizers))
        others = [] if by_the_loop else _gradients_outside(optimizers, parameters)
        scale = (others and self.scaler.get_scale()) or 1.0
        self._multiply(others, 1 / scale)
        norm = self._core.clip_grad_norm_(parameters, max_norm, norm_type)
        self._multiply(others, scale)
        return norm

    def step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        """Call inside `Core.stepping`."""
        scaler = self.scaler
        self._take_back_update(optimizer)
        result = scaler.step(optimizer, **arguments)
        if self._unscaled():
            self._owed_by = optimizer  # An update now would have that optimizer unscaled again.
            return result
        if left := _gradients_outside([optimizer], self._core.inventory.trained_parameters()):
            self._early = _EarlyUpdate(scaler.state_dict(), list(map(weakref.ref, left)))
        self._update()
        return result

    def _take_back_update(self, optimizer: Optimizer) -> None:
        """Go back to the scale that this optimizer's gradients carry."""
        early, self._early = self._early, None
        if early is not None and early.left_those_of(optimizer):
            if id(optimizer) in self._unscaled():
                raise ValueError(
                    "This optimizer was unscaled after another's step, which may have changed the scale. "
                    "Unscale it before that step, or clip with `guard.clip_grad_norm_(optimizer=...)`."
                )
            updated = self.scaler.state_dict()
            if updated["scale"] < early.state_before["scale"]:
                self._after_overflow = updated
            self.scaler.load_state_dict(early.state_before)

    def _update(self) -> None:
        self.scaler.update()
        if self._after_overflow is not None:
            self.scaler.load_state_dict(self._after_overflow)
        self._owed_by = self._after_overflow = None

    def _unscaled(self) -> set[int]:
        """The `id` of each optimizer that has been unscaled, and has yet to step."""
        states = self.scaler._per_optimizer_states
        return {key for key, state in states.items() if state["stage"] is OptState.UNSCALED}

    def _multiply(self, gradients: list[Tensor], factor: float) -> None:
        if factor != 1:
            self._core.in_place(lambda: torch._foreach_mul_(gradients, factor))


def _gradients_outside(optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> list[Tensor]:
    inside = set(map(id, weights_of(*optimizers)))
    return gradients_of([parameter for parameter in parameters if id(parameter) not in inside])
