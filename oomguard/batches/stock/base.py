"""The interface of a stock layout, and the plain rows on which most of them build."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from oomguard.batches.layout import Cut, lay_out

Spans = Sequence[tuple[int, int]]


class Hints(NamedTuple):
    """What is known about a batch that its tensors do not show."""

    is_paired: bool = False  # Its collator puts all the chosen rows before all the rejected ones.
    config: Any = None  # The model's, which names the tokens that stand for images.
    is_sharded: bool = False  # Under FSDP2, every micro-batch must run the same layers.


class StockLayout(ABC):
    """Counts and cuts the samples of a batch that is a mapping."""

    @property
    @abstractmethod
    def rows(self) -> int:
        """The number of samples."""

    @property
    def loads(self) -> Sequence[int]:
        """The tokens and patches of each sample, or any equal numbers if all samples are of one size."""
        return [1] * self.rows

    @abstractmethod
    def cut(self, start: int, stop: int) -> Any:
        """A new mapping that the collator could have made from these samples."""

    def join(self, values: Sequence[Tensor], spans: Spans) -> Tensor | None:
        """Join one output of the micro-batches if it follows this layout. None leaves it to the usual way."""
        return None


class Rows(StockLayout):
    """A sample is a row of every field, except of those in `left_whole`, which an outer layout cuts."""

    def __init__(self, tree: Any, left_whole: Set[str]) -> None:
        self._tree, self._left_whole = tree, left_whole

    @cached_property
    def _laid_out(self) -> tuple[int, Cut]:
        return lay_out(self._tree, dict.fromkeys(self._left_whole))

    @property
    def rows(self) -> int:
        return self._laid_out[0]

    def cut(self, start: int, stop: int) -> Any:
        return self._laid_out[1](start, stop)
