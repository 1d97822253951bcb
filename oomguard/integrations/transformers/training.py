"""The Trainer's `training_step` is separated here into a repeatable forward pass and a backward pass."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Trainer

from oomguard.core import Core
from oomguard.integrations.accelerate.transfer import moved_or_left
from oomguard.integrations.transformers.internals import Internals, Paged
from oomguard.integrations.transformers.trl import coupling, is_log, is_paired
from oomguard.memory.readback import Scalars
from oomguard.patching import patched
from oomguard.step.interface import Backward, Step


class TrainingStep:
    """This class guards the `training_step` that calls `backward`. Overrides around that one run once."""

    def __init__(self, trainer: Any, core: Callable[[], Core], paged: Paged) -> None:
        self._paged = paged
        self._trainer, self._core, self._internals = trainer, core, Internals(trainer)
        self._owner: Any = next(filter(_calls_backward, type(trainer).__mro__))
        self._is_paired, self._coupling = is_paired(trainer), coupling(trainer)
        self._backward_options: dict[str, Any] = {}
        # For each call on this batch, the loss returned and the loss backpropagated. They may differ.
        self._reports: list[tuple[Tensor, Tensor]] = []
        self._scalars = Scalars()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Insert a class just before the owner in the MRO, since `super()` ignores instance attributes."""
        trainer, own = self._trainer, type(self._trainer)

        def training_step(_: Any, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
            return self._run(model, inputs, *args, **kwargs)

        names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
        guarded = type(own.__name__, (self._owner,), names | {"training_step": training_step})
        trainer.__class__ = guarded if own is self._owner else type(own.__name__, (own, guarded), names)
        try:
            yield
        finally:
            trainer.__class__ = own
            delattr(guarded, "training_step")  # Caches keep the class, which must not keep the Trainer.

    def _run(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if self._owner is Trainer:
            self._enter_training_mode(model)
            inputs = self._internals.prepare(inputs, partial(moved_or_left, core=self._core), self._paged)
        step = Step(
            lambda micro_batch: self._forward(model, micro_batch, *args, **kwargs),
            trainer.compute_loss,
            is_optional=is_log,
            is_paired=self._is_paired,
            coupling=self._coupling,
        )
        backward = Backward(
            lambda loss: accelerator.backward(loss, **self._backward_options),
            scaler=accelerator.scaler,
        )
        self._reports, self._scalars = [], Scalars()
        outcome = self._core().train(step, inputs, backward)
        with self._core().bookkeeping():
            if outcome is not None and outcome.output is not None:
                return self._as_reported(outcome.output, len(outcome.sizes))
            # The Trainer's filter keeps NaN out of the logged mean, which a 0 would lower.
            left_out = math.nan if outcome is None and trainer.args.logging_nan_inf_filter else 0.0
            return torch.full((), left_out, device=trainer.args.device)

    def _as_reported(self, loss: Tensor, micro_batches: int) -> Tensor:
        """Scale the loss to what the step would have returned for the whole batch."""
        if self._reports and micro_batches == 1:
            return self._reports[-1][0]
        for reported, own in map(self._scalars.read_all, self._reports[-micro_batches:]):
            if 0 < abs(own) < math.inf:
                return loss * float(reported / own)
        return loss

    def _enter_training_mode(self, model: nn.Module) -> None:
        """Do this early: the plan depends on BatchNorm's mode, and some optimizers change parameters."""
        if not self._trainer.model.training:
            model.train()
        if callable(getattr(self._trainer.optimizer, "train", None)):
            self._trainer.optimizer.train()

    def _forward(self, model: nn.Module, micro_batch: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        """Run the step with its backward pass held back, and return the loss that it was called on."""
        trainer = self._trainer
        losses: list[Tensor] = []

        def hold_back(loss: Tensor, **options: Any) -> None:
            if losses:
                refuse_step(self._owner, "calls `backward` more than once")
            losses.append(loss)
            self._backward_options = options
            if self._owner is not Trainer:
                scope.enter_context(_RefuseParameterUse(self._owner))

        with ExitStack() as scope:
            if self._owner is Trainer:
                scope.enter_context(self._internals.already_prepared(micro_batch))
            scope.enter_context(patched(trainer.accelerator, "backward", hold_back))
            reported = self._owner.training_step(trainer, model, micro_batch, *args, **kwargs)
        if self._owner is not Trainer:
            self._note_report(reported, losses)
        return losses.pop() if losses else None

    def _note_report(self, reported: Tensor, losses: Sequence[Tensor]) -> None:
        if not losses:
            if reported.item() != 0:
                refuse_step(self._owner, "returns a loss without calling `self.accelerator.backward` on it")
            return
        self._reports.append((reported.detach(), losses[0].detach()))
        if len(self._reports) > 1:  # The batch may be split, so copy these to the host along with the loss.
            self._scalars.prefetch(chain.from_iterable(self._reports[-2:]))


class _RefuseParameterUse(TorchFunctionMode):
    """This mode refuses the use of parameters after a step's `backward`, since that call is postponed."""

    def __init__(self, owner: type) -> None:
        super().__init__()
        self._owner = owner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(leaf, nn.Parameter) for leaf in torch.utils._pytree.tree_leaves((args, kwargs))):
            refuse_step(self._owner, "uses the weights or their gradients after `backward`")
        return func(*args, **(kwargs or {}))


def _calls_backward(kind: type) -> bool:
    code = getattr(inspect.unwrap(vars(kind).get("training_step", len)), "__code__", None)
    return kind is Trainer or (code is not None and "backward" in code.co_names)


def refuse_step(kind: type, fault: str) -> NoReturn:
    raise ValueError(
        f"oomguard cannot retry `{kind.__name__}.training_step`, which {fault}. Let it call "
        "`super().training_step(...)` for each forward and backward pass, and put the loss in "
        "`compute_loss`. Whatever it does around that call runs once for each batch."
    )
