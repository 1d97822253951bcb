"""The Trainer's `prediction_step` runs in micro-batches here, and returns the whole batch's result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from oomguard.batches import Batch, number_like
from oomguard.core import Core
from oomguard.errors import Diagnosis
from oomguard.integrations.accelerate.transfer import moved_or_left
from oomguard.integrations.transformers.internals import Internals
from oomguard.integrations.transformers.trl import TrlLogs, coupling, is_paired
from oomguard.loss.labels import IGNORED_LABEL
from oomguard.step.batch_run import hints_for
from oomguard.step.interface import Step

_LOSS = "eval_loss"


class _Prediction(NamedTuple):
    """This holds what `prediction_step` returned for a micro-batch, and its share of the batch's loss."""

    outputs: tuple[Any, Any, Any]  # The loss, the logits or generated tokens, and the labels.
    share: float


class PredictionStep:
    """This class runs `prediction_step` through the core, and joins the losses, logits and labels."""

    def __init__(self, trainer: Any, core: Callable[[], Core]) -> None:
        self._trainer, self._core, self._internals = trainer, core, Internals(trainer)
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
            inputs = self._internals.prepare(inputs, partial(moved_or_left, core=self._core))
        # Count once, or ranks that split differently would make different numbers of collectives.
        items = self._internals.count_items(inputs)
        whole = copy.copy(inputs)  # An attempt may pop the labels.
        total = cache(lambda: self._count(whole))

        def forward(micro_batch: Any) -> _Prediction:
            share = 1.0 if micro_batch is inputs else self._share(micro_batch, whole, total)
            # With its share of the items, a loss that divides by them adds up as a mean does.
            with (
                self._internals.counting_items_as(items if items is None or share == 1 else items * share),
                self._internals.already_prepared(micro_batch) if is_raw else nullcontext(),
            ):
                return _Prediction(step(model, micro_batch, prediction_loss_only, *args, **kwargs), share)

        logs = TrlLogs(self._trainer)
        guarded = Step(
            logs.noting(forward),
            self._trainer.compute_loss,
            join=self._join,
            show=_by_name,
            is_paired=self._is_paired,
            coupling=self._coupling,
        )
        outcome = self._core().evaluate(guarded, inputs)
        with self._core().bookkeeping():
            logs.fold(outcome)
        return self._skip(prediction_loss_only) if outcome is None else outcome.output.outputs

    def _share(self, micro_batch: Any, whole: Any, total: Callable[[], float]) -> float:
        """Return the factor with which this micro-batch's loss counts in the batch's."""
        options = self._core().options
        if options.weighting == "sum":
            return 1.0
        if options.weighting != "samples" and total():
            return self._count(micro_batch) / total()
        hints = hints_for(self._core().model_index, self._is_paired, is_sharded=False)
        batches = (Batch(data, options.batch_dim, options.split) for data in (micro_batch, whole))
        own, everyone = (batch.look_closer(hints).rows or 1 for batch in batches)
        return own / everyone

    def _count(self, inputs: Any) -> float:
        weighting = self._core().options.weighting
        return float(weighting(inputs) if callable(weighting) else self._targets(inputs))

    def _targets(self, inputs: Any) -> float:
        """Count the labels, for a loss whose denominator the core cannot trace. Return 0 if unknown."""
        labels = inputs.get("shift_labels", inputs.get("labels")) if isinstance(inputs, Mapping) else None
        if not isinstance(labels, Tensor):
            return 0
        if _is_causal(self._trainer.model) and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return int(labels.ne(IGNORED_LABEL).sum())

    def _join(
        self,
        results: Sequence[_Prediction],
        whole_values: Mapping[str, float],
        join: Callable[[Sequence[Any]], Any],
    ) -> _Prediction:
        losses, predictions, labels = zip(*(result.outputs for result in results), strict=True)
        weighted = (loss * one.share for loss, one in zip(losses, results, strict=True) if one.share)
        if _LOSS in whole_values:
            loss = number_like(losses, whole_values[_LOSS])
        else:
            loss = None if losses[0] is None else sum(weighted)
        named = [{"logits": a, "labels": b} for a, b in zip(self._padded(predictions), labels, strict=True)]
        joined = join(named)
        return _Prediction((loss, joined["logits"], joined["labels"]), 1.0)

    def _padded(self, predictions: Sequence[Any]) -> Sequence[Any]:
        """Pad to one width, since `generate` pads only to the longest sequence of each micro-batch."""
        generates = getattr(self._trainer.args, "predict_with_generate", False)
        if not generates or not all(isinstance(tokens, Tensor) for tokens in predictions):
            return predictions
        config = self._trainer.model.generation_config
        filler = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
        filler = filler[0] if isinstance(filler, list) else filler
        width = max(tokens.shape[-1] for tokens in predictions)
        return [F.pad(tokens, (0, width - tokens.shape[-1]), value=filler) for tokens in predictions]

    def _skip(self, prediction_loss_only: bool) -> tuple[None, None, None]:
        if prediction_loss_only and self._trainer.args.world_size == 1:
            return None, None, None
        reason = (
            'on_failure="skip" cannot drop this evaluation batch: the Trainer would gather predictions that '
            "no longer line up with the samples, or wait for this rank's."
        )
        raise self._core().stopper.stop([reason], Diagnosis(), None)


def _by_name(result: _Prediction) -> dict[str, Any]:
    return dict(zip((_LOSS, "logits", "labels"), result.outputs, strict=True))


def _is_causal(model: Any) -> bool:
    """Whether the model shifts its labels, so that the first of each row is no target."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
