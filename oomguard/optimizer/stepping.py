"""Choose how each step of an optimizer is protected."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomguard.introspection.parameters import parameters_of
from oomguard.introspection.tensors import versions_of
from oomguard.optimizer import builtin
from oomguard.optimizer.backup import Backup, FirstStepBackup, NoBackup
from oomguard.optimizer.mobility import OffloadPolicy
from oomguard.optimizer.runner import Runner

# After an OOM, a stock optimizer takes this many steps one parameter at a time before it tries all again.
LEAN_STEPS = 100


class Stepping:
    """Steps one optimizer, and remembers how short memory was. Holds no reference to the optimizer."""

    def __init__(self, runner: Runner, optimizer: Optimizer) -> None:
        self._runner, self._mobility = runner, OffloadPolicy(optimizer)
        self._steps = 0
        self._lean_until = 0
        self._short_even_when_lean = False

    def step(self, optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._steps += 1
        if builtin.is_stock(optimizer, step):
            return self._step_stock(optimizer, step, *args, **kwargs)
        weights = parameters_of(optimizer)
        hand_over = partial(self._call_closure, weights, versions_of(weights))
        if args and callable(args[0]):
            args = (partial(hand_over, args[0]), *args[1:])
        if kwargs.get("closure") is not None:
            kwargs["closure"] = partial(hand_over, kwargs["closure"])
        is_first = self._steps == 1 and not any(optimizer.state.values())
        undo = FirstStepBackup(optimizer) if is_first else NoBackup()
        return self._runner.rescued(partial(step, *args, **kwargs), [optimizer], undo, self._mobility)

    def _call_closure(self, weights: list[Tensor], versions: list[int], closure: Callable[[], Any]) -> Any:
        self._runner.weights_in_transit = versions_of(weights) != versions
        try:
            return self._runner.hand_over(closure)
        finally:
            self._runner.weights_in_transit = False

    def _step_stock(
        self, optimizer: Optimizer, step: Callable[[], None], closure: Callable[[], Any] | None = None
    ) -> Any:
        # These optimizers begin with the closure. Called here, it is no part of what may be replayed.
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        lean, ooms = self._steps <= self._lean_until, self._runner.ooms
        with builtin.one_parameter_at_a_time(optimizer) if lean else nullcontext():
            self._update(optimizer, step)
        short = self._runner.ooms > ooms
        self._short_even_when_lean = short and lean
        if short:
            self._lean_until = self._steps + LEAN_STEPS
        return loss

    def _update(self, optimizer: Optimizer, step: Callable[[], None]) -> None:
        if builtin.creates_state(optimizer):
            self._runner.rescued(step, [optimizer], FirstStepBackup(optimizer))
        elif self._short_even_when_lean or (written := builtin.written_by_step(optimizer)) is None:
            self._runner.rescued(step, [optimizer], Backup())
        else:
            self._runner.bare_first(step, written, [optimizer])
