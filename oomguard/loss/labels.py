"""Counts the labels and finds the padding in a batch, for losses whose graph shows no denominator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from oomguard.batches import tensors
from oomguard.introspection.tensors import is_plain
from oomguard.memory.readback import HostCopy

IGNORED_LABEL = -100
_MAX_FIELDS = 8
_SAMPLED_POSITIONS = 64


def label_counts(batch: Any) -> list[Tensor]:
    """Count the labels that are not ignored in each int64 field, with and without each row's first."""
    kept = [field != IGNORED_LABEL for field in _fields(batch) if field.dtype is torch.int64]
    return [labels.sum() for field in kept for labels in (field, field[..., 1:] if field.ndim > 1 else field)]


class UnevenPadding:
    """Finds the fields whose rows are padded differently.

    Without such a field, a mean over tokens looks like a mean over rows. Build this before a forward
    pass, so that the result arrives from the device with that pass's loss.
    """

    def __init__(self, batch: Any, known: frozenset[tuple[int, int]]) -> None:
        self._known, self._answers = known, {}
        for index, field in enumerate(_fields(batch)):
            markers = [IGNORED_LABEL] * (field.dtype is torch.int64) + [0] * (field.ndim == 2)
            markers = [marker for marker in markers if (index, marker) not in known]
            thinned = _thinned(field) if markers else field
            for marker in markers:
                marks = thinned == marker
                self._answers[index, marker] = HostCopy((marks != marks[0]).any())

    def so_far(self) -> frozenset[tuple[int, int]]:
        """The index and padding value of each such field, in this batch or among those `known`."""
        return self._known | {key for key, answer in self._answers.items() if answer.item()}


def _thinned(field: Tensor) -> Tensor:
    """A view of a few positions in each row, the last among them. This runs when memory is short."""
    count = round(_SAMPLED_POSITIONS ** (1 / max(field.ndim - 1, 1)))
    steps = [(size, -(-size // count)) for size in field.shape[1:]]
    return field[(slice(None), *(slice((size - 1) % step, None, step) for size, step in steps))]


def _fields(batch: Any) -> list[Tensor]:
    return [one for one in tensors(batch) if is_plain(one) and one.ndim and one.numel()][:_MAX_FIELDS]
