"""Count the labels of a batch, for a fused loss that divides by them where the graph cannot show it."""

from __future__ import annotations

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import tensors
from oomguard.introspection.tensors import is_dense

IGNORED_LABEL = -100
_MAX_FIELDS = 8


def label_counts(batch: Any) -> list[Tensor]:
    """For each field that may hold labels, those not ignored: all, and all but each row's first."""
    kept = [field != IGNORED_LABEL for field in _possible_labels(batch)]
    return [labels.sum() for field in kept for labels in (field, field[..., 1:] if field.ndim > 1 else field)]


def has_uneven_labels(batch: Any) -> bool:
    """Whether the rows differ in their numbers of labels. If not, a mean over rows looks just the same."""
    counts = ((field != IGNORED_LABEL).reshape(len(field), -1).sum(1) for field in _possible_labels(batch))
    return any(count.min() != count.max() for count in counts)


def _possible_labels(batch: Any) -> list[Tensor]:
    fields = (
        one
        for one in tensors(batch)
        if one.dtype is torch.int64 and is_dense(one) and one.ndim and one.numel()
    )
    return list(islice(fields, _MAX_FIELDS))
