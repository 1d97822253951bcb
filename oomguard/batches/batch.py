"""A batch as the guard received it: its size, its micro-batches, and whether a step changed it."""

from __future__ import annotations

import math
import operator
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from oomguard.batches import collators
from oomguard.batches.copies import ChangeDetector, tensors
from oomguard.batches.layout import Cutter, lay_out
from oomguard.batches.tree import Branch, Builder, CannotSplit, build, element_count, field_name, tree_of
from oomguard.diagnostics.recognise import is_oom
from oomguard.objects import PLAIN_TYPES
from oomguard.options import Splitter

_COMPARED_SAMPLES = 4096
_OUTLIER = 3  # Times the median.
DESCRIBED_FIELDS = 4
DESCRIBED_NAME = 40
REMEMBERED_LAYOUTS = 1024

# The rows and elements of flat batches that have been laid out, by their keys, shapes and dtypes.
_SIZES: dict[tuple[Any, ...], tuple[int, int]] = {}
_ONLY_TENSORS = frozenset({Tensor})
_form_of = operator.attrgetter("shape", "dtype", "layout")
_is_nested = operator.attrgetter("is_nested")
_version = operator.attrgetter("_version")


class Batch:
    """Records a batch as the guard received it, whatever a step later does to its containers.

    Attributes:
        data: The user's own object.
        rows: The number of samples, or None if the batch cannot be cut.
        refusal: Why it cannot be cut, and the way out.
        elements: The number of elements in its tensors and arrays; at least 1.
        layout: Its stock layout, if `detect_layout` has found one.
    """

    rows: int | None = None
    refusal: str | None = None
    layout: collators.StockLayout | None = None
    _cut: Cutter | None = None
    _versions: list[int] | None = None

    def __init__(self, data: Any, batch_dim: Any = 0, split: Splitter | None = None) -> None:
        self.data = self._source = data
        self._batch_dim, self._split, key = batch_dim, split, None
        if split is None and type(batch_dim) is int and (flat := _copy_if_flat(data)):
            # This is every healthy step's path, so the tree and the layout wait until they are needed.
            self._source, names, self._tensors = flat
            self._versions = list(map(_version, self._tensors))
            key = (type(data), batch_dim, names, *map(_form_of, self._tensors))
            if known := _SIZES.get(key):
                self.rows, self.elements = known
                return
        arrays = [array for _, array in self._watch.arrays]
        self._tensors = [array for array in arrays if isinstance(array, Tensor)]
        try:
            self.rows, self._cut = (
                lay_out(self._tree, batch_dim) if split is None else _ask(split, self._tree)
            )
        except CannotSplit as refusal:
            self.refusal = str(refusal)
        # A batch of strings has no elements, and must still count as larger than its micro-batches.
        self.elements = sum(map(element_count, arrays)) or self.rows or 1
        if key is not None and self.rows is not None:
            if len(_SIZES) >= REMEMBERED_LAYOUTS:
                _SIZES.clear()
            _SIZES[key] = self.rows, self.elements

    @cached_property
    def _tree(self) -> Any:
        return tree_of(self._source)

    @cached_property
    def _watch(self) -> ChangeDetector:
        return ChangeDetector(self._tree, self._versions)

    def detect_layout(self, hints: collators.Hints) -> Batch:
        """Look for a stock layout, which may change `rows`. This may wait for the device."""
        if self._split is None and self._batch_dim == 0:
            try:
                if (layout := collators.find(self._tree, hints)) is not None:
                    self.layout, self.rows, self._cut, self.refusal = layout, layout.rows, layout.cut, None
            except CannotSplit as refusal:
                self.rows, self.refusal = None, str(refusal)
            except (RuntimeError, MemoryError) as error:  # This runs just after an OOM.
                if not is_oom(error):
                    raise
                self.rows = None
                self.refusal = "The batch cannot be cut: there was no room to read its layout."
        return self

    def loads(self) -> Sequence[int]:
        """The tokens and patches of each sample. It is empty if all samples are of one size."""
        loads = () if self.layout is None else self.layout.loads
        return loads if len(set(loads)) > 1 else ()

    def joiner(self, spans: Sequence[tuple[int, int]]) -> Callable[[Sequence[Tensor]], Tensor | None] | None:
        """A function that joins those outputs of these micro-batches that follow the stock layout."""
        return None if self.layout is None else partial(self.layout.join, spans=spans)

    def whole(self) -> Any:
        """The whole batch as it was received: the same tensors in new containers."""
        return build(self._tree)

    def cut(self, start: int, stop: int) -> Any:
        """The samples from `start` up to `stop`, in new containers; tensors are views where they can be."""
        if self.rows is None:
            raise CannotSplit(str(self.refusal))
        assert 0 <= start < stop <= self.rows, f"no samples {start}:{stop} in a batch of {self.rows}"
        self._cut = self._cut or lay_out(self._tree, self._batch_dim)[1]
        return self._cut(start, stop)

    def drop_additions(self) -> None:
        """Remove the tensors that a step has added to the user's own containers, to free their memory."""
        own = set(map(id, self.tensors()))
        if not own.issuperset(map(id, tensors(self.data))):
            Builder().refill(self.data, self._tree)

    def tensors(self) -> list[Tensor]:
        return self._tensors.copy()

    def changed_field(self) -> str | None:
        """The name of a field that was written in place, in the batch or through a view of it."""
        return self._watch.changed_field()

    def describe(self) -> str:
        """The shapes for a message, such as `32 x 2048` or `input_ids 32 x 2048, labels 32`."""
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

    def outlier(self) -> str | None:
        """Name the sample and the field that are far larger than in the other samples, if there are such."""
        try:
            rows = range(min(self.rows or 0, _COMPARED_SAMPLES))
            samples = [Batch(self.cut(row, row + 1))._watch.arrays for row in rows]
        except (CannotSplit, RuntimeError, MemoryError):
            return None
        found = []
        for arrays in zip(*samples, strict=False):
            sizes = [math.prod(array.shape) for _, array in arrays]
            row, usual = sizes.index(max(sizes)), statistics.median_low(sizes)
            path, array = arrays[row]
            if sizes[row] > _OUTLIER * max(usual, 1):
                times = f"{sizes[row] / max(usual, 1):.0f} times the usual size"
                text = f"sample {row} of the batch, whose `{field_name(path)}` is {_shape(array)}, {times}"
                found.append((sizes[row], text))
        return max(found)[1] if found else None

    def describe_sample(self) -> str:
        """Describe the first sample, or the whole batch if the sample cannot be cut out."""
        try:
            sample = Batch(self.cut(0, 1))
        except (CannotSplit, RuntimeError, MemoryError):  # This runs just after an OOM.
            return self.describe()
        return sample.describe()


