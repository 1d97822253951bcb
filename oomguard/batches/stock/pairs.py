"""TRL's preference batches, in which all the chosen rows come before all the rejected ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oomguard.batches.layout import refuse
from oomguard.batches.stock.base import Hints, Spans, StockLayout

_FOR_EACH_PAIR = {"margin", "ref_chosen_logps", "ref_rejected_logps"}


def names_in(fields: Mapping[str, Any]) -> set[str]:
    """The fields with an entry for each pair, which this layout cuts."""
    ids = fields.get("input_ids")
    tensors = (name for name in _FOR_EACH_PAIR if isinstance(fields.get(name), Tensor))
    return {
        name for name in tensors if isinstance(ids, Tensor) and (2 * fields[name].numel(),) == ids.shape[:1]
    }


def find(fields: Mapping[str, Any], rows: StockLayout, hints: Hints) -> Pairs | None:
    for_each_pair = names_in(fields)
    if not (hints.is_paired or for_each_pair or _halves_share_their_prompts(fields)):
        return None
    if rows.rows % 2:
        refuse(f"it should hold pairs of a chosen and a rejected row, but has {rows.rows} rows")
    return Pairs(rows, for_each_pair)


def _halves_share_their_prompts(fields: Mapping[str, Any]) -> bool:
    """This is how a batch for DPO shows itself in a loop of one's own. One with advantages is for GRPO."""
    ids, mask = fields.get("input_ids"), fields.get("completion_mask")
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor)) or fields.keys() & {"labels", "advantages"}:
        return False
    if ids.ndim != 2 or ids.shape != mask.shape or len(ids) % 2:
        return False
    prompts = [
        row[: marks.index(1)] if 1 in marks else row
        for row, marks in zip(ids.tolist(), mask.tolist(), strict=True)
    ]
    return all(prompts) and prompts[: len(ids) // 2] == prompts[len(ids) // 2 :]


class Pairs(StockLayout):
    """A sample is a pair, and a micro-batch again has its chosen rows first."""

    def __init__(self, rows: StockLayout, for_each_pair: set[str]) -> None:
        self._rows, self._for_each_pair = rows, for_each_pair

    @property
    def rows(self) -> int:
        return self._rows.rows // 2

    @property
    def loads(self) -> Sequence[int]:
        loads = self._rows.loads
        return [a + b for a, b in zip(loads[: self.rows], loads[self.rows :], strict=True)]

    def cut(self, start: int, stop: int) -> Any:
        part, rejected = self._rows.cut(start, stop), self._rows.cut(self.rows + start, self.rows + stop)
        for name, value in list(part.items()):
            if name in self._for_each_pair:
                part[name] = value[start:stop]
            elif isinstance(value, Tensor) and value is not rejected[name]:
                part[name] = torch.cat([value, rejected[name]])
            elif isinstance(value, list | tuple):
                part[name] = value + rejected[name]
        return part

    def join(self, values: Sequence[Tensor], spans: Spans) -> Tensor | None:
        if [value.shape[0] for value in values] != [2 * (stop - start) for start, stop in spans]:
            return None
        if len({value.shape[1:] for value in values}) > 1:
            return None
        chosen, rejected = zip(*(value.chunk(2) for value in values), strict=True)
        return torch.cat([*chosen, *rejected])
