"""Find how the rows of a batch differ in shape and padding, which is where a split most often goes wrong."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import Batch, tensors
from oomguard.batches.containers import Branch
from oomguard.batches.leaves import Path, element_count
from oomguard.batches.tree import leaves, tree_of
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_plain
from oomguard.memory.readback import HostCopy

IGNORED_LABEL = -100
_MAX_FIELDS = 8
_SAMPLED_POSITIONS = 64


def label_counts(batch: Any) -> list[Tensor]:
    """Count the labels that are not ignored in each int64 field, with and without each row's first."""
    kept = [field != IGNORED_LABEL for field in _fields(batch) if field.dtype is torch.int64]
    return [labels.sum() for field in kept for labels in (field, field[..., 1:] if field.ndim > 1 else field)]


class Shapes:
    """The kind of shape that a batch has. Build it before a forward pass, so that the two share one wait.

    Without uneven padding, a mean over tokens looks like a mean over rows. Without samples of different
    shapes, a step that pads to its largest looks like one that does not. `padded` has the index and the
    padding value of each field that earlier batches have shown to be padded unevenly.
    """

    def __init__(self, batch: Batch, padded: frozenset[tuple[int, int]]) -> None:
        self._batch, self._padded, self._answers = batch, padded, {}
        for index, field in enumerate(_fields(batch.tensors())):
            markers = [IGNORED_LABEL] * (field.dtype is torch.int64) + [0] * (field.ndim == 2)
            markers = [marker for marker in markers if (index, marker) not in padded]
            thinned = _thinned(field) if markers else field
            for marker in markers:
                marks = thinned == marker
                self._answers[index, marker] = HostCopy((marks != marks[0]).any())
        self._ragged = dict(_ragged_fields(tree_of(batch.whole()), batch.rows))
        self.form: Hashable = frozenset(self._ragged), bool(batch.loads())  # What shows without a wait.

    def padded(self) -> frozenset[tuple[int, int]]:
        return self._padded | {key for key, answer in self._answers.items() if answer.item()}

    def kind(self) -> Hashable:
        return self.padded(), self.form

    def most_different_rows(self) -> tuple[int, int] | None:
        """The smaller and the larger of the two neighbouring samples that differ most. None if none do."""
        fields = [*self._ragged.values(), *filter(None, [self._batch.loads()])]
        if not fields:
            return None
        sizes = max(fields, key=lambda sizes: max(sizes) - min(sizes))
        first = max(range(len(sizes) - 1), key=lambda row: abs(sizes[row] - sizes[row + 1]))
        return (first, first + 1) if sizes[first] <= sizes[first + 1] else (first + 1, first)


def _ragged_fields(tree: Any, rows: int | None, path: Path = ()) -> Iterator[tuple[Path, list[int]]]:
    """The elements of each sample, for each field of a list of samples in which their shapes differ."""
    if not isinstance(tree, Branch) or tree.plain:
        return
    if not tree.is_sequence or len(tree.children) != rows:
        for key, child in zip(tree.keys, tree.children, strict=True):
            yield from _ragged_fields(child, rows, (*path, key))
        return
    samples = [{inner: one for inner, one in leaves(child) if is_array(one)} for child in tree.children]
    for inner in samples[0]:
        if all(inner in one for one in samples) and len({one[inner].shape for one in samples}) > 1:
            yield (*path, *inner), [element_count(one[inner]) for one in samples]


def _thinned(field: Tensor) -> Tensor:
    """A view of a few positions in each row, the last among them. This runs when memory is short."""
    count = round(_SAMPLED_POSITIONS ** (1 / max(field.ndim - 1, 1)))
    steps = [(size, -(-size // count)) for size in field.shape[1:]]
    return field[(slice(None), *(slice((size - 1) % step, None, step) for size, step in steps))]


def _fields(batch: Any) -> list[Tensor]:
    return [one for one in tensors(batch) if is_plain(one) and one.ndim and one.numel()][:_MAX_FIELDS]