def _copy_if_flat(data: Any) -> tuple[Any, tuple[Any, ...], list[Tensor]] | None:
    """A shallow copy, the keys and the tensors of a batch that holds only plain tensors with versions."""
    kind = type(data)
    names: tuple[Any, ...] = ()
    if kind is Tensor:
        copy, values = data, [data]
    elif kind is tuple or kind is list:
        copy, values = data[:], list(data)
    elif kind is dict:
        copy, names, values = data.copy(), tuple(data), list(data.values())
    elif kind.__name__ == "BatchEncoding" and kind.__module__.startswith("transformers."):
        state = vars(data).copy()
        items, encodings = state.pop("data"), state.pop("_encodings", None)
        if type(items) is not dict or not PLAIN_TYPES.issuperset(map(type, state.values())):
            return None
        copy, names, values = object.__new__(kind), (*items, len(encodings or ())), list(items.values())
        vars(copy).update(state, data=items.copy(), _encodings=encodings and encodings[:])
    else:
        return None
    if not _ONLY_TENSORS.issuperset(map(type, values)) or any(map(_is_nested, values)):
        return None
    return None if any(map(Tensor.is_inference, values)) else (copy, names, values)


def _ask(split: Splitter, tree: Any) -> tuple[int, Cutter]:
    """Get the layout from the user's splitter. It gets new containers each time, so it may change them."""
    name = f"The batch cannot be cut: `split=` is a {type(split).__name__}, whose size(batch)"
    try:
        rows = operator.index(split.size(build(tree)))
    except Exception as error:  # A batch that fits must run, even if the splitter cannot read it.
        raise CannotSplit(f"{name} did not give a whole number ({error!r}).") from None
    if rows < 1:
        raise CannotSplit(f"{name} gave {rows}, and must give 1 or more.")
    return rows, lambda start, stop: split.cut(build(tree), start, stop)


def _shape(array: Any) -> str:
    if getattr(array, "is_nested", False):
        return f"{array.size(0)} x ragged"
    return " x ".join(map(str, array.shape))
