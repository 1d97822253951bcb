"""A checkpoint keeps the gradients of an unfinished window, or of an optimizer step that failed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.distributed.control_group import ControlGroup
from oomguard.introspection.objects import is_instance
from oomguard.introspection.tensors import parameters_of


def trained(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """Return the model's parameters by name, and any others that the optimizers train by their index."""
    named: dict[int, tuple[str, Tensor]] = {id(p): (name, p) for name, p in model.named_parameters()}
    for which, optimizer in enumerate(optimizers):
        for index, parameter in enumerate(parameters_of(optimizer)):
            named.setdefault(id(parameter), (f"optimizers.{which}.{index}", parameter))
    return dict(named.values())


def collect_gradients(parameters: Mapping[str, Tensor], control_group: ControlGroup) -> dict[str, Tensor]:
    """Return the mean of the ranks' gradients, on the first rank.

    The window's end takes that mean anyway, so one copy of it can replace every rank's own gradients.
    """
    present = {name for name, parameter in parameters.items() if parameter.grad is not None}
    anywhere = set().union(*control_group.share(present))
    gradients = {}
    for name in filter(anywhere.__contains__, parameters):
        own = control_group.together(partial(_share_of, parameters[name].grad, control_group.count))
        if shares := [share for share in control_group.collect(own) if share is not None]:
            gradients[name] = reduce(torch.add, shares)
    return gradients


def restore_gradients(parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.grad = None
        if name in gradients:
            parameter.grad = _placed_like(parameter, gradients[name])


def whole(value: Any) -> Any:
    """Return `value` with every sharded tensor in it gathered on the host. All ranks must call this."""
    if isinstance(value, dict):
        return type(value)((key, whole(item)) for key, item in value.items())
    return value.full_tensor().cpu() if _is_sharded(value) else value


class PendingStep:
    """A pending step is an optimizer step that failed before the stop, and that the resumed run must make.

    Its batch runs again, so that hooks and logs see it. Just before the update, the gradients and the
    buffers are replaced by the saved ones, which include that batch already.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, restore: Callable[[], None]) -> None:
        self._model, self._optimizer, self._restore = model, optimizer, restore
        self._buffers = {name: buffer.to("cpu", copy=True) for name, buffer in model.named_buffers()}
        self._hook = optimizer.register_step_pre_hook(self._before_step)
        self._pending = True

    def take_over(self) -> Optimizer | None:
        """If the run stops again before the step, restore the saved state now and return the optimizer."""
        was_pending = self._pending
        self._restore_once()
        return self._optimizer if was_pending else None

    def close(self) -> None:
        self._hook.remove()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            self._restore_once()
            return None

        def then_restore() -> Any:
            loss = closure()
            self._restore_once()
            return loss

        return args[:1], kwargs | {"closure": then_restore}

    @torch.no_grad()
    def _restore_once(self) -> None:
        if self._pending:
            self._pending = False
            self._restore()
            for name, buffer in self._model.named_buffers():
                if name in self._buffers and self._buffers[name].shape == buffer.shape:
                    buffer.copy_(self._buffers[name])


def _share_of(gradient: Tensor | None, ranks: int) -> Any:
    if gradient is None:
        return None
    gradient = whole(gradient.detach())
    return gradient if ranks == 1 else gradient.cpu() / ranks


def _is_sharded(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def _placed_like(parameter: Any, gradient: Tensor) -> Any:
    if _is_sharded(parameter):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute(gradient, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return gradient.to(parameter.device)
