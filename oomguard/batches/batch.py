"""A batch as the guard received it: its size, its micro-batches, and whether a step has changed it."""

from __future__ import annotations

import math
import operator
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from oomguard.batches import collators, libraries
from oomguard.batches.layout import Cutter, lay_out
from oomguard.batches.tree import (
    Branch,
    Builder,
    CannotSplit,
    Path,
    arrays_in,
    build,
    element_count,
    field_name,
    is_atom,
    leaves,
    tensors,
    tree_of,
)
from oomguard.diagnostics.recognise import is_oom
from oomguard.objects import PLAIN_TYPES, is_array
from oomguard.options import Splitter
from oomguard.writes import WriteDetector, versions_of

_COMPARED_SAMPLES = 4096
_OUTLIER = 3  # Times the median.
_DESCRIBED_FIELDS, _DESCRIBED_NAME = 4, 40
_REMEMBERED_FORMS = 1024

# The rows of the flat batches that have been laid out, by their keys, shapes and dtypes.
_ROWS: dict[tuple[Any, ...], int] = {}
_ONLY_TENSORS = frozenset({Tensor})
_form_of = operator.attrgetter("shape", "dtype", "layout")
_is_nested = operator.attrgetter("is_nested")


class _Cutting(NamedTuple):
    """The number of samples in a batch and how to cut it, or else why that cannot be done."""

    rows: int | None = None
    cut: Cutter | None = None
    refusal: str | None = None


class Batch:
    """A batch as the guard received it, whatever a step later does to its containers.

    Every healthy step builds one, so that only notes what a step could destroy: the contents of the
    containers, and the tensors' versions. All else is worked out when it is first asked for.

    Attributes:
        data: The user's own object.
        layout: Its stock layout, if `detect_layout` has found one.
    """

    layout: collators.StockLayout | None = None
    # These two are set only for a flat batch: one tensor, or one container of them.
    _names: tuple[Any, ...] | None = None
    _versions: list[int] | None = None

    def __init__(self, data: Any, batch_dim: Any = 0, split: Splitter | None = None) -> None:
        self.data = self._source = data
        self._batch_dim, self._split = batch_dim, split
        if flat := _copy_if_flat(data):
            self._source, self._names, self._tensors = flat
            self._versions = versions_of(self._tensors)
        else:
            self._tensors = [array for _, array in self._changes.arrays if isinstance(array, Tensor)]
        if split is not None:  # It may read objects of its own, of which there is no copy.
            self.rows = self._cutting.rows

    @cached_property
    def rows(self) -> int | None:
        """The number of samples, or None if the batch cannot be cut."""
        if self._names is None or type(self._batch_dim) is not int:
            return self._cutting.rows
        key = (type(self.data), self._batch_dim, self._names, *map(_form_of, self._tensors))
        if (rows := _ROWS.get(key)) is None and (rows := self._cutting.rows) is not None:
            if len(_ROWS) >= _REMEMBERED_FORMS:
                _ROWS.clear()
            _ROWS[key] = rows
        return rows

    @cached_property
    def elements(self) -> int:
        """The number of elements in its tensors and arrays, and at least 1."""
        if self._names is not None:
            return sum(map(Tensor.numel, self._tensors)) or self.rows or 1
        # A batch of strings has no elements, and must still count as larger than its micro-batches.
        return sum(element_count(array) for _, array in self._changes.arrays) or self.rows or 1

    @property
    def refusal(self) -> str | None:
        """Why it cannot be cut, and the way out."""
        return self._cutting.refusal if self.rows is None else None

    @cached_property
    def _tree(self) -> Any:
        return tree_of(self._source)

    @cached_property
    def _changes(self) -> ChangeDetector:
        return ChangeDetector(self._tree, self._versions)

    @cached_property
    def _cutting(self) -> _Cutting:
        try:
            tree, split = self._tree, self._split
            return _Cutting(*(lay_out(tree, self._batch_dim) if split is None else _ask(split, tree)))
        except CannotSplit as refusal:
            return _Cutting(refusal=str(refusal))

    def detect_layout(self, hints: collators.Hints) -> Batch:
        """Look for a stock layout, which may change `rows`. This may wait for the device."""
        if self._split is not None or self._batch_dim != 0:
            return self
        try:
            if (layout := collators.find(self._tree, hints)) is None:
                return self
            self.layout, self._cutting = layout, _Cutting(layout.rows, layout.cut)
        except CannotSplit as refusal:
            self._cutting = _Cutting(refusal=str(refusal))
        except (RuntimeError, MemoryError) as error:  # This runs just after an OOM.
            if not is_oom(error):
                raise
            self._cutting = _Cutting(refusal="The batch cannot be cut: there was no room to read its layout.")
        self.rows = self._cutting.rows
        return self

    def loads(self) -> Sequence[int]:
        """The tokens and patches of each sample. It is empty if all samples are of one size."""
        loads = () if self.layout is None else self.layout.loads
        return loads if len(set(loads)) > 1 else ()

    def ragged_fields(self) -> dict[Path, list[int]]:
        """The elements of each sample, for each field of a list of samples in which their shapes differ."""
        return dict(_ragged_fields(self._tree, self.rows))

    def joiner(self, spans: Sequence[tuple[int, int]]) -> Callable[[Sequence[Tensor]], Tensor | None] | None:
        """A function that joins those outputs of these micro-batches that follow the stock layout."""
        return None if self.layout is None else partial(self.layout.join, spans=spans)

    def whole(self) -> Any:
        """The whole batch as it was received: the same tensors in new containers."""
        return build(self._tree)

    def cut(self, start: int, stop: int) -> Any:
        """The samples from `start` up to `stop`, in new containers; tensors are views where they can be."""
        rows, cut, refusal = self._cutting
        if rows is None or cut is None:
            raise CannotSplit(str(refusal))
        assert 0 <= start < stop <= rows, f"no samples {start}:{stop} in a batch of {rows}"
        return cut(start, stop)

    def drop_additions(self) -> None:
        """Remove the tensors that a step has added to the user's own containers, to free their memory."""
        own = set(map(id, self.tensors()))
        if not own.issuperset(map(id, tensors(self.data))):
            Builder().refill(self.data, self._tree)

    def tensors(self) -> list[Tensor]:
        return self._tensors.copy()

    def changed_field(self) -> str | None:
        """The name of a field that was written in place, in the batch or through a view of it."""
        return self._changes.changed_field()

    def describe(self) -> str:
        """The shapes for a message, such as `32 x 2048` or `input_ids 32 x 2048, labels 32`."""
        shapes = [(path, _shape(array)) for path, array in self._changes.arrays if array.ndim]
        if not shapes:
            kind = self._tree.type if isinstance(self._tree, Branch) else type(self.data)
            return kind.__name__ if self.rows is None else f"{self.rows} sample{'s' * (self.rows != 1)}"
        named = [
            f"{field_name(path)[-_DESCRIBED_NAME:]} {shape}" if str in map(type, path) else shape
            for path, shape in shapes[:_DESCRIBED_FIELDS]
        ]
        more = len(shapes) - len(named)
        return ", ".join(named) + (f" and {more} more" if more else "")

    def outlier(self) -> str | None:
        """Name the sample and the field that are far larger than in the other samples, if there are such."""
        try:
            rows = range(min(self.rows or 0, _COMPARED_SAMPLES))
            samples = [Batch(self.cut(row, row + 1))._changes.arrays for row in rows]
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


