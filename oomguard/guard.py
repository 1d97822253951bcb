"""This module defines `Guard`, for a plain PyTorch loop, and the base class of every guard."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from typing_extensions import Unpack

from oomguard.diagnostics.journal import Journal, Stats
from oomguard.diagnostics.report import plot, report, status
from oomguard.engine.context import Backward, Step
from oomguard.engine.core import Core
from oomguard.engine.disabled import NoAdapter, PlainCore
from oomguard.engine.loss_scale import LossScale
from oomguard.errors import OutOfRemedies
from oomguard.log import logger
from oomguard.options import GivenOptions, Options
from oomguard.patching import route_while_alive, weakly
from oomguard.resume.formats import pack_state, read_state
from oomguard.resume.loop import LoopAdapter
from oomguard.tensors import parameters_of


class BaseGuard:
    """Every guard inherits its statistics, its report and its stored state from this class."""

    _journal: Journal
    _options: Options
    # A Trainer's guard has a core only during a run, and keeps what the last one knew in between.
    _core: Core | None = None
    _learned: Mapping[str, Any] = {}
    _other_ranks: Mapping[int, str] = {}

    @property
    def stats(self) -> Stats:
        self._journal.catch_up()
        return self._journal.stats

    @property
    def status(self) -> str:
        """A few words for a progress bar on the remedies that are on. It is empty if none is."""
        return status(self._journal)

    def report(self) -> str:
        """Say what happened, what it cost, whether the result is exact, and how to avoid the OOMs."""
        if not self._options.enabled:
            return "oomguard: this guard is off (enabled=False)."
        self._journal.catch_up()
        return report(
            self._journal, self._other_ranks if self._core is None else self._core.ranks.summaries()
        )

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw memory and micro-batch size over the steps, into a file or else a figure that is returned."""
        return plot(self._journal.history, path)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """IPython and notebooks show a guard as its report."""
        printer.text(self.report())

    def state_dict(self) -> dict[str, Any]:
        return pack_state(self._journal.state_dict(), self._remedies_state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        journal, self._learned = read_state(state_dict)
        if self._core is not None:
            self._core.load_remedies_state(self._learned)
        self._journal.load_state_dict(journal)

    def _remedies_state(self) -> Mapping[str, Any]:
        return self._learned if self._core is None else self._core.remedies_state()


class Guard(BaseGuard):
    """A guard lets a training or inference loop survive running out of memory.

    Args:
        model: Everything that the step trains. Pass the DDP wrapper where there is one.
        optimizer: The optimizer that `step` uses by default.
        scaler: The loop's `GradScaler`, if it has one. The guard scales, unscales and updates it.
        **options: See `docs/reference.md`.
    """

    _core: Core  # Only if it is enabled.
    _calls: Core | PlainCore  # The core, or with `enabled=False` one that only makes the plain calls.
    _adapter: LoopAdapter | NoAdapter = NoAdapter()

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scaler: GradScaler | None = None,
        **options: Unpack[GivenOptions],
    ) -> None:
        self._options = parsed = Options.parse(options)
        self._optimizer = optimizer
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._journal = Journal()
        optimizers = [] if optimizer is None else [self._inner(optimizer)]
        if parsed.enabled:
            self._calls = self._core = Core(model, optimizers, parsed, self._journal, self._mixed_precision())
            self._protect(model, optimizers)
        else:
            self._calls = PlainCore(model, optimizers)
        self._scale = None if self._scaler is None else LossScale(self._calls, self._scaler)

    def backward(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        """Run `fn(batch)` and its backward pass, in micro-batches if it does not fit whole.

        `fn` returns the loss, or a mapping with a "loss" key. This returns the same for the whole batch,
        detached, or None if the batch was skipped.
        """
        backward = Backward(self._backpropagate, self._scaler)
        if self._scale is not None:
            self._scale.before_backward()
        with self._adapter.in_call:
            self._adapter.before_training(batch)
            outcome = self._calls.train(Step(fn), batch, backward)
        return None if outcome is None else outcome.output

    def run(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        """Return `fn(batch)`, computed without gradients, in micro-batches if need be. Thread-safe."""
        try:
            self._adapter.before_evaluation(batch)
            with torch.no_grad():
                outcome = self._calls.evaluate(Step(fn), batch)
        except OutOfRemedies as stop:
            self._journal.died(stop)
            raise
        return None if outcome is None else outcome.output

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, optimizer: Optimizer | None = None
    ) -> Tensor | None:
        """Clip all gradients, or only `optimizer`'s, after unscaling them. Returns their norm."""
        model_index = self._calls.model_index
        if optimizer is None:
            parameters, optimizers = model_index.parameters(), model_index.optimizers
        else:
            parameters, optimizers = parameters_of(optimizer), [self._inner(optimizer)]
        with self._adapter.in_call:
            if self._scale is not None:
                return self._scale.clip_grad_norm_(parameters, optimizers, max_norm, norm_type)
            return self._calls.clip_grad_norm_(parameters, max_norm, norm_type)

    def step(self, optimizer: Optimizer | None = None, closure: Callable[[], Any] | None = None) -> Any:
        """Step the optimizer exactly once. A `closure` should call `backward` on this guard."""
        optimizer = optimizer or self._optimizer
        if optimizer is None:
            raise ValueError("There is no optimizer to step. Give one to the guard, or to `step`.")
        if self._scaler is not None and closure is None and not _has_gradients(optimizer):
            return None  # The batch was skipped, and the scaler would raise at having nothing to check.
        self._adapter.before_step(self._inner(optimizer))
        with self._adapter.in_call:
            if closure is not None:
                self._adapter.before_training(None)
            result = self._calls.step(
                self._inner(optimizer), self._scaler, partial(self._step, optimizer, closure)
            )
        self._adapter.has_stepped(optimizer)
        return result

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._adapter.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._adapter.load_state_dict(state_dict)

    def _page_calls_of(self, owner: object, name: str) -> None:
        """Let a method load more than fits on the device, for as long as this guard lives."""
        offloader = self._core.offloader
        if offloader.can_page(self._core.model_index.device(), runs_test=False):
            route_while_alive(self, owner, name, partial(_call_paged, weakly(offloader.paging), f"`{name}`"))

    # A framework's guard overrides these.

    def _protect(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Set up all that a guard does without being called."""
        self._journal.share_with(self._core.ranks)
        for one in optimizers:
            self._page_calls_of(one, "load_state_dict")
        self._adapter = self._make_adapter(model)
        # A loop never says that it has ended, but its guard goes away or the process exits.
        # The core is held weakly, or a model that holds its guard could never be freed.
        weakref.finalize(self, _end_of_run, weakref.ref(self._core), self._journal, id(_uncaught_error()))

    def _make_adapter(self, model: nn.Module) -> LoopAdapter:
        return LoopAdapter(self._core, model, self._scaler)

    def _backpropagate(self, loss: Tensor) -> None:
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        arguments: dict[str, Any] = {} if closure is None else {"closure": closure}
        return (
            optimizer.step(**arguments) if self._scale is None else self._scale.step(optimizer, **arguments)
        )

    def _inner(self, optimizer: Optimizer) -> Optimizer:
        """Return the optimizer inside a framework's wrapper."""
        return optimizer

    def _mixed_precision(self) -> bool:
        return self._scaler is not None


def _call_paged(
    paging: Callable[[str], Any], place: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with paging(place):
        return method(*args, **kwargs)


def _end_of_run(core: weakref.ref[Core], journal: Journal, error_at_start: int) -> None:
    if (living := core()) is not None:
        living.close()
    if (error := _uncaught_error()) is not None and id(error) != error_at_start:
        journal.died(error)
    if journal.ooms_by_phase:
        journal.catch_up()
        logger.info(report(journal, {}))


def _uncaught_error() -> BaseException | None:
    """Return the error with which the process is ending, or the last that a notebook has shown."""
    return getattr(sys, "last_value", None)


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))
