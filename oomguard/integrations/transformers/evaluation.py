"""The Trainer's `prediction_step` runs in micro-batches here, and returns the whole batch's result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from oomguard.core import Core
from oomguard.errors import Diagnosis
from oomguard.integrations.accelerate.transfer import moved_or_left
from oomguard.integrations.transformers.internals import Internals, Paged
from oomguard.integrations.transformers.trl import coupling, is_paired
from oomguard.step.interface import Step

# What `prediction_step` returns. The logits may be generated tokens.
_FIELDS = ("eval_loss", "logits", "labels")


class PredictionStep:
    """This class runs `prediction_step` through the core, and joins the losses, logits and labels."""

    def __init__(self, trainer: Any, core: Callable[[], Core], paged: Paged) -> None:
        self._paged = paged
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
