"""What the guard knows about TRL's trainers: which of them stack pairs, and how their logs add up."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from oomguard.integrations.transformers.internals import Internals
from oomguard.introspection.objects import class_names
from oomguard.loss.labels import IGNORED_LABEL
from oomguard.step.interface import Outcome

_PAIRING = {"DataCollatorForPreference", "DataCollatorForVisionPreference"}
_KTO = 'KTO estimates its KL term from the whole batch. Its `loss_type="apo_zero_unpaired"` has no such term.'
_MASKS = ("labels", "completion_mask", "tool_mask")
_OVER_TOKENS = re.compile(r"entropy|kl|mean_token_accuracy|logits/.*|.*clip_ratio(/.*_mean)?")
_EXTREME = re.compile(r"(?<![a-z])(min|max)(?![a-z])")
# In a batch of pairs, these are taken over the chosen half, or over the rejected one.
_HALVES = {"logits/chosen": 0, "mean_token_accuracy": 0, "logits/rejected": 1}


def is_paired(trainer: Any) -> bool:
    """Whether its batches have all the chosen rows first, and then all the rejected ones."""
    trainers = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.trainer."))
    is_pairing = any(kind.__name__ in ("DPOTrainer", "RewardTrainer") for kind in trainers)
    return is_pairing or bool(class_names(trainer.data_collator) & _PAIRING)


def coupling(trainer: Any) -> str | None:
    """KTO's estimate is 0 at first and often later, so a check of the split may agree by chance."""
    is_kto = "KTOTrainer" in class_names(trainer) and getattr(trainer, "calculate_KL", False)
    return _KTO if is_kto else None


class TrlLogs:
    """Gives TRL's logs one value for a split batch, where each of its micro-batches has added one."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._modes = trainer, Internals(trainer).trl_metrics()
        self._lengths = [{name: len(values) for name, values in mode.items()} for mode in self._modes]
        self._masks: list[dict[str, Tensor]] = []  # For each call of the step, those that mark its targets.

    def noting(self, forward: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def note_and_call(data: Any) -> Any:
            fields = data if isinstance(data, Mapping) else {}
            self._masks.append(
                {name: fields[name] for name in _MASKS if isinstance(fields.get(name), Tensor)}
            )
            return forward(data)

        return note_and_call if self._modes else forward

    def fold(self, outcome: Outcome | None) -> None:
        """Call after the batch. The last calls of the step were its micro-batches."""
        if outcome is None or (count := len(outcome.sizes)) == 1 or not self._modes:
            return
        targets = list(map(_targets_in_each_row, self._masks[-count:]))
        for mode, lengths in zip(self._modes, self._lengths, strict=True):
            for name, values in mode.items():
                if len(values) == lengths.get(name, 0) + count:
                    values[-count:] = [
                        _combined(name, values[-count:], self._weights(name, targets, outcome))
                    ]

    def _weights(self, name: str, targets: Sequence[list[int]], outcome: Outcome) -> Sequence[int]:
        if not (_OVER_TOKENS.fullmatch(name) and all(targets)):
            return outcome.sizes
        if name in _HALVES and is_paired(self._trainer):
            targets = [(rows[: len(rows) // 2], rows[len(rows) // 2 :])[_HALVES[name]] for rows in targets]
        return list(map(sum, targets))


def _targets_in_each_row(masks: Mapping[str, Tensor]) -> list[int]:
    if "completion_mask" in masks:
        counted = masks["completion_mask"] * masks.get("tool_mask", 1)
    elif "labels" in masks:
        counted = masks["labels"][..., 1:] != IGNORED_LABEL
    else:
        return []
    return list(counted.sum(-1).flatten().tolist())


def _combined(name: str, values: Sequence[float], weights: Sequence[int]) -> float:
    known = [(value, weight) for value, weight in zip(values, weights, strict=True) if not math.isnan(value)]
    if known and (extreme := _EXTREME.search(name)):
        return (min if extreme[0] == "min" else max)(value for value, _ in known)
    total = sum(weight for _, weight in known)
    return sum(value * weight for value, weight in known) / total if total else values[0]
