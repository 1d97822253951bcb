"""What the guard knows about TRL's trainers: which of them stack pairs, and where they keep their logs."""

from __future__ import annotations

from typing import Any

from oomguard.batches.leaves import Path
from oomguard.introspection.objects import class_names
from oomguard.split.calls import STATE

_PAIRING = {"DataCollatorForPreference", "DataCollatorForVisionPreference"}
_KTO = 'KTO estimates its KL term from the whole batch. Its `loss_type="apo_zero_unpaired"` has no such term.'


def is_paired(trainer: Any) -> bool:
    """Whether its batches have all the chosen rows first, and then all the rejected ones."""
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
