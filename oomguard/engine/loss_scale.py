"""`LossScale` drives a loop's `GradScaler` for any number of optimizers, which it meets one at a time.

No step says that it is the last of its backward pass. So the scale is updated after each, and that is rolled
back if another optimizer follows. To put the update off until the next backward pass would be simpler. But a
GAN always has gradients left that nobody steps, so its checkpoints and `get_scale()` would always lack an
update, and a resumed run could meet the last overflow a second time.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from oomguard.engine.core import Core
from oomguard.engine.disabled import PlainCore
from oomguard.tensors import gradients_of, parameters_of


class _State(NamedTuple):
    """Holds a scaler's state on the device, since `state_dict` would make the host wait for it."""

    scale: Tensor
    growth_tracker: Tensor


class _EarlyUpdate(NamedTuple):
    """Records an update of the scale that was made while other gradients still carried the old scale.

    If another optimizer then steps with those gradients, the update is rolled back.
    """

    state_before: _State
    gradients: list[weakref.ref[Tensor]]

    def live_gradients(self) -> list[Tensor]:
        return [gradient for reference in self.gradients if (gradient := reference()) is not None]

    def covers(self, optimizer: Optimizer) -> bool:
        return set(map(id, self.live_gradients())) >= set(map(id, gradients_of(parameters_of(optimizer))))


class LossScale:
    """Unscales, clips and steps, and updates the scale once for all optimizers of one backward pass."""

    def __init__(self, core: Core | PlainCore, scaler: GradScaler) -> None:
        self.scaler, self._core = scaler, core
        self._update_due: Optimizer | None = None  # The optimizer whose step put off the scale's update.
        self._early: _EarlyUpdate | None = None
        # The gradients that clipping has unscaled, by the `id` of the optimizer that it did so for.
        self._clipped: dict[int, list[weakref.ref[Tensor]]] = {}
        self._last_stepped = 0  # An optimizer's `id`.
        # For an update that was rolled back: whether it had found an overflow, and the state that it left.
        self._rolled_back: tuple[Tensor, _State] | None = None

    def before_backward(self) -> None:
        early, self._early = self._early, None
        if early is not None and (left := early.live_gradients()):
            # Backward is about to add to these gradients at the new scale, so they must carry it too.
            self._multiply(left, lambda: self._state().scale / early.state_before.scale)
        if (optimizer := self._update_due) is not None:
            self._core.step(optimizer, self.scaler, self._update)

    def clip_grad_norm_(
        self, parameters: Sequence[Tensor], optimizers: Sequence[Optimizer], max_norm: float, norm_type: float
    ) -> Tensor:
        # An optimizer that has been replaced may still be here, with the same parameters as its successor.
        for optimizer in sorted(optimizers, key=lambda one: id(one) != self._last_stepped):
            gradients = gradients_of(parameters_of(optimizer))
            if set(map(id, gradients)) - self._unscaled_by_clipping():
                self._prepare_to_unscale(optimizer)
                self._core.step(optimizer, self.scaler, partial(self._unscale, optimizer))
                self._clipped[id(optimizer)] = list(map(weakref.ref, gradients))
        # Gradients of an optimizer that the guard has not seen yet are unscaled only while they are clipped,
        # unless the loop has unscaled that optimizer itself.
        by_the_loop = self._unscaled() - set(map(id, self._core.model_index.optimizers))
        others = [] if by_the_loop else _gradients_outside(optimizers, parameters)
        self._multiply(others, lambda: 1 / self._state().scale)
        norm = self._core.clip_grad_norm_(parameters, max_norm, norm_type)
        self._multiply(others, lambda: self._state().scale)
        return norm

    def step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        """Step through the scaler and update the scale. Call this inside `Core.step`."""
        scaler, self._last_stepped = self.scaler, id(optimizer)
        self._prepare_to_unscale(optimizer)
        result = scaler.step(optimizer, **arguments)
        if self._unscaled():  # Another optimizer has yet to step, and an update would have it unscaled again.
            self._update_due = optimizer
            return result
        if left := _gradients_outside([optimizer], self._core.model_index.trained_parameters()):
            self._early = _EarlyUpdate(self._copy_of_state(), list(map(weakref.ref, left)))
        self._update()
        return result

    def _unscale(self, optimizer: Optimizer) -> None:
        self.scaler.unscale_(optimizer)  # Looked up only now, since `Core.step` replaces it.

    def _prepare_to_unscale(self, optimizer: Optimizer) -> None:
        """Rescale gradients that clipping unscaled for another optimizer: the scaler will unscale all."""
        self._roll_back_early_update(optimizer)
        if id(optimizer) not in self._unscaled() and (clipped := self._unscaled_by_clipping()):
            shared = [one for one in gradients_of(parameters_of(optimizer)) if id(one) in clipped]
            self._multiply(shared, lambda: self._state().scale)

    def _roll_back_early_update(self, optimizer: Optimizer) -> None:
        """Go back to the scale that this optimizer's gradients carry."""
        early, self._early = self._early, None
        if early is None or not early.covers(optimizer):
            return
        if id(optimizer) in self._unscaled():
            raise ValueError(
                "This optimizer was unscaled after another's step, which may have changed the scale. "
                "Unscale it before that step, or clip with `guard.clip_grad_norm_(optimizer=...)`."
            )
        updated = self._copy_of_state()
        with self._core.bookkeeping():
            self._rolled_back = updated.scale < early.state_before.scale, updated
            for current, earlier in zip(self._state(), early.state_before, strict=True):
                current.copy_(earlier)

    def _update(self) -> None:
        self.scaler.update()
        if self._rolled_back is not None:
            overflowed, state = self._rolled_back
            with self._core.bookkeeping():
                for current, after_overflow in zip(self._state(), state, strict=True):
                    current.copy_(torch.where(overflowed, after_overflow, current))
        self._update_due = self._rolled_back = None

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
        """The `id` of each gradient that clipping has unscaled, and that is still waiting for its step."""
        # The loop may drive the scaler too, so only the scaler knows which optimizers have stepped.
        self._clipped = {key: self._clipped[key] for key in self._unscaled() & self._clipped.keys()}
        return {id(reference()) for references in self._clipped.values() for reference in references}

    def _multiply(self, gradients: list[Tensor], factor: Callable[[], Tensor]) -> None:
        def multiply() -> None:
            finite = factor().nan_to_num(1.0, 1.0)  # A scale can fall to 0.
            for device in {gradient.device for gradient in gradients}:
                torch._foreach_mul_([one for one in gradients if one.device == device], finite.to(device))

        if gradients and self._state().scale is not None:  # The first backward pass creates the scale.
            self._core.in_place(multiply)


def _gradients_outside(optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> list[Tensor]:
    inside = set(map(id, parameters_of(*optimizers)))
    return gradients_of([parameter for parameter in parameters if id(parameter) not in inside])
