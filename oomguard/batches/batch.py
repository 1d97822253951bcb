"""A batch as the guard received it."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from oomguard.batches.changes import Watch
from oomguard.batches.containers import Branch, build, refill, snapshot
from oomguard.batches.copies import tensors
from oomguard.batches.layout import Cut, lay_out
from oomguard.batches.leaves import CannotSplit, element_count, field_name
from oomguard.options import Splitter

DESCRIBED_FIELDS = 4
DESCRIBED_NAME = 40
REMEMBERED_LAYOUTS = 1024

_ROWS: dict[tuple[Any, ...], int] = {}


class Batch:
    """A batch as it was when the guard received it, whatever a step later does to its containers.

    Attributes:
        data: The user's own object.
        rows: The number of samples, or None if the batch cannot be cut.
        refusal: Why it cannot be cut, and the way out.
        elements: The number of elements in its tensors and arrays; at least 1.
    """

    def __init__(self, data: Any, batch_dim: Any = 0, split: Splitter | None = None) -> None:
        self.data = data
        self._tree = snapshot(data)
        self._watch = Watch(self._tree)
        self.rows: int | None = None
        self.refusal: str | None = None
        self._cut: Cut | None = None
        if split is None and batch_dim == 0 and (rows := _rows_if_obvious(self._tree)):
            self.rows = rows
        else:
            self._lay_out(batch_dim, split)
        # A batch of strings has no elements, and must still count as larger than its parts.
        self.elements = sum(element_count(array) for _, array in self._watch.arrays) or self.rows or 1

    def _lay_out(self, batch_dim: Any, split: Splitter | None) -> None:
        try:
            layout = lay_out(self._tree, batch_dim) if split is None else _ask(split, self._tree)
            self.rows, self._cut = layout
        except CannotSplit as refusal:
            self.refusal = str(refusal)

    def whole(self) -> Any:
        """The same leaves in new containers."""
        return build(self._tree)

    def cut(self, start: int, stop: int) -> Any:
        """The samples from `start` up to `stop`, in new containers; tensors are views where they can be."""
        if self.rows is None:
            raise CannotSplit(str(self.refusal))
        assert 0 <= start < stop <= self.rows, f"no samples {start}:{stop} in a batch of {self.rows}"
        self._cut = self._cut or lay_out(self._tree, 0)[1]
        return self._cut(start, stop)

    def drop_additions(self) -> None:
        """Take the tensors that a step has put in the user's own containers out again."""
        own = set(map(id, self.tensors()))
        if not own.issuperset(map(id, tensors(self.data))):
            refill(self.data, self._tree)

    def tensors(self) -> list[Tensor]:
        return [array for _, array in self._watch.arrays if isinstance(array, Tensor)]

    def changed_field(self) -> str | None:
        """The name of a field that was written in place, in the batch or through a view of it."""
        return self._watch.changed_field()

    def describe(self) -> str:
        """`32 x 2048`, or `input_ids 32 x 2048, labels 32`."""
        shapes = [(path, _shape(array)) for path, array in self._watch.arrays if array.ndim]
        if not shapes:
            kind = self._tree.type if isinstance(self._tree, Branch) else type(self.data)
            return kind.__name__ if self.rows is None else f"{self.rows} sample{'s' * (self.rows != 1)}"
        named = [
            f"{field_name(path)[-DESCRIBED_NAME:]} {shape}" if str in map(type, path) else shape
            for path, shape in shapes[:DESCRIBED_FIELDS]
        ]
        more = len(shapes) - len(named)
        return ", ".join(named) + (f" and {more} more" if more else "")

    def describe_sample(self) -> str:
        """The same for the first sample, or for the whole batch if that cannot be cut out."""
        try:
            sample = Batch(self.cut(0, 1))
        except (CannotSplit, RuntimeError, MemoryError):  # This is asked when memory has run out.
            return self.describe()
        return sample.describe()


def _rows_if_obvious(tree: Any) -> int | None:
    """For a flat batch of tensors like one that has been laid out before. That saves a healthy step time."""
    if not isinstance(tree, Branch) or not all(
        type(child) is Tensor and not child.is_nested for child in tree.children
    ):
        return None
    key = (
        tree.type,
        tuple(tree.keys),
        *[(child.shape, child.dtype, child.layout) for child in tree.children],
    )
    if key not in _ROWS:
        if len(_ROWS) >= REMEMBERED_LAYOUTS:
            _ROWS.clear()
        try:
            _ROWS[key] = lay_out(tree, 0)[0]
        except CannotSplit:
            return None
    return _ROWS.get(key)


def _ask(split: Splitter, tree: Any) -> tuple[int, Cut]:
    """The user's splitter gets new containers each time, so it may take them apart."""
    name = f"The batch cannot be cut: `split=` is a {type(split).__name__}, whose size(batch)"
    try:
        rows = operator.index(split.size(build(tree)))
    except Exception as error:  # A batch that fits must run, even one the splitter was not written for.
        raise CannotSplit(f"{name} did not give a whole number ({error!r}).") from None
    if rows < 1:
        raise CannotSplit(f"{name} gave {rows}, and must give 1 or more.")
    return rows, lambda start, stop: split.cut(build(tree), start, stop)


def _shape(array: Any) -> str:
    if getattr(array, "is_nested", False):
        return f"{array.size(0)} x ragged"
    return " x ".join(map(str, array.shape))
