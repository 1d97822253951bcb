"""This module runs the Trainer's `training_step` and `prediction_step` through the core.

`training_step` is separated into a repeatable forward pass and a backward pass. `prediction_step` runs in
micro-batches and returns the whole batch's result, and what evaluation collects moves to the host if it must.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
import transformers.trainer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Trainer
from transformers.trainer_pt_utils import EvalLoopContainer

from oomguard.batches import tensors
from oomguard.batches.tree import Path
from oomguard.diagnostics.recognise import is_oom
from oomguard.engine.context import Backward, Step
from oomguard.engine.core import Core
from oomguard.errors import Diagnosis
from oomguard.host_copies import HostCopy
from oomguard.integrations.accelerate.loaders import moved_or_left
from oomguard.integrations.transformers.internals import Paged, TrainerInternals
from oomguard.objects import class_names
from oomguard.paging.page_table import is_offloaded
from oomguard.patching import patched
from oomguard.split.calls import STATE

# What `prediction_step` returns. The logits may be generated tokens.
_FIELDS = ("eval_loss", "logits", "labels")
_PAIRING = {"DataCollatorForPreference", "DataCollatorForVisionPreference"}
_KTO = 'KTO estimates its KL term from the whole batch. Its `loss_type="apo_zero_unpaired"` has no such term.'


def is_paired(trainer: Any) -> bool:
    """Whether this is one of TRL's whose batches have all the chosen rows, and then all the rejected."""
    trainers = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.trainer."))
    is_pairing = any(kind.__name__ in ("DPOTrainer", "RewardTrainer") for kind in trainers)
    return is_pairing or bool(class_names(trainer.data_collator) & _PAIRING)


def coupling(trainer: Any) -> str | None:
    """KTO's estimate is 0 at first and often later, so a check of the split may agree by chance."""
    is_kto = "KTOTrainer" in class_names(trainer) and getattr(trainer, "calculate_KL", False)
    return _KTO if is_kto else None


def is_log(path: Path) -> bool:
    """Whether this is in the lists, by mode and name, to which a training step of TRL's adds its logs."""
    return path[0] == STATE and "._metrics['train']" in path[1]


class TrainingStep:
    """This class guards the `training_step` that calls `backward`. Overrides around that one run once."""

    def __init__(self, trainer: Any, core: Callable[[], Core], paged: Paged) -> None:
        self._paged = paged
        self._trainer, self._core, self._internals = trainer, core, TrainerInternals(trainer)
        self._owner: Any = next(filter(_calls_backward, type(trainer).__mro__))
        self._is_paired, self._coupling = is_paired(trainer), coupling(trainer)
        self._backward_options: dict[str, Any] = {}
        # For each call on this batch, the loss returned and the loss backpropagated. They may differ.
        self._reports: list[tuple[Tensor, Tensor]] = []
        self._copies: list[tuple[HostCopy, HostCopy]] = []  # Of the first of those.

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
        self._reports, self._copies = [], []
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
        self._copy_reports()
        for reported, own in self._copies[-micro_batches:]:
            if 0 < abs(own.item()) < math.inf:
                return loss * float(reported.item() / own.item())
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
            self._copy_reports()

    def _copy_reports(self) -> None:
        new = self._reports[len(self._copies) :]
        self._copies += [(HostCopy(reported), HostCopy(own)) for reported, own in new]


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