class ChangeDetector:
    """Notices that a step has written into a batch, which would make a retry see other data.

    Give `versions` if the tree holds only tensors, and their versions were read earlier.
    """

    def __init__(self, tree: Any, versions: Sequence[int] | None = None) -> None:
        self.arrays: list[tuple[Path, Any]] = []
        # Objects of unknown layout are not copied, so setting their attributes changes the batch too.
        self._objects: list[tuple[Path, Any, list[tuple[Path, Any]]]] = []
        seen: set[int] = set()
        for path, leaf in leaves(tree):
            if is_array(leaf):
                self.arrays.append((path, leaf))
            elif not is_atom(leaf):
                found = list(arrays_in(leaf, seen))
                self.arrays += [((*path, *inner), array) for inner, array in found]
                if libraries.of(leaf) is None:
                    self._objects.append((path, leaf, found))
        self._writes = [
            WriteDetector(array, versions[index] if versions else None)
            for index, (_, array) in enumerate(self.arrays)
        ]

    def changed_field(self) -> str | None:
        for (path, _), writes in zip(self.arrays, self._writes, strict=True):
            if writes.has_changed():
                return field_name(path)
        seen: set[int] = set()
        for path, holder, found in self._objects:
            now = dict(arrays_in(holder, seen))
            for inner, array in found:
                # The step may have linked the objects anew, so that an earlier search came by first.
                if now.get(inner) is not array and dict(arrays_in(holder)).get(inner) is not array:
                    return field_name((*path, *inner))
        return None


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


def _ragged_fields(tree: Any, rows: int | None, path: Path = ()) -> Iterator[tuple[Path, list[int]]]:
    if not isinstance(tree, Branch) or tree.plain:
        return
    if not tree.is_sequence or len(tree.children) != rows:
        for key, child in tree.members().items():
            yield from _ragged_fields(child, rows, (*path, key))
        return
    samples = [{inner: one for inner, one in leaves(child) if is_array(one)} for child in tree.children]
    for inner in samples[0]:
        if all(inner in one for one in samples) and len({one[inner].shape for one in samples}) > 1:
            yield (*path, *inner), [element_count(one[inner]) for one in samples]


def _shape(array: Any) -> str:
    if getattr(array, "is_nested", False):
        return f"{array.size(0)} x ragged"
    return " x ".join(map(str, array.shape))
