"""Drive a loop's `GradScaler` for any number of optimizers, which the guard meets one at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from oomguard.core import Core
from oomguard.introspection.parameters import gradients_of, parameters_of


class _State(NamedTuple):
    """A scaler's state. It stays on the device, since `state_dict` would make the host wait for it."""

    scale: Tensor
    growth_tracker: Tensor


class _EarlyUpdate(NamedTuple):
    """An update of the scale that left gradients behind, which another optimizer may yet step with."""

    state_before: _State
    gradients: list[weakref.ref[Tensor]]

    def still_there(self) -> list[Tensor]:
        return [gradient for reference in self.gradients if (gradient := reference()) is not None]

    def left_those_of(self, optimizer: Optimizer) -> bool:
        return set(map(id, self.still_there())).issuperset(map(id, gradients_of(parameters_of(optimizer))))


class LossScale:
    """The scale is updated once for all the optimizers that step with the gradients of one backward pass."""

    def __init__(self, core: Core, scaler: GradScaler) -> None:
        self.scaler, self._core = scaler, core
        self._owed_by: Optimizer | None = None
        self._early: _EarlyUpdate | None = None
        # The gradients that clipping has unscaled, by the `id` of the optimizer that it did so for.
        self._clipped: dict[int, list[weakref.ref[Tensor]]] = {}
        self._last_stepped = 0  # An optimizer's `id`.
        # Of an update that was taken back: whether it had found an overflow, and the state that it left.
        self._taken_back: tuple[Tensor, _State] | None = None

    def before_backward(self) -> None:
        early, self._early = self._early, None
        if early is not None and (left := early.still_there()):
            # They are about to be added to, at the new scale.
            self._multiply(left, lambda: self._state().scale / early.state_before.scale)
        if (optimizer := self._owed_by) is not None:
            with self._core.stepping(optimizer, self.scaler):
                self._update()

    def clip_grad_norm_(
        self, parameters: Sequence[Tensor], optimizers: Sequence[Optimizer], max_norm: float, norm_type: float
    ) -> Tensor:
        # An optimizer that has been replaced may still be here, with the same weights as its successor.
        for optimizer in sorted(optimizers, key=lambda one: id(one) != self._last_stepped):
            gradients = gradients_of(parameters_of(optimizer))
            if set(map(id, gradients)) - self._unscaled_by_clipping():
                self._prepare_to_unscale(optimizer)
                with self._core.stepping(optimizer, self.scaler):
                    self.scaler.unscale_(optimizer)
                self._clipped[id(optimizer)] = list(map(weakref.ref, gradients))
        # Those of an optimizer that has yet to be met, unless the loop has unscaled that itself.
        by_the_loop = self._unscaled() - set(map(id, self._core.model_index.optimizers))
        others = [] if by_the_loop else _gradients_outside(optimizers, parameters)
        self._multiply(others, lambda: 1 / self._state().scale)
        norm = self._core.clip_grad_norm_(parameters, max_norm, norm_type)
        self._multiply(others, lambda: self._state().scale)
        return norm

    def step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        """Call inside `Core.stepping`."""
        scaler, self._last_stepped = self.scaler, id(optimizer)
        self._prepare_to_unscale(optimizer)
        result = scaler.step(optimizer, **arguments)
        if self._unscaled():
            self._owed_by = optimizer  # An update now would have that optimizer unscaled again.
            return result
        if left := _gradients_outside([optimizer], self._core.model_index.trained_parameters()):
            self._early = _EarlyUpdate(self._copy_of_state(), list(map(weakref.ref, left)))
        self._update()
        return result

    def _prepare_to_unscale(self, optimizer: Optimizer) -> None:
        """The scaler unscales all of an optimizer's gradients, also those that another's turn has."""
        self._take_back_update(optimizer)
        if id(optimizer) not in self._unscaled() and (clipped := self._unscaled_by_clipping()):
            shared = [one for one in gradients_of(parameters_of(optimizer)) if id(one) in clipped]
            self._multiply(shared, lambda: self._state().scale)

    def _take_back_update(self, optimizer: Optimizer) -> None:
        """Go back to the scale that this optimizer's gradients carry."""
        early, self._early = self._early, None
        if early is not None and early.left_those_of(optimizer):
            if id(optimizer) in self._unscaled():
                raise ValueError(
                    "This optimizer was unscaled after another's step, which may have changed the scale. "
                    "Unscale it before that step, or clip with `guard.clip_grad_norm_(optimizer=...)`."
                )
            updated = self._copy_of_state()
            with self._core.bookkeeping():
                self._taken_back = updated.scale < early.state_before.scale, updated
                for current, earlier in zip(self._state(), early.state_before, strict=True):
                    current.copy_(earlier)

    def _update(self) -> None:
        self.scaler.update()
        if self._taken_back is not None:
            overflowed, state = self._taken_back
            with self._core.bookkeeping():
                for current, after_overflow in zip(self._state(), state, strict=True):
                    current.copy_(torch.where(overflowed, after_overflow, current))
        self._owed_by = self._taken_back = None

    def _state(self) -> _State:
        scaler: Any = self.scaler
        return _State(scaler._scale, scaler._growth_tracker)

    def _copy_of_state(self) -> _State:
        with self._core.bookkeeping():
            return _State(*map(Tensor.clone, self._state()))

    def _unscaled(self) -> set[int]:
        """The `id` of each optimizer that has been unscaled, and has yet to step."""
        states = self.scaler._per_optimizer_states
        return {key for key, state in states.items() if state["stage"] is OptState.UNSCALED}

    def _unscaled_by_clipping(self) -> set[int]:
        """The `id` of each such gradient. The scaler says which still are: the loop may drive it too."""
        self._clipped = {key: self._clipped[key] for key in self._unscaled() & self._clipped.keys()}
        return {id(reference()) for references in self._clipped.values() for reference in references}

    def _multiply(self, gradients: list[Tensor], factor: Callable[[], Tensor]) -> None:
        def multiply() -> None:
            finite = factor().nan_to_num(1.0, 1.0)  # A scale can fall to 0.
            for device in {gradient.device for gradient in gradients}:
                torch._foreach_mul_([one for one in gradients if one.device == device], finite.to(device))

        if gradients and self._state().scale is not None:  # It is made by the first backward pass.
            self._core.in_place(multiply)


def _gradients_outside(optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> list[Tensor]:
    inside = set(map(id, parameters_of(*optimizers)))
    return gradients_of([parameter for parameter in parameters if id(parameter) not in inside])
