"""Texts that lie end to end, as `DataCollatorWithFlattening` and TRL's packing and `padding_free` make."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from oomguard.batches.containers import Branch
from oomguard.batches.layout import refuse
from oomguard.batches.stock.base import Spans, StockLayout
from oomguard.batches.tree import build
from oomguard.introspection.objects import is_array

_OFFSETS = re.compile(r"cu_seq_?lens(_[qk])?")
_LONGEST = re.compile(r"max_(length|seq_?len)(_[qk])?")


def find(tree: Branch, fields: Mapping[str, Any]) -> Packed | None:
    """In one row the samples are its texts. Several rows are cut between rows, with their offsets."""
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    ids = tensors.get("input_ids", tensors.get("position_ids"))
    if ids is None or ids.ndim not in (1, 2):
        return None
    rows, width = (1, *ids.shape)[-2:]
    listed = [value.tolist() for name, value in tensors.items() if _OFFSETS.fullmatch(str(name))]
    offsets = sorted(set(listed[0])) if listed and isinstance(listed[0][0], int) else []
    if any(one != listed[0] for one in listed) or (listed and offsets[-1:] != [rows * width]):
        return None
    if rows > 1:
        row_starts = range(0, rows * width + 1, width)
        return Packed(tree, fields, row_starts, offsets, rows) if set(row_starts) <= set(offsets) else None
    offsets = offsets or _restarts(tensors, width)
    if len(offsets) < 3 or offsets[0] != 0:
        return None
    _refuse_labels_across_texts(tensors, offsets[1:-1])
    return Packed(tree, fields, offsets, offsets, rows)


def _restarts(tensors: Mapping[str, Tensor], width: int) -> list[int]:
    """Where the positions start again. Padding repeats positions too, but comes with a mask."""
    positions, mask = tensors.get("position_ids"), tensors.get("attention_mask")
    if positions is None or positions.numel() != width or width < 2:
        return []
    if mask is not None and mask.ndim <= 2 and not all(mask.flatten().tolist()):
        return []
    values = positions.flatten().tolist()
    return [index for index, value in enumerate(values) if value == values[0]] + [width]


def _refuse_labels_across_texts(tensors: Mapping[str, Tensor], starts: list[int]) -> None:
    """A cut would lose one target in hundreds, which a check in half precision might not notice."""
    ids, labels = tensors.get("input_ids"), tensors.get("labels")
    if ids is not None and labels is not None and labels.shape == ids.shape:
        tokens, targets = ids.flatten().tolist(), labels.flatten().tolist()
        if all(tokens[start] == targets[start] for start in starts):
            way_out = "Set the label of each text's first token to -100, or give `split=`."
            refuse("its texts are packed, and each learns to predict the start of the next", way_out=way_out)


class Packed(StockLayout):
    """`bounds` are the tokens at which the samples begin and end, and `offsets` those of all texts."""

    def __init__(
        self, tree: Branch, fields: Mapping[str, Any], bounds: Sequence[int], offsets: list[int], rows: int
    ) -> None:
        self._tree, self._fields, self._bounds, self._offsets = tree, fields, bounds, offsets
        self._is_flat = rows == 1
        for name, value in fields.items():
            self._cut_field(name, value, 0, self.rows)  # It refuses a field that it does not understand.

    @property
    def rows(self) -> int:
        return len(self._bounds) - 1

    @property
    def loads(self) -> Sequence[int]:
        return [stop - start for start, stop in pairwise(self._bounds)]

    def cut(self, start: int, stop: int) -> Any:
        part = build(self._tree)
        for name, value in self._fields.items():
            part[name] = self._cut_field(name, value, start, stop)
        return part

    def join(self, values: Sequence[Tensor], spans: Spans) -> Tensor | None:
        lengths = [self._bounds[stop] - self._bounds[start] for start, stop in spans]
        for dim in range(min(value.ndim for value in values) if self._is_flat else 0):
            if [value.shape[dim] for value in values] == lengths:
                return torch.cat(list(values), dim)
        return None

    def _cut_field(self, name: str, value: Any, start: int, stop: int) -> Any:
        first, last = self._bounds[start], self._bounds[stop]
        offsets = [offset - first for offset in self._offsets if first <= offset <= last]
        if _OFFSETS.fullmatch(str(name)) and isinstance(value, Tensor):
            return value.new_tensor(offsets)
        if _LONGEST.fullmatch(str(name)):
            longest = max(b - a for a, b in pairwise(offsets))
            return value.new_full(value.shape, longest) if isinstance(value, Tensor) else longest
        if isinstance(value, Branch) and value.is_sequence and len(value.children) == self.rows:
            return build(value)[start:stop]
        if not isinstance(value, Branch) and not (is_array(value) and value.ndim):
            return value
        part = self._cut_array(name, value, start, stop)
        return part - self._offsets.index(first) if name == "seq_idx" else part

    def _cut_array(self, name: str, value: Any, start: int, stop: int) -> Any:
        shape = getattr(value, "shape", ())
        along_tokens = [dim for dim, size in enumerate(shape) if self._is_flat and size == self._bounds[-1]]
        if along_tokens:
            tokens = slice(self._bounds[start], self._bounds[stop])
            dims = along_tokens if "mask" in str(name) else along_tokens[:1]  # A mask may be square.
            return value[tuple(tokens if dim in dims else slice(None) for dim in range(len(shape)))]
        if shape and shape[0] == self.rows:
            return value[start:stop]
        refuse(f"its texts are packed, but {name} has an entry neither for each token nor for each sample")