class PredictionStep:
    """This class runs `prediction_step` through the core, and joins the losses, logits and labels."""

    def __init__(self, trainer: Any, core: Callable[[], Core], paged: Paged) -> None:
        self._paged = paged
        self._trainer, self._core, self._internals = trainer, core, TrainerInternals(trainer)
        self._is_paired, self._coupling = is_paired(trainer), coupling(trainer)

    def run(
        self,
        step: Callable[..., Any],
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Raw examples become a batch first. GRPO generates there, which must see all the prompts together.
        is_raw = not isinstance(inputs, Mapping)
        if is_raw:
            inputs = self._internals.prepare(inputs, partial(moved_or_left, core=self._core), self._paged)
        # Count once, or ranks that split differently would make different numbers of collectives.
        items = self._internals.count_items(inputs)

        def forward(micro_batch: Any) -> dict[str, Any]:
            with (
                self._internals.counting_items_as(items),
                self._internals.already_prepared(micro_batch) if is_raw else nullcontext(),
            ):
                outputs = step(model, micro_batch, prediction_loss_only, *args, **kwargs)
            return dict(zip(_FIELDS, outputs, strict=True))

        guarded = Step(
            forward,
            self._trainer.compute_loss,
            align=self._padded,
            is_paired=self._is_paired,
            coupling=self._coupling,
        )
        outcome = self._core().evaluate(guarded, inputs)
        return self._skip(prediction_loss_only) if outcome is None else tuple(outcome.output.values())

    def _padded(self, outputs: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
        """Pad to one width, since `generate` pads only to the longest sequence of each micro-batch."""
        generates = getattr(self._trainer.args, "predict_with_generate", False)
        if not generates or not all(isinstance(output["logits"], Tensor) for output in outputs):
            return outputs
        config = self._trainer.model.generation_config
        end = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
        padding = end if config.pad_token_id is None else config.pad_token_id
        # Beam search takes a padding token of 0 for none. The Trainer then pads with it all the same.
        filler = end if not padding and end is not None and self._internals.beams() > 1 else padding
        parts = [output["logits"] for output in outputs]
        lengths = [_length(part, padding) if filler != padding else part.shape[-1] for part in parts]
        longest, width = max(lengths), max(part.shape[-1] for part in parts)
        filled = (
            F.pad(one[..., :n], (0, longest - n), value=filler) for one, n in zip(parts, lengths, strict=True)
        )
        padded = (F.pad(one, (0, width - longest), value=padding) for one in filled)
        return [output | {"logits": tokens} for output, tokens in zip(outputs, padded, strict=True)]

    def _skip(self, prediction_loss_only: bool) -> tuple[None, None, None]:
        if prediction_loss_only and self._trainer.args.world_size == 1:
            return None, None, None
        reason = (
            'on_failure="skip" cannot drop this evaluation batch: the Trainer would gather predictions that '
            "no longer line up with the samples, or wait for this rank's."
        )
        raise self._core().stopper.stop([reason], Diagnosis(), None)


def _length(tokens: Tensor, padding: int) -> int:
    """Return the number of columns up to the last that holds more than padding."""
    return int((tokens != padding).any(0).cumsum(0).argmax()) + 1


def collecting_for(core: Callable[[], Core]) -> AbstractContextManager[None]:
    """The Trainer keeps its containers in local variables, so their class is the only way to them."""
    return patched(transformers.trainer, "EvalLoopContainer", partial(_Container, core))


class _Container(EvalLoopContainer):
    """This joins each batch to all before it. Once those are on the host, it starts a new part."""

    def __init__(self, core: Callable[[], Core], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._core, self._earlier_parts = core, list[Any]()

    def add(self, new: Any) -> None:
        core = self._core()
        core.offloader.collectors.add(self)
        if self.do_nested_concat and any(map(is_offloaded, tensors(self.tensors))):
            self._start_new_part()
        try:
            return super().add(new)
        except Exception as error:
            if not is_oom(error) or not core.offloader.move(self.collected(), skip_scan=True):
                raise
            core.note_paged("the collecting of results", error)
        self._start_new_part()
        super().add(new)

    def collected(self) -> list[Tensor]:
        return list(tensors([*self._earlier_parts, self.tensors]))

    def to_cpu_and_numpy(self) -> None:
        self._start_new_part()
        while self._earlier_parts:
            self.tensors = self._earlier_parts.pop(0)
            super().to_cpu_and_numpy()

    def _start_new_part(self) -> None:
        if self.tensors is not None:
            self._earlier_parts.append(self.tensors)
        self.tensors: Any = None
